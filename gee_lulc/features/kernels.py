"""Compiled features. Each kernel reads and writes rows of one contiguous float32 stack of (features, pixels)."""

from collections.abc import Sequence

import numpy as np
from numba import njit

from .._utils.sorting_network import list_comparators

_BLOCK_SIZE = 512


@njit(nogil=True, cache=True, error_model="numpy")
def write_indices(stack: np.ndarray, operands: np.ndarray, units: np.ndarray, floor: np.float32) -> None:
    """Write (a − b) / (a + b) to the rows after the bands, whose scales and offsets are `units`.

    `operands` is (indices, 2, terms): the bands whose reflectances, of at least `floor`, sum to a and b, or else −1.
    """
    sums = np.empty((2, _BLOCK_SIZE), np.float32)
    for start in range(0, stack.shape[1], _BLOCK_SIZE):
        for index in range(len(operands)):
            for side in range(2):
                total = sums[side]
                for pixel in range(_BLOCK_SIZE):
                    total[pixel] = 0
                for band in operands[index, side]:
                    if band >= 0:
                        values, scale, offset = stack[band, start : start + _BLOCK_SIZE], units[band, 0], units[band, 1]
                        for pixel in range(len(values)):
                            total[pixel] += max(values[pixel] * scale + offset, floor)
            target, first, second = stack[len(units) + index, start : start + _BLOCK_SIZE], sums[0], sums[1]
            for pixel in range(len(target)):
                target[pixel] = (first[pixel] - second[pixel]) / (first[pixel] + second[pixel])


def write_percentiles(stack: np.ndarray, series: np.ndarray, ranks: Sequence[int], first_row: int) -> None:
    """Write NumPy's percentiles `ranks` of each row of `series`, which indexes `stack`, to `stack[first_row:]`.

    The results are ordered by rank, and then by series.
    """
    length = series.shape[1]
    positions, network = np.array(ranks) / 100 * (length - 1), np.array(list_comparators(length), int).reshape(-1, 2)
    _write_percentiles(stack.reshape(len(stack), -1), series, network, positions, first_row)


@njit(nogil=True, cache=True)
def _write_percentiles(
    stack: np.ndarray, series: np.ndarray, network: np.ndarray, positions: np.ndarray, first_row: int
) -> None:
    series_count, length = series.shape
    block = np.zeros((length, _BLOCK_SIZE), np.float32)
    for series_index in range(series_count):
        for start in range(0, stack.shape[1], _BLOCK_SIZE):
            for period in range(length):
                source, row = stack[series[series_index, period], start : start + _BLOCK_SIZE], block[period]
                for pixel in range(len(source)):
                    row[pixel] = source[pixel]
            for step in range(len(network)):
                lower, upper = block[network[step, 0]], block[network[step, 1]]
                for pixel in range(_BLOCK_SIZE):
                    first, second = lower[pixel], upper[pixel]
                    lower[pixel], upper[pixel] = min(first, second), max(first, second)
            for rank, position in enumerate(positions):
                lower, upper = block[int(position)], block[min(int(position) + 1, length - 1)]
                target = stack[first_row + rank * series_count + series_index, start : start + _BLOCK_SIZE]
                fraction = np.float32(position - int(position))
                for pixel in range(len(target)):
                    target[pixel] = lower[pixel] + (upper[pixel] - lower[pixel]) * fraction
