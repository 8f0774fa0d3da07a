"""Detect clouds and their shadows in scenes that have no mask layer, by comparing the dates on a grid of cells."""

import math
from concurrent.futures import Executor
from functools import partial

import numpy as np
from affine import Affine
from rasterio.windows import Window

from .._utils.formatting import format_count, format_list
from ..config.imagery import ImagerySettings
from ..core.bands import REFLECTANCE_SCALE
from ..geo.aoi import Aoi, list_aoi_windows, rasterise_geometry
from ..geo.grid import Grid
from ..io.nodata import find_fill_pixels
from ..io.remote_file import Download
from .band_reader import read_bands
from .cloud_masks import SceneMask, dilate_flags, find_detection_bands
from .cloud_outliers import filter_flags, flag_outliers
from .packed_mask import PackedMask
from .read_plan import BLOCK_SIZE, list_extent_ranges
from .scene import DetectedMask, Scene, group_by_acquisition

_CELL_METRES = 40  # means over a cell suppress noise and misregistration
_MARGIN_CELLS = 3  # around the composite, for the spatial filters
_MAX_STACK_CELLS = 4_000_000  # dates × cells of a block, which take about 50 bytes each
_OVERCAST_FRACTION = 0.99  # of the AOI; the few other cells are more probably missed cloud than clear


