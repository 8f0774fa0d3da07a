"""Class names in sidecar files, and the meaning of 0, in every command that reads a class raster."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
import pytest
from synthetic import CRS, make_project, make_square, make_true_map, write_raster

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.analysis.class_names import read_class_names

NAMES = {1: "Water", 2: "Forêt", 3: "Urban"}


def write_vat(raster_path, names):
    table = pd.DataFrame({"VALUE": list(names), "Color": "#102030", "Note": "x", "CLASS_NAME": list(names.values())})
    pyogrio.write_dataframe(table, f"{raster_path}.vat.dbf", driver="ESRI Shapefile")


def write_paletted_qml(raster_path, names):
    entries = "".join(f'<paletteEntry value="{code}" label="{name}"/>' for code, name in ({0: "0"} | names).items())
    raster_path.with_suffix(".qml").write_text(f"<qgis><colorPalette>{entries}</colorPalette></qgis>", "utf-8")


def write_pseudocolour_qml(raster_path, names):
    items = "".join(f'<item value="{code}.0" label="{code} - {name}"/>' for code, name in names.items())
    raster_path.with_suffix(".qml").write_text(f"<qgis><colorrampshader>{items}</colorrampshader></qgis>", "utf-8")


def write_envi_header(raster_path, names):
    class_names = ",\n ".join(names.get(code, "") for code in range(max(names) + 1))
    raster_path.with_suffix(".hdr").write_text(f"ENVI\nclass names = {{\n {class_names}}}\n", "cp1252")


def write_map(path, names=None, **options):
    """Write the three stripes of `make_true_map`, with 0 in the top 20 rows."""
    codes = make_true_map().astype("uint8")
    codes[:20] = 0
    return write_raster(path, codes, tags={f"CLASS_{code}": name for code, name in (names or {}).items()}, **options)


def write_zone(directory):
    gpd.GeoDataFrame(geometry=[make_square(0, 0, 60)], crs=CRS).to_file(directory / "zone.gpkg")
    return directory / "zone.gpkg"


def write_points(path, labels):
    """Write three points in the zeros, then three in each stripe, for as many of the last groups as `labels` has."""
    origins = [(5, 5), (30, 5), (30, 25), (30, 45)][-len(labels) :]
    points = [make_square(row + step, column, 1).centroid for row, column in origins for step in range(3)]
    gpd.GeoDataFrame({"class": np.repeat(labels, 3)}, geometry=points, crs=CRS).to_file(path)
    return path


@pytest.mark.parametrize("write_sidecar", [write_vat, write_paletted_qml, write_pseudocolour_qml, write_envi_header])
def test_sidecar_names_match_classes_with_other_codes(tmp_path, write_sidecar):
    before = write_raster(tmp_path / "before.tif", make_true_map().astype("uint8"))
    after = write_raster(tmp_path / "after.tif", (4 - make_true_map()).astype("uint8"))
    write_sidecar(before, NAMES)
    write_sidecar(after, {4 - code: name for code, name in NAMES.items()})
    assert read_class_names(before) == NAMES
    assert gee_lulc.change(before, after, output=tmp_path / "out").record["changed_hectares"] == 0


def test_tags_take_precedence_and_damaged_sidecars_are_ignored(tmp_path):
    path = write_map(tmp_path / "map.tif", {1: "Lake", 2: "2"})
    write_envi_header(path, NAMES)
    for name in ("map.tif.vat.dbf", "map.tif.aux.xml", "map.qml"):
        (tmp_path / name).write_bytes(b"<\xff")
    assert read_class_names(path) == NAMES | {1: "Lake"}


@pytest.mark.parametrize("names", [NAMES, NAMES | {0: "Unclassified"}])
def test_unclassified_zero_is_no_data_in_every_command(site, names):
    path = write_map(site / "map.tif", names)
    complete = write_raster(site / "complete.tif", make_true_map().astype("uint8"))
    sample = gee_lulc.validation(path, site / "sample.geojson", size=150)
    zones = gee_lulc.zonal(path, write_zone(site), site / "zones.csv")
    assessment = gee_lulc.assess(path, write_points(site / "points.gpkg", [1, 2, 3]), output=site / "assessment")
    change = gee_lulc.change(path, complete, output=site / "change")
    starter = gee_lulc.labels_starter(make_project(site, labels="starter.geojson"), path)
    for result in (sample, zones, assessment):
        assert [row["code"] for row in result.rows] == [1, 2, 3]
    assert change.record["changed_hectares"] == 0 and list(starter.polygons) == list(NAMES.values())
    for result in (sample, zones, assessment, change, starter):
        assert ("excluded as unclassified" in repr(result)) == (0 not in names)


@pytest.mark.parametrize("names", [{}, {1: "Water"}, NAMES | {0: "Background"}])
def test_zero_is_class_without_contrary_evidence(tmp_path, names):
    result = gee_lulc.zonal(write_map(tmp_path / "map.tif", names), write_zone(tmp_path), tmp_path / "zones.csv")
    assert [row["code"] for row in result.rows] == [0, 1, 2, 3]
    assert ("--nodata 0" in repr(result)) == (0 not in names)


def test_named_class_equal_to_nodata_is_rejected(site):
    path = write_map(site / "map.tif", NAMES | {0: "Cropland"}, nodata=0)
    for run_command in (
        lambda: gee_lulc.validation(path, site / "sample.geojson"),
        lambda: gee_lulc.zonal(path, write_zone(site), site / "zones.csv"),
        lambda: gee_lulc.change(path, path, output=site / "change"),
        lambda: gee_lulc.labels_starter(make_project(site, labels="starter.geojson"), path),
    ):
        with pytest.raises(LulcError, match=r"no-data value 0.*'Cropland'.*--unset-nodata"):
            run_command()


@pytest.mark.parametrize(("options", "message"), [({"nodata": 0}, "no-data value 0"), ({"names": NAMES}, "not name 0")])
def test_points_labelled_zero_on_masked_zeros_are_rejected(tmp_path, options, message):
    points = write_points(tmp_path / "points.gpkg", [0, 1, 2, 3])
    with pytest.raises(LulcError, match=rf"{message}.*3 points there \(feature 1, 2, 3\)"):
        gee_lulc.assess(write_map(tmp_path / "map.tif", **options), points, output=tmp_path / "out")


def test_starter_reads_class_raster_from_url(site, server):
    write_map(server.directory / "map.tif", NAMES)
    result = gee_lulc.labels_starter(make_project(site, labels="starter.geojson"), f"{server.url}/map.tif?token=secret")
    assert list(result.polygons) == list(NAMES.values())
    assert "secret" not in repr(result) + result.path.read_text("utf-8")
