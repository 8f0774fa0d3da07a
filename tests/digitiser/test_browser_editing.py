"""Editing with the mouse and the keyboard. The tests share one page, and each restores the polygons that it changes."""

import json

import pytest
import synthetic
from playwright.sync_api import expect

from .browser import CHROMIUM, launch_chromium, run_server, wait_until
from .conftest import PROJECT_TEMPLATE
from .test_browser_data_loss import TRIANGLE, read_features, read_labels

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
PLACED_VERTEX = ".marker-icon:not(.cursor-marker)"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("editing")
    synthetic.write_raster(directory / "image.tif", synthetic.make_image(), synthetic.BANDS)
    synthetic.make_polygons().to_file(directory / "mine.geojson")
    (directory / "lulc.toml").write_text(PROJECT_TEMPLATE.format(polygons="mine.geojson"))
    return directory / "mine.geojson"


@pytest.fixture(scope="module")
def shared_tab(path):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(path.parent / "cache"))
        with run_server(path.parent) as server, launch_chromium() as tab:
            tab.open_url(server.url)
            yield tab
            assert tab.external_urls == []


@pytest.fixture
def tab(shared_tab, path):
    """The page, with the class forest and the tool Polygon."""
    original_features = read_features(path)
    shared_tab.click_button("Polygon")
    shared_tab.select_class("forest")
    shared_tab.wait_for_text("Drawing forest")
    yield shared_tab
    if read_features(path) != original_features:
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"features": original_features}))
        shared_tab.wait_for_text("another program")
    shared_tab.click_button("Select")


def draw_triangle(tab, path):
    tab.draw_polygon(TRIANGLE)
    tab.wait_for_text("Saved: forest")
    return read_features(path)


def test_project_model_is_scored_after_a_pause(tab):
    tab.wait_for_text("The project's model (rf)")


def test_triangle_stays_editable_after_rejected_vertex_removal(tab, path):
    expected = draw_triangle(tab, path)
    tab.click_button("Select")
    for _ in range(2):
        tab.wait_for_handles(6)
        tab.click_map(*TRIANGLE[2], button="right")
        tab.wait_for_text("at least three")
        assert read_features(path) == expected
    tab.wait_for_handles(6)
    tab.drag_mouse(TRIANGLE[2], (55, 40))
    wait_until(lambda: read_features(path) != expected, tab.page)
    tab.click_button("Undo")
    tab.wait_for_text("Undone")
    assert read_features(path) == expected


def test_dragged_midpoint_handle_follows_the_mouse(tab, path):
    ring = draw_triangle(tab, path)[-1]["geometry"]["coordinates"][0]
    tab.click_button("Select")
    tab.wait_for_text("Click a polygon to reshape")
    tab.wait_for_handles(6)
    tab.drag_mouse((55, -60), (55, -95))
    tab.wait_for_text("Saved: forest")
    _, (_, y), _, _, _ = read_features(path)[-1]["geometry"]["coordinates"][0]
    assert y - ring[0][1] == pytest.approx((ring[0][1] - ring[2][1]) / 2, rel=0.1)


def test_undo_discards_only_incomplete_shape(tab, path):
    for index, (tool, vertices) in enumerate([("Polygon", [(-150, 60), (-110, 60)]), ("Box", [(-150, 60)])]):
        tab.click_button("Polygon")
        tab.page.locator(".cursor-marker:not(.rect-style-marker)").wait_for(state="attached")
        expect(tab.page.locator(".rect-start-marker")).to_have_count(0)
        tab.draw_polygon([(x, y + 100 * index) for x, y in TRIANGLE])
        tab.wait_for_text(f"feature {19 + index}")
        tab.click_button(tool)
        expect(tab.page.locator(".rect-start-marker")).to_have_count(index)
        for vertex in vertices:
            tab.click_map(*vertex)
        tab.click_button("Undo")
        tab.wait_for_text("Discarded the unfinished shape")
        assert len(read_features(path)) == 19 + index
    tab.click_button("Undo")
    tab.wait_for_text("Undone")
    assert len(read_features(path)) == 19
    tab.click_map(-150, 60), tab.click_map(-110, 100)
    tab.wait_for_text("Saved: forest")
    assert len(read_features(path)[-1]["geometry"]["coordinates"][0]) == 5


def test_keys_pick_class_cancel_remove_vertex_undo_and_redo(tab, path):
    tab.page.keyboard.press("3")
    tab.wait_for_text("Drawing urban")
    tab.click_map(-150, 60), tab.click_map(-110, 60)
    tab.page.keyboard.press("Escape")
    expect(tab.page.locator(PLACED_VERTEX)).to_have_count(0)
    for vertex in [*TRIANGLE, (-100, 100)]:
        tab.click_map(*vertex)
    tab.page.keyboard.press("Backspace")
    tab.click_map(*TRIANGLE[0])
    tab.wait_for_text("Saved: urban")
    saved_features = read_features(path)
    assert len(saved_features[-1]["geometry"]["coordinates"][0]) == 4
    tab.page.keyboard.press("Control+z")
    tab.wait_for_text("Undone")
    assert read_features(path) == saved_features[:-1]
    expect(tab.page.locator(".lulc-redo")).to_be_enabled()
    tab.page.keyboard.press("Control+Shift+z")
    tab.wait_for_text("Redone")
    assert read_features(path) == saved_features


def test_double_clicks_grow_and_delete_one_polygon(tab, path):
    tab.click_button("Grow")
    tab.page.locator(".lulc-growing").wait_for()
    tab.page.locator(".leaflet-container").dblclick()
    tab.wait_for_text("feature 19")
    tab.page.get_by_role("button", name="Delete").dblclick(delay=100)
    tab.wait_for_text("Deleted. Undo restores it")
    assert len(read_features(path)) == 18


def test_polygon_fill_follows_overlay_slider(tab):
    tab.page.locator(".lulc-bar [role=slider]").first.press("Home")
    expect(tab.page.locator(".lulc-filled").first).to_have_css("fill-opacity", "0")


def test_enter_renames_class_and_active_class_tracks_undo(tab, path):
    tab.select_class("urban")
    tab.page.get_by_placeholder("urban").press_sequentially("Town 1\n")
    tab.wait_for_text("Saved the class Town 1")
    expect(tab.page.locator(".lulc-picked")).to_have_text("Town 1")
    expect(tab.page.locator(".lulc-rename input")).to_have_value("")
    tab.click_button("Undo")
    tab.wait_for_text("Undone")
    tab.draw_polygon(TRIANGLE)
    tab.wait_for_text("Saved: ")
    assert read_labels(path)[-1] == "urban"


def test_panning_hides_offscreen_polygon_controls(tab, path):
    draw_triangle(tab, path)
    expect(tab.page.locator(".lulc-relabel")).to_be_visible()
    tab.click_button("Select")
    tab.drag_mouse((-300, 200), (400, 200))
    expect(tab.page.locator(".lulc-relabel")).to_be_hidden()
