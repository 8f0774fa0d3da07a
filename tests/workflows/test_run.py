"""End-to-end runs: output files, stage reuse and overwrite protection."""

import csv
import json
import os
import re

import geopandas as gpd
import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import shapely
from synthetic import (
    BANDS,
    CRS,
    make_image,
    make_polygons,
    make_project,
    make_square,
    make_true_map,
    read_output_files,
    read_values,
    write_raster,
    write_stack,
)

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.io.workspace import Workspace


@pytest.mark.parametrize("kind", ["rf", "cart"])
@pytest.mark.parametrize("split", ["polygon", "pixel", "block"])
def test_run_writes_all_outputs(site, kind, split):
    result = gee_lulc.run(make_project(site, model={"kind": kind, "trees": 10}, training={"split": split}))
    assert (read_values(result.classification)[0] == make_true_map()).mean() > 0.99
    assert read_values(result.output / "confidence.tif").mean() > 95
    assert set(read_output_files(result.output)) >= {
        "composite.tif", "classification.tif", "confidence.tif", "accuracy.json", "accuracy.csv", "areas.csv",
        "report.html", "map.html", "map.png", "model/model.json", "run.json",
    }  # fmt: skip
    accuracy = result.accuracy
    assert (
        accuracy["split"] == split
        and accuracy["overall"] > 0.98
        and np.sum(accuracy["matrix"], axis=1).tolist() == [96] * 3
    )
    assert result.table.loc["forest", "hectares"] == pytest.approx(12 / 0.9996**2, rel=0.02)
    assert ("The decision tree" if kind == "cart" else "out-of-bag error") in result.report.read_text("utf-8")
    assert "<iframe" in result._repr_html_()


@pytest.mark.parametrize(("codes", "dtype", "nodata"), [((0, 7, 254), "uint8", 255), ((0, 255, 4000), "uint16", 65535)])
def test_classification_preserves_codes_names_and_colours(site, codes, dtype, nodata):
    make_polygons(codes).to_file(site / "polygons.gpkg")
    gpd.GeoSeries([make_square(0, 0, 60) - make_square(0, 10, 2)], crs=CRS).to_file(site / "aoi.gpkg")
    result = gee_lulc.run(
        make_project(site, aoi=site / "aoi.gpkg", classes=[{"code": 0, "name": "Río", "colour": "#102030"}])
    )
    with rasterio.open(result.classification) as dataset:
        assert (dataset.dtypes[0], dataset.nodata, dataset.colormap(1)[0]) == (dtype, nodata, (16, 32, 48, 255))
        assert dataset.read(1)[0, [0, 10, 30, 50]].tolist() == [0, nodata, *codes[1:]]
    assert "<Category>Río</Category>" in (result.output / "classification.tif.aux.xml").read_text("utf-8")


@pytest.mark.parametrize(
    ("crs", "west", "north", "size"), [("EPSG:4326", 179.997, 60, 1e-4), ("EPSG:3857", 0, 8.4e6, 2000)]
)
def test_class_areas_match_geodesic_areas(tmp_path, crs, west, north, size):
    write_raster(tmp_path / "image.tif", make_image().transpose(0, 2, 1), BANDS, size, crs, west, north)
    stripes = gpd.GeoSeries(
        [shapely.box(west, north - size * (top + 20), west + 60 * size, north - size * top) for top in (0, 20, 40)],
        crs=crs,
    )
    gpd.GeoDataFrame({"class": [1, 2, 3]}, geometry=stripes).to_file(tmp_path / "polygons.gpkg")
    expected = [
        abs(pyproj.Geod(ellps="WGS84").geometry_area_perimeter(shape)[0]) / 1e4
        for shape in stripes.segmentize(size).to_crs(4326)
    ]
    assert gee_lulc.run(make_project(tmp_path)).table["hectares"].tolist() == pytest.approx(expected, rel=1e-4)


def test_classification_is_independent_of_tile_size_and_worker_count(site):
    write_raster(
        site / "image.tif", make_image() + np.random.default_rng(0).integers(0, 2500, (4, 60, 60), "uint16"), BANDS
    )
    single_tile_result, multi_tile_result = (
        gee_lulc.run(
            make_project(site, output=site / str(tile_size), compute={"tile_size": tile_size, "workers": worker_count})
        )
        for tile_size, worker_count in [(2048, 1), (34, 3)]
    )
    assert single_tile_result.accuracy == multi_tile_result.accuracy and single_tile_result.accuracy["overall"] < 0.95
    assert all(
        np.array_equal(read_values(single_tile_result.output / name), read_values(multi_tile_result.output / name))
        for name in ("classification.tif", "confidence.tif")
    )
    assert gee_lulc.run(make_project(site, seed=1)).accuracy != single_tile_result.accuracy


