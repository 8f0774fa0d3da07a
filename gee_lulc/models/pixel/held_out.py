"""Predict each fold's test samples exactly as its model would map them, without mapping any other pixel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.layer import Layer
from ...core.samples import SampleTable
from ..classifier import Classifier, crop_margin
from ..estimators.base import to_percent
from .classifier import PixelClassifier

_PATCH_BATCH_SIZE = 1024


def predict_held_out(models: Sequence[Classifier], layer: Layer, subsets: Sequence[SampleTable]) -> list[np.ndarray]:
    """Return each model's `predict_samples` of its subset. The models must differ only in their training samples."""
    first = models[0]
    if not (isinstance(first, PixelClassifier) and first.is_smoothed) or first.filters.margin_pixels:
        return [model.predict_samples(layer, subset) for model, subset in zip(models, subsets, strict=True)]

    def predict_classes(model: Classifier, image: np.ndarray, valid: np.ndarray) -> np.ndarray:
        return np.array(model.predict_class_indices(image, valid, crop_margin(valid, model.radius)))

    return _predict_patches(models, layer, subsets, predict_classes, 2)


def predict_held_out_percentages(
    models: Sequence[Classifier], layer: Layer, subsets: Sequence[SampleTable]
) -> list[np.ndarray]:
    """Return each model's `predict_percentages` at its subset, as (classes, samples)."""
    pixel_models = [model for model in models if isinstance(model, PixelClassifier)]
    if pixel_models[0].is_smoothed:
        return _predict_patches(models, layer, subsets, PixelClassifier.predict_percentages, len(models[0].legend))
    pairs = zip(pixel_models, subsets, strict=True)
    return [to_percent(model.estimator.predict_proba(subset.values)).T for model, subset in pairs]


def _predict_patches(
    models: Sequence[Classifier],
    layer: Layer,
    subsets: Sequence[SampleTable],
    predict: Callable[[Any, np.ndarray, np.ndarray], np.ndarray],
    output_count: int,
) -> list[np.ndarray]:
    """Return `predict(model, image, valid)` at each sample. Its neighbours, which smoothing needs, are read once."""
    layer_names = {name for model in models for name in model.used_layer_names}
    models = [model.select_layers(layer_names) for model in models]
    bands = models[0].features.bands
    rows, columns = np.hstack([(subset.rows, subset.columns) for subset in subsets])
    model_indices = np.repeat(np.arange(len(models)), list(map(len, subsets)))
    predicted, size = np.empty((output_count, len(rows)), np.intp), 2 * models[0].radius + 1
    batches = layer.select_parts(bands).read_patches(rows, columns, size, bands, _PATCH_BATCH_SIZE)
    for indices, patches, valid in batches:
        for model_index in np.unique(model_indices[indices]):
            is_selected = model_indices[indices] == model_index
            # Side by side, the patches form one image, in which every `size`th column is a patch's centre.
            image = patches[:, is_selected].swapaxes(1, 2).reshape(len(patches), size, -1)
            image_valid = valid[is_selected].swapaxes(0, 1).reshape(size, -1)
            predicted[:, indices[is_selected]] = predict(models[model_index], image, image_valid)[:, 0, ::size]
    return [predicted[:, model_indices == index] for index in range(len(models))]
