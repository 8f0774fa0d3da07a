"""Suggest patches to label: homogeneous, spatially dispersed, and uncertain to the model or unlike any sample."""

from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from ..config.model import ModelSettings
from ..core.layer import Layer
from ..core.samples import SampleTable
from ..features.feature_set import CONTEXT_RADIUS, FeatureSet
from ..geo.grid import LONLAT, reproject_geometry
from ..labels.sampling import make_pixel_squares
from ..labels.training_polygons import TrainingPolygons
from ..models.estimators.scaling import apply_scaling, make_log_scaling
from ..models.pixel.layer_training import fit_estimator
from ..models.pixel.training import EstimatorFitter
from ..sources.composite import Composite
from .sample_diagnostics import SampleDiagnostics

_PATCH_COUNT = 30_000  # approximate size of the regular grid of candidates
_TEXTURE_QUANTILE = 0.6  # the fraction of each mapped class's patches, least textured first, to keep


def suggest_patches(
    layer: Layer, composite: Composite, samples: SampleTable, polygons: TrainingPolygons, count: int, seed: int
) -> list[dict[str, Any]]:
    """Return up to `count` GeoJSON features, in descending priority according to the default model."""
    settings = ModelSettings()
    features = FeatureSet(layer.bands, settings.feature_kinds)
    samples = replace(samples, values=features.sample_layer(layer, samples.rows, samples.columns))
    grid, patch_size = composite.grid, 2 * CONTEXT_RADIUS + 1
    step = max(patch_size, round((grid.width * grid.height / _PATCH_COUNT) ** 0.5))
    rows, columns = (
        axis.ravel() for axis in np.mgrid[CONTEXT_RADIUS : grid.height : step, CONTEXT_RADIUS : grid.width : step]
    )
    values = features.sample_layer(layer, rows, columns)
    squares = make_pixel_squares(grid, rows, columns, patch_size)
    is_available = np.isfinite(values).any(axis=1)
    is_available[
        shapely.STRtree(squares).query(grid.reproject_geometry(polygons.shapes, polygons.crs), "intersects")[1]
    ] = False
    if not is_available.any():
        return []
    values, squares, coordinates = (
        values[is_available],
        squares[is_available],
        np.column_stack([rows, columns])[is_available],
    )

    probabilities = fit_estimator(
        EstimatorFitter(settings, features, len(polygons.legend), seed), samples
    ).estimator.predict_proba(values)
    diagnostics = SampleDiagnostics(samples, polygons, composite)
    # Texture is ranked within each predicted class, since it differs by class. Novel patches form their own group, -1.
    textures = apply_scaling(values.T, make_log_scaling(features, len(features.names)))[
        -len(features.textured_indices) :
    ]
    mean_texture, predictions = textures.mean(axis=0), probabilities.argmax(axis=1)
    is_homogeneous = np.zeros(len(values), bool)
    group_ids = np.where(diagnostics.compute_novelty(values) > 1, -1, predictions)
    for group_id in np.unique(group_ids):
        in_group = group_ids == group_id
        is_homogeneous[in_group] = mean_texture[in_group] <= np.quantile(mean_texture[in_group], _TEXTURE_QUANTILE)
    candidates = np.flatnonzero(is_homogeneous)
    spacing = max(2 * patch_size, 0.25 * (grid.width * grid.height / count) ** 0.5)
    selections = rank_patches(
        diagnostics, values[candidates], probabilities[candidates], coordinates[candidates], count, spacing
    )
    return [
        {
            "type": "Feature",
            "properties": {
                "rank": rank,
                "class": None,
                "guess": polygons.legend[predictions[candidates[index]]].name,
                "uncertainty": round(uncertainty, 3),
                "novelty": round(novelty, 3),
            },
            "geometry": reproject_geometry(squares[candidates[index]], grid.crs, LONLAT).__geo_interface__,
        }
        for rank, (index, uncertainty, novelty) in enumerate(selections, 1)
    ]


def rank_patches(
    diagnostics: SampleDiagnostics,
    values: np.ndarray,
    probabilities: np.ndarray,
    coordinates: np.ndarray,
    count: int,
    spacing: float,
) -> list[tuple[int, float, float]]:
    """Select up to `count` patches greedily, and return the index, uncertainty and novelty of each.

    Each selection lowers the score of spectrally similar patches, and excludes those within `spacing` pixels of its
    `coordinates` (row, column).
    """
    second_probability, top_probability = np.sort(probabilities, axis=1)[:, -2:].T
    uncertainty = 1 - (top_probability - second_probability)
    novelty = diagnostics.compute_novelty(values)
    scores = uncertainty + 0.5 * novelty.clip(0, 2) + 1e-6
    spectra = diagnostics.to_log_spectra(values) / diagnostics.spectra.std(axis=0).clip(1e-6)
    selections: list[tuple[int, float, float]] = []
    while len(selections) < count and scores.max() > 0:
        index = int(scores.argmax())
        selections.append((index, float(uncertainty[index]), float(novelty[index])))
        scores *= 1 - 0.9 * np.exp(-((spectra - spectra[index]) ** 2).mean(axis=1) / 0.25)
        scores[np.hypot(*(coordinates - coordinates[index]).T) <= spacing] = 0
    return selections
