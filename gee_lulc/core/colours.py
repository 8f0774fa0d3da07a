"""Conventional and distinguishable colours of land-cover classes."""

import colorsys
import re
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np

MIN_COLOUR_DISTANCE = 22  # CIE76; small patches of closer colours are hard to tell apart
_MIN_SHADE_DISTANCE = 15  # the same for the fixed colours, which include related shades on purpose

# (class name pattern, colours). A class gets the first unused colour of the patterns that match its name.
_CONVENTIONAL_COLOURS = [
    (r"wetland|marsh|swamp|mangrove|hydric|bog", ["#3fa7a0", "#7fcdbb"]),
    (r"water|river|lake|\bsea\b|ocean|wasser|\bagua|\beau\b", ["#2b6cb8", "#74b2e0"]),
    (r"low.density|suburb", ["#f4a08c"]),
    (r"urban|built|settle|artificial|resident|industr|imperv|siedlung", ["#c4281b", "#8e3a8e", "#e8788a"]),
    (r"forest|tree|wood|wald|bosque", ["#1b6b35", "#3f8f3a", "#0d4424"]),
    (r"sand|beach|dune", ["#f6eab4"]),
    (r"bare|barren|soil|fallow|rock|desert", ["#b98d5f", "#9a9188"]),
    (r"grass|pasture|meadow|herb|veget|green", ["#9bcf53", "#c9e287"]),
    (r"crop|agri|farm|cultiv|field|acker", ["#e8b43a", "#d98b2b"]),
    (r"shrub|schrub|scrub", ["#8f9a3c"]),
    (r"snow|\bice\b", ["#e4f1f7"]),
]
# Greens and blues come last, because they suggest vegetation and water.
_FALLBACK_COLOURS = [
    "#e69f00",
    "#cc79a7",
    "#f0e442",
    "#882255",
    "#666666",
    "#d55e00",
    "#009e73",
    "#44aa99",
    "#56b4e9",
    "#0072b2",
]


def is_land_cover_name(name: object) -> bool:
    return any(re.search(pattern, str(name).casefold().replace("_", " ")) for pattern, _ in _CONVENTIONAL_COLOURS)


def choose_class_colour(name: str, used: set[str | None]) -> str:
    conventional = [
        colour for pattern, shades in _CONVENTIONAL_COLOURS if re.search(pattern, name.casefold()) for colour in shades
    ]
    rgb_values = (colorsys.hls_to_rgb(step * 0.618034 % 1, 0.35 + 0.15 * (step % 3), 0.6) for step in count())
    generated = ("#" + bytes(round(255 * channel) for channel in rgb).hex() for rgb in rgb_values)
    preferred = conventional + _FALLBACK_COLOURS
    distances = _measure_distances(parse_colours(preferred), filter(None, used))
    distinct = (
        colour for colour, distance in zip(preferred, distances, strict=True) if distance >= _MIN_SHADE_DISTANCE
    )
    return next(distinct, None) or next(colour for colour in generated if colour not in used)


def choose_distinct_colour(rgb: np.ndarray, used: Iterable[str]) -> str:
    """Return the colour nearest to `rgb` that is `MIN_COLOUR_DISTANCE` from all of `used`, or else as far as possible.

    A change of lightness costs less than one of hue, so that a second forest is another green.
    """
    candidates = np.vstack([np.round(rgb), np.indices((15, 15, 15)).reshape(3, -1).T * 16 + 16]).astype(np.uint8)
    lab, distances = _convert_to_lab(candidates), np.minimum(_measure_distances(candidates, used), MIN_COLOUR_DISTANCE)
    costs = np.linalg.norm((lab - lab[0]) * (0.6, 1, 1), axis=1)
    return "#" + candidates[np.lexsort((costs, -distances))[0]].tobytes().hex()


def interpolate_ramp(ramp: Sequence[str], positions: np.ndarray) -> list[str]:
    """Return the colours at `positions`, which are fractional indices into `ramp`."""
    channels = [np.interp(positions, range(len(ramp)), stops) for stops in parse_colours(ramp).T]
    return ["#" + rgb.tobytes().hex() for rgb in np.transpose(channels).round().astype(np.uint8)]


def parse_colours(colours: Iterable[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(colour[1:] for colour in colours)), np.uint8).reshape(-1, 3)


def _measure_distances(rgb: np.ndarray, colours: Iterable[str]) -> np.ndarray:
    """Return the distance from each row of `rgb` to the nearest of `colours`."""
    differences = _convert_to_lab(rgb)[:, None] - _convert_to_lab(parse_colours(colours))
    return np.linalg.norm(differences, axis=2).min(axis=1, initial=np.inf)


def _convert_to_lab(rgb: np.ndarray) -> np.ndarray:
    """Convert sRGB values from 0 to 255, on the last axis, to CIELAB under D65."""
    linear = np.where(rgb > 10.31, ((rgb / 255 + 0.055) / 1.055) ** 2.4, rgb / 255 / 12.92)
    matrix = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    xyz = linear @ matrix.T / matrix.sum(axis=1)
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 4 / 29), -1, 0)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=-1)
