"""Layers as backdrops and as predictors of the preview, and polygons that are Python objects."""

from pathlib import Path

import geopandas as gpd
import numpy as np
import pytest
import synthetic

import gee_lulc

from .conftest import make_lonlat_square
from .test_app import get_colour_at, read_panel_text, simulate_drawing


@pytest.fixture
def layered_project(site):
    """A project in which only the layer `height` separates urban from forest."""
    image = synthetic.make_image()
    image[:, :, 40:] = image[:, :, 20:40]
    synthetic.write_raster(site / "image.tif", image, synthetic.BANDS)
    synthetic.write_raster(site / "height.tif", np.array([0, -12.5, 30.25], "float32")[synthetic.make_true_map() - 1])
    return synthetic.make_project(site, layers=[{"name": "height", "source": site / "height.tif"}])


def test_layer_is_a_backdrop(digitiser_factory, layered_project):
    digitiser = digitiser_factory(layered_project)
    digitiser.wait()
    canvas = digitiser.mode.canvas
    canvas.palette_selector.value = "height"
    digitiser.wait()
    water, forest, urban = (
        bytes.fromhex(get_colour_at(canvas.composite, make_lonlat_square(30, column).centroid)[1:])
        for column in (8, 28, 48)
    )
    assert forest[0] < water[0] < urban[0] and all(len(set(colour)) == 1 for colour in (water, forest, urban))


def test_preview_uses_the_layer(digitiser_factory, layered_project):
    digitiser = digitiser_factory(layered_project)
    assert "100.0%</b> accuracy" in read_panel_text(digitiser)
    colours = {map_class.name: map_class.colour for map_class in digitiser.mode.store.shapes.legend}
    for name, column in ("forest", 32), ("urban", 52):
        point = make_lonlat_square(8, column).centroid
        assert get_colour_at(digitiser.mode.canvas.classification, point) == colours[name].lower()


def test_drawing_is_not_saved_in_the_temporary_file_of_a_geodataframe(digitiser_factory, site, monkeypatch):
    monkeypatch.chdir(site)
    project = gee_lulc.Project(imagery={"source": "image.tif"}, training={"polygons": synthetic.make_polygons()})
    temporary_path = Path(project.training.polygons[0])
    content = temporary_path.read_bytes()
    digitiser = digitiser_factory(project)
    digitiser.wait()
    simulate_drawing(digitiser, "water", make_lonlat_square(55, 12))
    digitiser.wait()
    (path,) = (site / "training_polygons").glob("*.geojson")
    assert gpd.read_file(path)["class"].tolist() == ["water"]
    assert temporary_path.read_bytes() == content and list(temporary_path.parent.iterdir()) == [temporary_path]
    assert [layer.path for layer in digitiser.mode.store.shapes.layers if layer.is_editable] == [path]
