"""Numba kernels that apply a tree ensemble to blocks of 64 pixels.

Neighbouring pixels usually take the same branches, so a block traverses each tree as a 64-bit lane mask, with one
vector comparison per node.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from ..._utils.simd import COPY_LANES, LANES, add_masked_lanes, compare_less_equal, copy_lanes
from .tree_arrays import LEAF, TreeArrays

_TREE_BATCH_SIZE = 26  # trees between early-exit checks; 5 bit planes can count them
_ALL_LANES = np.uint64(2**64 - 1)


class NodeTables(NamedTuple):
    """A forest's nodes, laid out for the kernel."""

    feature_offsets: np.ndarray  # offset of each node's feature in a block
    thresholds: np.ndarray  # in the image's dtype
    children: np.ndarray
    is_internal: np.ndarray  # 1 if the node has children
    slots: np.ndarray  # each node's index in `slot_masks`: by tree within the batch, then by class
    leaf_offsets: np.ndarray  # each node's class probabilities, in compressed sparse row format
    leaf_classes: np.ndarray
    leaf_values: np.ndarray


def build_node_tables(trees: TreeArrays, dtype: np.dtype) -> NodeTables:
    children, is_internal = trees.children.copy(), trees.children[:, 0] != LEAF
    if dtype == np.uint16:
        thresholds = np.floor(trees.thresholds).clip(0, 65535).astype(np.uint16)
        is_always_right = is_internal & (trees.thresholds < 0)  # no uint16 is negative, so swap the children
        thresholds[is_always_right], children[is_always_right] = 65535, children[is_always_right, ::-1]
    else:
        thresholds = trees.thresholds.astype(np.float32)
        thresholds = np.where(thresholds > trees.thresholds, np.nextafter(thresholds, np.float32(-np.inf)), thresholds)
    matrix, class_count = trees.leaf_values, trees.leaf_values.shape[1]
    first_classes, first_values = _get_first_entries(trees)
    # Slot `class_count` is for impure leaves, and `class_count + 1` for internal nodes.
    leaf_slots = np.where((np.diff(matrix.indptr) == 1) & (first_values == 1), first_classes, class_count)
    slots = trees.tree_indices % _TREE_BATCH_SIZE * (class_count + 2) + np.where(
        is_internal, class_count + 1, leaf_slots
    )
    indices = trees.feature_indices * LANES, children.clip(0), is_internal, slots, matrix.indptr, matrix.indices
    feature_offsets, *index_tables = (array.astype(np.uint32) for array in indices)
    return NodeTables._make([feature_offsets, thresholds, *index_tables, matrix.data])


def _get_first_entries(trees: TreeArrays) -> tuple[np.ndarray, np.ndarray]:
    """Return the class index and value of each node's first entry in `leaf_values`, or zeros if it has none."""
    matrix = trees.leaf_values
    offsets = np.where(np.diff(matrix.indptr) > 0, matrix.indptr[:-1], matrix.nnz)
    return np.append(matrix.indices, 0)[offsets], np.append(matrix.data, 0)[offsets]


def predict_top_class(
    trees: TreeArrays, nodes: NodeTables, image: np.ndarray, with_confidence: bool
) -> tuple[np.ndarray, np.ndarray]:
    class_indices, confidence_percent = np.empty((2, *image.shape[1:]), np.uint8)
    no_probabilities = np.empty((0, 0, 0), np.float32)
    _classify_blocks(
        _as_strided_view(image),
        nodes,
        trees.roots,
        trees.leaf_values.shape[1],
        with_confidence,
        class_indices,
        confidence_percent,
        no_probabilities,
    )
    return class_indices, confidence_percent


def compute_probabilities(trees: TreeArrays, nodes: NodeTables, image: np.ndarray) -> np.ndarray:
    class_indices, confidence_percent = np.empty((2, *image.shape[1:]), np.uint8)
    result = np.empty((trees.leaf_values.shape[1], *image.shape[1:]), np.float32)
    _classify_blocks(
        _as_strided_view(image), nodes, trees.roots, len(result), True, class_indices, confidence_percent, result
    )
    return result


def sum_leaf_scores(trees: TreeArrays, nodes: NodeTables, image: np.ndarray) -> np.ndarray:
    """Return summed scores, shape (classes, rows, columns), for trees whose leaves each score a single class."""
    columns, scores = _get_first_entries(trees)
    result = np.empty((trees.leaf_values.shape[1], *image.shape[1:]), np.float32)
    _sum_leaves(
        _as_strided_view(image), nodes, trees.roots, columns.astype(np.int64) * LANES, scores.astype(np.float32), result
    )
    return result


def _as_strided_view(image: np.ndarray) -> np.ndarray:
    """Return a view of `image` that is never contiguous, so that one compiled kernel serves every memory layout."""
    return np.lib.stride_tricks.as_strided(image, (2, *image.shape), (0, *image.strides), writeable=False)


