"""Outputs are replaced without losing the user's work, and caches are never stale or corrupt."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from synthetic import (
    BANDS,
    make_image,
    make_polygons,
    make_project,
    make_true_map,
    read_output_files,
    read_values,
    run_cli,
    write_raster,
)

import gee_lulc
from gee_lulc import LulcError


def list_superseded(directory):
    return {path.name: path.read_bytes() for path in (directory / "superseded").rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["classification.tif", "report.html", "run.json", "composite.tif"])
def test_locked_output_rolls_back_publication(site, monkeypatch, name):
    gee_lulc.run(make_project(site))
    original_files, replace = read_output_files(site / "out"), os.replace

    def replace_unless_locked(source, target):
        if site / "out" / name in (Path(source), Path(target)):
            raise PermissionError(13, "The file is in use", str(site / "out" / name))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_locked)
    with pytest.raises(LulcError, match=f"{name}.*close any program"):
        gee_lulc.run(make_project(site, seed=1), fresh=True)
    assert read_output_files(site / "out") == original_files and not (site / "out/superseded").exists()


def test_edited_sidecar_and_stale_overviews_are_superseded_and_reported(site, caplog):
    output = gee_lulc.run(make_project(site)).output
    edited_bytes = (output / "classification.tif.aux.xml").read_bytes().replace(b"forest", b"Old growth")
    (output / "classification.tif.aux.xml").write_bytes(edited_bytes)
    (output / "confidence.tif.ovr").write_bytes(b"overviews")
    assert gee_lulc.run(make_project(site)).reused
    gee_lulc.run(make_project(site, seed=1))
    assert list_superseded(output) == {"classification.tif.aux.xml": edited_bytes, "confidence.tif.ovr": b"overviews"}
    assert "superseded" in caplog.text and "classification.tif.aux.xml" in caplog.text


def test_comparison_is_superseded_when_inputs_change(site):
    comparison = gee_lulc.compare(make_project(site), ["lda"])
    gee_lulc.run(make_project(site))
    assert comparison.path.exists()
    make_polygons("abc").to_file(site / "polygons.gpkg")
    gee_lulc.run(make_project(site))
    assert set(list_superseded(site / "out")) == {"comparison.csv", "comparison.html"}
    gee_lulc.compare(make_project(site), ["lda"])
    write_raster(site / "image.tif", make_image(1), BANDS)
    gee_lulc.composite(make_project(site))
    assert not comparison.path.exists()


def test_suggestions_used_as_training_polygons_are_not_superseded(site):
    path = gee_lulc.labels_suggest(make_project(site), count=2).path
    path.write_text(path.read_text("utf-8").replace('"class": null', '"class": "forest"'), "utf-8")
    gee_lulc.run(make_project(site, training={"polygons": [site / "polygons.gpkg", path], "class_field": "class"}))
    assert path.exists()


@pytest.mark.parametrize("corruption", ["empty", "truncate", "zero"])
def test_corrupt_cached_tiles_are_recomputed(site, monkeypatch, corruption):
    def interrupt_publication(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(LulcError):
        patch.setattr("gee_lulc.io.workspace.Workspace.publish_files", interrupt_publication)
        gee_lulc.run(make_project(site))
    tiles = list((site / "out/.gee-lulc").glob("*-*/*.tif"))
    assert len(tiles) == 4
    for tile in tiles:
        data = tile.read_bytes()
        midpoint = len(data) // 2
        tile.write_bytes(
            {"empty": b"", "truncate": data[:midpoint], "zero": data[:midpoint] + bytes(len(data) - midpoint)}[
                corruption
            ]
        )
    result = gee_lulc.run(make_project(site))
    assert (
        np.array_equal(read_values(result.composite), make_image())
        and (read_values(result.classification) == make_true_map()).mean() > 0.99
    )


def test_classify_keeps_edited_maps_and_replaces_unedited_ones(site):
    model = gee_lulc.run(make_project(site)).output / "model"
    for _ in range(2):
        path = gee_lulc.classify(model, site / "image.tif", site / "maps/a.tif")
    assert set(read_output_files(site / "maps")) == {"a.tif", "a.tif.aux.xml", "a_confidence.tif"}
    assert np.array_equal(read_values(site / "maps/a_confidence.tif"), read_values(site / "out/confidence.tif"))
    with rasterio.open(path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as dataset:
        dataset.write(np.full((1, 60, 60), 3, "uint8"))
    edited_bytes = path.read_bytes()
    shutil.copy(path, site / "maps/copy.tif")
    gee_lulc.classify(model, site / "image.tif", site / "maps/copy.tif")
    assert "superseded" in run_cli("classify", model, site / "image.tif", path).stderr
    assert list_superseded(site / "maps") == {"a.tif": edited_bytes, "copy.tif": edited_bytes}


def test_file_recorded_by_version_0_1_is_replaced_only_if_unedited(site):
    classification = gee_lulc.run(make_project(site)).classification
    (site / ".gee-lulc/written").mkdir(parents=True)
    (site / ".gee-lulc/written/zones.csv.sha256").write_text(hashlib.sha256(b"old").hexdigest())
    (site / "zones.csv").write_bytes(b"edited")
    with pytest.raises(LulcError, match="has been edited"):
        gee_lulc.zonal(classification, site / "polygons.gpkg", site / "zones.csv")
    (site / "zones.csv").write_bytes(b"old")
    gee_lulc.zonal(classification, site / "polygons.gpkg", site / "zones.csv")
    assert (site / "zones.csv").read_text("utf-8").startswith("feature,") and not (site / "superseded").exists()
