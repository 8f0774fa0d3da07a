"""The array layout of decision trees."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

LEAF = -1


@dataclass(frozen=True)
class TreeArrays:
    """The nodes of all trees, concatenated. A value goes left if it is at most the threshold."""

    roots: np.ndarray  # int32 (trees,)
    children: np.ndarray  # int32 (nodes, 2), LEAF at a leaf; a child always comes after its parent
    feature_indices: np.ndarray  # int32 (nodes,)
    thresholds: np.ndarray  # float64 (nodes,)
    leaf_values: sparse.csr_array  # float64 (nodes, classes); an inner node needs only its largest

    @cached_property
    def top_classes(self) -> np.ndarray:
        """The class index with the largest value at each node."""
        return self.leaf_values.argmax(axis=1).ravel()

    @cached_property
    def tree_indices(self) -> np.ndarray:
        """The tree that each node belongs to."""
        return np.searchsorted(self.roots, np.arange(len(self.children)), "right") - 1
