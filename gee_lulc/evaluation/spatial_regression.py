"""A least-squares line through spatial units, with an interval for its slope that allows for autocorrelation.

Neighbouring units have similar residuals, so the usual standard error is too small. The units are divided into four
compact blocks, and the variance is that of a jackknife that omits one block at a time. Eight blocks give narrower
intervals, which undercover when the correlation range is a quarter of the area's width.
"""

from dataclasses import dataclass

import numpy as np

_SPLIT_DEPTH = 2
MIN_UNIT_COUNT = 2**_SPLIT_DEPTH  # one in each block
_MIN_RANGE = 1e-6


@dataclass(frozen=True)
class LineFit:
    slope: float
    intercept: float
    r_squared: float
    slope_interval: list[float] | None  # None if x varies in one block only
    independent_interval: list[float]  # the usual one, which assumes independent residuals


def fit_spatial_line(x: np.ndarray, y: np.ndarray, centres: np.ndarray) -> LineFit | None:
    """Fit `y` to `x`. `centres` has shape (units, 2). Returns None for too few units, or if `x` is constant."""
    from scipy.special import stdtrit  # slow to import

    if len(x) < MIN_UNIT_COUNT or np.ptp(x) < _MIN_RANGE:
        return None
    slope = _compute_slope(x, y)
    residual_sum = np.square(y - y.mean() - slope * (x - x.mean())).sum()
    half_width = stdtrit(len(x) - 2, 0.975) * np.sqrt(residual_sum / (len(x) - 2) / (len(x) * x.var()))
    blocks = _split_blocks(np.arange(len(x)), centres, _SPLIT_DEPTH)
    subsets = [(np.delete(x, block), np.delete(y, block)) for block in blocks]
    interval = None
    if all(np.ptp(subset_x) >= _MIN_RANGE for subset_x, _ in subsets):
        variance = (len(blocks) - 1) * np.mean([(_compute_slope(*subset) - slope) ** 2 for subset in subsets])
        block_half_width = max(half_width, stdtrit(len(blocks) - 1, 0.975) * np.sqrt(variance))
        interval = [float(slope - block_half_width), float(slope + block_half_width)]
    return LineFit(
        slope,
        float(y.mean() - slope * x.mean()),
        float(max(0, 1 - residual_sum / (len(y) * y.var()))) if y.var() else 0.0,
        interval,
        [float(slope - half_width), float(slope + half_width)],
    )


def _compute_slope(x: np.ndarray, y: np.ndarray) -> float:
    return float((x - x.mean()) @ (y - y.mean()) / (len(x) * x.var()))


def _split_blocks(indices: np.ndarray, centres: np.ndarray, depth: int) -> list[np.ndarray]:
    """Halve `indices` along the longer axis of their `centres`, `depth` times."""
    if depth == 0:
        return [indices]
    order = centres[indices, centres[indices].std(axis=0).argmax()].argsort(kind="stable")
    return [block for half in np.array_split(indices[order], 2) for block in _split_blocks(half, centres, depth - 1)]
