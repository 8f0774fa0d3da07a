"""Accuracy and areas from a stratified random sample, and the sample size that they require.

The estimators are Stehman's (2014), which hold for any strata and equal those of Olofsson and others (2014) where
the strata are the map's classes. Matrices have the reference in rows; undefined is NaN.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .confusion_matrix import ConfusionMatrix, divide_or_nan
from .stratified_interval import compute_ratio_interval

Z95 = 1.96
MIN_STRATUM_POINTS = 2  # needed to estimate a stratum's variance


@dataclass(frozen=True)
class Estimate:
    value: np.ndarray
    standard_error: np.ndarray
    interval: np.ndarray  # the 95% limits, on the last axis

    @property
    def ci95(self) -> np.ndarray:
        """The published half width. It undercovers for rare classes and can be 0, unlike `interval`."""
        return Z95 * self.standard_error


@dataclass(frozen=True)
class StratifiedSample:
    """Each point's stratum, reference class and map class, as indices. Every stratum needs a point."""

    strata: np.ndarray
    reference: np.ndarray
    mapped: np.ndarray
    class_count: int
    areas: np.ndarray  # of the strata, in any unit
    pixels: np.ndarray | float = np.inf  # in the strata, for the finite population correction
    is_stratified_by_map: bool = False  # whether each stratum lies within one class of the map

    @property
    def proportions(self) -> ConfusionMatrix:
        """The fraction of the total area in each cell."""
        return ConfusionMatrix.from_labels(self.reference, self.mapped, self.class_count, self._point_weights)

    @property
    def overall(self) -> Estimate:
        estimate = self._estimate_ratio((self.reference == self.mapped)[:, None])
        return Estimate(estimate.value[0], estimate.standard_error[0], estimate.interval[0])

    @property
    def area_fractions(self) -> Estimate:
        """Each class's true fraction of the area."""
        return self.estimate_fractions(self._encode_one_hot(self.reference))

    @property
    def producers(self) -> Estimate:
        can_omit = ~self._can_map_class if self.is_stratified_by_map else True
        correct = self._encode_one_hot(self.reference) & self._encode_one_hot(self.mapped)
        return self._estimate_ratio(correct, self._encode_one_hot(self.reference), self._can_map_class, can_omit)

    @property
    def consumers(self) -> Estimate:
        correct = self._encode_one_hot(self.reference) & self._encode_one_hot(self.mapped)
        return self._estimate_ratio(
            correct, self._encode_one_hot(self.mapped), self._can_map_class, self._can_map_class
        )

    def estimate_fractions(self, flags: np.ndarray) -> Estimate:
        """Estimate the fraction of the area where each column of `flags`, of shape (points, n), is True."""
        return self._estimate_ratio(flags)

    def estimate_difference(self, first: np.ndarray, second: np.ndarray) -> Estimate:
        """Estimate the area fractions of two mutually exclusive outcomes of each point, then `first` minus `second`.

        The difference's limits combine the distances to the two outcomes' own limits as standard errors combine, so
        they keep the asymmetry of a rare outcome (the method of variance estimates recovery).
        """
        parts = self.estimate_fractions(np.column_stack([first, second, first | second]))
        values, errors, limits = parts.value[:2], parts.standard_error[:2], parts.interval[:2]
        covariance = (parts.standard_error[2] ** 2 - errors @ errors) / 2
        # Where each stratum has one outcome, the standard errors are rounding error.
        correlation = np.clip(covariance / errors.prod(), -1, 0) if errors.min() > 1e-12 else 0
        first_margins, second_margins = abs(limits[0] - values[0]), abs(limits[1, ::-1] - values[1])
        margins = np.sqrt(first_margins**2 + second_margins**2 - 2 * correlation * first_margins * second_margins)
        difference = values[0] - values[1]
        return Estimate(
            np.append(values, difference),
            np.append(errors, np.sqrt(errors @ errors - 2 * correlation * errors.prod())),
            np.vstack([limits, (difference + margins * [-1, 1]).clip(-1, 1)]),
        )

    @cached_property
    def _can_map_class(self) -> np.ndarray:
        """Whether the map can show a class in a stratum, with shape (strata, classes)."""
        observed = self._count_by_stratum(self._encode_one_hot(self.mapped)) > 0
        return observed if self.is_stratified_by_map else np.ones_like(observed)

    @cached_property
    def _sample_sizes(self) -> np.ndarray:
        return np.bincount(self.strata, minlength=len(self.areas))

    @cached_property
    def _point_weights(self) -> np.ndarray:
        return (self.areas / self.areas.sum() / self._sample_sizes)[self.strata]

    def _encode_one_hot(self, class_indices: np.ndarray) -> np.ndarray:
        return class_indices[:, None] == np.arange(self.class_count)

    def _count_by_stratum(self, flags: np.ndarray) -> np.ndarray:
        return np.array([flags[self.strata == stratum].sum(axis=0) for stratum in range(len(self.areas))])

    def _estimate_ratio(
        self,
        numerator: np.ndarray,
        denominator: np.ndarray | None = None,
        can_succeed: np.ndarray | bool = True,
        can_fail: np.ndarray | bool = True,
    ) -> Estimate:
        """Estimate the area where `numerator` is True over that where `denominator` is, per column of (points, n).

        `can_succeed` and `can_fail`, of shape (strata, n), are True where `numerator` and `denominator & ~numerator`,
        respectively, are possible.
        """
        denominator = np.ones_like(numerator) if denominator is None else denominator
        denominator_total = self._point_weights @ denominator
        value = divide_or_nan(self._point_weights @ numerator, denominator_total)
        residuals = numerator - value * denominator
        variances = np.array([residuals[self.strata == stratum].var(axis=0) for stratum in range(len(self.areas))])
        unsampled_fractions = 1 - self._sample_sizes / self.pixels
        # A stratum's variance is undefined with one point, unless that point is the whole stratum.
        factors = (
            np.where(unsampled_fractions > 0, divide_or_nan(unsampled_fractions, self._sample_sizes - 1), 0)
            * (self.areas / self.areas.sum()) ** 2
        )
        standard_error = divide_or_nan(np.sqrt(factors @ variances), denominator_total)
        successes, failures = self._count_by_stratum(numerator), self._count_by_stratum(denominator & ~numerator)
        interval = compute_ratio_interval(successes, failures, self._sample_sizes, self.areas, can_succeed, can_fail)
        interval[np.isnan(standard_error)] = np.nan
        return Estimate(value, standard_error, interval)


