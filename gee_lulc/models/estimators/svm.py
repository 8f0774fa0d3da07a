"""A support vector machine as plain arrays."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .base import Estimator, is_valid_csr
from .scaling import apply_scaling

_CHUNK_KERNEL_VALUES = 1 << 18  # kernel matrix elements per chunk


@dataclass(frozen=True)
class Svm(Estimator):
    """A one-vs-one SVM with an RBF kernel."""

    scaling: np.ndarray
    feature_scales: np.ndarray  # (features,): multipliers that make the kernel exp(−distance²)
    vectors: np.ndarray  # (vectors, features), multiplied by `feature_scales`
    weights: sparse.csr_array  # (pairs, vectors); a positive sum favours the first class of the pair
    biases: np.ndarray
    has_class: np.ndarray  # bool (classes,)

    @classmethod
    def fit(
        cls,
        values: np.ndarray,
        class_indices: np.ndarray,
        class_count: int,
        cost: float,
        scaling: np.ndarray,
        feature_scales: np.ndarray,
    ) -> "Svm":
        """Fit to `values`, shape (sample_count, feature_count), to which `scaling` has already been applied."""
        from sklearn.svm import SVC

        svc = SVC(C=cost, gamma=1, class_weight="balanced").fit(values * feature_scales, class_indices)
        vector_classes = np.repeat(np.arange(len(svc.classes_)), svc.n_support_)
        # libsvm stores a vector's weight against class j in row j, or in row j − 1 if j exceeds the vector's class.
        rows, vector_indices = np.nonzero(svc.dual_coef_)
        first, second = np.sort(
            [vector_classes[vector_indices], rows + (rows >= vector_classes[vector_indices])], axis=0
        )
        present_count = len(svc.classes_)
        pair_indices = first * (2 * present_count - first - 3) // 2 + second - 1  # the index in itertools.combinations
        entries = svc.dual_coef_[rows, vector_indices], (pair_indices, vector_indices)
        weights = sparse.csr_array(entries, (len(svc.intercept_), len(vector_classes)))
        sign = -1 if len(svc.classes_) == 2 else 1  # scikit-learn inverts the sign for two classes
        has_class = np.isin(np.arange(class_count), svc.classes_)
        return cls(scaling, feature_scales, svc.support_vectors_, sign * weights, sign * svc.intercept_, has_class)

    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        values = apply_scaling(stack, self.scaling) * self.feature_scales[:, None]
        classes = np.flatnonzero(self.has_class)
        squared_norms = (self.vectors**2).sum(axis=1)[:, None]
        odds = np.ones((len(self.has_class), values.shape[1]))
        chunk_size = max(1, _CHUNK_KERNEL_VALUES // max(self.weights.shape))
        for start in range(0, values.shape[1], chunk_size):
            chunk, chunk_odds = values[:, start : start + chunk_size], odds[:, start : start + chunk_size]
            kernel = np.exp(
                (2 * self.vectors @ chunk - squared_norms - (chunk**2).sum(axis=0)).clip(-60).astype(np.float32)
            )
            pairwise_odds = np.exp(3 * (self.weights @ kernel + self.biases[:, None]).clip(-10, 10))
            # Price's pairwise coupling: a class's probability is 1 / (1 + the sum of the odds against it).
            for index, rows in enumerate(np.split(pairwise_odds, np.cumsum(np.arange(len(classes) - 1, 1, -1)))):
                chunk_odds[classes[index]] += (1 / rows).sum(axis=0)
                chunk_odds[classes[index + 1 :]] += rows
        probabilities = self.has_class[:, None] / odds
        return (probabilities / probabilities.sum(axis=0)).astype(np.float32).reshape(-1, *stack.shape[1:])

    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        pair_count, vector_count = self.has_class.sum() * (self.has_class.sum() - 1) // 2, len(self.vectors)
        shapes = [array.shape for array in (self.scaling, self.feature_scales, self.vectors, self.weights, self.biases)]
        expected = [
            (3, feature_count),
            (feature_count,),
            (vector_count, feature_count),
            (pair_count, vector_count),
            (pair_count,),
        ]
        has_classes = self.has_class.dtype == bool and self.has_class.shape == (class_count,)
        return has_classes and shapes == expected and is_valid_csr(self.weights)
