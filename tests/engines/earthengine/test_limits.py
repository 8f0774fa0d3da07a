"""Large inputs, the service's limits, and transient errors."""

import itertools
from dataclasses import replace

import ee
import geopandas as gpd
import numpy as np
import pytest
import shapely

import gee_lulc
from gee_lulc.core.samples import SampleTable
from gee_lulc.engines.earthengine import client, table_assets
from gee_lulc.engines.earthengine.download import Download
from gee_lulc.engines.earthengine.encoding import encode_table, to_pixel_grid
from gee_lulc.engines.earthengine.mapper import MAX_TABLE_BYTES
from gee_lulc.engines.earthengine.training import Trainer
from gee_lulc.features.feature_set import FeatureSet
from gee_lulc.geo.grid import Grid
from gee_lulc.io.tile_store import RasterSpec
from gee_lulc.sensors.registry import identify_bands
from gee_lulc.sensors.sentinel2 import DEFAULT_BANDS

from . import world
from .conftest import read_raster
from .standin import RESTRICTED_MESSAGE, Feature, Geometry, ServiceError

TILED_SETTINGS = {"compute": {"tile_size": 100}, "imagery": {"bands": ["B4"], "end": "2022-03-31"}}


def test_large_inputs_stay_within_request_limits(site, service):
    angles = np.linspace(0, 2 * np.pi, 50_000, endpoint=False)
    radius = 1150 + 10 * np.sin(700 * angles)
    aoi_geometry = shapely.Polygon(
        np.column_stack([world.WEST + 1380 + radius * np.cos(angles), world.NORTH - 1170 + radius * np.sin(angles)])
    )
    gpd.GeoDataFrame(geometry=[aoi_geometry], crs=world.CRS).to_file(site.directory / "detailed.gpkg")
    rows, columns = np.indices((67, 75)).reshape(2, -1)[:, :5000]
    x, y = world.WEST + 630 + 20 * columns, world.NORTH - 500 - 20 * rows
    brightness = world.read_demo_bands()[0]["B8"][0][50 + 2 * rows, 63 + 2 * columns].argsort().argsort()
    polygons = gpd.GeoDataFrame(
        {"class": brightness // 1250}, geometry=shapely.box(x, y - 20, x + 20, y), crs=world.CRS
    )
    polygons.to_file(site.directory / "many.gpkg")
    training = {"polygons": site.directory / "many.gpkg", "points_per_class": 5000}
    project = site.make_project(aoi=site.directory / "detailed.gpkg", training=training, model={"trees": 3})

    result = gee_lulc.run(project)
    assert np.sum(result.accuracy["matrix"]) == 20_000 and result.model
    request_count, max_request_bytes = (
        len(service.list_requests("value:compute")),
        max(request.size for request in service.requests),
    )
    print(f"{request_count} round trips besides tiles; the largest request has {max_request_bytes:,} bytes")
    assert request_count == 8 and max_request_bytes < 2_000_000

    objects = gee_lulc.earthengine_objects(project)
    assert objects.polygons.size().getInfo() == 5000
    gee_lulc.export(project, to="drive", wait=False)
    print(f"an export's request has {service.requests[-1].size:,} bytes")
    assert service.requests[-1].size < 4_000_000


@pytest.mark.parametrize("kind", ["rf", "cart", "auto"])
def test_run_completes_with_two_slots_and_low_memory(site, service, kind):
    """The server also refuses over 20 aggregations in a request, as it does in every test."""
    imagery, model = {"bands": ["B4", "B8"], "end": "2022-06-30"}, {"kind": kind, "trees": 4}
    expected = gee_lulc.run(site.make_project("reference", imagery, model=model))
    service.request_slots, service.assets["min_parallel_scale"], service.delay = 2, 2, 0.02
    service.requests.clear()
    result = gee_lulc.run(site.make_project("limited", imagery, model=model, compute={"tile_size": 128}))
    assert np.array_equal(read_raster(result.classification), read_raster(expected.classification))
    assert result.accuracy == expected.accuracy and client.state.needs_parallel_scale
    assert 0 < service.rejected_count < len(service.requests) / 2 and ee.data._get_state().max_retries == 5
    assert max(request.count_calls("Classifier.train") for request in service.requests) == (kind != "auto")


def test_run_computes_composite_once_besides_samples(site, service):
    gee_lulc.run(site.make_project(model={"features": ["indices", "context"], "trees": 3}))
    requests = [request for request in service.requests if request.has_function_call("ImageCollection.reduce")]
    pixel_counts = sorted(request.pixel_count for request in requests if request.pixel_count)
    print(f"{len(requests)} requests compute the composite, of {pixel_counts} pixels")
    assert pixel_counts[-1] == (world.WIDTH + 4) * (world.HEIGHT + 4) and sum(pixel_counts[:-1]) <= 3 * 48**2 + 64**2
    assert len(requests) - len(pixel_counts) <= 2  # two rounds of sampling


def test_tile_request_with_40_features_stays_under_limit(service):
    features, indices = FeatureSet(identify_bands(DEFAULT_BANDS, 1e-4, 0), ("indices", "context")), np.arange(6000)
    image = np.random.default_rng(0).integers(200, 4000, (10, 5, 6004)).astype("uint16")
    values = features.compute_features(image, np.ones(image.shape[1:], bool))[:, 0].T
    samples = SampleTable(indices, indices, indices % 6, indices, indices, indices, values)
    trainer = Trainer.from_samples(gee_lulc.Project(model={"kind": "rf"}), features, samples)
    sizes = trainer.table_bytes, replace(trainer, feature_names=trainer.feature_names[:10]).table_bytes
    print(f"6,000 samples take {sizes[0]:,} bytes with {values.shape[1]} features, and {sizes[1]:,} with 10")
    assert sizes[0] < 1_500_000 < MAX_TABLE_BYTES and sizes[1] < 350_000


def test_samples_over_inline_limit_are_resampled_for_export(site, service, monkeypatch):
    project = site.make_project(model={"kind": "cart"})
    gee_lulc.export(project, to="drive", wait=False)
    monkeypatch.setattr("gee_lulc.workflows.earthengine_objects._MAX_INLINE_BYTES", 0)
    gee_lulc.export(project, to="drive", wait=False)
    assert service.requests[-1].has_function_call("Image.sampleRegions")
    assert np.array_equal(*(task["pixels"] for task in service.exports))


def test_tile_over_48_mib_is_split_before_request(service):
    grid = Grid.from_bounds((0, 0, 20_480, 20_490), world.CRS, 10)
    image = ee.Image.cat(*map(ee.Image, range(4)))
    with pytest.raises(ee.EEException, match="Total request size"):
        ee.data.computePixels({"expression": image.toUint16(), "fileFormat": "NPY", "grid": to_pixel_grid(grid)})
    pixels = Download.from_images([image], [RasterSpec("", "abcd", "uint16", 0)]).fetch_clipped_pixels(
        grid.footprint, grid
    )
    assert pixels.shape == (4, 2049, 2048) and (range(4) == pixels.T).all()
    assert len(service.requests) == 3


@pytest.mark.parametrize("message", ["User memory limit exceeded.", "Computation timed out."])
def test_tile_is_bisected_on_resource_limit_error(site, service, message):
    def reject_large_tiles(request):
        if request.pixel_count > 3000:
            raise ServiceError(message)

    expected = read_raster(gee_lulc.composite(site.make_project("reference", **TILED_SETTINGS)).composite)
    service.request_hook = reject_large_tiles
    assert np.array_equal(
        read_raster(gee_lulc.composite(site.make_project("bisected", **TILED_SETTINGS)).composite), expected
    )


@pytest.mark.parametrize("message", ["Computed value is too large.", "Too many concurrent aggregations."])
def test_large_list_is_bisected_but_large_graph_is_not(site, service, message):
    def reject_large_requests(request):
        if request.pixel_count or "[1, 2, 3" in request.text:
            raise ServiceError(message, 429 if "many" in message else 400)

    service.request_hook = reject_large_requests
    assert client.compute_with_bisection(ee.List, [1, 2, 3, 4]) == [1, 2, 3, 4]
    with pytest.raises(gee_lulc.LulcError, match=r"Lower training\.points_per_class"):
        gee_lulc.composite(site.make_project())
    assert len(service.list_requests("image:computePixels")) == 1 + ("many" in message)


@pytest.mark.parametrize(("status", "request_count"), [(503, 6), (429, 6), (400, 1)])
def test_only_transient_errors_are_retried(service, status, request_count):
    def reject_request(request):
        raise ServiceError("Refused.", status)

    service.request_hook = reject_request
    with pytest.raises(gee_lulc.LulcError, match="Refused"):
        client.compute_value(ee.List([1]))
    assert len(service.requests) == request_count


def test_bisection_stops_at_minimum_size_with_hint(site, service):
    def reject_all_tiles(request):
        if request.pixel_count:
            raise ServiceError("User memory limit exceeded.")

    service.request_hook = reject_all_tiles
    with pytest.raises(gee_lulc.LulcError, match=r"memory limit.*export --image composite"):
        gee_lulc.composite(site.make_project(earthengine={"requests": 1}))
    assert len(service.requests) < 12


def test_tile_requests_respect_concurrency_limit_and_retry_429(site, service):
    counter = itertools.count()

    def reject_first_tiles(request):
        if request.pixel_count and next(counter) < 2:
            raise ServiceError("Too Many Requests: Request was rejected.", 429)

    service.request_hook, service.delay = reject_first_tiles, 0.1
    result = gee_lulc.composite(site.make_project(earthengine={"requests": 3}, **TILED_SETTINGS))
    assert 2 <= service.max_concurrency <= 3
    assert len(service.list_requests("image:computePixels")) == 9 + 2 and result.record["unmapped"] < 0.01


def test_interrupted_download_resumes(site, service):
    counter = itertools.count()

    def reject_after_quota(request):
        if request.pixel_count and next(counter) >= 5:
            raise ServiceError(RESTRICTED_MESSAGE, 429)

    ee.data.setMaxRetries(0)
    project, service.request_hook = site.make_project(earthengine={"requests": 1}, **TILED_SETTINGS), reject_after_quota
    with pytest.raises(gee_lulc.LulcError, match=r"quota for this month.*finished tiles are kept.*higher tier"):
        gee_lulc.composite(project)
    service.request_hook = lambda request: None
    expected = read_raster(gee_lulc.composite(site.make_project("reference", **TILED_SETTINGS)).composite)
    service.requests.clear()
    assert np.array_equal(read_raster(gee_lulc.composite(project).composite), expected)
    assert (
        len(service.list_requests("image:computePixels")) <= 9 - 4
    )  # the fifth tile may complete together with the failure


def test_asset_is_paginated_and_size_limited(site, service, monkeypatch):
    name = "projects/demo-proj/assets/points"
    service.assets[name] = [
        Feature(Geometry(shapely.Point(index / 1000, 0)), {"n": index}) for index in range(5500)
    ] + [Feature()]
    points = table_assets.read_asset(site.make_project(), name)
    assert points["n"][:5500].tolist() == list(range(5500)) and points.geometry.iloc[-1] is None
    service.requests.clear()
    monkeypatch.setattr(table_assets, "MAX_VERTICES", 1500)
    with pytest.raises(gee_lulc.LulcError, match="1,500 vertices"):
        table_assets.read_asset(site.make_project(), name)
    assert len(service.requests) == 2


def test_fake_server_reproduces_service_pitfalls(service):
    with pytest.raises(ee.EEException, match="over 5000 elements"):
        encode_table({"n": np.arange(5001)}).getInfo()
    with pytest.raises(ee.EEException, match="payload size"):
        ee.String("1" * 11_000_000).decodeJSON().getInfo()
    with pytest.raises(ee.EEException, match=r"does not implement the function Image\.sin"):
        ee.Image(1).sin().getInfo()
    request = {"fileFormat": "NUMPY_NDARRAY", "grid": to_pixel_grid(Grid.from_bounds((0, 0, 10, 10), world.CRS, 10))}
    masked_image = ee.Image(7).updateMask(0)
    fills = [
        ee.data.computePixels(request | {"expression": image}).item()[0]
        for image in (masked_image.toUint8(), masked_image)
    ]
    assert fills == [0, -np.inf]
    # With no projection, a composite is sampled at the centre of a one-degree pixel, far from these scenes.
    mosaic = ee.ImageCollection(world.LEVEL_2A).mosaic().select(["B4"])
    point = ee.FeatureCollection([ee.Feature(ee.Geometry.Point([world.WEST + 500, world.NORTH - 500], world.CRS))])
    fine_projection = ee.Projection(world.CRS, [10, 0, 0, 0, -10, 0])
    assert [
        mosaic.sampleRegions(point, projection=projection).size().getInfo() for projection in (None, fine_projection)
    ] == [0, 1]
