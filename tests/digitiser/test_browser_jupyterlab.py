"""The widget inside JupyterLab, whose own keyboard shortcuts include the digits."""

import os
import secrets
import socket
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import nbformat
import psutil
import pytest
import synthetic
from playwright.sync_api import expect

from .browser import CHROMIUM, TIMEOUT_SECONDS, launch_chromium, wait_until
from .test_browser_data_loss import TRIANGLE, read_labels

pytestmark = pytest.mark.skipif(not (CHROMIUM and find_spec("jupyterlab")), reason="needs Chromium and JupyterLab")


@contextmanager
def run_jupyterlab(directory, state_directory):
    """Yield the URL of `directory`/a.ipynb. The features of JupyterLab that use the network are disabled."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, token = listener.getsockname()[1], secrets.token_hex()
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--log-level=ERROR"),
        *("--LabApp.extension_manager=readonly", "--LabApp.news_url=None"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = {f"JUPYTER_{name}_DIR": str(state_directory / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | environment | {"JUPYTER_TOKEN": token}
    with psutil.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=directory, env=environment) as server:
        try:
            wait_until(lambda: any(connection.status == "LISTEN" for connection in server.net_connections()))
            yield f"http://127.0.0.1:{port}/lab/tree/a.ipynb?token={token}"
        finally:
            server.terminate()
            server.wait(TIMEOUT_SECONDS)


def test_widget_draws_and_takes_keys_only_while_it_is_in_use(project_factory, site, tmp_path):
    project_factory("mine.geojson", synthetic.make_polygons())
    cells = [nbformat.v4.new_code_cell(source) for source in ("import gee_lulc; gee_lulc.Digitiser()", "")]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), site / "a.ipynb")
    with run_jupyterlab(site, tmp_path) as url, launch_chromium(1400, 1100) as tab:
        tab.page.goto(url)
        tab.page.get_by_text("| Idle").wait_for()
        tab.page.locator(".jp-Cell .cm-content").first.click()
        tab.page.keyboard.press("Control+Enter")
        tab.wait_for_map()
        tab.click_map(0, 0)
        tab.page.keyboard.press("2")
        tab.wait_for_text("Drawing forest")
        tab.draw_polygon(TRIANGLE)
        tab.wait_for_text("Saved: forest")
        assert read_labels(site / "mine.geojson")[18:] == ["forest"]
        expect(tab.page.locator(".jp-CodeCell")).to_have_count(2)
        editor = tab.page.locator(".jp-Cell .cm-content").last
        editor.click()
        editor.press("3")
        expect(editor).to_have_text("3")
        expect(tab.page.locator(".lulc-picked")).to_have_text("forest")
        assert tab.external_urls == []
