"""Find the installed fonts that have the characters which DejaVu Sans lacks."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fontTools.ttLib import TTFont, TTLibError
from matplotlib import font_manager, get_data_path
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font

from ..._utils.formatting import format_list

_DEFAULT_FAMILY = "DejaVu Sans"


@dataclass(frozen=True)
class _Font:
    path: str
    family: str
    characters: frozenset[str]  # of those that are needed
    is_cff: bool
    rank: tuple[bool, ...]


class FontSet:
    """The fonts for `texts`."""

    def __init__(self, texts: Iterable[str]) -> None:
        default = FT2Font(str(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf")))
        self._needed = {
            character
            for character in "".join(texts)
            if unicodedata.category(character) != "Cf" and not default.get_char_index(ord(character))
        }
        # Matplotlib's own list is cached, and would lack a font that was installed later.
        candidates = _scan_fonts(sorted(font_manager.findSystemFonts()), self._needed) if self._needed else []
        self.fonts, self.missing = list[_Font](), set(self._needed)
        while useful := [font for font in candidates if font.characters & self.missing]:
            font = max(useful, key=lambda font: (font.rank[0], len(font.characters & self.missing), font.rank))
            self.fonts.append(font)
            self.missing -= font.characters
            if all(entry.fname != font.path for entry in font_manager.fontManager.ttflist):
                font_manager.fontManager.addfont(font.path)

    def get_properties(self, text: str, size: float) -> FontProperties:
        families = [font.family for font in self.fonts if not font.characters.isdisjoint(text)]
        # Arabic letters join only within one font, and DejaVu Sans has only some of those of Urdu.
        is_cursive = any(unicodedata.bidirectional(character) == "AL" for character in self._needed.intersection(text))
        families.insert(len(families) * is_cursive, _DEFAULT_FAMILY)
        return FontProperties(family=[*families, "sans-serif"], size=size)

    def list_warnings(self) -> list[str]:
        characters = [
            f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip() for character in sorted(self.missing)
        ]
        warning = (
            f"No installed font has {format_list(characters, 3)}, so the map shows a box for each. Install a font "
            "for that script, such as one of the Noto fonts, and draw the map again with `gee-lulc plot`."
        )
        return [warning] * bool(characters)


def _scan_fonts(paths: list[str], characters: set[str]) -> list[_Font]:
    fonts = []
    for path in paths:
        with suppress(OSError, RuntimeError, TTLibError):  # a damaged font, or one of bitmaps
            face = FT2Font(path)
            present = frozenset(character for character in characters if face.get_char_index(ord(character)))
            if present and face.scalable and "last" not in face.family_name.lower():  # Last Resort has only boxes
                entry, is_cff = font_manager.ttfFontProperty(face), _is_cff(path)
                is_regular = (entry.style, entry.stretch) == ("normal", "normal") and entry.weight in (400, "normal")
                fonts.append(_Font(path, entry.name, present, is_cff, (is_regular, not is_cff, "Sans" in entry.name)))
    return fonts


def _is_cff(path: str) -> bool:
    """Return whether the outlines of the file's first font are PostScript's, and not TrueType's."""
    with TTFont(path, fontNumber=0, lazy=True) as font:
        return "glyf" not in font
