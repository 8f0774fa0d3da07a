"""The evidence of change and the choice of class sequences, against scikit-learn, SciPy and exhaustive search."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import multivariate_t
from sklearn.cross_decomposition import CCA

from gee_lulc.core.samples import SampleTable
from gee_lulc.models.series import reconciliation
from gee_lulc.models.series.change_model import ChangeModel
from gee_lulc.models.series.reconciliation import reconcile_classes
from gee_lulc.models.series.stable_samples import select_stable_samples

A, B, NO_DATA = [90, 10], [10, 90], [255, 255]


def make_dates(changed_fraction, after_band_count=6, seed=0):
    """Return two dates of a mixture of covers, with another gain and offset, and the mask of the changed pixels."""
    rng = np.random.default_rng(seed)
    ground = rng.normal(0, 1, (5, 6))[rng.integers(5, size=4000)].T + rng.normal(0, 0.3, (6, 4000))
    is_changed = rng.random(4000) < changed_fraction
    later = np.where(is_changed, rng.permutation(ground, axis=1), ground)
    after = (np.eye(6) + rng.normal(0, 0.2, (6, 6)))[:after_band_count] @ later + 3
    return ground + rng.normal(0, 0.03, ground.shape), after + rng.normal(0, 0.03, after.shape), is_changed


def compute_pixel_log_ratios(model, before, after):
    return model.compute_log_ratios(before[:, None], after[:, None], np.zeros((1, before.shape[1]), bool))[0]


def reconcile_pixel(percentages, log_ratio, flicker_spans=None):
    get_log_ratios = log_ratio if callable(log_ratio) else lambda *_: log_ratio
    classes, confidence = reconcile_classes(
        np.array(percentages, "uint8")[..., None], lambda *pair: np.array([get_log_ratios(*pair)]), flicker_spans
    )
    return [None if percent == 255 else index for index, percent in zip(classes[:, 0], confidence[:, 0], strict=True)]


def test_canonical_correlations_equal_scikit_learn():
    before, after, _ = make_dates(0.2, after_band_count=4)
    model = ChangeModel._fit_weighted(np.vstack([before, after]), 6, np.ones(4000), 0.2)
    scores = CCA(4, tol=1e-12, max_iter=5000).fit_transform(before.T, after.T)
    expected = [np.corrcoef(*pair)[0, 1] for pair in zip(scores[0].T, scores[1].T, strict=True)]
    np.testing.assert_allclose(1 - 1 / model.change_variances, expected, atol=1e-4)


def test_log_ratio_equals_scipy_densities():
    before, after, _ = make_dates(0.1)
    model = ChangeModel.fit(before, after)
    variates = (np.vstack([before, after]).T - model.means) @ model.projection.T
    changed, stable = (multivariate_t(shape=np.diag(scales), df=5) for scales in (model.change_variances, np.ones(6)))
    expected = changed.logpdf(variates) - stable.logpdf(variates)
    np.testing.assert_allclose(compute_pixel_log_ratios(model, before, after), expected, atol=1e-6)


@pytest.mark.parametrize(("changed_fraction", "after_band_count"), [(0, 6), (0.05, 6), (0.35, 6), (0.2, 4)])
def test_change_is_found_despite_gain_offset_and_other_bands(changed_fraction, after_band_count):
    before, after, is_changed = make_dates(changed_fraction, after_band_count)
    model = ChangeModel.fit(before, after)
    is_found = compute_pixel_log_ratios(model, before, after) + model.prior_log_odds > 0
    assert (is_found == is_changed).mean() > 0.99
    assert model.change_fraction == pytest.approx(changed_fraction, abs=0.03)


def test_identical_dates_and_constant_bands_show_no_change():
    before = np.vstack([make_dates(0)[0], np.ones((1, 4000))])
    assert (compute_pixel_log_ratios(ChangeModel.fit(before, before), before, before) < -5).all()


@pytest.mark.parametrize("axis", [1, 2])
def test_edge_that_moves_by_one_pixel_is_no_change(axis):
    before, after, _ = make_dates(0)
    model, covers = (
        ChangeModel.fit(before, after),
        np.array([0, np.linalg.norm(before.T - before[:, 0], axis=1).argmax()]),
    )
    for shift, expected in ((1, []), (3, [4, 5, 6])):
        images = [
            np.expand_dims(date[:, covers[(np.arange(12) >= edge) * 1]], axis)
            for date, edge in ((before, 4), (after, 4 + shift))
        ]
        log_ratios = model.compute_log_ratios(*images, np.ones(images[0].shape[1:], bool))
        assert np.flatnonzero(log_ratios > 12).tolist() == expected


def test_path_equals_exhaustive_search():
    rng = np.random.default_rng(0)
    percentages = (100 * rng.dirichlet(np.ones(3) / 2, (4, 300))).astype("uint8").transpose(0, 2, 1)
    costs = rng.uniform(0.1, 4, (4, 300))

    def compute_scores(path):
        likelihoods = np.log(np.take_along_axis(percentages, path[:, None], 1)[:, 0] + 2.0).sum(axis=0)
        return likelihoods - (costs[1:] * (path[1:] != path[:-1])).sum(axis=0)

    paths = (np.repeat(np.array(path)[:, None], 300, 1) for path in product(range(3), repeat=4))
    expected = np.max(list(map(compute_scores, paths)), axis=0)
    np.testing.assert_allclose(compute_scores(reconciliation._find_best_path(percentages, costs)), expected, atol=1e-4)


def test_change_needs_evidence_however_often_the_maps_repeat_it():
    assert reconcile_pixel([A, B], 20) == [0, 1]
    assert reconcile_pixel([A, [30, 70]], -5) == [0, 0]
    assert len(set(reconcile_pixel([A] * 20 + [B] * 20, -2))) == 1


def test_gradual_change_is_found_from_the_first_and_last_periods():
    assert (
        reconcile_pixel([[99, 1]] * 3 + [[1, 99]] * 3, lambda first, last: 5 * (last - first) - 10) == [0] * 3 + [1] * 3
    )


def test_flicker_is_removed_only_between_near_periods():
    all_spans = np.ones((5, 5), bool)
    assert reconcile_pixel([A, B, A, B, B], 20, all_spans) == [0, 0, 0, 1, 1]
    assert reconcile_pixel([A, B, B, A], 20, all_spans) == [0, 1, 1, 0]
    assert reconcile_pixel([A, NO_DATA, B, NO_DATA, A], 20, all_spans) == [0, None, 0, None, 0]
    assert reconcile_pixel([A, B, A], 20, ~all_spans) == reconcile_pixel([A, B, A], 20) == [0, 1, 0]


def test_evidence_spans_a_period_with_no_data():
    percentages = [A, NO_DATA, [20, 80], [20, 80]]
    assert reconcile_pixel(percentages, lambda *pair: 20 if pair == (0, 2) else -5) == [0, None, 1, 1]
    assert reconcile_pixel(percentages, lambda *pair: 20 if pair == (1, 2) else -5) == [1, None, 1, 1]


def test_confidence_is_the_mean_over_the_periods_that_share_the_class():
    percentages = np.array([[80, 20], NO_DATA, [60, 40], [10, 90], [0, 100]], "uint8")[..., None]
    assert reconcile_classes(percentages, lambda *_: np.array([20.0]))[1][:, 0].tolist() == [70, 255, 70, 95, 95]


def test_class_that_changed_everywhere_is_kept_only_if_it_resembles_no_other():
    classes, rng = np.repeat([0, 1, 2], 100), np.random.default_rng(0)
    noise, is_changed = rng.normal(0, 0.1, (300, 2)), classes == 2
    samples = SampleTable(classes, classes, classes, np.arange(300) // 10, np.arange(300) // 10, np.arange(300), noise)
    for spectrum, expected in (([5, 5], np.ones(300, bool)), ([0, 1], ~is_changed)):
        values = np.array([[0, 1], [1, 0], spectrum])[classes] + noise
        assert (select_stable_samples(replace(samples, values=values), is_changed) == expected).all()
