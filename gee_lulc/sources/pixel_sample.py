"""Read a small, decimated sample of a scene's clear pixels, from which its scale and offset are inferred."""

from dataclasses import dataclass, replace

import numpy as np

from ..config.imagery import ImagerySettings
from ..core.bands import REFLECTANCE_SCALE
from ..geo.aoi import Aoi
from ..geo.grid import Grid
from ..io.nodata import find_equal_band_pixels
from ..io.remote_file import Download
from ..sensors import sentinel2
from .band_reader import read_bands
from .cloud_masks import SceneMask
from .read_plan import BLOCK_SIZE, list_extent_ranges
from .scene import Scene

_SAMPLE_SIZE = 128
_MAX_BLOCK_COUNT = 9
_SUFFICIENT_PIXEL_COUNT = 1000
_BAND_CHOICES = (("B2",), ("B4",), ("B8", "B8A"), ("B12", "B11"))


@dataclass(frozen=True)
class PixelSample:
    grid: Grid
    bands: list[str]
    values: np.ndarray  # (bands, rows, columns)
    is_clear: np.ndarray
    clear_fraction: float  # of the pixels that have data

    @property
    def clear_values(self) -> np.ndarray:
        return self.values[:, self.is_clear]

    def apply_scale(self, scale: float | None) -> "PixelSample":
        return replace(self, values=self.values * np.float32(scale or REFLECTANCE_SCALE))


def find_clear_sample(scene: Scene, imagery: ImagerySettings, focus: Aoi | None) -> PixelSample | None:
    """Sample the block nearest to `focus` that has enough clear pixels, or else the clearest one tried.

    `focus` is where the composite uses the scene, so that the sample needs no further download.
    """
    grid = scene.finest_grid
    region = focus.to_grid_crs(grid).intersection(grid.footprint) if focus else grid.footprint
    centre = (grid.footprint if region.is_empty else region).representative_point()
    blocks = sorted(
        map(grid.crop_window, grid.split_windows(BLOCK_SIZE)), key=lambda block: block.footprint.distance(centre)
    )
    best_sample, best_count = None, 0
    for block in blocks[:: max(1, len(blocks) // _MAX_BLOCK_COUNT)]:
        sample = read_sample(scene, block.limit_size(_SAMPLE_SIZE), imagery)
        if (clear_count := int(sample.is_clear.sum())) > best_count:
            best_sample, best_count = sample, clear_count
        if best_count >= _SUFFICIENT_PIXEL_COUNT:
            break
    return best_sample


def read_sample(scene: Scene, grid: Grid, imagery: ImagerySettings) -> PixelSample:
    """Sample `scene` on `grid`, which may have another CRS or lie partly outside the scene."""
    bands = _select_bands(scene)
    values = np.zeros((len(bands), *grid.shape), np.float32)
    is_cloudy, is_missing = SceneMask.read(scene, scene.masks, grid, imagery).resample(grid)
    is_clear = ~is_cloudy & ~is_missing
    if is_clear.any():
        with Download(list_extent_ranges([scene], bands, grid)).run_in_background():
            for band, layer in read_bands(scene, bands, grid):
                values[bands.index(band)] = layer.filled(0)
    has_data = values.all(axis=0) & (values != sentinel2.SATURATED).all(axis=0)
    if (is_not_fill := has_data & ~find_equal_band_pixels(values)).any():
        has_data = is_not_fill
    is_clear &= has_data
    return PixelSample(grid, bands, values, is_clear, float(is_clear.sum() / max(1, has_data.sum())))


def _select_bands(scene: Scene) -> list[str]:
    """Select blue, red, NIR and SWIR; failing three of those, the first four reflectance bands."""
    available = ([band for band in choices if band in scene.bands] for choices in _BAND_CHOICES)
    bands = [choices[0] for choices in available if choices]
    if len(bands) >= 3:
        return bands
    return ([band for band in scene.bands if band in sentinel2.BANDS] or scene.bands)[:4]
