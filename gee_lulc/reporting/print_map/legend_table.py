"""The legend of a print map: a swatch, a wrapped name, an area and a share for each class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.legend import Legend
from .page import GREY, LINE_HEIGHT, Box, Item, Lines, MeasureText, Polygon, Text, clean_text, wrap_text

# In units of the font size.
_NAME_OFFSET, _CELL_GAP, _COLUMN_GAP, _ROW_GAP, _HEADER_HEIGHT = 2.2, 1.1, 2.5, 0.45, 2.0
_HEADER = ("Hectares", "Share")


@dataclass(frozen=True)
class LegendRow:
    colour: str
    name: str
    figures: tuple[str, ...]


def list_legend_rows(legend: Legend, hectares: Sequence[float | None]) -> list[LegendRow]:
    total = sum(filter(None, hectares)) or 1
    decimals = 0 if total >= 1e5 else 1 if total >= 10 else 3

    def format_value(value: float, decimals: int) -> str:
        return f"<{10**-decimals:.{decimals}f}" if value and not round(value, decimals) else f"{value:,.{decimals}f}"

    def format_figures(area: float | None) -> tuple[str, str]:
        return ("", "") if area is None else (format_value(area, decimals), f"{format_value(100 * area / total, 1)}%")

    return [
        LegendRow(entry.colour, clean_text(entry.name), format_figures(area))
        for entry, area in zip(legend, hectares, strict=True)
    ]


class LegendTable:
    """`rows` in `column_count` columns. Its dimensions are in units of the font size."""

    def __init__(self, rows: list[LegendRow], column_count: int, max_name_width: float, measure: MeasureText) -> None:
        entries = [(row, wrap_text(row.name, max_name_width, measure)) for row in rows]
        row_count = math.ceil(len(rows) / column_count)
        self.columns = [entries[start : start + row_count] for start in range(0, len(rows), row_count)]
        self.line_count = sum(len(lines) for _, lines in entries)
        right = _NAME_OFFSET + max(measure(line) for _, lines in [*entries, (None, ["Class"])] for line in lines)
        self.figure_rights = []
        for cells in zip(_HEADER, *(row.figures for row in rows), strict=True):
            right += _CELL_GAP + max(map(measure, cells))
            self.figure_rights.append(right)
        self.width = len(self.columns) * (right + _COLUMN_GAP) - _COLUMN_GAP
        self.height = _HEADER_HEIGHT + max(
            sum(LINE_HEIGHT * len(lines) + _ROW_GAP for _, lines in column) for column in self.columns
        )

    def draw_items(self, left: float, top: float, size: float) -> list[Item]:
        items: list[Item] = []
        for index, column in enumerate(self.columns):
            x, y = left + size * index * (self.figure_rights[-1] + _COLUMN_GAP), top + 0.8 * size
            rights = [x + size * right for right in self.figure_rights]
            items.append(Text("Class", x, y, size, colour=GREY))
            items += [Text(cell, right, y, size, "right", GREY) for cell, right in zip(_HEADER, rights, strict=True)]
            items.append(Lines([Box(x, y + 0.55 * size, rights[-1] - x, 0).ring[:2]], 0.4, GREY))
            y += size * _HEADER_HEIGHT
            for row, lines in column:
                swatch = Box(x, y - 0.9 * size, 1.6 * size, 1.1 * size).ring
                items += [Polygon(swatch, row.colour), Lines([swatch], 0.4, GREY)]
                items += [Text(cell, right, y, size, "right") for cell, right in zip(row.figures, rights, strict=True)]
                for line in lines:
                    items.append(Text(line, x + size * _NAME_OFFSET, y, size))
                    y += size * LINE_HEIGHT
                y += size * _ROW_GAP
        return items
