"""The exact fraction of each pixel that each zone covers.

As in a font rasteriser, each boundary segment adds signed coverage to all pixels to its right. Only boundaries need
geometric operations, which makes this faster than exactextract, especially on large zones.
"""

from collections.abc import Iterator

import numpy as np
import shapely
from rasterio.windows import Window

_BATCH_PIXELS = 300_000  # bounds memory where zones overlap, and keeps the arrays in cache


def iter_coverage_fractions(shapes: np.ndarray, window: Window) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of (index in `shapes`, flat pixel index in `window`, coverage fraction).

    `shapes` are valid polygons in (column, row) coordinates, with anticlockwise exterior rings.
    """
    bounds = make_window_box(window).bounds
    corners = shapely.bounds(shapes).reshape(-1, 2, 2).clip(bounds[:2], bounds[2:])
    batches = (corners[:, 1] - corners[:, 0] + 2).prod(axis=1).cumsum() // _BATCH_PIXELS
    for batch in np.split(np.arange(len(shapes)), np.flatnonzero(np.diff(batches)) + 1):
        shape_indices, starts, lengths, fractions = _compute_coverage_runs(shapes[batch], window)
        yield batch[shape_indices].repeat(lengths), _concatenate_ranges(starts, lengths), fractions.repeat(lengths)


def make_window_box(window: Window) -> shapely.Polygon:
    return shapely.box(window.col_off, window.row_off, window.col_off + window.width, window.row_off + window.height)


def _compute_coverage_runs(shapes: np.ndarray, window: Window) -> tuple[np.ndarray, ...]:
    """Return the shape index, first flat pixel index, length and fraction of each row run of constant coverage."""
    polygons, shape_by_polygon = shapely.get_parts(shapes, return_index=True)
    rings, polygon_by_ring = shapely.get_rings(polygons, return_index=True)
    points, ring_by_point = shapely.get_coordinates(rings, return_index=True)
    edges = np.flatnonzero(ring_by_point[1:] == ring_by_point[:-1])
    points -= [window.col_off, window.row_off]
    edge_indices, starts, ends = _split_edges(points[edges], points[edges + 1], (window.width, window.height))

    shape_indices, coverage = (
        shape_by_polygon[polygon_by_ring[ring_by_point[edges]]][edge_indices],
        starts[:, 1] - ends[:, 1],
    )
    (x_fractions, _), (cols, rows) = np.modf((starts + ends).T / 2)
    array_shape = (len(shapes), window.height + 1, window.width + 2)
    flat_indices = np.ravel_multi_index((shape_indices, rows.astype(int), cols.astype(int)), array_shape)
    # A segment covers the fraction of its pixel that lies to its right, and all of the next pixel.
    flat_indices, inverse = np.unique(np.concatenate([flat_indices, flat_indices + 1]), return_inverse=True)
    fractions = np.bincount(inverse, np.concatenate([coverage * (1 - x_fractions), coverage * x_fractions])).cumsum()
    covered = np.flatnonzero(fractions[:-1] > 1e-9)
    shape_indices, rows, cols = np.unravel_index(flat_indices[covered], array_shape)
    return shape_indices, rows * window.width + cols, np.diff(flat_indices)[covered], fractions[covered]


def _split_edges(starts: np.ndarray, ends: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Split edges at pixel borders, and return each segment's edge index, start and end, clamped to the window."""
    deltas, all_edges = ends - starts, np.arange(len(starts))
    edges, points, edge_fractions = (
        [all_edges, all_edges],
        [starts, ends],
        [np.zeros(len(starts)), np.ones(len(starts))],
    )
    for axis, length in enumerate(size):
        first = (np.floor(np.minimum(starts, ends)[:, axis]) + 1).clip(0, length + 1).astype(int)
        stop = np.ceil(np.maximum(starts, ends)[:, axis]).clip(first, length + 1).astype(int)
        edges.append(crossing_edges := all_edges.repeat(stop - first))
        edge_fractions.append(
            (_concatenate_ranges(first, stop - first) - starts[crossing_edges, axis]) / deltas[crossing_edges, axis]
        )
        points.append(starts[crossing_edges] + edge_fractions[-1][:, None] * deltas[crossing_edges])
    order = np.argsort(2 * np.concatenate(edges) + np.concatenate(edge_fractions), kind="stable")
    edge_indices, vertices = np.concatenate(edges)[order], np.concatenate(points)[order].clip(0, size)
    segments = np.flatnonzero((edge_indices[1:] == edge_indices[:-1]) & (vertices[1:, 1] != vertices[:-1, 1]))
    return edge_indices[segments], vertices[segments], vertices[segments + 1]


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` for each start and length."""
    return (starts - lengths.cumsum() + lengths).repeat(lengths) + np.arange(lengths.sum())
