"""Mouse-driven tests of `gee-lulc digitise` in headless Chromium, against a real kernel."""

import signal
import socket

import geopandas as gpd
import numpy as np
import pytest
import requests
import shapely
import synthetic
from playwright.sync_api import expect

import gee_lulc

from .browser import CHROMIUM, launch_chromium, run_server, wait_until

needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


def to_image_coordinates(tab, *offsets):
    """Convert screen `offsets` to the image's CRS, using the overview's bounding box in the browser."""
    image_box, map_box = tab.locate_image("overview").bounding_box(), tab.get_map_box()
    west, south, east, north = (
        gpd.GeoSeries([synthetic.make_square(0, 0, 60)], crs=synthetic.CRS).to_crs(3857).total_bounds
    )
    x, y = np.transpose(offsets) + np.array(
        [[map_box["x"] + map_box["width"] / 2], [map_box["y"] + map_box["height"] / 2]]
    )
    x, y = (
        west + (x - image_box["x"]) / image_box["width"] * (east - west),
        north - (y - image_box["y"]) / image_box["height"] * (north - south),
    )
    return gpd.GeoSeries.from_xy(x, y, crs=3857).to_crs(synthetic.CRS).get_coordinates().to_numpy()


@needs_chromium
def test_mouse_edits_persist_after_kernel_is_killed(project_factory, site):
    path, polygons_path = (
        project_factory("mine.geojson", synthetic.make_polygons().assign(note="<i>mine</i>")),
        site / "mine.geojson",
    )
    with run_server(path) as server, launch_chromium() as tab:
        tab.open_url(server.url)
        overlay = tab.locate_image("classification").get_attribute("src")
        corners = [(20, -60), (90, -60), (90, 10), (20, 10)]
        tab.select_class("water")
        tab.draw_polygon(corners)
        tab.wait_for_text("It looks like forest")
        new_feature = gpd.read_file(polygons_path).iloc[-1]
        assert new_feature["class"] == "water"
        np.testing.assert_allclose(
            shapely.get_coordinates(new_feature.geometry)[:4], to_image_coordinates(tab, *corners), atol=2.5, rtol=0
        )
        wait_until(lambda: tab.locate_image("classification").get_attribute("src") != overlay, tab.page)

        tab.draw_polygon([(150, 60), (190, 60), (170, 100)])  # the tool stays active
        tab.wait_for_text("feature 20")
        tab.click_button("Select")
        tab.wait_for_handles(6)
        tab.click_map(50, -20)
        tab.wait_for_handles(8)
        tab.drag_mouse((90, 10), (70, 40))
        moved = shapely.Point(to_image_coordinates(tab, (70, 40))[0])
        wait_until(
            lambda: shapely.Point(gpd.read_file(polygons_path).geometry[18].exterior.coords[2]).dwithin(moved, 2.5),
            tab.page,
        )
        tab.page.locator(".lulc-relabel select").select_option(label="forest")
        tab.wait_for_text("it is now forest")
        tab.click_map(170, 75)
        tab.wait_for_text("feature 20")
        tab.click_button("Delete")
        tab.wait_for_text("Deleted")
        saved = gpd.read_file(polygons_path)
        assert list(saved["class"][18:]) == ["forest"] and set(saved["note"][:18]) == {"<i>mine</i>"}

        (kernel,) = server.children()
        kernel.kill()
        tab.open_url(server.url)
        assert tab.page.locator(".leaflet-overlay-pane path[stroke=white]").count() == 19
        tab.click_map(50, -20)
        tab.wait_for_text("feature 19")
        assert gpd.read_file(polygons_path).equals(saved)
        tab.click_button("Box")
        tab.page.locator(".geoman-draw-cursor").wait_for()
        tab.click_map(-150, 60), tab.click_map(-110, 100)
        tab.wait_for_text("Saved: water")
        assert len(gpd.read_file(polygons_path)) == 20
        assert tab.external_urls == []


@needs_chromium
def test_validation_points_are_labelled(project_factory, site):
    points = site / "points.geojson"
    gee_lulc.validation(gee_lulc.run(path := project_factory()).classification, points, size=6, min_per_class=2)
    with run_server(path, "--validation", points) as server, launch_chromium() as tab:
        tab.open_url(server.url)
        tab.page.keyboard.press("3")
        tab.wait_for_text("Point 2 of 6; 1 labelled")
        assert list(gpd.read_file(points)["class"].dropna()) == ["urban"]
        tab.page.keyboard.press("Control+z")
        tab.wait_for_text("Point 1 of 6; 0 labelled")
        tab.page.set_viewport_size({"width": 768, "height": 1024})  # a tablet
        wait_until(lambda: tab.get_map_box()["width"] > 700, tab.page)
        for button in tab.page.locator(".lulc-panel button").all():
            expect(button).to_be_in_viewport(ratio=1)
        assert tab.external_urls == []


def test_server_listens_on_loopback_and_requires_token(project_factory):
    with run_server(project_factory()) as server:
        address = server.url.partition("/?")[0]
        assert {connection.laddr.ip for connection in server.net_connections() if connection.status == "LISTEN"} == {
            "127.0.0.1"
        }
        (spare_kernel,) = server.children()
        for page in ("/", "/?token=wrong", "/voila/files/Digitiser.ipynb", "/api/kernels/1-2-3-4-5"):
            assert requests.get(address + page, allow_redirects=False, timeout=30).status_code in (302, 403), page
        assert server.children() == [spare_kernel] and not spare_kernel.net_connections("all")
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0 and not spare_kernel.is_running()


def test_port_in_use_raises_error(project_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(gee_lulc.LulcError, match="Choose another"):
        gee_lulc.digitise(project_factory(), port=listener.getsockname()[1])
