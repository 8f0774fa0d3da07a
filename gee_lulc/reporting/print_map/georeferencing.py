"""The coordinates, scale bar, north arrow and CRS caption of a print map."""

import math
from collections.abc import Iterator

import numpy as np

from ...geo.grid import GEOD, LONLAT, Grid, get_transformer, parse_crs
from .page import GREY, INK, WHITE, Box, Item, Lines, Polygon, Text

_MIN_TICK_SPACING, _MIN_CORNER_DISTANCE = 8, 2  # in units of the font size


def round_down_to_step(value: float) -> float:
    """Return the largest of 1, 2 or 5 times a power of ten that is at most `value`."""
    power = 10.0 ** math.floor(math.log10(value))
    return power * (5 if value >= 5 * power else 2 if value >= 2 * power else 1)


def describe_crs(grid: Grid) -> str:
    crs = parse_crs(grid.crs)
    identifier = crs.to_json_dict().get("id")
    name = crs.name
    if name.lower() in ("unknown", "unnamed", "undefined"):
        name = crs.coordinate_operation.method_name if crs.coordinate_operation else "Longitude and latitude"
    code = f" ({identifier['authority']}:{identifier['code']})" if identifier else ""
    return f"CRS: {name}{code}. Unit: {crs.axis_info[0].unit_name}."


def draw_coordinates(grid: Grid, frame: Box, size: float) -> list[Item]:
    """Return the frame, with the CRS's coordinates below and on the left, and degrees on the other two sides."""
    items: list[Item] = [Lines([frame.ring], 0.6)]
    fractions, is_geographic = np.linspace(0, 1, 33), parse_crs(grid.crs).is_geographic
    for axis, edge in ((0, 1), (1, 0), (0, 0), (1, 1)):  # bottom, left, top and right
        positions = np.roll([fractions, np.full_like(fractions, edge)], axis, axis=0)
        coordinates = grid.transform @ (positions[0] * grid.width, positions[1] * grid.height)
        is_degrees = is_geographic or axis == edge
        if is_degrees and not is_geographic:
            coordinates = get_transformer(grid.crs, LONLAT).transform(*coordinates)
        values, length = coordinates[axis], (frame.width, frame.height)[axis]
        if not np.isfinite(values).all():
            continue
        values = np.unwrap(values, period=360) if is_degrees else values
        for fraction, label in _iter_ticks(values, length / size, ("EW", "NS")[axis] if is_degrees else ""):
            start = np.roll([fraction, edge], axis) * (frame.width, frame.height) + (frame.left, frame.top)
            normal = np.roll([0, size], axis)
            items.append(Lines([np.array([start, start + normal * (0.4 if edge else -0.4)])], 0.6))
            x, y = start + normal * (1.4 if edge else -0.7)
            items.append(Text(label, x, y, size, "center", GREY, is_vertical=bool(axis)))
    return items


def _iter_ticks(values: np.ndarray, length: float, hemispheres: str) -> Iterator[tuple[float, str]]:
    """Yield the fraction of an edge at which each round value lies, and its label. `values` are evenly spaced on it."""
    if not ((np.diff(values) > 0).all() or (np.diff(values) < 0).all()):  # as around a pole
        return
    step = round_down_to_step(np.ptp(values) / length * _MIN_TICK_SPACING * 2.5)
    decimals, order = max(0, -math.floor(math.log10(step))), np.argsort(values)
    format_value = f"{{:,.{decimals}f}}".format
    for index in range(math.ceil(values.min() / step), math.floor(values.max() / step) + 1):
        value, fraction = index * step, float(np.interp(index * step, values[order], order / (len(values) - 1)))
        if min(fraction, 1 - fraction) * length < _MIN_CORNER_DISTANCE:
            continue
        if not hemispheres:
            yield fraction, format_value(value).replace("-", "−")
            continue
        value = round((value + 180) % 360 - 180, decimals)
        yield fraction, f"{format_value(abs(value))}°{hemispheres[value < 0] * bool(value % 180)}"


def draw_scale_bar(left: float, top: float, max_width: float, metres_per_point: float, size: float) -> list[Item]:
    metres = round_down_to_step(max_width * metres_per_point)
    unit, unit_metres = ("km", 1000) if metres >= 1000 else ("m", 1)
    bar = Box(left, top, metres / metres_per_point, 0.5 * size)
    part_count = 4 if f"{metres:e}"[0] == "2" else 5
    width = bar.width / part_count
    return [
        *(Polygon(Box(left + part * width, top, width, bar.height).ring, INK) for part in range(0, part_count, 2)),
        Lines([bar.ring], 0.6),
        Text("0", left, top + 1.7 * size, size, "center"),
        Text(f"{metres / unit_metres:,g} {unit}", bar.right, top + 1.7 * size, size, "center"),
    ]


def draw_north_arrow(grid: Grid, frame: Box, centre: tuple[float, float], size: float) -> list[Item]:
    """Return an arrow at `centre` that is parallel to the meridian through the centre of the map."""
    to_pixels, map_centre = ~grid.transform, grid.transform @ (grid.width / 2, grid.height / 2)
    longitude, latitude = get_transformer(grid.crs, LONLAT).transform(*map_centre)
    south = get_transformer(LONLAT, grid.crs).transform(*GEOD.fwd(longitude, latitude, 180, 10)[:2])
    offset = np.subtract(to_pixels @ map_centre, to_pixels @ south) * (frame.width, frame.height) / grid.shape[::-1]
    up = np.array([0, -1.0]) if parse_crs(grid.crs).is_geographic else offset / np.hypot(*offset)
    basis = size * np.array([(-up[1], up[0]), up])
    outline = np.array([(0, 0.9), (-0.65, -1.7), (0, -1.1), (0.65, -1.7), (0, 0.9)]) @ basis + centre
    x, y = centre + 1.65 * size * up
    return [
        Polygon(outline, WHITE),
        Polygon(outline[:3], INK),
        Lines([outline], 0.6),
        Text("N", x, y + 0.37 * size, size, "center"),
    ]
