"""A trained pixel model with a scikit-learn classifier interface."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._utils.formatting import format_list
from ..._utils.parallel import open_thread_pool
from ...core.layer import Layer, compute_valid_mask
from ...core.legend import Legend, get_label_key, normalise_label
from ...core.samples import SampleTable
from ...errors import ModelError
from ...features.feature_set import FeatureSet
from ...geo.grid import Grid
from ...io.cog import CONFIDENCE_NODATA
from ..classifier import Classifier, compute_training_range, crop_margin
from ..estimators.base import Blend, Estimator, as_stack, select_top_class, to_percent
from ..estimators.cascade import Alternative, Cascade
from ..estimators.tree_ensemble import TreeEnsemble
from ..postprocessing import MapFilters

_CHUNK_PIXELS = 1 << 16  # small enough for a chunk's features to stay in the CPU cache
_CHUNK_VALUES = 3_000_000  # pixels × features
_CHUNK_SCORES = 1 << 20  # pixels × classes per chunk, which bounds memory use with many classes


@dataclass(frozen=True, eq=False, repr=False)
class PixelClassifier(Classifier):
    estimator: Estimator
    # Whether the map smooths the probabilities of the blend's members without neighbourhood features. Those with
    # them are never smoothed, so a pixel's class depends on no pixel beyond `radius`.
    is_smoothed: bool = False

    @classmethod
    def from_estimator(
        cls, kind: str, estimator: Estimator, legend: Legend, features: FeatureSet, grid: Grid, samples: SampleTable
    ) -> "PixelClassifier":
        training_range = compute_training_range(samples.values[:, : len(features.bands)])
        is_smoothed = bool(features.radius) and _has_both_member_groups(estimator, len(features.names))
        return cls(kind, legend, features, MapFilters(), grid.pixel_metres, training_range, estimator, is_smoothed)

    @property
    def trees(self) -> TreeEnsemble:
        if not isinstance(self.estimator, TreeEnsemble):
            raise ModelError(
                f'This {self.kind} model is not one forest or tree. Train with kind = "rf" or "cart", and no layers.'
            )
        return self.estimator

    @property
    def radius(self) -> int:
        return self.features.radius

    @property
    def n_features_in_(self) -> int:
        return len(self.bands)

    @property
    def feature_names_in_(self) -> np.ndarray:
        return np.array(self.bands, object)

    def predict(self, pixels: Any) -> np.ndarray:
        """Classify individual pixels.

        The pixels have no neighbourhood, so a blend uses only its members without neighbourhood features, and there is
        no smoothing or map filter. Use `predict_image` to reproduce the map.

        Args:
            pixels: An array or DataFrame of shape (pixel_count, band_count), in the units of the training imagery and
                the order of `bands`. DataFrame columns are matched by name, if they have band names.

        Returns:
            Class codes of shape (pixel_count,), with `legend.nodata` for masked or NaN pixels.

        Raises:
            ModelError: If `pixels` does not have the model's bands, or the model requires neighbourhood features.
        """
        if (model := self._reduce_to_input(pixels, -1)) is not self:
            return model.predict(pixels)
        pixels, (features, estimator) = self._validate_pixels(pixels), self._select_spectral_model()
        codes, result = self.legend.codes, np.empty(len(pixels), self.legend.dtype)

        def predict_chunk(start: int) -> None:
            chunk, chunk_codes = as_stack(pixels[start : start + _CHUNK_PIXELS]), result[start : start + _CHUNK_PIXELS]
            valid = self._find_valid_pixels(chunk)
            codes.take(
                estimator.predict_top_class(features.compute_features(chunk, valid), with_confidence=False)[0][0],
                out=chunk_codes,
                mode="clip",
            )
            chunk_codes[~valid[0]] = self.legend.nodata

        with open_thread_pool(os.cpu_count() or 1) as pool:
            list(pool.map(predict_chunk, range(0, len(pixels), _CHUNK_PIXELS)))
        return result

    def predict_proba(self, pixels: Any) -> np.ndarray:
        """Estimate the class probabilities of individual pixels.

        Args:
            pixels: Shape (pixel_count, band_count), as for `predict`.

        Returns:
            Probabilities of shape (pixel_count, class_count), in the order of `classes_`; NaN for masked or NaN pixels.

        Raises:
            ModelError: If `pixels` does not have the model's bands, or the model requires neighbourhood features.
        """
        if (model := self._reduce_to_input(pixels, -1)) is not self:
            return model.predict_proba(pixels)
        stack, (features, estimator) = as_stack(self._validate_pixels(pixels)), self._select_spectral_model()
        valid = self._find_valid_pixels(stack)
        return np.where(valid, estimator.compute_probabilities(features.compute_features(stack, valid)), np.nan)[:, 0].T

    def score(self, pixels: Any, classes: Any) -> float:
        """Compute the accuracy of `predict` on labelled pixels.

        Args:
            pixels: Shape (pixel_count, band_count), as for `predict`.
            classes: The true class code or class name of each pixel.

        Returns:
            The fraction of pixels classified correctly, from 0 to 1.

        Raises:
            ModelError: If a class name is not in the legend, or `predict` rejects `pixels`.
        """
        codes_by_name = {get_label_key(legend_class.name): legend_class.code for legend_class in self.legend}
        labels, label_indices = np.unique(np.asarray(classes, str), return_inverse=True)
        codes = [
            codes_by_name.get(get_label_key(normalise_label(label) or ""), normalise_label(label)) for label in labels
        ]
        if unknown_labels := [label for label, code in zip(labels, codes, strict=True) if not isinstance(code, int)]:
            raise ModelError(
                f"The model has no class {format_list(unknown_labels)}. "
                f"Give its codes, or its names: {format_list(codes_by_name)}."
            )
        return float(np.mean(self.predict(pixels) == np.take(np.array(codes), label_indices)))

    def predict_samples(self, layer: Layer, samples: SampleTable) -> np.ndarray:
        if self.filters.margin_pixels or self.is_smoothed:
            return super().predict_samples(layer, samples)
        return np.concatenate(self.estimator.predict_top_class(as_stack(samples.values)))

    def predict_class_indices(
        self, image: np.ndarray, valid: np.ndarray, required: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        class_indices, confidence_percent = np.zeros((2, *required.shape), np.uint8)
        if self.is_smoothed:
            for rows, probabilities in self._iter_probabilities(image, valid, required):
                class_indices[rows], confidence_percent[rows] = select_top_class(probabilities)
        else:  # a forest finds its top class without summing every leaf
            for rows, stack in self._iter_feature_chunks(image, valid, required):
                class_indices[rows], confidence_percent[rows] = self.estimator.predict_top_class(stack)
        return class_indices, confidence_percent

    def predict_percentages(self, image: np.ndarray, valid: np.ndarray) -> np.ndarray:
        inner_valid = crop_margin(valid, self.radius)
        percentages = np.empty((len(self.legend), *inner_valid.shape), np.uint8)
        for rows, probabilities in self._iter_probabilities(image, valid, inner_valid):
            percentages[:, rows] = to_percent(probabilities)
        np.copyto(percentages, CONFIDENCE_NODATA, where=~inner_valid)
        return percentages

    def _iter_probabilities(
        self, image: np.ndarray, valid: np.ndarray, required: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the rows and the map's probabilities of each chunk that has a `required` pixel."""
        if self.is_smoothed:
            for rows, padded_rows in self._split_rows(required, _CHUNK_SCORES // len(self.legend)):
                yield rows, self._compute_smoothed_probabilities(image[:, padded_rows], valid[padded_rows])
        else:
            for rows, stack in self._iter_feature_chunks(image, valid, required):
                yield rows, self.estimator.compute_probabilities(stack)

    def _compute_smoothed_probabilities(self, image: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return the blend's probabilities, as (classes, rows, columns), for `image` less `radius`."""
        from .smoothing import smooth_probabilities  # Numba is slow to import

        # Smoothing reads the margin's probabilities, so the margin is predicted too, from a second, invalid one.
        radius = self.radius
        padded_image, padded_valid = np.pad(image, [(0, 0), (radius, radius), (radius, radius)]), np.pad(valid, radius)
        spectral, context = np.zeros((2, len(self.legend), *valid.shape), np.float32)
        for rows, stack in self._iter_feature_chunks(padded_image, padded_valid, valid):
            spectral[:, rows], context[:, rows] = _predict_member_groups(self.estimator, stack)
        probabilities = smooth_probabilities(spectral, np.ascontiguousarray(valid))
        context = context[:, radius:-radius, radius:-radius]
        probabilities *= 1 - sum(context)
        probabilities += context
        return probabilities

    def _iter_feature_chunks(
        self, image: np.ndarray, valid: np.ndarray, required: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the rows and the features of each chunk that has a `required` pixel."""
        pixel_count = min(_CHUNK_PIXELS, _CHUNK_SCORES // len(self.legend), _CHUNK_VALUES // len(self.features.specs))
        for rows, padded_rows in self._split_rows(required, pixel_count):
            yield rows, self.features.compute_features(image[:, padded_rows], valid[padded_rows])

    def _split_rows(self, required: np.ndarray, pixel_count: int) -> Iterator[tuple[slice, slice]]:
        """Yield the rows of each chunk of about `pixel_count` pixels that has a required one, and its padded rows."""
        row_count = max(8, pixel_count // required.shape[1] // 8 * 8)
        for top in range(0, len(required), row_count):
            if required[top : top + row_count].any():
                yield slice(top, top + row_count), slice(top, top + row_count + 2 * self.radius)

    def has_valid_arrays(self) -> bool:
        feature_count = len(self.features.names)
        if self.is_smoothed and not (self.radius and _has_both_member_groups(self.estimator, feature_count)):
            return False
        return self.estimator.has_valid_arrays(feature_count, len(self.legend))

    @property
    def used_layer_names(self) -> list[str]:
        if not isinstance(self.estimator, Cascade):
            return self.features.layer_names
        specs = self.features.specs
        used_names = {specs[column].layer for item in self.estimator.alternatives for column in item.columns}
        return [name for name in self.features.layer_names if name in used_names]

    def select_layers(self, names: Collection[str]) -> "PixelClassifier":
        features = self.features.select_layers(names)
        if features == self.features:
            return self
        assert isinstance(self.estimator, Cascade)
        columns = self.features.get_columns(features)
        alternatives = tuple(
            Alternative(np.searchsorted(columns, item.columns), item.estimator)
            for item in self.estimator.alternatives
            if np.isin(item.columns, columns).all()
        )
        return replace(
            self,
            features=features,
            estimator=Cascade(alternatives),
            training_range=[self.training_range[index] for index in columns[: len(features.bands)]],
            layer_settings=[settings for settings in self.layer_settings if settings["name"] in names],
        )

    def _select_spectral_model(self) -> tuple[FeatureSet, Estimator]:
        """Return the features and the estimator that apply to pixels without a neighbourhood."""
        if not self.features.radius:
            return self.features, self.estimator
        features = self.features.drop_context()
        return features, _drop_context(self.estimator, len(features.names))

    def _validate_pixels(self, pixels: Any) -> np.ndarray:
        if hasattr(pixels, "columns"):
            pixels = pixels[self.match_band_names(pixels.columns) or pixels.columns].to_numpy()
        pixels = pixels.astype(np.float32).filled(np.nan) if np.ma.is_masked(pixels) else np.asarray(pixels)
        if pixels.ndim != 2 or pixels.shape[1] != len(self.bands):
            raise ModelError(
                f"The model takes an array of (pixels, {len(self.bands)}), with the bands "
                f"{format_list(self.bands, 40)}, but was given {pixels.shape}. "
                "An image of (bands, rows, columns) goes to predict_image."
            )
        return pixels

    def _find_valid_pixels(self, stack: np.ndarray) -> np.ndarray:
        is_required = [not band.layer for band in self.features.bands]
        return compute_valid_mask(stack if all(is_required) else stack[is_required], None)


def _has_both_member_groups(estimator: Estimator, feature_count: int) -> bool:
    """Return whether `estimator` blends members that read all `feature_count` features with members that read fewer."""
    if isinstance(estimator, Cascade):
        return all(_has_both_member_groups(item.estimator, len(item.columns)) for item in estimator.alternatives)
    members = estimator.members if isinstance(estimator, Blend) else ()
    return len({member.feature_count == feature_count for member in members}) == 2


def _predict_member_groups(estimator: Estimator, stack: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the probabilities of the members without neighbourhood features, and of those with them.

    The latter sum to their members' weight in the blend.
    """
    if isinstance(estimator, Cascade):
        return estimator.dispatch_pixels(stack, _predict_member_groups)
    assert isinstance(estimator, Blend)
    spectral = tuple(member for member in estimator.members if member.feature_count < len(stack))
    context = tuple(member for member in estimator.members if member.feature_count == len(stack))
    context_weight = sum(member.weight for member in context) / sum(member.weight for member in estimator.members)
    return (
        Blend(spectral).compute_probabilities(stack),
        Blend(context).compute_probabilities(stack) * np.float32(context_weight),
    )


def _drop_context(estimator: Estimator, feature_count: int) -> Estimator:
    """Return the part of `estimator` that reads only the first `feature_count` features."""
    if isinstance(estimator, Cascade):
        columns = [item.columns[item.columns < feature_count] for item in estimator.alternatives]
        estimators = (
            _drop_context(item.estimator, len(kept)) for item, kept in zip(estimator.alternatives, columns, strict=True)
        )
        return Cascade(tuple(map(Alternative, columns, estimators)))
    members = estimator.members if isinstance(estimator, Blend) else ()
    if not (members := tuple(member for member in members if member.feature_count <= feature_count)):
        raise ModelError("This model needs each pixel's neighbours. Give (bands, rows, columns) to predict_image.")
    return Blend(members)
