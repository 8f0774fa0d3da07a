"""The compiled inverse of TIFF's horizontal predictor."""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def write_running_sums(rows: np.ndarray, first: int, width: int, target: np.ndarray, top: int, left: int) -> None:
    """Write `width` running sums of each row, from column `first` on, to `target[top:, left:]`. Sums wrap around."""
    for row in range(len(rows)):
        skipped, differences, sums = rows[row, :first], rows[row, first:], target[top + row, left:]
        total = np.uint64(0)
        for column in range(len(skipped)):
            total += skipped[column]
        for column in range(width):
            total += differences[np.uint64(column)]  # an unsigned index needs no check for wraparound
            sums[np.uint64(column)] = total
