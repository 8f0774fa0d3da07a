"""Drawing a validation sample, and assessing a map with it."""

import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
from synthetic import CRS, make_square, make_true_map, read_output_files, write_raster

from gee_lulc import LulcError
from gee_lulc.analysis.area_assessment import assess_map
from gee_lulc.analysis.class_names import read_class_names
from gee_lulc.analysis.validation_sampling import draw_validation_sample
from gee_lulc.core.legend import Legend, MapClass
from gee_lulc.io.cog import write_class_names

NAMES = {1: "Water", 2: "Forest", 3: "=<b>Urban"}
PIXEL_HECTARES = 0.01 / 0.9996**2  # hectares, on a UTM zone's central meridian


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("gee_lulc.analysis.class_raster.TILE_SIZE", 32)


@pytest.fixture
def data_directory(tmp_path):
    """A directory with truth.tif, a map that misclassifies half of the water as forest, and its unlabelled sample."""
    mapped = make_true_map().astype("uint8")
    write_raster(tmp_path / "truth.tif", mapped)
    mapped[:, 10:20] = 2
    write_raster(tmp_path / "map.tif", mapped, tags={f"CLASS_{code}": name for code, name in NAMES.items()})
    draw_validation_sample(tmp_path / "map.tif", tmp_path / "points.geojson", size=300)
    return tmp_path


def read_point_values(raster, points):
    with rasterio.open(raster) as dataset:
        return np.ravel(list(dataset.sample(points.to_crs(dataset.crs).get_coordinates().to_numpy())))


def label_sample(data_directory, format_label=int):
    """Label points.geojson in place with `format_label` of each code in truth.tif, and return its path."""
    path = data_directory / "points.geojson"
    content = json.loads(path.read_bytes())
    for feature, code in zip(
        content["features"], read_point_values(data_directory / "truth.tif", gpd.read_file(path)), strict=True
    ):
        feature["properties"]["class"] = format_label(code)
    path.write_text(json.dumps(content))
    return path


def replace_seventh_value(points, field, value):
    return points.assign(**{field: points[field].where(points.point != 7, value)})


def write_named_map(path, codes, names):
    return write_raster(path, codes.astype("uint8"), tags={f"CLASS_{code}": name for code, name in names.items()})


def test_sample_is_blind_stratified_and_deterministic(data_directory):
    before = read_output_files(data_directory)
    points = gpd.read_file(data_directory / "points.geojson")
    strata = read_point_values(data_directory / "map.tif", points)
    assert list(points.columns) == ["point", "class", "stratum_ha", "geometry"] and points["class"].isna().all()
    assert np.bincount(strata).tolist() == [0, 50, 150, 100] and points.geometry.is_unique
    assert (np.diff(strata) != 0).sum() > 100
    draw_validation_sample(data_directory / "map.tif", data_directory / "points.geojson", size=300)
    assert read_output_files(data_directory) == before


def test_sample_size_meets_target_error(data_directory):
    result = draw_validation_sample(data_directory / "map.tif", data_directory / "more.geojson", error=0.04)
    assert result.record["points"] == np.ceil(0.8 * 0.2 * (1.96 / 0.04) ** 2)
    assert result.record["error"] == pytest.approx(0.04, rel=0.01)


def test_sampling_is_area_weighted_and_excludes_nodata(tmp_path):
    codes = np.ones((160, 160), "uint8")
    codes[:, :40] = 0
    path = write_raster(tmp_path / "map.tif", codes, metres=0.5, crs="EPSG:4326", west=0, north=80, nodata=0)
    draw_validation_sample(path, tmp_path / "points.geojson", size=1500)
    points = gpd.read_file(tmp_path / "points.geojson").geometry
    assert points.x.min() > 20
    assert (points.y < 40).mean() == pytest.approx(np.sin(np.radians(40)) / np.sin(np.radians(80)), abs=0.04)


def test_labelled_sample_is_not_overwritten(data_directory):
    before = label_sample(data_directory).read_bytes()
    with pytest.raises(LulcError, match="edited"):
        draw_validation_sample(data_directory / "map.tif", data_directory / "points.geojson")
    assert (data_directory / "points.geojson").read_bytes() == before


@pytest.mark.parametrize("format_label", [int, lambda code: f" {NAMES[code].upper()}", lambda code: f"{code}.0"])
def test_areas_are_adjusted_for_misclassification(data_directory, format_label):
    result = assess_map(
        data_directory / "map.tif", label_sample(data_directory, format_label), output=data_directory / "out"
    )
    accuracy = json.loads((data_directory / "out/accuracy.json").read_bytes())
    water = accuracy["classes"][0]
    omission_rate = accuracy["matrix"][0][1] / 150
    assert water["mapped_hectares"] == pytest.approx(600 * PIXEL_HECTARES)
    assert water["hectares"] == pytest.approx((600 + 1800 * omission_rate) * PIXEL_HECTARES)
    assert water["hectares_ci95"] == pytest.approx(
        1.96 * 1800 * PIXEL_HECTARES * np.sqrt(omission_rate * (1 - omission_rate) / 149)
    )
    assert abs(water["hectares"] - 1200 * PIXEL_HECTARES) < water["hectares_ci95"]
    assert accuracy["quantity_disagreement"] == pytest.approx(omission_rate / 2) == 1 - accuracy["overall"]
    assert "Water fails" in repr(result)
    assert "<b>Urban" not in result.report.read_text("utf-8") and "'=<b>Urban" in (
        data_directory / "out/areas.csv"
    ).read_text("utf-8")


