"""The shapes that a map was trained on, as a metadata tag of bounded size."""

import base64
import zlib

import numpy as np
import shapely

from ..geo.grid import LONLAT, Grid, reproject_geometry

TRAINING_TAG = "GEE_LULC_TRAINING"
MAX_TAG_LENGTH = 24_000  # older GDAL versions drop a GeoTIFF's metadata above 32,000 bytes
_MAX_VERTICES = 10_000
_MAX_SHAPE_VERTICES = 200
_MAX_DECODED_BYTES = 1_000_000
_DEGREE_DECIMALS = 7


def encode_training_footprint(shapes: np.ndarray, crs: str, grid: Grid) -> str:
    """Return `shapes` as compressed WKT in degrees, or a random subset of them that fits in `MAX_TAG_LENGTH`.

    A subset is sufficient, because `assess` compares the points inside it with the number expected by chance.
    """
    shapes = grid.reproject_geometry(shapes[np.random.default_rng(0).permutation(len(shapes))[:_MAX_VERTICES]], crs)
    pixel_size = abs(grid.transform.determinant) ** 0.5
    shapes = shapely.simplify(shapes, pixel_size / 4)
    for exponent in range(16):
        is_complex = shapely.get_num_coordinates(shapes) > _MAX_SHAPE_VERTICES
        shapes[is_complex] = shapely.simplify(shapes[is_complex], pixel_size * 2**exponent, preserve_topology=False)
    shapes = shapes[shapely.get_num_coordinates(shapes).cumsum() <= _MAX_VERTICES]
    lines = shapely.to_wkt(reproject_geometry(shapes, grid.crs, LONLAT), _DEGREE_DECIMALS).tolist()
    while len(tag := base64.b64encode(zlib.compress("\n".join(lines).encode())).decode()) > MAX_TAG_LENGTH:
        lines = lines[: int(0.95 * len(lines) * MAX_TAG_LENGTH / len(tag))]
    return tag


def decode_training_footprint(tag: str) -> np.ndarray:
    """Return the shapes in `tag`, in degrees. The array is empty if `tag` is corrupt."""
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(tag), _MAX_DECODED_BYTES).decode()
        return shapely.from_wkt(np.array(text.splitlines(), object))
    except (ValueError, zlib.error, shapely.errors.ShapelyError):
        return np.empty(0, object)
