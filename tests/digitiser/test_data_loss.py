"""Edits that must not lose, duplicate, mislabel or misplace data, tested on the widget without a browser."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import geopandas as gpd
import numpy as np
import psutil
import pytest
import requests
import shapely
import synthetic

import gee_lulc
from gee_lulc.digitiser import edit_history, preview_model
from gee_lulc.digitiser.composite_view import View
from gee_lulc.digitiser.edit_history import PolygonStore
from gee_lulc.digitiser.label_snapshot import LabelSnapshot
from gee_lulc.digitiser.pending_edits import Drawing, PendingDrawings
from gee_lulc.io.workspace import Workspace

from .browser import wait_until
from .conftest import make_lonlat_square
from .test_app import find_choices, get_colour_at, read_panel_text, simulate_drawing


def send_draw_event(digitiser, action, geometry):
    event = {"event": f"pm:{action}", "geo_json": [{"type": "Feature", "geometry": geometry}]}
    digitiser.mode.canvas.draw_control._handle_leaflet_event(None, event, None)


def poll_and_wait(digitiser):
    digitiser.wait()
    digitiser.mode.poll_files()
    digitiser.wait()


def read_labels(path):
    return [feature["properties"]["class"] for feature in json.loads(path.read_bytes())["features"]]


def write_points(map_path, points_path, metadata=None):
    points_path.parent.mkdir(parents=True, exist_ok=True)
    gee_lulc.validation(map_path, points_path, size=6, min_per_class=2)
    if metadata:
        points_path.write_text(json.dumps(json.loads(points_path.read_bytes()) | {"gee_lulc": metadata}))
    return points_path


def write_class_map(path, names, class_width=15):
    codes = np.tile((np.arange(60) // class_width).clip(max=2) + 1, (1, 60, 1)).astype("uint8")
    synthetic.write_raster(path, codes, tags={f"CLASS_{code}": name for code, name in enumerate(names, 1)})
    return path


@pytest.mark.parametrize("name", ["mine.geojson", "mine.gpkg"])
def test_degenerate_geometry_changes_no_file(digitiser_factory, project_factory, site, name):
    digitiser = digitiser_factory(path := project_factory(name, synthetic.make_polygons()))
    expected_files = [(site / name).read_bytes(), path.read_bytes()]
    corner, opposite_corner = shapely.get_coordinates(make_lonlat_square(30, 30))[[0, 2]].tolist()
    rings = [[], [[]], [[None]], [[corner] * 5], [[corner, opposite_corner, corner]]]
    for tool, action in [("Select", "vertexremoved"), ("Box", "create"), ("Area", "create")]:
        for coordinates in rings:
            digitiser.mode.panel.tool_selector.value = tool
            digitiser.mode.select_shape(next(iter(digitiser.mode.store.shapes)).key)
            digitiser.mode.panel.message.show_info()
            send_draw_event(digitiser, action, {"type": "Polygon", "coordinates": coordinates})
            digitiser.mode.poll_files()
            assert "at least three corners" in read_panel_text(digitiser)
    assert [(site / name).read_bytes(), path.read_bytes()] == expected_files
    assert not PolygonStore(path).unsaved.drawings


def test_empty_drawing_queued_by_previous_release_is_discarded(project_factory, site):
    path = project_factory("mine.geojson", synthetic.make_polygons())
    PendingDrawings(site / "out").add_drawing(Drawing("POLYGON EMPTY", "water", "0123456789abcdef"))
    assert PolygonStore(path).save_pending_drawings() == []
    assert len(gpd.read_file(site / "mine.geojson")) == 18


def test_shape_outside_crs_range_is_rejected_without_blocking_queue(project_factory):
    store = PolygonStore(project_factory("mine.geojson", synthetic.make_polygons()))
    longitude = make_lonlat_square(0, 0).centroid.x + 90
    with pytest.raises(gee_lulc.LulcError, match="outside the valid range"):
        store.save_drawing(shapely.box(longitude - 1, 0, longitude + 1, 1), "forest")
    store.save_drawing(make_lonlat_square(55, 25), "forest")
    assert store.shapes.counts["forest"] == 7


def test_failure_after_write_does_not_duplicate_feature(project_factory, site, monkeypatch):
    store = PolygonStore(project_factory("mine.geojson", synthetic.make_polygons()))
    longitude_offset = np.array([360, 0])  # as on the map's next copy of the world; it is read back without the offset
    monkeypatch.setattr(LabelSnapshot, "get_shape_in_row", lambda *_: next(iter([])))
    with pytest.raises(StopIteration):
        store.save_drawing(shapely.transform(make_lonlat_square(55, 25), lambda xy: xy + longitude_offset), "forest")
    assert store.save_pending_drawings() == []
    assert len(gpd.read_file(site / "mine.geojson")) == 19


def test_undone_pending_drawing_is_not_saved_by_second_store(project_factory, site):
    first = PolygonStore(path := project_factory())
    (site / "polygons.gpkg").chmod(0o444)
    with pytest.raises(gee_lulc.LulcError, match="read-only"):
        first.save_drawing(make_lonlat_square(55, 25), "forest")
    PolygonStore(path).undo_edit()
    (site / "polygons.gpkg").chmod(0o644)
    assert first.save_pending_drawings() == []


def run_before_next_edit_lock(monkeypatch, action):
    """Call `action` once, while the next edit waits for the edit lock."""
    acquire_edit_lock = edit_history.acquire_edit_lock

    def acquire_after_action():
        monkeypatch.setattr(edit_history, "acquire_edit_lock", acquire_edit_lock)
        action()
        return acquire_edit_lock()

    monkeypatch.setattr(edit_history, "acquire_edit_lock", acquire_after_action)


def test_drawing_saved_and_undone_during_lock_wait_is_not_saved_again(project_factory, site, monkeypatch):
    path = project_factory()
    PendingDrawings(site / "out").add_drawing(Drawing(make_lonlat_square(55, 25).wkt, "forest"))
    first, second = PolygonStore(path), PolygonStore(path)

    def save_and_undo():
        first.save_pending_drawings()
        first.undo_edit()

    run_before_next_edit_lock(monkeypatch, save_and_undo)
    assert second.save_pending_drawings() == []
    assert PolygonStore(path).shapes.counts["forest"] == 6


def test_save_drawing_returns_shape_that_second_store_saved_first(project_factory, monkeypatch):
    store = PolygonStore(path := project_factory())
    add_drawing = store.unsaved.add_drawing

    def add_and_save_from_second_store(drawing):
        add_drawing(drawing)
        PolygonStore(path).save_pending_drawings()

    monkeypatch.setattr(store.unsaved, "add_drawing", add_and_save_from_second_store)
    assert store.save_drawing(make_lonlat_square(55, 25), "forest").row == 19
    assert store.shapes.counts["forest"] == 7
    assert not store.unsaved.drawings


def assert_imagery_is_aligned(digitiser, expected_imagery):
    view = View(make_lonlat_square(10, 12, 16).bounds, 64, 64)
    canvas, legend = digitiser.mode.canvas, digitiser.mode.store.shapes.legend
    assert canvas.imagery.grid == expected_imagery.grid
    assert (
        canvas.imagery.render_view(view, "True colour") == expected_imagery.render_view(view, "True colour") is not None
    )
    colours = [get_colour_at(canvas.classification, make_lonlat_square(30, column, 1).centroid) for column in (17, 22)]
    assert colours == [legend[0].colour, legend[1].colour]


def test_second_tab_reloads_composite_after_concurrent_write(digitiser_factory, project_factory, site):
    first, second = digitiser_factory(path := project_factory()), digitiser_factory(path)
    first.mode.close()
    with Workspace.lock_directory(site / "out"):  # as the first tab's kernel does while it makes the composite
        first.mode.store.set_aoi(make_lonlat_square(8, 10, 45))
        poll_and_wait(second)
    gee_lulc.composite(path)
    poll_and_wait(second)
    assert second.mode.canvas.imagery.grid.width < 50
    assert_imagery_is_aligned(second, digitiser_factory(path).mode.canvas.imagery)


def test_aoi_set_during_run_is_composited_after_lock_release(digitiser_factory, project_factory, site):
    digitiser = digitiser_factory(path := project_factory())
    with Workspace.lock_directory(site / "out"):
        digitiser.mode.set_area(make_lonlat_square(8, 10, 45))
        assert "Another process is writing" in read_panel_text(digitiser)
    poll_and_wait(digitiser)
    assert digitiser.mode.canvas.imagery.grid.width < 50
    assert_imagery_is_aligned(digitiser, digitiser_factory(path).mode.canvas.imagery)


def test_validation_tab_reloads_replaced_composite(digitiser_factory, project_factory, site):
    points = write_points(gee_lulc.run(path := project_factory()).classification, site / "points.geojson")
    validation_tab, drawing_tab = digitiser_factory(path, validation=points), digitiser_factory(path)
    stale_imagery = validation_tab.mode.canvas.imagery
    drawing_tab.mode.set_area(make_lonlat_square(8, 10, 45))
    drawing_tab.wait()
    assert stale_imagery.render_view(stale_imagery.full_view, "True colour") is None
    validation_tab.mode.show_point(1)
    assert validation_tab.mode.canvas.imagery.grid == drawing_tab.mode.canvas.imagery.grid != stale_imagery.grid
    assert gee_lulc.composite(path).reused


def test_aoi_outside_imagery_is_reverted(digitiser_factory, project_factory):
    digitiser = digitiser_factory(path := project_factory())
    digitiser.mode.set_area(make_lonlat_square(500, 500, 30))
    assert "keeps its previous area" in read_panel_text(digitiser) and "accuracy on held-out" in read_panel_text(
        digitiser
    )
    assert gee_lulc.Project.load(path).aoi is None


@pytest.mark.parametrize("has_composite", [True, False])
def test_project_with_aoi_outside_imagery_opens(digitiser_factory, project_factory, site, has_composite):
    path = project_factory()
    if has_composite:
        gee_lulc.composite(path)
    PolygonStore(path).set_aoi(make_lonlat_square(500, 500, 30))
    digitiser = digitiser_factory(path)
    assert "choose Area" in read_panel_text(digitiser) and digitiser.mode.panel.tool_selector.value == "Area"
    digitiser.mode.set_area(make_lonlat_square(0, 0, 50))
    assert "accuracy on held-out" in read_panel_text(digitiser)
    (site / "image.tif").unlink()
    with pytest.raises(gee_lulc.LulcError, match=r"image\.tif"):
        digitiser_factory(path)


def test_suggestion_button_deselects_polygon(digitiser_factory, project_factory):
    digitiser = digitiser_factory(project_factory())
    simulate_drawing(digitiser, "forest", make_lonlat_square(55, 33))
    digitiser.wait()
    digitiser.mode.panel.suggestion_button.click()
    assert "yellow square" in read_panel_text(digitiser) and digitiser.mode.panel.selection_box.layout.display == "none"
    digitiser.mode.panel.class_dropdown.value = "water"
    assert digitiser.mode.store.shapes.counts["forest"] == 7


@pytest.mark.parametrize("labels", [list(synthetic.SPECTRA), [10, 20, 30]])
def test_active_class_tracks_external_rename_and_undo(digitiser_factory, project_factory, labels):
    first, second = (
        digitiser_factory(path := project_factory(frame=synthetic.make_polygons(labels))),
        digitiser_factory(path),
    )
    original_name = first.mode.store.shapes.legend[2].name
    first.mode.select_class(original_name), second.mode.select_class(original_name)
    first.mode.change_class(name="Town")
    second.mode.add_shape(make_lonlat_square(55, 45))
    assert second.mode.store.shapes.counts["Town"] == 7
    first.mode.undo_edit()
    first.mode.add_shape(make_lonlat_square(55, 52))
    assert first.mode.store.shapes.counts[original_name] == 8


@pytest.mark.parametrize("labels", [["water", "forest", "urban", "orchard"], [10, 20, 30, 15]])
def test_class_stays_active_after_last_polygon_is_deleted(digitiser_factory, project_factory, labels):
    frame, names = synthetic.make_polygons(labels[:3]), list(map(str, labels))
    frame.loc[8, "class"] = labels[3]
    digitiser = digitiser_factory(project_factory(frame=frame))
    digitiser.mode.select_class(names[3])
    digitiser.mode.select_shape(digitiser.mode.store.shapes.list_class_shapes(names[3])[0].key)
    digitiser.mode.delete_shape()
    digitiser.mode.add_shape(make_lonlat_square(55, 25))
    assert digitiser.mode.store.shapes.counts == dict(zip(names, [6, 5, 6, 1], strict=True))


def test_quick_preview_balances_classes_regardless_of_polygon_size(digitiser_factory, project_factory, site):
    synthetic.write_raster(site / "image.tif", synthetic.make_image(size=300), synthetic.BANDS)
    geometries = [
        synthetic.make_square(row, col, size_pixels) for col, size_pixels in [(0, 95), (110, 12)] for row in (0, 150)
    ]
    frame = gpd.GeoDataFrame({"class": ["water"] * 2 + ["forest"] * 2}, geometry=geometries, crs=synthetic.CRS)
    samples = digitiser_factory(project_factory(frame=frame)).mode.preview_controller.assessment.samples
    assert Counter(preview_model._subsample_classes(samples).class_indices) == {
        0: preview_model.QUICK_SAMPLE_COUNT,
        1: preview_model.QUICK_SAMPLE_COUNT,
    }


def test_validation_uses_recorded_legend_when_map_is_missing(digitiser_factory, project_factory, site, tmp_path):
    map_path = write_class_map(tmp_path / "other/map.tif", ["lake", "wood", "town"])
    points = write_points(map_path, site / "points.geojson")
    map_path.unlink()
    assert list(find_choices(digitiser_factory(project_factory(), validation=points))) == [
        "lake",
        "wood",
        "town",
        "None of these",
    ]


@pytest.mark.parametrize("base", ["samples/2024", "samples", "project", "working"])
def test_legacy_relative_map_path_is_resolved(digitiser_factory, project_factory, site, tmp_path, monkeypatch, base):
    gee_lulc.run(path := project_factory())  # has the same relative path, and other classes
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    map_name = "maps/other.tif" if base == "project" else "out/classification.tif"
    map_path = write_class_map((site if base == "project" else tmp_path / base) / map_name, ["lake", "wood", "town"])
    points = write_points(map_path, tmp_path / "samples/2024/points.geojson", {"map": map_name})
    assert list(find_choices(digitiser_factory(path, validation=points))) == ["lake", "wood", "town", "None of these"]


def test_missing_map_fallback_requires_matching_class_areas(digitiser_factory, project_factory, site, tmp_path):
    project_map = gee_lulc.run(path := project_factory()).classification
    moved_map = shutil.copy(project_map, tmp_path / "moved.tif")
    points = write_points(moved_map, site / "points.geojson", {"map": "missing/map.tif"})
    digitiser = digitiser_factory(path, validation=points)
    assert list(find_choices(digitiser))[:3] == list(synthetic.SPECTRA)
    assert "records for missing/map.tif" in read_panel_text(digitiser)
    other_map = write_class_map(tmp_path / "other.tif", ["lake", "wood", "town"])
    points = write_points(other_map, site / "other.geojson", {"map": "missing/map.tif"})
    with pytest.raises(gee_lulc.LulcError, match=r"missing/map\.tif, which was not found.*gee_lulc\.map"):
        digitiser_factory(path, validation=points)


def test_none_of_these_code_skips_named_classes_without_pixels(digitiser_factory, project_factory, site):
    map_path = write_class_map(site / "map.tif", ["lake", "wood", "town", "snow"])
    points = write_points(map_path, site / "points.geojson")
    collection = json.loads(points.read_bytes())
    collection["features"][0]["properties"]["class"] = 1  # so that the field is numeric
    points.write_text(json.dumps(collection))
    find_choices(digitiser_factory(project_factory(), validation=points))["None of these"].click()
    assert read_labels(points)[1] == 5


def test_validation_label_is_undone_unless_another_tab_changed_it(digitiser_factory, project_factory, site):
    points = write_points(write_class_map(site / "map.tif", ["lake", "wood", "town"]), site / "points.geojson")
    first = digitiser_factory(path := project_factory(), validation=points)
    for point_number, name in [(1, "lake"), (4, "wood"), (4, "town"), (99, "lake")]:
        first.mode.point_input.value = point_number
        find_choices(first)[name].click()
    assert read_labels(points) == ["lake", None, None, "town", None, "lake"]
    for expected_index, expected_label in [(5, None), (3, "wood"), (3, None)]:
        first.mode.undo_button.click()
        assert (first.mode.index, read_labels(points)[expected_index]) == (expected_index, expected_label)
    second = digitiser_factory(path, validation=points)
    second.mode.show_point(0)
    find_choices(second)["town"].click()
    first.mode.undo_button.click()
    assert read_labels(points)[0] == "town" and "its label is kept" in read_panel_text(first)


def test_second_tab_overwrites_only_displayed_label(digitiser_factory, project_factory, site):
    points = write_points(gee_lulc.run(path := project_factory()).classification, site / "points.geojson")
    first, second = digitiser_factory(path, validation=points), digitiser_factory(path, validation=points)
    find_choices(first)["water"].click()
    find_choices(second)["urban"].click()
    assert read_labels(points)[:2] == ["water", None]
    assert "was not saved" in read_panel_text(second) and "Point 2 of 6; 1 labelled" in read_panel_text(second)
    second.mode.show_point(0)
    find_choices(second)["urban"].click()
    assert read_labels(points)[:2] == ["urban", None]


def test_map_advances_past_externally_removed_point(digitiser_factory, project_factory, site):
    points = write_points(gee_lulc.run(path := project_factory()).classification, site / "points.geojson")
    digitiser = digitiser_factory(path, validation=points)
    collection = json.loads(points.read_bytes())
    del collection["features"][0]
    points.write_text(json.dumps(collection))
    find_choices(digitiser)["water"].click()
    assert read_labels(points) == [None] * 5
    assert digitiser.map.center[::-1] == pytest.approx(collection["features"][0]["geometry"]["coordinates"], abs=1e-8)


def test_kernel_is_shut_down_after_connect_timeout(project_factory):
    program = (
        "import sys, gee_lulc, gee_lulc.digitiser.kernels as kernels; kernels.CONNECT_TIMEOUT_SECONDS = 15; "
        "gee_lulc.digitise(sys.argv[1], browser=False)"
    )
    with psutil.Popen([sys.executable, "-c", program, project_factory()], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert requests.get(server.stdout.readline().split()[-1], timeout=120).ok
            assert len(server.children()) == 1
            wait_until(lambda: not server.children())
        finally:
            server.terminate()
