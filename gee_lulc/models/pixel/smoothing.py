"""Edge-preserving smoothing of class probabilities: a bilateral filter whose guide is the probabilities themselves."""

import numpy as np
from numba import njit

from ...features.feature_set import CONTEXT_RADIUS

# A neighbour whose probabilities are at this Euclidean distance has a weight of 1/4. One that is certain of another
# class has 1/81, so a line one pixel wide outweighs the rest of its window.
_DISTANCE_SCALE = 0.5


@njit(nogil=True, cache=True, error_model="numpy")
def smooth_probabilities(probabilities: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the weighted mean of each window of `probabilities`, float32 (classes, rows, columns).

    The result is cropped by `CONTEXT_RADIUS`. Pixels that are not `valid` have no weight, and must be finite.
    """
    class_count, radius = len(probabilities), CONTEXT_RADIUS
    height, width = valid.shape[0] - 2 * radius, valid.shape[1] - 2 * radius
    result = np.zeros((class_count, height, width), np.float32)
    weights, totals = np.empty(width, np.float32), np.empty(width, np.float32)
    one, gain = np.float32(1), np.float32(_DISTANCE_SCALE**-2)
    for row in range(height):
        totals.fill(1e-9)
        for neighbour_row in range(row, row + 2 * radius + 1):
            for shift in range(2 * radius + 1):
                weights.fill(0)
                for index in range(class_count):
                    centres = probabilities[index, row + radius, radius:]
                    neighbours = probabilities[index, neighbour_row, shift:]
                    for column in range(width):
                        difference = neighbours[column] - centres[column]
                        weights[column] += difference * difference
                is_valid = valid[neighbour_row, shift:]
                for column in range(width):
                    divisor = one + gain * weights[column]
                    weights[column] = np.float32(is_valid[column]) / (divisor * divisor)
                    totals[column] += weights[column]
                for index in range(class_count):
                    sums, neighbours = result[index, row], probabilities[index, neighbour_row, shift:]
                    for column in range(width):
                        sums[column] += weights[column] * neighbours[column]
        for index in range(class_count):
            sums = result[index, row]
            for column in range(width):
                sums[column] /= totals[column]
    return result
