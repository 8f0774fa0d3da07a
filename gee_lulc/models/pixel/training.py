"""Fit pixel models. Hyperparameters are selected by cross-validation over the training samples' polygons."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import sklearn
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

from ...config.model import ModelSettings
from ...core.samples import Fold, SampleTable, compute_group_weights, select_balanced_subset
from ...errors import ModelError
from ...features.boundary_augmentation import add_boundary_samples, add_mixed_pixels
from ...features.feature_set import FeatureSet
from ...labels.splitting import make_inner_folds
from ..estimators.base import Blend, BlendMember, Estimator
from ..estimators.external import ExternalEstimator
from ..estimators.linear import LinearEstimator
from ..estimators.scaling import apply_scaling, make_log_scaling
from ..estimators.svm import Svm
from ..estimators.tree_ensemble import BoostedTrees, TreeEnsemble

_PRUNING_CANDIDATE_COUNT = 12
_SVM_COSTS = (1, 10, 100)
_MAX_SVM_SAMPLES = 10_000  # fitting time is quadratic in the sample count
_VALIDATION_TREE_COUNT = 12  # enough to estimate a blend member's weight
_WEIGHT_STEPS = 6
_SUBSAMPLE_FACTOR = 2  # an extra tree's samples, per square root of a spatial group's sample count


@dataclass(frozen=True)
class FitResult:
    estimator: Estimator
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EstimatorFitter:
    settings: ModelSettings
    features: FeatureSet
    class_count: int
    seed: int

    def fit(self, samples: SampleTable, with_details: bool = False) -> FitResult:
        """Fit an estimator of `settings.kind`. `with_details` adds a forest's out-of-bag error and importances."""
        fit_methods: dict[str, Callable[[SampleTable], FitResult]] = {
            "auto": self.fit_blend,
            "rf": partial(self._fit_random_forest, with_details=with_details),
            "cart": self._fit_cart,
            "svm": self._fit_svm,
            "boosting": self._fit_boosted_trees,
            "lda": self._fit_lda,
        }
        kind = self.settings.model_name if np.ptp(samples.class_indices) else "cart"  # only CART accepts one class
        if kind == "estimator":
            return self._fit_user_estimator(samples)
        with sklearn.config_context(skip_parameter_validation=True):
            return fit_methods[kind](samples)

    def _fit_random_forest(self, samples: SampleTable, with_details: bool) -> FitResult:
        """Fit scikit-learn's random forest one tree at a time, because its ensemble class doubles the fitting time."""
        rng, sample_count, present_classes = (
            np.random.default_rng(self.seed),
            len(samples),
            np.unique(samples.class_indices),
        )
        bootstrap_counts = [
            np.bincount(rng.integers(sample_count, size=sample_count), minlength=sample_count)
            for _ in range(self.settings.trees)
        ]
        votes, importances = np.zeros((sample_count * with_details, len(present_classes))), []

        def score_tree(tree: Any, sample_weights: np.ndarray) -> Any:
            votes[sample_weights == 0] += tree.tree_.predict(samples.values[sample_weights == 0])
            importances.append(tree.tree_.compute_feature_importances())
            return tree

        fitted_trees = self._fit_trees(DecisionTreeClassifier, samples.values, samples.class_indices, bootstrap_counts)
        forest = TreeEnsemble.from_sklearn(
            map(score_tree, fitted_trees, bootstrap_counts) if with_details else fitted_trees,
            present_classes,
            self.class_count,
        )
        if not with_details:
            return FitResult(forest)
        is_misclassified = (present_classes[votes.argmax(axis=1)] != samples.class_indices)[votes.any(axis=1)]
        error_rate = float(is_misclassified.mean()) if is_misclassified.size else None
        return FitResult(forest, {"out_of_bag_error": error_rate, "importance": _aggregate_importances(importances)})

    def _fit_cart(self, samples: SampleTable) -> FitResult:
        def fit_tree(subset: SampleTable, alpha: float) -> DecisionTreeClassifier:
            return DecisionTreeClassifier(ccp_alpha=alpha, random_state=self.seed).fit(
                subset.values, subset.class_indices
            )

        def fit_pruned_estimator(subset: SampleTable, alpha: float) -> TreeEnsemble:
            tree = fit_tree(subset, alpha)
            return TreeEnsemble.from_sklearn([tree], tree.classes_, self.class_count)

        pruning_path = DecisionTreeClassifier(random_state=self.seed).cost_complexity_pruning_path(
            samples.values, samples.class_indices
        )
        alphas = np.unique(pruning_path.ccp_alphas.clip(0))
        # The last alpha prunes the tree to its root, so the candidates lie between the alphas.
        midpoints = np.sqrt(alphas[:-1] * alphas[1:]) if len(alphas) > 1 else alphas
        descending_alphas = midpoints[
            -np.unique(np.geomspace(1, len(midpoints), _PRUNING_CANDIDATE_COUNT).round().astype(int))
        ]
        alpha = self._select_hyperparameter(samples, fit_pruned_estimator, descending_alphas.tolist(), default=0.0)
        tree = fit_tree(samples, alpha)
        details = {
            "alpha": alpha,
            "leaves": int(tree.get_n_leaves()),
            "importance": _aggregate_importances([tree.feature_importances_]),
        }
        return FitResult(TreeEnsemble.from_sklearn([tree], tree.classes_, self.class_count), details)

    def _fit_lda(self, samples: SampleTable) -> FitResult:
        return FitResult(self._fit_linear_estimator(samples, len(self.features.names)))

    def _fit_svm(self, samples: SampleTable) -> FitResult:
        samples = samples[select_balanced_subset(samples, _MAX_SVM_SAMPLES)]
        cost = self._select_hyperparameter(samples, self._fit_svm_estimator, list(_SVM_COSTS), default=10)
        return FitResult(self._fit_svm_estimator(samples, cost), {"cost": cost})

    def _fit_boosted_trees(self, samples: SampleTable) -> FitResult:
        from sklearn.ensemble import HistGradientBoostingClassifier

        # Its early stopping would validate on a pixel split, which leaks between neighbouring pixels.
        booster = HistGradientBoostingClassifier(
            max_iter=self.settings.trees, max_leaf_nodes=15, max_features=0.5, l2_regularization=1,
            min_samples_leaf=5, early_stopping=False, random_state=self.seed,
        )  # fmt: skip
        return FitResult(
            BoostedTrees.from_booster(booster.fit(samples.values, samples.class_indices), self.class_count)
        )

    def fit_blend(self, samples: SampleTable, probabilities: np.ndarray | None = None) -> FitResult:
        """Fit a blend of extra trees and LDA, each with and without neighbourhood features.

        `probabilities` is the result of `cross_validate_members`, if it is known.
        """
        member_specs, tree_count = self._list_members(), max(1, self.settings.trees // 2)
        weights = np.full(len(member_specs), 1 / len(member_specs))
        scores: list[float | None] = [None] * len(member_specs)
        if folds := make_inner_folds(samples, self.seed, self.features.radius):
            held_out = samples[np.concatenate([fold.test for fold in folds])]
            probabilities = self.cross_validate_members(samples, folds) if probabilities is None else probabilities
            # Shrink halfway to equal weights: a few polygons are too small a sample to exclude a member.
            weights = (weights + _select_blend_weights(probabilities, held_out)) / 2
            is_correct = probabilities.argmax(axis=2) == held_out.class_indices
            scores = (is_correct @ compute_balanced_weights(held_out)).tolist()
        members = tuple(
            BlendMember(
                f"{model_name} on {self.features.describe_features(feature_count)}",
                float(weight),
                feature_count,
                self._fit_member(samples, model_name, feature_count, tree_count),
            )
            for (model_name, feature_count), weight in zip(member_specs, weights, strict=True)
        )
        member_details = [
            {"name": member.name, "weight": member.weight, "score": score}
            for member, score in zip(members, scores, strict=True)
        ]
        return FitResult(Blend(members), {"members": member_details})

    def cross_validate_members(self, samples: SampleTable, folds: list[Fold]) -> np.ndarray:
        """Return the probabilities of each member of `auto` for the folds' test sets: (members, samples, classes)."""

        def predict_fold(model_name: str, feature_count: int, fold: Fold) -> np.ndarray:
            member = self._fit_member(samples[fold.train], model_name, feature_count, _VALIDATION_TREE_COUNT)
            return member.predict_proba(samples.values[fold.test, :feature_count])

        return np.array(
            [np.concatenate([predict_fold(*spec, fold) for fold in folds]) for spec in self._list_members()]
        )

    def _list_members(self) -> list[tuple[str, int]]:
        """Return the model name and feature count of each member of `auto`. Equal counts give fewer members."""
        features, total_count = self.features, len(self.features.names)
        members = [("LDA", len(features.bands)), ("extra trees", len(features.spectral_specs))]
        return list(dict.fromkeys([*members, ("LDA", total_count), ("extra trees", total_count)]))

    def _fit_member(self, samples: SampleTable, model_name: str, feature_count: int, tree_count: int) -> Estimator:
        # Mixed pixels distort LDA's Gaussian classes, and with temporal features they lower the trees' accuracy.
        if model_name != "LDA" and not self.features.series:
            samples = add_mixed_pixels(samples, self.features, self.seed)
        elif feature_count > len(self.features.spectral_specs):
            samples = add_boundary_samples(samples, self.features, self.seed)
        if model_name == "LDA":
            return self._fit_linear_estimator(samples, feature_count)
        subsamples = _draw_subsamples(samples, tree_count, self.seed)
        fitted_trees = self._fit_trees(
            ExtraTreeClassifier, samples.values[:, :feature_count], samples.class_indices, subsamples
        )
        return TreeEnsemble.from_sklearn(fitted_trees, np.unique(samples.class_indices), self.class_count)

    def _fit_user_estimator(self, samples: SampleTable) -> FitResult:
        """Fit a clone of `settings.estimator`. Plain trees and forests are converted, so that they can be saved."""
        from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

        classifier = sklearn.clone(self.settings.estimator)
        seeds = {
            key: self.seed for key, value in classifier.get_params().items() if "random_state" in key and value is None
        }
        try:
            classifier.set_params(**seeds).fit(samples.values, samples.class_indices)
        except (ValueError, TypeError) as error:
            raise ModelError(f"model.estimator could not be fitted: {error}") from error
        if type(classifier) in (RandomForestClassifier, ExtraTreesClassifier, DecisionTreeClassifier):
            trees = getattr(classifier, "estimators_", [classifier])
            return FitResult(TreeEnsemble.from_sklearn(trees, classifier.classes_, self.class_count))
        return FitResult(ExternalEstimator(classifier, self.class_count))

    def _fit_trees(
        self, tree_type: Any, values: np.ndarray, class_indices: np.ndarray, weights: Iterable[np.ndarray]
    ) -> Iterator[Any]:
        values, random_state = np.asfortranarray(values, np.float32), np.random.RandomState(self.seed)
        for sample_weights in weights:
            yield tree_type(max_features="sqrt", random_state=random_state).fit(
                values, class_indices, sample_weights, check_input=False
            )

    def _fit_linear_estimator(self, samples: SampleTable, feature_count: int) -> LinearEstimator:
        return LinearEstimator.fit(samples, self.class_count, make_log_scaling(self.features, feature_count))

    def _fit_svm_estimator(self, samples: SampleTable, cost: float) -> Svm:
        scaling = make_log_scaling(self.features, len(self.features.names))
        values = apply_scaling(samples.values.T, scaling).T
        feature_scales = 1 / (values.std(axis=0).clip(1e-6) * np.sqrt(values.shape[1]))
        return Svm.fit(values, samples.class_indices, self.class_count, cost, scaling, feature_scales)

    def _select_hyperparameter(
        self,
        samples: SampleTable,
        fit_estimator: Callable[[SampleTable, float], Estimator],
        candidates: list[float],
        default: float,
    ) -> float:
        """Return the first candidate with the highest held-out accuracy, or `default` if there are no folds."""
        folds = make_inner_folds(samples, self.seed, self.features.radius)

        def count_correct_predictions(candidate: float) -> int:
            fold_models = ((fit_estimator(samples[fold.train], candidate), samples[fold.test]) for fold in folds)
            return sum(int((model.predict(test.values) == test.class_indices).sum()) for model, test in fold_models)

        return max(candidates, key=count_correct_predictions) if folds else default


def _draw_subsamples(samples: SampleTable, subsample_count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield sample weights of 0 or 1, balanced over the classes as far as their sample counts allow.

    Pixels of one polygon are near duplicates, so a large polygon contributes few of them, and a point all.
    """
    rng, weights = np.random.default_rng(seed), compute_group_weights(samples)
    target_count = _SUBSAMPLE_FACTOR * np.sqrt(np.bincount(samples.group_ids)).sum()
    probabilities = np.minimum(weights * target_count / weights.sum(), 1)
    for _ in range(subsample_count):
        keys = rng.random(len(samples)) / probabilities
        yield (keys <= max(keys.min(), 1)).astype(float)  # never empty


def _aggregate_importances(importances: list[np.ndarray]) -> list[float]:
    total = np.sum(importances, axis=0)
    return (total / (total.sum() or 1)).tolist()


def compute_balanced_weights(samples: SampleTable) -> np.ndarray:
    """Return sample weights that sum to 1, with an equal total for each class."""
    return 1 / (np.bincount(samples.class_indices)[samples.class_indices] * len(np.unique(samples.class_indices)))


def _select_blend_weights(probabilities: np.ndarray, validation_samples: SampleTable) -> np.ndarray:
    """Return the member weights that minimise the class-balanced Brier score.

    `probabilities` has shape (member_count, sample_count, class_count).
    """
    errors = probabilities - np.eye(probabilities.shape[2], dtype=probabilities.dtype)[validation_samples.class_indices]
    error_products = np.einsum("isc,jsc,s->ij", errors, errors, compute_balanced_weights(validation_samples))
    weight_grid = [
        weights
        for weights in product(range(_WEIGHT_STEPS + 1), repeat=len(probabilities))
        if sum(weights) == _WEIGHT_STEPS
    ]
    return min(np.array(weight_grid) / _WEIGHT_STEPS, key=lambda weights: weights @ error_products @ weights)
