"""Read a layer from raster files: decode, mosaic, resample, and take the median of its observations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from rasterio.enums import Resampling
from rasterio.warp import reproject
from rasterio.windows import Window

from ...geo.aoi import Aoi
from ...geo.grid import Grid, is_same_crs
from ...io.raster import list_window_ranges, read_resampled
from ...io.raster_header import RasterHeader
from ...io.remote_file import FileRange
from ..cloud_masks import decode_mask, find_source_window

Interpolation = Literal["continuous", "categorical", "vector"]  # a vector's direction is not interpolated
BANDS_PER_PART = 4  # of a file that stores its bands apart
_TILE_VALUES = 17_000_000
_MAX_SOURCE_VALUES = 40_000_000
_FINER_RATIO = 1.5  # of pixel sizes, from which source pixels are aggregated
_MARGIN = 2  # source pixels, for interpolation


@dataclass(frozen=True)
class RasterPiece:
    """One file's part of an observation."""

    header: RasterHeader
    band_numbers: list[int]
    decode: Callable[[np.ndarray], np.ndarray] | None = None  # from stored to physical; by default the file's scaling
    quality: RasterHeader | None = None  # Landsat's QA_PIXEL

    def read_values(self, grid: Grid) -> np.ndarray | None:
        """Return float32 values on `grid` by nearest neighbour, with NaN for no data, or None outside the file."""
        if (stored := read_resampled(self.header, self.band_numbers, grid)) is None:
            return None
        is_gap = np.ma.getmask(stored) | (self.header.nodata == 0 and stored.data == 0)
        if self.quality and (codes := read_resampled(self.quality, [1], grid)) is not None:
            is_gap = is_gap | decode_mask("QA_PIXEL", codes, ())
        values = self.decode(stored.data) if self.decode else self._apply_scaling(stored.data)
        if is_gap.any():
            np.copyto(values, np.float32("nan"), where=is_gap)
        return values

    def _apply_scaling(self, stored: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # the no-data value of a float64 file
            values = stored.astype(np.float32, copy=False)
        for band, number in zip(values, self.band_numbers, strict=True):
            scale, offset = self.header.scales[number - 1], self.header.offsets[number - 1]
            if (scale, offset) != (1, 0):
                band[:] = band * np.float64(scale) + offset
        return values


@dataclass(frozen=True)
class RasterPart:
    observations: list[list[RasterPiece]]  # the pieces of each are mosaicked, the first on top
    interpolation: Interpolation = "continuous"
    convert: Callable[[np.ndarray], np.ndarray] | None = None  # applied to each observation after resampling

    @property
    def band_count(self) -> int:
        return len(self.observations[0][0].band_numbers)

    def split_windows(self, grid: Grid) -> list[Window]:
        """Return tiles that follow the source's blocks. They do not depend on a setting, as GDAL's warper would."""
        header, depth = self.observations[0][0].header, self.band_count * len(self.observations)
        if header.is_striped and self.band_count > 1:
            width = min(grid.width, max(256, _TILE_VALUES // (64 * depth)))
            return grid.split_windows(width, rows=max(16, _TILE_VALUES // (width * depth) // 16 * 16))
        size = int(np.clip(1 << int(math.log2(_TILE_VALUES / depth) / 2), 32, 1024))
        return grid.split_windows(size, header.grid.orient_north_up(), merge_slivers=True)

    def list_ranges(self, tile: Grid) -> list[FileRange]:
        ranges = []
        for piece in [piece for pieces in self.observations for piece in pieces if piece.header.remote]:
            for header, band_numbers in [(piece.header, piece.band_numbers), (piece.quality, [1])]:
                margin = 0 if _is_coincident(piece.header.grid, tile) else _MARGIN
                if header and (window := find_source_window(tile, header.grid, margin)):
                    ranges += list_window_ranges(header, band_numbers, [window])
        return ranges

    def read_tile(self, tile: Grid) -> np.ndarray:
        layers = [self._read_observation(pieces, tile) for pieces in self.observations]
        layers = list(map(self.convert, layers)) if self.convert else layers
        if len(layers) == 1:
            return layers[0]
        from ..._utils.nanmedian import compute_nanmedian  # Numba is slow to import

        return compute_nanmedian(np.stack(layers))

    def _read_observation(self, pieces: list[RasterPiece], tile: Grid) -> np.ndarray:
        pieces = [piece for piece in pieces if find_source_window(tile, piece.header.grid, _MARGIN)]
        method = self._choose_method(pieces[0].header.grid, tile) if pieces else None
        if method is None:
            return self._mosaic_pieces(pieces, tile)
        # Pieces are joined on the first one's grid, so that interpolation runs across their seams.
        source = pieces[0].header.grid
        source = source.cover_geometry(Aoi(tile.footprint, tile.crs).to_grid_crs(source)).add_margin(_MARGIN)
        values = np.full((self.band_count, *tile.shape), np.nan, np.float32)
        if source.width * source.height * self.band_count > _MAX_SOURCE_VALUES and max(tile.shape) > 1:
            for window in tile.split_windows((max(tile.shape) + 1) // 2):
                values[:, *window.toslices()] = self._read_observation(pieces, tile.crop_window(window))
            return values
        reproject(
            self._mosaic_pieces(pieces, source), values, source.transform, src_crs=source.crs, src_nodata=np.nan,
            dst_transform=tile.transform, dst_crs=tile.crs, dst_nodata=np.nan, resampling=method, XSCALE=1, YSCALE=1,
        )  # fmt: skip
        return values

    def _choose_method(self, source: Grid, tile: Grid) -> Resampling | None:
        """Return GDAL's resampling method, or None for nearest neighbour."""
        if tile.pixel_metres >= _FINER_RATIO * source.pixel_metres:
            return Resampling.mode if self.interpolation == "categorical" else Resampling.average
        return Resampling.bilinear if self.interpolation == "continuous" and not _is_coincident(source, tile) else None

    def _mosaic_pieces(self, pieces: list[RasterPiece], grid: Grid) -> np.ndarray:
        mosaic = None
        for piece in pieces:
            if mosaic is not None and not np.isnan(mosaic[0]).any():
                break
            if (values := piece.read_values(grid)) is not None:
                mosaic = values if mosaic is None else np.where(np.isnan(mosaic), values, mosaic)
        return np.full((self.band_count, *grid.shape), np.nan, np.float32) if mosaic is None else mosaic


def _is_coincident(source: Grid, tile: Grid) -> bool:
    """Return whether the grids have the same pixels, whichever way their rows run."""
    is_comparable = is_same_crs(source.crs, tile.crs) and source.is_axis_aligned and tile.is_axis_aligned
    return is_comparable and tile.orient_north_up().find_pixel_offset(source.orient_north_up()) is not None
