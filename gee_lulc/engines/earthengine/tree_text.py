"""Parse and serialise decision trees in the R text format that Earth Engine uses.

A line is `id) condition rows loss class (probabilities)`, with ` *` after a leaf. `condition` selects the node from its
parent, the children of node k are 2k and 2k + 1, and lines are in depth-first order.
"""

import re
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ...models.estimators.tree_arrays import LEAF
from ...models.estimators.tree_ensemble import TreeEnsemble
from ...models.estimators.voting_trees import VotingTrees

_NODE_PATTERN = re.compile(
    r"\s*(?P<id>\d+)\)\s*(?:root\b.*?|(?P<band>[^\s<>]+)\s*(?P<operator>[<>]=?)\s*(?P<threshold>\S+))"
    r"\s+\S+\s+(?P<loss>\S+)\s+(?P<label>[^\s(*]+)\s*(?:\((?P<probabilities>[^)]*)\))?\s*(?P<leaf>\*)?\s*"
)


def read_trees(texts: Sequence[str], bands: Sequence[str], classes: Sequence[int], class_count: int) -> VotingTrees:
    """Parse one tree per text. `classes[label]` is a legend index. Raises ValueError for malformed text."""
    children: list[list[int]] = []
    roots, features, thresholds, probabilities = [], [], [], []
    for text in texts:
        nodes = _parse_nodes(text)
        roots.append(len(children))
        index_by_id = {node_id: len(children) + offset for offset, node_id in enumerate(nodes)}
        for node_id, node in nodes.items():
            probabilities.append(np.zeros(class_count))
            if node["leaf"]:
                probabilities[-1][list(classes)] = _parse_leaf_probabilities(node, len(classes))
            child_ids, band, threshold = (None, bands[0], 0.0) if node["leaf"] else _parse_split(nodes, node_id)
            children.append([index_by_id[child] for child in child_ids] if child_ids else [LEAF, LEAF])
            features.append(bands.index(band))
            thresholds.append(threshold)
    trees = VotingTrees(
        np.array(roots, np.int32),
        np.array(children, np.int32),
        np.array(features, np.int32),
        np.array(thresholds),
        sparse.csr_array(np.array(probabilities)),
    )
    if not texts or not trees.has_valid_arrays(len(bands), class_count):
        raise ValueError("its lines do not form trees")
    return trees


def compute_importances(texts: Sequence[str], bands: Sequence[str]) -> list[float]:
    """Return each band's share of the decrease in loss (rows × Gini). That of `explain()` ignores the row counts."""
    totals = dict.fromkeys(bands, 0.0)
    for nodes in map(_parse_nodes, texts):
        for node_id in (node_id for node_id, node in nodes.items() if not node["leaf"]):
            child_ids, band, _ = _parse_split(nodes, node_id)
            node_loss, *child_losses = (float(nodes[index]["loss"]) for index in (node_id, *child_ids))
            totals[band] += max(0, node_loss - sum(child_losses))
    return [total / (sum(totals.values()) or 1) for total in totals.values()]


def write_trees(trees: TreeEnsemble, bands: Sequence[str]) -> list[str]:
    """Return one text per tree, with legend indices as leaf labels. Unused fields are 0."""
    children, features, labels = trees.children.tolist(), trees.feature_indices.tolist(), trees.top_classes.tolist()
    texts = []
    for root in trees.roots.tolist():
        lines, stack = [], [(1, root, "root")]
        while stack:
            node_id, node, condition = stack.pop()
            is_leaf = children[node][0] == LEAF
            lines.append(f"{node_id}) {condition} 0 0 {labels[node]}" + " *" * (is_leaf and node_id > 1))
            if not is_leaf or node_id == 1:  # the service may reject a root-only tree, so add two equal leaves
                left, right = (node, node) if is_leaf else children[node]
                band, threshold = bands[features[node]], np.format_float_positional(trees.thresholds[node], trim="0")
                stack += [(2 * node_id + 1, right, f"{band}>{threshold}"), (2 * node_id, left, f"{band}<={threshold}")]
        texts.append("\n".join(lines) + "\n")
    return texts


def _parse_nodes(text: str) -> dict[int, re.Match[str]]:
    nodes = {}
    for line in filter(re.compile(r"\s*\d+\)").match, text.splitlines()):  # other lines are headers
        if not (node := _NODE_PATTERN.fullmatch(line)):
            raise ValueError(f"the line {line.strip()[:80]!r} is not a node")
        nodes[int(node["id"])] = node
    if not nodes:
        raise ValueError("a tree has no nodes")
    return nodes


def _parse_split(nodes: dict[int, re.Match[str]], node_id: int) -> tuple[list[int], str, float]:
    """Return the child ids (lower values first), the band and the inclusive threshold of node `node_id`."""
    child_ids = [child for child in (2 * node_id, 2 * node_id + 1) if child in nodes and nodes[child]["operator"]]
    child_ids.sort(key=lambda child: nodes[child]["operator"])
    if [nodes[child]["operator"] for child in child_ids] not in (["<=", ">"], ["<", ">="]):
        raise ValueError(f"node {node_id} lacks a pair of children")
    lower_child = nodes[child_ids[0]]
    threshold = float(lower_child["threshold"])
    return (
        child_ids,
        lower_child["band"],
        threshold if lower_child["operator"] == "<=" else float(np.nextafter(threshold, -np.inf)),
    )


def _parse_leaf_probabilities(leaf: re.Match[str], label_count: int) -> np.ndarray:
    """Return the class probabilities in the text if it has valid ones, and otherwise one-hot ones."""
    label = float(leaf["label"])
    if label not in range(label_count):
        raise ValueError(f"a leaf has the unknown class {leaf['label']}")
    probabilities = np.array((leaf["probabilities"] or "").split(), float)
    return (
        probabilities / probabilities.sum()
        if len(probabilities) == label_count and probabilities.argmax() == label
        else np.arange(label_count) == label
    )
