"""Arrange a map, its legend and its captions on a page, in the way that gives the largest map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import shapely
from PIL import Image

from ...core.legend import Legend
from ...geo.grid import Grid
from .georeferencing import describe_crs, draw_coordinates, draw_north_arrow, draw_scale_bar
from .legend_table import LegendTable, list_legend_rows
from .page import GREY, INK, LINE_HEIGHT, Box, Item, MeasureText, Page, Text, clean_text, wrap_text
from .zone_overlay import draw_zones


class Paper(NamedTuple):
    short_side: float
    long_side: float
    font_size: float


PAPERS = {"A4": Paper(210 / 25.4 * 72, 297 / 25.4 * 72, 9), "A3": Paper(297 / 25.4 * 72, 420 / 25.4 * 72, 11)}
# In units of the paper's font size. A gutter holds the coordinates, and the scale row also has the north arrow.
_MARGIN, _GUTTER, _SCALE_ROW_HEIGHT, _MIN_MAP_COLUMN_WIDTH, _TITLE_SIZE, _SMALL_SIZE = 3.5, 2.0, 4.6, 18, 1.9, 0.8
_MIN_MAP_FRACTION = 0.6  # of the map's width with no legend; the legend's font shrinks until the map has this


@dataclass(frozen=True)
class MapContent:
    grid: Grid  # north-up
    image: Image.Image  # covers `grid`
    legend: Legend
    hectares: Sequence[float | None]  # of each class of `legend`, or None for an entry that has no area
    title: str
    credits: Sequence[str]
    zones: Sequence[tuple[str, shapely.Geometry]] = ()  # named shapes, in fractions of the grid's width and height

    def list_texts(self) -> list[str]:
        texts = [self.title, describe_crs(self.grid), *self.credits, *(entry.name for entry in self.legend)]
        return list(map(clean_text, [*texts, *(name for name, _ in self.zones)]))


@dataclass(frozen=True)
class _Arrangement:
    """Lengths are in units of the paper's font size."""

    page_size: tuple[float, float]
    title_lines: list[str]
    footer_lines: list[str]
    table: LegendTable
    legend_size: float
    is_legend_beside: bool
    map_width: float


def compute_layout(content: MapContent, paper_name: str | None, measure: MeasureText) -> Page:
    """Return the page. With no `paper_name`, it is A4 cropped to its content, and states no scale ratio."""
    paper, grid = PAPERS[paper_name or "A4"], content.grid
    pixel_width, pixel_height = grid.measure_pixel_metres()
    aspect_ratio = pixel_width * grid.width / (pixel_height * grid.height)
    chosen, size = _choose_arrangement(content, paper, aspect_ratio, measure), paper.font_size
    map_height, legend_height = chosen.map_width / aspect_ratio, chosen.table.height * chosen.legend_size
    column_width = max(chosen.map_width, _MIN_MAP_COLUMN_WIDTH)
    legend_width, column_height = chosen.table.width * chosen.legend_size, map_height + _GUTTER + _SCALE_ROW_HEIGHT
    if chosen.is_legend_beside:
        legend_x, legend_y = column_width + 2 * _GUTTER, 0.0
    else:
        legend_x, legend_y = 0.0, column_height
    body_height = max(column_height, legend_y + legend_height)
    width = _GUTTER + max(
        column_width + _GUTTER,
        legend_x + legend_width,
        *(_TITLE_SIZE * measure(line) for line in chosen.title_lines),
        *(_SMALL_SIZE * measure(line) for line in chosen.footer_lines),
    )
    height = _measure_captions(chosen.title_lines, chosen.footer_lines) + body_height
    page_width, page_height = chosen.page_size if paper_name else (width + _MARGIN, height + _MARGIN)
    left, top = size * ((page_width - width) / 2 + _GUTTER), size * (page_height - height) / 2

    def draw_lines(lines: list[str], top: float, font_size: float, colour: str = INK) -> Iterator[Text]:
        for row, line in enumerate(lines):
            yield Text(line, left, top + font_size * (1 + LINE_HEIGHT * row), font_size, colour=colour)

    frame_top = top + size * (_TITLE_SIZE * LINE_HEIGHT * len(chosen.title_lines) + _GUTTER + 0.5)
    frame = Box(left, frame_top, size * chosen.map_width, size * map_height)
    zone_items, warnings = draw_zones(content.zones, frame, size * 0.85, measure) if content.zones else ([], [])
    scale_top, metres_per_point = frame.bottom + size * (_GUTTER + 0.9), pixel_width * grid.width / frame.width
    items: list[Item] = [
        *draw_lines(chosen.title_lines, top, size * _TITLE_SIZE),
        *zone_items,
        *draw_coordinates(grid, frame, size * _SMALL_SIZE),
        *draw_scale_bar(left, scale_top, size * max(column_width / 3, 9), metres_per_point, size),
        *draw_north_arrow(grid, frame, (left + size * (column_width - 1), scale_top + size), size),
        *chosen.table.draw_items(left + size * legend_x, frame.top + size * legend_y, size * chosen.legend_size),
        *draw_lines(chosen.footer_lines, frame.top + size * (body_height + 0.8), size * _SMALL_SIZE, colour=GREY),
    ]
    if paper_name:
        ratio = f"1:{float(f'{metres_per_point * 72 / 0.0254:.3g}'):,.0f} at {paper_name}"
        x = left + size * (column_width - 3.8)
        items.append(Text(ratio, x, scale_top + 0.6 * size, size * _SMALL_SIZE, "right", GREY))
    return Page(size * page_width, size * page_height, clean_text(content.title), content.image, frame, items, warnings)


