"""What a back end draws. Positions are in points from the top left corner of the page."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

INK, GREY, WHITE = "#1c1c1c", "#555555", "#ffffff"
LINE_HEIGHT = 1.3  # in units of the font size
_MAX_TEXT_LENGTH = 400
MeasureText = Callable[[str], float]  # returns a line's width, in units of the font size


@dataclass(frozen=True)
class Text:
    text: str
    x: float
    y: float  # of the baseline
    size: float
    align: Literal["left", "center", "right"] = "left"
    colour: str = INK
    is_vertical: bool = False  # reads upwards, and `x` is the baseline
    has_halo: bool = False


@dataclass(frozen=True)
class Polygon:
    points: np.ndarray
    colour: str


@dataclass(frozen=True)
class Lines:
    lines: list[np.ndarray]
    width: float
    colour: str = INK


Item = Text | Polygon | Lines


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    @property
    def ring(self) -> np.ndarray:
        return np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]) * (self.width, self.height) + (self.left, self.top)

    def to_pixels(self, dpi: float) -> tuple[int, int, int, int]:
        """Return the left, top, width and height in whole pixels."""
        left, top, right, bottom = (round(edge * dpi / 72) for edge in (self.left, self.top, self.right, self.bottom))
        return left, top, max(1, right - left), max(1, bottom - top)


@dataclass(frozen=True)
class Page:
    width: float
    height: float
    title: str
    image: Image.Image  # with a palette; drawn first, to fill `frame`
    frame: Box
    items: list[Item]
    warnings: list[str]


def clean_text(text: str) -> str:
    """Return `text` on one line, without the characters that XML forbids, and cut to a length that fits a page."""
    text = "".join(
        " " if unicodedata.category(character) in ("Cc", "Cs") or character in "\ufffe\uffff" else character
        for character in unicodedata.normalize("NFC", text)
    )
    text = " ".join(text.split())
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 1] + "…"


def wrap_text(text: str, max_width: float, measure: MeasureText) -> list[str]:
    """Break `text` at spaces, and inside a word only if it is wider than `max_width`, as Chinese or Thai may be."""
    if measure(text) <= max_width:
        return [text]
    lines = [""]
    for word in text.split(" "):
        if measure(joined := f"{lines[-1]} {word}".lstrip()) <= max_width:
            lines[-1] = joined
        elif measure(word) <= max_width:
            lines.append(word)
        else:
            lines += [""] * bool(lines[-1])
            for character in word:
                is_mark = unicodedata.category(character).startswith("M")
                if lines[-1] and not is_mark and measure(lines[-1] + character) > max_width:
                    lines.append("")
                lines[-1] += character
    return lines
