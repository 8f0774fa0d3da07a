import gc
import os
import signal
from pathlib import Path

import pytest
import synthetic
from hypothesis import settings
from loopback import Server
from threadpoolctl import threadpool_limits

from gee_lulc.io import http

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C, as would its children
# As in the command line: full collections are slow once TensorFlow is loaded, and idle BLAS threads spin.
gc.set_threshold(200_000)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
threadpool_limits(1, "blas")  # NumPy is already loaded
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"

SLOW_TEST_FILES = (
    "digitiser/test_browser_data_loss.py",
    "models/test_contract.py",
    "test_notebooks.py",
    "models/chip/test_networks.py",
    "engines/earthengine/test_both_engines.py",
    "engines/earthengine/test_limits.py",
    "workflows/test_faults.py",
    "test_docs.py",
    "workflows/test_series.py",
)


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that parallel workers finish at about the same time."""
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(SLOW_TEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.fixture
def site(tmp_path):
    """A directory, with special characters in its name, that holds a ready-made image and polygons of three classes."""
    directory = tmp_path / "São Paulo (west) [1]"
    synthetic.write_raster(directory / "image.tif", synthetic.make_image(), synthetic.BANDS)
    synthetic.make_polygons().to_file(directory / "polygons.gpkg")
    return directory


@pytest.fixture
def server(tmp_path, tmp_path_factory, monkeypatch):
    """A loopback server of the directory `served`, with short retries and an empty download cache."""
    for name, seconds in {"FIRST_DELAY": 0.01, "MAX_DELAY": 0.05, "RETRY": 3, "UNREACHABLE": 0.2, "TIMEOUT": 2}.items():
        monkeypatch.setattr(f"gee_lulc.io.http.{name}_SECONDS", seconds)
    monkeypatch.setattr("gee_lulc.sources.stac_search.LARGE_PAGE_RETRY_SECONDS", 0.2)
    monkeypatch.setenv("GEE_LULC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    http._get_transport_settings.cache_clear()  # a test may set a proxy
    with Server(tmp_path / "served") as loopback_server:
        yield loopback_server
