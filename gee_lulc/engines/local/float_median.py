"""The median of bands whose values must stay unchanged, such as radar, elevation or uncalibrated counts."""

import numpy as np

from ..._utils.nanmedian import compute_nanmedian
from ...config.imagery import ImagerySettings
from ...geo.grid import Grid
from ...io.nodata import find_fill_pixels
from ...sources.band_reader import read_bands
from ...sources.cloud_masks import SceneMask
from ...sources.composite import Composite
from ...sources.scene import Scene, group_by_acquisition
from ..temporal_tile import TemporalTile
from .planning import LocalComposite

_STACK_VALUES = 60_000_000


def compute_float_median(
    scenes: list[Scene], composite: LocalComposite, tile: Grid, imagery: ImagerySettings, temporal: TemporalTile | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 median of the clear observations of the float bands, and their least count.

    The medians of the periods are written to `temporal`.
    """
    groups, bands = group_by_acquisition(scenes), composite.float_bands
    period_rows = temporal.sort_observations(groups) if temporal else []
    medians, counts = np.empty((len(bands), *tile.shape), np.float32), np.empty(tile.shape, np.uint16)
    for window in tile.split_windows(tile.width, rows=max(1, _STACK_VALUES // (len(groups) * len(bands) * tile.width))):
        block = tile.crop_window(window)
        stack = np.full((len(groups), len(bands), *block.shape), np.nan, np.float32)
        for observation, group in zip(stack, groups, strict=True):
            is_unfilled = np.ones(block.shape, bool)
            for scene in group:
                is_cloudy, is_missing = SceneMask.read(scene, scene.masks, block, imagery).resample(block)
                values = _read_values(scene, bands, composite, block)
                np.copyto(observation, values, where=is_unfilled & ~is_cloudy & ~is_missing)
                is_unfilled &= ~is_cloudy & np.isnan(observation).all(axis=0)
        medians[:, *window.toslices()] = compute_nanmedian(stack)
        counts[window.toslices()] = np.isfinite(stack).sum(axis=0, dtype=np.uint16).min(axis=0)
        if temporal:
            indices = [index for index, spec in enumerate(composite.band_specs) if not spec.layer]
            for target, index in enumerate(indices):
                series = np.array([compute_nanmedian(stack[rows, index]) for rows in period_rows])
                temporal.write_series(target, series, window)
    return medians, counts


def _read_values(scene: Scene, bands: list[str], composite: Composite, block: Grid) -> np.ndarray:
    """Return `bands` with NaN for no data. Optical bands are in the composite's scale, should scenes differ."""
    values = np.full((len(bands), *block.shape), np.nan, np.float32)
    specs = {spec.base_name: spec for spec in composite.band_specs}
    for band, layer in read_bands(scene, bands, block):
        is_zero_gap = scene.assets[band].header.nodata == 0 and not specs[band].layer
        gain = (scene.calibration.scale or composite.scale) / composite.scale if specs[band].is_optical else 1
        is_gap = np.ma.getmaskarray(layer) | (is_zero_gap & (layer.data == 0))
        values[bands.index(band)] = np.where(is_gap, np.nan, layer.data * gain)
    if not any(specs[band].layer for band in bands) or composite.sensor.keeps_values:
        values[:, find_fill_pixels(list(values), composite.scale)] = np.nan
    return values
