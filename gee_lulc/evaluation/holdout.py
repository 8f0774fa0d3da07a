"""Accuracy on the held-out samples and on an independent test set, with intervals from resampling whole polygons."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._utils.formatting import format_list
from ..core.layer import Layer
from ..core.legend import Legend
from ..core.samples import SampleTable
from ..labels.independent_set import IndependentSampler
from ..labels.splitting import Split
from .class_warnings import describe_confused_pairs, make_class_warnings, make_test_set_warnings
from .confusion_matrix import ConfusionMatrix, to_json_number

RESAMPLE_COUNT = 1000


def assess_holdout(
    samples: SampleTable, split: Split, predictions: list[np.ndarray], legend: Legend, seed: int
) -> dict[str, Any]:
    """Return most of accuracy.json. `predictions` holds each fold's predicted class indices for its test samples."""
    test_indices = np.concatenate([fold.test for fold in split.folds])
    reference, mapped = samples.class_indices[test_indices], np.concatenate(predictions)
    metrics = compute_holdout_metrics(
        reference,
        mapped,
        samples.group_ids[test_indices],
        split.unit_ids[test_indices],
        split.strata[test_indices],
        legend,
        seed,
    )
    for class_index, row in enumerate(metrics["classes"]):
        group_ids = samples.group_ids[samples.class_indices == class_index]
        row |= {
            "samples": len(group_ids),
            "polygons": len(np.unique(group_ids)),
            "divided": class_index in split.divided_classes,
        }
        row |= {"group": group} if (group := legend[class_index].group) else {}
    warnings = make_class_warnings(metrics["classes"], ConfusionMatrix(np.array(metrics["matrix"])))
    if split.untrained_classes:
        warnings.append(
            f"Some test samples of {format_list(legend[index].name for index in split.untrained_classes)} were scored "
            "by a model that lacked their class, because all its training samples overlapped the test samples' "
            "neighbourhoods "
            'or chips. Draw polygons further apart, or use a smaller chips.size or kind = "rf".'
        )
    if legend.has_groups:
        groups, indices = legend.merge_groups()
        divided, untrained = (
            [group for group in range(len(groups)) if np.isin(np.flatnonzero(indices == group), classes).all()]
            for classes in (split.divided_classes, split.untrained_classes)
        )
        metrics["groups"] = assess_holdout(
            replace(samples, class_indices=indices[samples.class_indices]),
            replace(split, divided_classes=divided, untrained_classes=untrained),
            [indices[array] for array in predictions],
            groups,
            seed,
        )
    return {"warnings": warnings, "rotations": len(split.folds), "samples_too_near": split.buffered_count} | metrics


def assess_test_set(sampler: IndependentSampler, classification: Layer, seed: int) -> dict[str, Any]:
    """Return `independent` of accuracy.json: the accuracy of the map `classification` on the pixels of `sampler`."""
    samples, mapped = sampler.read_mapped_samples(classification)
    group_ids, polygons = samples.group_ids, sampler.polygons

    def assess_level(legend: Legend, indices: np.ndarray) -> dict[str, Any]:
        reference, strata = indices[samples.class_indices], samples.class_indices
        metrics = compute_holdout_metrics(reference, indices[mapped], group_ids, group_ids, strata, legend, seed)
        for row in metrics["classes"]:
            row |= {"samples": row["test_samples"], "polygons": row["test_polygons"], "divided": False}
        return {
            "split": "independent",
            "pixel_split_overall": None,
            "agreement_with": polygons.sources,
            "warnings": make_test_set_warnings(metrics) + sampler.make_warnings(),
            "rotations": 1,
            "samples_too_near": sampler.overlap_count,
        } | metrics

    groups = {"groups": assess_level(*polygons.legend.merge_groups())} if polygons.legend.has_groups else {}
    return assess_level(polygons.legend, np.arange(len(polygons.legend))) | groups


