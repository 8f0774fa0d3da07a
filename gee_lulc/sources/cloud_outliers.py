"""Temporal outlier tests for cloud and cloud shadow, on arrays of blue, red and NIR reflectance.

A stack has the shape (3, dates, rows, columns), and NaN for no data. If NIR is all NaN, no shadow is flagged.
"""

import numpy as np

# Cloud raises blue by more than _MIN_BLUE_RISE plus _MIN_RELATIVE_BLUE_RISE of its clear value.
_MIN_BLUE_RISE = 0.03
_MIN_RELATIVE_BLUE_RISE = 0.2
_MAX_RED_TO_BLUE_RISE = 1.3  # cloud is white, while bare soil, sand and dry vegetation raise red more than blue
_MAX_SHADOW_NIR_RATIO = 0.5
_MAX_SHADOW_RED_RISE = 0.005  # harvest and leaf fall lower NIR too, but raise red
_MIN_LAND_NIR = 0.1
_MIN_SHADOW_NIR_RATIO = 0.2  # skylight leaves more than this, so a lower ratio is water compared with cloud
_SHADOW_RATIO_TOLERANCE = 1.05

_MIN_CLOUD_METRES = 100  # a narrower change is more probably a new roof, a field or misregistration
_MAX_SHADOW_METRES = 3000  # from the nearest cloud
_DILATION_METRES = 40


def flag_outliers(stack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cloud-like and the shadow-like observations of `stack`, each as (dates, rows, columns)."""
    reference = _select_clear_reference(stack)
    (_, red, nir), (_, clear_red, clear_nir) = stack, reference
    is_dark = (nir < _MAX_SHADOW_NIR_RATIO * clear_nir) & (clear_nir > _MIN_LAND_NIR)
    return _find_clouds(stack, reference), is_dark & (red < clear_red + _MAX_SHADOW_RED_RISE)


def filter_flags(
    is_cloud: np.ndarray, is_shadow: np.ndarray, is_observed: np.ndarray, cell_metres: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return one date's dilated clouds and shadows, without narrow clouds and without shadows far from a cloud."""
    from scipy.ndimage import maximum_filter, minimum_filter

    def get_filter_size(radius_metres: float) -> int:
        return 2 * round(radius_metres / cell_metres) + 1

    size = get_filter_size(_MIN_CLOUD_METRES / 2)  # of an opening, in which a cloud may continue over unobserved cells
    is_cloud = is_cloud & maximum_filter(is_cloud & minimum_filter(is_cloud | ~is_observed, size), size)
    is_shadow = is_shadow & maximum_filter(is_cloud, get_filter_size(_MAX_SHADOW_METRES))
    size = get_filter_size(_DILATION_METRES)
    return maximum_filter(is_cloud, size) & is_observed, maximum_filter(is_shadow, size) & is_observed


def _select_clear_reference(stack: np.ndarray) -> np.ndarray:
    """Return each cell's typical clear observation, as (3, 1, rows, columns).

    The darkest date is clear if any is, but is an extreme. The reference is the median of the dates that it shows
    to be cloud-free.
    """
    blue, _, nir = stack
    median_blue, _, median_nir = _select_by_blue(stack, np.isfinite(blue), 0.5)
    # Compared with its own shadow, a bright roof would be cloud. Shadow lowers NIR by at least the factor that it
    # lowers blue, whereas clear land differs from cloud mostly in blue.
    is_shadow = (nir > _MIN_SHADOW_NIR_RATIO * median_nir) & (blue < median_blue)
    is_shadow &= nir * median_blue < _SHADOW_RATIO_TOLERANCE * blue * median_nir
    is_lit = np.isfinite(blue) & ~is_shadow
    return _select_by_blue(stack, is_lit & ~_find_clouds(stack, _select_by_blue(stack, is_lit, 0)), 0.5)


def _select_by_blue(stack: np.ndarray, is_candidate: np.ndarray, quantile: float) -> np.ndarray:
    """Return each cell's candidate observation at `quantile` of blue, rounded down."""
    order = np.where(is_candidate, stack[0], np.inf).argsort(axis=0, kind="stable")
    rank = (quantile * (is_candidate.sum(axis=0, keepdims=True) - 1)).astype(int)
    return np.take_along_axis(stack, np.take_along_axis(order, rank, axis=0)[None], axis=1)


def _find_clouds(stack: np.ndarray, reference: np.ndarray) -> np.ndarray:
    blue_rise, red_rise = stack[:2] - reference[:2]
    is_bright = blue_rise > _MIN_BLUE_RISE + _MIN_RELATIVE_BLUE_RISE * reference[0].clip(0)
    return is_bright & (red_rise < _MAX_RED_TO_BLUE_RISE * blue_rise)
