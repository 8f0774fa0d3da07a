"""Spreadsheets, SCP archives and irregular GeoJSON are read without losing a feature."""

import json
import zipfile

import pandas as pd
import pyogrio
import pytest
import shapely
from synthetic import make_polygons, make_project

from gee_lulc import LulcError
from gee_lulc.workflows.project_inputs import read_polygons

POINTS = [[15.001234567, 45.15], [15.002, 45.151]]
NAMES = ["Eau", "Forêt – dense"]


def get_class_names(result):
    return [result.legend[index].name for index in result.class_indices]


def make_feature(label, **members):
    geometry = {"type": "Point", "coordinates": [15, 45]}
    return {"type": "Feature", "properties": {"class": label}, "geometry": geometry} | members


def read_entries(directory, entries, file_name="a.geojson"):
    content = json.dumps({"type": "FeatureCollection", "features": entries})
    (directory / "a.geojson").write_text(content)
    with zipfile.ZipFile(directory / "a.zip", "w") as archive:
        archive.writestr("a.geojson", content)
    return read_polygons(make_project(directory, labels=file_name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_csv_is_decoded_in_common_encodings(tmp_path, encoding):
    rows = [f"{name}\t{x}\t{y}\r\n" for name, (x, y) in zip(NAMES, POINTS, strict=True)]
    (tmp_path / "a.csv").write_bytes("".join(["CLASS\tLon\tLat\r\n", *rows]).encode(encoding))
    result = read_polygons(make_project(tmp_path, labels="a.csv"))
    assert (get_class_names(result), shapely.get_coordinates(result.shapes).tolist()) == (NAMES, POINTS)


@pytest.mark.parametrize("suffix", ["xlsx", "ods"])
def test_workbook_points_are_read(tmp_path, suffix):
    table = pd.DataFrame(POINTS, columns=["Longitude", "Latitude"]).assign(Class=NAMES)
    pyogrio.write_dataframe(table, tmp_path / f"a.{suffix}")
    result = read_polygons(make_project(tmp_path, labels=f"a.{suffix}"))
    assert (get_class_names(result), shapely.get_coordinates(result.shapes).tolist()) == (NAMES, POINTS)


def test_workbook_without_coordinates_raises_error_unless_discovered_in_directory(tmp_path):
    (tmp_path / "in").mkdir()
    make_polygons().to_file(tmp_path / "in/a.gpkg")
    pyogrio.write_dataframe(pd.DataFrame({"class": NAMES}), tmp_path / "in/legend.xlsx")
    (tmp_path / "in/~$legend.xlsx").write_text("lock")
    result = read_polygons(make_project(tmp_path, labels="in"))
    assert (len(result.shapes), result.notes) == (18, ["legend.xlsx has no sheet with coordinates, and is not used."])
    with pytest.raises(LulcError, match=r"legend\.xlsx has no header that names the coordinates"):
        read_polygons(make_project(tmp_path, labels="in/legend.xlsx"))


@pytest.mark.parametrize("suffix", ["scp", "scpx"])
def test_scp_archive_provides_class_codes_and_names(tmp_path, suffix):
    table = make_polygons([4, 5, 6]).rename(columns={"class": "macroclass_id"}).assign(class_id=range(18))
    table.to_file(tmp_path / "geometry.gpkg")
    elements = "".join(f'<macroclass id="{code}" name="c{code}"/>' for code in (4, 5, 6))
    with zipfile.ZipFile(tmp_path / f"a.{suffix}", "w") as archive:
        archive.write(tmp_path / "geometry.gpkg", "geometry.gpkg")
        archive.writestr("macroclasses.xml", f"<macroclass>{elements}</macroclass>")
    legend = read_polygons(make_project(tmp_path, labels=f"a.{suffix}")).legend
    assert [(map_class.code, map_class.name) for map_class in legend] == [(4, "c4"), (5, "c5"), (6, "c6")]


@pytest.mark.parametrize("file_name", ["a.geojson", "a.zip"])
def test_every_geojson_entry_is_used_or_reported(tmp_path, file_name):
    entries = [
        make_feature("a", id=1),
        make_feature("b", id=1, type="feature"),
        None,
        {key: value for key, value in make_feature("c", id=-1).items() if key != "type"},
        {"type": "Point", "coordinates": [15, 45]},
        make_feature("d", geometry={"type": "Polygon", "coordinates": [[]]}),
        make_feature("", properties={"Class": "e"}),
    ]
    result = read_entries(tmp_path, entries, file_name)
    assert get_class_names(result) == ["a", "b", "c", "e"]
    assert [record["polygon"] for record in result.unused] == [f"{file_name} feature {row}" for row in (3, 5, 6)]


@pytest.mark.parametrize(
    "geometry",
    [
        {"type": "Circle", "coordinates": [15, 45]},
        {"type": "Polygon", "coordinates": [[15, 45], [16, 45], [16, 46], [15, 45]]},
        {"type": "MultiPoint", "coordinates": [[15, 45], [16, None]]},
        {"type": "Point", "coordinates": [15, float("nan")]},
    ],
)
def test_malformed_geometry_error_names_feature(tmp_path, geometry):
    with pytest.raises(LulcError, match=r"a\.geojson: feature 2 has a malformed geometry"):
        read_entries(tmp_path, [make_feature("a"), make_feature("b", geometry=geometry)])


def test_repaired_polygon_is_reported_and_parts_have_same_feature_id(tmp_path):
    bow_tie = [[[15, 45], [16, 46], [16, 45], [15, 46], [15, 45]]]
    entries = [
        make_feature("a", geometry={"type": "MultiPoint", "coordinates": POINTS}),
        make_feature("b", geometry={"type": "Polygon", "coordinates": bow_tie}),
    ]
    result = read_entries(tmp_path, entries)
    assert result.notes == ["Repaired 1 invalid shape: a.geojson feature 2 (self-intersection)."]
    assert result.feature_ids.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([make_feature(f"c{index}") for index in range(251)], "251 classes"),
        ([make_feature("a", geometry=None)], "no labelled shapes"),
    ],
)
def test_class_count_errors_include_file_name(tmp_path, entries, message):
    with pytest.raises(LulcError, match=rf"a\.geojson.*{message}"):
        read_entries(tmp_path, entries)
