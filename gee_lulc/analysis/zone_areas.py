"""Measure the area of each class in each zone. A boundary pixel is weighted by its fraction inside."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import shapely
from rasterio.windows import Window

from ..core.legend import Legend
from ..geo.grid import Grid
from ..geo.pixel_area import compute_pixel_hectares
from ..geo.polygon_coverage import iter_coverage_fractions, make_window_box
from .class_raster import CODE_COUNT, UNMAPPED_CODE, ClassRaster, map_over_tiles
from .vector_input import make_outside_map_error
from .zones import Zones

_MIN_PIXELS = 1e-6  # less is rounding error at a pixel edge


@dataclass(frozen=True)
class ZoneAreas:
    legend: Legend  # the classes that occur in any zone
    pixels: np.ndarray  # (zones, classes)
    hectares: np.ndarray  # (zones, classes)


def measure_zone_areas(class_map: ClassRaster, zones: Zones) -> ZoneAreas:
    """Return each class's area in each of `zones`, which must have been read for the grid of `class_map`."""
    tree = shapely.STRtree(zones.shapes)

    def measure_tile(window: Window, tile: Grid) -> list[np.ndarray]:
        zone_indices = tree.query(make_window_box(window))
        return list(_iter_tile_areas(class_map, zones, zone_indices, window, tile)) if zone_indices.size else []

    batches = [
        batch for batches in map_over_tiles(measure_tile, class_map.grid, "Measuring zones") for batch in batches
    ]
    zone_indices, codes, *areas = np.hstack([np.empty((4, 0)), *batches])
    if not codes.size:
        raise make_outside_map_error(zones.features, zones.path, class_map.band)
    present_codes, class_indices = np.unique(codes.astype(int), return_inverse=True)
    legend = class_map.build_legend(present_codes.tolist())
    keys, shape = zone_indices.astype(int) * len(legend) + class_indices, (len(zones.names), len(legend))
    return ZoneAreas(legend, *(np.bincount(keys, weights, shape[0] * shape[1]).reshape(shape) for weights in areas))


def _iter_tile_areas(
    class_map: ClassRaster, zones: Zones, zone_indices: np.ndarray, window: Window, tile: Grid
) -> Iterator[np.ndarray]:
    """Yield arrays whose four rows are zone indices, codes, pixels and hectares."""
    codes, pixel_hectares = class_map.read_codes(tile).ravel(), compute_pixel_hectares(tile).ravel()
    present_codes = np.flatnonzero(np.bincount(codes))
    class_map.validate_class_count(len(present_codes) - (present_codes[-1] == UNMAPPED_CODE))
    indices_by_code = np.zeros(CODE_COUNT, np.uint8)
    indices_by_code[present_codes] = np.arange(len(present_codes))
    class_indices = indices_by_code.take(codes)
    for shape_indices, pixel_indices, fractions in iter_coverage_fractions(zones.shapes[zone_indices], window):
        keys = shape_indices * len(present_codes) + class_indices.take(pixel_indices)
        pixels = np.bincount(keys, fractions)
        hectares = np.bincount(keys, fractions * pixel_hectares.take(pixel_indices))
        keys = np.flatnonzero(pixels > _MIN_PIXELS)
        shape_indices, code_indices = np.divmod(keys, len(present_codes))
        batch = np.array([zone_indices[shape_indices], present_codes[code_indices], pixels[keys], hectares[keys]])
        yield batch[:, batch[1] != UNMAPPED_CODE]
