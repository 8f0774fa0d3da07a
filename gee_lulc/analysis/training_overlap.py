"""Reject reference points that lie on a map's training shapes more often than a random sample would."""

import json
import re
from pathlib import Path

import numpy as np
import shapely
from rasterio.features import rasterize
from rasterio.windows import Window

from .._utils.formatting import format_list
from ..errors import VectorError
from ..geo.grid import LONLAT, Grid
from ..io.cog import CREATOR_TAG
from ..io.training_footprint import TRAINING_TAG, decode_training_footprint
from .class_raster import CODE_COUNT, ClassRaster, find_pixels_in_window, map_over_tiles
from .reference_points import SamplePoints
from .strata import Strata

_FALSE_REJECTION_PROBABILITY = 1e-4  # an upper bound for a random sample, in each of the two tests
_MIN_POLYGON_PIXELS = 2  # a smaller shape is treated as a training point


def validate_sample_independence(points: SamplePoints, class_map: ClassRaster, strata: Strata) -> None:
    """Raise `VectorError` if chance does not explain how many of `points` lie on the shapes that trained the map."""
    grid = class_map.grid
    shapes = grid.reproject_geometry(_read_training_shapes(class_map), LONLAT)
    shapes = shapes[np.isfinite(shapely.bounds(shapes)).all(axis=1)]
    pixel_area = abs(grid.transform.determinant)
    is_small = shapely.area(shapes) < _MIN_POLYGON_PIXELS * pixel_area
    rows, columns = (indices[strata.is_used] for indices in class_map.locate_pixels(points.features))
    # Tested separately, so that a few reused training points are not hidden by chance hits on large polygons.
    for description, footprint, all_touched in [
        ("on the points", shapely.buffer(shapes[is_small], 0.01 * pixel_area**0.5, quad_segs=1), True),
        ("inside the polygons", shapes[~is_small], False),
    ]:
        if not footprint.size:
            continue
        is_hit, footprint_pixels = _overlay_footprint(class_map, footprint, all_touched, rows, columns)
        hit_count, expected_count = int(is_hit.sum()), _compute_expected_hits(footprint_pixels, class_map, strata)
        if _compute_tail_bound(hit_count, expected_count, len(is_hit)) < _FALSE_REJECTION_PROBABILITY:
            raise VectorError(
                f"{points.path} is not a validation sample of {class_map.path}: {hit_count:,} of its {len(is_hit):,} "
                f"points lie {description} that the map was trained on (feature "
                f"{format_list(points.features.index[strata.is_used][is_hit], 5)}), where a random sample would have "
                f"about {expected_count:,.1f}. Training data overestimates accuracy. Draw a new random sample with "
                "`gee-lulc validation`, label it, and do not add it to training.polygons."
            )


def _read_training_shapes(class_map: ClassRaster) -> np.ndarray:
    tags = class_map.band.header.tags
    if TRAINING_TAG in tags:
        return decode_training_footprint(tags[TRAINING_TAG])
    web_map_path = class_map.path.with_name("map.html")
    if CREATOR_TAG in tags and class_map.path.name == "classification.tif" and web_map_path.is_file():
        return _read_web_map_shapes(web_map_path)
    return np.empty(0, object)


def _read_web_map_shapes(path: Path) -> np.ndarray:
    """Return the training shapes that folium embedded in map.html, which is the only record for an untagged map."""
    match = re.search(r"geo_json_\w+_add\((\{.*\})\);", path.read_text("utf-8", "replace"))
    try:
        features = json.loads(match[1])["features"] if match else []
        return shapely.from_geojson(np.array([json.dumps(feature["geometry"]) for feature in features], object))
    except (ValueError, LookupError, shapely.errors.ShapelyError):
        return np.empty(0, object)


def _overlay_footprint(
    class_map: ClassRaster, shapes: np.ndarray, all_touched: bool, rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each pixel of `rows` and `columns` is under `shapes`, and the covered pixel count by code."""
    tree, is_hit = shapely.STRtree(shapes), np.zeros(len(rows), bool)

    def overlay_tile(window: Window, tile: Grid) -> np.ndarray | int:
        if not (indices := tree.query(tile.footprint)).size:
            return 0
        mask = rasterize(shapes[indices], tile.shape, transform=tile.transform, all_touched=all_touched, dtype="uint8")
        in_tile, tile_indices = find_pixels_in_window(rows, columns, window)
        is_hit[in_tile] = mask[tile_indices]
        return np.bincount(class_map.read_codes(tile)[mask > 0], minlength=CODE_COUNT)

    counts = sum(map_over_tiles(overlay_tile, class_map.grid, "Checking for training points"), np.zeros(CODE_COUNT))
    return is_hit, np.asarray(counts)


def _compute_expected_hits(footprint_pixels: np.ndarray, class_map: ClassRaster, strata: Strata) -> float:
    """Return the mean number of a random sample's points in the footprint, or for other strata its upper bound."""
    area_table, sample_sizes = class_map.area_table, np.bincount(strata.indices)
    covered_fractions = footprint_pixels[area_table.legend.codes] / area_table.pixels
    if strata.source is None:
        return float(sample_sizes @ covered_fractions)
    # The footprint's overlap with other strata is unknown, so assume that it fills the most densely sampled first.
    order = np.argsort(strata.hectares / sample_sizes)
    cumulative_areas, cumulative_sizes = strata.hectares[order].cumsum(), sample_sizes[order].cumsum()
    return float(np.interp(covered_fractions @ area_table.hectares, [0, *cumulative_areas], [0, *cumulative_sizes]))


def _compute_tail_bound(hit_count: int, expected_count: float, point_count: int) -> float:
    """Return Hoeffding's bound on the probability of `hit_count` or more hits among independent points."""
    if hit_count <= expected_count + 1e-9:
        return 1.0
    observed = np.array([hit_count, point_count - hit_count])
    expected = np.array([expected_count, point_count - expected_count])
    return float(np.exp(observed @ np.log(expected / observed.clip(1))))
