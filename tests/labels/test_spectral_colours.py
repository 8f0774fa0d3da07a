"""Classes that have only a code are coloured by their spectra."""

import colorsys
from itertools import combinations

import numpy as np
import pytest
import rasterio
from skimage.color import deltaE_cie76, rgb2lab
from synthetic import make_polygons, make_project

import gee_lulc
from gee_lulc.core.bands import BandSpec
from gee_lulc.core.samples import SampleTable
from gee_lulc.labels.legend_builder import build_legend
from gee_lulc.labels.spectral_colours import apply_spectral_colours
from gee_lulc.labels.training_polygons import TrainingPolygons

ROLES = ("blue", "green", "red", "nir", "swir16")
FOREST = [0.02, 0.04, 0.02, 0.3, 0.14]


def name_hue(rgb):
    hue, saturation, value = colorsys.rgb_to_hsv(*np.array(rgb[:3]) / 255)
    if saturation < 0.15:
        return "white" if value > 0.9 else "grey"
    return ["red", "tan", "green" if value > 0.6 else "dark green", "blue", "pink"][
        np.searchsorted([20, 55, 170, 250], hue * 360)
    ]


def colour_spectra(spectra, roles=ROLES, quantity="reflectance"):
    legend, indices = build_legend(range(len(spectra)), [], {})
    polygons = TrainingPolygons(np.empty(0), "", indices, [], legend, [], [], [], indices)
    bands = tuple(BandSpec(str(role), role, quantity, 1e-4, -0.1) for role in roles)
    samples = SampleTable(*[indices] * 6, np.array(spectra, np.float32) * 1e4 + 1000)
    return [map_class.rgb for map_class in apply_spectral_colours(polygons, samples, bands).legend]


@pytest.mark.parametrize(
    ("spectrum", "expected"),
    [
        ([0.03, 0.03, 0.02, 0.025, 0.01], "blue"),
        ([0.08, 0.13, 0.15, 0.11, 0.02], "blue"),  # turbid
        (FOREST, "dark green"),
        ([0.04, 0.08, 0.05, 0.42, 0.22], "green"),
        ([0.13, 0.14, 0.15, 0.19, 0.21], "grey"),
        ([0.09, 0.13, 0.18, 0.26, 0.35], "tan"),
        ([0.85, 0.85, 0.83, 0.75, 0.08], "white"),
    ],
)
def test_colour_follows_cover(spectrum, expected):
    assert name_hue(*colour_spectra([spectrum])) == expected


def test_haze_does_not_change_the_covers():
    spectra = np.array([[0.04, 0.08, 0.05, 0.42, 0.22], FOREST, [0.09, 0.13, 0.18, 0.26, 0.35]])
    hazy_spectra = spectra + np.array([0.07, 0.04, 0.025, 0.01, 0])
    assert list(map(name_hue, colour_spectra(hazy_spectra))) == ["green", "dark green", "tan"]


def test_equal_spectra_get_distinguishable_colours():
    colours = colour_spectra([FOREST] * 12)
    lab = rgb2lab(np.array(colours) / 255)
    assert min(deltaE_cie76(*pair) for pair in combinations(lab, 2)) > 21.9
    assert all("green" in name_hue(rgb) for rgb in colours[:4])


def test_images_without_infrared_use_true_colour_and_unknown_bands_change_nothing():
    spectra = [[0.9, 0.4, 0.2], [0.2, 0.8, 0.3]]
    assert list(map(name_hue, colour_spectra(spectra, ROLES[:3], "counts"))) == ["blue", "green"]
    assert colour_spectra(spectra, [None] * 3) == [map_class.rgb for map_class in build_legend([0, 1], [], {})[0]]


def test_run_registers_colours_and_keeps_configured_and_registered_ones(site):
    def run_and_read_colours(labels):
        make_polygons(labels).to_file(site / "polygons.gpkg")
        result = gee_lulc.run(make_project(site, model={"kind": "cart"}, classes=[{"code": 3, "colour": "#ff00ff"}]))
        with rasterio.open(result.classification) as dataset:
            colours = [dataset.colormap(1)[code][:3] for code in (1, 2, 3)]
        assert [map_class.rgb for map_class in result.model.legend] == colours
        return result.reused, colours

    _, colours = run_and_read_colours((1, 2, 3))
    assert name_hue(colours[0]) == "blue" and "green" in name_hue(colours[1]) and colours[2] == (255, 0, 255)
    assert run_and_read_colours((1, 2, 3)) == (True, colours)
    assert run_and_read_colours((2, 1, 3)) == (False, colours)
