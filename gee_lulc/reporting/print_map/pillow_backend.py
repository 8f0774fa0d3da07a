"""Draw a page without zones as a PNG, in less time than importing Matplotlib takes. It has one font, and no shaping."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .page import WHITE, Lines, Page, Polygon, Text

_MEASURING_SIZE = 256  # pixels, at which hinting is negligible
_SUPERSAMPLING = 4
_ANCHORS = {"left": "ls", "center": "ms", "right": "rs"}


def can_draw_texts(texts: Iterable[str]) -> bool:
    """Return whether DejaVu Sans has every character, and none is a mark or is written from right to left."""
    font = _load_font(16)
    missing_glyph = bytes(font.getmask("\uffff"))
    return all(
        unicodedata.bidirectional(character) not in ("R", "AL", "AN")
        and unicodedata.category(character)[0] not in "CM"
        and bytes(font.getmask(character)) != missing_glyph
        for character in set("".join(texts))
    )


@lru_cache(4096)
def measure_text(text: str) -> float:
    return _load_font(_MEASURING_SIZE).getlength(text) / _MEASURING_SIZE


def write_png(path: Path, page: Page, dpi: int) -> None:
    scale = dpi / 72
    canvas = Image.new("RGB", (round(page.width * scale), round(page.height * scale)), WHITE)
    left, top, width, height = page.frame.to_pixels(dpi)
    canvas.paste(page.image.resize((width, height), Image.Resampling.NEAREST).convert("RGB"), (left, top))
    for item in page.items:
        if isinstance(item, Text):
            _draw_text(canvas, item, scale)
        elif isinstance(item, Lines):
            for line in item.lines:
                _draw_shape(canvas, line * scale, item.colour, max(1, round(item.width * scale)))
        elif isinstance(item, Polygon):
            _draw_shape(canvas, item.points * scale, item.colour, 0)
    canvas.save(path, dpi=(dpi, dpi), compress_level=2)


def _draw_text(canvas: Image.Image, item: Text, scale: float) -> None:
    font, anchor, x, y = _load_font(item.size * scale), _ANCHORS[item.align], item.x * scale, item.y * scale
    if not item.is_vertical:
        ImageDraw.Draw(canvas).text((x, round(y)), item.text, item.colour, font, anchor)
        return
    left, top, right, bottom = map(round, font.getbbox(item.text, anchor=anchor))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), item.text, 255, font, anchor)
    canvas.paste(item.colour, (round(x) + top, round(y) - right), mask.transpose(Image.Transpose.ROTATE_90))


def _draw_shape(canvas: Image.Image, points: np.ndarray, colour: str, line_width: int) -> None:
    """Draw a line, or a polygon if `line_width` is 0. Pillow does not antialias, so a slanted one is supersampled."""
    factor = 1 if (np.diff(points, axis=0) == 0).any(axis=1).all() else _SUPERSAMPLING
    origin = np.floor(points.min(axis=0)).astype(int) - line_width - 1
    size = np.ceil(points.max(axis=0)).astype(int) - origin + line_width + 1
    target = canvas if factor == 1 else Image.new("L", tuple(size * factor))
    vertices = (points if factor == 1 else (points - origin) * factor).round().ravel().tolist()
    fill = colour if factor == 1 else 255
    if line_width:
        ImageDraw.Draw(target).line(vertices, fill, line_width * factor)
    else:
        ImageDraw.Draw(target).polygon(vertices, fill)
    if factor > 1:
        canvas.paste(colour, tuple(origin.tolist()), target.reduce(factor))


@lru_cache(16)
def _load_font(size: float) -> ImageFont.FreeTypeFont:
    """Load DejaVu Sans from Matplotlib's data directory, without importing Matplotlib."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)
