"""Plan layers whose pixels come from Earth Engine: the named sources, any asset, and an `ee.Image`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

import ee
import numpy as np
from rasterio.windows import Window
from shapely.geometry import shape

from ...config.objects import IMAGE_EXPRESSION_SUFFIX
from ...config.project import Project
from ...errors import EarthEngineError, ImageryError
from ...geo.grid import Grid
from ...io.remote_file import FileRange
from ...sensors import landsat
from ...sources.layers import embeddings, radar, temperature
from ...sources.layers.base import LayerPlan, LayerRequest
from ...sources.layers.terrain import make_terrain_plan
from .client import compute_value, connect_client
from .collection_search import CollectionSource, find_scenes
from .download import Download, choose_tile_size
from .encoding import select_rows, to_ee_geometry
from .stacks import compute_median, filter_collection, mosaic_acquisitions

DEM, RADAR = "COPERNICUS/DEM/GLO30_2024_1", "COPERNICUS/S1_GRD"
EMBEDDINGS = "GOOGLE/SATELLITE_EMBEDDING/V1/ANNUAL"
_MAX_ERROR_METRES = 100  # of scene footprints


@dataclass(frozen=True)
class ImagePart:
    image: ee.Image
    band_count: int

    def split_windows(self, grid: Grid) -> list[Window]:
        return grid.split_windows(choose_tile_size(self.band_count, "float32"))

    def list_ranges(self, tile: Grid) -> list[FileRange]:
        return []

    def read_tile(self, tile: Grid) -> np.ndarray:
        return Download.fetch_float_pixels(self.image, self.band_count, tile)


def plan_earthengine_layer(request: LayerRequest, project: Project) -> LayerPlan:
    planners: dict[str, Callable[[LayerRequest], LayerPlan]] = {
        "copernicus-dem": _plan_terrain,
        "sentinel-1": _plan_radar,
        "alphaearth": _plan_embeddings,
        "landsat-temperature": lambda request: _plan_temperature(request, project),
    }
    connect_client(project)
    is_expression = request.location.endswith(IMAGE_EXPRESSION_SUFFIX)
    plan = planners.get(request.settings.source, _plan_expression if is_expression else _plan_asset)(request)
    return replace(plan, request_count=project.earthengine.requests)


def _plan_terrain(request: LayerRequest) -> LayerPlan:
    if not compute_value((tiles := _load_collection(DEM, request)).size()):
        raise request.make_no_data_error("Copernicus DEM")
    # The mosaic gets a tile's projection in place of its 1° default, so that interpolation runs across tile edges.
    tiles = tiles.map(lambda tile: tile.select(["DEM"]))
    elevation = tiles.mosaic().setDefaultProjection(tiles.first().projection()).resample("bilinear")
    return make_terrain_plan(request, ImagePart(elevation, 1), [])


def _plan_radar(request: LayerRequest) -> LayerPlan:
    polarisations, scenes = radar.select_polarisations(request), _load_collection(RADAR, request, request.get_dates())
    # Scenes of other modes and polarisations have other bands.
    for condition in (
        ee.Filter.eq("instrumentMode", "IW"),
        ee.Filter.eq("resolution_meters", 10),
        *(ee.Filter.listContains("transmitterReceiverPolarisation", name) for name in polarisations),
    ):
        scenes = scenes.filter(condition)
    rows = sorted(compute_value(select_rows(scenes, ["orbitProperties_pass", "system:index"])))
    if not rows:
        raise request.make_no_data_error("Sentinel-1, from {} to {},".format(*request.get_dates()))
    names, medians, notes = [], [], list[str]()
    for direction in _select_directions(request, scenes, sorted({row[0] for row in rows}), notes):
        slices = (
            (_parse_datatake_id(index), ee.Image(f"{RADAR}/{index}"))
            for scene_direction, index in rows
            if scene_direction == direction
        )
        stack = mosaic_acquisitions(slices, lambda scene: scene.select(polarisations).resample("bilinear").toFloat())
        medians.append(compute_median(*stack))
        names += [f"{name}_{direction.lower()}" for name in polarisations]
    part = ImagePart(ee.Image.cat(*medians), len(names))
    return LayerPlan(request.make_bands(names, "decibel"), [part], radar.CREDIT.format(year=request.year), notes)


def _parse_datatake_id(system_index: str) -> str:
    """Return the satellite and the data take of a Sentinel-1 product name, which the slices of one pass share."""
    satellite, *_, datatake, _ = system_index.split("_")
    return f"{satellite}_{datatake}"


def _select_directions(
    request: LayerRequest, scenes: ee.ImageCollection, directions: list[str], notes: list[str]
) -> list[str]:
    """Return the orbit `directions` that cover about as much of the AOI as the best one, and note the others."""
    queries = [
        scenes.filter(ee.Filter.eq("orbitProperties_pass", name)).geometry(_MAX_ERROR_METRES) for name in directions
    ]
    footprints = ([shape(geometry)] for geometry in compute_value(ee.List(queries)))
    return radar.select_directions(request, dict(zip(directions, footprints, strict=True)), notes)


def _plan_embeddings(request: LayerRequest) -> LayerPlan:
    timestamps = compute_value(_load_collection(EMBEDDINGS, request).aggregate_array("system:time_start"))
    if not timestamps:
        raise request.make_no_data_error("AlphaEarth")
    years = [(date(1970, 1, 1) + timedelta(milliseconds=timestamp)).year for timestamp in timestamps]
    if (year := request.year) not in years:
        raise embeddings.make_missing_year_error(year, years)
    names = [embeddings.BAND_NAMES[index] for index in request.select_bands(embeddings.BAND_NAMES)]
    image = _load_collection(EMBEDDINGS, request, (date(year, 1, 1), date(year, 12, 31))).mosaic().select(names)
    return LayerPlan(request.make_bands(names, "embedding"), [ImagePart(image, len(names))], embeddings.CREDIT)


def _plan_temperature(request: LayerRequest, project: Project) -> LayerPlan:
    request.select_bands(temperature.BAND_NAMES)
    search = temperature.make_search_settings(request, project.imagery)
    scenes = find_scenes(CollectionSource.from_settings(search), search, _get_search_geometry(request), [])
    flagged_bits, (scale, offset) = landsat.LANDSAT.mask_rules[0].get_flagged_bits(()), landsat.TEMPERATURE_SCALING

    def load_scene(asset_id: str) -> ee.Image:
        is_oli = asset_id.split("/")[1][-1] in "89"
        return ee.Image(asset_id).select(["ST_B10" if is_oli else "ST_B6", "QA_PIXEL"])

    def convert_to_celsius(scene: ee.Image) -> ee.Image:
        # Masked before it is interpolated, so that a cloud's temperature does not affect its clear neighbours.
        stored = scene.select([0]).updateMask(scene.select([1]).bitwiseAnd(flagged_bits).eq(0)).toFloat()
        kelvin = stored.resample("bilinear").multiply(scale).add(offset)
        return kelvin.subtract(temperature.ZERO_CELSIUS).toFloat().rename(["temperature"])

    images = ((scene["acquisition"], load_scene(scene["id"])) for scene in scenes)
    part = ImagePart(compute_median(*mosaic_acquisitions(images, convert_to_celsius)), 1)
    return LayerPlan(request.make_bands(temperature.BAND_NAMES, "celsius"), [part], landsat.LANDSAT.attribution)


def _plan_expression(request: LayerRequest) -> LayerPlan:
    """Plan a serialised `ee.Image`, which is resampled as it specifies."""
    image = ee.Image(ee.deserializer.fromCloudApiJSON(Path(request.location).read_text("utf-8")))
    names = _select_band_names(request, compute_value(image.bandNames()))
    return LayerPlan(request.make_bands(names), [ImagePart(image.select(names), len(names))])


def fetch_image_band_names(asset_id: str) -> list[str] | None:
    """Return the band names of an image asset, or None if the asset is of another type."""
    try:
        return compute_value(ee.Image(asset_id).bandNames())
    except EarthEngineError as error:
        if "is not an image" not in str(error).lower():
            raise
        return None


def _plan_asset(request: LayerRequest) -> LayerPlan:
    image, available_names = ee.Image(request.location), fetch_image_band_names(request.location)
    if available_names is None:
        return _plan_collection(request)
    names = _select_band_names(request, available_names)
    return LayerPlan(request.make_bands(names), [ImagePart(_resample_bands(request, image, names), len(names))])


def _plan_collection(request: LayerRequest) -> LayerPlan:
    """Plan the median, or for categories the mosaic, of the images in the dates, or of all if there are none."""
    in_dates, in_area = (_load_collection(request.location, request, dates) for dates in (request.dates, None))
    images, notes = in_dates, []
    if not (image_count := compute_value(images.size())) and request.dates:
        images, image_count = in_area, compute_value(in_area.size())
        notes.append(
            "{} has no image from {} to {}, so all its dates are used.".format(request.location, *request.dates)
        )
    if not image_count:
        raise request.make_no_data_error(request.location)
    # Selected before the reduction, which fails if the images differ in their bands or types.
    names = _select_band_names(request, compute_value(images.first().bandNames()))
    images = images.map(lambda image: _resample_bands(request, image, names))
    image = images.mosaic() if request.settings.categorical else compute_median(images, image_count)
    return LayerPlan(request.make_bands(names), [ImagePart(image, len(names))], notes=notes)


def _select_band_names(request: LayerRequest, available_names: list[str]) -> list[str]:
    if not available_names:
        raise ImageryError("its image has no bands. If it is made from a collection, check that collection's filters.")
    return [available_names[index] for index in request.select_bands(available_names)]


def _resample_bands(request: LayerRequest, image: ee.Image, names: list[str]) -> ee.Image:
    """Return the bands `names` of a stored image as floats: bilinear, or for categories by nearest neighbour."""
    bands = image.select(names).toFloat()
    if request.settings.categorical:
        # Force the native projection: a coarser request would read overviews, whose codes may be averaged.
        return bands.reproject(bands.select([0]).projection())
    return bands.resample("bilinear")


def _load_collection(name: str, request: LayerRequest, dates: tuple[date, date] | None = None) -> ee.ImageCollection:
    return filter_collection(name, _get_search_geometry(request), [dates] if dates else [])


def _get_search_geometry(request: LayerRequest) -> ee.Geometry:
    return to_ee_geometry(request.grid.add_margin(4).footprint, request.grid)
