"""Per-pixel cloud masks: select a scene's usable mask layers, and decode them."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from rasterio.windows import Window

from .._utils.formatting import format_count, format_list
from ..config.imagery import ImagerySettings
from ..core.bands import find_band
from ..errors import ImageryError, ProjectError
from ..geo.aoi import Aoi
from ..geo.grid import Grid, is_same_crs
from ..io.raster import read_decimated, read_window
from ..sensors import sentinel2
from ..sensors.registry import DEFAULT_SENSOR, get_mask_rules
from .packed_mask import PackedMask
from .scene import Asset, Scene, group_by_acquisition

_SCL_CLOUD_CLASSES = (8, 9, 10)  # the classes that a product's cloud percentage counts
_OVERVIEW_SIZE = 1024


def choose_masks(scenes: list[Scene], imagery: ImagerySettings, pool: Executor, notes: list[str]) -> None:
    """Set each scene's `masks` to its usable mask layers.

    A scene that has none is left to `detect_clouds` if that applies. Otherwise `ImageryError` is raised, unless
    `imagery.cloud_mask` is "none", or "auto" with one acquisition or generic imagery.
    """
    mask_setting = imagery.cloud_mask
    if mask_setting == "cloud-score":
        raise ProjectError('imagery.cloud_mask: "cloud-score" exists only on Earth Engine. Use "auto" on this engine.')
    errors_by_scene: dict[str, str] = {}
    for scene, layer_errors in zip(
        scenes, pool.map(lambda scene: _check_mask_layers(scene, mask_setting), scenes), strict=True
    ):
        scene.masks = [layer for layer, layer_error in layer_errors.items() if not layer_error]
        if not scene.masks:
            expected_layers = {"auto": "SCL or QA60", "qa60": "QA60 or MSK_CLASSI"}.get(mask_setting, "SCL")
            if mask_setting == "auto" and scene.sensor is not DEFAULT_SENSOR and scene.sensor.title:
                expected_layers = format_list(rule.layer for rule in scene.sensor.mask_rules)
            absence = "has no cloud mask" if scene.keeps_values else f"has no {expected_layers} layer"
            errors_by_scene[scene.id] = " and ".join(layer_errors.values()) or absence
    is_optical = any(spec.is_optical for scene in scenes for spec in scene.sensor.get_band_specs(scene.bands, 1, 0))
    if not errors_by_scene or mask_setting == "none" or (mask_setting == "auto" and not is_optical):
        return
    if can_detect_clouds(scenes, imagery):
        return
    scene_id, error = next(iter(errors_by_scene.items()))
    if mask_setting == "auto" and len(group_by_acquisition(scenes)) == 1:
        notes.append(f"No clouds were masked, as the image {error}. Any cloud in it is classified as land cover.")
        return
    if mask_setting == "auto" and all(scene.keeps_values for scene in scenes):
        notes.append(
            f"No clouds were masked in {format_count(len(errors_by_scene), 'image')}, which have no mask. "
            "Detecting clouds needs bands named blue and red."
        )
        return
    count_clause = (
        f" {format_count(len(errors_by_scene) - 1, 'other scene')} can't be masked either."
        if len(errors_by_scene) > 1
        else ""
    )
    hint = (
        'Use cloud_mask = "auto", which applies SCL too' if mask_setting == "qa60" else "Use Level-2A scenes with SCL"
    )
    if scenes[0].sensor is not DEFAULT_SENSOR and scenes[0].sensor.title:
        hint = f'Use cloud_mask = "auto" on scenes that include {scenes[0].sensor.mask_rules[0].layer}'
    if mask_setting == "auto":
        hint = "Include the blue and red bands in imagery.bands, so that clouds can be detected"
    raise ImageryError(
        f'imagery.cloud_mask = "{mask_setting}" can\'t mask {scene_id}: it {error}.{count_clause} {hint}, '
        f"list them in imagery.exclude, "
        f'or choose clear dates and set cloud_mask = "none". Scenes: {format_list(errors_by_scene, 4)}.'
    )


def can_detect_clouds(scenes: list[Scene], imagery: ImagerySettings) -> bool:
    has_several_dates = len(group_by_acquisition(scenes)) > 1
    return imagery.cloud_mask == "auto" and has_several_dates and bool(find_detection_bands(scenes[0]))


def find_detection_bands(scene: Scene) -> list[str]:
    """Return the scene's blue and red bands, then its NIR band if it has one; or [] if it lacks blue or red."""
    specs = scene.sensor.get_band_specs(scene.bands, 1, 0)
    blue, red, *nir = (find_band(specs, role, "") for role in ("blue", "red", "nir", "nir08"))
    if blue is None or red is None:
        return []
    return [specs[index].name for index in (blue, red, *nir) if index is not None][:3]


def measure_cloud_percent(scene: Scene) -> float:
    if scene.detected_mask:
        return scene.detected_mask.cloud_percent
    layer = scene.masks[0]
    values = read_overview(scene.assets[layer])
    is_valid = ~(np.ma.getmaskarray(values) | find_gaps(layer, values))
    is_cloud = decode_mask(layer, values, _SCL_CLOUD_CLASSES)[is_valid]
    return round(100 * float(is_cloud.mean()), 2) if is_cloud.size else 100.0


