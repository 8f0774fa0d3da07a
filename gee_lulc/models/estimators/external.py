"""A user's scikit-learn classifier, as an estimator."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .base import Estimator


@dataclass(frozen=True)
class ExternalEstimator(Estimator):
    """It can't be stored as plain arrays, so it is neither saved nor cached."""

    classifier: Any  # fitted to legend indices
    class_count: int

    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        pixels = stack.reshape(len(stack), -1).T.astype(np.float32)
        probabilities = np.zeros((self.class_count, len(pixels)), np.float32)
        if hasattr(self.classifier, "predict_proba"):
            probabilities[self.classifier.classes_] = self.classifier.predict_proba(pixels).T
        else:
            probabilities[self.classifier.predict(pixels), np.arange(len(pixels))] = 1
        return probabilities.reshape(-1, *stack.shape[1:])

    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        return class_count == self.class_count
