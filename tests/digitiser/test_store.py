"""Tests that edits preserve the user's polygons in every format, including with concurrent writers."""

import json
import sqlite3
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from multiprocessing import get_context

import geopandas as gpd
import pandas as pd
import pyogrio
import pytest
import shapely
import synthetic
from geopandas.testing import assert_geodataframe_equal

from gee_lulc import LulcError, Project
from gee_lulc.digitiser import file_editors
from gee_lulc.digitiser.edit_history import PolygonStore
from gee_lulc.digitiser.label_writer import NotEditableError
from gee_lulc.workflows.project_inputs import read_aoi, read_polygons

from .conftest import make_lonlat_square

parametrize_editable_formats = pytest.mark.parametrize("name", ["mine.geojson", "mine.gpkg"])
INITIAL_COUNTS = {"water": 6, "forest": 6, "urban": 6}


def make_annotated_polygons():
    return synthetic.make_polygons().assign(note=[f"née {index}" for index in range(18)], visit=range(18))


def count_training_polygons(project):
    polygons = read_polygons(project if isinstance(project, Project) else Project.load(project))
    return Counter(polygons.legend[class_index].name for class_index in polygons.class_indices)


@cache
def get_cached_connection(path):
    return sqlite3.connect(path, isolation_level=None)


def execute_external_sql(path, statement):
    """Execute `statement` as QGIS does: from a separate process that keeps the file and its write-ahead log open."""
    return get_cached_connection(path).execute(statement).fetchall()


def get_shape_key(store, row):
    return next(shape.key for shape in store.shapes if shape.row == row)


@parametrize_editable_formats
def test_edits_are_saved_immediately_and_undo_restores_file(project_factory, site, name):
    store = PolygonStore(project_factory(name, make_annotated_polygons()))
    before = gpd.read_file(site / name)
    store.save_drawing(make_lonlat_square(55, 25), "forest")
    store.save_drawing(make_lonlat_square(2, 10, 5), "water", replaces=get_shape_key(store, 1))
    store.relabel_shape(get_shape_key(store, 2), "urban")
    store.delete_shape(get_shape_key(store, 3))

    after = gpd.read_file(site / name)
    assert after.crs == synthetic.CRS
    assert list(after["note"][:-1]) == list(before["note"].drop(2))
    assert list(after["class"][[0, 1, 17]]) == ["water", "urban", "forest"]
    assert after.geometry[0].equals_exact(synthetic.make_square(2, 10, 5), 1e-6)
    assert after.geometry[17].equals_exact(synthetic.make_square(55, 25), 1e-6)
    assert PolygonStore(site).shapes.by_key[get_shape_key(store, 2)].attributes["note"] == "née 1"
    while store.can_undo:
        store.undo_edit()
    assert_geodataframe_equal(gpd.read_file(site / name), before)


def test_geojson_keeps_ids_and_foreign_members(project_factory, site):
    content = json.loads(synthetic.make_polygons().to_crs(4326).to_json()) | {"credit": {"by": "me"}}
    for index, feature in enumerate(content["features"]):
        feature.update(id=100 - index, title="t")
        feature["properties"]["nested"] = {"list": [index]}
    (site / "mine.geojson").write_text(json.dumps(content))
    (site / "mine.geojson").chmod(0o640)
    store = PolygonStore(project_factory("mine.geojson"))
    store.delete_shape(store.shapes.find_shape_at(make_lonlat_square(2, 3).centroid, 0).key)
    del content["features"][0]
    assert json.loads((site / "mine.geojson").read_text("utf-8")) == content
    assert (site / "mine.geojson").stat().st_mode & 0o777 == 0o640


def test_geopackage_keeps_geometry_type_spatial_index_and_other_tables(project_factory, site):
    path = project_factory("mine.gpkg", make_annotated_polygons(), layer='my "layer"', promote_to_multi=True)
    pyogrio.write_dataframe(pd.DataFrame({"style": ["red"]}), site / "mine.gpkg", "layer_styles")
    with ProcessPoolExecutor(1, get_context("spawn")) as qgis:
        qgis.submit(execute_external_sql, site / "mine.gpkg", "PRAGMA journal_mode = WAL").result()
        store = PolygonStore(path)
        qgis.submit(execute_external_sql, site / "mine.gpkg", 'DELETE FROM "my ""layer""" WHERE fid = 1').result()
        store.refresh_snapshot()
        assert store.shapes.counts["water"] == 5
        store.save_drawing(make_lonlat_square(55, 55), "urban")
        assert qgis.submit(
            execute_external_sql, site / "mine.gpkg", 'SELECT count(*) FROM "my ""layer"""'
        ).result() == [(18,)]
    matches = pyogrio.read_dataframe(site / "mine.gpkg", 0, bbox=synthetic.make_square(56, 56, 1).bounds)
    assert list(matches.geom_type) == ["MultiPolygon"]
    assert list(pyogrio.read_dataframe(site / "mine.gpkg", "layer_styles")["style"]) == ["red"]


