"""Tree ensembles stored as arrays, independent of the library that fitted them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from .base import Estimator, apply_softmax, is_valid_csr
from .tree_arrays import LEAF, TreeArrays


@dataclass(frozen=True)
class TreeEnsemble(TreeArrays, Estimator):
    """A forest. As in scikit-learn, leaf probabilities are averaged and a tie selects the lowest class index."""

    @classmethod
    def from_sklearn(cls, estimators: Iterable[Any], classes: np.ndarray, class_count: int) -> "TreeEnsemble":
        """Convert fitted trees. `classes` maps each of their output columns to a legend index.

        scikit-learn stores a dense class array at every node, so pass a generator to keep one such tree in memory at a
        time.
        """
        tree_arrays, node_count = [], 0
        for tree in (estimator.tree_ for estimator in estimators):
            children, probabilities = np.column_stack([tree.children_left, tree.children_right]), tree.value[:, 0]
            is_stored = (probabilities > 0) & (children[:, :1] == LEAF)
            is_stored[np.arange(len(probabilities)), probabilities.argmax(axis=1)] = True
            nodes, columns = np.nonzero(is_stored)
            children = np.where(children == LEAF, LEAF, children + node_count).astype(np.int32)
            splits = tree.feature.clip(0).astype(np.int32), tree.threshold.copy()
            tree_arrays.append(
                ([node_count], children, *splits, probabilities[nodes, columns], nodes + node_count, classes[columns])
            )
            node_count += tree.node_count
        roots, children, feature_indices, thresholds, values, *indices = map(
            np.concatenate, zip(*tree_arrays, strict=True)
        )
        matrix = sparse.csr_array(
            (values, tuple(array.astype(np.int32) for array in indices)), (node_count, class_count)
        )
        return cls(roots.astype(np.int32), children, feature_indices, thresholds, matrix)

    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        node_count = len(self.children)
        layout = [
            (array.dtype.name, array.shape)
            for array in (self.roots, self.children, self.feature_indices, self.thresholds, self.leaf_values)
        ]
        if layout != [
            ("int32", (self.roots.size,)),
            ("int32", (node_count, 2)),
            ("int32", (node_count,)),
            ("float64", (node_count,)),
            ("float64", (node_count, class_count)),
        ]:
            return False
        is_internal = self.children[:, 0] != LEAF
        referenced_nodes = np.sort(np.concatenate([self.roots, self.children[is_internal].ravel()]))
        return bool(
            0 < self.roots.size < (2**31 if isinstance(self, BoostedTrees) else 2**16)
            and np.array_equal(referenced_nodes, np.arange(node_count))
            and self.roots[0] == 0
            and (np.diff(self.roots) > 0).all()
            and (self.children[is_internal] > np.flatnonzero(is_internal)[:, None]).all()
            and (self.tree_indices[self.children[is_internal]] == self.tree_indices[is_internal][:, None]).all()
            and ((self.feature_indices >= 0) & (self.feature_indices < feature_count)).all()
            and np.isfinite(self.thresholds).all()
            and is_valid_csr(self.leaf_values)
        )

    def predict_top_class(self, stack: np.ndarray, with_confidence: bool = True) -> tuple[np.ndarray, np.ndarray]:
        from . import tree_kernels  # Numba is slow to import

        return tree_kernels.predict_top_class(self, *self._prepare_kernel_inputs(stack), with_confidence)

    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        from . import tree_kernels

        return tree_kernels.compute_probabilities(self, *self._prepare_kernel_inputs(stack))

    def _prepare_kernel_inputs(self, stack: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return the kernel's node tables, and `stack` as uint16 or float32, the dtypes that it is compiled for."""
        from . import tree_kernels

        stack = stack if stack.dtype == np.uint16 else stack.astype(np.float32, copy=False)
        if stack.dtype not in self._node_tables:
            self._node_tables[stack.dtype] = tree_kernels.build_node_tables(self, stack.dtype)
        return self._node_tables[stack.dtype], stack

    @cached_property
    def _node_tables(self) -> dict[np.dtype, Any]:
        return {}


@dataclass(frozen=True)
class BoostedTrees(TreeEnsemble):
    """Gradient-boosted trees. Their `leaf_values` are scores, which are summed and passed to a softmax."""

    biases: np.ndarray  # −inf for a class that had no samples

    @classmethod
    def from_booster(cls, booster: Any, class_count: int) -> "BoostedTrees":
        """Convert a fitted HistGradientBoostingClassifier, which exposes its trees only as private attributes."""
        columns = booster.classes_[1:] if len(booster.classes_) == 2 else booster.classes_
        trees = [tree.nodes for trees in booster._predictors for tree in trees]
        sizes, nodes = list(map(len, trees)), np.concatenate(trees)
        roots = np.cumsum([0, *sizes[:-1]])
        children = np.column_stack([nodes["left"], nodes["right"]]) + np.repeat(roots, sizes)[:, None]
        children[nodes["is_leaf"] == 1] = LEAF
        entries = nodes["value"].copy(), np.repeat(np.resize(columns, len(trees)), sizes), np.arange(len(nodes) + 1)
        scores = sparse.csr_array(entries, (len(nodes), class_count))
        biases = np.where(np.isin(np.arange(class_count), booster.classes_), 0.0, -np.inf)
        biases[columns] = booster._baseline_prediction.ravel()
        features, thresholds = nodes["feature_idx"].astype(np.int32), nodes["num_threshold"].copy()
        return cls(roots.astype(np.int32), children.astype(np.int32), features, thresholds, scores, biases)

    def compute_probabilities(self, stack: np.ndarray) -> np.ndarray:
        from . import tree_kernels

        return apply_softmax(
            tree_kernels.sum_leaf_scores(self, *self._prepare_kernel_inputs(stack)) + self.biases[:, None, None]
        )

    def predict_top_class(self, stack: np.ndarray, with_confidence: bool = True) -> tuple[np.ndarray, np.ndarray]:
        return Estimator.predict_top_class(self, stack)

    def has_valid_arrays(self, feature_count: int, class_count: int) -> bool:
        return super().has_valid_arrays(feature_count, class_count) and self.biases.shape == (class_count,)
