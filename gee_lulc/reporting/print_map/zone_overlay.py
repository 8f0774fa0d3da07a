"""The outlines and labels of zones on a print map."""

from collections.abc import Sequence

import numpy as np
import shapely

from ..._utils.formatting import format_count, format_list
from .page import LINE_HEIGHT, WHITE, Box, Item, Lines, MeasureText, Text, clean_text, wrap_text

_MAX_LABEL_WIDTH = 11  # in units of the font size
# Positions tried around a zone's pole of inaccessibility, in units of half the label's size.
_LABEL_SHIFTS = ((0, 0), (0, -1), (0, 1), (-1, 0), (1, 0), (0, -2), (0, 2), (-1, -1), (1, -1), (-1, 1), (1, 1))


def draw_zones(
    zones: Sequence[tuple[str, shapely.Geometry]], frame: Box, size: float, measure: MeasureText
) -> tuple[list[Item], list[str]]:
    """Return the items and warnings for named shapes, whose coordinates are fractions of `frame`.

    Larger zones are labelled first, and a label that would cover another is left out.
    """
    frame_shape = shapely.Polygon(frame.ring)
    shapes = shapely.transform(
        [shape for _, shape in zones], lambda xy: xy * (frame.width, frame.height) + (frame.left, frame.top)
    )
    outlines = shapely.get_parts(shapely.intersection(shapely.boundary(shapes), frame_shape.buffer(0.01)))
    lines = [shapely.get_coordinates(line) for line in shapely.simplify(outlines, 0.05) if line.length]
    items: list[Item] = [Lines(lines, size / 4.5, WHITE), Lines(lines, size / 10)]
    visible_shapes = shapely.intersection(shapely.make_valid(shapes), frame_shape)
    label_boxes, omitted_names = list[shapely.Polygon](), []
    for index in np.argsort(-shapely.area(visible_shapes), kind="stable"):
        name, parts = clean_text(zones[index][0]), shapely.get_parts(visible_shapes[index])
        if not name or not visible_shapes[index].area:
            continue
        shape = parts[shapely.area(parts).argmax()]
        label = wrap_text(name, _MAX_LABEL_WIDTH, measure)
        half_size = size / 2 * np.array([max(map(measure, label)) + 0.6, LINE_HEIGHT * len(label)])
        centres = shapely.maximum_inscribed_circle(shape, 0.5).coords[0] + half_size * _LABEL_SHIFTS
        for centre in np.clip(centres, frame.ring[0] + half_size, frame.ring[2] - half_size):
            x, y = centre
            box = shapely.box(*(centre - half_size), *(centre + half_size))
            if shapely.intersects_xy(shape, x, y) and not shapely.intersects(box, label_boxes).any():
                label_boxes.append(box)
                items += [
                    Text(line, x, y - half_size[1] + size * (1 + LINE_HEIGHT * row), size, "center", has_halo=True)
                    for row, line in enumerate(label)
                ]
                break
        else:
            omitted_names.append(name)
    warning = (
        f"There is no room for {format_count(len(omitted_names), 'zone label')}: {format_list(omitted_names)}. "
        "Use a larger --paper, or a --name-field with shorter names."
    )
    return items, [warning] * bool(omitted_names)