def _measure_captions(title_lines: list[str], footer_lines: list[str]) -> float:
    """Return the height above the map's frame, plus that of the footer."""
    return LINE_HEIGHT * (_TITLE_SIZE * len(title_lines) + _SMALL_SIZE * len(footer_lines)) + _GUTTER + 1.3


def _choose_arrangement(content: MapContent, paper: Paper, aspect_ratio: float, measure: MeasureText) -> _Arrangement:
    rows = list_legend_rows(content.legend, content.hectares)
    tables = [
        LegendTable(rows, column_count, max_name_width, measure)
        for column_count in range(1, min(8, 1 + len(rows) // 4) + 1)
        for max_name_width in (40, 24, 16, 12)
    ]
    note = f"{describe_crs(content.grid)} Scale and true north are those at the map's centre."
    footers = [note, " · ".join(map(clean_text, content.credits))]
    pages, portrait = [], (paper.short_side / paper.font_size, paper.long_side / paper.font_size)
    for page_size in (portrait, portrait[::-1]):
        width = page_size[0] - 2 * _MARGIN - _GUTTER
        title_lines = wrap_text(clean_text(content.title), width / _TITLE_SIZE, measure)
        footer_lines = [line for text in footers for line in wrap_text(text, width / _SMALL_SIZE, measure)]
        height = page_size[1] - 2 * _MARGIN - _measure_captions(title_lines, footer_lines)
        pages.append((page_size, title_lines, footer_lines, width, max(height, page_size[1] / 4)))

    def fit_map(width: float, height: float) -> float:
        if width - _GUTTER < _MIN_MAP_COLUMN_WIDTH:
            return 0
        return min(width - _GUTTER, (height - _GUTTER - _SCALE_ROW_HEIGHT) * aspect_ratio)

    def score_arrangement(item: _Arrangement) -> float:
        """Wrapped names, extra columns and a page that is oriented unlike the map must be worth a larger map."""
        is_turned = (item.page_size != portrait) != (aspect_ratio > 1.05)
        return item.map_width * 0.97 ** (
            item.table.line_count / len(rows) + len(item.table.columns) / 2 + 3 * is_turned
        )

    min_map_width, legend_size = _MIN_MAP_FRACTION * max(fit_map(*page[3:]) for page in pages), 1.0
    while True:
        candidates = []
        for page_size, title_lines, footer_lines, width, height in pages:
            for table in tables:
                table_width, table_height = table.width * legend_size, table.height * legend_size
                beside = fit_map(width - table_width - _GUTTER, height) if table_height <= height else 0
                below = fit_map(width, height - table_height) if table_width <= width else 0
                placement = table, legend_size, beside > below, max(beside, below)
                candidates.append(_Arrangement(page_size, title_lines, footer_lines, *placement))
        best = max(candidates, key=score_arrangement)
        if best.map_width >= min_map_width:
            return best
        legend_size *= 0.9
