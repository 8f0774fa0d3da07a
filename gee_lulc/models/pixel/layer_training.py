"""Fit a pixel model whose features may include layers, which can have gaps or be useless."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...core.bands import OTHER_BANDS
from ...core.samples import SampleTable
from ...labels.splitting import make_inner_folds
from ..estimators.cascade import Alternative, Cascade
from .training import EstimatorFitter, FitResult, compute_balanced_weights


def fit_estimator(fitter: EstimatorFitter, samples: SampleTable, with_details: bool = False) -> FitResult:
    """Fit the model. With layers, also fit one without each of them and one with none, which classify their gaps."""
    if not (names := fitter.features.layer_names):
        return fitter.fit(samples, with_details)
    is_present = {name: np.isfinite(samples.values[:, _get_columns(fitter, name)]).all(axis=1) for name in names}
    names = [name for name in names if is_present[name].any()]
    samples = _fill_gaps(fitter, samples, {name: is_present[name] for name in names})
    probabilities: dict[tuple[str, ...], np.ndarray] = {}
    # The image's own bands, such as thermal ones, are few, and the test for a gain would often reject useful ones.
    tested_names = [name for name in names if name != OTHER_BANDS and fitter.settings.model_name == "auto"]
    if tested_names and (folds := make_inner_folds(samples, fitter.seed, fitter.features.radius)):
        for subset in [(), *((name,) for name in tested_names)]:
            subset_fitter, _, subset_samples = _select_layers(fitter, samples, subset)
            probabilities[subset] = subset_fitter.cross_validate_members(subset_samples, folds)
        test_indices = np.concatenate([fold.test for fold in folds])
        names = [
            name
            for name in names
            if name not in tested_names
            or _is_improved(
                probabilities[()], probabilities[name,], samples[test_indices], is_present[name][test_indices]
            )
        ]
    subsets = [tuple(names), *(tuple(other for other in names if other != name) for name in reversed(names)), ()]
    alternatives, details = list[Alternative](), dict[str, Any]()
    for subset in dict.fromkeys(subsets):
        is_complete = np.all([np.ones(len(samples), bool), *(is_present[name] for name in subset)], axis=0)
        subset_fitter, columns, subset_samples = _select_layers(fitter, _drop_filled(samples, is_complete), subset)
        if subset in probabilities and len(subset_samples) == len(samples):
            fit = subset_fitter.fit_blend(subset_samples, probabilities[subset])
        else:
            fit = subset_fitter.fit(subset_samples, with_details and not alternatives)
        details = details or fit.details | {"layers": names, "features": subset_fitter.features.names}
        alternatives.append(Alternative(columns, fit.estimator))
    return FitResult(Cascade(tuple(alternatives)), details)


def _is_improved(before: np.ndarray, after: np.ndarray, held_out: SampleTable, has_value: np.ndarray) -> bool:
    """Return whether the Brier score of the members' mean probabilities falls by more than its standard error."""
    expected = np.eye(before.shape[2])[held_out.class_indices]
    error_before, error_after = (((values.mean(axis=0) - expected) ** 2).sum(axis=1) for values in (before, after))
    gains, weights = (error_before - error_after) * has_value, compute_balanced_weights(held_out)
    _, groups = np.unique(held_out.group_ids, return_inverse=True)
    standard_error = np.linalg.norm(np.bincount(groups, weights * (gains - weights @ gains)))
    return bool(weights @ gains > standard_error)


def _fill_gaps(fitter: EstimatorFitter, samples: SampleTable, is_present: dict[str, np.ndarray]) -> SampleTable:
    """Fill each gap from a random sample. Unlike a mean, that value does not mark a class."""
    values, rng = samples.values.copy(), np.random.default_rng(fitter.seed)
    for name, has_value in is_present.items():
        donors, columns = rng.choice(np.flatnonzero(has_value), (~has_value).sum()), _get_columns(fitter, name)
        values[np.ix_(~has_value, columns)] = values[np.ix_(donors, columns)]
    return replace(samples, values=values)


def _drop_filled(samples: SampleTable, is_complete: np.ndarray) -> SampleTable:
    """Drop the samples whose gaps were filled, which are noise, except of a class that would lose over half."""
    counts = np.bincount(samples.class_indices)
    needs_filled = 2 * np.bincount(samples.class_indices, is_complete) < counts
    return samples[is_complete | needs_filled[samples.class_indices]]


def _get_columns(fitter: EstimatorFitter, name: str) -> np.ndarray:
    return np.flatnonzero([spec.layer == name for spec in fitter.features.specs])


def _select_layers(
    fitter: EstimatorFitter, samples: SampleTable, names: tuple[str, ...]
) -> tuple[EstimatorFitter, np.ndarray, SampleTable]:
    """Return the fitter, the feature columns and the samples of a model with only the layers `names`."""
    features = fitter.features.select_layers(names)
    columns = fitter.features.get_columns(features)
    return replace(fitter, features=features), columns, replace(samples, values=samples.values.take(columns, axis=1))