def compute_holdout_metrics(
    reference: np.ndarray,
    mapped: np.ndarray,
    groups: np.ndarray,
    units: np.ndarray,
    strata: np.ndarray,
    legend: Legend,
    seed: int,
) -> dict[str, Any]:
    """Return accuracy metrics with 95% bootstrap intervals.

    Each array has one element per test sample: `reference` and `mapped` are class indices, `groups` is its polygon
    group, and `units` and `strata` are the unit and stratum in which the bootstrap resamples it.
    """
    mapped = mapped.astype(np.int64)
    matrix = ConfusionMatrix.from_labels(reference, mapped, len(legend))
    correct, reference_totals, map_totals = _compute_bootstrap_totals(
        reference, mapped, units, strata, len(legend), seed
    )
    unit_indices = np.unique(np.column_stack([strata, units]), axis=0, return_inverse=True)[1].ravel()
    prior_draws = np.random.default_rng([seed, 1]).gamma(0.5, size=RESAMPLE_COUNT)

    def compute_interval(is_included: np.ndarray, numerator: np.ndarray, denominator: np.ndarray) -> list[float] | None:
        if not is_included.any():
            return None
        # Resampling error-free polygons would give a zero-width interval at 100%. As in Jeffreys' interval, about half
        # a polygon is added, as incorrect for the lower limit and as correct for the upper limit.
        pseudo_counts = prior_draws * is_included.sum() / len(np.unique(unit_indices[is_included]))
        low, high = (
            np.percentile(numerator / (denominator + pseudo_counts), 2.5),
            np.percentile((numerator + pseudo_counts) / (denominator + pseudo_counts), 97.5),
        )
        return np.clip([low, high], 0, 1).tolist()

    classes = [
        {
            "code": map_class.code,
            "name": map_class.name,
            "producers": to_json_number(matrix.producers[index]),
            "consumers": to_json_number(matrix.consumers[index]),
            "f1": to_json_number(matrix.f1[index]),
            "test_samples": int(matrix.reference_totals[index]),
            "test_polygons": len(np.unique(groups[reference == index])),
            "producers_interval": compute_interval(reference == index, correct[:, index], reference_totals[:, index]),
            "consumers_interval": compute_interval(mapped == index, correct[:, index], map_totals[:, index]),
        }
        for index, map_class in enumerate(legend)
    ]
    return {
        "overall": to_json_number(matrix.overall),
        "overall_interval": compute_interval(
            np.ones(len(mapped), bool), correct.sum(axis=1), reference_totals.sum(axis=1)
        ),
        "balanced": to_json_number(np.nanmean(matrix.producers)),
        "kappa": to_json_number(matrix.kappa),
        "macro_f1": to_json_number(matrix.macro_f1),
        "matrix": matrix.counts.tolist(),
        "classes": classes,
        "confusions": describe_confused_pairs(matrix, legend),
    }


def compute_macro_metrics(accuracy: dict[str, Any]) -> dict[str, Any]:
    """Return means over the tested classes. Precision omits a class that is never mapped, as it is undefined."""
    tested_rows = [row for row in accuracy["classes"] if row["test_samples"]]
    precision, recall = (
        float(np.mean([row[key] for row in tested_rows if row[key] is not None])) for key in ("consumers", "producers")
    )
    return {"accuracy": accuracy["overall"], "precision": precision, "recall": recall, "f1": accuracy["macro_f1"]}


def _compute_bootstrap_totals(
    reference: np.ndarray, mapped: np.ndarray, units: np.ndarray, strata: np.ndarray, class_count: int, seed: int
) -> list[np.ndarray]:
    """Return the diagonal, row sums and column sums of each resampled matrix, each as (resamples, classes).

    Each stratum draws n − 1 of its n units and rescales them (Rao and Wu's bootstrap), since drawing n
    underestimates the variance of a class with few polygons.
    """
    rng = np.random.default_rng(seed)
    sums = np.zeros((RESAMPLE_COUNT, 3 * class_count))
    for stratum in np.unique(strata):
        in_stratum = strata == stratum
        _, unit_indices = np.unique(units[in_stratum], return_inverse=True)
        unit_count = unit_indices.max() + 1
        cells = [
            (reference[in_stratum], reference[in_stratum] == mapped[in_stratum]),
            (reference[in_stratum], None),
            (mapped[in_stratum], None),
        ]
        histograms = [
            np.bincount(unit_indices * class_count + column, weights, unit_count * class_count)
            for column, weights in cells
        ]
        unit_totals = np.hstack([histogram.reshape(unit_count, class_count) for histogram in histograms])
        # Points give thousands of units but few distinct rows of counts. Drawing those by frequency is equivalent.
        distinct_totals, frequencies = np.unique(unit_totals, axis=0, return_counts=True)
        draw_count = max(unit_count - 1, 1)
        sums += (
            rng.multinomial(draw_count, frequencies / unit_count, RESAMPLE_COUNT)
            * (unit_count / draw_count)
            @ distinct_totals
        )
    return np.split(sums, 3, axis=1)
