"""Weighted means, variances and medians of grouped values, in forms that can be merged across tiles."""

from dataclasses import dataclass

import numpy as np

_TIE_TOLERANCE = 1e-5  # of a group's weight. Pixel areas vary by less within a zone


@dataclass(frozen=True)
class GroupedValues:
    groups: np.ndarray  # non-negative integers
    values: np.ndarray
    weights: np.ndarray  # positive

    @classmethod
    def concatenate(cls, parts: list["GroupedValues"]) -> "GroupedValues":
        return cls(
            *map(np.concatenate, zip(*((part.groups, part.values, part.weights) for part in parts), strict=True))
        )

    def select_rows(self, rows: np.ndarray) -> "GroupedValues":
        return GroupedValues(self.groups[rows], self.values[rows], self.weights[rows])

    def merge_runs(self) -> "GroupedValues":
        """Merge consecutive rows of equal group and value, which are common where a coarse raster is resampled."""
        is_start = np.append(True, (self.values[1:] != self.values[:-1]) | (self.groups[1:] != self.groups[:-1]))
        if np.count_nonzero(is_start) > 0.8 * len(self.values):
            return self
        starts = np.flatnonzero(is_start)
        return GroupedValues(self.groups[starts], self.values[starts], np.add.reduceat(self.weights, starts))

    def compute_moments(self, group_count: int) -> np.ndarray:
        """Return each group's weight, mean and weighted sum of squared deviations, with shape (3, `group_count`)."""
        weights = np.bincount(self.groups, self.weights, group_count)
        means = np.bincount(self.groups, self.weights * self.values, group_count) / np.where(weights > 0, weights, 1)
        deviations = self.values - means.take(self.groups)
        return np.array([weights, means, np.bincount(self.groups, self.weights * deviations**2, group_count)])

    def sort_by_value(self) -> "GroupedValues":
        is_radix_sorted = self.values.itemsize <= 2
        return self.select_rows(self.values.argsort(kind="stable" if is_radix_sorted else None))

    def compute_medians(self, group_count: int) -> np.ndarray:
        """Return each group's median, or NaN if it is empty. The rows must be sorted by value."""
        groups = np.flatnonzero(np.bincount(self.groups))
        levels = 0.5 + np.array([[-_TIE_TOLERANCE], [_TIE_TOLERANCE]])
        medians = np.full(group_count, np.nan)
        medians[groups] = self._select_quantiles(groups, levels).mean(axis=0, dtype=float)
        return medians

    def compress_groups(self, fraction: float, min_count: int) -> "GroupedValues":
        """Replace each group by equally weighted quantiles: `fraction` as many as its rows, and at least `min_count`.

        This moves any rank by at most 0.5 / `min_count` of the group. The rows must be sorted by value.
        """
        row_counts = np.bincount(self.groups)
        counts = np.maximum(min_count, (fraction * row_counts).astype(int))
        counts[counts >= row_counts] = 0  # kept unchanged
        groups = np.arange(len(counts)).repeat(counts)
        levels = (np.arange(len(groups)) - (counts.cumsum() - counts)[groups] + 0.5) / counts[groups]
        weights = np.bincount(self.groups, self.weights)[groups] / counts[groups]
        quantiles = GroupedValues(groups, self._select_quantiles(groups, levels), weights)
        return GroupedValues.concatenate([self.select_rows(counts[self.groups] == 0), quantiles])

    def _select_quantiles(self, groups: np.ndarray, levels: np.ndarray) -> np.ndarray:
        # NumPy's stable sort is a radix sort for 8 and 16 bits.
        order = self.groups.astype(np.min_scalar_type(self.groups.max(initial=0))).argsort(kind="stable")
        cumulative_weights = np.append(0, self.weights.take(order).cumsum())
        ends = (row_counts := np.bincount(self.groups)).cumsum()[groups]
        starts = ends - row_counts[groups]
        targets = (1 - levels) * cumulative_weights[starts] + levels * cumulative_weights[ends]
        return self.values[order[(np.searchsorted(cumulative_weights, targets) - 1).clip(starts, ends - 1)]]


def merge_moments(groups: np.ndarray, moments: np.ndarray, group_count: int) -> np.ndarray:
    """Merge the columns of `moments`, from `GroupedValues.compute_moments`, that have the same value in `groups`."""
    merged = GroupedValues(groups, moments[1], moments[0]).compute_moments(group_count)
    merged[2] += np.bincount(groups, moments[2], group_count)
    return merged
