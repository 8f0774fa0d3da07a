"""The confidence calibration: its fit, its lookup and its storage."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from synthetic import BANDS, make_image, make_project, make_true_map, read_values, write_raster

import gee_lulc
from gee_lulc.core.samples import Fold, SampleTable
from gee_lulc.evaluation.calibration_fit import compute_training_fractions, fit_calibration
from gee_lulc.models.calibration import ConfidenceCalibration

PERCENTAGES = np.arange(101, dtype="uint8")


def fit_outcomes(is_correct, mapped, raw_percent, polygon_indices=None, polygon_sizes=None, **options):
    """Fit three classes. By default each sample is a polygon of one pixel."""
    polygon_indices = np.arange(len(mapped)) if polygon_indices is None else polygon_indices
    reference, zeros = np.where(is_correct, mapped, (mapped + 1) % 3), np.zeros(len(mapped))
    samples = SampleTable(zeros, zeros, reference, polygon_indices, polygon_indices, zeros, zeros)
    polygon_sizes = np.bincount(polygon_indices) if polygon_sizes is None else polygon_sizes
    return fit_calibration(samples, mapped, raw_percent, polygon_sizes, 3, **options)


def get_curve(calibration, class_index=0):
    return calibration.calibrate_confidence(np.full(101, class_index), PERCENTAGES).astype(int)


def simulate_predictions(seed, sample_count=20_000):
    rng = np.random.default_rng(seed)
    mapped, raw_percent = rng.integers(3, size=sample_count), rng.integers(34, 100, sample_count, "uint8")
    probabilities = expit(np.array([1.5, 0, -1])[mapped] + 2 * logit(raw_percent / 100))
    return rng.random(sample_count) < probabilities, mapped, raw_percent


def test_many_independent_samples_give_unregularised_logistic_regression():
    is_correct, mapped, raw_percent = simulate_predictions(0)
    calibration = fit_outcomes(is_correct, mapped, raw_percent)
    features = np.column_stack([logit(raw_percent / 100), np.eye(3)[mapped]])
    expected = LogisticRegression(C=1e9, fit_intercept=False).fit(features, is_correct).coef_[0]
    assert [calibration.slope, *calibration.intercepts] == pytest.approx(expected, abs=0.02)


def test_calibrated_confidence_matches_fraction_correct_on_new_samples():
    is_correct, mapped, raw_percent = simulate_predictions(1)
    calibrated = fit_outcomes(*simulate_predictions(0)).calibrate_confidence(mapped, raw_percent)
    raw_error, calibrated_error = (
        np.abs(np.subtract(*calibration_curve(is_correct, percent / 100, n_bins=8, strategy="quantile"))).max()
        for percent in (raw_percent, calibrated)
    )
    assert calibrated_error < 0.03 and raw_error > 0.1


def test_mapping_is_monotone_even_if_errors_have_higher_confidence():
    _, mapped, raw_percent = simulate_predictions(0)
    calibration = fit_outcomes(raw_percent < 60, mapped, raw_percent)
    assert calibration.slope == 0 and np.ptp(get_curve(calibration)) == 0


def test_slope_of_averaging_model_is_at_least_one():
    _, mapped, raw_percent = simulate_predictions(0, 2000)
    assert fit_outcomes(raw_percent < 60, mapped, raw_percent, kind="rf").slope == 1


def test_errors_are_discounted_by_training_fraction_of_their_class():
    indices = np.arange(6)
    samples = SampleTable(indices, indices, np.array([0, 0, 0, 0, 2, 2]), indices, indices, indices, indices)
    folds = [Fold(np.array([0, 4]), np.array([1, 5])), Fold(np.array([1, 2, 3]), np.array([0, 4]))]
    assert compute_training_fractions(samples, folds).tolist() == [0.25, 0.5, 0.75, 0]
    is_correct, mapped, raw_percent = np.arange(4000) % 2 == 0, np.zeros(4000, int), np.full(4000, 50)
    assert get_curve(fit_outcomes(is_correct, mapped, raw_percent, training_fractions=1 / 16))[50] == 80


def test_errors_of_one_class_do_not_lower_confidence_of_another():
    calibration = fit_outcomes(np.arange(1000) % 10 == 0, np.zeros(1000, int), np.full(1000, 50))
    assert get_curve(calibration)[50] == 10 and get_curve(calibration, 1)[50] == 50


def test_error_free_polygons_raise_confidence_with_their_count_but_never_to_100():
    mapped, raw_percent = np.zeros(3000, int), np.full(3000, 60, "uint8")
    few, many = (get_curve(fit_outcomes(True, mapped, raw_percent, np.arange(3000) % count)) for count in (2, 300))
    assert 60 < few[60] < 95 < many[60] and many.max() == 99
    assert (np.diff(few) >= 0).all()


def test_samples_are_weighted_by_polygon_size():
    polygon_indices = np.arange(4000) // 10
    is_large = np.arange(400) % 2 == 0
    calibration = fit_outcomes(
        is_large[polygon_indices], np.zeros(4000, int), np.full(4000, 50), polygon_indices, np.where(is_large, 40, 10)
    )
    assert get_curve(calibration)[50] == 80


def test_lookup_matches_formula():
    calibration = ConfidenceCalibration(1.5, (0.5, -1.0))
    for class_index, intercept in enumerate(calibration.intercepts):
        expected = np.minimum(100 * expit(intercept + 1.5 * logit(PERCENTAGES[1:100] / 100)), 99).round()
        assert np.array_equal(get_curve(calibration, class_index)[1:100], expected)


@pytest.mark.parametrize("model", [{}, {"majority": 3}, {"kind": "auto"}], ids=str)
def test_run_applies_stored_calibration_and_changes_no_class(site, model):
    noise = np.random.default_rng(0).integers(5000, size=make_image().shape, dtype="uint16")
    write_raster(site / "image.tif", make_image() + noise, BANDS)
    result = gee_lulc.run(make_project(site, model=model))
    gee_lulc.classify(result.output, site / "image.tif", site / "stored.tif")
    gee_lulc.classify(replace(result.model, calibration=None), site / "image.tif", site / "raw.tif")
    codes, confidence = read_values(result.classification), read_values(result.output / "confidence.tif")
    raw_percent = read_values(site / "raw_confidence.tif")
    assert np.array_equal(read_values(site / "raw.tif"), codes)
    assert np.array_equal(read_values(site / "stored_confidence.tif"), confidence)
    assert np.array_equal(result.model.calibration.calibrate_confidence(codes - 1, raw_percent), confidence)
    assert not np.array_equal(raw_percent, confidence)
    assert confidence.mean() / 100 == pytest.approx(np.mean(codes == make_true_map()), abs=0.1)


@pytest.mark.parametrize("change", [{"slope": -1}, {"slope": float("nan")}, {"intercepts": [0]}], ids=str)
def test_invalid_stored_calibration_raises(site, change):
    path = gee_lulc.run(make_project(site)).output / "model/model.json"
    description = json.loads(path.read_bytes())
    description["calibration"] |= change
    path.write_text(json.dumps(description))
    with pytest.raises(gee_lulc.LulcError, match=r"damaged.*calibration"):
        gee_lulc.load_model(path.parent)
