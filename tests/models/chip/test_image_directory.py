"""Reading and splitting image directories, and the chip models that need no network."""

import json
import tarfile

import numpy as np
import pandas as pd
import pytest
from skimage.feature import graycomatrix, graycoprops
from synthetic import BANDS, SHARED, make_image, needs_shared, read_output_files, run_cli, write_raster

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.models.chip.image_directory import ImageDirectory
from gee_lulc.models.chip.texture import compute_texture_features

from .conftest import PATTERNS


def write_split_lists(directory, *subsets):
    paths = [directory.parent / f"{name}.txt" for name in ("train", "val", "test")]
    for path, subset in zip(paths, subsets, strict=True):
        path.write_text(
            subset
            if isinstance(subset, str)
            else "\n".join(f"{name}{index}.tif" for name in PATTERNS for index in subset),
            "utf-8",
        )
    return paths


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_index_and_split_lists_accept_excel_encodings(tmp_path, encoding):
    names = [f"{class_name}/{index}.tif" for class_name in ("eau", "forêt") for index in range(3)]
    for name in names:
        write_raster(tmp_path / "chips" / name, make_image(size=16), BANDS)
    rows = [f"{name};p{index};{'test' if index % 3 == 2 else 'train'}" for index, name in enumerate(names)]
    (tmp_path / "chips/index.csv").write_text("\n".join(["File;Polygon;Side", *rows]), encoding)
    list_paths = [tmp_path / f"{index}.txt" for index in range(3)]
    for index, path in enumerate(list_paths):
        path.write_text("\n".join(names[index::3]), encoding)
    dataset = ImageDirectory(tmp_path / "chips")
    assert dataset.split_dataset(None, 0).test.tolist() == dataset.split_dataset(list_paths, 0).test.tolist() == [2, 5]


def test_texture_features_match_co_occurrence_matrix():
    levels = np.random.default_rng(0).integers(256, size=(16, 16), dtype="uint8")
    contrast, homogeneity, energy = compute_texture_features("texture", np.dstack([levels / 255] * 3)[None], 16)[0]
    matrix = graycomatrix(levels, [1], [0], normed=True)
    assert np.expm1(contrast) == pytest.approx(graycoprops(matrix, "contrast").item(), rel=1e-4)
    assert homogeneity == pytest.approx(graycoprops(matrix, "homogeneity").item(), rel=1e-4)
    detail = (levels[::2].astype(float) - levels[1::2]).reshape(8, 8, 2).sum(axis=2) / 2
    assert np.expm1(energy) == pytest.approx((detail**2).mean(), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "hog-rf", "trees": 30},
        {"model": "hog-svm"},
        {"model": "hog-svm", "kernel": "linear"},
        {"model": "glcm-svm", "filter": "unsharp"},
    ],
    ids=str,
)
def test_reloaded_texture_model_classifies_images(image_directory, tmp_path, settings):
    accuracy = gee_lulc.chips_train(image_directory, output=tmp_path / "out", **settings).record
    assert accuracy["images"] == {"train": 42, "validation": 9, "test": 9}
    assert [class_metrics["test_samples"] for class_metrics in accuracy["classes"]] == [3, 3, 3] and accuracy[
        "overall"
    ] > 0.85
    table = gee_lulc.chips_predict(tmp_path / "out/model", image_directory, tmp_path / "predictions.csv").table
    assert len(table) == 60 and (table["file"].str.split("/").str[0] == table["class"]).mean() > 0.9


def test_chip_cli_commands_write_outputs(image_directory, tmp_path):
    splits = write_split_lists(
        image_directory, range(10), range(10, 12), '\ufeffACROSS15.jpg\r\n\r\n"down\\down15"\r\nplain15 \r\n'
    )
    train_process = run_cli(
        "chips", "train", image_directory, "--model", "glcm-svm", "--output", "out", "--splits", *splits, cwd=tmp_path
    )
    assert "The lists leave out 21 images" in train_process.stdout
    assert json.loads((tmp_path / "out/accuracy.json").read_bytes())["matrix"] == np.eye(3).tolist()
    assert run_cli("chips", "predict", "out/model", image_directory, "predictions.csv", cwd=tmp_path).returncode == 0
    assert pd.read_csv(tmp_path / "predictions.csv").columns.tolist() == ["file", "class", "confidence"]
    compare_process = run_cli(
        "chips", "compare", image_directory, "--output", "both", "--models", "glcm-svm,hog-svm", "--json", cwd=tmp_path
    )
    assert [row["model"] for row in json.loads(compare_process.stdout)["rows"]] == ["glcm-svm", "hog-svm"]


def test_model_is_independent_of_test_images(image_directory, tmp_path):
    splits = write_split_lists(image_directory, range(10), range(10, 14), range(14, 20))

    def train_model_files():
        gee_lulc.chips_train(image_directory, model="hog-svm", output=tmp_path / "out", splits=splits)
        return read_output_files(tmp_path / "out/model")

    original_files = train_model_files()
    (image_directory / "plain/plain16.png").write_bytes((image_directory / "down/down1.png").read_bytes())
    assert train_model_files() == original_files
    assert "taken for down" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("corrupt_dataset", "message"),
    [
        (
            lambda directory: (directory / "down/down0.JPG").write_bytes(
                (directory / "down/down0.JPG").read_bytes()[:700]
            ),
            r"down0\.JPG is damaged",
        ),
        (lambda directory: (directory / "down/down2.tif").write_text("<html>"), r"down2\.tif is damaged"),
        (lambda directory: (directory / "lakes").mkdir(), "class lakes has no JPEG"),
        (
            lambda directory: write_raster(directory / "down/odd.tif", make_image(), BANDS) and None,
            r"odd\.tif holds uint16",
        ),
        (
            lambda directory: write_split_lists(directory, range(10), [10], [11, 99]),
            "names 3 images that .* lacks: across99",
        ),
        (lambda directory: write_split_lists(directory, range(10), [10], [9]), r"across9\.JPG.* is in both"),
    ],
)
def test_invalid_dataset_error_names_file_or_class(image_directory, tmp_path, corrupt_dataset, message):
    splits = corrupt_dataset(image_directory)
    with pytest.raises(LulcError, match=message):
        gee_lulc.chips_train(
            image_directory,
            model="glcm-svm",
            output=tmp_path / "out",
            splits=splits if isinstance(splits, list) else None,
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"model": "rf"}, "no chip model 'rf'"), ({"model": "cnn", "epoch": 3}, "did you mean 'epochs'"),
     ({"model": "best", "fine_tune": True}, "fine_tune works with"), ({"model": "cnn", "bands": ["B8"]}, "has no B8")],
)  # fmt: skip
def test_invalid_settings_raise_descriptive_error(image_directory, tmp_path, settings, message):
    with pytest.raises(LulcError, match=message):
        gee_lulc.chips_train(image_directory, output=tmp_path / "out", **settings)


@needs_shared
def test_unnamed_eurosat_bands_get_true_colour_indices(tmp_path):
    with tarfile.open(SHARED / "data/chips/eurosat_ms.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    gee_lulc.chips_train(tmp_path / "eurosat_ms", model="glcm-svm", output=tmp_path / "out")
    model = gee_lulc.load_model(tmp_path / "out")
    assert (len(model.bands), model.preprocessing.rgb_indices, model.preprocessing.size, round(model.pixel_metres)) == (
        13,
        (3, 2, 1),
        64,
        10,
    )
