"""The evidence of spectral change between any two composites of a series."""

import math
from collections.abc import Iterator, Sequence
from threading import Lock

import numpy as np
from rasterio.windows import Window

from ...core.layer import Layer
from ..classifier import crop_margin
from .change_model import ChangeModel

Tile = tuple[np.ndarray, np.ndarray]  # (bands, rows, columns), and the valid mask
_SAMPLE_COUNT = 12_000  # pixels on a lattice, to fit each pair of dates
_MIN_SAMPLE_COUNT = 50
_BLOCK_SIZE = 512
_MAX_BLUR_RADIUS = 5
_DARK_OFFSET = 0.2  # of the median value; added before the logarithm, which would otherwise amplify noise on water
_NEIGHBOUR_LIMITS = (-8, 12)  # of one neighbour's log ratio, so that it can't outweigh all the others


class ChangeEvidence:
    def __init__(self, layers: Sequence[Layer], source_metres: Sequence[float]) -> None:
        """`layers` are on one grid, and `source_metres` holds the pixel size of each one's scenes."""
        self.layers, self.grid = layers, layers[0].grid
        self.bands = [tuple(band for band in layer.bands if not band.layer) or layer.bands for layer in layers]
        ratios = (metres / self.grid.pixel_metres for metres in source_metres)
        self._blur_radii = [min(round(ratio) // 2, _MAX_BLUR_RADIUS) for ratio in ratios]
        self.margin = 2 + max(self._blur_radii)  # one pixel for misregistration, and one for the neighbourhood
        self._samples: dict[tuple[int, int], np.ndarray] = {}
        self._models: dict[tuple[int, int], ChangeModel | None] = {}
        self._lock = Lock()

    def read_tiles(self, window: Window, margin: int = 0) -> list[Tile]:
        """Return each period's pixels for `compute_log_ratios` of `window`, grown by `margin`."""
        pairs = zip(self.layers, self.bands, strict=True)
        return [next(layer.read_padded_windows([window], margin + self.margin, bands)) for layer, bands in pairs]

    def read_point_tiles(self, rows: np.ndarray, columns: np.ndarray, period: int) -> Tile:
        """Return one image of the pixels' neighbourhoods. `select_points` finds the pixels in its log ratios."""
        size, bands = 2 * self.margin + 1, self.bands[period]
        values, valid = (
            np.empty((len(bands), len(rows), size, size), np.float32),
            np.empty((len(rows), size, size), bool),
        )
        for indices, patches, is_valid in self.layers[period].read_patches(rows, columns, size, bands):
            values[:, indices], valid[indices] = patches, is_valid
        return values.reshape(len(bands), -1, size), valid.reshape(-1, size)

    def select_points(self, log_ratios: np.ndarray) -> np.ndarray:
        return log_ratios[:: 2 * self.margin + 1, 0]

    def get_point_spectra(self, tile: Tile, period: int) -> np.ndarray:
        """Return the pixels of a result of `read_point_tiles`, as (pixels, bands) in comparable units, or NaN."""
        centres = np.s_[self.margin :: 2 * self.margin + 1, self.margin]
        return np.where(tile[1][centres], self._transform_values(tile[0][:, *centres], period, 0), np.nan).T

    def get_model(self, first: int, second: int) -> ChangeModel | None:
        """Return the model of two periods, or None if too few pixels are clear in both."""
        with self._lock:
            if (first, second) not in self._models:
                radius = self._get_blur_radius(first, second)
                before, after = (
                    self._transform_values(self.get_sample(period, radius), period, radius)
                    for period in (first, second)
                )
                is_valid = np.isfinite(before[0] + after[0])
                has_samples = is_valid.sum() >= _MIN_SAMPLE_COUNT
                self._models[first, second] = (
                    ChangeModel.fit(before[:, is_valid], after[:, is_valid]) if has_samples else None
                )
            return self._models[first, second]

    def compute_log_ratios(self, first: int, second: int, before: Tile, after: Tile) -> np.ndarray:
        """Return the log likelihood ratio of change between two periods' tiles, less their `margin`.

        It is the mean of a pixel's own ratio and that of its 3 × 3 neighbourhood, and 0 where a period has no data.
        """
        radius, is_clear = self._get_blur_radius(first, second), before[1] & after[1]
        valid = crop_margin(is_clear, self.margin - 1)
        if (model := self.get_model(first, second)) is None:
            return np.zeros(crop_margin(valid, 1).shape, np.float32)
        spectra = [
            self._transform_values(_compute_box_means(*tile, radius), period, radius)
            for period, tile in ((first, before), (second, after))
        ]
        with np.errstate(invalid="ignore"):  # at pixels with no data
            log_ratios = model.compute_log_ratios(spectra[0], spectra[1], crop_margin(is_clear, radius))
        log_ratios = crop_margin(log_ratios, self.margin - 1 - radius)
        neighbourhood = _compute_box_means(log_ratios.clip(*_NEIGHBOUR_LIMITS), valid, 1)
        return np.where(crop_margin(valid, 1), (crop_margin(log_ratios, 1) + neighbourhood) / 2, 0)

    def _get_blur_radius(self, first: int, second: int) -> int:
        """Return the radius that evens out two resolutions, as detail that one sensor lacks would appear as change."""
        return max(self._blur_radii[first], self._blur_radii[second])

    def _transform_values(self, values: np.ndarray, period: int, radius: int) -> np.ndarray:
        """Return the logarithms of optical bands, and other bands in standard deviations."""
        bands, sample = self.bands[period], self.get_sample(period, radius)
        sample = sample[:, np.isfinite(sample[0])]
        result = values.astype(np.float32)
        if not sample.size:
            return result
        zeros = [-band.offset / band.scale for band in bands]
        dark_offset = _DARK_OFFSET * max(float(np.median(sample[:, ::8].T - zeros)), 1e-6)
        for band, zero, layer, band_sample in zip(bands, zeros, result, sample, strict=True):
            if band.is_optical:
                np.log(np.maximum(layer, zero, out=layer) + (dark_offset - zero), out=layer)
            else:
                layer /= band_sample.std() or 1
        return result

    def get_sample(self, period: int, radius: int = 0) -> np.ndarray:
        """Return the period's lattice of pixels as (bands, pixels), with NaN for no data."""
        if (period, radius) not in self._samples:
            self._samples[period, radius] = np.hstack(list(self._read_lattice(period, radius)))
        return self._samples[period, radius]

    def _read_lattice(self, period: int, radius: int) -> Iterator[np.ndarray]:
        step = max(1, math.isqrt(self.grid.width * self.grid.height // _SAMPLE_COUNT))
        windows = self.grid.split_windows(_BLOCK_SIZE)
        tiles = self.layers[period].read_padded_windows(windows, radius, self.bands[period])
        for window, (values, valid) in zip(windows, tiles, strict=True):
            lattice = np.s_[-window.row_off % step :: step, -window.col_off % step :: step]
            pixels = _compute_box_means(values, valid, radius)[:, *lattice].astype(np.float32)
            yield np.where(crop_margin(valid, radius)[lattice], pixels, np.nan).reshape(len(values), -1)


def _compute_box_means(values: np.ndarray, valid: np.ndarray, radius: int) -> np.ndarray:
    """Return the mean of the valid pixels within `radius` on the last two axes, which lose that margin."""
    if not radius:
        return values

    def sum_box(array: np.ndarray) -> np.ndarray:
        height, width = (length - 2 * radius for length in array.shape[-2:])
        rows = np.asarray(sum(array[..., offset : offset + height, :] for offset in range(2 * radius + 1)))
        return np.asarray(sum(rows[..., offset : offset + width] for offset in range(2 * radius + 1)))

    return sum_box(np.where(valid, values, 0).astype(np.float32)) / np.maximum(sum_box(valid.astype(np.float32)), 1)
