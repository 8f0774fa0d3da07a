"""Linear discriminant analysis and linear projection, stored as arrays.

LDA uses log reflectance, in which shade and slope add a constant to a spectrum without changing its shape.
"""

from dataclasses import dataclass

import numpy as np

from ...core.samples import SampleTable, compute_group_weights
from .base import Estimator, apply_softmax
from .scaling import apply_scaling

SHRINKAGE = 0.01
# Pixels of one polygon are correlated, so unscaled posteriors are overconfident.
_TEMPERATURE = 3


@dataclass(frozen=True)
class LinearEstimator(Estimator):
    scaling: np.ndarray
    weights: np.ndarray  # (classes, features)
    biases: np.ndarray  # −inf for a class that had no samples

    @classmethod
    def fit(cls, samples: SampleTable, class_count: int, scaling: np.ndarray) -> "LinearEstimator":
        """Fit shrinkage LDA with equal priors. A sample's weight is 1 / sqrt(the sample count of its polygon)."""
        values = apply_scaling(samples.values.T, scaling).T
        present_classes, compact_indices = np.unique(samples.class_indices, return_inverse=True)
        sample_weights = compute_group_weights(samples)
        means = np.array(
            [
                sample_weights[compact_indices == index] @ values[compact_indices == index]
                for index in range(len(present_classes))
            ]
        )
        coefficients = np.linalg.solve(
            compute_pooled_covariance(values - means[compact_indices], sample_weights), means.T
        ).T
        all_coefficients, biases = np.zeros((class_count, values.shape[1])), np.full(class_count, -np.inf)
        all_coefficients[present_classes], biases[present_classes] = (
            coefficients,
            -0.5 * (coefficients * means).sum(axis=1),
        )
        return cls(scaling, all_coefficients / _TEMPERATURE, biases / _TEMPERATURE)

    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        from .linear_kernel import compute_scores  # Numba is slow to import

        values, scaling = (np.require(array, np.float32, ["C", "W"]) for array in (stack, self.scaling))
        scores = compute_scores(
            values.reshape(len(stack), -1), scaling, np.require(self.weights, np.float64, ["C", "W"])
        )
        scores += self.biases[:, None]
        return apply_softmax(scores).reshape(-1, *stack.shape[1:])

    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        shapes = self.scaling.shape, self.weights.shape, self.biases.shape
        return shapes == ((3, feature_count), (class_count, feature_count), (class_count,))


def compute_pooled_covariance(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    covariance = (residuals * weights[:, None]).T @ residuals / weights.sum()
    return (1 - SHRINKAGE) * covariance + np.diag(SHRINKAGE * np.diag(covariance) + 1e-8)


@dataclass(frozen=True)
class ProjectedEstimator(Estimator):
    """An estimator applied to a linear projection of the centred features."""

    centre: np.ndarray  # (features,)
    components: np.ndarray  # (components, features)
    estimator: Estimator

    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        projected = self.components @ (stack.reshape(len(stack), -1) - self.centre[:, None])
        return self.estimator.compute_probabilities(projected.reshape(-1, *stack.shape[1:]))

    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        has_valid_shapes = self.centre.shape == self.components.shape[1:] == (feature_count,)
        return has_valid_shapes and self.estimator.has_valid_arrays(len(self.components), class_count)
