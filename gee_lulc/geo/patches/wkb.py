"""Encode traced patches as WKB polygons, without a Python object for each."""

import numpy as np
import pyarrow as pa
from numba import njit

from ..grid import LONLAT, Grid, get_transformer, is_same_crs
from .tracing import TracedPatches

_CHUNK_SIZE = 1 << 18  # vertices, which bounds the temporary arrays
_POLYGON_TYPE, _LITTLE_ENDIAN = 3, 1


def encode_polygons(patches: TracedPatches, grid: Grid, is_lonlat: bool) -> pa.Array:
    """Return the polygons in the grid's CRS or in longitude and latitude, with anticlockwise shells.

    Longitudes pass 180° on a map that crosses the antimeridian, so that its polygons stay valid.
    """
    coordinates = np.empty(patches.vertices.shape, "<f8")
    for start in range(0, len(coordinates), _CHUNK_SIZE):
        x, y = grid.transform @ tuple(patches.vertices[start : start + _CHUNK_SIZE].T)
        if is_lonlat and not is_same_crs(grid.crs, LONLAT):
            x, y = get_transformer(grid.crs, LONLAT).transform(x, y)
            x -= 360 * np.round((x - grid.compute_lonlat(np.array(grid.height / 2), np.array(grid.width / 2))[0]) / 360)
        coordinates[start : start + _CHUNK_SIZE] = np.column_stack([x, y])
    offsets, content = _write_polygons(
        coordinates.view(np.uint8), patches.ring_ranges, patches.ring_counts, grid.transform.determinant > 0
    )
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, content))])


@njit(nogil=True, cache=True)
def _write_polygons(
    points: np.ndarray, ring_ranges: np.ndarray, ring_counts: np.ndarray, is_reversed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each polygon's offset, and the bytes of all. `points` holds 16 bytes for each vertex."""
    offsets = np.zeros(len(ring_counts) + 1, np.int64)
    content = np.empty(9 * len(ring_counts) + 4 * len(ring_ranges) + points.size, np.uint8)
    offset = ring = 0
    for polygon in range(len(ring_counts)):
        content[offset] = _LITTLE_ENDIAN
        offset = _write_uint32(content, _write_uint32(content, offset + 1, _POLYGON_TYPE), ring_counts[polygon])
        for _ in range(ring_counts[polygon]):
            start, stop = ring_ranges[ring, 0], ring_ranges[ring, 1]
            offset, ring = _write_uint32(content, offset, stop - start), ring + 1
            for step in range(stop - start):
                point = stop - 1 - step if is_reversed else start + step
                for byte in range(16):
                    content[offset + byte] = points[point, byte]
                offset += 16
        offsets[polygon + 1] = offset
    return offsets, content


@njit(nogil=True, cache=True, inline="always")
def _write_uint32(content: np.ndarray, offset: int, value: int) -> int:
    for byte in range(4):
        content[offset + byte] = value >> 8 * byte & 255
    return offset + 4
