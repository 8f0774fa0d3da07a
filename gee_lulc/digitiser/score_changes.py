"""Compare two assessments: the change in each class's F1 score, with an interval from a paired bootstrap."""

from dataclasses import dataclass

import numpy as np
import shapely

from ..evaluation.class_warnings import MIN_POLYGON_COUNT
from ..evaluation.holdout import RESAMPLE_COUNT
from .preview_model import Assessment

_MIN_SIGNIFICANT_CHANGE = 0.02  # retraining with another seed can change an F1 score by this much


@dataclass(frozen=True)
class ScoreChange:
    difference: float
    low: float  # of the 95% interval
    high: float
    polygon_count: int  # the fewer of the two; with few, the bootstrap's interval is too narrow

    @property
    def is_significant(self) -> bool:
        is_large = abs(self.difference) >= _MIN_SIGNIFICANT_CHANGE and (self.low > 0 or self.high < 0)
        return is_large and self.polygon_count >= MIN_POLYGON_COUNT


def compare_assessments(before: Assessment | None, after: Assessment | None) -> dict[str, ScoreChange]:
    """Return the change of each class that both have tested, by name. Both must rest on the same kind of model."""
    if before is None or after is None or (before.basis == "quick") != (after.basis == "quick"):
        return {}
    counts_before, counts_after = map(_count_tested_polygons, (before, after))
    names = [name for name in counts_after if name in counts_before]
    # Polygons are paired by geometry, and resampled in the spatial groups of `after`.
    unit_indices: dict[bytes, int] = {}
    units: list[np.ndarray] = []
    for assessment in (after, before):
        samples, offset = assessment.samples, len(units) * len(after.polygons.shapes)
        keys = shapely.to_wkb(assessment.polygons.shapes)
        indices, first, inverse = np.unique(samples.polygon_indices, return_index=True, return_inverse=True)
        pairs = zip(keys[indices], samples.group_ids[first] + offset, strict=True)
        units.append(np.array([unit_indices.setdefault(key, group_id) for key, group_id in pairs])[inverse])
    unit_count = max(unit_indices.values()) + 1
    # A Bayesian bootstrap's weights are positive, so no resample lacks a class. The first row is the sample itself.
    weights = np.random.default_rng(0).standard_exponential((RESAMPLE_COUNT + 1, unit_count), np.float32)
    weights[0] = 1
    differences = _compute_f1(after, units[0], weights, names) - _compute_f1(before, units[1], weights, names)
    intervals = np.percentile(differences[1:], [2.5, 97.5], axis=0).T.tolist() if names else []
    return {
        name: ScoreChange(difference, low, high, min(counts_before[name], counts_after[name]))
        for name, difference, (low, high) in zip(names, differences[0].tolist(), intervals, strict=True)
    }


def _count_tested_polygons(assessment: Assessment) -> dict[str, int]:
    return {row["name"]: row["test_polygons"] for row in assessment.accuracy["classes"] if row["test_samples"]}


def _compute_f1(assessment: Assessment, units: np.ndarray, weights: np.ndarray, names: list[str]) -> np.ndarray:
    """Return (resamples, names). `units` holds each sample's column in `weights`."""
    is_tested, legend_names = assessment.predictions >= 0, [entry.name for entry in assessment.polygons.legend]
    reference, mapped, units = (
        values[is_tested] for values in (assessment.samples.class_indices, assessment.predictions, units)
    )
    correct, totals = np.zeros((2, weights.shape[1], len(legend_names)), np.float32)
    np.add.at(correct, (units, reference), 2 * (reference == mapped))
    np.add.at(totals, (units, reference), 1)
    np.add.at(totals, (units, mapped), 1)
    columns = list(map(legend_names.index, names))
    return (weights @ correct[:, columns]) / (weights @ totals[:, columns])
