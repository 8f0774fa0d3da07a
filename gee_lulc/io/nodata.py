"""Recognise the pixels of a raster that hold no data, whether or not the file declares them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags

from ..core.bands import REFLECTANCE_SCALE
from ..sensors.sentinel2 import EDGE_FILL, match_band_name

MIN_FILL_BANDS = 3  # with fewer bands, valid pixels often have the same value in all of them
_MAX_REFLECTANCE = 3
_ALPHA_NAME = re.compile(r"alpha|data_?mask", re.IGNORECASE)
_MAX_VALID_MAGNITUDE = 1e20  # exports use the most negative float as nodata, and don't always declare it
_FILL_VALUES = (-9999, -999, -32768, 32767)  # other common undeclared nodata values
_MIN_ORDINARY_VALUE, _MAX_ORDINARY_VALUE = -128, 32767  # exclusive


def read_masked(
    dataset: Any, bands: Sequence[int], alpha_band: int | None = None, **read_options: Any
) -> np.ma.MaskedArray:
    """Read `bands` with all kinds of nodata masked except zeros, which the caller interprets.

    `alpha_band` is as in `RasterHeader`. By default it is the band that the file declares as alpha.
    """
    values = dataset.read(list(bands), **read_options)
    mask: Any = np.ma.nomask
    # Two passes rule out every sentinel in most windows. A NaN fails the comparison.
    has_sentinel = (
        values.dtype.kind != "u" and not _MIN_ORDINARY_VALUE < values.min() <= values.max() < _MAX_ORDINARY_VALUE
    )
    if has_sentinel and values.dtype.kind == "f":
        mask = ~(np.abs(values) < _MAX_VALID_MAGNITUDE)
    elif has_sentinel:
        mask = values == np.iinfo(values.dtype).min
    if has_sentinel:
        for fill_value in _FILL_VALUES:
            mask |= values == fill_value
    if dataset.nodata and not np.isnan(dataset.nodata):
        mask = mask | (values == dataset.nodata)
    # GDAL derives a mask from alpha only in files of 2 or 4 bands, and there even if the band holds imagery.
    mask_flags = dataset.mask_flag_enums[bands[0] - 1]
    if MaskFlags.per_dataset in mask_flags and MaskFlags.alpha not in mask_flags:
        mask = mask | (dataset.read_masks(list(bands), **read_options) == 0)
    if alpha_band := get_declared_alpha_band(dataset) if alpha_band is None else alpha_band:
        alpha = dataset.read(alpha_band, **read_options | {"out_shape": values.shape[1:]})
        mask = mask | np.broadcast_to(~(alpha > 0), values.shape)
    return np.ma.MaskedArray(values, mask)


def get_declared_alpha_band(dataset: Any) -> int:
    """Return the number of the band tagged or described as alpha, unless it is described as imagery; else 0."""
    for band_number, (colour, description) in enumerate(zip(dataset.colorinterp, dataset.descriptions, strict=True), 1):
        is_alpha = colour == ColorInterp.alpha or _ALPHA_NAME.fullmatch(description or "")
        if is_alpha and dataset.count > 1 and not match_band_name(description or ""):
            return band_number
    return 0


def find_fill_pixels(layers: Sequence[np.ndarray], scale: float) -> np.ndarray:
    """Return a mask of undeclared fill: pixels that are 0 in every band, or have one implausible value in all bands.

    `scale` is the reflectance of one stored unit.
    """
    first = layers[0]
    is_implausible = (
        (first == EDGE_FILL) | (first < 1.5 * REFLECTANCE_SCALE / scale) | (first > _MAX_REFLECTANCE / scale)
    )
    return ~np.logical_or.reduce([layer != 0 for layer in layers]) | (find_equal_band_pixels(layers) & is_implausible)


def find_equal_band_pixels(layers: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Return a mask of pixels whose value is equal in all `layers`, which indicates an undeclared fill value.

    The mask is all False for fewer than `MIN_FILL_BANDS` layers.
    """
    is_equal = np.full(layers[0].shape, len(layers) >= MIN_FILL_BANDS)
    for layer in layers[1:]:
        is_equal &= layer == layers[0]
    return is_equal
