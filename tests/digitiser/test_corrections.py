"""Corrections that are drawn in the digitiser."""

import shapely
from synthetic import make_polygons, make_true_map, read_values

import gee_lulc
from gee_lulc.digitiser.edit_history import PolygonStore

from .conftest import make_lonlat_square


def test_drawn_corrections_reach_the_map_and_train_nothing(project_factory, digitiser_factory, site):
    path, polygons = project_factory(), (site / "polygons.gpkg").read_bytes()
    mode = digitiser_factory(path).mode
    for tool, row in (("Correct", 0), ("Exclude", 10), ("Correct", 20)):
        mode.panel.tool_selector.value = tool
        if tool == "Correct":
            mode.select_class("water")
        mode._handle_draw_event(None, "create", [{"geometry": shapely.geometry.mapping(make_lonlat_square(row, 50))}])
    mode.panel.tool_selector.value = "Select"
    mode._handle_map_event("click", make_lonlat_square(0, 50).centroid.coords[0][::-1])
    for action in (mode.panel.delete_correction_button.click, mode.undo_edit, mode.undo_edit):
        action()

    expected = make_true_map().copy()
    expected[0:4, 50:54], expected[10:14, 50:54] = 1, 255
    assert (read_values(gee_lulc.run(path).classification)[0] == expected).all()
    assert (site / "polygons.gpkg").read_bytes() == polygons and "# My own comment." in path.read_text()


def test_class_edits_keep_merged_labels_and_carry_corrections(project_factory, site):
    path = project_factory()
    make_polygons()[:1].to_file(site / "lake.gpkg")
    classes = '[[classes]]\nname = "Land"\nmerge = ["forest", "urban"]\n'
    path.write_text(path.read_text() + classes + '[[corrections]]\nsource = "lake.gpkg"\nclass = "Water"\n')
    store = PolygonStore(path)

    def list_labels():
        listed = gee_lulc.Project.load(path).corrections[0].class_name
        return [listed, *(feature["properties"]["class"] for feature in store.corrections.list_features())]

    store.add_correction(make_lonlat_square(0, 50), "water")
    store.change_class("Land", "Land", "#123456")
    assert gee_lulc.Project.load(path).classes[0].merge == ["forest", "urban"]
    store.change_class("water", "Lake", "#0000ff")
    assert list_labels() == ["Lake", "Lake"]
    store.remove_class("Lake", "Land")
    assert list_labels() == ["Land", "Land"]
    store.undo_edit(), store.undo_edit()
    assert list_labels() == ["Water", "water"]
