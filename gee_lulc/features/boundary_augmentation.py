"""Synthetic class-boundary samples.

Training polygons lie in the interior of land-cover patches. Without boundary samples, a model classifies any high local
variance as built-up, and any pixel by its neighbourhood mean. Its map then has false borders around fields, and omits
roads and rivers. A pixel on a boundary is also a mixture, which may resemble a third class.
"""

from dataclasses import replace

import numpy as np

from ..core.samples import SampleTable, compute_group_weights
from .feature_set import FeatureSet

BOUNDARY_FRACTION = 0.5  # synthetic samples per real sample
_MIXED_PIXEL_FRACTION = 0.75


def make_boundary_samples(
    samples: SampleTable, features: FeatureSet, sample_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return random index pairs, shape (2, sample_count), and one synthetic feature vector per pair.

    Each vector is the first sample's, with 10% to 80% of its neighbourhood replaced by the second sample's.
    """
    rng = np.random.default_rng(seed)
    base_indices, neighbour_indices = index_pairs = rng.integers(len(samples), size=(2, sample_count))
    return index_pairs, features.mix_neighbourhood_features(
        samples.values[base_indices], samples.values[neighbour_indices], rng.uniform(0.1, 0.8, sample_count)
    )


def add_boundary_samples(samples: SampleTable, features: FeatureSet, seed: int) -> SampleTable:
    """Return `samples` with boundary samples appended, or unchanged if there are no neighbourhood features."""
    if not features.radius:
        return samples
    (base_indices, _), values = make_boundary_samples(samples, features, round(BOUNDARY_FRACTION * len(samples)), seed)
    return replace(
        samples[np.concatenate([np.arange(len(samples)), base_indices])], values=np.vstack([samples.values, values])
    )


def add_mixed_pixels(samples: SampleTable, features: FeatureSet, seed: int) -> SampleTable:
    """Return `samples` with mixed pixels appended, among which the classes are equally frequent.

    Each is a sample with 15% to 50% of its spectrum, and 15% to 80% of its neighbourhood, replaced by another sample's.
    """
    rng, weights = np.random.default_rng(seed), compute_group_weights(samples)
    count = round(_MIXED_PIXEL_FRACTION * len(samples))
    base_indices, other_indices = rng.choice(len(samples), (2, count), p=weights / weights.sum())
    base, other = samples.values[base_indices], samples.values[other_indices]
    fractions = rng.uniform(0.15, 0.5, count)
    values = features.mix_neighbourhood_features(base, other, fractions + rng.uniform(0, 0.3, count))
    is_mixed = np.array([not band.categories for band in features.bands])
    bands = base[:, : len(is_mixed)] + np.outer(fractions, is_mixed) * (other - base)[:, : len(is_mixed)]
    stack = features.drop_context().compute_features(bands.T[:, None], np.ones((1, count), bool))
    values[:, : len(stack)] = stack[:, 0].T
    return replace(
        samples[np.concatenate([np.arange(len(samples)), base_indices])], values=np.vstack([samples.values, values])
    )
