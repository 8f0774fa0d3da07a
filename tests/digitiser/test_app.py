"""Tests of the widget without a browser: the contents of the panel and the layers after each user action."""

import base64
import io
import json
import threading
import warnings

import geopandas as gpd
import numpy as np
import pytest
import shapely
import synthetic
from PIL import Image

import gee_lulc
from gee_lulc.digitiser.composite_view import View
from gee_lulc.digitiser.preview_model import PreviewMapper

from .conftest import make_lonlat_square


def get_widget_text(widget):
    if getattr(widget.layout, "display", None) == "none":
        return ""
    values = [getattr(widget, name, "") for name in ("description", "value")]
    return " ".join(
        [*(value for value in values if isinstance(value, str)), *map(get_widget_text, getattr(widget, "children", []))]
    )


def read_panel_text(digitiser):
    digitiser.wait()
    return get_widget_text(digitiser.mode.panel)


def find_choices(digitiser):
    return {button.description: button for button in digitiser.mode.class_buttons[0]}


def decode_data_url(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGBA"))


def get_colour_at(layer, point):
    (south, west), (north, east) = layer.bounds
    pixels = decode_data_url(layer.url)
    row, col = (north - point.y) / (north - south) * len(pixels), (point.x - west) / (east - west) * pixels.shape[1]
    return "#" + bytes(pixels[int(row), int(col), :3]).hex()


def simulate_drawing(digitiser, class_name, shape):
    """Select `class_name`, and send the event that the browser sends for a new `shape`."""
    digitiser.mode.select_class(class_name)
    event = {"event": "pm:create", "geo_json": {"type": "Feature", "geometry": shape.__geo_interface__}}
    digitiser.mode.canvas.draw_control._handle_leaflet_event(None, event, None)


def test_preview_appears_once_two_classes_have_polygons(digitiser_factory, project_factory):
    digitiser = digitiser_factory(project_factory("new.geojson"))
    assert ("ignore", None, Warning, None, 0) not in warnings.filters  # the filter that geemap installs
    mode, panel = digitiser.mode, digitiser.mode.panel
    for name, column in ("<b>Water</b>", 3), ("Forest", 23):
        assert "once two classes have polygons" in read_panel_text(digitiser)
        panel.name_input.value = name
        panel.add_button.click()
        simulate_drawing(digitiser, name, make_lonlat_square(2, column, 10))
    panel_text = read_panel_text(digitiser)
    assert (
        "accuracy on held-out polygons" in panel_text
        and "needs 4 more polygons" in panel_text
        and "Quick preview" in panel_text
    )
    assert "&lt;b&gt;Water" in panel.advice.value and "<b>Water" not in panel.advice.value
    panel.colour_picker.value = "#123456"
    digitiser.wait()
    assert get_colour_at(mode.canvas.classification, make_lonlat_square(50, 30).centroid) == "#123456"
    assert (
        get_colour_at(mode.canvas.classification, make_lonlat_square(50, 8).centroid)
        == mode.store.shapes.legend[0].colour
    )


@pytest.mark.parametrize("model", ['kind = "rf"', 'kind = "auto"\nmajority = 3'])
def test_full_score_matches_run_accuracy(digitiser_factory, project_factory, site, model):
    noise = np.random.default_rng(0).normal(0, 2500, (4, 60, 60))
    synthetic.write_raster(
        site / "image.tif", (synthetic.make_image() + noise).clip(1).astype("uint16"), synthetic.BANDS
    )
    path = project_factory()
    path.write_text(path.read_text("utf-8").replace('kind = "rf"', model))
    digitiser = digitiser_factory(path)
    digitiser.mode.preview_controller.score_full_model()
    assert "The project&#x27;s model" in read_panel_text(digitiser)
    matrix = gee_lulc.run(path).accuracy["matrix"]
    assert digitiser.mode.preview_controller.assessment.accuracy["matrix"] == matrix
    assert np.trace(matrix) < np.sum(matrix)


def test_chip_model_is_previewed_with_pixel_model(digitiser_factory, project_factory):
    path = project_factory()
    path.write_text(path.read_text("utf-8").replace('"rf"', '"cnn"'))
    digitiser = digitiser_factory(path)
    assert "Quick preview" in read_panel_text(digitiser)
    digitiser.mode.preview_controller.score_full_model()
    assert "The pixel model auto" in read_panel_text(digitiser)


def test_suggestion_button_centres_map_on_suggested_patch(digitiser_factory, project_factory):
    digitiser = digitiser_factory(path := project_factory())
    patches = [shapely.geometry.shape(feature["geometry"]) for feature in gee_lulc.labels_suggest(path).features]
    for patch in patches[:2]:
        digitiser.mode.panel.suggestion_button.click()
        assert "yellow square" in read_panel_text(digitiser)
        assert patch.contains(shapely.Point(digitiser.map.center[::-1]))


def test_mislabelled_polygon_is_flagged_until_relabelled(digitiser_factory, project_factory):
    digitiser = digitiser_factory(project_factory())
    simulate_drawing(digitiser, "water", make_lonlat_square(55, 33))
    panel_text = read_panel_text(digitiser)
    assert (
        "It looks like forest: it may be mislabelled" in panel_text
        and "Flagged (1)" in panel_text
        and "<svg" in panel_text
    )
    digitiser.mode.panel.flagged_button.click()
    assert make_lonlat_square(55, 33).contains(shapely.Point(digitiser.map.center[::-1]))
    digitiser.mode.panel.class_dropdown.value = "forest"
    assert "Flagged (0)" in read_panel_text(digitiser)


@pytest.mark.parametrize("polygons", ["polygons.gpkg", "none-yet.gpkg"])
def test_invalid_or_unsampled_drawing_is_saved_with_warning(digitiser_factory, project_factory, site, polygons):
    image = synthetic.make_image()
    scl = np.full((60, 60), synthetic.CLEAR)
    scl[52:, 20:30] = synthetic.CLOUD
    synthetic.write_stack(site / "image.tif", image, scl)
    path = project_factory(polygons)
    path.write_text(
        f"aoi = {[float(bound) for bound in synthetic.make_lonlat_box(0, 0, 59)]}\n{path.read_text('utf-8')}"
    )
    digitiser = digitiser_factory(path)
    digitiser.mode.add_class("mine")
    corners = shapely.get_coordinates(make_lonlat_square(30, 33, 6))
    drawings = {
        "crosses itself": shapely.Polygon(corners[[0, 2, 1, 3]]),
        "outside the area": make_lonlat_square(70, 70),
        "wholly under cloud": make_lonlat_square(54, 23),
    }
    for message, shape in drawings.items():
        simulate_drawing(digitiser, "mine", shape)
        assert message in read_panel_text(digitiser)
        assert gpd.read_file(site / polygons).to_crs(4326).geometry.iloc[-1].equals_exact(shape, 1e-9)


def test_drawing_is_queued_while_file_is_read_only(digitiser_factory, project_factory, site):
    digitiser = digitiser_factory(project_factory())
    (site / "polygons.gpkg").chmod(0o444)
    simulate_drawing(digitiser, "forest", make_lonlat_square(55, 33))
    assert "polygons.gpkg can&#x27;t be written" in read_panel_text(
        digitiser
    ) and "Your drawing is kept" in read_panel_text(digitiser)
    assert sum("dashArray" in json.dumps(layer.data) for layer in digitiser.map.layers if layer.name == "polygons") == 1
    (site / "polygons.gpkg").chmod(0o644)
    digitiser.mode.poll_files()
    assert len(gpd.read_file(site / "polygons.gpkg")) == 19
    assert "Saved what was waiting" in read_panel_text(digitiser)


def test_second_digitiser_displays_edits_after_poll(digitiser_factory, project_factory):
    first, second = digitiser_factory(path := project_factory()), digitiser_factory(path)
    first.mode.add_class("orchard")
    simulate_drawing(first, "orchard", make_lonlat_square(55, 33))
    second.mode.poll_files()
    assert "orchard" in read_panel_text(second) and second.mode.store.shapes.counts["orchard"] == 1


def test_drawing_does_not_block_on_training(digitiser_factory, project_factory, site, monkeypatch):
    digitiser, release, assess_polygons = (
        digitiser_factory(project_factory()),
        threading.Event(),
        PreviewMapper.assess_polygons,
    )
    monkeypatch.setattr(
        PreviewMapper, "assess_polygons", lambda *arguments: release.wait(60) and assess_polygons(*arguments)
    )
    for column in (23, 28, 33):
        simulate_drawing(digitiser, "forest", make_lonlat_square(55, column))
    assert len(gpd.read_file(site / "polygons.gpkg")) == 21 and digitiser.mode.preview_controller.quick_worker.is_busy
    release.set()
    digitiser.wait()
    assert len(digitiser.mode.preview_controller.assessment.polygons.shapes) == 21


def test_drawn_aoi_builds_composite_from_catalogue(digitiser_factory, project_factory, server):
    item = synthetic.write_item(server.directory, "a", "2022-06-01", synthetic.make_image())
    path = project_factory()
    source = f'source = "{server.url}/{item["id"]}/item.json"\nstart = 2022-01-01\nend = 2022-12-31'
    path.write_text(path.read_text("utf-8").replace('source = "image.tif"', source))
    digitiser = digitiser_factory(path)
    assert "draw the area" in read_panel_text(digitiser) and digitiser.mode.panel.tool_selector.value == "Area"
    assert not any(hasattr(layer, "max_native_zoom") for layer in digitiser.map.layers)  # no tile layer
    digitiser.mode.set_area(make_lonlat_square(0, 0, 50))
    assert "accuracy on held-out" in read_panel_text(digitiser)
    assert digitiser.mode.canvas.imagery.grid.width in (50, 51, 52)


def test_large_image_is_aligned_and_unblurred_at_full_zoom(digitiser_factory, project_factory, site):
    image = synthetic.make_image(size=60).repeat(20, axis=1).repeat(20, axis=2)
    image[:, 900, 100] = 6000
    synthetic.write_raster(site / "image.tif", image, synthetic.BANDS)
    digitiser = digitiser_factory(project_factory(frame=synthetic.make_polygons().set_geometry(
        synthetic.make_polygons().scale(20, 20, origin=(synthetic.WEST, synthetic.NORTH))
    )))  # fmt: skip
    assert "one pixel in 9" in read_panel_text(digitiser)
    canvas, legend = digitiser.mode.canvas, digitiser.mode.store.shapes.legend
    edge = [get_colour_at(canvas.classification, make_lonlat_square(600, col, 1).centroid) for col in (395, 405)]
    assert edge == [legend[0].colour, legend[1].colour]

    view = View(make_lonlat_square(895, 95, 11).bounds, 220, 220)
    bright = decode_data_url(canvas.imagery.render_view(view, "True colour"))[..., 1] > 200
    assert bright[102:118, 102:118].all() and bright.sum() == pytest.approx(400, abs=45)
    red, green, _, _ = decode_data_url(
        canvas.imagery.render_view(View(make_lonlat_square(0, 600).bounds, 8, 8), "False colour")
    )[4, 4]
    assert red > 2 * int(green)  # forest


def test_validation_hides_predictions_and_writes_labels_for_assess(digitiser_factory, project_factory, site):
    result, points = gee_lulc.run(path := project_factory()), site / "points.geojson"
    gee_lulc.validation(result.classification, points, size=9, min_per_class=3)
    reference_labels = [
        list(synthetic.SPECTRA)[int(x - synthetic.WEST) // 200]
        for x in gpd.read_file(points).to_crs(synthetic.CRS).geometry.x
    ]
    reference_labels[4] = "None of these"
    for batch in (
        reference_labels[:5],
        reference_labels[5:],
    ):  # the second digitiser resumes at the first unlabelled point
        digitiser = digitiser_factory(path, validation=points)
        assert not decode_data_url(digitiser.mode.canvas.classification.url)[..., 3].any()
        for name in batch:
            find_choices(digitiser)[name].click()
            assert f"as {name}." in digitiser.mode.message.value
    assert "Every point is labelled" in read_panel_text(digitiser)
    record = gee_lulc.assess(result.classification, points, output=site / "assessed").record
    assert record["overall"] == pytest.approx(8 / 9, abs=0.01)
    assert [row["name"] for row in record["classes"]] == [*synthetic.SPECTRA, "Other"]
    with pytest.raises(gee_lulc.LulcError, match="not points"):
        digitiser_factory(path, validation=site / "polygons.gpkg")
