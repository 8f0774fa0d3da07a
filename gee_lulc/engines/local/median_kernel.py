"""Compiled compositing kernels: harmonise a scene's values, and compute an exact median over dates.

A stack is uint16 (dates, pixels). Values equal to `NODATA_VALUE` or `MASKED_VALUE` are excluded.
"""

from concurrent.futures import Executor
from functools import lru_cache

import numpy as np
from numba import njit

from ..._utils.simd import LANES, sort_lane_pairs
from ..._utils.sorting_network import list_comparators

NODATA_VALUE = 0  # no observation
MASKED_VALUE = 65535  # observed, but cloudy or saturated
_BLOCK_SIZE = 512  # pixels read together
_ROW_STRIDE = _BLOCK_SIZE + LANES  # a power-of-two stride would cause CPU cache conflict misses
_PIXELS_PER_TASK = 256 * _BLOCK_SIZE


def harmonise_values(raw: np.ndarray, cloud_mask: np.ndarray, gain: float, shift: float, out: np.ndarray) -> None:
    """Write `raw` × `gain` + `shift` to the elements of `out` that equal `NODATA_VALUE`.

    A `raw` value of 0 is no data, except under `cloud_mask`, where it may not have been read.
    """
    gain, shift = float(np.float32(gain)), float(np.float32(shift))
    if raw.dtype == np.uint16 and gain == 1 and shift.is_integer() and -MASKED_VALUE < shift <= 0:
        _merge_values(raw, cloud_mask, np.uint16(-shift), out)  # five times as fast, in 16-bit lanes
    else:
        scaled = _scale_values(raw.astype(np.float32), np.float32(gain), np.float32(shift))
        _merge_values(scaled, cloud_mask, np.uint16(0), out)


@njit(nogil=True, cache=True)
def _scale_values(raw: np.ndarray, gain: np.float32, shift: np.float32) -> np.ndarray:
    scaled = np.empty(raw.size, np.uint16)
    for pixel in range(raw.size):
        value = raw[pixel]
        result = min(max(value * gain + shift + np.float32(0.5), np.float32(1)), np.float32(MASKED_VALUE - 1))
        is_sentinel = (value == np.float32(NODATA_VALUE)) | (value == np.float32(MASKED_VALUE))
        scaled[pixel] = np.int32(value if is_sentinel else result)
    return scaled


@njit(nogil=True, cache=True)
def _merge_values(values: np.ndarray, cloud_mask: np.ndarray, offset: np.uint16, out: np.ndarray) -> None:
    for pixel in range(values.size):
        value = values[pixel]
        result = np.uint16(value - offset) if value > offset else np.uint16(value != NODATA_VALUE)
        result = np.uint16(MASKED_VALUE) if cloud_mask[pixel] | (value == MASKED_VALUE) else result
        out[pixel] = result if out[pixel] == NODATA_VALUE else out[pixel]


def compute_masked_median(stack: np.ndarray, pool: Executor | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's median over its clear dates (rounded half to even; 0 if none) and its clear count."""
    if not len(stack):
        return np.zeros(stack.shape[1], np.uint16), np.zeros(stack.shape[1], np.uint16)
    (median, clear_count), network = np.empty((2, stack.shape[1]), np.uint16), _build_sorting_network(len(stack))
    map_tasks = pool.map if pool else map
    list(
        map_tasks(
            lambda first_pixel: _compute_median_range(stack, first_pixel, network, median, clear_count),
            range(0, stack.shape[1], _PIXELS_PER_TASK),
        )
    )
    return median, clear_count


@lru_cache
def _build_sorting_network(size: int) -> np.ndarray:
    """Return the steps that sort the lower half of `size` values. Each is a pair of row offsets into a block."""
    required_rows, required_steps = set(range(size // 2 + 1)), []
    for step in reversed(list_comparators(size)):
        if required_rows.intersection(step):
            required_rows.update(step)
            required_steps.append(step)
    return np.array(required_steps[::-1], np.uint32).reshape(-1, 2) * np.uint32(_ROW_STRIDE)


@njit(nogil=True, cache=True)
def _compute_median_range(
    stack: np.ndarray, first_pixel: int, network: np.ndarray, median: np.ndarray, clear_count: np.ndarray
) -> None:
    date_count, pixel_count = stack.shape
    memory = np.zeros(date_count * _ROW_STRIDE, np.uint16)
    block = memory[-np.int64(memory.ctypes.data) % 64 // 2 :]  # starts on a cache line
    counts, lower, upper = (
        np.empty(_BLOCK_SIZE, np.uint16),
        np.empty(_BLOCK_SIZE, np.uint16),
        np.empty(_BLOCK_SIZE, np.uint16),
    )
    for start in range(first_pixel, min(first_pixel + _PIXELS_PER_TASK, pixel_count), _BLOCK_SIZE):
        width = min(_BLOCK_SIZE, pixel_count - start)
        for pixel in range(_BLOCK_SIZE):
            counts[pixel] = 0
        for date_index in range(date_count):
            values, row = stack[date_index, start : start + width], block[date_index * _ROW_STRIDE :]
            for pixel in range(width):
                decremented = np.uint16(values[pixel] - np.uint16(1))  # wraps, so both sentinel values sort last
                row[pixel] = decremented
                counts[pixel] += np.uint16(decremented < np.uint16(MASKED_VALUE - 1))
        for lane in range(0, width, LANES):
            strip = block[lane:]  # narrow enough for all dates to fit in the L1 cache
            for step in range(len(network)):
                sort_lane_pairs(strip, network[step, 0], network[step, 1])
        for rank in range(date_count // 2 + 1):  # select each pixel's lower and upper middle values
            row, doubled_rank = block[rank * _ROW_STRIDE :], np.uint16(2 * rank)
            for pixel in range(_BLOCK_SIZE):
                value, low, high = row[pixel], lower[pixel], upper[pixel]
                lower[pixel] = value if doubled_rank < counts[pixel] else low
                upper[pixel] = value if doubled_rank <= counts[pixel] else high
        medians, clear_counts = median[start : start + width], clear_count[start : start + width]
        for pixel in range(width):
            total = np.uint32(np.uint32(lower[pixel]) + np.uint32(upper[pixel]) + 2)
            medians[pixel] = (total + (total >> 1 & 1)) >> 1 if counts[pixel] else 0
            clear_counts[pixel] = counts[pixel]