@njit(nogil=True, cache=True)
def _classify_blocks(
    images: np.ndarray,
    nodes: NodeTables,
    roots: np.ndarray,
    class_count: int,
    with_confidence: bool,
    class_indices: np.ndarray,
    confidence_percent: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    feature_offsets, thresholds, children, is_internal, slots = nodes[:5]
    _, feature_count, height, width = images.shape
    tree_count = len(roots)
    block = np.zeros(feature_count * LANES, images.dtype)
    votes = np.empty(class_count * LANES, np.uint16)
    ranking = np.empty(3 * LANES, np.uint16)  # the top class, its vote count and its margin
    slot_masks = np.empty(_TREE_BATCH_SIZE * (class_count + 2), np.uint64)
    queue = np.empty((len(feature_offsets) + 2, 2), np.uint64)  # (node, lane mask) pairs to visit
    totals = np.empty(class_count, np.float64)
    block_height = 8 if height >= 8 else 1  # a square's pixels share more branches than a row's
    block_width = LANES // block_height
    for top in range(0, height, block_height):
        for left in range(0, width, block_width):
            row_count, column_count = min(block_height, height - top), min(block_width, width - left)
            active_mask = _load_block(images, top, left, row_count, column_count, block_width, block)
            for index in range(len(votes)):
                votes[index] = 0
            impure_mask = np.uint64(0)
            for batch_start in range(0, tree_count, _TREE_BATCH_SIZE):
                batch_size = min(_TREE_BATCH_SIZE, tree_count - batch_start)
                for index in range(len(slot_masks)):
                    slot_masks[index] = 0
                head = tail = np.uint64(0)
                for tree in range(batch_start, batch_start + batch_size):
                    root = np.uint64(roots[tree])
                    slot_masks[slots[root]] = active_mask
                    queue[tail, 0], queue[tail, 1] = root, active_mask
                    tail += np.uint64(is_internal[root])
                # Breadth first over the whole batch, with no branch to mispredict.
                while head < tail:
                    node, node_mask = queue[head, 0], queue[head, 1]
                    head += np.uint64(1)
                    left_mask = compare_less_equal(block, feature_offsets[node], thresholds[node]) & node_mask
                    for child, child_mask in (
                        (children[node, 0], left_mask),
                        (children[node, 1], node_mask ^ left_mask),
                    ):
                        slot_masks[slots[child]] |= child_mask
                        queue[tail, 0], queue[tail, 1] = child, child_mask
                        tail += np.uint64(is_internal[child]) & np.uint64(child_mask != 0)
                impure_mask |= _count_votes(slot_masks, batch_size, class_count, votes)
                remaining_trees = tree_count - batch_start - batch_size
                if remaining_trees == 0 or (not with_confidence and 2 * remaining_trees < tree_count):
                    _rank_classes(votes, class_count, ranking)
                    active_mask &= compare_less_equal(ranking, 2 * LANES, np.uint16(remaining_trees)) & ~impure_mask
                    if active_mask == 0:
                        break
            for row in range(row_count):
                for column in range(column_count):
                    lane = np.uint64(row * block_width + column)
                    top_class, top_votes = int(ranking[lane]), np.float64(ranking[lane + np.uint64(LANES)])
                    if impure_mask >> lane & np.uint64(1):
                        top_class = _average_leaves(block, lane, nodes, roots, totals)
                        top_votes = totals[top_class]
                    for class_index in range(len(probabilities)):
                        class_votes = (
                            totals[class_index]
                            if impure_mask >> lane & np.uint64(1)
                            else votes[np.uint64(class_index * LANES) + lane]
                        )
                        probabilities[class_index, top + row, left + column] = class_votes * (1 / tree_count)
                    class_indices[top + row, left + column] = top_class
                    confidence_percent[top + row, left + column] = top_votes * (100 / tree_count) + 0.5


@njit(nogil=True, cache=True)
def _sum_leaves(
    images: np.ndarray,
    nodes: NodeTables,
    roots: np.ndarray,
    score_offsets: np.ndarray,
    scores: np.ndarray,
    result: np.ndarray,
) -> None:
    feature_offsets, thresholds, children, is_internal = nodes[:4]
    class_count, height, width = result.shape
    block, sums = np.zeros(images.shape[1] * LANES, images.dtype), np.empty(class_count * LANES, np.float32)
    queue = np.empty((len(feature_offsets) + 2, 2), np.uint64)
    block_height = 8 if height >= 8 else 1
    block_width = LANES // block_height
    for top in range(0, height, block_height):
        for left in range(0, width, block_width):
            row_count, column_count = min(block_height, height - top), min(block_width, width - left)
            active_mask = _load_block(images, top, left, row_count, column_count, block_width, block)
            for index in range(len(sums)):
                sums[index] = 0
            for root in roots:  # in order, so that a pixel's sum does not depend on its block
                queue[0, 0], queue[0, 1] = root, active_mask
                head, tail = np.uint64(0), np.uint64(1)
                while head < tail:
                    node, node_mask = queue[head, 0], queue[head, 1]
                    head += np.uint64(1)
                    if not is_internal[node]:
                        add_masked_lanes(sums, score_offsets[node], node_mask, scores[node])
                        continue
                    left_mask = compare_less_equal(block, feature_offsets[node], thresholds[node]) & node_mask
                    for child, child_mask in (
                        (children[node, 0], left_mask),
                        (children[node, 1], node_mask ^ left_mask),
                    ):
                        queue[tail, 0], queue[tail, 1] = child, child_mask
                        tail += np.uint64(child_mask != 0)
            for class_index in range(class_count):
                for row in range(row_count):
                    for column in range(column_count):
                        result[class_index, top + row, left + column] = sums[
                            class_index * LANES + row * block_width + column
                        ]


@njit(inline="always")
def _load_block(
    images: np.ndarray, top: int, left: int, row_count: int, column_count: int, block_width: int, block: np.ndarray
) -> np.uint64:
    """Copy pixels into `block`, 64 lanes per feature, and return the mask of filled lanes."""
    _, feature_stride, row_stride, column_stride = images.strides
    if row_count * column_count == LANES and column_stride == images.itemsize:
        address = np.int64(images.ctypes.data) + top * row_stride + left * column_stride
        step = row_stride if row_count > 1 else COPY_LANES * column_stride
        for feature in range(images.shape[1]):
            for index in range(LANES // COPY_LANES):
                copy_lanes(
                    block, feature * LANES + index * COPY_LANES, address + feature * feature_stride + index * step
                )
        return _ALL_LANES
    active_mask = np.uint64(0)
    for row in range(row_count):
        active_mask |= _ALL_LANES >> np.uint64(LANES - column_count) << np.uint64(row * block_width)
        for feature in range(images.shape[1]):
            lane, y = np.uint64(feature * LANES + row * block_width), np.uint64(top + row)
            for column in range(column_count):
                block[lane + np.uint64(column)] = images[0, np.uint64(feature), y, np.uint64(left + column)]
    return active_mask


@njit(inline="always")
def _count_votes(slot_masks: np.ndarray, batch_size: int, class_count: int, votes: np.ndarray) -> np.uint64:
    """Add a tree batch to `votes` with bit-sliced counters. Return the mask of lanes that reached an impure leaf."""
    impure_mask = np.uint64(0)
    for tree in range(batch_size):
        impure_mask |= slot_masks[np.uint64(tree * (class_count + 2) + class_count)]
    for class_index in range(class_count):
        ones = twos = fours = eights = sixteens = np.uint64(0)
        for tree in range(batch_size):
            carry = slot_masks[np.uint64(tree * (class_count + 2) + class_index)]
            ones, carry = ones ^ carry, ones & carry
            twos, carry = twos ^ carry, twos & carry
            fours, carry = fours ^ carry, fours & carry
            eights, sixteens = eights ^ carry, sixteens | eights & carry
        for plane, weight in ((ones, 1), (twos, 2), (fours, 4), (eights, 8), (sixteens, 16)):
            if plane:
                add_masked_lanes(votes, class_index * LANES, plane, np.uint16(weight))
    return impure_mask


@njit(inline="always")
def _rank_classes(votes: np.ndarray, class_count: int, ranking: np.ndarray) -> None:
    """Fill `ranking` with each lane's top class, its vote count, and its margin over the second class."""
    for lane in range(LANES):
        ranking[lane], ranking[LANES + lane], ranking[2 * LANES + lane] = 0, votes[lane], votes[lane]
    for class_index in range(1, class_count):
        class_votes = votes[class_index * LANES :]
        for lane in range(LANES):
            top_votes, vote_count = ranking[LANES + lane], class_votes[lane]
            second_votes = max(np.uint16(top_votes - ranking[2 * LANES + lane]), min(top_votes, vote_count))
            ranking[lane] = np.uint16(class_index) if vote_count > top_votes else ranking[lane]
            ranking[LANES + lane] = max(top_votes, vote_count)
            ranking[2 * LANES + lane] = max(top_votes, vote_count) - second_votes


@njit(inline="always")
def _average_leaves(
    block: np.ndarray, lane: np.uint64, nodes: NodeTables, roots: np.ndarray, totals: np.ndarray
) -> int:
    """Sum one lane's leaf probabilities into `totals`, and return its top class.

    The summation order is scikit-learn's, so that near ties resolve identically.
    """
    for class_index in range(len(totals)):
        totals[class_index] = 0
    for root in roots:
        node = np.uint32(root)
        while nodes.is_internal[node]:
            goes_left = block[np.uint64(nodes.feature_offsets[node]) + lane] <= nodes.thresholds[node]
            node = nodes.children[node, 0 if goes_left else 1]
        for entry in range(nodes.leaf_offsets[node], nodes.leaf_offsets[node + 1]):
            totals[nodes.leaf_classes[entry]] += nodes.leaf_values[entry]
    top_class = 0
    for class_index in range(len(totals)):
        top_class = class_index if totals[class_index] / len(roots) > totals[top_class] / len(roots) else top_class
    return top_class
