"""Accuracy metrics compared with scikit-learn and published tables, and the coverage of their intervals."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta
from sklearn import metrics
from synthetic import SHARED, make_image, make_polygons, make_project, make_square, needs_shared, write_raster

import gee_lulc
from gee_lulc.config.labels import TrainingSettings
from gee_lulc.core.samples import SampleTable
from gee_lulc.evaluation.confusion_matrix import ConfusionMatrix
from gee_lulc.evaluation.holdout import assess_holdout, compute_holdout_metrics
from gee_lulc.labels.legend_builder import build_legend
from gee_lulc.labels.splitting import split_samples


@given(st.integers(0, 999), st.integers(2, 7))
def test_metrics_match_scikit_learn(seed, class_count):
    rng = np.random.default_rng(seed)
    reference = np.concatenate([np.arange(class_count), rng.integers(class_count, size=30)])
    mapped = np.where(rng.random(len(reference)) < 0.5, reference, 0)
    matrix = ConfusionMatrix.from_labels(reference, mapped, class_count)
    assert np.array_equal(matrix.counts, metrics.confusion_matrix(reference, mapped))
    assert np.allclose(matrix.producers, metrics.recall_score(reference, mapped, average=None))
    assert np.allclose(
        matrix.consumers, metrics.precision_score(reference, mapped, average=None, zero_division=np.nan), equal_nan=True
    )
    assert matrix.macro_f1 == pytest.approx(metrics.f1_score(reference, mapped, average="macro"))
    assert matrix.kappa == pytest.approx(metrics.cohen_kappa_score(reference, mapped))


@needs_shared
@pytest.mark.parametrize("name", ["congalton_1991", "pontius_millones_wundram"])
def test_metrics_match_published_matrices(name):
    case = next(
        case for case in json.loads((SHARED / "facts/accuracy.json").read_text("utf-8"))["cases"] if case["id"] == name
    )
    matrix = ConfusionMatrix(np.array(case["inputs"]["counts"]).T)
    actual = {
        "overall": matrix.overall,
        "users": matrix.consumers,
        "producers": matrix.producers,
        "kappa": matrix.kappa,
    }
    for key in actual.keys() & case["recomputed"].keys() | {"overall"}:
        assert actual[key] == pytest.approx(case["recomputed"][key], rel=1e-8)


def test_intervals_cover_true_accuracy_with_clustered_errors():
    groups = np.repeat(np.arange(45), 20)
    samples = SampleTable(groups, groups, groups % 3, groups, groups, groups, groups[:, None])
    split, legend = split_samples(samples, TrainingSettings(), 10, 0), build_legend([1, 2, 3], [], {})[0]
    rng, covered_count = np.random.default_rng(0), 0
    for trial in range(100):
        is_correct = rng.random(len(groups)) < rng.beta(2, 0.5, 45)[groups]  # 80% on average
        mapped = np.where(is_correct, samples.class_indices, (samples.class_indices + 1) % 3)
        low, high = assess_holdout(samples, split, [mapped[fold.test] for fold in split.folds], legend, trial)[
            "overall_interval"
        ]
        covered_count += low <= 0.8 <= high
    assert 92 <= covered_count <= 99


@pytest.mark.parametrize(("polygon_count", "pixel_count"), [(8, 50), (30, 1)])
def test_error_free_class_gets_jeffreys_interval_on_polygon_count(polygon_count, pixel_count):
    groups = np.repeat(np.arange(2 * polygon_count), pixel_count)
    accuracy = compute_holdout_metrics(
        groups % 2, groups % 2, groups, groups, groups % 2, build_legend([1, 2], [], {})[0], 0
    )
    expected = [beta.ppf(0.025, polygon_count + 0.5, 0.5), 1]
    for key in ("producers_interval", "consumers_interval"):
        assert accuracy["classes"][0][key] == pytest.approx(expected, abs=0.04)


def test_failing_class_is_reported_first_despite_high_overall_accuracy(site):
    polygons = make_polygons()
    polygons.loc[len(polygons)] = ["orchard", make_square(55, 22, 2)]  # on forest
    polygons.loc[len(polygons)] = ["orchard", make_square(55, 42, 2)]  # on urban ground
    polygons.loc[len(polygons)] = ["glacier", make_square(900, 0)]
    polygons.set_crs(make_polygons().crs, allow_override=True).to_file(site / "polygons.gpkg")
    result = gee_lulc.run(make_project(site))
    orchard, glacier = result.accuracy["classes"][3:]
    assert result.accuracy["overall"] > 0.85
    assert (orchard["producers"], orchard["test_polygons"], glacier["producers"], glacier["f1"]) == (0, 2, None, None)
    assert repr(result).startswith("! orchard fails") and "! glacier gave no samples" in repr(result)
    report = result.report.read_text("utf-8")
    assert report.index("orchard fails") < report.index("overall accuracy")


@pytest.mark.parametrize("kind", ["rf", "cart"])
def test_polygon_split_prevents_spatial_leakage(site, kind):
    patches = np.random.default_rng(0).integers(500, 4000, (4, 10, 10)).repeat(6, 1).repeat(6, 2)
    write_raster(site / "image.tif", (patches + make_image() % 20).astype("uint16"), ["B2", "B3", "B4", "B8"])
    shapes = [make_square(6 * row + 1, 6 * column + 1) for row in range(10) for column in range(10)]
    type(make_polygons())({"class": [1, 2] * 50}, geometry=shapes, crs=make_polygons().crs).to_file(
        site / "polygons.gpkg"
    )
    accuracy = gee_lulc.run(make_project(site, model={"kind": kind, "trees": 10})).accuracy
    assert accuracy["overall"] < 0.65 and np.sum(accuracy["matrix"]) == 1600
    assert kind == "cart" or accuracy["pixel_split_overall"] > 0.95