def compute_disagreement(matrix: ConfusionMatrix) -> dict[str, np.ndarray]:
    """Return the components of each class's error as fractions of the map (Pontius and Millones 2011).

    A component's total is half its sum over classes. Allocation is exchange (pairwise swaps of two classes) plus shift.
    """
    fractions = ConfusionMatrix(matrix.counts / matrix.counts.sum())
    omission, commission = fractions.reference_totals - fractions.correct, fractions.map_totals - fractions.correct
    allocation = 2 * np.minimum(omission, commission)
    exchange = 2 * (np.minimum(fractions.counts, fractions.counts.T).sum(axis=0) - fractions.correct)
    return {
        "quantity": np.abs(omission - commission),
        "allocation": allocation,
        "exchange": exchange,
        "shift": (allocation - exchange).clip(0),
    }


def compute_sample_size(weights: np.ndarray, consumers: np.ndarray | float, standard_error: float) -> int:
    """Return the point count for a `standard_error` of overall accuracy.

    `weights` are the strata's area fractions, and `consumers` their expected consumer accuracies.
    """
    return int(np.ceil(((weights * np.sqrt(consumers * (1 - consumers))).sum() / standard_error) ** 2))


def allocate_points(size: int, weights: np.ndarray, min_count: int = 0, pixels: np.ndarray | None = None) -> np.ndarray:
    """Allocate `size` points in proportion to `weights`, with `min_count` or more per stratum, up to its `pixels`."""
    upper_bounds = np.full(len(weights), size) if pixels is None else pixels
    lower_bounds = np.minimum(min_count, upper_bounds)
    # The total grows linearly with the sampling rate, between the rates at which some stratum meets a limit.
    rates = np.sort(np.concatenate([lower_bounds / weights, upper_bounds / weights]))
    rate = np.interp(size, np.clip(rates[:, None] * weights, lower_bounds, upper_bounds).sum(axis=1), rates)
    quotas = np.clip(rate * weights, lower_bounds, upper_bounds)
    point_counts = np.floor(quotas).astype(int)
    point_counts[np.argsort(point_counts - quotas, kind="stable")[: round(quotas.sum()) - point_counts.sum()]] += 1
    return point_counts
