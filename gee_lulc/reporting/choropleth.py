"""Compute the SVG paths and the colour classes of a choropleth map, which templates/choropleth.html renders."""

from itertools import pairwise
from typing import Any

import numpy as np
import shapely

from ..core.colours import interpolate_ramp
from ..geo.grid import Grid
from .axes import compute_ticks
from .map_images import MapImages

HEAT_COLOURS = ("#fff5c0", "#fed976", "#fd8d3c", "#e31a1c", "#6d0020")
SHARE_COLOURS = ("#f3f1f8", "#bcbddc", "#807dba", "#3f007d")
_SIGNED_COLOURS = ("#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b")
_VIEW_SIZE = 2000  # SVG units along the longer side. Coordinates are rounded to integers


def compute_choropleth_layout(shapes: np.ndarray, grid: Grid) -> dict[str, Any]:
    """Return a north-up SVG path of each of `shapes`, which are in (column, row) of `grid` and are clipped to it."""
    shapes = shapely.intersection(shapes, shapely.box(0, 0, grid.width, grid.height))
    shapes = shapely.transform(shapes, lambda x, y: grid.transform @ (x, y), interleaved=False)
    view = grid.orient_north_up().cover_bounds(tuple(shapely.total_bounds(shapes)))
    images = MapImages(view, np.empty(0), np.empty(0), np.empty(0))
    size = images.compute_display_size(_VIEW_SIZE)
    to_view = np.divide(size, (view.width, view.height))
    shapes = shapely.transform(shapes, lambda xy: np.column_stack(~view.transform @ tuple(xy.T)) * to_view)
    paths = list(map(_format_path, shapely.simplify(shapes, 1)))
    return {"paths": paths, "size": size, "scale_bar": images.compute_scale_bar()}


def classify_choropleth(values: np.ndarray, ramp: tuple[str, ...], unit: str = "") -> dict[str, Any]:
    """Return each value's colour, or None for NaN, and the (label, colour) of each class.

    The classes are equal round intervals between the 2nd and 98th percentiles, and the outer two are open.
    """
    low, high = np.nanpercentile(values, [2, 98])
    breaks = compute_ticks(low, high)[1:-1].round(10) if high - low > 1e-9 * abs(high) else np.array([high])
    colours = interpolate_ramp(ramp, np.linspace(0, len(ramp) - 1, len(breaks) + 1))
    labels = [
        f"under {breaks[0]:g}{unit}",
        *(f"{start:g} to {end:g}{unit}" for start, end in pairwise(breaks)),
        f"{breaks[-1]:g}{unit} or more",
    ]
    indices = np.searchsorted(breaks, values, "right")
    fills = [None if np.isnan(value) else colours[index] for value, index in zip(values, indices, strict=True)]
    return {"fills": fills, "classes": list(zip(labels, colours, strict=True))}


def classify_signed_choropleth(values: np.ndarray) -> dict[str, Any]:
    """As `classify_choropleth`, with a neutral class around 0 and a colour for each sign."""
    step = compute_ticks(0, max(np.nanpercentile(np.abs(values), 98), 0.1))[-1]
    limits = np.array([step / 10, step / 2])
    indices = np.sign(np.nan_to_num(values)).astype(int) * np.searchsorted(limits, np.abs(values), "right")
    small, large = (f"{limit:g}" for limit in limits)
    labels = [
        f"−{large} or less",
        f"−{small} to −{large}",
        f"within ±{small}",
        f"+{small} to +{large}",
        f"+{large} or more",
    ]
    fills = [
        None if np.isnan(value) else _SIGNED_COLOURS[index + 2] for value, index in zip(values, indices, strict=True)
    ]
    return {"fills": fills, "classes": list(zip(labels, _SIGNED_COLOURS, strict=True))}


def _format_path(shape: shapely.Geometry | None) -> str:
    rings = shapely.get_rings(shapely.get_parts(shape))
    coordinates = (shapely.get_coordinates(ring)[:-1].round().astype(int).ravel().tolist() for ring in rings)
    return "".join(f"M{' '.join(map(str, ring))}Z" for ring in coordinates)