@parametrize_editable_formats
def test_concurrent_stores_save_all_drawings(project_factory, name):
    path = project_factory(name, make_annotated_polygons())

    def draw_column(column):
        store = PolygonStore(path)
        for step in range(6):
            store.save_drawing(make_lonlat_square(9 * step, column, 2), "forest")

    with ThreadPoolExecutor() as pool:
        list(pool.map(draw_column, [34, 37]))
    assert count_training_polygons(path) == INITIAL_COUNTS | {"forest": 18}


@parametrize_editable_formats
def test_external_edit_is_preserved(project_factory, site, name):
    store = PolygonStore(project_factory(name, make_annotated_polygons()))
    first, second, third = (get_shape_key(store, row) for row in (1, 2, 3))
    external_frame = make_annotated_polygons()
    external_frame.loc[0, "note"], external_frame.loc[1, "class"] = "checked", "forest"
    external_frame.loc[2, "geometry"] = synthetic.make_square(20, 12)
    external_frame[::-1].to_file(site / name)

    store.relabel_shape(first, "urban")
    with pytest.raises(LulcError, match="Another program has changed"):
        store.delete_shape(second)
    store.save_drawing(make_lonlat_square(20, 0), "water", replaces=third)
    after = gpd.read_file(site / name)
    assert list(zip(after["class"], after["note"], strict=True))[15:18] == [
        ("water", "née 2"), ("forest", "née 1"), ("urban", "checked"),
    ]  # fmt: skip
    assert after.geometry[15].equals(synthetic.make_square(20, 12))
    assert after.geometry[18].equals_exact(synthetic.make_square(20, 0), 1e-6)
    assert "saved beside it" in store.notes[0]


def test_save_retries_after_concurrent_modification(project_factory, site, monkeypatch):
    path = project_factory("mine.geojson", make_annotated_polygons())
    store, to_json = PolygonStore(path), file_editors.GeoJsonEditor.to_json

    def serialise_after_external_write(editor):
        monkeypatch.setattr(file_editors.GeoJsonEditor, "to_json", to_json)
        make_annotated_polygons()[1:].to_file(site / "mine.geojson")
        return to_json(editor)

    monkeypatch.setattr(file_editors.GeoJsonEditor, "to_json", serialise_after_external_write)
    store.save_drawing(make_lonlat_square(55, 25), "forest")
    assert count_training_polygons(path) == {"water": 5, "forest": 7, "urban": 6}


def test_drawings_overwritten_by_stale_copy_can_be_restored(project_factory, site):
    path = project_factory("mine.geojson", make_annotated_polygons())
    store = PolygonStore(path)
    store.save_drawing(make_lonlat_square(55, 25), "forest")
    make_annotated_polygons().to_file(site / "mine.geojson")
    store.refresh_snapshot()
    assert len(store.lost_drawings) == 1
    store.restore_lost_drawings()
    assert count_training_polygons(path)["forest"] == 7


@parametrize_editable_formats
def test_unsaved_drawing_persists_across_stores(project_factory, site, name):
    path = project_factory(name, make_annotated_polygons())
    (site / name).chmod(0o444)
    with pytest.raises(LulcError, match=f"{name} can't be written: it is read-only"):
        PolygonStore(path).save_drawing(make_lonlat_square(55, 25), "forest")
    assert count_training_polygons(path) == INITIAL_COUNTS
    (site / name).chmod(0o644)
    first, second = PolygonStore(path), PolygonStore(path)
    first.save_pending_drawings(), second.save_pending_drawings()
    assert count_training_polygons(path)["forest"] == 7
    assert not PolygonStore(path).unsaved.drawings


@pytest.mark.parametrize("name", ["new/drawn.geojson", "new/drawn.gpkg", "new/drawn.shp", None])
def test_project_without_polygons_supports_drawing_and_undo(project_factory, name):
    path = project_factory(name)
    if name is None:
        path.write_text('[imagery]\nsource = "image.tif"\n')
    store = PolygonStore(path)
    for label, column in ("Water", 3), ("Forest", 23):
        store.add_class(label)
        store.save_drawing(make_lonlat_square(2, column), label)
    assert count_training_polygons(path) == {"Water": 1, "Forest": 1}
    while store.can_undo:
        store.undo_edit()
    assert not list(store.shapes) and not Project.load(path).classes
    store.save_drawing(make_lonlat_square(2, 3), "Again")
    assert store.shapes.counts == {"Again": 1}


def test_empty_integer_layer_stores_class_codes(project_factory, site):
    path = project_factory("mine.gpkg", synthetic.make_polygons([1, 2, 3])[:0], geometry_type="Polygon")
    store = PolygonStore(path)
    for label, column in ("Water", 3), ("Forest", 23):
        store.save_drawing(make_lonlat_square(2, column), store.add_class(label).name)
    assert list(gpd.read_file(site / "mine.gpkg")["class"]) == [1, 2]
    assert count_training_polygons(path) == {"Water": 1, "Forest": 1}