def test_strata_raster_allows_assessing_different_map(data_directory):
    points = label_sample(data_directory)
    result = assess_map(
        data_directory / "truth.tif", points, output=data_directory / "out", strata=data_directory / "map.tif"
    )
    expected = assess_map(data_directory / "map.tif", points, output=data_directory / "own")
    assert result.record["overall"] == pytest.approx(1) and not result.warnings
    np.testing.assert_allclose(result.table.hectares, expected.table.hectares)


@pytest.mark.parametrize("file_name", ["again.gpkg", "again.shp"])
def test_recorded_strata_match_explicit_strata_raster(data_directory, file_name):
    gpd.read_file(label_sample(data_directory)).to_file(data_directory / file_name)
    expected = assess_map(
        data_directory / "truth.tif",
        data_directory / file_name,
        output=data_directory / "told",
        strata=data_directory / "map.tif",
    )
    result = assess_map(data_directory / "truth.tif", data_directory / file_name, output=data_directory / "out")
    for column in ("hectares", "hectares_ci95"):
        np.testing.assert_allclose(result.table[column], expected.table[column], 1e-3, 1e-9)


def test_equal_area_strata_stay_distinct_and_scale_to_cropped_map(data_directory):
    draw_validation_sample(data_directory / "truth.tif", data_directory / "points.geojson", size=900)
    assert gpd.read_file(label_sample(data_directory)).stratum_ha.nunique() == 3
    cropped_map = write_raster(data_directory / "half.tif", make_true_map().astype("uint8")[:30])
    result = assess_map(cropped_map, data_directory / "points.geojson", output=data_directory / "out")
    np.testing.assert_allclose(result.table.hectares, 600 * PIXEL_HECTARES, 0.15)


@pytest.mark.parametrize(
    ("corrupt_points", "message"),
    [
        (lambda points: points.assign(**{"class": None}), "300 unlabelled points"),
        (lambda points: points.assign(**{"class": points["class"].where(points.point != 7)}), "empty in feature 7"),
        (lambda points: points.assign(**{"class": "Forrest"}), "Did you mean 'Forest'"),
        (lambda points: points.assign(**{"class": 40}), "not in the legend"),
        (lambda points: points.rename(columns={"class": "truth"}), "--class-field"),
        (lambda points: points.set_geometry(points.translate(1, 1)), "does not overlap"),
        (
            lambda points: points.to_crs(CRS).pipe(lambda projected: projected.set_geometry(projected.buffer(5))),
            "not single",
        ),
        (lambda points: points[points["class"] != 3], "no point where"),
        (lambda points: points.assign(stratum_ha=points.stratum_ha.where(points.point != 7)), "feature 7. Points"),
        (lambda points: replace_seventh_value(points, "stratum_ha", np.inf), "no valid stratum_ha in feature 7"),
        (lambda points: replace_seventh_value(points, "stratum_ha", 1e308), "no valid stratum_ha in feature 7"),
        (lambda points: replace_seventh_value(points, "stratum_ha", -1), "no valid stratum_ha in feature 7"),
        (lambda points: replace_seventh_value(points, "stratum_ha", 1e6), "largest is in feature 7"),
        (lambda points: replace_seventh_value(points, "class", 1.5), "in feature 7.*whole number"),
    ],
)
def test_invalid_points_raise_descriptive_error(data_directory, corrupt_points, message):
    corrupt_points(gpd.read_file(label_sample(data_directory))).to_file(data_directory / "bad.gpkg")
    with pytest.raises(LulcError, match=message):
        assess_map(data_directory / "map.tif", data_directory / "bad.gpkg", output=data_directory / "out")
    assert not read_output_files(data_directory / "out")


def test_class_absent_from_map_gets_area_estimate(data_directory):
    points = gpd.read_file(label_sample(data_directory))
    points.loc[:4, "class"] = 9
    points.loc[5, "geometry"] = points.translate(1, 1)[5]
    points.to_file(data_directory / "extra.gpkg")
    result = assess_map(data_directory / "map.tif", data_directory / "extra.gpkg", output=data_directory / "out")
    assert result.rows[3]["hectares"] > 0 and result.rows[3]["consumers"] is None
    assert "Left out 1 point" in repr(result) and "nowhere on the map" in repr(result)


@pytest.mark.parametrize(
    "values",
    [np.full((4, 4), 0.5, "float32"), np.ones((3, 4, 4), "uint8"), np.arange(400, dtype="int16").reshape(20, 20)],
)
def test_non_class_raster_is_rejected(tmp_path, values):
    with pytest.raises(LulcError, match="not a class map"):
        draw_validation_sample(write_raster(tmp_path / "image.tif", values), tmp_path / "points.geojson")


