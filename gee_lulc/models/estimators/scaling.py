"""The logarithmic feature transform of the linear and kernel estimators."""

from itertools import pairwise, starmap

import numpy as np

from ...features.feature_set import FeatureSet


def make_log_scaling(features: FeatureSet, feature_count: int) -> np.ndarray:
    """Return (gain, shift, floor), shape (3, feature_count). A floor of 0 disables that feature's logarithm."""
    rows: list[tuple[float, float, float]] = []
    for index, spec in enumerate(features.specs[:feature_count]):
        is_texture = index >= len(features.specs) - len(features.textured_indices)
        if spec.is_optical:
            rows.append((spec.scale, spec.offset, 0.002 if is_texture else 0.005))
        else:
            rows.append((1, 0, 0.01 if is_texture else 0))
    return np.array(rows, np.float64).T.copy()


def apply_scaling(stack: np.ndarray, scaling: np.ndarray) -> np.ndarray:
    """Return `stack`, shape (features, ...), scaled and reshaped to (features, pixels).

    The result is float64, so that the rounding of later sums does not vary with the tiling.
    """
    result = np.empty((scaling.shape[1], stack[0].size))
    gains, shifts, floors = scaling.astype(np.float32)[..., None]
    boundaries = [0, *(np.flatnonzero(np.diff(floors[:, 0] > 0)) + 1), len(result)]
    for rows in starmap(slice, pairwise(boundaries)):  # consecutive features that all have a logarithm, or none
        values = stack[rows].reshape(result[rows].shape)
        if floors[rows.start, 0]:
            values = values * gains[rows]
            values += shifts[rows]
            np.maximum(values, 0, out=values)
            values += floors[rows]
            np.log(values, out=values)
        result[rows] = values
    return result


def make_identity_scaling(feature_count: int) -> np.ndarray:
    """Return the scaling that leaves `feature_count` features unchanged."""
    return np.repeat([[1.0], [0.0], [0.0]], feature_count, axis=1)
