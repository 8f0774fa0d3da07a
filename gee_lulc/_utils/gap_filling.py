"""A compiled linear interpolation along the first axis."""

import numpy as np
from numba import njit

_BLOCK_SIZE = 512


def fill_gaps(series: np.ndarray, nodata: float, positions: np.ndarray | None = None) -> None:
    """Replace each NaN or `nodata` in the contiguous `series` by interpolation between `positions`, in place.

    Before the first value and after the last, that value is repeated. A series with no value is unchanged.
    """
    positions = np.arange(len(series)) if positions is None else positions
    rounding = np.float32(0 if series.dtype.kind == "f" else 0.5)
    _fill_gaps(series.reshape(len(series), -1), np.float32(nodata), positions.astype(np.float32), rounding)


@njit(nogil=True, cache=True, error_model="numpy")
def _fill_gaps(series: np.ndarray, nodata: np.float32, positions: np.ndarray, rounding: np.float32) -> None:
    count, absent = len(series), np.float32(-1)
    # The value and position of each pixel's last observation before each row, and of its next one.
    last_values, last_positions = np.empty((2, count + 1, _BLOCK_SIZE), np.float32)
    next_values, next_positions = np.empty((2, _BLOCK_SIZE), np.float32)
    for start in range(0, series.shape[1], _BLOCK_SIZE):
        last_positions[0], next_positions[:], last_values[0], next_values[:] = absent, absent, nodata, nodata
        for index in range(count):
            row, position = series[index, start : start + _BLOCK_SIZE], positions[index]
            values, new_values = last_values[index], last_values[index + 1]
            times, new_times = last_positions[index], last_positions[index + 1]
            for pixel in range(len(row)):
                value, last_value, last_time = np.float32(row[pixel]), values[pixel], times[pixel]
                is_gap = (value == nodata) | (value != value)
                new_values[pixel] = last_value if is_gap else value
                new_times[pixel] = last_time if is_gap else position
        for index in range(count - 1, -1, -1):
            row, position = series[index, start : start + _BLOCK_SIZE], positions[index]
            values, times = last_values[index + 1], last_positions[index + 1]
            for pixel in range(len(row)):
                before, before_time = values[pixel], times[pixel]
                after, after_time = next_values[pixel], next_positions[pixel]
                is_observed = before_time == position
                after, after_time = before if is_observed else after, position if is_observed else after_time
                next_values[pixel], next_positions[pixel] = after, after_time
                value = before + (after - before) * ((position - before_time) / (after_time - before_time))
                value = before if is_observed | (after_time == absent) else after if before_time == absent else value
                row[pixel] = value + rounding
