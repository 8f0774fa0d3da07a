"""Chip export from a composite, and mapping with chip models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import rasterio
from PIL import Image
from synthetic import (
    BANDS,
    CRS,
    SPECTRA,
    make_image,
    make_polygons,
    make_project,
    make_square,
    make_true_map,
    read_values,
    write_raster,
)

import gee_lulc
from gee_lulc.models.chip import classifier as chip_model

SIZE = 150


@pytest.fixture
def site(tmp_path):
    image = make_image(size=SIZE)
    image[:, 60:66, 10:16] = 0
    write_raster(tmp_path / "image.tif", image, BANDS, nodata=0)
    polygons = make_polygons(["=water", "../forest", "urban"])
    rows = (0, 30, 60, 90, 98, 146)  # the chips at rows 90 and 98 overlap
    polygons.geometry = [
        make_square(row, 50 * stripe + 18 + 2 * step) for stripe in range(3) for step, row in enumerate(rows)
    ]
    polygons.set_crs(CRS, allow_override=True).to_file(tmp_path / "polygons.gpkg")
    return tmp_path


def make_chip_project(site, kind="cnn", **model):
    return make_project(site, model={"kind": kind, "epochs": 4} | model, chips={"size": 16})


def test_exported_chips_match_source_pixels_labels_and_run_split(site):
    exported = gee_lulc.chips_export(make_chip_project(site), bands=["B8", "B4"])
    index = pd.read_csv(exported.output / "index.csv")
    assert sorted(path.name for path in exported.output.glob("[!.]*/")) == ["1_water", "2_forest", "urban"]
    assert (
        index.groupby("polygon")["side"].nunique().max() == 1
        and (index["code"] == make_true_map(SIZE)[0][index["column"]]).all()
    )
    padded = np.pad(read_values(site / "image.tif"), [(0, 0), (8, 8), (8, 8)])
    with rasterio.open(site / "image.tif") as source:
        for chip in index[::25].itertuples():
            with rasterio.open(exported.output / chip.file) as file:
                assert (file.descriptions, file.crs, file.xy(8, 8)) == (
                    ("B8", "B4"),
                    source.crs,
                    source.xy(chip.row, chip.column),
                )
                assert np.array_equal(
                    file.read(), padded[[3, 2], chip.row : chip.row + 16, chip.column : chip.column + 16]
                )
    train, test = (index.loc[index["side"] == subset, ["row", "column"]].to_numpy() for subset in ("train", "test"))
    assert np.abs(train[:, None] - test).max(axis=2).min() > 8 and exported.record["too_near"] > 0

    test_counts = [
        class_metrics["test_samples"]
        for class_metrics in gee_lulc.run(make_chip_project(site, "glcm-svm")).accuracy["classes"]
    ]
    edited_csv = index.iloc[:, :5].rename(columns=str.title).replace("test", "Test ").to_csv(sep=";", index=False)
    (exported.output / "index.csv").write_text(f"My chips\n\n{edited_csv}", "utf-8-sig")  # as a spreadsheet saves it
    accuracy = gee_lulc.chips_train(exported.output, model="glcm-svm", output=site / "trained").record
    assert [class_metrics["test_samples"] for class_metrics in accuracy["classes"]] == test_counts and sum(
        test_counts
    ) == len(test)
    assert [class_metrics["name"] for class_metrics in accuracy["classes"]] == ["=water", "../forest", "urban"]
    index.drop(columns="polygon").to_csv(exported.output / "index.csv")
    with pytest.raises(gee_lulc.LulcError, match="no longer gives"):
        gee_lulc.chips_train(exported.output, model="glcm-svm", output=site / "leaky")

    gee_lulc.chips_export(make_project(site, training={"points_per_class": 20}), size=16)
    assert len(list(exported.output.rglob("*.tif"))) <= 60


@pytest.mark.parametrize("kind", ["cnn", "vgg-small"])
def test_network_trained_on_polygons_produces_accurate_map(site, kind, monkeypatch):
    result = gee_lulc.run(make_chip_project(site, kind, batch_size=16))
    image, class_map, model = read_values(site / "image.tif"), read_values(result.classification)[0], result.model
    assert model.bands == BANDS and result.accuracy["overall"] > 0.95 and result.accuracy["pixel_split_overall"] is None
    assert np.array_equal(class_map == 255, image[0] == 0) and np.mean(class_map == make_true_map(SIZE)) > 0.85
    assert np.array_equal(read_values(gee_lulc.classify(model, site / "image.tif", site / "again.tif"))[0], class_map)
    assert "Learning curves" in result.report.read_text("utf-8")
    monkeypatch.setattr(chip_model, "_TARGET_TILE_SIZE", 80)
    assert np.mean(model.predict_image(image, 0) == class_map) > 0.999  # rounding may differ with a tile's shape


def test_windows_are_centred_on_output_pixels(site, monkeypatch):
    def predict_centre_pixel(self, branch_index, chips, exact=False):
        return np.eye(3, dtype="float32")[chips[:, 8, 8, 0] - 1]

    model = replace(gee_lulc.run(make_chip_project(site, "glcm-svm")).model, stride=2)
    monkeypatch.setattr(chip_model.ChipClassifier, "_predict_branch_chips", predict_centre_pixel)
    image = np.random.default_rng(0).integers(1, 4, (4, 21, 400))  # wider than a tile
    assert np.array_equal(model.predict_image(image)[::2, ::2], image[0, ::2, ::2])


def test_sliding_outputs_match_per_window_outputs(site):
    model = gee_lulc.run(make_chip_project(site, epochs=1, image_size=16)).model
    image = np.random.default_rng(0).integers(200, 3000, (40, 40, 4)).astype("uint16")
    network, (tops, lefts) = model.get_network(0, exact=True), np.random.default_rng(1).integers(24, size=(2, 30))
    windows = np.stack([image[top : top + 16, left : left + 16] for top, left in zip(tops, lefts, strict=True)])
    np.testing.assert_allclose(
        network.compute_window_outputs(image, tops, lefts), network.compute_outputs(windows), atol=1e-3
    )


def test_run_and_compare_report_accuracy_of_written_map(site):
    settings = make_chip_project(site, "hog-rf", trees=20)
    result, index = gee_lulc.run(settings), gee_lulc.chips_export(settings).table.query("side == 'test'")
    is_correct = read_values(result.classification)[0][index["row"], index["column"]] == index["code"]
    assert result.accuracy["overall"] == pytest.approx(is_correct.mean()) and is_correct.mean() < 1
    assert "Misclassified chips" in result.report.read_text("utf-8")
    compared = gee_lulc.compare(settings, ["rf", "hog-rf"])
    assert compared.table["accuracy"].tolist() == [1, result.accuracy["overall"]]
    assert "one rotation" in repr(compared) and "one rotation" in compared.path.with_suffix(".html").read_text("utf-8")


def test_eight_bit_model_maps_reflectance_with_stored_white_level(site):
    rng = np.random.default_rng(0)
    for name, (blue, green, red, _) in SPECTRA.items():
        (site / "photos" / name).mkdir(parents=True)
        for index in range(12):
            levels = rng.normal([red, green, blue], 25, (16, 16, 3)) / 1e4 / 0.2 * 255
            Image.fromarray(levels.astype("uint8")).save(site / "photos" / name / f"{index}.png")
    gee_lulc.chips_train(site / "photos", model="cnn", output=site / "trained", image_size=16, batch_size=4, white=0.2)
    model = gee_lulc.load_model(site / "trained")
    class_map = read_values(gee_lulc.classify(model, site / "image.tif", site / "map.tif"))[0]
    names = {legend_class.code: legend_class.name for legend_class in model.legend}
    assert model.preprocessing.white == 0.2 and [names[code] for code in class_map[100, 25::50]] == list(SPECTRA)
