"""Measure what clear pixels show about the +1000 offset: within one image, and between two dates.

All values are reflectances with no offset removed, as arrays of shape (bands, pixels).
"""

from dataclasses import dataclass

import numpy as np

from ..sensors import sentinel2

STEP = -sentinel2.OFFSET
MAX_DARK_LEVEL = 0.07  # with the offset, this would be a reflectance of -0.03
MIN_OFFSET_LEVEL = 0.09  # with the offset, few pixels are lower

_MAX_RAISED_WATER_LEVEL = 0.15  # water or shadow, plus STEP
_MAX_RAISED_VEGETATION_RED = 0.17  # dense vegetation reflects at most 0.07
_MIN_VEGETATION_CONTRAST = 0.2  # NIR minus red, which no offset changes
_MIN_WATER_CONTRAST = 0.02  # visible minus NIR

_VISIBLE_BANDS = ("B1", "B2", "B3", "B4")
_MIN_PIXEL_COUNT = 50
_MAX_STABLE_LEVEL = 0.5  # on snow and salt, illumination alone changes the visible bands by STEP
_MEDIAN_TOLERANCE = 0.025
_PIXEL_TOLERANCE = 0.035
_DARK_TOLERANCE = 0.04
_MIN_HAZE_SLOPE = 0.015  # haze raises blue more than red; the offset raises both equally
_HAZE_INFRARED_RANGE = (-0.03, 0.08)
_MIN_CLOUD_DIFFERENCE = 0.16


@dataclass(frozen=True)
class ImageEvidence:
    """Offset evidence from one image. "Raised" means about STEP above the plausible reflectance of a surface."""

    dark_level: float  # the lowest 1st percentile of any band
    has_raised_vegetation: bool = False
    has_raised_water: bool = False
    has_raised_minimum: bool = False  # in all bands; measured only where red or NIR is not identified


@dataclass(frozen=True)
class Comparison:
    """An image minus a reference. Steps are -1, 0 or 1 times STEP, or None if the difference is none of those."""

    step: int | None  # of most pixels, in every band
    dark_step: int | None  # of the darkest pixels in the visible bands, which the seasons change little
    is_haze_like: bool  # the difference decreases with wavelength
    is_cloud_like: bool  # the visible bands are brighter by much more than STEP


def measure_image(bands: list[str], values: np.ndarray) -> ImageEvidence:
    layers = dict(zip(bands, values, strict=True))
    # An unnamed fourth band may be a mask.
    dark_levels = np.percentile(values if bands[0] in sentinel2.BANDS else values[:3], 1, axis=1)
    dark_level = float(dark_levels.min())
    red, nir = layers.get("B4"), layers.get("B8", layers.get("B8A"))
    if red is None or nir is None:
        is_raised = len(bands) > 2 and bool(dark_levels.max() <= _MAX_RAISED_WATER_LEVEL)
        return ImageEvidence(dark_level, has_raised_minimum=is_raised)
    vegetation_contrast, water_contrast = nir - red, np.maximum(red, layers.get("B2", red)) - nir
    is_peak_vegetation = vegetation_contrast >= np.percentile(vegetation_contrast, 99.5)
    is_darkest = nir <= np.percentile(nir, 1)
    has_vegetation = np.median(vegetation_contrast[is_peak_vegetation]) > _MIN_VEGETATION_CONTRAST
    has_water = np.median(water_contrast[is_darkest]) > _MIN_WATER_CONTRAST
    return ImageEvidence(
        dark_level,
        bool(has_vegetation and np.percentile(red[is_peak_vegetation], 25) <= _MAX_RAISED_VEGETATION_RED),
        bool(has_water and np.median(nir[is_darkest]) <= _MAX_RAISED_WATER_LEVEL),
    )


def compare_dates(bands: list[str], values: np.ndarray, reference: np.ndarray) -> Comparison | None:
    """Compare the same pixels on two dates. Returns None if too few of them are usable."""
    visible = [index for index, band in enumerate(bands) if band in _VISIBLE_BANDS] or list(range(len(bands)))[:3]
    is_stable = np.maximum(values[visible[0]], reference[visible[0]]) < _MAX_STABLE_LEVEL
    if is_stable.sum() < _MIN_PIXEL_COUNT:
        return None
    values, reference = values[:, is_stable], reference[:, is_stable]
    differences = values - reference
    medians = np.median(differences, axis=1)
    dark_differences = np.percentile(values[visible], 2, axis=1) - np.percentile(reference[visible], 2, axis=1)
    infrared, (min_difference, max_difference) = np.delete(medians, visible), _HAZE_INFRARED_RANGE
    is_haze_like = bool(
        dark_differences[0] - dark_differences[-1] > _MIN_HAZE_SLOPE
        and ((min_difference < infrared) & (infrared < max_difference)).all()
    )
    step = _round_to_step(medians[visible], _MEDIAN_TOLERANCE)
    if step is not None and (np.abs(differences - step * STEP) <= _PIXEL_TOLERANCE).all(axis=0).mean() < 0.5:
        step = None
    dark_step = _round_to_step(dark_differences, _DARK_TOLERANCE)
    if is_haze_like and step == 1:
        step = None
    if is_haze_like and dark_step == 1 and dark_differences[-1] < STEP - _MIN_HAZE_SLOPE:
        dark_step = None  # red rises too little for an offset under that haze
    return Comparison(step, dark_step, is_haze_like, bool(medians[visible].min() > _MIN_CLOUD_DIFFERENCE))


def _round_to_step(differences: np.ndarray, tolerance: float) -> int | None:
    """Round the first (bluest) band's difference to a step, provided that the other bands' differences agree."""
    step = round(float(differences[0]) / STEP)
    is_step = abs(step) <= 1 and abs(differences[0] - step * STEP) <= tolerance and np.ptp(differences) <= tolerance
    return step if is_step else None
