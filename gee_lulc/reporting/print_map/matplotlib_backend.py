"""Draw a page as PDF, SVG or PNG, with text in any script. Nothing here uses pyplot or the user's settings."""

import threading
import unicodedata
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_pdf import PdfFile
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Polygon as PolygonPatch
from matplotlib.patheffects import Stroke
from matplotlib.text import Text as TextArtist
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D
from PIL import Image

from .fonts import FontSet
from .layout import MapContent, compute_layout
from .page import WHITE, Item, Lines, Page, Polygon

_SETTINGS_LOCK = threading.Lock()  # Matplotlib's settings are global
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "map", "font.sans-serif": ["DejaVu Sans", "Verdana"]}
_DATE_KEYS = {".pdf": "CreationDate", ".svg": "Date"}


class _SearchableText(TextArtist):
    """Text that a PDF reader copies correctly. Matplotlib repeats a syllable, as in Hindi, for each of its glyphs."""

    def draw(self, renderer: Any) -> None:
        text, file = self.get_text(), getattr(renderer, "file", None)
        has_marks = any(unicodedata.category(character).startswith("M") for character in text)
        if not (isinstance(file, PdfFile) and has_marks) or self.get_path_effects():
            return super().draw(renderer)
        file.write(f"/Span << /ActualText <feff{text.encode('utf-16-be').hex()}> >> BDC\n".encode())
        super().draw(renderer)
        return file.write(b"EMC\n")


def write_page(path: Path, content: MapContent, paper_name: str | None, dpi: int) -> list[str]:
    """Lay out `content`, write it in the format of the suffix of `path`, and return any warnings."""
    fonts, suffix = FontSet(content.list_texts()), path.suffix.lower()
    # Matplotlib would declare a CFF font as TrueType, which some readers reject. Type 3 text is searchable too.
    font_type = 3 if any(font.is_cff for font in fonts.fonts) else 42

    @cache
    def measure_text(text: str) -> float:
        return text_to_path.get_text_width_height_descent(text, fonts.get_properties(text, 1), False)[0] if text else 0

    settings: list[Any] = ["default", _SETTINGS | {"pdf.fonttype": font_type}]
    with _SETTINGS_LOCK, matplotlib.style.context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `fonts` reports these
        page = compute_layout(content, paper_name, measure_text)
        # A date would make each drawing of the same map a different file.
        metadata = {"Title": page.title} | ({_DATE_KEYS[suffix]: None} if suffix in _DATE_KEYS else {})
        _make_figure(page, fonts, dpi, suffix == ".png").savefig(path, format=suffix[1:], dpi=dpi, metadata=metadata)
    return fonts.list_warnings() + page.warnings


def _make_figure(page: Page, fonts: FontSet, dpi: int, is_raster: bool) -> Figure:
    size = np.array([page.width, page.height]) / 72
    figure = Figure(np.round(size * dpi) / dpi + 1e-9 if is_raster else size, dpi)
    transform = Affine2D().scale(1 / 72, -1 / 72).translate(0, figure.get_figheight()) + figure.dpi_scale_trans
    if is_raster:
        left, top, width, height = page.frame.to_pixels(dpi)
        pixels = np.asarray(page.image.resize((width, height), Image.Resampling.NEAREST).convert("RGBA"))
        figure.figimage(pixels, left, round(size[1] * dpi) - top - height)
    else:
        frame = page.frame
        bounds = np.divide((frame.left, page.height - frame.bottom, frame.width, frame.height), np.tile(size * 72, 2))
        axes = figure.add_axes(tuple(bounds))
        axes.imshow(np.asarray(page.image.convert("RGB")), aspect="auto", interpolation="none")
        axes.set_axis_off()
    for item in page.items:
        for artist in _make_artists(item, fonts):
            artist.set(transform=transform, zorder=1)
            figure.add_artist(artist)
    return figure


def _make_artists(item: Item, fonts: FontSet) -> list[Artist]:
    if isinstance(item, Polygon):
        return [PolygonPatch(item.points, facecolor=item.colour, linewidth=0)]
    if isinstance(item, Lines):
        return [
            LineCollection(item.lines, colors=item.colour, linewidths=item.width, capstyle="round", joinstyle="round")
        ]
    # A path effect turns text into outlines, so the halo is a second artist beneath the text.
    halo = [Stroke(linewidth=item.size / 3, foreground=WHITE, joinstyle="round")]
    return [
        _SearchableText(
            item.x,
            item.y,
            item.text,
            color=item.colour,
            horizontalalignment=item.align,
            fontproperties=fonts.get_properties(item.text, item.size),
            rotation=90 * item.is_vertical,
            rotation_mode="anchor",
            parse_math=False,
            path_effects=effects,
        )
        for effects in ([halo, []] if item.has_halo else [[]])
    ]
