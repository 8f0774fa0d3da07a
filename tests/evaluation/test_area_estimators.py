"""The estimators, compared with published examples and with a simulated map whose reference classes are known."""

import json

import numpy as np
import pytest
from synthetic import SHARED, needs_shared

from gee_lulc.evaluation.area_estimators import (
    StratifiedSample,
    allocate_points,
    compute_disagreement,
    compute_sample_size,
)
from gee_lulc.evaluation.confusion_matrix import ConfusionMatrix


def build_sample(inputs):
    classes = inputs["classes"]
    if "unit_stratum" in inputs:
        reference, mapped = (np.searchsorted(classes, inputs[key]) for key in ("unit_reference", "unit_map"))
        pixels = np.array(inputs["stratum_pixels"])
        return StratifiedSample(np.array(inputs["unit_stratum"]) - 1, reference, mapped, len(classes), pixels, pixels)
    counts = np.array(inputs["counts"])
    mapped, reference = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), len(classes))
    return StratifiedSample(mapped, reference, mapped, len(classes), np.array(inputs.get("mapped_area", counts.sum(1))))


def compute_metrics(inputs):
    """Return the metrics for `inputs`, keyed by the names that the published examples use."""
    if "target_overall_se" in inputs:
        weights = np.array(inputs["weights"])
        size = compute_sample_size(weights, np.array(inputs["anticipated_users"]), inputs["target_overall_se"])
        return {"n": size, "allocation_proportional": allocate_points(size, weights),
                "allocation_equal": allocate_points(size // 4 * 4, weights, size // 4),
                "allocation_100_per_rare_class": allocate_points(size, weights, 100)}  # fmt: skip
    sample = build_sample(inputs)
    matrix, total = sample.proportions, sample.areas.sum()
    metrics = {
        "proportions": matrix.counts.T,
        "kappa": matrix.kappa,
        "weights": matrix.map_totals,
        "n": len(sample.strata),
        "omission": matrix.reference_totals - matrix.correct,
        "commission": matrix.map_totals - matrix.correct,
        "disagreement": 1 - matrix.overall,
    }
    for name, values in compute_disagreement(matrix).items():
        metrics |= {name: values.sum() / 2, f"{name}_by_class": values}
    for name, estimate, scale in [
        ("overall", sample.overall, 1),
        ("users", sample.consumers, 1),
        ("producers", sample.producers, 1),
        ("area_proportion", sample.area_fractions, 1),
        ("area_pixels", sample.area_fractions, total),
        ("area", sample.area_fractions, total * inputs.get("hectares_per_pixel", 1)),
    ]:
        metrics |= {name: estimate.value * scale, f"{name}_se": estimate.standard_error * scale}
        metrics[f"{name}_ci95"] = estimate.ci95 * scale
    return metrics


@needs_shared
def test_estimators_match_published_examples():
    cases = json.loads((SHARED / "facts/accuracy.json").read_bytes())["cases"]
    not_reported = {"kappa_variance", "stratum_sd", "n_unrounded", "n_unrounded_finite_population"}
    assert cases
    for case in cases:
        metrics = compute_metrics(case["inputs"])
        for expected in case["expected"]:
            value = np.asarray(metrics[expected["quantity"]])
            value = value if expected.get("index") is None else value[tuple(np.atleast_1d(expected["index"]))]
            assert np.abs(value - expected["value"]).max() <= expected["tolerance"] + 1e-12, (case["id"], expected)
        for name in case["recomputed"].keys() - not_reported:
            np.testing.assert_allclose(metrics[name], case["recomputed"][name], 1e-8, 1e-12, err_msg=case["id"] + name)


@pytest.mark.parametrize("is_stratified_by_map", [True, False])
def test_standard_error_intervals_have_95_percent_coverage(is_stratified_by_map):
    rng = np.random.default_rng(0)
    reference = rng.choice(4, 200_000, p=[0.5, 0.3, 0.14, 0.06])
    mapped, alternative_map = (
        np.where(rng.random(reference.size) < 0.8, reference, rng.choice(4, reference.size)) for _ in range(2)
    )
    strata = mapped if is_stratified_by_map else alternative_map
    stratum_members, pixels = [np.flatnonzero(strata == stratum) for stratum in range(4)], np.bincount(strata)
    population = ConfusionMatrix.from_labels(reference, mapped, 4)
    true_values = np.hstack(
        [population.overall, population.reference_totals / reference.size, population.producers, population.consumers]
    )
    sizes, errors, half_widths = allocate_points(1000, pixels / reference.size, 50), [], []
    for _ in range(1000):
        indices = np.concatenate(
            [rng.choice(members, size, replace=False) for members, size in zip(stratum_members, sizes, strict=True)]
        )
        sample = StratifiedSample(strata[indices], reference[indices], mapped[indices], 4, pixels, pixels)
        estimates = [sample.overall, sample.area_fractions, sample.producers, sample.consumers]
        errors.append(np.hstack([estimate.value for estimate in estimates]) - true_values)
        half_widths.append(np.hstack([estimate.ci95 for estimate in estimates]))
    coverage = (np.abs(errors) <= half_widths).mean(axis=0)
    assert coverage.mean() == pytest.approx(0.95, abs=0.012)
    assert coverage[:5].min() > 0.93
    assert coverage.min() > 0.9  # a producer's accuracy estimated from a few omissions is skewed
    assert np.abs(np.mean(errors, axis=0)).max() < 0.005


def test_allocation_respects_minimum_and_pixel_counts():
    pixels = np.array([3, 200, 10_000, 30_000])
    assert allocate_points(453, pixels / pixels.sum(), 50, pixels).tolist() == [3, 50, 100, 300]
    assert allocate_points(10**6, pixels / pixels.sum(), 50, pixels).tolist() == pixels.tolist()


def test_single_point_stratum_has_no_interval_unless_fully_sampled():
    strata, reference, areas = np.array([0, 0, 1]), np.array([0, 1, 1]), np.array([99, 1])
    assert np.isnan(StratifiedSample(strata, reference, strata, 2, areas).overall.ci95)
    assert StratifiedSample(strata, reference, strata, 2, areas, areas).overall.ci95 > 0