def decode_mask(layer: str, values: np.ma.MaskedArray, scl_classes: Sequence[int]) -> np.ndarray:
    rule = get_mask_rules()[layer]
    codes = values.filled(rule.fill_bits)
    if rule.class_count:
        flags = (codes < 0) | (codes > rule.class_count - 1)
        for code in scl_classes:  # much faster than np.isin or a look-up table
            flags |= codes == code
        return flags
    return codes.astype(np.uint16) & rule.get_flagged_bits(scl_classes) != 0 if rule.bits else codes != 0


def find_gaps(layer: str, values: np.ma.MaskedArray) -> np.ndarray:
    """Return the pixels that a mask layer marks as not observed, such as those beyond the swath."""
    rule = get_mask_rules()[layer]
    codes = values.filled(rule.fill_bits)
    return codes == 0 if rule.class_count else codes.astype(np.uint16) & rule.fill_bits != 0


def dilate_flags(flags: np.ndarray, radius_pixels: float) -> np.ndarray:
    if radius_pixels < 1 or not flags.any():
        return flags
    from scipy.ndimage import distance_transform_edt

    return distance_transform_edt(~flags) <= radius_pixels


def read_overview(asset: Asset) -> np.ma.MaskedArray:
    return read_decimated(asset.header, asset.band_number, _OVERVIEW_SIZE)


@dataclass(frozen=True)
class SceneMask:
    """A scene's mask layers over one tile, or its detected mask, each on its native grid."""

    cloudy: list[PackedMask]
    missing: list[PackedMask | None]  # None for a layer that misses the tile

    @classmethod
    def read(cls, scene: Scene, layers: list[str], tile: Grid, imagery: ImagerySettings) -> "SceneMask":
        mask = cls([scene.detected_mask.flags] if scene.detected_mask else [], [])
        for layer, asset in ((layer, scene.assets[layer]) for layer in layers):
            buffer_pixels = imagery.cloud_buffer / asset.grid.pixel_metres
            if (window := find_source_window(tile, asset.grid, int(buffer_pixels))) is None:
                return cls([], [None])
            values, grid = read_window(asset.header, [asset.band_number], window)[0], asset.grid.crop_window(window)
            is_cloudy = decode_mask(layer, values, imagery.scl_classes)
            is_missing = is_cloudy & find_gaps(layer, values)
            if buffer_pixels >= 1:
                is_cloudy |= dilate_flags(is_cloudy & ~is_missing, buffer_pixels)
            mask.cloudy.append(PackedMask.from_array(grid, is_cloudy))
            if is_missing.any() or not (is_same_crs(grid.crs, tile.crs) and grid.footprint.covers(tile.footprint)):
                mask.missing.append(PackedMask.from_array(grid, is_missing))
        return mask

    def resample(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels of `grid` that were observed but are flagged, and those that were not observed."""
        is_cloudy, is_missing = np.zeros((2, *grid.shape), bool)
        for layer in self.cloudy:
            is_cloudy |= layer.resample(grid)
        for gaps in self.missing:
            is_missing |= gaps.resample(grid, outside_value=True) if gaps else True
        return is_cloudy & ~is_missing if self.missing else is_cloudy, is_missing


@lru_cache(maxsize=256)
def find_source_window(tile: Grid, source: Grid, margin: int = 0) -> Window | None:
    """Return the window of `source` that covers `tile`, padded by `margin` pixels, or None if it is empty."""
    footprint = Aoi(tile.footprint, tile.crs).to_grid_crs(source)
    if footprint.is_empty:
        return None
    window = source.get_covering_window(footprint.bounds)
    column_start, row_start = max(window.col_off - margin, 0), max(window.row_off - margin, 0)
    column_stop = min(window.col_off + window.width + margin, source.width)
    row_stop = min(window.row_off + window.height + margin, source.height)
    return (
        Window(column_start, row_start, column_stop - column_start, row_stop - row_start)
        if column_start < column_stop and row_start < row_stop
        else None
    )


def _check_mask_layers(scene: Scene, mask_setting: str) -> dict[str, str]:
    """Return the result of `_check_mask_layer` for each of the scene's layers that `mask_setting` selects."""
    layers = [layer for layer, rule in get_mask_rules().items() if mask_setting in ("auto", rule.setting)]
    return {layer: _check_mask_layer(scene, layer) for layer in layers if layer in scene.assets}


def _check_mask_layer(scene: Scene, layer: str) -> str:
    """Return the reason why `layer` is unusable as a mask, or "" if it is usable."""
    asset = scene.assets[layer]
    if layer == "QA60":
        values = read_overview(asset)
        if decode_mask(layer, values, ()).any():
            return ""
        if scene.acquisition_date and sentinel2.is_in_qa60_gap(scene.acquisition_date):
            return "has an empty QA60 band, like all scenes from {} to {}".format(*sentinel2.QA60_GAP)
        # Without a date, an all-zero band may be from QA60_GAP or from an exported median, so it is not a valid mask.
        return "" if values.count() and scene.acquisition_date else "has an empty QA60 band"
    if layer == "QA_PIXEL" and scene.kind == "file" and not scene.acquisition_date:
        return "has no date, so its QA_PIXEL band may be a median of bit flags"
    if layer == "SCL" and scene.kind == "file" and asset.header.dtype != "uint8":
        codes = read_overview(asset).compressed()
        if (codes % 1).any() or ((codes > 255) & (codes != sentinel2.SATURATED)).any():
            return "has an SCL band that was averaged or rescaled, and no longer holds classes"
    return ""
