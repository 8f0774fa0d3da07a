"""Layers: pixels on a grid, with typed bands. Sampling and prediction read imagery through this interface alone."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rasterio.windows import Window

from ..geo.grid import Grid, pad_window
from ..geo.resampling import get_pixel_mapping
from .bands import Bands, BandSpec, convert_bands, get_band_names

_BLOCK_SIZE = 512  # the block size of composite.tif


@dataclass(frozen=True, eq=False)
class Layer(ABC):
    grid: Grid
    bands: Bands
    nodata: float | None

    @abstractmethod
    def read_windows(self, windows: Iterable[Window]) -> Iterator[np.ndarray]:
        """Yield (bands, rows, columns) for each window, all of which lie inside the grid. An array may be masked."""

    def select_parts(self, bands: Bands) -> "Layer":
        """Return a layer that has `bands`, and reads as few others as it can."""
        return self

    def read_padded_windows(
        self, windows: Sequence[Window], margin: int, bands: Bands | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the values and the valid mask of each window, grown by `margin` pixels on each side.

        Pixels outside the grid are invalid. `bands` selects bands by name, and converts them to its units. A gap in
        a band that has a `layer` is NaN, and leaves the pixel valid. A gap in a season is filled from the others.
        """
        padded = [pad_window(window, margin) for window in windows]
        clipped = list(map(self.grid.clip_window, padded))
        optional_names = {band.name for band in bands or self.bands if band.layer}
        optional_names |= {band.name for band in self.bands if band.layer} - set(get_band_names(bands or ()))
        is_optional = np.array([band.name in optional_names for band in self.bands])
        seasons = _find_seasons(self.bands, bands or self.bands)
        for outer, inner, array in zip(padded, clipped, self.read_windows(clipped), strict=True):
            array = _fill_seasons(array, seasons, self.nodata) if seasons else array
            values, required = np.asarray(array), np.flatnonzero(~is_optional) if optional_names else slice(None)
            valid = compute_valid_mask(values[required], self.nodata)
            if np.ma.is_masked(array):
                valid &= ~np.ma.getmaskarray(array)[required].any(axis=0)
            # Integers stay integers, which halves the memory traffic, unless a valid pixel has a gap.
            if optional_names and (_find_gaps(array, self.nodata) & valid).any():
                values = _mark_gaps(array, is_optional, self.nodata)
            if inner != outer:
                widths = np.abs(np.subtract(outer.toranges(), inner.toranges())).tolist()
                values, valid = np.pad(values, [(0, 0), *widths]), np.pad(valid, widths)
            yield (values if bands in (None, self.bands) else convert_bands(values, self.bands, bands or ())), valid

    def group_pixels(
        self, rows: np.ndarray, columns: np.ndarray, tile_size: int | None = None
    ) -> dict[Window, np.ndarray]:
        """Return the indices of the pixels in each block, by their bounding window, or with `tile_size` by tile."""
        size = tile_size or _BLOCK_SIZE
        block_ids = rows // size * self.grid.width + columns // size
        order = np.argsort(block_ids, kind="stable")
        groups = {}
        for indices in filter(len, np.split(order, np.flatnonzero(np.diff(block_ids[order])) + 1)):
            ranges = [(int(axis[indices].min()), int(axis[indices].max()) + 1) for axis in (rows, columns)]
            if tile_size:
                starts = [start // size * size for start, _ in ranges]
                ranges = [
                    (start, min(start + size, limit)) for start, limit in zip(starts, self.grid.shape, strict=True)
                ]
            groups[Window.from_slices(*ranges)] = indices
        return groups

    def read_patches(
        self, rows: np.ndarray, columns: np.ndarray, size: int, bands: Bands | None = None, batch_size: int = 1 << 16
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield batches of squares centred on pixels: their indices, (bands, pixels, size, size) and the valid mask."""
        groups, offsets = self.group_pixels(rows, columns), np.arange(size)
        blocks = self.read_padded_windows(list(groups), size // 2, bands)
        for (window, group), (values, valid) in zip(groups.items(), blocks, strict=True):
            for indices in np.split(group, range(batch_size, len(group), batch_size)):
                patch_rows = (rows[indices] - window.row_off)[:, None, None] + offsets[:, None]
                patch_columns = (columns[indices] - window.col_off)[:, None, None] + offsets
                yield indices, values[:, patch_rows, patch_columns], valid[patch_rows, patch_columns]


@dataclass(frozen=True, eq=False)
class ArrayLayer(Layer):
    values: np.ndarray  # (bands, rows, columns), possibly masked

    def read_windows(self, windows: Iterable[Window]) -> Iterator[np.ndarray]:
        return (self.values[:, *window.toslices()] for window in windows)


@dataclass(frozen=True, eq=False)
class StackedLayer(Layer):
    """The bands of several layers on one grid: as float32 with NaN for no data, unless they share a no-data value."""

    parts: tuple[Layer, ...]

    @classmethod
    def from_layers(cls, layers: Sequence[Layer]) -> "StackedLayer":
        nodata = layers[0].nodata if len({layer.nodata for layer in layers}) == 1 else np.nan
        return cls(layers[0].grid, tuple(band for layer in layers for band in layer.bands), nodata, tuple(layers))

    def select_parts(self, bands: Bands) -> Layer:
        names = set(get_band_names(bands))
        parts = [part for part in self.parts if not names.isdisjoint(get_band_names(part.bands))]
        return parts[0] if len(parts) == 1 else self.from_layers(parts)

    def read_windows(self, windows: Iterable[Window]) -> Iterator[np.ndarray]:
        windows = list(windows)
        for arrays in zip(*(part.read_windows(windows) for part in self.parts), strict=True):
            if self.nodata is None or not np.isnan(self.nodata):
                yield (np.ma.concatenate if any(map(np.ma.is_masked, arrays)) else np.concatenate)(arrays)
                continue
            stack, start = np.concatenate(list(map(np.asarray, arrays)), dtype=np.float32), 0
            for array, part in zip(arrays, self.parts, strict=True):
                if (is_gap := _find_gaps(array, part.nodata)).any():
                    np.copyto(stack[start : start + len(array)], np.float32("nan"), where=is_gap)
                start += len(array)
            yield stack


@dataclass(frozen=True, eq=False)
class ResampledLayer(Layer):
    """A layer on another grid, by nearest neighbour."""

    source: Layer

    @classmethod
    def from_layer(cls, layer: Layer, grid: Grid) -> Layer:
        return layer if layer.grid == grid else cls(grid, layer.bands, layer.nodata, layer)

    def read_windows(self, windows: Iterable[Window]) -> Iterator[np.ndarray]:
        for tile in map(self.grid.crop_window, windows):
            if (mapping := get_pixel_mapping(self.source.grid, tile)) is None:
                yield np.ma.MaskedArray(np.zeros((len(self.bands), *tile.shape), np.float32), True)
            else:
                (values,) = self.source.read_windows([mapping.window])
                yield mapping.resample_masked_array(np.ma.asarray(values))


def _find_seasons(stored: Bands, requested: Bands) -> list[tuple[list[int], list[bool]]]:
    """Return, for each requested band that has several seasons, their indices in `stored` and which are dropped."""
    series: dict[str, list[BandSpec]] = {}
    for band in requested:
        if band.role and not band.layer:
            series.setdefault(band.base_name, []).append(band)
    return [
        (list(map(get_band_names(stored).index, get_band_names(tuple(bands)))), [band.is_dropped for band in bands])
        for bands in series.values()
        if len(bands) > 1
    ]


def _fill_seasons(array: np.ndarray, seasons: list[tuple[list[int], list[bool]]], nodata: float | None) -> np.ndarray:
    """Return `array` as float32, with NaN for no data. A dropped season counts only where no other is clear."""
    from .._utils.gap_filling import fill_gaps  # Numba is slow to import

    values = np.array(_mark_gaps(array, True, nodata))
    for indices, is_dropped in seasons:
        series = values[indices]
        series[is_dropped] = np.where(
            np.isnan(series[np.logical_not(is_dropped)]).all(axis=0), series[is_dropped], np.nan
        )
        fill_gaps(series, np.nan)
        values[indices] = series
    return values


def _find_gaps(array: np.ndarray, nodata: float | None) -> np.ndarray | np.bool:
    return np.ma.getmask(array) if nodata is None or np.isnan(nodata) else np.ma.filled(array == nodata, True)


def _mark_gaps(array: np.ndarray, is_selected: np.ndarray | bool, nodata: float | None) -> np.ndarray:
    """Return `array` as float32, with NaN where a selected band is masked or `nodata`."""
    is_gap, values = _find_gaps(array, nodata), np.asarray(array).astype(np.float32, copy=False)
    return np.where(is_gap & np.reshape(is_selected, (-1, 1, 1)), np.float32("nan"), values) if is_gap.any() else values


def compute_valid_mask(image: np.ndarray, nodata: float | None) -> np.ndarray:
    """Return which pixels of (bands, rows, columns) have a value in every band."""
    valid = np.isfinite(image).all(axis=0) if image.dtype.kind == "f" else np.ones(image.shape[1:], bool)
    if nodata is not None and not np.isnan(nodata):
        for band in image:
            valid &= band != band.dtype.type(nodata)
    return valid
