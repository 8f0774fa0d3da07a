"""Fit a chip model: each branch's body, and its head."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils.hashing import compute_cache_key
from ..._utils.progress import track_progress
from ...config.model import ChipSettings, ModelSettings
from ...errors import ProjectError
from ...features.feature_set import FeatureSet
from ..classifier import compute_training_range
from ..estimators.base import Estimator
from ..estimators.linear import LinearEstimator, ProjectedEstimator
from ..estimators.scaling import make_identity_scaling
from ..estimators.svm import Svm
from ..estimators.tree_ensemble import TreeEnsemble
from ..postprocessing import MapFilters
from .classifier import Branch, ChipClassifier, compute_branch_outputs
from .dataset import ChipDataset, cache_array, split_even_batches
from .preprocessing import ChipPreprocessing, sample_pixels
from .recipes import Recipe, build_recipes

_BATCH_SIZE = 128


def fit_chips(
    chips: ChipDataset,
    train: np.ndarray,
    validation: np.ndarray,
    directory: Path,
    *,
    settings: ModelSettings,
    chip_settings: ChipSettings,
    weights: str | None,
    seed: int,
) -> tuple[ChipClassifier, dict[str, Any]]:
    """Return the trained model and its details for the report. An interrupted run resumes from `directory`."""
    if len(np.unique(chips.class_indices[train])) < 2:
        raise ProjectError(
            "Fewer than two classes are left to train on, once the test part and the chips that overlap it are set "
            "aside. Give more of each class, further apart, or use a smaller chips.size."
        )
    chip_size, pixels = chips.images.shape[1], sample_pixels(chips.images, train)
    preprocessing = ChipPreprocessing.from_pixels(pixels, chips.bands, chip_size, chips.is_centred, chip_settings.white)
    branches, curves = [], []
    for recipe in build_recipes(settings, chip_size, len(train), chips.is_centred):
        work_directory = directory / compute_cache_key(recipe.model_dump(), preprocessing.model_dump(), weights)
        work_directory.mkdir(exist_ok=True)
        network = None
        if recipe.is_network:
            from .keras.training_loop import build_network, train_network  # TensorFlow is slow to import

            network = build_network(recipe, preprocessing, len(chips.legend), weights, seed)
        if network and recipe.head == "dense":
            curves, head = train_network(network, chips, train, validation, seed, work_directory), None
        else:
            batches = split_even_batches(train, _BATCH_SIZE)
            outputs = (compute_branch_outputs(recipe, preprocessing, network, chips.images[batch]) for batch in batches)
            values = cache_array(
                work_directory / "features.npy",
                len(train),
                partial(track_progress, outputs, "Describing chips", len(batches)),
            )
            head = _fit_head(recipe, np.array(values), chips.class_indices[train], len(chips.legend), seed)
        branches.append(Branch(recipe, network.model.get_weights() if network else [], head))
    supports_sliding = chips.is_centred and all(branch.recipe.body not in ("hog", "dinov2") for branch in branches)
    stride = chip_settings.stride or max(1, chip_size // (8 if supports_sliding else 4))
    filters = MapFilters.from_settings(settings, chips.pixel_metres or 10)
    common_fields = (
        settings.kind,
        chips.legend,
        FeatureSet(chips.bands),
        filters,
        chips.pixel_metres,
        compute_training_range(pixels),
    )
    details = {"branches": [branch.recipe.describe_branch() for branch in branches], "curves": curves, "stride": stride}
    return ChipClassifier(*common_fields, preprocessing, stride, tuple(branches)), details | {
        "white": preprocessing.white
    }


def _fit_head(recipe: Recipe, values: np.ndarray, class_indices: np.ndarray, class_count: int, seed: int) -> Estimator:
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import LinearSVC

    if recipe.head == "forest":
        forest = RandomForestClassifier(recipe.trees, n_jobs=-1, random_state=seed).fit(values, class_indices)
        return TreeEnsemble.from_sklearn(forest.estimators_, forest.classes_, class_count)
    centre, deviations = values.mean(axis=0), values.std(axis=0)
    deviations = deviations.clip(0.05 * np.median(deviations) + 1e-9)  # avoids amplifying near-constant features
    values -= centre
    values /= deviations
    components = None
    if recipe.components:
        pca = PCA(min(recipe.components, *values.shape), random_state=seed)
        values, components = pca.fit_transform(values), pca.components_ / deviations
    feature_count = values.shape[1]
    if recipe.head == "svm" and recipe.kernel == "rbf":
        feature_scale = 1 / np.sqrt(values.var(axis=0).sum() + 1e-9)
        svm = Svm.fit(
            values,
            class_indices,
            class_count,
            recipe.cost,
            make_identity_scaling(feature_count),
            np.full(feature_count, feature_scale),
        )
        if components is None:  # distances are translation-invariant, so the SVM can take uncentred features
            return replace(
                svm,
                feature_scales=svm.feature_scales / deviations,
                vectors=svm.vectors + feature_scale * centre / deviations,
            )
        return ProjectedEstimator(centre, components, svm)
    linear = (
        LinearSVC(C=recipe.cost, random_state=seed)
        if recipe.head == "svm"
        else LogisticRegression(C=recipe.cost, max_iter=300)
    )
    linear.fit(values, class_indices)
    scored_classes = linear.classes_[-len(linear.coef_) :]  # of two classes, the first has the score 0
    coefficients, biases = np.zeros((class_count, feature_count), np.float32), np.full(class_count, -np.inf)
    biases[linear.classes_] = 0
    coefficients[scored_classes], biases[scored_classes] = linear.coef_, linear.intercept_
    identity_estimator = LinearEstimator(make_identity_scaling(class_count), np.eye(class_count), biases)
    return ProjectedEstimator(
        centre, coefficients / deviations if components is None else coefficients @ components, identity_estimator
    )