def detect_clouds(
    scenes: list[Scene], grid: Grid, anchor_grid: Grid, aoi: Aoi | None, imagery: ImagerySettings, pool: Executor
) -> None:
    """Set `detected_mask`, over the composite's `grid`, in each of the calibrated `scenes` that has no mask layer."""
    if not (unmasked := [scene for scene in scenes if not scene.masks]):
        return
    groups, bands = group_by_acquisition(scenes), find_detection_bands(scenes[0])
    # In pixels. Cells and blocks are powers of two, so that no cell straddles two blocks.
    cell_size = min(BLOCK_SIZE, 2 ** max(0, round(math.log2(_CELL_METRES / grid.pixel_metres))))
    pixel_grid = _pad_to_cells(grid, anchor_grid, cell_size)
    cell_grid = Grid(
        grid.crs,
        pixel_grid.transform @ Affine.scale(cell_size),
        pixel_grid.width // cell_size,
        pixel_grid.height // cell_size,
    )
    max_block_size = min(
        BLOCK_SIZE * min(1, round(anchor_grid.pixel_metres / grid.pixel_metres, 2)),
        cell_size * math.sqrt(_MAX_STACK_CELLS / len(groups)),
    )
    block_size = max(cell_size, 2 ** int(math.log2(max(1, max_block_size))))
    # For each date and cell: whether it is cloud-like, shadow-like and observed. Bits are packed along the dates.
    flags = np.zeros((3, math.ceil(len(groups) / 8), *cell_grid.shape), np.uint8)
    windows = list_aoi_windows(pixel_grid, aoi, block_size, anchor_grid)
    blocks = list(map(pixel_grid.crop_window, windows))
    ranges = [file_range for block in blocks for file_range in list_extent_ranges(unmasked, bands, block)]
    with Download(ranges).run_in_background():
        for window, block in zip(windows, blocks, strict=True):
            read_means = partial(_read_cell_means, bands=bands, block=block, cell_size=cell_size, imagery=imagery)
            stack = np.stack(list(pool.map(read_means, groups)), axis=1)
            rows, columns = (slice(axis.start // cell_size, axis.stop // cell_size) for axis in window.toslices())
            flags[:, :, rows, columns] = np.packbits([*flag_outliers(stack), np.isfinite(stack[0])], 1, "little")
    aoi_mask = rasterise_geometry(aoi.to_grid_crs(grid) if aoi else grid.footprint, cell_grid, all_touched=True)
    for index, group in enumerate(groups):
        if targets := [scene for scene in group if not scene.masks]:
            mask = _build_mask(flags[:, index // 8] & (1 << index % 8) != 0, cell_grid, aoi_mask, imagery)
            for scene in targets:
                scene.detected_mask = mask


def describe_detection(scenes: list[Scene]) -> list[str]:
    """Return a note on the clouds that were detected in `scenes`, or [] if detection applied to none."""
    detected = [(scene, scene.detected_mask.cloud_percent) for scene in scenes if scene.detected_mask]
    if not detected:
        return []
    subject = f"{format_count(len(detected), 'scene')} with no usable mask layer"
    if not any(scene.detected_mask and scene.detected_mask.flags.bits.any() for scene in scenes):
        return [f"No clouds were masked in {subject}, as comparing the dates detected none."]
    overcast = dict.fromkeys(scene.acquisition or scene.id for scene, percent in detected if percent == 100)
    overcast_clause = f" Wholly cloud over the area: {format_list(overcast, len(overcast))}." if overcast else ""
    return [
        f"Clouds and their shadows were detected by comparing the dates, and masked, in {subject}.{overcast_clause} "
        'To keep every pixel, set imagery.cloud_mask = "none".'
    ]


def _pad_to_cells(grid: Grid, anchor_grid: Grid, cell_size: int) -> Grid:
    """Return `grid` with a margin, in whole cells that start at the origin of `anchor_grid` whatever the AOI."""
    padded = grid.add_margin(_MARGIN_CELLS * cell_size)
    top, left = (offset % cell_size for offset in padded.find_pixel_offset(anchor_grid) or (0, 0))
    height, width = (math.ceil(size / cell_size) * cell_size for size in (padded.height + top, padded.width + left))
    return padded.crop_window(Window(-left, -top, width, height))


def _read_cell_means(
    group: list[Scene], bands: list[str], block: Grid, cell_size: int, imagery: ImagerySettings
) -> np.ndarray:
    """Return an acquisition's mean blue, red and NIR reflectance in each cell, without what its mask layers flag."""
    reflectance, is_filled = np.zeros((len(bands), *block.shape), np.float32), np.zeros(block.shape, bool)
    for scene in group:
        is_cloudy, is_missing = SceneMask.read(scene, scene.masks, block, imagery).resample(block)
        is_valid = ~(is_filled | is_cloudy | is_missing)
        layers = [layer.filled(0) for _, layer in read_bands(scene, bands, block, is_valid)]
        if len(layers) == len(bands):
            scale, offset = scene.calibration.scale or REFLECTANCE_SCALE, scene.calibration.offset or 0.0
            is_valid &= np.all(layers, axis=0) & ~find_fill_pixels(layers, scale)
            np.copyto(reflectance, np.array(layers, np.float32) * scale + offset, where=is_valid)
            is_filled |= is_valid

    def sum_cells(values: np.ndarray) -> np.ndarray:
        row_sums = values.reshape(-1, block.height // cell_size, cell_size, block.width).sum(axis=2, dtype=np.float32)
        return row_sums.reshape(*row_sums.shape[:2], -1, cell_size).sum(axis=3)

    counts = sum_cells(is_filled)
    means = np.full((3, *counts.shape[1:]), np.nan, np.float32)
    np.divide(sum_cells(reflectance), counts, out=means[: len(bands)], where=counts > 0)
    return means


def _build_mask(flags: np.ndarray, cell_grid: Grid, aoi_mask: np.ndarray, imagery: ImagerySettings) -> DetectedMask:
    is_cloud, is_shadow, is_observed = flags
    is_cloud, is_shadow = filter_flags(is_cloud, is_shadow, is_observed, cell_grid.pixel_metres)
    is_counted = is_observed & aoi_mask
    if is_counted.any() and (is_cloud | is_shadow)[is_counted].mean() >= _OVERCAST_FRACTION:
        is_cloud = is_observed
    is_flagged = dilate_flags(is_cloud | is_shadow, imagery.cloud_buffer / cell_grid.pixel_metres)
    cloud_percent = 100 * is_cloud[is_counted].sum() / max(1, is_counted.sum())
    return DetectedMask(PackedMask.from_array(cell_grid, is_flagged & is_observed), round(float(cloud_percent), 2))
