"""Metrics of a confusion matrix. Rows are the reference and columns the map; an undefined metric is NaN.

Leading axes are preserved, so a stack of resampled matrices gives a stack of metrics.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ConfusionMatrix:
    counts: np.ndarray

    @classmethod
    def from_labels(
        cls, reference: np.ndarray, mapped: np.ndarray, class_count: int, weights: np.ndarray | None = None
    ) -> "ConfusionMatrix":
        cells = reference.astype(np.int64) * class_count + mapped
        return cls(np.bincount(cells, weights, minlength=class_count**2).reshape(class_count, class_count))

    @property
    def correct(self) -> np.ndarray:
        return np.diagonal(self.counts, axis1=-2, axis2=-1)

    @property
    def reference_totals(self) -> np.ndarray:
        return self.counts.sum(axis=-1)

    @property
    def map_totals(self) -> np.ndarray:
        return self.counts.sum(axis=-2)

    @property
    def overall(self) -> np.ndarray:
        return divide_or_nan(self.correct.sum(axis=-1), self.map_totals.sum(axis=-1))

    @property
    def producers(self) -> np.ndarray:
        """Producer accuracy (recall): the fraction of each reference class that is mapped correctly."""
        return divide_or_nan(self.correct, self.reference_totals)

    @property
    def consumers(self) -> np.ndarray:
        """Consumer accuracy (precision): the fraction of each mapped class that is correct."""
        return divide_or_nan(self.correct, self.map_totals)

    @property
    def f1(self) -> np.ndarray:
        """NaN for a class with no reference samples; 0 for one whose samples are all misclassified."""
        return np.where(
            self.reference_totals > 0, divide_or_nan(2 * self.correct, self.reference_totals + self.map_totals), np.nan
        )

    @property
    def macro_f1(self) -> np.ndarray:
        return np.nanmean(self.f1, axis=-1)

    @property
    def kappa(self) -> np.ndarray:
        total = self.map_totals.sum(axis=-1).astype(float)
        chance_agreement = divide_or_nan((self.reference_totals * self.map_totals.astype(float)).sum(axis=-1), total**2)
        return divide_or_nan(self.overall - chance_agreement, 1 - chance_agreement)


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(
        numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=np.asarray(denominator) != 0
    )


def to_json_number(value: np.ndarray | float) -> float | None:
    """Return `value` as a float, or None (JSON null) if it is NaN."""
    return None if np.isnan(value) else float(value)
