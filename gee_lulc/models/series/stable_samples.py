"""Select the samples whose labels carry from the training period to another."""

import numpy as np

from ...core.samples import SampleTable, select_balanced_subset

_MIN_STABLE_FRACTION = 0.2
_MAX_COMPARED_SAMPLES = 2000
_RESEMBLANCE_PERCENTILE = 95


def select_stable_samples(samples: SampleTable, is_changed: np.ndarray) -> np.ndarray:
    """Return the mask of the samples to keep. `samples.values` are their spectra in the other period.

    If nearly all of a class changed, either it did not exist then, or it looked different, as crops do in another
    season. Its samples are then dropped only if they resemble another class.
    """
    is_kept, classes = ~is_changed, samples.class_indices
    stable_counts, counts = np.bincount(classes, is_kept), np.bincount(classes)
    lost_classes = np.flatnonzero(stable_counts < _MIN_STABLE_FRACTION * counts)
    stable = samples[is_kept & ~np.isin(classes, lost_classes)]
    if not lost_classes.size or len(np.unique(stable.group_ids)) < 2:
        return is_kept
    from sklearn.metrics import pairwise_distances, pairwise_distances_argmin_min

    stable = stable[select_balanced_subset(stable, _MAX_COMPARED_SAMPLES)]
    distances = pairwise_distances(stable.values)
    distances[stable.group_ids[:, None] == stable.group_ids] = np.inf
    max_distance = np.percentile(distances.min(axis=1), _RESEMBLANCE_PERCENTILE)
    for class_index in lost_classes:
        is_distinct = (
            pairwise_distances_argmin_min(samples.values[classes == class_index], stable.values)[1] > max_distance
        )
        if is_distinct.mean() > 0.5:  # otherwise these are only the outliers of the class that it then was
            is_kept[classes == class_index] |= is_distinct
    return is_kept
