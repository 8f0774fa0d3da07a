"""A compiled median that ignores NaN. NumPy's is an order of magnitude slower on short stacks."""

import math

import numpy as np
from numba import njit


def compute_nanmedian(stack: np.ndarray) -> np.ndarray:
    """Return the float32 median along the first axis of `stack`, with NaN where it has no value."""
    rows = np.ascontiguousarray(stack, np.float32).reshape(len(stack), math.prod(stack.shape[1:]))
    return stack[0] if len(stack) == 1 else _compute_medians(rows).reshape(stack.shape[1:])


@njit(nogil=True, cache=True)
def _compute_medians(rows: np.ndarray) -> np.ndarray:
    medians, ordered = np.empty(rows.shape[1], np.float32), np.empty(len(rows), np.float32)
    for pixel in range(rows.shape[1]):
        count = 0
        for value in rows[:, pixel]:
            if not np.isnan(value):
                index = count
                while index and ordered[index - 1] > value:
                    ordered[index] = ordered[index - 1]
                    index -= 1
                ordered[index] = value
                count += 1
        medians[pixel] = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2 if count else np.nan
    return medians
