"""Trees that are combined as in Earth Engine's forests."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from .tree_ensemble import TreeEnsemble


@dataclass(frozen=True)
class VotingTrees(TreeEnsemble):
    """Each tree has one vote. The winner's confidence is its mean leaf probability, which need not be the largest."""

    @cached_property
    def votes(self) -> TreeEnsemble:
        """The same trees with one-hot leaves, so that their probabilities are vote shares."""
        node_count = len(self.children)
        entries = np.ones(node_count), self.top_classes, np.arange(node_count + 1)
        one_hot = sparse.csr_array(entries, self.leaf_values.shape)
        return TreeEnsemble(self.roots, self.children, self.feature_indices, self.thresholds, one_hot)

    def predict_top_class(self, stack: np.ndarray, with_confidence: bool = True) -> tuple[np.ndarray, np.ndarray]:
        class_indices, confidence_percent = self.votes.predict_top_class(stack, with_confidence=False)
        if with_confidence:
            probabilities = np.take_along_axis(self.compute_probabilities(stack), class_indices[None], axis=0)[0]
            confidence_percent = (100 * probabilities + 0.5).astype(np.uint8)
        return class_indices, confidence_percent
