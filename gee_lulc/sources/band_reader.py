"""Read a scene's bands onto a grid."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from ..geo.grid import Grid
from ..io.raster import read_resampled
from .scene import Scene


def read_bands(
    scene: Scene, bands: list[str], grid: Grid, is_needed: np.ndarray | None = None
) -> Iterator[tuple[str, np.ma.MaskedArray]]:
    """Yield the name and values of each of `bands` that overlaps `grid`, with one read per file.

    With the mask `is_needed`, other pixels may be 0, and nothing is yielded if no pixel is needed.
    """
    for _, group in groupby(bands, lambda band: scene.assets[band].href):
        names = list(group)
        band_numbers = [scene.assets[band].band_number for band in names]
        if (values := read_resampled(scene.assets[names[0]].header, band_numbers, grid, is_needed)) is not None:
            yield from zip(names, values, strict=True)
