"""Features, estimators and map filters, compared with independent reference implementations."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.svm import SVC
from synthetic import BANDS, SPECTRA, make_image, make_polygons, make_project, make_true_map, read_values, write_raster

import gee_lulc
from gee_lulc.config.model import ModelSettings
from gee_lulc.core.layer import ArrayLayer
from gee_lulc.core.samples import SampleTable
from gee_lulc.features.boundary_augmentation import add_mixed_pixels
from gee_lulc.features.feature_set import FeatureSet
from gee_lulc.geo.grid import Grid
from gee_lulc.labels.legend_builder import parse_legend
from gee_lulc.models.estimators.linear import LinearEstimator
from gee_lulc.models.estimators.linear_kernel import compute_scores
from gee_lulc.models.estimators.scaling import make_identity_scaling
from gee_lulc.models.estimators.svm import Svm
from gee_lulc.models.estimators.tree_ensemble import BoostedTrees
from gee_lulc.models.pixel.classifier import PixelClassifier
from gee_lulc.models.pixel.held_out import predict_held_out
from gee_lulc.models.pixel.smoothing import smooth_probabilities
from gee_lulc.models.pixel.training import EstimatorFitter
from gee_lulc.models.postprocessing import MapFilters
from gee_lulc.sensors.registry import identify_bands

ALL_FEATURES = FeatureSet(identify_bands(BANDS, 1e-4, -0.1), ("indices", "context"))


def make_blobs(class_count, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(600) % class_count
    return (rng.normal(0, 1.5, (class_count, 5))[labels] + rng.normal(size=(600, 5))).astype("float32"), labels


def test_features_match_scipy_reference():
    rng = np.random.default_rng(0)
    image, valid = rng.integers(1100, 5000, (4, 20, 20)).astype("uint16"), rng.random((20, 20)) > 0.2
    actual = dict(zip(ALL_FEATURES.names, ALL_FEATURES.compute_features(image, valid), strict=True))
    red, infrared = image[2:] / 1e4 - 0.1
    ndvi, interior_valid = np.where(valid, (infrared - red) / (infrared + red), np.nan), valid[2:-2, 2:-2]
    expected = {
        "NDVI": ndvi,
        "NDVI mean": ndimage.generic_filter(ndvi, np.nanmean, 5),
        "B8 texture": ndimage.generic_filter(np.where(valid, image[3], np.nan), np.nanstd, 5),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(
            actual[name][interior_valid], values[2:-2, 2:-2][interior_valid], rtol=1e-4, atol=1e-5
        )
    assert "NDBI" not in actual  # there is no B11


def test_mixed_features_match_real_boundary_features():
    image = np.empty((4, 5, 5), "uint16")
    image.T[:3], image.T[3:] = [1500, 1600, 1400, 4000], [2500, 2600, 2800, 3000]
    base_features, other_features, boundary_features = (
        ALL_FEATURES.compute_features(np.broadcast_to(window, image.shape), np.ones((5, 5), bool)).reshape(1, -1)
        for window in (image[:, :, :1], image[:, :, -1:], image)
    )
    np.testing.assert_allclose(
        ALL_FEATURES.mix_neighbourhood_features(base_features, other_features, np.array([0.4])),
        boundary_features,
        rtol=2e-3,
        atol=1e-3,
    )


@pytest.mark.parametrize("class_count", [2, 5])
def test_array_estimators_match_scikit_learn(class_count):
    (values, labels), test_values = make_blobs(class_count), make_blobs(class_count)[0][::-1] + 0.3
    booster = HistGradientBoostingClassifier(max_iter=15).fit(values, labels)
    probabilities = BoostedTrees.from_booster(booster, class_count).predict_proba(test_values)
    np.testing.assert_allclose(probabilities, booster.predict_proba(test_values), atol=1e-5)

    svm = Svm.fit(values, labels, class_count, 10, make_identity_scaling(5), np.full(5, 0.4))
    assert np.mean(svm.predict(test_values) == SVC(C=10, gamma=0.16).fit(values, labels).predict(test_values)) > 0.98

    indices = np.arange(len(labels))
    linear = LinearEstimator.fit(
        SampleTable(indices, indices, labels, indices, indices, indices, values), class_count, make_identity_scaling(5)
    )
    assert (
        np.mean(linear.predict(test_values) == LinearDiscriminantAnalysis().fit(values, labels).predict(test_values))
        > 0.99
    )


@pytest.mark.parametrize("kind", ["auto", "svm", "boosting", "lda"])
def test_map_is_identical_across_tile_sizes_and_after_reload(site, kind):
    image = make_image()
    image[:, 30:34, 10:14] = 0
    write_raster(site / "image.tif", image, BANDS, nodata=0)
    model = {"kind": kind, "features": ["indices", "context"]}
    untiled, tiled = (
        gee_lulc.run(make_project(site, output=site / str(size), model=model, compute={"tile_size": size}))
        for size in (2048, 34)
    )
    class_map = read_values(untiled.classification)[0]
    assert np.array_equal(class_map == 255, image[0] == 0) and np.mean(class_map == make_true_map()) > 0.9
    assert all(
        np.array_equal(read_values(untiled.output / name), read_values(tiled.output / name))
        for name in ("classification.tif", "confidence.tif")
    )
    assert np.array_equal(untiled.model.predict_image(image, 0), class_map)


def test_auto_uses_texture_without_erasing_narrow_features(site):
    image, rng = make_image(), np.random.default_rng(0)
    urban, forest = (np.array(SPECTRA[name])[:, None, None] for name in ("urban", "forest"))
    image[:, :, 20:40] = np.where(rng.random((60, 20)) < 0.5, urban, forest) + rng.normal(0, 25, (4, 60, 20))
    image[:, 57, :20] = image[:, 57, 40:]  # a road through the water, one pixel wide
    write_raster(site / "image.tif", image, BANDS)
    make_polygons(("water", "suburb", "urban")).to_file(site / "polygons.gpkg")
    baseline, auto = (
        gee_lulc.run(make_project(site, output=site / kind, model={"kind": kind, "trees": 50}))
        for kind in ("rf", "auto")
    )
    assert baseline.accuracy["macro_f1"] < 0.88 < 0.93 < auto.accuracy["macro_f1"]
    class_map = read_values(auto.classification)[0]
    assert (class_map[57, :18] != 1).all() and (class_map[[56, 58], :18] == 1).all()


def test_smoothing_matches_numpy_reference():
    rng = np.random.default_rng(0)
    probabilities, valid = rng.dirichlet([0.5] * 3, (9, 21)).astype("float32"), rng.random((9, 21)) > 0.2
    windows = np.lib.stride_tricks.sliding_window_view(probabilities, (5, 5), (0, 1))
    distances = ((windows - probabilities[2:-2, 2:-2, :, None, None]) ** 2).sum(axis=2)
    weights = np.lib.stride_tricks.sliding_window_view(valid, (5, 5)) / (1 + distances / 0.5**2) ** 2
    expected = np.einsum("rckyx,rcyx->krc", windows, weights) / weights.sum(axis=(2, 3))
    actual = smooth_probabilities(probabilities.transpose(2, 0, 1).copy(), valid)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_smoothing_removes_uncertain_speckle_and_keeps_confident_line():
    road = np.full((9, 9), 0.1, "float32")
    road[2], road[6, 4] = 0.8, 0.52
    road[5:, 2:7] = np.maximum(road[5:, 2:7], 0.3)
    is_road = smooth_probabilities(np.stack([1 - road, road]), np.ones((9, 9), bool)).argmax(axis=0)
    assert is_road[0].all() and not is_road[1:].any()


def test_mixed_pixels_are_balanced_and_dominated_by_their_class():
    indices, spectra = np.arange(400), np.array([[1400, 1700, 1400, 4500], [2400, 2500, 2400, 2900]], "float32")
    labels, valid = (indices < 40).astype(int), np.ones((5, 5), bool)
    pure = [ALL_FEATURES.compute_features(np.tile(item[:, None, None], (5, 5)), valid).ravel() for item in spectra]
    samples = SampleTable(indices, indices, labels, indices, indices, indices, np.array(pure)[labels])
    mixed = add_mixed_pixels(samples, ALL_FEATURES, 0)[np.arange(400, 700)]
    fractions = (mixed.values[:, 0] - 1400) / 1000  # of the second spectrum
    np.testing.assert_allclose(mixed.values[:, 3], 4500 - 1600 * fractions, rtol=1e-5)
    red, infrared = mixed.values[:, 2:4].T - 1000
    ndvi = mixed.values[:, ALL_FEATURES.names.index("NDVI")]
    np.testing.assert_allclose(ndvi, (infrared - red) / (infrared + red), rtol=1e-4)
    assert np.array_equal(fractions > 0.5, mixed.class_indices) and 0.4 < mixed.class_indices.mean() < 0.6
    assert 0.4 < np.mean((fractions > 0.14) & (fractions < 0.86)) < 0.6  # half of the pairs have two classes


def test_smoothed_held_out_predictions_equal_map():
    rng = np.random.default_rng(0)
    image = rng.integers(1100, 5000, (4, 30, 40)).astype("uint16") * (rng.random((30, 40)) > 0.1)
    layer, (rows, columns) = ArrayLayer(Grid.from_shape((30, 40)), ALL_FEATURES.bands, 0, image), np.nonzero(image[0])
    indices, labels = np.arange(len(rows)), rng.integers(3, size=len(rows))
    values = ALL_FEATURES.sample_layer(layer, rows, columns)
    samples = SampleTable(rows, columns, labels, indices, indices, indices, values)
    subsets = [samples[indices % 3 == remainder] for remainder in range(2)]
    legend = parse_legend([{"code": code, "name": str(code), "colour": "#000000"} for code in range(3)])
    fitter = EstimatorFitter(ModelSettings(trees=10), ALL_FEATURES, 3, 0)
    models = [
        PixelClassifier.from_estimator("auto", fitter.fit(subset).estimator, legend, ALL_FEATURES, layer.grid, subset)
        for subset in subsets[::-1]
    ]
    for actual, model, subset in zip(predict_held_out(models, layer, subsets), models, subsets, strict=True):
        assert model.is_smoothed and model.margin_pixels == ALL_FEATURES.radius  # which the split's buffer assumes
        assert np.array_equal(actual, model.predict_samples(layer, subset))


@given(seed=st.integers(0, 1000), majority=st.sampled_from([1, 3, 5]), patch=st.sampled_from([1, 4, 12]))
def test_filter_influence_is_bounded_by_margin_pixels(seed, majority, patch):
    rng, filters = np.random.default_rng(seed), MapFilters(majority, patch)
    classes, valid = rng.integers(3, size=(50, 50)), rng.random((50, 50)) > 0.1
    untiled, cropped = filters.apply_filters(classes, valid), filters.apply_filters(classes[:, :30], valid[:, :30])
    assert np.array_equal(untiled[:, : 30 - filters.margin_pixels], cropped[:, : 30 - filters.margin_pixels])
    assert np.array_equal(untiled != 255, valid)


def test_filters_remove_isolated_pixels_before_accuracy_assessment(site):
    image = make_image()
    image[:, 3::9, 24:30:3] = image[:, 3::9, 44:50:3]  # urban pixels in the forest, some inside its polygons
    write_raster(site / "image.tif", image, BANDS)
    baseline = gee_lulc.run(make_project(site))
    assert baseline.accuracy["overall"] < 1
    for model in ({"majority": 3}, {"min_mapping_unit": 0.03}):
        result = gee_lulc.run(make_project(site, model=model))
        assert result.accuracy["overall"] == 1 and np.array_equal(
            read_values(result.classification)[0], make_true_map()
        )


@pytest.mark.parametrize("kind", ["auto", "rf", "svm"])
def test_fitting_memory_does_not_scale_with_nodes_times_classes(kind):
    rng, indices = np.random.default_rng(0), np.arange(2000)
    values = (rng.uniform(200, 4000, (200, 4))[indices % 200] + rng.normal(0, 300, (2000, 4))).astype("float32")
    samples = SampleTable(indices, indices, indices % 200, indices, indices, indices, values)
    fitter = EstimatorFitter(
        ModelSettings(kind=kind, trees=40), FeatureSet(identify_bands(["B2", "B3", "B4", "B8"], 1e-4, 0)), 200, 0
    )
    tracemalloc.start()
    fitter.fit(samples)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60e6  # dense arrays take 100 MB or more


def test_linear_scores_match_numpy_at_any_magnitude():
    values = np.array(
        [np.geomspace(1e-6, 1e30, 700), np.linspace(-50, 12_000, 700), np.linspace(-9, 9, 700)], "float32"
    )
    scaling = np.array([[1, 1e-4, 1], [0, -0.1, 0], [1e-9, 0.005, 0]], "float32")
    weights = np.vstack([np.eye(3), np.random.default_rng(0).normal(size=(2, 3))])
    exact = values.astype(float)
    exact[:2] = np.log((exact[:2] * scaling[0, :2, None] + scaling[1, :2, None]).clip(0) + scaling[2, :2, None])
    scores = compute_scores(values, scaling, weights)
    np.testing.assert_allclose(scores, weights @ exact, rtol=1e-6, atol=2e-6)
    assert np.array_equal(scores[:, 3:14], compute_scores(values[:, 3:14].copy(), scaling, weights))
