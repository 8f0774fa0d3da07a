"""`training.test_polygons`, compared with scikit-learn's metrics on the delivered raster."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
from rasterio.features import rasterize
from sklearn import metrics
from synthetic import (
    BANDS,
    CRS,
    SITES,
    SPECTRA,
    make_image,
    make_polygons,
    make_project,
    make_square,
    needs_shared,
    write_raster,
)

import gee_lulc
from gee_lulc.engines.local.engine import LocalEngine
from gee_lulc.models.classifier import Classifier
from gee_lulc.models.pixel.training import EstimatorFitter

CODES = {"water": 1, "forest": 2, "urban": 3}


def make_test_polygons(labels=tuple(SPECTRA)):
    """Return five squares of 25 pixels in each stripe, beside the training polygons."""
    shapes = [make_square(3 + 11 * step, 20 * stripe + 14, 5) for stripe in range(3) for step in range(5)]
    return gpd.GeoDataFrame({"class": np.repeat(labels, 5)}, geometry=shapes, crs=CRS)


def append_shapes(polygons, *features):
    return pd.concat([polygons, gpd.GeoDataFrame(features, columns=["class", "geometry"], crs=CRS)], ignore_index=True)


def run_with_test_set(site, test_polygons, **settings):
    test_polygons.to_file(site / "test.gpkg")
    return gee_lulc.run(make_project(site, training={"test_polygons": site / "test.gpkg"}, **settings))


def assert_matches_raster(result, shapes, codes):
    with rasterio.open(result.classification) as file:
        reference = rasterize(zip(shapes.to_crs(file.crs), codes, strict=True), file.shape, transform=file.transform)
        labels = reference[reference > 0], file.read(1)[reference > 0]
    independent = result.accuracy["independent"]
    assert independent["matrix"] == metrics.confusion_matrix(*labels).tolist()
    assert independent["overall"] == pytest.approx(metrics.accuracy_score(*labels))
    assert independent["balanced"] == pytest.approx(metrics.balanced_accuracy_score(*labels))
    assert independent["kappa"] == pytest.approx(metrics.cohen_kappa_score(*labels))
    assert independent["macro_f1"] == pytest.approx(metrics.f1_score(*labels, average="macro"))


@pytest.fixture
def noisy_site(site):
    noise = np.random.default_rng(0).integers(5000, size=make_image().shape, dtype="uint16")
    write_raster(site / "image.tif", make_image() + noise, BANDS)
    return site


@pytest.mark.parametrize("model", [{}, {"majority": 3}], ids=str)
def test_delivered_map_is_scored_and_shown_first(noisy_site, model):
    polygons = make_test_polygons().to_crs(4326)
    result = gee_lulc.run(make_project(noisy_site, training={"test_polygons": polygons}, model=model))
    assert_matches_raster(result, polygons.geometry, polygons["class"].map(CODES))
    independent = result.accuracy["independent"]
    assert independent.keys() == result.accuracy.keys() - {"independent"}
    assert independent["classes"][0].keys() == result.accuracy["classes"][0].keys()
    assert independent["overall_interval"][0] < independent["overall"] < independent["overall_interval"][1] < 1
    assert [row["test_polygons"] for row in independent["classes"]] == [5, 5, 5]
    for text in (repr(result), result.report.read_text("utf-8"), result._repr_html_()):
        assert text.index("on the independent test set") < text.index("on held-out polygons")


def test_chip_model_is_scored_and_calibrated(tmp_path):
    write_raster(tmp_path / "image.tif", make_image(size=90), BANDS)
    squares = [make_square(2 + 24 * row, 30 * stripe + 13, 2) for stripe in range(3) for row in range(4)]
    make_polygons(per_class=4).set_geometry(squares, crs=CRS).to_file(tmp_path / "polygons.gpkg")
    polygons = make_test_polygons()
    polygons.geometry = [make_square(3 + 17 * step, 30 * stripe + 20) for stripe in range(3) for step in range(5)]
    result = run_with_test_set(tmp_path, polygons, model={"kind": "glcm-svm"}, chips={"size": 16})
    assert_matches_raster(result, polygons.geometry, polygons["class"].map(CODES))
    assert result.model.calibration.is_valid(3)


def test_test_set_changes_only_outputs(site, monkeypatch):
    expected = gee_lulc.run(make_project(site)).accuracy
    monkeypatch.delattr(EstimatorFitter, "fit")
    monkeypatch.setattr(Classifier, "predict_tile", None)
    accuracy = run_with_test_set(site, make_test_polygons()).accuracy
    assert accuracy.pop("independent")["overall"] == 1 and accuracy == expected
    assert run_with_test_set(site, make_test_polygons()).reused
    relabelled = run_with_test_set(site, make_test_polygons(["water", "urban", "forest"])).accuracy["independent"]
    assert (
        relabelled["overall"] == pytest.approx(1 / 3) and "On the test set, forest fails" in relabelled["warnings"][0]
    )


def test_excluded_pixels_and_polygons_are_reported(site):
    image = make_image()
    image[:, 3:8, 14:19], image[:, 14, 14:19] = 0, 0  # all of feature 1, and a row of feature 2
    write_raster(site / "image.tif", image, BANDS, nodata=0)
    polygons = append_shapes(
        make_test_polygons()[:10],
        ("water", make_square(0, 1)),  # 4 pixels are in a training polygon
        ("forest", make_square(2, 23)),  # a training polygon
        ("forest", make_square(500, 500)),
        ("sand", make_square(56, 50)),
    )
    result = run_with_test_set(site, polygons)
    independent = result.accuracy["independent"]
    assert independent["samples_too_near"] == 4 + 16
    assert [row["test_samples"] for row in independent["classes"]] == [125 - 30 + 12, 125, 0]
    assert {record["polygon"]: record["reason"] for record in result.record["unused_test_polygons"]} == {
        "test.gpkg feature 1": "its pixels are unmapped",
        "test.gpkg feature 12": "its pixels are in training polygons",
        "test.gpkg feature 13": "it lies outside the imagery",
        "test.gpkg feature 14": "its class is not in the training set",
    }
    for expected in (
        "The test set has 'sand', which the training set lacks",
        "The test set has no usable pixel of urban",
        "20 test pixels not scored (in training polygons), in test.gpkg feature 11, test.gpkg feature 12.",
        "30 test pixels not scored (unmapped), in test.gpkg feature 1, test.gpkg feature 2.",
        "1 test polygon not scored (it lies outside the imagery): test.gpkg feature 13.",
    ):
        assert expected in repr(result)
    assert "4 test polygons gave no samples" in result.report.read_text("utf-8")


def test_pixel_of_training_point_is_excluded(site):
    append_shapes(make_polygons(), ("water", make_square(3, 14, 0.2).centroid)).to_file(site / "polygons.gpkg")
    independent = run_with_test_set(site, make_test_polygons()[:5]).accuracy["independent"]
    assert independent["samples_too_near"] == 1 and np.sum(independent["matrix"]) == 124


@pytest.mark.parametrize(
    ("training_fields", "test_fields", "classes"),
    [
        ({"class": list(SPECTRA)}, {"class": ["Water", "FOREST", "urban."]}, []),
        ({"class": list(SPECTRA)}, {"class": [7, 8, 9]}, [{"code": 7 + i, "name": n} for i, n in enumerate(SPECTRA)]),
        ({"class": [1, 2, 3], "name": list(SPECTRA)}, {"class": [1, 2, 3]}, []),
        ({"class": [1, 2, 3], "name": list(SPECTRA)}, {"class": list(SPECTRA)}, []),
        ({"class": [1, 2, 3], "name": list(SPECTRA)}, {"class": [3, 1, 2], "name": list(SPECTRA)}, []),
        ({"class": [1, 2, 3]}, {"class": [1, 2, 3], "name": list(SPECTRA)}, []),
    ],
)
def test_classes_match_training_legend(site, training_fields, test_fields, classes):
    make_polygons().assign(**{key: np.repeat(values, 6) for key, values in training_fields.items()}).to_file(
        site / "polygons.gpkg"
    )
    polygons = make_test_polygons().assign(**{key: np.repeat(values, 5) for key, values in test_fields.items()})
    independent = run_with_test_set(site, polygons, classes=classes).accuracy["independent"]
    assert independent["matrix"] == (125 * np.eye(3)).tolist()


@pytest.mark.parametrize(
    ("polygons", "message"),
    [
        (None, r"training\.test_polygons: .*test\.gpkg: no such file"),
        (make_test_polygons([1, 2, 3]), "no class of the training set. It has '1', '2', '3'"),
        (make_polygons(), r"no pixel to score.*its pixels are in training polygons"),
        (
            make_test_polygons().set_geometry(make_test_polygons().translate(9000)),
            "No test polygon lies on the imagery",
        ),
    ],
    ids=["missing", "other classes", "training set", "outside"],
)
def test_unusable_test_set_raises_before_compositing(site, monkeypatch, polygons, message):
    monkeypatch.delattr(LocalEngine, "render_composite")
    if polygons is not None:
        polygons.to_file(site / "test.gpkg")
    with pytest.raises(gee_lulc.LulcError, match=message):
        gee_lulc.run(make_project(site, training={"test_polygons": site / "test.gpkg"}))


@needs_shared
def test_muenster_city_auto_model_exceeds_published_accuracy(tmp_path):
    directory = SITES / "muenster_city"
    training = {"test_polygons": directory / "validation-polygons.shp", "class_field": "id"}
    settings = {"output": tmp_path, "model": {"kind": "auto", "trees": 100}}
    result = gee_lulc.run(
        make_project(directory, "S2", "training-polygons.shp", {"offset": -1000}, training, **settings)
    )
    polygons = gpd.read_file(training["test_polygons"])
    assert_matches_raster(result, polygons.geometry, polygons["id"])
    assert result.accuracy["independent"]["balanced"] > 0.975  # the authors report 0.946


def test_check_validates_test_set(site):
    project = make_project(site, training={"test_polygons": make_test_polygons(["water", "forest", "sand"])})
    assert "The test set has 'sand', which the training set lacks" in repr(gee_lulc.check(project))
    with pytest.raises(gee_lulc.LulcError, match="no pixel to score"):
        gee_lulc.check(make_project(site, training={"test_polygons": site / "polygons.gpkg"}))


def test_test_set_is_protected_as_input(site):
    path, polygons = site / "out/areas.csv", make_test_polygons()
    path.parent.mkdir()
    points = polygons.centroid.to_crs(4326)
    pd.DataFrame({"class": polygons["class"], "longitude": points.x, "latitude": points.y}).to_csv(path, index=False)
    with pytest.raises(gee_lulc.LulcError, match="input"):
        gee_lulc.run(make_project(site, training={"test_polygons": path}))
