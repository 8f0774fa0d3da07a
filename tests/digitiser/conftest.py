import os

os.environ.setdefault("NO_GCE_CHECK", "true")  # geemap imports Google's libraries

import geopandas as gpd
import pytest
import synthetic

import gee_lulc

PROJECT_TEMPLATE = """\
# My own comment.
output = "out"

[imagery]
source = "image.tif"

[training]
polygons = "{polygons}"   # mine

[model]
kind = "rf"
trees = 10
"""


def make_lonlat_square(row, col, size_pixels=4):
    """Return a square in degrees, as the map reports geometries."""
    return gpd.GeoSeries([synthetic.make_square(row, col, size_pixels)], crs=synthetic.CRS).to_crs(4326).iloc[0]


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def project_factory(site):
    """A function that writes the project file, and the polygon file if `frame` is given."""

    def write_project(name="polygons.gpkg", frame=None, **options):
        if frame is not None:
            (site / name).unlink(missing_ok=True)
            frame.to_file(site / name, **options)
        (site / "lulc.toml").write_text(PROJECT_TEMPLATE.format(polygons=name))
        return site / "lulc.toml"

    return write_project


@pytest.fixture
def digitiser_factory(monkeypatch):
    """A function that opens a digitiser, which scores the project's model only when a test calls for it."""
    monkeypatch.setattr("gee_lulc.digitiser.preview_controller.PAUSE_SECONDS", 3600)
    digitisers = []

    def open_digitiser(*arguments, **keywords):
        digitisers.append(gee_lulc.Digitiser(*arguments, **keywords))
        digitisers[-1].wait()
        return digitisers[-1]

    yield open_digitiser
    for widget in digitisers:
        widget.close()
