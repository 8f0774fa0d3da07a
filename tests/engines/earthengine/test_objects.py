"""Table assets as inputs, `ee` objects, batch exports, and the Ahmedabad recipe."""

import subprocess
import sys

import numpy as np
import pytest

import gee_lulc
from gee_lulc.engines import open_engine
from gee_lulc.workflows.project_inputs import read_aoi

from . import world
from .conftest import read_raster
from .standin import Feature, Geometry, make_stored_image

ASSETS = "projects/demo-proj/assets"
SEASONS = [
    {"name": "early", "start": "2022-01-01", "end": "2022-02-28"},
    {"name": "late", "start": "2022-11-01", "end": "2022-12-31"},
]


@pytest.fixture(autouse=True)
def zero_poll_interval(monkeypatch):
    monkeypatch.setattr("gee_lulc.workflows.earthengine_export.POLL_SECONDS", 0)


def test_aoi_and_polygons_load_from_assets(site, service, tmp_path):
    for name, layer in {"aoi": world.make_aoi(), "polygons": world.make_polygons()}.items():
        layer.to_crs(4326).to_file(tmp_path / f"{name}.gpkg")
        records = layer.to_crs(4326).to_dict("records")
        service.assets[f"{ASSETS}/{name}"] = [Feature(Geometry(record.pop("geometry")), record) for record in records]
    check_result = gee_lulc.check(site.make_project(aoi=f"{ASSETS}/aoi", training={"polygons": f"{ASSETS}/polygons"}))
    file_project = site.make_project(aoi=tmp_path / "aoi.gpkg", training={"polygons": tmp_path / "polygons.gpkg"})
    assert check_result.classes == gee_lulc.check(file_project).classes
    with pytest.raises(gee_lulc.LulcError, match=r"assets/typo' not found.*Check the id"):
        gee_lulc.check(site.make_project(aoi=f"{ASSETS}/typo"))


def test_objects_match_run_results(site, service):
    result, objects = gee_lulc.run(site.make_project()), gee_lulc.earthengine_objects(site.make_project())
    assert objects.aoi.size().getInfo() == 1
    assert objects.polygons.aggregate_array("name").getInfo() == world.make_polygons()["class"].tolist()
    counts = np.bincount(np.array(objects.samples.aggregate_array("code").getInfo()))[1:]
    assert counts.tolist() == [record["test_samples"] for record in result.accuracy["classes"]]
    error = objects.classifier.explain().getInfo()["outOfBagErrorEstimate"]
    assert error == result.record["model"]["out_of_bag_error"]


def test_export_matches_run_pixels_and_grid_for_each_destination(site, service):
    project = site.make_project(name="São Paulo!", earthengine={"download_composite": True})
    result = gee_lulc.run(project)
    for image, destination in [
        ("classification", "drive:maps"),
        ("confidence", "gs://bucket/a/"),
        ("composite", f"{ASSETS}/c"),
    ]:
        assert repr(gee_lulc.export(project, to=destination, image=image)).startswith(f"Exported the {image} to ")
        task = service.exports[-1]
        pixels = np.array(task["pixels"].tolist()).transpose(2, 0, 1)
        if image == "confidence":  # the export is raw
            codes = read_raster(result.classification)
            calibrated = result.model.calibration.calibrate_confidence(codes - 1, pixels.astype("uint8"))
            pixels = np.where(codes == 255, pixels, calibrated)
        assert np.array_equal(pixels, read_raster(result.output / f"{image}.tif"))
        assert task["grid"].projection.transform[:6] == (10, 0, world.WEST, 0, -10, world.NORTH) and task["polls"] == 3
    drive, bucket, asset = (task["request"] for task in service.exports)
    assert drive["fileExportOptions"]["driveDestination"] == {
        "folder": "maps",
        "filenamePrefix": "Sao-Paulo-classification",
    }
    assert drive["fileExportOptions"]["geoTiffOptions"]["noData"] == {"floatValue": 255}
    assert bucket["fileExportOptions"]["cloudStorageDestination"]["filenamePrefix"] == "a/Sao-Paulo-confidence"
    assert asset["assetExportOptions"]["earthEngineDestination"]["name"] == f"{ASSETS}/c"


