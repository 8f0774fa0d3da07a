"""The `check`, `compare` and `labels suggest` commands."""

import json

import geopandas as gpd
import pandas as pd
import pytest
from synthetic import BANDS, CRS, make_image, make_polygons, make_project, make_square, read_output_files, write_raster
from typer.testing import CliRunner

import gee_lulc
from gee_lulc.cli import app


def get_advice(site):
    return " ".join(gee_lulc.check(make_project(site)).advice)


def test_valid_polygons_get_no_spectral_advice(site):
    assert not any(word in get_advice(site) for word in ("mislabelled", "mixed", "hardly separate", "unlike"))


def test_mislabelled_and_mixed_polygons_are_reported(site):
    polygons = make_polygons()
    polygons.loc[7, "class"] = "urban"
    polygons.loc[2, "geometry"] = make_square(20, 18)
    polygons.to_file(site / "polygons.gpkg")
    advice = get_advice(site)
    assert "feature 8 is labelled urban, but looks like forest: it may be mislabelled" in advice
    assert "feature 3 is labelled water, but 50% of it looks like forest: it may be mixed" in advice
    assert advice.count("is labelled") == 2
    assert "feature 8 is labelled urban" in gee_lulc.run(make_project(site)).report.read_text("utf-8")


def test_inseparable_classes_are_reported(site):
    polygons = make_polygons()
    polygons.loc[[6, 8, 10], "class"] = "park"
    polygons.to_file(site / "polygons.gpkg")
    assert "park and forest hardly separate" in get_advice(site)


def test_unusual_polygon_does_not_hide_unsampled_region(site):
    image, polygons = make_image(), make_polygons()
    image[:, 52:, :] = image[:, 52:, :] * 1.5
    image[:, 3:7, 54:58] *= 4
    write_raster(site / "image.tif", image, BANDS)
    polygons.loc[len(polygons)] = polygons.iloc[-1]
    polygons.loc[len(polygons) - 1, "geometry"] = make_square(3, 54, 4)
    polygons.set_crs(CRS, allow_override=True).to_file(site / "polygons.gpkg")
    assert "unlike any sample, most of all in the south" in get_advice(site)


def test_unsampled_region_is_reported_and_suggested_first(site):
    image = make_image()
    image[:, 52:, :20], image[:, 40:, 13:20] = image[:, :8, 40:] * 3, image[:, :20, 40:47] * 3
    write_raster(site / "image.tif", image, BANDS)
    assert "unlike any sample, most of all in the south-west" in get_advice(site)
    suggestions = gpd.read_file(gee_lulc.labels_suggest(make_project(site), count=4).path).to_crs(CRS)
    assert suggestions["rank"].tolist() == [1, 2, 3, 4] and make_square(40, 0, 20).contains(suggestions.centroid[0])
    assert not suggestions.buffer(-0.5).intersects(make_polygons().union_all()).any()
    assert suggestions.centroid.distance(suggestions.centroid[0]).iloc[1:].min() > 100


def test_compare_matches_run_metrics_without_modifying_map(site):
    polygons = make_polygons()
    polygons.loc[7, "class"] = "urban"
    polygons.to_file(site / "polygons.gpkg")
    result = gee_lulc.run(make_project(site))
    before = read_output_files(result.output)
    comparison = gee_lulc.compare(make_project(site), ["rf", "LDA"])
    assert comparison.table.loc["rf", "f1"] == pytest.approx(result.accuracy["macro_f1"]) != 1
    assert pd.read_csv(comparison.path)["model"].tolist() == ["rf", "lda"]
    assert {name for name, content in read_output_files(result.output).items() if before.get(name) != content} == {
        "comparison.csv", "comparison.html", "run.json",
    }  # fmt: skip
    assert gee_lulc.run(make_project(site)).reused


def test_commands_print_metrics_as_json(site, monkeypatch):
    monkeypatch.chdir(site)
    (site / "lulc.toml").write_text(
        'imagery.source = "image.tif"\ntraining.polygons = "polygons.gpkg"\nmodel.trees = 4'
    )
    map_path = "output/classification.tif"
    commands = {
        "run": lambda output: output["accuracy"]["overall"] == 1,
        "check": lambda output: output["classes"][0]["pixels"] == 96,
        f"validation {map_path} points.geojson --size 30": lambda output: output["record"]["points"] == 30,
        f"zonal {map_path} polygons.gpkg zones.csv": lambda output: output["record"]["zones"] == 18,
        f"change {map_path} {map_path} --output change": lambda output: output["record"]["changed_hectares"] == 0,
        f"assess {map_path} labelled.gpkg --output assessed": lambda output: output["record"]["overall"] == 1,
    }
    make_polygons().set_geometry(make_polygons().centroid.translate(0, -45)).to_file(site / "labelled.gpkg")
    for command, is_expected in commands.items():
        assert is_expected(json.loads(CliRunner().invoke(app, f"{command} --json").stdout)), command
