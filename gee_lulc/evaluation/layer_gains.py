"""Measure what each layer adds to a model, on the held-out samples."""

from collections.abc import Sequence

import numpy as np

from ..core.bands import OTHER_BANDS
from ..core.samples import Fold, SampleTable
from ..models.classifier import Classifier
from ..models.pixel.classifier import PixelClassifier
from ..sources.composite import Composite
from ..sources.layers.rendering import LayerDescription


def measure_layer_gains(models: Sequence[Classifier], samples: SampleTable, folds: Sequence[Fold]) -> dict[str, float]:
    """Return, by layer, the macro-F1 of the fold `models` less that of the same models with a gap in that layer."""
    pairs = [(model, fold) for model, fold in zip(models, folds, strict=False) if isinstance(model, PixelClassifier)]
    if not (pairs and (features := pairs[0][0].features).layer_names):
        return {}
    actual = np.concatenate([samples.class_indices[fold.test] for _, fold in pairs])

    def compute_macro_f1(hidden_layer: str | None) -> float:
        values = np.where([spec.layer == hidden_layer for spec in features.specs], np.float32("nan"), samples.values)
        predicted = np.concatenate([model.estimator.predict(values[fold.test]) for model, fold in pairs])
        counts = [
            ((actual == index) & (predicted == index), (actual == index) | (predicted == index))
            for index in np.unique(actual)
        ]
        return float(np.mean([2 * both.sum() / (both.sum() + either.sum()) for both, either in counts]))

    full_score = compute_macro_f1(None)
    return {name: round(full_score - compute_macro_f1(name), 4) for name in features.layer_names}


def describe_other_bands(composite: Composite, overview: np.ma.MaskedArray) -> list[LayerDescription]:
    """Return the layer of the composite's non-optical bands, if it has one, with the gaps that `overview` shows."""
    is_other, is_gap = np.array([bool(band.layer) for band in composite.band_specs]), np.ma.getmaskarray(overview)
    if not is_other.any() or not (is_mapped := ~is_gap[~is_other].any(axis=0)).any():
        return []
    return [LayerDescription(OTHER_BANDS, (), "", [], float(is_gap[is_other].any(axis=0)[is_mapped].mean()))]


def describe_layers(
    layers: Sequence[LayerDescription], gains: dict[str, float], used_names: list[str] | None
) -> list[str]:
    """Return a note on each layer's use, and on its gaps. `used_names` is None if the model takes no layers."""
    descriptions, notes = {layer.name: layer for layer in layers}, []
    for name in dict.fromkeys([*gains, *descriptions]):
        if used_names is None:
            sentences = ["Chip models take no layers."]
        elif name in used_names:
            sentences = [f"It changed the held-out macro-F1 by {100 * gains[name]:+.1f} points."]
        else:
            sentences = ["The model does not use it, as it did not help in cross-validation or has no samples."]
        sentences += descriptions[name].list_notes() if name in descriptions else []
        notes.append(" ".join([f"Layer {name}:", *sentences]))
    return notes
