"""`gee-lulc check --live`. With `pytest -m live` the first test runs on the service."""

import json
import threading
from dataclasses import replace
from datetime import date

import ee
import numpy as np
import pytest
from typer.testing import CliRunner

import gee_lulc
from gee_lulc.cli import app
from gee_lulc.engines.earthengine import assumptions
from gee_lulc.workflows import live_check

from . import world
from .conftest import LIVE_BACKEND
from .standin import FakeServer, PixelGrid, ServiceError, make_stored_image
from .standin.graph import FUNCTIONS
from .standin.tables import WGS84

PROJECT_TEXT = """
engine = "earthengine"
aoi = "aoi.gpkg"
imagery = {start = 2022-01-01, end = 2022-12-31, bands = ["B4", "B8"]}
"""


@pytest.fixture
def service(catalogue_assets):
    layer = np.ma.zeros((1, 1)), PixelGrid(WGS84, 1, 1)
    assets = {name: [make_stored_image({band: layer}, {})] for name, band in assumptions._BANDS_BY_COLLECTION.items()}
    with FakeServer(assets | catalogue_assets) as server, server.connect_client():
        yield server


def list_failures(site):
    checks = gee_lulc.check(site.make_project(), live=True).checks
    return [check["assumption"] for check in checks if check["status"] != "passed"]


@pytest.mark.parametrize("backend", [LIVE_BACKEND])
def test_every_assumption_holds(backend, connection, site):
    result = gee_lulc.check(site.select_backend(backend).make_project(), live=True)
    assert result.has_passed, repr(result)


def test_checks_pass_with_few_pixels_and_two_slots(site, service):
    """The clearest scenes lie beside the centre of the AOI, as the edges of a swath do."""
    edges = [
        world.Scene(date(2022, 6, day), day, cloud=0, origin=(world.WEST + 2400, world.NORTH)) for day in (1, 2, 3)
    ]
    service.assets[world.LEVEL_2A] = service.assets[world.LEVEL_2A] + world.build_catalogue(edges)[world.LEVEL_2A]
    service.request_slots, service.delay = 2, 0.02
    result = gee_lulc.check(site.make_project(), live=True)
    assert result.has_passed and "13 of 13 checks passed" in repr(result) and result.concurrency_limit <= 3
    assert max(request.pixel_count for request in service.requests) < 200


def test_broken_assumptions_fail_their_own_checks(site, service, monkeypatch):
    sample_regions, make_ensemble = FUNCTIONS["Image.sampleRegions"], FUNCTIONS["Classifier.decisionTreeEnsemble"]

    def sample_shifted_regions(image, collection, names, scale, crs, tile_scale, geometries):
        shifted = image.map_bands(lambda values, grid: np.roll(values, 1, axis=1))
        return sample_regions(shifted, collection, names, scale, crs, tile_scale, geometries)

    monkeypatch.setitem(FUNCTIONS, "Image.sampleRegions", sample_shifted_regions)
    monkeypatch.setitem(FUNCTIONS, "Classifier.decisionTreeEnsemble", lambda texts: make_ensemble(texts[:1]))
    service.assets["explain"] = lambda explanation: {key: value for key, value in explanation.items() if key != "tree"}
    service.assets[world.SCORES] = [replace(service.assets[world.SCORES][0], bands=[])]
    prefixes = ["Samples and downloads", "A CART's", "An uploaded ensemble", "The collections"]
    assert all(map(str.startswith, failures := list_failures(site), prefixes)) and len(failures) == 4


def test_command_fails_without_printing_account_details(site, service):
    def reject_request(request):
        raise ServiceError("demo-proj (599401802498): me@example.com can't read users/me/x, Bearer ya29.secret", 403)

    service.request_hook = reject_request
    (site.directory / "lulc.toml").write_text(PROJECT_TEXT.replace("aoi.gpkg", "projects/secret/assets/city"))
    result = CliRunner().invoke(app, ["check", str(site.directory), "--live", "--json"])
    assert result.exit_code == 1 and {check["status"] for check in json.loads(result.output)["checks"][1:]} == {
        "failed"
    }
    assert "can't read users/***/x" in result.output
    assert not [text for text in ("demo-proj", "5994", "example.com", "secret") if text in result.output]


@pytest.mark.parametrize(
    ("message", "settings", "hint"),
    [
        ("Project secret-123 is not registered to use Earth Engine.", {}, "Register the Cloud project"),
        ("Caller does not have required permission to use project 'secret-123'.", {}, "serviceUsageConsumer"),
        ("", {"service_account_key": "secret-123-4f2a.json"}, "is missing"),
    ],
)
def test_failed_connection_is_reported_without_cloud_project(site, monkeypatch, message, settings, hint):
    def reject_initialisation(credentials, project):
        raise ee.EEException(message)

    monkeypatch.setattr(ee, "Initialize", reject_initialisation)
    text = repr(gee_lulc.check(site.make_project(earthengine=settings), live=True))
    assert "0 of 1 checks passed" in text and hint in text and "secret" not in text


def test_unanswered_checks_time_out(site, service, monkeypatch):
    is_finished = threading.Event()
    monkeypatch.setattr(live_check, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(live_check, "list_checks", lambda project, read_aoi: {"Slow": is_finished.wait})
    assert "timed out  Slow" in repr(gee_lulc.check(site.make_project(), live=True))
    is_finished.set()
