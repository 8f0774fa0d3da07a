"""Classifiers, as in Smile 1. Each tree is fitted to a stratified sample without replacement, and has one vote.

A leaf's probabilities are (count + 1) / (rows + classes). A forest's are their mean, weighted by each tree's out-of-bag
accuracy, so the largest need not belong to the class that wins the vote.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from .graph import ServiceError, register_function
from .images import Band, Image, select_bands
from .tables import Collection

_HEADER = "n= {}\nnode), split, n, loss, yval, (yprob)\n* denotes terminal node\n"


@dataclass(frozen=True)
class Voter:
    find_nodes: Callable  # from float32 (rows, inputs) to the index of each row's leaf
    probabilities: np.ndarray  # (nodes, labels)
    weight: float = 1


@dataclass(frozen=True)
class Classifier:
    settings: tuple  # tree count (None for CART), max leaves, bag fraction, seed
    mode: str = "CLASSIFICATION"
    inputs: tuple = ()
    voters: tuple = ()
    explanation: dict = field(default_factory=dict)

    def predict(self, rows):
        """Return a label for each row or, in the mode MULTIPROBABILITY, an array."""
        if not self.voters:
            raise ServiceError("Classifier is not trained.")
        rows, is_vote, totals = np.ascontiguousarray(rows, np.float32), self.mode == "CLASSIFICATION", 0
        for voter in self.voters:
            votes = np.eye(voter.probabilities.shape[1])[voter.probabilities.argmax(axis=1)]
            totals += (votes if is_vote else voter.weight * voter.probabilities).take(voter.find_nodes(rows), axis=0)
        return totals.argmax(axis=1) if is_vote else totals / totals.sum(axis=1, keepdims=True)


@register_function("Classifier.smileRandomForest")
def create_random_forest(tree_count, variables_per_split, min_leaf_size, bag_fraction, max_leaves, seed):
    return Classifier((tree_count, max_leaves, bag_fraction, int(seed)))


@register_function("Classifier.smileCart")
def create_cart(max_leaves):
    if max_leaves is not None and max_leaves < 2:
        raise ServiceError(f"Invalid maximum leaves: {max_leaves}")
    return Classifier((None, max_leaves, 1, 0))


@register_function("Classifier.setOutputMode")
def set_output_mode(classifier, mode):
    if mode not in ("CLASSIFICATION", "MULTIPROBABILITY") or not classifier.settings:
        raise ServiceError(f"The fake server does not implement the mode {mode} for this classifier.")
    return replace(classifier, mode=mode)


def _get_property_matrix(collection, names):
    try:
        return np.array([[feature.properties[name] for name in names] for feature in collection], float)
    except KeyError as error:
        raise ServiceError(f"Property {error} of a feature is missing.") from None


@register_function("Classifier.train")
def train_classifier(assets, classifier, collection, label, inputs):
    if not collection:
        raise ServiceError("No valid training data were found.")
    table = _get_property_matrix(collection, [label, *inputs])
    if (label_count := len(np.unique(table[:, 0]))) < 2 or table[:, 0].max() != label_count - 1:
        raise ServiceError("Classifier training failed: 'Only one class, or a missing class.'")
    *settings, seed = classifier.settings
    voters, explanation = fit_trees((*settings, assets.get("seed", int)(seed)), tuple(inputs), table.tobytes())
    return replace(classifier, inputs=tuple(inputs), voters=voters, explanation=explanation)


@lru_cache(32)
def fit_trees(settings, inputs, data):
    tree_count, max_leaves, bag_fraction, seed = settings
    table = np.frombuffer(data).reshape(-1, len(inputs) + 1)
    labels, rows, rng = table[:, 0].astype(int), table[:, 1:].astype(np.float32), np.random.RandomState(seed)
    voters, texts, out_of_bag_votes = [], [], np.zeros((len(rows), labels.max() + 1))
    importances = np.zeros(len(inputs))
    for _ in range(tree_count or 1):
        is_in_bag = np.zeros(len(rows), bool)
        for indices in (rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)):
            is_in_bag[indices[: max(1, round(bag_fraction * len(indices)))]] = True
        tree = DecisionTreeClassifier(max_features=tree_count and "sqrt", max_leaf_nodes=max_leaves, random_state=rng)
        nodes = tree.fit(rows[is_in_bag], labels[is_in_bag]).tree_
        counts = np.round(nodes.value[:, 0] * nodes.n_node_samples[:, None])
        probabilities = (counts + 1) / (counts + 1).sum(axis=1, keepdims=True)
        predicted = probabilities[nodes.apply(rows[~is_in_bag])].argmax(axis=1)
        out_of_bag_votes[np.flatnonzero(~is_in_bag), predicted] += 1
        weight = np.mean(predicted == labels[~is_in_bag]) if predicted.size else 1
        voters.append(Voter(nodes.apply, probabilities, max(weight, 1e-9)))
        texts.append(_HEADER.format(is_in_bag.sum()) + "\n".join(_format_tree_lines(nodes, probabilities, inputs)))
        # The decrease in Gini impurity of each split, whatever its number of rows.
        splits, losses = np.flatnonzero(nodes.children_left >= 0), nodes.impurity * nodes.n_node_samples
        gains = losses[splits] - losses[nodes.children_left[splits]] - losses[nodes.children_right[splits]]
        np.add.at(importances, nodes.feature[splits], gains / nodes.n_node_samples[splits])
    explanation = {"importance": dict(sorted(zip(inputs, importances.tolist(), strict=True)))}
    if not tree_count:
        return tuple(voters), explanation | {"tree": texts[0]}
    error = float((out_of_bag_votes.argmax(axis=1) != labels)[out_of_bag_votes.any(axis=1)].mean())
    return tuple(voters), explanation | {"numberOfTrees": tree_count, "outOfBagErrorEstimate": error, "trees": texts}


def _format_tree_lines(nodes, probabilities, inputs):
    arrays = nodes.children_left, nodes.children_right, nodes.feature, nodes.threshold, nodes.n_node_samples
    records = list(zip(*(array.tolist() for array in (*arrays, nodes.impurity, probabilities)), strict=True))
    pending = [(0, 1, "root")]
    while pending:
        node, node_id, condition = pending.pop()
        left, right, feature, threshold, row_count, impurity, values = records[node]
        yield (
            f"{' ' * (node_id.bit_length() - 1)}{node_id}) {condition} {row_count} {impurity * row_count:.5g} "
            f"{values.index(max(values))} ({' '.join(f'{value:.5g}' for value in values)}){' *' * (left < 0)}"
        )
        if left >= 0:
            name = inputs[feature]
            pending.append((right, 2 * node_id + 1, f"{name}>{threshold:#.6g}"))
            pending.append((left, 2 * node_id, f"{name}<={threshold:#.6g}"))


@register_function("Classifier.explain")
def explain_classifier(assets, classifier):
    return assets.get("explain", dict)(classifier.explanation)


@register_function("Classifier.decisionTreeEnsemble")
def parse_tree_ensemble(texts):
    """Parse `texts` strictly where the service is undocumented: no root-only tree, no exponent, `<=` as `<`."""
    tree_leaves = []  # per tree: (label, conditions from the root) for each leaf
    for text in texts:
        tree_leaves.append([])
        pending_ids, path = [1], {0: []}
        for line_number, line in enumerate(text.splitlines(), 1):
            match = re.fullmatch(r"\s*(\d+)\) (?:root|(\w+) ?(<=|>) ?(-?[\d.]+)) \S+ \S+ (\S+)(?: \(.*\))?( \*)?", line)
            expected_id = pending_ids.pop() if pending_ids else None
            if not match or int(match[1]) != expected_id or (expected_id == 1 and match[6]):
                raise ServiceError(
                    f"Error parsing line {line_number}: expected {expected_id}, got {line.split(')')[0]}."
                )
            path[expected_id] = path[expected_id // 2] + (
                [(match[2], match[3] == ">", float(match[4]))] if match[2] else []
            )
            if match[6]:
                tree_leaves[-1].append((int(float(match[5])), path[expected_id]))
            else:
                pending_ids += [2 * expected_id + 1, 2 * expected_id]
        if pending_ids:
            raise ServiceError(f"Error parsing tree: node {pending_ids[-1]} is missing.")
    inputs = sorted({name for tree in tree_leaves for _, path in tree for name, _, _ in path})
    label_count = 1 + max(label for tree in tree_leaves for label, _ in tree)

    def make_voter(tree):
        def find_leaves(rows):
            leaves = np.zeros(len(rows), int)
            for leaf, (_, path) in enumerate(tree):
                row_indices = np.arange(len(rows))
                for name, is_greater, threshold in path:
                    values = rows[row_indices, inputs.index(name)].astype(float)
                    row_indices = row_indices[(values >= threshold) == is_greater]
                leaves[row_indices] = leaf
            return leaves

        return Voter(find_leaves, np.eye(label_count)[[label for label, _ in tree]])

    return Classifier((), inputs=tuple(inputs), voters=tuple(map(make_voter, tree_leaves)))


@register_function("FeatureCollection.classify")
def classify_features(collection, classifier, name):
    if not collection:
        return collection
    outputs = classifier.predict(_get_property_matrix(collection, classifier.inputs))
    pairs = zip(collection, outputs.tolist(), strict=True)
    return Collection(replace(feature, properties=feature.properties | {name: output}) for feature, output in pairs)


@register_function("Image.classify")
def classify_image(image, classifier, name):
    bands = select_bands(image, classifier.inputs).bands

    @cache
    def read_pixels(grid):
        stack = np.ma.dstack([band.read(grid) for band in bands])
        mask = np.ma.getmaskarray(stack).any(axis=2)
        outputs = classifier.predict(stack.filled(0).reshape(-1, len(bands)))
        if classifier.mode == "CLASSIFICATION":
            return np.ma.MaskedArray(outputs.reshape(mask.shape).astype(float), mask)
        probabilities = outputs.reshape(*mask.shape, -1)
        return np.ma.MaskedArray(probabilities, np.broadcast_to(mask[..., None], probabilities.shape))

    return Image([Band(name, read_pixels, projection=bands[0].projection)], {}, image.geometry)
