"""The likelihood that a pixel changed between two dates, by iteratively reweighted MAD (Nielsen, 2007).

Canonical correlation pairs the bands of the two dates, which may differ in number, gain and offset. The MAD variates
are the differences of the pairs. Here they are a mixture, fitted by expectation-maximisation, of two Student's t
distributions: a narrow one for stable ground, and a wide one for a second date that is unrelated to the first. With
the usual chi-squared weights the fit shrinks onto the most uniform ground, and all else appears changed.
"""

import math
from dataclasses import dataclass

import numpy as np

_DEGREES_OF_FREEDOM = 5
_ITERATION_COUNT = 15
_NOISE_VARIANCE = 1e-6  # of a logarithm; it keeps the fit defined for constant bands and identical dates
_CHANGE_FRACTION_LIMITS = (0.01, 0.5)


@dataclass(frozen=True)
class ChangeModel:
    """Its inputs are the bands of both dates, stacked on the first axis."""

    means: np.ndarray
    projection: np.ndarray  # to the MAD variates, which have unit scale on stable ground
    change_variances: np.ndarray  # of each variate, on changed ground
    change_fraction: float

    @classmethod
    def fit(cls, before: np.ndarray, after: np.ndarray) -> "ChangeModel":
        """Fit to the same pixels on two dates, each as (bands, pixels). Under half of them must have changed."""
        pixels = np.vstack([before, after], dtype=float)
        weights, change_fraction = np.ones(pixels.shape[1]), 0.2
        for _ in range(_ITERATION_COUNT):
            model = cls._fit_weighted(pixels, len(before), weights, change_fraction)
            log_ratios, distances = model._compare_components(model.projection @ (pixels - model.means[:, None]))
            is_stable = (1 - np.tanh((log_ratios + model.prior_log_odds) / 2)) / 2
            change_fraction = float(np.clip(1 - is_stable.mean(), *_CHANGE_FRACTION_LIMITS))
            weights = is_stable / (_DEGREES_OF_FREEDOM + distances)
        return model

    @property
    def prior_log_odds(self) -> float:
        return math.log(self.change_fraction / (1 - self.change_fraction))

    def compute_log_ratios(self, before: np.ndarray, after: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return the log likelihood ratio of change to stability, for two arrays of (bands, rows, columns).

        Dates are often misregistered by up to a pixel, which would make every sharp edge a change. A difference is
        therefore discounted as far as a shift towards a `valid` neighbour explains it, on both dates.
        """
        projection = self.projection.astype(before.dtype)
        terms = [
            np.tensordot(*pair, 1) for pair in zip(np.hsplit(projection, [len(before)]), (before, after), strict=True)
        ]
        variates = terms[0] + terms[1]
        variates -= (self.projection @ self.means).astype(before.dtype)[:, None, None]
        log_ratios = self._compare_components(variates)[0]
        rows, columns = np.nonzero((log_ratios > 0) & valid)
        variates = variates[:, rows, columns]
        explained = np.minimum(*(_explain_by_shift(variates, image, valid, rows, columns) for image in terms))
        log_ratios[rows, columns] = self._compare_components(variates * np.sqrt(1 - explained))[0].clip(0)
        return log_ratios

    def _compare_components(self, variates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log likelihood ratios, and the squared distances from stability."""
        precisions = np.array([np.ones(len(variates)), 1 / self.change_variances], variates.dtype)
        stable, changed = np.tensordot(precisions, np.square(variates), 1)
        exponent = (_DEGREES_OF_FREEDOM + len(variates)) / 2
        log_ratios = exponent * np.log((_DEGREES_OF_FREEDOM + stable) / (_DEGREES_OF_FREEDOM + changed))
        return log_ratios - float(np.log(self.change_variances).sum()) / 2, stable

    @classmethod
    def _fit_weighted(
        cls, pixels: np.ndarray, split: int, weights: np.ndarray, change_fraction: float
    ) -> "ChangeModel":
        """Fit the canonical correlation of the first `split` bands of `pixels` with the others."""
        covariance = np.cov(pixels, aweights=weights, ddof=0) + _NOISE_VARIANCE * np.eye(len(pixels))
        before_whitening, after_whitening = (
            np.linalg.inv(np.linalg.cholesky(block))
            for block in (covariance[:split, :split], covariance[split:, split:])
        )
        whitened = before_whitening @ covariance[:split, split:] @ after_whitening.T
        left, correlations, right = np.linalg.svd(whitened, full_matrices=False)
        differences = np.hstack([left.T @ before_whitening, -right @ after_whitening])
        projection = differences / np.sqrt(2 * (1 - correlations))[:, None]
        return cls(np.average(pixels, 1, weights), projection, 1 / (1 - correlations), change_fraction)


def _explain_by_shift(
    variates: np.ndarray, image: np.ndarray, valid: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the fraction of each pixel's squared `variates` that mixing it with a neighbour in `image` removes."""
    pixels, reductions = image[:, rows, columns], np.zeros(len(rows), image.dtype)
    for row_step, column_step in ((-1, 0), (1, 0), (0, -1), (0, 1)):
        neighbours = (rows + row_step).clip(0, len(valid) - 1), (columns + column_step).clip(0, valid.shape[1] - 1)
        steps = np.where(valid[neighbours], image[:, *neighbours] - pixels, 0)
        products, lengths = -(steps * variates).sum(axis=0), np.square(steps).sum(axis=0)
        fractions = (products / (lengths + 1e-9)).clip(0, 1)
        np.maximum(reductions, fractions * (2 * products - fractions * lengths), out=reductions)
    return np.minimum(reductions / np.square(variates).sum(axis=0), 1)
