"""The compiled scores of a linear estimator: one pass over the features, with a logarithm that LLVM vectorises."""

import numpy as np
from numba import njit

_BLOCK_SIZE = 256
_SQRT_HALF_BITS = 0x3F3504F3  # of the float32


@njit(nogil=True, cache=True, error_model="numpy")
def compute_scores(values: np.ndarray, scaling: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `weights @ apply_scaling(values, scaling)` for contiguous float32 `values` of (features, pixels).

    Each pixel's terms are summed in the same order, so its scores do not depend on the tiling.
    """
    feature_count, pixel_count = values.shape
    scores = np.zeros((len(weights), pixel_count), np.float64)
    logarithms = np.zeros(_BLOCK_SIZE, np.float32)
    for start in range(0, pixel_count, _BLOCK_SIZE):
        for feature in range(feature_count):
            row = values[feature, start : start + _BLOCK_SIZE]
            gain, shift, floor = scaling[0, feature], scaling[1, feature], scaling[2, feature]
            if floor:
                for pixel in range(len(row)):
                    logarithms[pixel] = _compute_log(max(row[pixel] * gain + shift, np.float32(0)) + floor)
            terms = logarithms if floor else row
            for class_index in range(len(weights)):
                totals, weight = scores[class_index, start : start + _BLOCK_SIZE], weights[class_index, feature]
                for pixel in range(len(totals)):
                    totals[pixel] += weight * terms[pixel]
    return scores


@njit(inline="always")
def _compute_log(value: np.float32) -> np.float32:
    """Return the logarithm of a positive `value`, to float32's precision, or NaN if it is not finite."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(bits - np.int32(_SQRT_HALF_BITS)) >> np.int32(23))
    mantissa = np.int32(bits - np.int32(exponent << np.int32(23))).view(np.float32)  # from √½ to √2
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    square = ratio * ratio
    series = np.float32(2 / 3) + square * (np.float32(2 / 5) + square * np.float32(2 / 7))  # of 2 artanh(ratio)
    return np.float32(exponent) * np.float32(np.log(2)) + ratio * (np.float32(2) + square * series) + (value - value)
