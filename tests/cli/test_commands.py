"""Tests of the CLI, project file parsing and the project setup commands."""

import json
import time
from datetime import date

import geopandas as gpd
import numpy as np
import pytest
import shapely
from synthetic import (
    CRS,
    make_image,
    make_lonlat_box,
    make_polygons,
    make_project,
    make_true_map,
    read_output_files,
    read_values,
    run_cli,
    write_item,
    write_raster,
)

import gee_lulc
from gee_lulc import LulcError, Project
from gee_lulc.sources import stac_search

PROJECT_TOML = (
    'output = "out"\n[imagery]\nsource = "image.tif"\n[training]\npolygons = "polygons.gpkg"\n[model]\ntrees = 5\n'
)


def test_demo_runs_and_keeps_edited_project_file(tmp_path):
    process = run_cli("demo", tmp_path / "a demo")
    assert (process.returncode, process.stderr) == (0, "")
    accuracy = json.loads((tmp_path / "a demo/maps/eastern-shore/accuracy.json").read_text("utf-8"))
    assert len(accuracy["classes"]) >= 5 and all(entry["test_polygons"] >= 8 for entry in accuracy["classes"])
    assert 0.85 < accuracy["overall"] < accuracy["pixel_split_overall"]
    assert gee_lulc.demo(tmp_path / "a demo").reused
    (tmp_path / "a demo/lulc.toml").write_text("# mine")
    with pytest.raises(LulcError, match=r"its own lulc\.toml"):
        gee_lulc.demo(tmp_path / "a demo")


def test_run_classify_check_and_composite_commands_succeed(site):
    assert (
        run_cli("run", "--imagery", "image.tif", "--polygons", "polygons.gpkg", "--output", "out", cwd=site).returncode
        == 0
    )
    assert run_cli("classify", "out/model", "image.tif", "again.tif", cwd=site).returncode == 0
    assert np.array_equal(read_values(site / "again.tif"), read_values(site / "out/classification.tif"))
    (site / "lulc.toml").write_text(PROJECT_TOML)
    assert "forest     2         6       96" in run_cli("check", cwd=site).stdout
    assert "Nothing has changed" in run_cli("composite", site / "lulc.toml").stdout


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("image.tif", "absent.tif", "absent.tif: no such file"),
        ("trees", "tres", "unknown key 'tres'; did you mean 'trees'"),
        ("[model]", 'class_field = "kind"\n[model]', "Its fields are class"),
    ],
)
def test_user_error_returns_exit_code_2_without_traceback(site, old_text, new_text, message):
    (site / "lulc.toml").write_text(PROJECT_TOML.replace(old_text, new_text))
    process = run_cli("run", cwd=site)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr and "Traceback" not in process.stderr


@pytest.mark.parametrize(
    "date_literal",
    [
        "2022-03-14",
        '"2022-03-14"',
        '"2022/3/14"',
        '"14.03.2022"',
        '"March 14, 2022"',
        "20220314",
        "2022-03-14T10:00:00Z",
    ],
)
def test_date_formats_are_parsed(tmp_path, date_literal):
    (tmp_path / "lulc.toml").write_text(
        f'\ufeffEngine = "Local"\r\n[imagery]\r\nstart = {date_literal}\r\n', "utf-8", newline=""
    )
    assert Project.load(tmp_path).imagery.start == date(2022, 3, 14)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[imagery]\nstart = "01/02/2022"', r"imagery\.start: .*more than one day"),
        ('[imagery]\nend = "2022-06"', "more than one day"),
        ("[imagery]\nstart = 2022-06-01\nend = 2021-06-01", "is after end"),
        ("[imagery]\nmax_cloud = 120", r"imagery\.max_cloud: .*100, not 120"),
        ("[imagery]\nseed = 1", "belongs at the top"),
        ("trees = 5", r"belongs under \[model\]"),
        ("[imagry]", "did you mean 'imagery'"),
        ("aoi = [1, 2, 3]", "four numbers"),
        ('[[classes]]\ncode = 1\ncolour = "reddish"', "not a colour"),
        ('aoi = "C:\\Users\\me.shp"', "not valid TOML"),
    ],
)
def test_invalid_setting_error_identifies_cause(tmp_path, text, message):
    (tmp_path / "lulc.toml").write_text(text)
    with pytest.raises(LulcError, match=message):
        Project.load(tmp_path / "lulc.toml")


