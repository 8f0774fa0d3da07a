"""The class controls, Grow, Find similar, the pixel inspector and the backdrops, without a browser."""

import geopandas as gpd
import numpy as np
import pytest
import shapely
import synthetic

import gee_lulc

from .conftest import make_lonlat_square
from .test_app import get_colour_at, read_panel_text, simulate_drawing


def click_pixel(digitiser, tool, row, column):
    digitiser.mode.panel.tool_selector.value = tool
    point = make_lonlat_square(row, column, 1).centroid
    digitiser.map._handle_leaflet_event(
        None, {"event": "interaction", "type": "click", "coordinates": [point.y, point.x]}, None
    )
    return read_panel_text(digitiser)


def list_class_buttons(digitiser):
    return [row.children[0].description for row in digitiser.mode.panel.class_list.children]


def test_class_controls_keep_colours_typed_names_and_button_order(digitiser_factory, project_factory):
    digitiser = digitiser_factory(project_factory("new.geojson"))
    mode, panel = digitiser.mode, digitiser.mode.panel
    for name, colour in [("first", "#111111"), ("second", "#222222"), ("third", "#333333")]:
        panel.name_input.value, panel.new_colour_picker.value = name, colour
        panel.add_button.click()
    simulate_drawing(digitiser, "third", make_lonlat_square(2, 3))
    simulate_drawing(digitiser, "second", make_lonlat_square(2, 23))
    panel.name_input.value, panel.colour_picker.value = "typed", "#444444"
    mode.change_class(name="renamed")
    assert list_class_buttons(digitiser) == ["first", "renamed", "third"] and panel.name_input.value == "typed"
    colours = {map_class.name: map_class.colour for map_class in mode.store.shapes.legend}
    assert colours == {"first": "#111111", "renamed": "#444444", "third": "#333333"}
    panel.merge_dropdown.value = "third"
    assert mode.store.shapes.counts == {"third": 2} and mode.active_class_name == "third"
    panel.remove_button.click()
    assert list_class_buttons(digitiser) == ["first"] and "Deleted 2 polygons" in read_panel_text(digitiser)
    for _ in range(3):
        panel.undo_button.click()
    assert list_class_buttons(digitiser) == ["first", "second", "third"]


def test_message_of_resolved_error_is_cleared(digitiser_factory, project_factory):
    digitiser = digitiser_factory(path := project_factory())
    text = path.read_text("utf-8")
    for content, has_error in [("[", True), (text, False)]:
        path.write_text(content)
        digitiser.mode.poll_files()
        assert ("lulc-problem" in digitiser.mode.panel.message.value) == has_error


def test_grown_polygon_is_the_uniform_patch_and_follows_the_tolerance(digitiser_factory, project_factory, site):
    image = synthetic.make_image()
    image[:, 53:57, 30:36] = image[:, :1, :1]  # a pond in the forest
    image[:, 53:57, 33:36] += 500
    synthetic.write_raster(site / "image.tif", image, synthetic.BANDS)
    digitiser = digitiser_factory(project_factory())
    left_half, right_half = (
        shapely.union(*(synthetic.make_square(row, col, 3) for row in (53, 54))) for col in (30, 33)
    )
    assert "Saved: water" in click_pixel(digitiser, "Grow", 54, 31)
    for tolerance, expected in [(0.3, left_half), (0.85, left_half | right_half)]:
        digitiser.mode.panel.tolerance_slider.value = tolerance
        frame = gpd.read_file(site / "polygons.gpkg")
        assert len(frame) == 19 and frame.geometry[18].symmetric_difference(expected).area < 1
    assert "in a polygon already" in click_pixel(digitiser, "Grow", 55, 32)
    assert "outside the area" in click_pixel(digitiser, "Grow", 70, 32)
    assert len(gpd.read_file(site / "polygons.gpkg")) == 19


def test_similar_patches_are_offered_once_and_saved_only_if_accepted(digitiser_factory, project_factory, site):
    digitiser = digitiser_factory(project_factory())
    mode, panel = digitiser.mode, digitiser.mode.panel
    mode.select_shape(mode.store.shapes.list_class_shapes("water")[0].key)
    panel.similar_button.click()
    patches = []
    for answer in (panel.reject_button.click, panel.accept_button.click, lambda: mode.select_class("urban")):
        assert "Is the yellow patch water?" in read_panel_text(digitiser)
        patches.append(mode.offers.patch)
        answer()
    frame = gpd.read_file(site / "polygons.gpkg").to_crs(4326)
    assert frame["class"][18:].tolist() == ["water", "urban"]
    assert shapely.equals_exact(frame.geometry[18:], patches[1:], 1e-8).all()
    assert all(patch.intersection(make_lonlat_square(-1, 20, 62)).area < 1e-3 * patch.area for patch in patches)
    shapes = [*frame.geometry, patches[0]]
    assert shapely.union_all(shapes).area == pytest.approx(shapely.area(shapes).sum(), rel=1e-3)
    digitiser.wait()
    panel.stop_button.click()
    assert mode.offers.patch is None and "Accept" not in read_panel_text(digitiser)


def test_dates_are_backdrops_and_a_click_shows_the_time_series(digitiser_factory, site):
    days = [f"2022-{month:02}-15" for month in range(1, 13, 2)]
    for index, day in enumerate(days):
        image = synthetic.make_image(seed=index)
        image[:, 40:] *= 3 if index == 2 else 1
        synthetic.write_stack(site / f"scenes/{day}.tif", image)
    model = {"features": ["indices", "temporal"]}
    digitiser = digitiser_factory(synthetic.make_project(site, "scenes", model=model))
    panel_text = click_pixel(digitiser, "Select", 57, 37)
    assert "<span>forest</span><span>100%" in panel_text and "NDVI. Line: this pixel" in panel_text
    canvas = digitiser.mode.canvas
    seasons = [label for label in canvas.palette_selector.options if label.startswith("Season")]
    for label, is_bright in [(days[2], True), (days[3], False), (seasons[-1], False)]:
        canvas.palette_selector.value = label
        digitiser.wait()
        top, bottom = (
            sum(bytes.fromhex(get_colour_at(canvas.composite, make_lonlat_square(row, 48).centroid)[1:]))
            for row in (10, 50)
        )
        assert (bottom > top + 100) == is_bright, label
    assert gee_lulc.composite(synthetic.make_project(site, "scenes", model=model)).reused


def test_other_period_is_a_backdrop(digitiser_factory, site):
    synthetic.write_raster(site / "old.tif", np.flip(synthetic.make_image(), axis=2), synthetic.BANDS)
    periods = [{"name": name, "source": site / f"{name}.tif"} for name in ("old", "image")]
    digitiser = digitiser_factory(synthetic.make_project(site, periods=periods))
    canvas, colours = digitiser.mode.canvas, []
    for label in ("True colour", "Period old"):
        canvas.palette_selector.value = label
        digitiser.wait()
        colours.append([get_colour_at(canvas.composite, make_lonlat_square(30, col).centroid) for col in (8, 48)])
    assert colours[0][0] < "#80" < colours[0][1] and colours[1][1] < "#80" < colours[1][0]
