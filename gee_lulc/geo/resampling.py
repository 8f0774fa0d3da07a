"""Nearest-neighbour resampling between grids."""

from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np
from rasterio.windows import Window

from .grid import Grid, get_transformer, is_same_crs, parse_crs

_mapping_lock = Lock()


@dataclass(frozen=True)
class PixelMapping:
    """For each pixel of a target grid, the pixel in `window` of the source grid that contains its centre."""

    window: Window
    rows: np.ndarray | None = None  # None if `window` is identical to the target grid
    columns: np.ndarray | None = None
    outside_mask: np.ndarray | None = None

    def resample_array(self, values: np.ndarray) -> np.ndarray:
        if self.rows is None or self.columns is None:
            return values
        if self.rows.ndim == 1:
            has_same_columns = np.array_equal(self.columns, np.arange(values.shape[-1]))  # as in a south-up file
            return (values if has_same_columns else values.take(self.columns, axis=-1)).take(self.rows, axis=-2)
        return np.ascontiguousarray(values[..., self.rows, self.columns])

    def resample_masked_array(self, values: np.ma.MaskedArray) -> np.ma.MaskedArray:
        resampled = self.resample_array(values.data)
        mask: Any = values.mask if values.mask is np.ma.nomask else self.resample_array(np.asarray(values.mask))
        if self.outside_mask is not None:
            mask = mask | np.broadcast_to(self.outside_mask, resampled.shape)
        return np.ma.MaskedArray(resampled, mask)

    def crop_target(self, shape: tuple[int, int]) -> tuple[Window, "PixelMapping"]:
        """Return the window of an axis-aligned target of `shape` that the source covers, and that window's mapping."""
        if self.rows is None or self.columns is None or self.outside_mask is None:
            return Window(0, 0, shape[1], shape[0]), self
        rows, columns = (np.flatnonzero(~self.outside_mask.all(axis=axis)) for axis in (1, 0))
        window = Window(int(columns[0]), int(rows[0]), len(columns), len(rows))
        return window, PixelMapping(self.window, self.rows[rows], self.columns[columns])

    def select_source_windows(self, windows: list[Window], is_needed: np.ndarray) -> list[Window]:
        """Return those `windows`, which tile `window`, that supply a pixel of the target's mask `is_needed`."""
        if self.outside_mask is not None:
            is_needed = is_needed & ~self.outside_mask
        if len(windows) == 1:
            return windows if is_needed.any() else []
        rows = np.arange(self.window.height) if self.rows is None else self.rows
        columns = np.arange(self.window.width) if self.columns is None else self.columns
        if rows.ndim == 2:  # reduce it to the identity mapping
            is_source_needed = np.zeros((self.window.height, self.window.width), bool)
            is_source_needed[rows[is_needed], columns[is_needed]] = True
            return PixelMapping(self.window).select_source_windows(windows, is_source_needed)

        def find_target_slice(indices: np.ndarray, start: int, length: int) -> slice:
            matches = np.flatnonzero((indices >= start) & (indices < start + length))  # contiguous, as monotonic
            return slice(matches[0], matches[-1] + 1) if matches.size else slice(0)

        return [
            window
            for window in windows
            if is_needed[
                find_target_slice(rows, window.row_off - self.window.row_off, window.height),
                find_target_slice(columns, window.col_off - self.window.col_off, window.width),
            ].any()
        ]


def get_pixel_mapping(source: Grid, target: Grid) -> PixelMapping | None:
    with _mapping_lock:  # the threads of all dates request the same mapping concurrently
        return _compute_pixel_mapping(source, target)


@lru_cache(maxsize=16)
def _compute_pixel_mapping(source: Grid, target: Grid) -> PixelMapping | None:
    if offset := target.find_pixel_offset(source):
        row, col = offset
        if 0 <= row <= source.height - target.height and 0 <= col <= source.width - target.width:
            return PixelMapping(Window(col, row, target.width, target.height))
    # Exact for each pixel, unlike GDAL's warper, whose approximation would make results depend on the tiling.
    if is_same_crs(source.crs, target.crs) and source.is_axis_aligned and target.is_axis_aligned:
        relative = ~source.transform @ target.transform
        rows = relative.f + relative.e * (np.arange(target.height) + 0.5)
        cols = relative.c + relative.a * (np.arange(target.width) + 0.5)
    else:
        x, y = get_transformer(target.crs, source.crs).transform(
            *target.compute_pixel_centres(*np.indices(target.shape))
        )
        if parse_crs(source.crs).is_geographic:
            x = x - 360 * np.round((x - source.footprint.centroid.x) / 360)
        cols, rows = ~source.transform @ (x, y)
    rows, cols = (
        np.floor(np.nan_to_num(index + 1e-6, nan=-1).clip(-1, 2**30)).astype(np.int32) for index in (rows, cols)
    )
    is_row_inside, is_col_inside = (rows >= 0) & (rows < source.height), (cols >= 0) & (cols < source.width)
    is_inside = is_row_inside[:, None] & is_col_inside if rows.ndim == 1 else is_row_inside & is_col_inside
    if not is_inside.any():
        return None
    used_rows, used_cols = (
        (rows[is_row_inside], cols[is_col_inside]) if rows.ndim == 1 else (rows[is_inside], cols[is_inside])
    )
    top, left, bottom, right = int(used_rows.min()), int(used_cols.min()), int(used_rows.max()), int(used_cols.max())
    window = Window(left, top, right - left + 1, bottom - top + 1)
    return PixelMapping(
        window, rows.clip(top, bottom) - top, cols.clip(left, right) - left, None if is_inside.all() else ~is_inside
    )
