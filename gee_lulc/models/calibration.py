"""The mapping from a model's raw confidence to the percentage of such pixels that are correct."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_MAX_PERCENT = 99  # no finite sample is evidence for 100


@dataclass(frozen=True)
class ConfidenceCalibration:
    """The log-odds of a correct pixel are `intercepts[mapped class index] + slope × log-odds(raw confidence)`."""

    slope: float
    intercepts: tuple[float, ...]

    def is_valid(self, class_count: int) -> bool:
        is_finite = bool(np.isfinite([self.slope, *self.intercepts]).all())
        return is_finite and self.slope >= 0 and len(self.intercepts) == class_count

    def calibrate_confidence(self, class_indices: np.ndarray, raw_percent: np.ndarray) -> np.ndarray:
        """Return calibrated percentages as uint8. The result is undefined where an input is out of range."""
        return self._lookup_table.take(class_indices.astype(np.uint16) << 8 | raw_percent, mode="clip")

    @cached_property
    def _lookup_table(self) -> np.ndarray:
        """Percentages of shape (class_count, 256), indexed by class index and raw confidence."""
        log_odds = np.add.outer(self.intercepts, self.slope * compute_log_odds(np.arange(256)))
        return np.minimum(50 + 50 * np.tanh(log_odds / 2), _MAX_PERCENT).round().astype(np.uint8)


def compute_log_odds(percent: np.ndarray) -> np.ndarray:
    """Return the log-odds of rounded percentages. 0 and 100 are clipped to their rounding limits, 0.5 and 99.5."""
    percent = np.clip(percent.astype(float), 0.5, 99.5)
    return np.log(percent / (100 - percent))