def test_stages_are_reused_until_inputs_change(site):
    gee_lulc.composite(make_project(site))
    assert gee_lulc.run(make_project(site)).record["composite_reused"]
    assert gee_lulc.run(make_project(site)).reused
    make_polygons("abc").to_file(site / "polygons.gpkg")
    edited_result = gee_lulc.run(make_project(site))
    assert edited_result.record["composite_reused"] and edited_result.accuracy["classes"][0]["name"] == "a"
    assert not gee_lulc.run(make_project(site, model={"trees": 11})).reused
    file_stat = (site / "image.tif").stat()
    write_raster(site / "image.tif", make_image(5), BANDS)
    os.utime(site / "image.tif", ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert np.array_equal(read_values(gee_lulc.run(make_project(site)).composite), make_image(5))
    (site / "out/map.png").unlink()
    assert not gee_lulc.run(make_project(site)).reused
    assert not gee_lulc.run(make_project(site), fresh=True).record["composite_reused"]
    assert not (site / "out/superseded").exists()


def test_failed_run_preserves_previous_outputs(site, monkeypatch):
    gee_lulc.run(make_project(site))
    original_files = read_output_files(site / "out")
    write_stack(site / "cloudy.tif", make_image(), np.full((60, 60), 9))
    with pytest.raises(LulcError, match="under cloud"):
        gee_lulc.run(make_project(site, "cloudy.tif"))

    def raise_disk_full_error(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("gee_lulc.workflows.map_outputs.write_report", raise_disk_full_error)
    with pytest.raises(LulcError, match="is full"):
        gee_lulc.run(make_project(site, seed=1))
    with Workspace.lock_directory(site / "out"), pytest.raises(LulcError, match="Another run"):
        gee_lulc.run(make_project(site, seed=1))
    assert read_output_files(site / "out") == original_files


@pytest.mark.parametrize("name", ["report.html", "run.json", "composite.tif", "model/model.json"])
def test_untracked_files_are_never_overwritten(site, name):
    (site / "out/model").mkdir(parents=True)
    (site / "out" / name).write_text("{}")
    with pytest.raises(LulcError, match="did not write"):
        gee_lulc.run(make_project(site))
    assert read_output_files(site / "out") == {name: b"{}"}


def test_edited_and_stale_outputs_are_superseded(site):
    result = gee_lulc.run(make_project(site))
    with pytest.raises(LulcError, match="is an input"):
        gee_lulc.run(make_project(site, result.composite))
    (site / "out/areas.csv").write_text("my notes")
    gee_lulc.run(make_project(site))
    assert [path.read_text("utf-8") for path in (site / "out/superseded").glob("*/*")] == ["my notes"]
    gee_lulc.composite(make_project(site, imagery={"bands": ["B4", "B8"]}))
    assert not result.report.exists() and list((site / "out/superseded").glob("*/report.html"))


def test_class_names_are_escaped_in_html_and_csv(site):
    names = ["<script>alert(1)</script>`${x}`", "{{ 7*191 }}{% raw %}", "=cmd|../../x"]
    make_polygons(names).to_file(site / "polygons.gpkg")
    result = gee_lulc.run(make_project(site, name="</title><b>{{ 7*191 }}", model={"kind": "cart"}))
    for html_name in ("report.html", "map.html"):
        text = re.sub(r"base64,[\w+/=]+", "", (result.output / html_name).read_text("utf-8"))
        assert "<script>alert" not in text and "</title><b>" not in text and not re.search(r"[> ]1337\b", text)
        assert "&lt;script&gt;alert(1)" in text and "{{ 7*191 }}" in text
    for csv_name in ("accuracy.csv", "areas.csv"):
        with (result.output / csv_name).open() as file:
            assert [row["name"] for row in csv.DictReader(file)] == [*names[:2], "'" + names[2]]
    assert [entry["name"] for entry in result.accuracy["classes"]] == names


def test_web_map_overlay_aligns_with_base_map(tmp_path):
    import base64
    import io

    from PIL import Image

    # High latitude and far from the central meridian, so the grid is rotated relative to Web Mercator.
    georeference = {"crs": "EPSG:32633", "west": 640_000, "north": 7_800_000}
    write_raster(tmp_path / "image.tif", make_image(), BANDS, 500, **georeference)
    x, y = 640_000 + 500 * np.array([1, 19, 21, 39, 41, 59] * 2), 7_800_000 - 500 * np.repeat([1, 59], 6)
    points = gpd.GeoDataFrame(
        {"class": [1, 1, 2, 2, 3, 3] * 2}, geometry=gpd.points_from_xy(x, y), crs=georeference["crs"]
    )
    points.to_file(tmp_path / "polygons.gpkg")
    html = (gee_lulc.run(make_project(tmp_path, model={"trees": 30})).output / "map.html").read_text("utf-8")
    assert not re.search(r"<(script|link)[^>]+https?:", html)
    encoded_png, bounds_json = re.search(
        r'imageOverlay\(\s*"data:image/png;base64,([^"]+)",\s*(\[\[.*?\]\])', html
    ).groups()
    classes = np.array(Image.open(io.BytesIO(base64.b64decode(encoded_png))))
    (left, right), (bottom, top) = pyproj.Transformer.from_crs(4326, 3857).transform(
        *np.array(json.loads(bounds_json)).T
    )
    mercator_points = points.to_crs(3857).geometry
    rows, columns = (
        (top - mercator_points.y) / (top - bottom) * classes.shape[0],
        (mercator_points.x - left) / (right - left) * classes.shape[1],
    )
    assert (classes[rows.astype(int), columns.astype(int)] + 1).tolist() == points["class"].tolist()


def test_saved_model_implements_estimator_interface(site):
    result = gee_lulc.run(make_project(site))
    model, pixels = gee_lulc.load_model(result.output / "model"), make_image().reshape(4, -1).T
    expected_codes = read_values(result.classification).ravel()
    assert np.array_equal(model.predict(pixels), expected_codes)
    assert np.array_equal(model.predict(pd.DataFrame(pixels, columns=BANDS).iloc[:, ::-1]), expected_codes)
    assert np.array_equal(model.classes_[model.predict_proba(pixels).argmax(axis=1)], expected_codes)
    assert np.array_equal(
        model.predict(pd.DataFrame(pixels[:, ::-1], columns=["nir", "B04", "B03", "b2"])), expected_codes
    )
    with pytest.raises(LulcError, match="needs the columns"):
        model.predict(pd.DataFrame(pixels, columns=["B2", "B3", "B4", "B11"]))
    assert model.predict([[np.nan, 1, 1, 1]]).tolist() == [255]
    image = np.ma.MaskedArray(make_image())
    image[0, 5] = np.ma.masked
    expected_with_nodata = np.where(image.mask[0], 255, expected_codes.reshape(image[0].shape))
    assert np.array_equal(model.predict_image(image), expected_with_nodata)
    assert np.array_equal(model.predict(image.reshape(4, -1).T), expected_with_nodata.ravel())
    assert (
        model.score(pixels, expected_codes)
        == model.score(pixels, np.take(["", "Water", "forest", "urban"], expected_codes))
        == 1
    )
    with pytest.raises(LulcError, match="no class sea"):
        model.score(pixels[:1], ["sea"])
    with pytest.raises(LulcError, match=r"array of \(pixels, 4\)"):
        model.predict(pixels[:, :3])


@pytest.mark.parametrize("corruption", ["features", "children", "pickle", "format"])
def test_corrupt_or_malicious_model_is_rejected(site, corruption):
    model_directory = gee_lulc.run(make_project(site)).output / "model"
    arrays = dict(np.load(model_directory / "arrays.npz"))
    if corruption == "format":
        (model_directory / "model.json").write_text('{"format": 99}')
    elif corruption == "pickle":
        arrays["roots"] = np.array([print], object)
    else:
        arrays[corruption][0] = 0 if corruption == "children" else 99
    np.savez(model_directory / "arrays.npz", **arrays)
    with pytest.raises(LulcError, match="newer gee-lulc" if corruption == "format" else "is damaged"):
        gee_lulc.load_model(model_directory)


def test_classify_adapts_band_order_and_scale_or_raises_error(site):
    model = gee_lulc.run(make_project(site)).output / "model"
    target_image = make_image(3)
    images = {
        "floats.tif": ((target_image[::-1] / 1e4).astype("float32"), ["nir", "red", "green", "blue"]),
        "thousandths.tif": (target_image // 10, BANDS),
        "offset_20230601.tif": (target_image + 1000, BANDS),
        "reprocessed_20200601.tif": (target_image + 1000, BANDS),
        "offset_floats.tif": (((target_image + 1000) / 1e4).astype("float32"), BANDS),
        "extra.tif": (np.concatenate([target_image[:1], target_image]), ["B1", *BANDS]),
    }
    for name, (values, bands) in images.items():
        classification_path = gee_lulc.classify(
            model, write_raster(site / name, values, bands), site / "maps/other.tif"
        )
        assert (read_values(classification_path)[0] == make_true_map()).mean() > 0.99, name
    with pytest.raises(LulcError, match=r"needs the bands B2, B3, B4, B8, but .* has B2, B3, B4"):
        gee_lulc.classify(model, write_raster(site / "rgb.tif", target_image[:3], BANDS[:3]), site / "x.tif")
    leaf_off_path = write_raster(site / "winter_20200101.tif", target_image.clip(0, 1900) + 1000, BANDS)
    with pytest.raises(LulcError, match="--offset -1000"):
        gee_lulc.classify(model, leaf_off_path, site / "x.tif")
    write_raster(site / "full.tif", (target_image * 6.5535).astype("uint16"), BANDS)
    with pytest.raises(LulcError, match="--scale"):
        gee_lulc.classify(model, site / "full.tif", site / "x.tif")
    assert (
        read_values(gee_lulc.classify(model, site / "full.tif", site / "x.tif", scale=65535))[0] == make_true_map()
    ).mean() > 0.99
    for target, message in [
        ("image.tif", "is the input"),
        ("extra.tif", "did not write"),
        ("out/classification.tif", "did not write"),
    ]:
        with pytest.raises(LulcError, match=message):
            gee_lulc.classify(model, site / "image.tif", site / target)
