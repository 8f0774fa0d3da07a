"""Fit the confidence calibration to held-out predictions, by regularised Platt scaling."""

from collections.abc import Sequence

import numpy as np

from ..core.samples import Fold, SampleTable
from ..models.calibration import ConfidenceCalibration, compute_log_odds

_GROUP_CORRELATION = 0.2  # assumed between the errors in one spatial group, which then counts as at most 5 samples
# Standard deviations of the Gaussian priors, which are centred on the identity mapping. The classes share no intercept:
# the errors of rare classes would lower the confidence of a dominant one that has few groups.
_SLOPE_PRIOR, _INTERCEPT_PRIOR = 1.0, 1.5
# Averaging pulls an ensemble's probabilities away from 0 and 1, so its slope is at least 1. A lower estimate comes from
# a few held-out polygons that are unlike all others, and does not carry over to the map.
_AVERAGING_KINDS = ("auto", "rf")


def compute_training_fractions(samples: SampleTable, folds: Sequence[Fold]) -> np.ndarray:
    """Return, for each test sample of `folds`, the fraction of its class's samples that its fold trained on."""
    classes, counts = samples.class_indices, np.bincount(samples.class_indices)
    fractions = (np.bincount(classes[fold.train], minlength=len(counts)) / counts.clip(1) for fold in folds)
    return np.concatenate([values[classes[fold.test]] for values, fold in zip(fractions, folds, strict=True)])


def fit_calibration(
    held_out: SampleTable,
    mapped: np.ndarray,
    raw_percent: np.ndarray,
    polygon_sizes: np.ndarray,
    class_count: int,
    kind: str = "",
    training_fractions: np.ndarray | float = 1.0,
) -> ConfidenceCalibration:
    """Return the maximum a posteriori calibration for the predicted class indices `mapped` of `held_out`.

    `polygon_sizes` are pixel counts, by polygon index. `training_fractions` are the held-out models' training samples
    relative to the final model's. A class that is mapped in few spatial groups stays near its raw confidence.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    is_correct = held_out.class_indices == mapped
    # The final model errs less often: the odds of an error are assumed to fall as 1 / sqrt(training samples).
    weights = _compute_sample_weights(held_out, mapped, polygon_sizes)
    weights *= np.where(is_correct, 1, np.sqrt(training_fractions))
    # Half a pseudo-sample of each outcome, as in Jeffreys' prior, so that error-free samples do not imply certainty.
    targets = (is_correct * weights.sum() + 0.5) / (weights.sum() + 1)
    raw_log_odds = compute_log_odds(raw_percent)
    prior_means = np.array([1.0, *[0] * class_count])
    prior_variances = np.square([_SLOPE_PRIOR, *[_INTERCEPT_PRIOR] * class_count])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = parameters[0] * raw_log_odds + parameters[1:][mapped]
        residuals, deviations = weights * (expit(log_odds) - targets), parameters - prior_means
        loss = weights @ (np.logaddexp(0, log_odds) - targets * log_odds) + (deviations**2 / prior_variances).sum() / 2
        gradient = [residuals @ raw_log_odds, *np.bincount(mapped, residuals, class_count)]
        return loss, gradient + deviations / prior_variances

    min_slope = 1 if kind in _AVERAGING_KINDS else 0  # a non-negative slope keeps the mapping monotone
    bounds = [(min_slope, None), *[(None, None)] * class_count]
    parameters = minimize(compute_loss_and_gradient, prior_means, jac=True, method="L-BFGS-B", bounds=bounds).x
    slope, *intercepts = parameters.round(3).tolist()  # rounded, because they are part of a cache key
    return ConfidenceCalibration(slope, tuple(intercepts))


def _compute_sample_weights(held_out: SampleTable, mapped: np.ndarray, polygon_sizes: np.ndarray) -> np.ndarray:
    """Return weights that represent the polygons' pixels, and sum to the effective number of independent samples."""
    # Sampling is even over polygons, which overrepresents the small ones, whose pixels are more often mixed.
    polygon_indices = held_out.polygon_indices
    weights = polygon_sizes[polygon_indices] / np.bincount(polygon_indices)[polygon_indices]
    # Each mapped class retains its sample count, or else a large class would determine the calibration of the others.
    weights *= np.bincount(mapped)[mapped] / np.bincount(mapped, weights)[mapped]
    group_sizes = np.unique(held_out.group_ids, return_counts=True)[1]
    effective_count = np.sum(group_sizes / (1 + _GROUP_CORRELATION * (group_sizes - 1)))  # by Kish's design effect
    return weights * effective_count / len(mapped)
