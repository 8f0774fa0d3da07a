"""A run on a service that breaks an assumption gives the map of local training, and says why."""

import itertools

import numpy as np
import pytest

import gee_lulc
from gee_lulc.engines import open_engine
from gee_lulc.engines.earthengine import encoding, mapper
from gee_lulc.errors import RemoteComputationError
from gee_lulc.workflows.project_inputs import make_sampler, read_aoi, read_polygons

from . import world
from .conftest import Site, read_raster
from .standin import FakeServer, ServiceError
from .standin.graph import FUNCTIONS

IMAGERY = {"bands": ["B4", "B8"], "end": "2022-02-28"}
STUMP = "1) root 9 9 0\n2) B4<=10.5 9 9 0 *\n3) B4>10.5 9 9 1 *\n"


@pytest.fixture(scope="module")
def expected(tmp_path_factory, catalogue_assets):
    site = Site.from_scenes(tmp_path_factory.mktemp("expected"))
    with FakeServer(catalogue_assets) as server, server.connect_client():
        composite = gee_lulc.composite(project := site.make_project(imagery=IMAGERY)).composite
    settings = {"aoi": project.aoi, "training": project.training, "model": project.model}
    return gee_lulc.run(gee_lulc.Project(imagery={"source": composite}, output=site.directory / "local", **settings))


def assert_local_result(project, expected, cause):
    result = gee_lulc.run(project)
    assert [note for note in result.record["notes"] if cause in note and "trained on this machine" in note]
    assert np.array_equal(read_raster(result.classification), read_raster(expected.classification))
    assert result.accuracy == expected.accuracy and result.model


def reject_requests(service, is_rejected, message):
    def check_request(request):
        if is_rejected(request):
            raise ServiceError(message)

    service.request_hook = check_request


def is_map_tile(request):
    return request.has_function_call("Image.classify") and request.pixel_count != 48**2


@pytest.mark.parametrize(("text", "cause"), [("digraph Tree {}", "could not be parsed"), (STUMP, "own predictions")])
def test_wrong_tree_text(site, service, expected, text, cause):
    service.assets["explain"] = lambda explanation: explanation | {"trees": [text] * 2}
    assert_local_result(site.make_project(imagery=IMAGERY), expected, cause)


def test_other_forest_in_each_request(site, service, expected):
    """Both forests fit their training samples, so only other pixels show the difference."""
    service.assets["seed"] = lambda seed: len(service.requests)
    assert_local_result(site.make_project(imagery=IMAGERY), expected, "own predictions")


def test_samples_from_neighbouring_pixels(site, service, expected, monkeypatch):
    def sample_shifted_image(image, grid, properties, rows, columns):
        return encoding.sample_image(image, grid, properties, rows, columns + 1)

    monkeypatch.setattr(mapper, "sample_image", sample_shifted_image)
    assert_local_result(site.make_project(imagery=IMAGERY), expected, "samples equal its composite at only")


def test_neighbourhood_of_other_size(site, service, monkeypatch):
    """Samples and tiles agree with each other, so only features computed on this machine show the fault."""
    monkeypatch.setitem(FUNCTIONS, "Kernel.square", lambda radius, units, normalise: np.full((3, 3), 1 / 9))
    project = site.make_project(imagery=IMAGERY, model={"features": ["context"], "trees": 2})
    engine, polygons = open_engine(project, aoi := read_aoi(project)), read_polygons(project)
    remote_mapper = engine.create_mapper(composite := engine.plan_composite())
    samples = remote_mapper.draw_samples(make_sampler(project, polygons, composite.grid, aoi))
    with pytest.raises(RemoteComputationError, match="features equal the offline model's at only"):
        remote_mapper.train_models(samples, [], polygons.legend)


def test_other_forest_after_interruption(site, service, expected):
    project = site.make_project(imagery=IMAGERY, compute={"tile_size": 280}, earthengine={"requests": 1})
    counter = itertools.count()

    def refuse_third_tile(request):
        if is_map_tile(request) and next(counter) >= 2:
            raise ServiceError("Quota exceeded.", 429)

    service.request_hook = refuse_third_tile
    with pytest.raises(gee_lulc.LulcError, match="Quota exceeded"):
        gee_lulc.run(project)
    assert list(project.output_directory.rglob("preview-*.tif"))
    service.request_hook, service.assets["seed"] = lambda request: None, lambda seed: 1
    assert_local_result(project, expected, "different models for neighbouring tiles")
    assert not list(project.output_directory.rglob("preview-*.tif"))


def test_unsupported_probability_mode(site, service, expected):
    reject_requests(service, lambda request: "MULTIPROBABILITY" in request.text, "This mode is not supported.")
    assert_local_result(site.make_project(imagery=IMAGERY), expected, "This mode is not supported")


def test_classifier_too_large_for_tile(site, service, expected):
    reject_requests(service, is_map_tile, "Computed value is too large.")
    assert_local_result(site.make_project(imagery=IMAGERY), expected, "Computed value is too large")
    assert sum(map(is_map_tile, service.requests)) == 1


def test_too_many_samples_for_each_tile(site, service, expected, monkeypatch):
    monkeypatch.setattr(mapper, "MAX_TABLE_BYTES", 1000)
    assert_local_result(site.make_project(imagery=IMAGERY), expected, "MB of samples")
    assert not any(request.has_function_call("Classifier.train") for request in service.requests)


def test_failed_overview_keeps_map_and_preview(site, service, expected, caplog, monkeypatch):
    previews, read_preview = [], mapper.EarthEngineMapper.read_preview

    def record_preview(*arguments):
        previews.append(read_preview(*arguments))
        return previews[0]

    monkeypatch.setattr(mapper.EarthEngineMapper, "read_preview", record_preview)
    reject_requests(service, lambda request: request.pixel_count and "Classifier" not in request.text, "Odd fault.")
    result = gee_lulc.run(site.make_project(imagery=IMAGERY))
    assert result.report.exists() and "Odd fault" in caplog.text
    composite = read_raster(expected.record["settings"]["imagery"]["source"][0])
    assert np.array_equal(previews[0].data, composite[[1, 1, 0]]) and composite.shape[2] == world.WIDTH
