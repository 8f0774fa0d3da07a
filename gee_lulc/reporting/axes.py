"""Round axis ticks for charts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def compute_ticks(low: float, high: float) -> np.ndarray:
    """Return at most 8 evenly spaced round values that span `low` to `high`, which must be greater."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(multiple * power for multiple in (1, 2, 5, 10) if (high - low) / (multiple * power) <= 6)
    return step * np.arange(math.floor(low / step), math.ceil(high / step) + 1)


def compute_axis(low: float, high: float) -> tuple[list[str], Callable[[np.ndarray], Any]]:
    """Return the labels of round ticks that span `low` to `high`, and a function from values to heights (0 to 1)."""
    ticks = compute_ticks(low, high)
    return [f"{tick:g}" for tick in ticks.round(10)], lambda values: ((values - ticks[0]) / np.ptp(ticks)).tolist()
