"""Read a continuous raster, such as surface temperature, as weighted samples of each pixel of a map."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from .._utils.formatting import format_list
from ..core.legend import get_label_key, normalise_label
from ..errors import ImageryError
from ..geo.grid import GEOD, Grid, get_transformer, is_same_crs, parse_crs
from .class_raster import RasterBand

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_MIN_FINER_RATIO = 1.01  # of the map's pixel size to the raster's


class ValueRaster:
    """A band of `path` as seen from `grid`. Each pixel of `grid` has `subdivision`² samples."""

    def __init__(self, path: str | Path, band: int | str | None, grid: Grid) -> None:
        first_band = RasterBand.from_path(path)
        self.band = replace(first_band, band_number=_find_band_number(first_band, band))
        header, index = self.band.header, self.band.band_number - 1
        self.scale, self.offset = header.scales[index], header.offsets[index]
        self.name = header.descriptions[index] or (f"band {index + 1}" if band is not None else "")
        map_size, cell_size = _measure_pixel_sides(grid), _measure_pixel_sides(header.grid)
        self._is_overlaid = (
            is_same_crs(grid.crs, header.grid.crs) and grid.is_axis_aligned and header.grid.is_axis_aligned
        )
        self.is_finer = bool((map_size >= _MIN_FINER_RATIO * cell_size).any())
        self.subdivision = 1
        if self.is_finer and self._is_overlaid:
            self.subdivision = max(fractions.shape[1] for _, fractions in self._compute_axis_overlaps(grid))
        elif self.is_finer:
            self.subdivision = math.ceil(map_size.max() / cell_size.min()) + 1

    def read_samples(self, tile: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return stored values and the fraction of the pixel that each covers, both of shape (pixels, samples).

        A sample with no data has the fraction 0.
        """
        if not self.is_finer:
            values = self.band.read_resampled(tile).reshape(-1, 1)
            return values.data, (~np.ma.getmaskarray(values)).astype(float)
        rows, columns, fractions = self._locate_overlaps(tile) if self._is_overlaid else self._locate_lattice(tile)
        top, left = int(rows.min()), int(columns.min())
        cells = self.band.read_window(Window(left, top, int(columns.max()) - left + 1, int(rows.max()) - top + 1))
        values = cells.take((rows - top) * cells.shape[1] + (columns - left)).reshape(tile.height * tile.width, -1)
        return values.data, fractions.reshape(values.shape) * ~np.ma.getmaskarray(values)

    def _locate_overlaps(self, tile: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row, column and exact fraction of each cell that overlaps each pixel."""
        (rows, row_fractions), (columns, column_fractions) = self._compute_axis_overlaps(tile)
        fractions = row_fractions[:, None, :, None] * column_fractions[:, None, :]
        return rows[:, None, :, None], columns[:, None, :], fractions

    def _locate_lattice(self, tile: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row, column and fraction of the cell at each point of a Fibonacci lattice in each pixel.

        No two points share an x or a y, so stripes in the raster do not alias as they would on a square lattice.
        """
        grid, indices = self.band.grid, np.arange(self.subdivision**2) + 0.5
        corner_rows, corner_columns = np.indices((tile.height + 1, tile.width + 1)) - 0.5
        x, y = get_transformer(tile.crs, grid.crs).transform(*tile.compute_pixel_centres(corner_rows, corner_columns))
        if parse_crs(grid.crs).is_geographic:
            x = x - 360 * np.round((x - grid.footprint.centroid.x) / 360)
        corners = np.array(~grid.transform @ (x, y))[..., None]
        origins = corners[:, :-1, :-1]
        columns, rows = np.floor(
            origins
            + (corners[:, :-1, 1:] - origins) * (indices / len(indices))
            + (corners[:, 1:, :-1] - origins) * (indices * _GOLDEN_RATIO % 1)
        ).astype(np.int64)
        inner_rows, inner_columns = rows.clip(0, grid.height - 1), columns.clip(0, grid.width - 1)
        return inner_rows, inner_columns, ((rows == inner_rows) & (columns == inner_columns)) / len(indices)

    def _compute_axis_overlaps(self, grid: Grid) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return for the rows, then the columns, of `grid` the cell indices and the fraction that each cell covers."""
        relative, overlaps = ~self.band.grid.transform @ grid.transform, []
        axes = zip((relative.f, relative.c), (relative.e, relative.a), grid.shape, self.band.grid.shape, strict=True)
        for origin, step, pixel_count, cell_count in axes:
            edges = (origin + step * np.arange(pixel_count + 1)).round(6)
            starts, ends = np.sort([edges[:-1], edges[1:]], axis=0)[..., None].clip(0, cell_count)
            indices = np.floor(starts) + np.arange(max(1, (np.ceil(ends) - np.floor(starts)).max()))
            lengths = (np.minimum(ends, indices + 1) - np.maximum(starts, indices)).clip(0)
            overlaps.append((indices.clip(0, cell_count - 1).astype(int), lengths / abs(step)))
        return overlaps


def _measure_pixel_sides(grid: Grid) -> np.ndarray:
    """Return the geodesic width and height of the central pixel, in metres."""
    rows, columns = grid.height / 2 + np.array([0, 0, 1]), grid.width / 2 + np.array([1, 0, 0])
    return np.array(GEOD.line_lengths(*grid.compute_lonlat(rows, columns)))


def _find_band_number(raster: RasterBand, band: int | str | None) -> int:
    """Return the number of the band with the description or number `band`. None selects the only data band."""
    names = dict(enumerate(raster.header.descriptions, 1))
    names.pop(raster.header.alpha_band, None)
    label = normalise_label(band)
    if label is None and len(names) == 1:
        return next(iter(names))
    if label in names:
        return int(label)
    matches = [number for number, name in names.items() if name and get_label_key(name) == get_label_key(str(label))]
    if label is not None and len(matches) == 1:
        return matches[0]
    cause = f"has {len(names)} bands" if label is None else f"has {len(matches) or 'no'} bands named {band!r}"
    choices = format_list((f"{number} ({name})" if name else number for number, name in names.items()), 20)
    raise ImageryError(f"{raster.path} {cause}. Give --band with one of these numbers or names: {choices}.")