def test_init_copies_aoi_and_rejects_existing_project(site):
    make_polygons().to_file(site / "my area.shp")
    project = Project.load(gee_lulc.init(site / "new", aoi=site / "my area.shp"))
    assert len(gpd.read_file(project.resolve_path(project.aoi))) == 18
    with pytest.raises(LulcError, match=r"already has a lulc\.toml"):
        gee_lulc.init(site / "new")


@pytest.fixture
def geocoder(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GEE_LULC_NOMINATIM_URL", server.url + "/osm")
    monkeypatch.setattr("gee_lulc.io.geocoding.user_cache_path", lambda *name, **options: tmp_path)
    shapes = {"A shop": shapely.Point(15, 45), "Testville, Testland": shapely.box(*make_lonlat_box())}
    matches = [
        {"geometry": shape.__geo_interface__, "properties": {"display_name": name}} for name, shape in shapes.items()
    ]
    server.replies["/osm/search"] = {"type": "FeatureCollection", "features": matches}
    return server


def test_geocoding_follows_nominatim_usage_policy(geocoder, tmp_path):
    start_time = time.monotonic()
    assert "Matched Testville, Testland (© OpenStreetMap contributors" in repr(
        gee_lulc.init(tmp_path / "a", place="Testville")
    )
    gee_lulc.init(tmp_path / "b", place="testville ")
    assert [headers["User-Agent"].split("/")[0] for _, _, headers in geocoder.requests] == ["gee-lulc"]
    geocoder.replies["/osm/search"]["features"].pop()
    with pytest.raises(LulcError, match=r"only points with no boundary \(A shop\)"):
        gee_lulc.init(tmp_path / "c", place="Shop")
    assert time.monotonic() - start_time >= 0.95 and not (tmp_path / "c").exists()


def test_init_starter_labels_and_run_map_city_without_manual_labels(geocoder, tmp_path, monkeypatch):
    west, _, east, north = make_lonlat_box()
    land_cover = np.array([80, 10, 50], "uint8")[make_true_map(90) - 1]
    write_raster(
        geocoder.directory / "wc/ESA_WorldCover_10m_2021_v200_N45E015_Map.tif",
        land_cover[:64],
        None,
        (east - west) / 90,
        "EPSG:4326",
        west,
        north,
    )
    geocoder.publish_item(write_item(geocoder.directory, "a", f"{date.today().year - 1}-06-01", make_image()))
    monkeypatch.setenv("GEE_LULC_WORLDCOVER_URL", geocoder.url + "/wc")
    monkeypatch.setitem(stac_search.CATALOGUE_URLS, "earth-search", geocoder.url)
    project_path = gee_lulc.init(tmp_path / "city", place="Testville")
    gee_lulc.labels_starter(project_path, "worldcover")
    result = gee_lulc.run(project_path)
    assert [(entry["code"], entry["name"]) for entry in result.accuracy["classes"]] == [
        (10, "Tree cover"),
        (50, "Built-up"),
        (80, "Permanent water"),
    ]
    assert read_values(result.classification)[0, 30, [5, 30, 55]].tolist() == [80, 10, 50]
    assert all(
        text in result.report.read_text("utf-8") for text in ("agreement with that map", "© ESA WorldCover project")
    )


def test_starter_polygons_are_single_class_and_overwrite_no_files(site):
    land_cover = make_true_map().astype("uint8") - 1
    land_cover[30, 5] = 9
    write_raster(site / "cover.tif", land_cover)
    project = make_project(site, training={"polygons": site / "mine.geojson"})
    starter = gee_lulc.labels_starter(project, site / "cover.tif")
    squares = gpd.read_file(starter.path).to_crs(CRS)
    assert starter.left_out == ["9"] and set(squares["class"]) == {0, 1, 2}
    assert ((squares.bounds[["minx", "maxx"]] - 500_000) // 200 == squares[["class"]].to_numpy()).all(axis=None)
    original_files = read_output_files(site)
    project._base_directory = site
    assert gee_lulc.labels_starter(project, site / "cover.tif").path == site / "training_polygons/starter.geojson"
    assert read_output_files(site).items() >= original_files.items()
    with pytest.raises(LulcError, match="not a class map"):
        gee_lulc.labels_starter(project, site / "image.tif")
