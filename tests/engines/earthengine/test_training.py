"""Training requests, with Smile's rules for labels and probabilities."""

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from gee_lulc import Project
from gee_lulc.core.samples import SampleTable
from gee_lulc.engines.earthengine.training import Trainer
from gee_lulc.features.feature_set import FeatureSet
from gee_lulc.sensors.registry import identify_bands

FEATURES = FeatureSet(identify_bands(["B3", "B4", "B8"], 1e-4, 0))


def make_samples(class_indices, seed=0):
    """Only the second band separates the classes."""
    indices = np.arange(len(class_indices))
    values = np.random.default_rng(seed).normal(1000, 100, (len(indices), 3)) + np.outer(class_indices, [0, 100, 0])
    return SampleTable(indices, indices, class_indices, indices, indices, indices, values.round().astype("float32"))


def test_confidence_is_probability_of_voted_class_with_absent_classes(service):
    samples, unseen = (make_samples(np.array([0, 2, 3] * 100), seed) for seed in (0, 1))
    trainer = Trainer.from_samples(Project(model={"kind": "rf", "trees": 15}), FEATURES, samples)
    (class_indices, confidence), (trees, _) = trainer.fetch_predictions(unseen.values), trainer.fetch_trees(5)
    probabilities = trees.predict_proba(unseen.values)
    assert np.array_equal(class_indices, trees.predict(unseen.values)) and set(class_indices) == {0, 2, 3}
    assert np.abs(100 * probabilities[range(300), class_indices] - confidence).max() < 2 and confidence.max() < 100
    assert (probabilities.argmax(axis=1) != class_indices).any()


def test_cart_is_sized_without_requests_and_has_scikit_learn_importance(service):
    samples = make_samples(np.array([0, 2, 4] * 100))
    trainer = Trainer.from_samples(Project(model={"kind": "cart"}), FEATURES, samples)
    assert 3 <= trainer.max_leaves < 20 and not service.requests
    tree = DecisionTreeClassifier(max_leaf_nodes=trainer.max_leaves, random_state=0)
    expected = tree.fit(samples.values, samples.class_indices).feature_importances_
    details = trainer.fetch_trees(5)[1]
    assert details["leaves"] == trainer.max_leaves and np.allclose(details["importance"], expected, atol=1e-3)


def test_fold_with_one_class_needs_no_request(service):
    samples = make_samples(np.array([2] * 10))
    trainer = Trainer.from_samples(Project(model={"kind": "rf"}), FEATURES, samples)
    assert trainer.fetch_predictions(samples.values[:2])[0].tolist() == [2, 2] and not service.requests
