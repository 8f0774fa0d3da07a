"""Each stage is recomputed only if what it reads has changed, and a reused stage gives the outputs of a fresh run."""

from collections import Counter

import numpy as np
import pytest
from synthetic import BANDS, make_image, make_polygons, make_project, read_output_files, write_raster

import gee_lulc
from gee_lulc.labels import code_registry
from gee_lulc.models.classifier import Classifier
from gee_lulc.models.pixel.training import EstimatorFitter

CLASSES = [{"code": 1, "name": "Lake"}, {"code": 2, "name": "Wood"}, {"code": 3, "name": "Town"}]


@pytest.fixture
def calls(site, monkeypatch):
    """The number of calls that train and that classify, on an image too noisy for a stale result to pass."""
    noise = np.random.default_rng(0).integers(3000, size=make_image().shape, dtype="uint16")
    write_raster(site / "image.tif", make_image() + noise, BANDS)
    make_polygons([1, 2, 3]).to_file(site / "polygons.gpkg")
    counts = Counter()

    def count_calls(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (counts.update([name]), method(*arguments))[1])

    count_calls(EstimatorFitter, "fit")
    count_calls(Classifier, "predict_tile")
    return counts


def read_reproducible_outputs(result):
    """Omit the files that hold times or random element ids."""
    return {
        name: data for name, data in read_output_files(result.output).items() if name not in ("run.json", "map.html")
    }


@pytest.mark.parametrize(
    ("change", "expected_calls"),
    [
        ({"name": "Another title"}, set()),
        ({"classes": [CLASSES[0] | {"colour": "#123456"}, *CLASSES[1:]]}, set()),
        ({"classes": [CLASSES[0] | {"name": "Reservoir"}, *CLASSES[1:]]}, set()),
        ({"model": {"majority": 3}}, {"predict_tile"}),
        ({"model": {"min_mapping_unit": 0.05}}, {"predict_tile"}),
        ({"model": {"trees": 5}}, {"fit", "predict_tile"}),
        ({"seed": 1}, {"fit", "predict_tile"}),
        ({"training": {"test_fraction": 0.5}}, {"fit", "predict_tile"}),
        ({"imagery": {"bands": ["B4", "B8"]}}, {"fit", "predict_tile"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_change_recomputes_only_dependent_stages(site, calls, change, expected_calls):
    previous = read_reproducible_outputs(gee_lulc.run(make_project(site, classes=CLASSES)))
    calls.clear()
    project = make_project(site, **{"classes": CLASSES} | change)
    outputs = read_reproducible_outputs(gee_lulc.run(project))
    assert set(calls) == expected_calls and outputs != previous
    calls.clear()
    assert read_reproducible_outputs(gee_lulc.run(project, fresh=True)) == outputs
    assert set(calls) == {"fit", "predict_tile"}


def test_relabelled_polygon_retrains_model(site, calls):
    gee_lulc.run(make_project(site))
    calls.clear()
    polygons = make_polygons([1, 2, 3])
    polygons.loc[0, "class"] = 2
    polygons.to_file(site / "polygons.gpkg")
    gee_lulc.run(make_project(site))
    assert calls["fit"]


def test_damaged_caches_are_recomputed(site, calls):
    result = gee_lulc.run(make_project(site))
    expected = read_reproducible_outputs(result)
    paths = list(result.output.glob(".gee-lulc/*.cache/*"))
    for path in paths:
        path.write_bytes(bytes(path.stat().st_size))
    result.report.unlink()
    assert paths and read_reproducible_outputs(gee_lulc.run(make_project(site))) == expected


def test_failed_registry_write_leaves_outputs_unchanged(site, monkeypatch):
    expected = read_output_files(gee_lulc.run(make_project(site)).output)

    def refuse_write(path, content):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(code_registry, "write_json", refuse_write)
    with pytest.raises(gee_lulc.LulcError, match="Permission denied"):
        gee_lulc.run(make_project(site, name="Another title"))
    assert read_output_files(site / "out") == expected


def test_assess_refuses_training_points_on_classify_output(site):
    gee_lulc.classify(gee_lulc.run(make_project(site)).output, site / "image.tif", site / "again.tif")
    make_polygons().set_geometry(make_polygons().centroid).to_file(site / "points.gpkg")
    with pytest.raises(gee_lulc.LulcError, match="train"):
        gee_lulc.assess(site / "again.tif", site / "points.gpkg", output=site / "assessed")