def test_class_names_are_read_from_tags_or_sidecar(data_directory):
    assert (
        read_class_names(data_directory / "map.tif") == NAMES and read_class_names(data_directory / "truth.tif") == {}
    )
    write_class_names(
        Legend((MapClass(0, "Sea", "#000000"), MapClass(3, "Forêt", "#00ff00"))), data_directory / "truth.tif"
    )
    assert read_class_names(data_directory / "truth.tif") == {0: "Sea", 3: "Forêt"}


def test_validation_records_relative_map_path_and_legend(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)
    draw_validation_sample("map.tif", "samples/points.geojson", size=30)
    metadata = json.loads((data_directory / "samples/points.geojson").read_bytes())["gee_lulc"]
    assert metadata["map"] == "../map.tif"
    assert {record["code"]: record["name"] for record in metadata["classes"]} == NAMES
    assert all(record["colour"].startswith("#") for record in metadata["classes"])


def test_codes_are_resolved_with_recorded_legend(data_directory):
    renumbered = write_named_map(
        data_directory / "new.tif", 4 - make_true_map(), {4 - code: name for code, name in NAMES.items()}
    )
    assert assess_map(renumbered, label_sample(data_directory), output=data_directory / "out").record[
        "overall"
    ] == pytest.approx(1)


@pytest.mark.parametrize("format_label", [int, NAMES.get])
def test_class_removed_from_map_is_reported_first(data_directory, format_label):
    merged = write_named_map(
        data_directory / "new.tif", np.maximum(make_true_map() - 1, 1)[:50], {1: NAMES[2], 2: NAMES[3]}
    )
    result = assess_map(merged, label_sample(data_directory, format_label), output=data_directory / "out")
    rows = {row["name"]: row for row in result.rows}
    assert result.warnings[0].startswith("Class Water is nowhere on the map") and len(result.warnings) > 1
    assert result.lines[1].startswith("Water")
    assert rows["Water"]["producers"] == 0 and rows["Water"]["producers_interval"] is None
    assert rows["Water"]["hectares_interval"][0] < 1000 * PIXEL_HECTARES < rows["Water"]["hectares_interval"][1]
    assert rows["Forest"]["producers"] == rows[NAMES[3]]["producers"] == pytest.approx(1)


def test_renamed_class_is_accepted_only_with_unchanged_area(data_directory):
    with rasterio.open(data_directory / "map.tif") as dataset:
        renamed = write_named_map(data_directory / "renamed.tif", dataset.read(1), NAMES | {2: "Woodland"})
    points = label_sample(data_directory)
    assert assess_map(renamed, points, output=data_directory / "out").rows[1]["producers"] == pytest.approx(1)
    replaced = write_named_map(data_directory / "replaced.tif", make_true_map()[:59], NAMES | {2: "Cropland"})
    with pytest.raises(LulcError, match=r"code 2 is 'Forest'.*code 2 is 'Cropland'"):
        assess_map(replaced, points, output=data_directory / "out")


def test_field_names_match_in_any_letter_case(data_directory):
    points = label_sample(data_directory)
    gpd.read_file(points).rename(columns={"class": "CLASS", "stratum_ha": "Stratum_HA"}).to_file(
        data_directory / "upper.gpkg"
    )
    expected = assess_map(data_directory / "truth.tif", points, output=data_directory / "out")
    assert (
        assess_map(data_directory / "truth.tif", data_directory / "upper.gpkg", output=data_directory / "out").record
        == expected.record
    )


def test_error_free_sample_gets_intervals_of_positive_width(tmp_path):
    map_path = write_raster(tmp_path / "map.tif", make_true_map().clip(1, 2).astype("uint8"))
    points = [make_square(5, column, 1).centroid for column in (3, 9, 30, 50)]
    gpd.GeoDataFrame({"class": [1, 1, 2, 2]}, geometry=points, crs=CRS).to_file(tmp_path / "points.gpkg")
    result = assess_map(map_path, tmp_path / "points.gpkg", output=tmp_path / "out")
    intervals = [row[f"{key}_interval"] for row in result.rows for key in ("producers", "consumers")]
    # Two points do not exclude an error rate of 84% in the smaller stratum, which leaves an accuracy of 0.7 at best.
    assert all(lower < 0.7 and upper == 1 for lower, upper in [*intervals, result.record["overall_interval"]])
    lower, upper = result.rows[0]["hectares_interval"]
    assert (
        result.rows[0]["hectares_ci95"] == pytest.approx(0)
        and lower < 0.5 * 1200 * PIXEL_HECTARES
        and upper > 2 * 1200 * PIXEL_HECTARES
    )
    for text in (repr(result), result.report.read_text("utf-8")):
        assert f"{lower:.1f}–{upper:.1f}" in text and "±" not in text
    for name in ("areas.csv", "accuracy.csv"):
        row = pd.read_csv(tmp_path / "out" / name).iloc[0]
        assert [row.hectares_interval_low, row.hectares_interval_high] == pytest.approx([lower, upper])
