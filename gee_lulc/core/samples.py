"""The table of training samples, and folds of it."""

from dataclasses import dataclass, fields

import numpy as np


@dataclass(frozen=True)
class SampleTable:
    """Parallel arrays with one entry per sample."""

    rows: np.ndarray
    columns: np.ndarray
    class_indices: np.ndarray  # indices into the legend
    polygon_indices: np.ndarray
    group_ids: np.ndarray  # the spatial group, as the index of its first polygon; a split never divides one
    priorities: np.ndarray  # pseudo-random, and fixed by the pixel and the seed alone
    values: np.ndarray  # float32 (samples, bands)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray) -> "SampleTable":
        return SampleTable(*(getattr(self, field.name)[index] for field in fields(self)))


def select_balanced_subset(samples: SampleTable, max_count: int) -> np.ndarray:
    """Return the sorted indices of at most `max_count` samples, balanced over classes and their polygons.

    `priorities` only orders samples. It is not uniform, because sampling retains a large polygon's lowest values.
    """
    return np.sort(np.lexsort((samples.priorities, rank_round_robin(samples)))[:max_count])


def compute_group_weights(samples: SampleTable) -> np.ndarray:
    """Return weights of 1 / sqrt(the sample count of the spatial group), scaled to sum to 1 in each class."""
    weights = np.bincount(samples.group_ids)[samples.group_ids] ** -0.5
    return weights / np.bincount(samples.class_indices, weights)[samples.class_indices]


def rank_round_robin(samples: SampleTable) -> np.ndarray:
    """Return each sample's zero-based rank within its class, in round-robin order over the class's polygons."""
    ranks_in_polygon = _rank_within_groups(samples.polygon_indices, samples.priorities)
    return _rank_within_groups(samples.class_indices, ranks_in_polygon, samples.priorities)


def _rank_within_groups(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    order = np.lexsort((*keys[::-1], groups))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


@dataclass(frozen=True)
class Fold:
    """Sample indices of one fold. `test` excludes the samples that a previous fold has scored."""

    train: np.ndarray
    test: np.ndarray
