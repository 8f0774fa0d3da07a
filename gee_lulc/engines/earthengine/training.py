"""Train and test Earth Engine's classifiers. The service stores no model, so each request trains one, once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ee
import numpy as np

from ...config.project import Project
from ...core.samples import SampleTable
from ...errors import RemoteComputationError
from ...features.boundary_augmentation import add_boundary_samples
from ...features.feature_set import FeatureSet
from ...labels.splitting import make_inner_folds
from ...models.estimators.voting_trees import VotingTrees
from .client import compute_value
from .encoding import ROW, encode_table, sanitise_band_names, select_rows
from .tree_text import compute_importances, read_trees

LABEL = "label"
BAG_FRACTION = 0.632  # the expected fraction of distinct samples in a bootstrap, to match the local engine
_SELECTION_TREE_COUNT = 25
_SIGNIFICANT_DIGITS = 4  # of a feature's largest value, as for reflectance × 10000


@dataclass(frozen=True)
class Trainer:
    """Builds the requests of one model: a tree if `max_leaves` is set, and otherwise a forest."""

    project: Project
    feature_names: list[str]  # of the first columns of `samples.values`; the others are not used
    samples: SampleTable
    max_leaves: int | None = None

    @classmethod
    def from_samples(cls, project: Project, features: FeatureSet, samples: SampleTable) -> "Trainer":
        """Select the hyperparameters on this machine, by cross-validation over the polygons of `samples`."""
        names, seed = sanitise_band_names(features.names), project.seed
        if project.model.kind == "cart":
            from ...models.pixel.training import EstimatorFitter  # scikit-learn is slow to import

            fitter = EstimatorFitter(project.model, features, int(samples.class_indices.max()) + 1, seed)
            return cls(project, names, samples, max(2, fitter.fit(samples).details["leaves"]))
        if project.model.kind == "auto":
            names = names[: _select_feature_count(features, samples, seed)]
            if len(names) > len(features.spectral_specs):
                samples = add_boundary_samples(samples, features, seed)
        return cls(project, names, samples)

    @cached_property
    def classes(self) -> np.ndarray:
        """The legend index of each label. The service requires consecutive labels from 0."""
        return np.unique(self.samples.class_indices)

    @cached_property
    def table(self) -> ee.FeatureCollection:
        """The samples' values, sent inline so that no request recomputes the composite at their pixels."""
        labels = np.searchsorted(self.classes, self.samples.class_indices)
        return self._encode_values(self.samples.values, {LABEL: labels})

    @property
    def table_bytes(self) -> int:
        return len(self.table.serialize())

    def build_classifier(self, table: ee.FeatureCollection | None = None) -> ee.Classifier:
        """Return the classifier, trained on `table` or by default on the inline samples."""
        if self.max_leaves:
            untrained = ee.Classifier.smileCart(maxNodes=self.max_leaves)
        else:
            trees, seed = self.project.model.trees, self.project.seed
            untrained = ee.Classifier.smileRandomForest(trees, bagFraction=BAG_FRACTION, seed=seed)
        return untrained.train(self.table if table is None else table, LABEL, self.feature_names)

    def fetch_predictions(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the legend index of each row of `values`, and that class's probability in percent."""
        if len(self.classes) == 1 or not len(values):  # the service can't train on one class
            return np.full(len(values), self.classes[0]), np.full(len(values), 100)
        classifier, table = self.build_classifier(), self._encode_values(values, {ROW: np.arange(len(values))})
        table = table.classify(classifier, LABEL).classify(classifier.setOutputMode("MULTIPROBABILITY"), "scores")
        rows = sorted(compute_value(select_rows(table, [ROW, LABEL, "scores"])))
        if [np.shape(scores) for *_, scores in rows] != [self.classes.shape] * len(values):
            raise RemoteComputationError("Earth Engine did not return a probability for each sample and class.")
        labels = [round(label) for _, label, _ in rows]
        return self.classes[labels], np.array([round(100 * scores[round(label)]) for _, label, scores in rows])

    def fetch_trees(self, class_count: int) -> tuple[VotingTrees, dict[str, Any]]:
        """Return the trees that `explain()` describes, and their details for the report."""
        explanation = compute_value(self.build_classifier().explain())
        texts = explanation.get("trees") or [explanation.get("tree")]
        try:
            if not all(isinstance(text, str) for text in texts):
                raise ValueError("it sent no text")
            trees = read_trees(texts, self.feature_names, self.classes.tolist(), class_count)
            details: dict[str, Any] = {"importance": compute_importances(texts, self.feature_names)}
        except ValueError as reason:
            raise RemoteComputationError(f"Earth Engine's trees could not be parsed: {reason}.") from None
        if self.max_leaves:
            details["leaves"] = (len(trees.children) + 1) // 2
        elif isinstance(error := explanation.get("outOfBagErrorEstimate"), int | float):
            details["out_of_bag_error"] = error
        return trees, details

    def _encode_values(self, values: np.ndarray, columns: dict[str, np.ndarray]) -> ee.FeatureCollection:
        features = zip(self.feature_names, map(_round_column, values.T), strict=False)
        return encode_table(columns | dict(features))


def build_map_images(
    feature_image: ee.Image, classifier: ee.Classifier, codes_by_label: np.ndarray
) -> tuple[ee.Image, ee.Image]:
    """Return class codes, and the mapped class's probability in percent. Both are masked where any feature is.

    The class is a vote of the trees, and need not have the largest probability. The images are lazy, so `classifier`
    needs the mode MULTIPROBABILITY only if the second is evaluated.
    """
    labels = feature_image.classify(classifier).updateMask(feature_image.mask().reduce(ee.Reducer.min()).gt(0))
    codes = labels.remap(list(range(len(codes_by_label))), codes_by_label.tolist())
    codes = codes.toUint8() if codes_by_label.dtype == np.uint8 else codes.toUint16()
    probabilities = feature_image.classify(classifier.setOutputMode("MULTIPROBABILITY"))
    confidence = probabilities.arrayGet(labels.toInt32()).multiply(100).round().toUint8()
    return codes.rename(["class"]), confidence.updateMask(codes.mask()).rename(["confidence"])


def _round_column(column: np.ndarray) -> np.ndarray:
    integer_digit_count = int(np.floor(np.log10(np.abs(column).max() or 1))) + 1
    return column.astype(float).round(max(0, _SIGNIFICANT_DIGITS - integer_digit_count))


def _select_feature_count(features: FeatureSet, samples: SampleTable, seed: int) -> int:
    """Return the smallest of `features.stage_sizes` with which a forest has the best held-out accuracy."""
    from sklearn.ensemble import RandomForestClassifier

    def count_correct_predictions(feature_count: int) -> int:
        used_features = features if feature_count > len(features.spectral_specs) else replace(features, kinds=())
        correct_count = 0
        for fold in folds:
            train, test = add_boundary_samples(samples[fold.train], used_features, seed), samples[fold.test]
            forest = RandomForestClassifier(_SELECTION_TREE_COUNT, random_state=seed)
            forest.fit(train.values[:, :feature_count], train.class_indices)
            correct_count += int(np.sum(forest.predict(test.values[:, :feature_count]) == test.class_indices))
        return correct_count

    folds = make_inner_folds(samples, seed, features.radius)
    return max(features.stage_sizes, key=count_correct_predictions) if folds else len(features.names)
