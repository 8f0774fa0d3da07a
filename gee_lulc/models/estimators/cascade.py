"""An estimator for layers with gaps: each pixel goes to the first alternative whose features it has."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .base import Estimator


@dataclass(frozen=True)
class Alternative:
    columns: np.ndarray  # the features that `estimator` reads, ascending
    estimator: Estimator


@dataclass(frozen=True)
class Cascade(Estimator):
    """A gap is NaN. The last alternative reads no layer, and takes all remaining pixels."""

    alternatives: tuple[Alternative, ...]

    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        return self.dispatch_pixels(stack, lambda estimator, values: (estimator.compute_probabilities(values),))[0]

    def predict_top_class(self, stack: np.ndarray, with_confidence: bool = True) -> tuple[np.ndarray, np.ndarray]:
        class_indices, confidence = self.dispatch_pixels(
            stack, lambda estimator, values: estimator.predict_top_class(values, with_confidence)
        )
        return class_indices, confidence

    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        return bool(self.alternatives) and all(
            item.columns.dtype.kind == "i"
            and np.array_equal(item.columns, np.intersect1d(item.columns, np.arange(feature_count)))
            and item.estimator.has_valid_arrays(len(item.columns), class_count)
            for item in self.alternatives
        )

    def dispatch_pixels(
        self, stack: np.ndarray, predict: Callable[[Estimator, np.ndarray], tuple[np.ndarray, ...]]
    ) -> tuple[np.ndarray, ...]:
        """Return the arrays of `predict`, whose last two axes are those of `stack`, for all pixels."""
        is_gap, is_pending = np.isnan(stack), np.ones(stack.shape[1:], bool)
        results: tuple[np.ndarray, ...] = ()
        for item in self.alternatives:
            columns = slice(None) if len(item.columns) == len(stack) else item.columns
            is_selected = is_pending if item is self.alternatives[-1] else is_pending & ~is_gap[columns].any(axis=0)
            if is_selected.all():
                return predict(item.estimator, stack[columns])
            if is_selected.any():
                parts = predict(item.estimator, stack[columns][:, None, is_selected])
                results = results or tuple(np.zeros(part.shape[:-2] + is_pending.shape, part.dtype) for part in parts)
                for result, part in zip(results, parts, strict=True):
                    result[..., is_selected] = part[..., 0, :]
                is_pending = is_pending & ~is_selected
        return results