@pytest.mark.parametrize("name", ["mine.shp", "mine.fgb"])
def test_other_formats_are_never_written(project_factory, site, name):
    path = project_factory(name, make_annotated_polygons())
    originals = {file: file.read_bytes() for file in site.glob("mine.*")}
    store = PolygonStore(path)
    store.save_drawing(make_lonlat_square(55, 25), "forest")
    assert Project.load(path).training.polygons == [name, "training_polygons/out-drawn.geojson"]
    water = store.shapes.find_shape_at(make_lonlat_square(2, 3).centroid, 0).key
    with pytest.raises(NotEditableError):
        store.delete_shape(water)
    store.make_editable_copy()
    assert store.shapes.by_key[water].attributes == {"class": "water", "note": "née 0", "visit": 0}
    store.delete_shape(water)
    assert count_training_polygons(path) == {"water": 5, "forest": 7, "urban": 6}
    assert {file: file.read_bytes() for file in site.glob("mine.*")} == originals


def test_drawing_preserves_classes_from_layer_names(project_factory, site):
    for label, layer in synthetic.make_polygons().groupby("class"):
        layer[["geometry"]].to_file(site / "layers.gpkg", layer=f"cls_{label}")
    path = project_factory("layers.gpkg")
    PolygonStore(path).save_drawing(make_lonlat_square(55, 25), "forest")
    assert count_training_polygons(path) == INITIAL_COUNTS | {"forest": 7}


def test_editable_copy_of_kml_preserves_classes(project_factory):
    path = project_factory("mine.kml", synthetic.make_polygons().rename(columns={"class": "Name"}).to_crs(4326))
    store = PolygonStore(path)
    store.save_drawing(make_lonlat_square(55, 25), "forest")
    assert count_training_polygons(path) == INITIAL_COUNTS | {"forest": 7}
    store.make_editable_copy()
    store.delete_shape(store.shapes.find_shape_at(make_lonlat_square(2, 3).centroid, 0).key)
    assert count_training_polygons(path) == {"water": 5, "forest": 7, "urban": 6}


def test_drawing_with_point_layer_creates_polygon_file(project_factory):
    points = synthetic.make_polygons()
    path = project_factory("mine.gpkg", points.set_geometry(points.centroid))
    store = PolygonStore(path)
    assert store.save_drawing(make_lonlat_square(55, 25), "forest").layer.path.name == "out-drawn.geojson"
    assert count_training_polygons(path) == INITIAL_COUNTS | {"forest": 7}


@parametrize_editable_formats
@pytest.mark.parametrize("labels", [list(synthetic.SPECTRA), [0, 10, 20], ["0", "10", "20"], "paired"])
def test_classes_are_added_renamed_and_recoloured(project_factory, site, name, labels):
    paired = synthetic.make_polygons().assign(lc_code=sorted([7, 8, 9] * 6))
    frame = paired if labels == "paired" else synthetic.make_polygons(labels)
    path = project_factory(name, frame)
    store, before = PolygonStore(path), count_training_polygons(path)
    old_class = store.shapes.legend[0]
    store.change_class(old_class.name, "Lake", "#010203")
    store.save_drawing(make_lonlat_square(55, 5), "Lake")
    store.save_drawing(make_lonlat_square(55, 25), store.add_class("Orchard").name)

    legend = read_polygons(Project.load(path)).legend
    assert (legend[0].code, legend[0].name, legend[0].colour) == (old_class.code, "Lake", "#010203")
    assert legend == store.shapes.legend
    assert (count_training_polygons(path)["Lake"], count_training_polygons(path)["Orchard"]) == (7, 1)
    assert gpd.read_file(site / name)["class"].dtype.kind == frame["class"].dtype.kind
    assert "# My own comment." in path.read_text("utf-8") and "# mine" in path.read_text("utf-8")
    while store.can_undo:
        store.undo_edit()
    assert count_training_polygons(path) == before


@pytest.mark.parametrize(
    ("name", "message"), [("  ", "needs a name"), ("12", "not just a number"), ("WATER", "already")]
)
def test_invalid_class_name_is_rejected(project_factory, name, message):
    path = project_factory()
    before = path.read_text("utf-8")
    with pytest.raises(LulcError, match=message):
        PolygonStore(path).add_class(name)
    assert path.read_text("utf-8") == before


def test_set_aoi_writes_new_file(project_factory):
    path = project_factory()
    store = PolygonStore(Project.load(path))
    store.set_aoi(make_lonlat_square(0, 0, 30))
    store.set_aoi(make_lonlat_square(0, 0, 40))
    assert read_aoi(Project.load(path)).km2 == pytest.approx(0.16, rel=0.01)
    store.undo_edit()
    assert read_aoi(Project.load(path)).km2 == pytest.approx(0.09, rel=0.01)
    with pytest.raises(LulcError, match="too large"):
        store.set_aoi(shapely.box(0, 0, 50, 50))


def test_project_without_file_is_modified_in_memory(site):
    project = synthetic.make_project(site)
    store = PolygonStore(project)
    store.save_drawing(make_lonlat_square(55, 25), store.add_class("Orchard").name)
    store.change_class("Orchard", "Orchard", "orange")
    assert read_polygons(project).legend[-1].colour == "#ffa500"
    assert not list(site.glob("*.toml"))
