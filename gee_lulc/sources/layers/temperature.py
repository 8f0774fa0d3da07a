"""`landsat-temperature`: the median clear-sky land surface temperature, in degrees Celsius."""

from functools import partial

import numpy as np

from ...config.imagery import ImagerySettings
from ...sensors.landsat import LANDSAT
from ..scene import Scene, group_by_acquisition
from ..scene_selection import SceneSelection
from .base import LayerPlan, LayerRequest
from .catalogue import read_item_headers
from .raster_part import RasterPart, RasterPiece

BAND_NAMES = ("temperature",)
ZERO_CELSIUS = 273.15


def make_search_settings(request: LayerRequest, imagery: ImagerySettings) -> ImagerySettings:
    """Return the settings that select the layer's scenes. A Landsat project's own limit and exclusions apply."""
    start, end = request.get_dates()
    return ImagerySettings(sensor="landsat", start=start, end=end, max_cloud=imagery.max_cloud, exclude=imagery.exclude)


def plan_temperature(request: LayerRequest, scenes: list[Scene], search: ImagerySettings) -> LayerPlan:
    request.select_bands(BAND_NAMES)
    selection, notes = SceneSelection(scenes, search, request.aoi, []), list[str]()
    selection.filter_by_metadata()
    thermal = {id(scene): scene.thermal for scene in selection.scenes if scene.thermal and "QA_PIXEL" in scene.assets}
    scenes = [scene for scene in selection.scenes if id(scene) in thermal]
    hrefs = [[thermal[id(scene)][0], scene.assets["QA_PIXEL"].href] for scene in scenes]
    pieces = {
        id(scene): RasterPiece(headers[0], [1], partial(_to_celsius, *thermal[id(scene)][1:]), headers[1])
        for scene, headers in zip(scenes, read_item_headers(hrefs, 0, notes), strict=True)
        if headers
    }
    groups = group_by_acquisition([scene for scene in scenes if id(scene) in pieces])
    if not groups:
        raise request.make_no_data_error("Landsat's thermal band")
    part = RasterPart([[pieces[id(scene)] for scene in group] for group in groups])
    return LayerPlan(request.make_bands(BAND_NAMES, "celsius"), [part], LANDSAT.attribution, notes)


def _to_celsius(scale: float, offset: float, stored: np.ndarray) -> np.ndarray:
    return np.where(stored > 0, stored * scale + (offset - ZERO_CELSIUS), np.nan).astype(np.float32)
