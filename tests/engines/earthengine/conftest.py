import os

os.environ.setdefault("NO_GCE_CHECK", "true")  # read once, when Google's libraries are imported

import socket
from dataclasses import dataclass
from pathlib import Path

import ee
import pytest
import rasterio

from gee_lulc import Project
from gee_lulc.engines.earthengine import client

from . import world
from .standin import FakeServer
from .standin.server import RESPONSE_CACHE

LIVE_PROJECT = os.environ.get("GEE_LULC_LIVE_PROJECT")
LIVE_BACKEND = pytest.param(
    "live", marks=[pytest.mark.live, pytest.mark.skipif(not LIVE_PROJECT, reason="GEE_LULC_LIVE_PROJECT is not set")]
)


@dataclass
class Site:
    """A directory with the synthetic AOI, polygons and scenes. `backend` is "local", "standin" or "live"."""

    directory: Path
    backend: str = "standin"

    def make_project(self, output="out", imagery=(), **settings):
        imagery_defaults = {"start": "2022-01-01", "end": "2022-12-31", "bands": world.BANDS}
        files = {"aoi": self.directory / "aoi.gpkg", "training": {"polygons": self.directory / "polygons.gpkg"}}
        if self.backend == "local":
            imagery_defaults["source"] = self.directory / "scenes"
        elif self.backend == "live":  # the same area at full resolution
            files = {
                "aoi": world.REPOSITORY / "aois" / "eastern-shore.geojson",
                "training": {"polygons": world.POLYGONS},
            }
        files["training"] |= {"points_per_class": 150} | settings.pop("training", {})
        defaults = {"engine": "local" if self.backend == "local" else "earthengine"}
        defaults["model"] = {"kind": "rf", "trees": 15} | settings.pop("model", {})
        return Project(
            **defaults | files | settings, output=self.directory / output, imagery=imagery_defaults | dict(imagery)
        )

    def select_backend(self, backend):
        return Site(self.directory, backend)

    @classmethod
    def from_scenes(cls, directory, scenes=()):
        world.make_aoi().to_file(directory / "aoi.gpkg")
        world.make_polygons().to_file(directory / "polygons.gpkg")
        world.write_scenes(scenes, directory / "scenes")
        return cls(directory)


def read_raster(path):
    with rasterio.open(path) as image:
        return image.read()


@pytest.fixture(autouse=True)
def loopback_only(request, monkeypatch):
    """Make name resolution fail for every host except 127.0.0.1, unless the test is marked `live`."""
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **keywords):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return getaddrinfo(host, *arguments, **keywords)

    if not request.node.get_closest_marker("live"):
        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


@pytest.fixture(autouse=True)
def fresh_service_state(request, monkeypatch):
    monkeypatch.setattr(client, "state", client.ServiceState())
    if not request.node.get_closest_marker("live"):
        monkeypatch.setattr(client, "FIRST_DELAY_SECONDS", 0.001)


@pytest.fixture(scope="module", autouse=True)
def bounded_response_cache():
    yield
    RESPONSE_CACHE.clear()


@pytest.fixture(scope="session")
def catalogue_assets():
    return world.build_catalogue(world.make_year_scenes())


@pytest.fixture
def service(catalogue_assets):
    """The fake server, with the client connected to it."""
    with FakeServer(catalogue_assets) as server, server.connect_client():
        yield server


@pytest.fixture
def site(tmp_path):
    return Site.from_scenes(tmp_path)


@pytest.fixture
def connection(request):
    """Connect the client to the test's `backend` parameter."""
    backend = request.getfixturevalue("backend")
    if backend == "standin":
        request.getfixturevalue("service")
    elif backend == "live":
        ee.Initialize(project=LIVE_PROJECT)
        request.addfinalizer(ee.Reset)
