"""Browser actions that must not lose or mislabel data, in headless Chromium against a real kernel."""

import json
import signal

import pytest
import synthetic
from playwright.sync_api import expect

import gee_lulc

from .browser import CHROMIUM, TIMEOUT_SECONDS, launch_chromium, run_server, wait_until

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
TRIANGLE = [(20, -60), (90, -60), (55, 10)]


def read_features(path):
    return json.loads(path.read_bytes())["features"]


def read_labels(path):
    return [feature["properties"]["class"] for feature in read_features(path)]


def assert_input_is_blocked(tab):
    expect(tab.page.get_by_role("alert")).to_contain_text("Nothing is being saved")
    expect(tab.page.locator(".lulc-message")).to_be_hidden()
    tab.click_map(-150, 60)
    expect(tab.page.locator(".marker-icon:not(.cursor-marker)")).to_have_count(0)


def test_closed_tab_stops_its_kernel_and_stopped_server_blocks_drawing(project_factory):
    with run_server(project_factory()) as server, launch_chromium() as tab:
        forbidden_urls = []
        tab.page.context.on("response", lambda response: response.status == 403 and forbidden_urls.append(response.url))
        tab.open_url(server.url)
        (first_kernel,) = server.children()
        tab.select_class("forest")
        tab.open_url(server.url)
        wait_until(lambda: not first_kernel.is_running(), tab.page)
        assert len(server.children()) == 1 and not forbidden_urls
        tab.select_class("forest")
        tab.draw_polygon(TRIANGLE)
        tab.wait_for_text("Saved: forest")
        second_tab = tab.open_new_tab(server.url)
        second_tab.select_class("forest")
        second_tab.draw_polygon([(x, y + 100) for x, y in TRIANGLE])
        tab.wait_for_text("Loaded a change made by another program")
        tab.page.close()  # without `beforeunload`, as in a crash
        wait_until(lambda: len(server.children()) == 1, second_tab.page)
        server.send_signal(signal.SIGINT)
        server.wait(TIMEOUT_SECONDS)
        assert_input_is_blocked(second_tab)


def test_labelling_is_blocked_while_kernel_is_unresponsive(project_factory, site):
    points = site / "points.geojson"
    gee_lulc.validation(gee_lulc.run(path := project_factory()).classification, points, size=6, min_per_class=2)
    with run_server(path, "--validation", points) as server, launch_chromium() as tab:
        tab.open_url(server.url)
        (kernel,) = server.children()
        kernel.suspend()
        try:
            assert_input_is_blocked(tab)
        finally:
            kernel.resume()
        tab.click_button("urban")
        tab.wait_for_text("Point 2 of 6; 1 labelled")
        kernel.kill()
        assert_input_is_blocked(tab)


def test_double_click_or_second_tab_labels_only_displayed_point(project_factory, site):
    points = site / "points.geojson"
    gee_lulc.validation(gee_lulc.run(path := project_factory()).classification, points, size=6, min_per_class=2)
    with run_server(path, "--validation", points) as server, launch_chromium() as tab:
        tab.open_url(server.url)
        second_tab = tab.open_new_tab(server.url)
        for delay_milliseconds in (0, 150):
            tab.page.get_by_role("button", name="urban").dblclick(delay=delay_milliseconds)
        tab.click_button("water")
        wait_until(lambda: "water" in read_labels(points), tab.page)
        assert read_labels(points) == ["urban", "urban", "water", None, None, None]
        second_tab.click_button("forest")
        second_tab.wait_for_text("Point 4 of 6; 3 labelled")
        assert read_labels(points) == ["urban", "urban", "water", None, None, None]


def test_legacy_relative_map_path_resolves_against_working_directory(project_factory, site, tmp_path):
    other_directory = tmp_path / "other"
    synthetic.write_raster(other_directory / "image.tif", synthetic.make_image(), synthetic.BANDS)
    synthetic.make_polygons(["lake", "wood", "town"]).to_file(other_directory / "polygons.gpkg")
    points = site / "points.geojson"
    gee_lulc.validation(gee_lulc.run(synthetic.make_project(other_directory)).classification, points, size=6)
    collection = json.loads(points.read_bytes()) | {"gee_lulc": {"map": "out/classification.tif"}}
    points.write_text(json.dumps(collection))
    gee_lulc.run(path := project_factory())  # has the same relative path, and other classes
    with run_server(path, "--validation", points, cwd=other_directory) as server, launch_chromium() as tab:
        tab.open_url(server.url)
        assert tab.page.locator(".lulc-choice").all_inner_texts() == ["lake", "wood", "town", "None of these"]
