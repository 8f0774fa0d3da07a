"""Helpers that run `gee-lulc digitise` end to end: the command, a real kernel, and Chromium with no network."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
TIMEOUT_SECONDS = 90
# Leaflet-Geoman recreates a new layer's handles from a 100 ms throttle timer, which aborts a drag in progress. Timers
# of equal delay fire in order, so handles that outlive a later timer are final, whatever the CPU load.
ARE_HANDLES_FINAL_SCRIPT = """async (count) => {
    const handles = [...document.querySelectorAll(".marker-icon")];
    await new Promise((resolve) => setTimeout(resolve, 100));
    return handles.length === count && handles.every((handle) => handle.isConnected);
}"""


def wait_until(condition, page=None):
    """Return the first truthy result of `condition`. The events of `page`, if given, are processed while waiting."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition was not met within {TIMEOUT_SECONDS} seconds"
        page.wait_for_timeout(20) if page else time.sleep(0.02)
    return value


@contextmanager
def run_server(project, *options, cwd=None):
    command = [sys.executable, "-m", "gee_lulc", "digitise", str(project), "--no-browser", *map(str, options)]
    environment = os.environ | {"NO_GCE_CHECK": "true"}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, cwd=cwd) as server:
        try:
            server.url = re.search(r"http://\S+", server.stdout.readline())[0]
            yield server
        finally:
            if server.poll() is None:
                server.terminate()


@contextmanager
def launch_chromium(width=1300, height=800):
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        try:
            yield Tab(browser.new_context(viewport={"width": width, "height": height}).new_page())
        finally:
            browser.close()


class Tab:
    def __init__(self, page):
        self.page, self.external_urls = page, []
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.route(lambda url: urlsplit(url).hostname not in ("127.0.0.1", None), self._block_request)

    def _block_request(self, route):
        self.external_urls.append(route.request.url)
        route.abort()

    def open_url(self, url):
        self.page.goto(url)
        self.wait_for_map()

    def wait_for_map(self):
        self.page.locator(".leaflet-composite-pane img[src^='data:image/webp']").wait_for()
        wait_until(lambda: self.locate_image("composite").bounding_box() == self.get_map_box(), self.page)

    def open_new_tab(self, url):
        tab = Tab(self.page.context.new_page())
        tab.open_url(url)
        return tab

    def locate_image(self, name):
        return self.page.locator(f".leaflet-{name}-pane img")

    def get_map_box(self):
        return self.page.locator(".leaflet-container").bounding_box()

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def select_class(self, name):
        self.click_button(name)
        self.page.locator(".leaflet-container.geoman-draw-cursor").wait_for()

    def wait_for_text(self, text):
        self.page.locator(".lulc-panel").get_by_text(text).first.wait_for()

    def wait_for_handles(self, count):
        """Wait until there are `count` vertex and midpoint handles, and none is about to be recreated."""
        wait_until(lambda: self.page.evaluate(ARE_HANDLES_FINAL_SCRIPT, count), self.page)

    def click_map(self, x, y, button="left"):
        """Click at the offset (`x`, `y`), in pixels, from the centre of the map."""
        self.page.mouse.move(*self._to_screen_coordinates(x, y), steps=2)
        self.page.mouse.click(*self._to_screen_coordinates(x, y), button=button)

    def drag_mouse(self, start, end):
        self.page.mouse.move(*self._to_screen_coordinates(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self._to_screen_coordinates(*end), steps=6)
        self.page.mouse.up()

    def draw_polygon(self, corners):
        for corner in [*corners, corners[0]]:
            self.click_map(*corner)

    def _to_screen_coordinates(self, x, y):
        box = self.get_map_box()
        return round(box["x"] + box["width"] / 2 + x), round(box["y"] + box["height"] / 2 + y)
