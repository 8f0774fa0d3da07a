"""The estimator interface, and a weighted blend of estimators."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import sparse


class Estimator(ABC):
    """A fitted estimator. `stack` has shape (features, rows, columns), and classes are legend indices."""

    @abstractmethod
    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        """Return class probabilities as float32 (classes, rows, columns)."""

    @abstractmethod
    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        """Return whether the arrays are consistent. Compiled kernels do no bounds checks, so loading calls this."""

    def predict_top_class(self, stack: np.ndarray, with_confidence: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the most probable class index at each pixel, and its probability in percent."""
        return select_top_class(self.compute_probabilities(stack))

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        """Return the most probable class index for each row of `pixels`, shape (pixel_count, feature_count)."""
        return self.predict_top_class(as_stack(pixels), with_confidence=False)[0][0]

    def predict_proba(self, pixels: np.ndarray) -> np.ndarray:
        return self.compute_probabilities(as_stack(pixels))[:, 0].T


@dataclass(frozen=True)
class BlendMember:
    name: str
    weight: float
    feature_count: int  # the estimator reads `stack[:feature_count]`
    estimator: Estimator


@dataclass(frozen=True)
class Blend(Estimator):
    members: tuple[BlendMember, ...]

    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        total_weight = np.float32(sum(member.weight for member in self.members))
        first, *remaining = (
            member.estimator.compute_probabilities(stack[: member.feature_count])
            * (np.float32(member.weight) / total_weight)
            for member in self.members
        )
        return sum(remaining, first)

    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        return bool(self.members) and all(
            member.weight > 0
            and member.feature_count <= feature_count
            and member.estimator.has_valid_arrays(member.feature_count, class_count)
            for member in self.members
        )


def select_top_class(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    class_indices, max_probabilities = np.zeros(probabilities.shape[1:], np.uint8), probabilities[0]
    for index, class_probabilities in enumerate(probabilities[1:], 1):  # several times faster than argmax
        class_indices[class_probabilities > max_probabilities] = index
        max_probabilities = np.maximum(max_probabilities, class_probabilities)
    return class_indices, to_percent(max_probabilities)


def to_percent(probabilities: np.ndarray) -> np.ndarray:
    return (100 * probabilities + 0.5).astype(np.uint8)


def is_valid_csr(matrix: sparse.csr_array) -> bool:
    """Return whether the values are finite and the indices in bounds, which compiled code assumes."""
    try:
        matrix.check_format(full_check=True)
    except ValueError:
        return False
    return bool(np.isfinite(matrix.data).all())


def as_stack(pixels: np.ndarray) -> np.ndarray:
    return pixels.T[:, None, :]


def apply_softmax(scores: np.ndarray) -> np.ndarray:
    probabilities = np.exp((scores - scores.max(axis=0)).clip(-60).astype(np.float32))
    return probabilities / probabilities.sum(axis=0)