def test_exported_composite_is_accepted_as_imagery(site, service):
    imagery, asset_id = {"bands": ["B4", "B8"], "seasons": SEASONS}, f"{ASSETS}/composite"
    expected = gee_lulc.run(site.make_project("scenes", imagery))
    gee_lulc.export(site.make_project("scenes", imagery), to=asset_id, image="composite")
    assert service.requests[-4].text.count("parallelScale") == service.requests[-4].count_calls(
        "ImageCollection.reduce"
    )
    pixels, grid = service.exports[0]["pixels"], service.exports[0]["grid"]
    layers = {name: (np.ma.masked_equal(pixels[name], 0), grid) for name in pixels.dtype.names}
    service.assets = {asset_id: make_stored_image(layers, {})}
    imagery["source"] = asset_id
    result = gee_lulc.run(site.make_project("asset", imagery, earthengine={"download_composite": True}))
    assert np.array_equal(read_raster(result.classification), read_raster(expected.classification))
    assert np.array_equal(read_raster(result.composite), np.array(pixels.tolist()).transpose(2, 0, 1))
    with pytest.raises(gee_lulc.LulcError, match="and no B2_early, B2_late"):
        gee_lulc.check(site.make_project("bad", imagery | {"bands": ["B2", "B4"]}))
    service.assets[asset_id] = make_stored_image({name: (band / 1e4, grid) for name, (band, _) in layers.items()}, {})
    with pytest.raises(gee_lulc.LulcError, match="must hold integers"):
        gee_lulc.check(site.make_project("bad", imagery))


def test_only_exports_force_a_projection(site, service, caplog):
    imagery = {"cloud_buffer": 30, "bands": ["B4", "B8"], "end": "2022-02-28"}
    project = site.make_project(imagery=imagery, model={"kind": "auto", "trees": 3})
    objects = gee_lulc.earthengine_objects(project)
    images = objects.composite, objects.classification, objects.confidence
    assert not any("Image.reproject" in image.serialize() for image in images)
    assert "this is not the map that `gee-lulc run` makes" in caplog.text
    gee_lulc.export(project, to="drive", image="composite", wait=False)
    assert service.requests[-1].has_function_call("Image.reproject")


def test_asset_export_uses_mode_pyramids_and_raises_on_task_failure(site, service):
    export = gee_lulc.export(site.make_project(), to=f"{ASSETS}/map", wait=False)
    assert "Task TASK0 is exporting" in repr(export) and service.exports[0]["polls"] == 0
    assert service.exports[0]["request"]["assetExportOptions"]["pyramidingPolicy"] == "MODE"
    service.task_error = "Cannot overwrite asset."
    with pytest.raises(gee_lulc.LulcError, match=r"failed: Cannot overwrite.*another asset id"):
        export.wait()


@pytest.mark.parametrize("options", [{"to": "map.tif"}, {"to": "gs://"}, {"to": "drive", "image": "ndvi"}])
def test_invalid_export_options_raise_before_any_request(site, service, options):
    with pytest.raises(gee_lulc.LulcError, match=r"Give drive|Choose one of"):
        gee_lulc.export(site.make_project(), **options)
    assert not service.requests


def test_ahmedabad_recipe_is_valid_except_for_missing_polygons():
    project = gee_lulc.Project.load(world.REPOSITORY / "recipes" / "ahmedabad")
    aoi = read_aoi(project)
    assert open_engine(project, aoi).source.masks == ["SCL", "QA60"] and aoi.utm_crs == "EPSG:32643"
    assert len(project.classes) == 6
    with pytest.raises(gee_lulc.LulcError, match="no such file"):
        gee_lulc.run(project)


def test_local_engine_does_not_import_ee():
    code = "import sys, gee_lulc.workflows.mapping, gee_lulc.cli, gee_lulc.engines.local.engine; "
    code += "sys.exit('ee' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
