"""Coverage and width of the stratified intervals, on simulated maps whose error matrix is known."""

import numpy as np
import pytest
from scipy.special import fdtri
from scipy.stats import binom, binomtest

from gee_lulc.evaluation import stratified_interval
from gee_lulc.evaluation.area_estimators import StratifiedSample, allocate_points
from gee_lulc.evaluation.stratified_interval import compute_ratio_interval

REPLICATE_COUNT = 2000
METRICS = ("area", "producers", "consumers", "overall")


def compute_scipy_quantile(numerator_shapes, denominator_shapes):
    return fdtri(2 * numerator_shapes, 2 * denominator_shapes, 0.975)


def test_f_quantile_matches_scipy():
    shapes = np.reshape(np.meshgrid(*[[0.5, 1, 1.7, 10, 300, 1e5, 1e8]] * 2), (2, -1))
    np.testing.assert_allclose(stratified_interval._compute_f_quantile(*shapes), compute_scipy_quantile(*shapes), 1e-3)


def make_population(rng, class_count, rare_fraction, accuracy_range, is_stratified_by_map):
    """Return the stratum weights, and the probabilities of (reference, map) in each stratum."""
    weights = np.append(rng.dirichlet(np.full(class_count - 1, 2)) * (1 - rare_fraction), rare_fraction)
    accuracies = rng.uniform(*accuracy_range, class_count)
    errors = rng.dirichlet(np.ones(class_count), class_count) * weights * (1 - np.eye(class_count))
    reference = np.diag(accuracies) + errors * ((1 - accuracies) / errors.sum(axis=1))[:, None]
    probabilities = reference[:, :, None] * np.eye(class_count)[:, None, :]
    if not is_stratified_by_map:
        probabilities = 0.7 * probabilities + 0.3 * reference[:, :, None] * (0.9 * np.eye(class_count) + 0.1 * weights)
    return weights, probabilities


def count_outcomes(cells, index):
    """Return (successes, failures) for each of METRICS, from `cells` of shape (..., strata, reference, map)."""
    correct, total = cells[..., index, index], cells.sum(axis=(-2, -1))
    in_reference, in_map, agreement_count = (
        cells[..., index, :].sum(-1),
        cells[..., index].sum(-1),
        cells.trace(0, -2, -1),
    )
    return [(in_reference, total - in_reference), (correct, in_reference - correct), (correct, in_map - correct),
            (agreement_count, total - agreement_count)]  # fmt: skip


def simulate_class(cells, probabilities, weights, sizes, index, is_stratified_by_map):
    """Yield each metric's coverage, and its mean width relative to an interval of ±1.96 true standard errors."""
    is_class_stratum = (np.arange(len(weights)) == index)[:, None]
    possible = (
        [(), (is_class_stratum, ~is_class_stratum), (is_class_stratum, is_class_stratum), ()]
        if is_stratified_by_map
        else [()] * 4
    )
    for counts, rates, masks in zip(
        count_outcomes(cells, index), count_outcomes(probabilities, index), possible, strict=True
    ):
        true_value = rates[0] @ weights / (sum(rates) @ weights)
        lower, upper = compute_ratio_interval(counts[0].T, counts[1].T, sizes, weights, *masks).T
        with np.errstate(invalid="ignore"):
            estimates = counts[0] @ (weights / sizes) / (sum(counts) @ (weights / sizes))
        assert (lower < upper).all() and not ((estimates < lower - 1e-12) | (estimates > upper + 1e-12)).any()
        coverage = np.mean((lower <= true_value) & (true_value <= upper))
        yield coverage, np.mean(upper - lower) / (3.92 * np.nanstd(estimates))


@pytest.mark.parametrize("is_stratified_by_map", [True, False])
def test_intervals_cover_every_class_without_excess_width(is_stratified_by_map, monkeypatch):
    monkeypatch.setattr(stratified_interval, "_compute_f_quantile", compute_scipy_quantile)  # equal, and faster in bulk
    rng, results = np.random.default_rng(2027), []
    for accuracy_range in [(0.6, 0.8), (0.8, 0.95), (0.95, 0.995)]:
        for class_count, rare_fraction, size, min_size in [
            (3, 0.05, 150, 20),
            (4, 0.015, 1537, 50),
            (6, 0.005, 600, 50),
        ]:
            weights, probabilities = make_population(
                rng, class_count, rare_fraction, accuracy_range, is_stratified_by_map
            )
            sizes = np.maximum(allocate_points(size, weights), min_size)
            cells = rng.multinomial(sizes, probabilities.reshape(class_count, -1), (REPLICATE_COUNT, class_count))
            cells = cells.reshape(-1, *probabilities.shape)
            results += [
                list(simulate_class(cells, probabilities, weights, sizes, index, is_stratified_by_map))
                for index in range(class_count)
            ]
    coverages, widths = np.array(results).T
    for metric, coverage, width in zip(METRICS, coverages, widths, strict=True):
        print(f"{metric}: coverage {coverage.min():.1%} or more, mean {coverage.mean():.1%}; "
              f"median relative width {np.median(width):.2f}")  # fmt: skip
    assert coverages.min() >= 0.93
    assert np.median(widths, axis=1).max() < 1.3


@pytest.mark.parametrize(("success_count", "size"), [(0, 2), (2, 2), (1, 50), (49, 50), (400, 500), (3, 400_000)])
def test_single_stratum_matches_clopper_pearson(success_count, size):
    counts = np.array([[[success_count]], [[size - success_count]]])
    interval = compute_ratio_interval(*counts, np.array([size]), np.ones(1))[0]
    np.testing.assert_allclose(interval, binomtest(success_count, size).proportion_ci(), 1e-3)


def test_rare_class_is_covered_at_every_omission_rate():
    """Exact coverage for a class of 1.5% whose only errors are omissions in the one large stratum."""
    strata, areas, omission_counts = np.repeat([0, 1], [1500, 50]), np.array([0.985, 0.015]), np.arange(80)
    references = [strata | (np.arange(len(strata)) < count) for count in omission_counts]
    samples = [StratifiedSample(strata, labels, strata, 2, areas, is_stratified_by_map=True) for labels in references]
    omission_rates = np.linspace(0, 0.02, 2001)[:, None]
    probabilities, true_fractions = binom.pmf(omission_counts, 1500, omission_rates), 0.015 + 0.985 * omission_rates
    for metric, true_values in [("area_fractions", true_fractions), ("producers", 0.015 / true_fractions)]:
        lower, upper = np.transpose([getattr(sample, metric).interval[1] for sample in samples])
        coverage = (probabilities * ((lower <= true_values) & (true_values <= upper))).sum(axis=1)
        print(f"{metric}: lowest exact coverage {coverage.min():.1%}")
        assert coverage.min() >= 0.93
    np.testing.assert_allclose(samples[0].consumers.interval[1], binomtest(50, 50).proportion_ci(), 1e-3)
