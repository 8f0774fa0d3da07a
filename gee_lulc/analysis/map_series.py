"""Measure a series of maps that share a grid and a legend: areas, transitions and each pixel's first change."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..core.colours import interpolate_ramp
from ..core.legend import Legend, MapClass
from ..geo.grid import Grid
from ..geo.pixel_area import sum_class_areas
from ..io.tile_store import RasterSpec
from .change_raster import BASE_CLASSES, CHANGE_SPEC, encode_transition

FIRST_CHANGE_NODATA = 255
SERIES_SPECS = [CHANGE_SPEC, RasterSpec("first_change", ["first_change"], "uint8", FIRST_CHANGE_NODATA)]
_PERIOD_COLOURS = ("#f2ba28", "#e25c30", "#962667", "#1e105a")  # from the earliest to the latest


@dataclass(frozen=True)
class SeriesAreas:
    """Hectares. Classes are legend indices."""

    common: np.ndarray  # (periods, classes), of the ground that is mapped in every period
    steps: np.ndarray  # (periods − 1, from, to), between consecutive periods
    overall: np.ndarray  # (from, to), between the first period and the last
    first_change: np.ndarray  # by the value in first_change.tif

    def __add__(self, other: "SeriesAreas") -> "SeriesAreas":
        return SeriesAreas(*map(np.add, vars(self).values(), vars(other).values()))


def compare_series_tile(
    classes: np.ndarray, valid: np.ndarray, tile: Grid, class_count: int
) -> tuple[list[np.ndarray], SeriesAreas]:
    """Return the rasters of `SERIES_SPECS` and the areas, for class indices of (periods, rows, columns)."""

    def sum_hectares(codes: np.ndarray, is_included: Any, code_count: int) -> np.ndarray:
        return sum_class_areas(np.where(is_included, codes, np.uint16(code_count)), tile, code_count + 1)[1, :-1]

    def sum_transitions(first: int, second: int) -> np.ndarray:
        cells = classes[first] * np.uint16(class_count) + classes[second]
        return sum_hectares(cells, valid[first] & valid[second], class_count**2).reshape(class_count, class_count)

    period_count, is_common, is_compared = len(classes), valid.all(axis=0), valid.sum(axis=0) > 1
    first_change, first_classes = np.zeros((2, *tile.shape), np.uint8)
    for period in reversed(range(period_count)):
        np.copyto(first_classes, classes[period], where=valid[period])
    for period in reversed(range(period_count)):
        first_change[valid[period] & (classes[period] != first_classes)] = period
    first_change[~is_compared] = FIRST_CHANGE_NODATA
    change = encode_transition(classes[0].astype(np.uint16), classes[-1], class_count) * (classes[0] != classes[-1])
    change[~(valid[0] & valid[-1])] = CHANGE_SPEC.nodata
    return [change, first_change], SeriesAreas(
        np.array([sum_hectares(indices, is_common, class_count) for indices in classes]),
        np.array([sum_transitions(*pair) for pair in pairwise(range(period_count))]),
        sum_transitions(0, -1),
        sum_hectares(first_change, is_compared, period_count),
    )


def build_first_change_legend(names: list[str]) -> Legend:
    """Return the legend of first_change.tif, whose value is the zero-based index of the period."""
    positions = np.linspace(len(_PERIOD_COLOURS) - 1, 0, len(names) - 1)[::-1]
    colours = interpolate_ramp(_PERIOD_COLOURS, positions)
    return Legend((BASE_CLASSES[0], *map(MapClass, range(1, len(names)), names[1:], colours)))
