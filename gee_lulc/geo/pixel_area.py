"""Geodesic areas of a tile's pixels, and their sums by class."""

import numpy as np

from .grid import Grid


def compute_pixel_hectares(tile: Grid) -> np.ndarray:
    return np.outer(*compute_area_factors(tile))


def sum_class_areas(codes: np.ndarray, tile: Grid, code_count: int) -> np.ndarray:
    """Return the pixel count and hectares of each code below `code_count`, with shape (2, code_count).

    Rows are run-length encoded first, because there are far fewer runs than pixels.
    """
    is_run_start = np.ones(codes.shape, bool)
    np.not_equal(codes[:, 1:], codes[:, :-1], out=is_run_start[:, 1:])
    starts = np.flatnonzero(is_run_start)
    run_codes, run_lengths = codes.take(starts).astype(np.intp), np.diff(starts, append=codes.size)
    (row_factors, column_factors), rows = compute_area_factors(tile), starts // tile.width
    cols, cumulative_factors = starts - rows * tile.width, np.append(0, column_factors.cumsum())
    hectares = row_factors[rows] * (cumulative_factors[cols + run_lengths] - cumulative_factors[cols])
    return np.array([np.bincount(run_codes, weights, code_count) for weights in (run_lengths, hectares)])


def compute_area_factors(tile: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return row and column factors whose product is a pixel's hectares. It is exact on the central row and column."""
    rows, cols = (np.linspace(0, length - 1, 9) for length in tile.shape)
    row_areas, column_areas = (
        tile.compute_pixel_areas(rows, np.full(9, cols[4])),
        tile.compute_pixel_areas(np.full(9, rows[4]), cols),
    )
    return (
        np.interp(np.arange(tile.height), rows, row_areas / 1e4),
        np.interp(np.arange(tile.width), cols, column_areas / column_areas[4]),
    )
