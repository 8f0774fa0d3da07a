"""Compare the Earth Engine and local engines on the same scenes."""

from dataclasses import replace
from datetime import date

import ee
import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine

import gee_lulc
from gee_lulc.engines.earthengine.collection_search import LANDSAT_COLLECTIONS
from gee_lulc.engines.earthengine.encoding import to_pixel_grid
from gee_lulc.engines.earthengine.mapper import EarthEngineMapper
from gee_lulc.engines.local.mapper import LocalMapper
from gee_lulc.sources.composite import Composite
from tests.sources.test_landsat import write_product

from . import world
from .conftest import Site, read_raster
from .standin import PixelGrid, make_stored_image
from .test_landsat import load_asset

SEASONS = [
    {"name": "early", "start": "2022-01-01", "end": "2022-04-30"},
    {"name": "late", "start": "2022-05-01", "end": "2022-12-31"},
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site.from_scenes(tmp_path_factory.mktemp("site"), world.make_year_scenes())


def assert_same_composites(site, name, **settings):
    results = [
        gee_lulc.composite(site.select_backend(select_backend).make_project(f"{name}-{select_backend}", **settings))
        for select_backend in ("local", "standin")
    ]
    with rasterio.open(results[0].composite) as local, rasterio.open(results[1].composite) as remote:
        assert (local.crs, local.transform, local.descriptions) == (remote.crs, remote.transform, remote.descriptions)
        assert np.array_equal(local.read(), remote.read())
    counts = [read_raster(result.output / "clear_count.tif") for result in results]
    assert np.array_equal(*counts)
    return read_raster(results[1].composite), counts[1]


@pytest.mark.parametrize(
    "imagery",
    [
        {"cloud_mask": "none"},
        {"cloud_mask": "scl", "scl_classes": [0, 3, 8, 9], "cloud_buffer": 50},
        {"seasons": SEASONS},
        {"bands": ["B11"]},
        {"end": "2022-12-30"},
    ],
    ids=lambda imagery: "-".join(imagery),
)
def test_composites_are_equal(site, service, imagery, request):
    assert_same_composites(site, request.node.callspec.id, imagery=imagery)


def test_composite_keeps_roofs_masks_persistent_cloud_and_deduplicates_acquisitions(site, service):
    composite, counts = assert_same_composites(site, "default")
    assert (composite[0][world.ROOF] > 5900).all() and (composite[0][world.PERSISTENT_CLOUD] == 0).all()
    assert counts.max() == 10  # 12 scenes; the last is on the end date
    assert counts[0, 30, 30] == 9  # the newer baseline flags cloud, and the older one is not a fallback


def test_clear_observations_override_stable_cloud_and_edge_fill_is_nodata(tmp_path, service):
    snow, roof, edge = np.s_[216:222, 60:66], np.s_[216:222, 72:78], np.s_[216:228, 0:12]
    scenes = [world.Scene(date(2022, 3, 1 + seed), seed) for seed in range(10)]
    for scene in scenes:
        is_flagged = scene.seed < 8
        scene.patches = [(snow, 8500 if is_flagged else 400, is_flagged), (roof, 5000, is_flagged)]
        scene.patches.append((edge, 1 if scene.seed < 6 else 700, False))
    service.assets.update(world.build_catalogue(scenes))
    composite, counts = assert_same_composites(Site.from_scenes(tmp_path, scenes), "snow")
    for block, expected_value, expected_count in [(snow, 400, 2), (roof, 5000, 10), (edge, 700, 4)]:
        assert (composite[:, *block] == expected_value).all() and (counts[0][block] == expected_count).all()


def test_qa60_is_applied_outside_data_gap(tmp_path, service):
    scenes = world.make_year_scenes(date(2021, 1, 10))
    service.assets.update(world.build_catalogue(scenes))
    site, dates = Site.from_scenes(tmp_path, scenes), {"start": "2021-01-01", "end": "2021-12-31"}
    counts = {
        mask: assert_same_composites(site, mask, imagery=dates | {"cloud_mask": mask})[1][0, 5, 5]
        for mask in ("auto", "qa60", "scl")
    }
    assert counts == {"auto": 9, "qa60": 9, "scl": 10}


def test_scene_without_qa60_is_masked_by_scl(site, service):
    assets = world.build_catalogue(world.make_year_scenes(date(2021, 1, 10))[:2])
    first, second = assets[world.LEVEL_2A]
    properties = first.properties | {"system:band_names": [*world.BANDS, "SCL"]}
    service.assets[world.LEVEL_2A] = [replace(first, bands=first.bands[:-1], properties=properties), second]
    dates = {"start": "2021-01-01", "end": "2021-12-31"}
    result = gee_lulc.composite(site.make_project("no-qa60", dates))
    assert [scene["mask"] for scene in result.record["scenes"]] == ["SCL", "SCL+QA60"]
    assert read_raster(result.output / "clear_count.tif")[0, 5, [2, 8]].tolist() == [2, 1]  # cirrus in QA60 alone
    with pytest.raises(gee_lulc.LulcError, match="can't mask 1 scene"):
        gee_lulc.check(site.make_project("no-qa60", dates | {"cloud_mask": "qa60"}))


def test_composites_match_across_antimeridian(tmp_path, service):
    fiji = {"crs": "EPSG:32760", "origin": (818_400, 8_140_020), "tile": "60KYG"}
    scenes = [world.Scene(date(2022, month, 1), month, **fiji) for month in (3, 4, 5)]
    service.assets.update(world.build_catalogue(scenes))
    site = Site.from_scenes(tmp_path, scenes)
    composite, _ = assert_same_composites(site, "fiji", aoi=[179.992, -16.815, -179.996, -16.805])
    assert 100 < composite.shape[2] < 150 and (composite[0, 50] > 0).mean() > 0.9


def test_coarse_grid_reads_masks_at_native_resolution(site, service):
    imagery = {"resolution": 60, "bands": ["B11"]}
    results = [
        gee_lulc.composite(site.select_backend(select_backend).make_project(f"coarse-{select_backend}", imagery))
        for select_backend in ("local", "standin")
    ]
    assert np.array_equal(*(read_raster(result.output / "clear_count.tif") for result in results))


def test_features_match_next_to_masked_pixels(site, service):
    project = site.make_project("features", model={"kind": "auto"})
    result = gee_lulc.composite(project)
    composite = Composite.from_run_record(result.record)
    rows, columns = (axis.ravel() for axis in np.mgrid[176:196, 26:46])  # around the persistent cloud, which is no data
    mapper = LocalMapper(project, composite, result.composite)
    local = mapper.sample_pixels(rows, columns)
    remote = EarthEngineMapper(project, composite, composite.grid.footprint).sample_pixels(rows, columns)
    assert np.isnan(local).all(axis=1).sum() == 144 and local.shape[1] == 23
    is_band = np.array([spec.quantity == "reflectance" for spec in mapper.features.specs])
    np.testing.assert_allclose(remote[:, is_band], local[:, is_band], atol=0.1)
    np.testing.assert_allclose(remote[:, ~is_band], local[:, ~is_band], atol=1e-4)


def test_uploaded_forest_with_derived_features_matches_local_map(site, service):
    model = {"features": ["indices", "context"], "trees": 5}
    local_result = gee_lulc.run(site.select_backend("local").make_project("sent-features", model=model))
    objects = gee_lulc.earthengine_objects(site.make_project())
    request = {"expression": objects.classify(local_result.output), "fileFormat": "NUMPY_NDARRAY"}
    remote_map = ee.data.computePixels(request | {"grid": to_pixel_grid(objects.grid)})["class"]
    local_map = read_raster(local_result.classification)[0]
    assert np.mean((remote_map == local_map)[local_map != 255]) > 0.999


def test_map_agreement_between_engines_matches_agreement_between_seeds(site, service):
    def run_classification(select_backend, seed):
        return read_raster(
            gee_lulc.run(
                site.select_backend(select_backend).make_project(
                    f"map-{select_backend}", seed=seed, model={"trees": 100}
                )
            ).classification
        )

    local, reseeded, remote = (
        run_classification("local", 0),
        run_classification("local", 1),
        run_classification("standin", 0),
    )
    assert np.array_equal(local == 255, remote == 255)
    between_engines, between_seeds = (np.mean((local == comparison)[local != 255]) for comparison in (remote, reseeded))
    print(f"engines agree on {between_engines:.2%}, seeds on {between_seeds:.2%}")
    assert between_engines > between_seeds - 0.01


@pytest.mark.parametrize("model", [{"kind": "lda"}, {"kind": "rf", "majority": 3}], ids=["lda", "filtered"])
def test_unsupported_model_uses_local_mapper(site, service, model):
    result = gee_lulc.run(site.make_project("downloaded", model=model))
    assert np.array_equal(
        result.model.predict_image(read_raster(result.composite), 0), read_raster(result.classification)[0]
    )
    assert not any(request.has_function_call("Classifier.train") for request in service.requests)


def test_class_codes_0_and_above_255_are_distinct_from_nodata(tmp_path, service):
    site, polygons = Site.from_scenes(tmp_path), world.make_polygons()
    codes = dict(zip(polygons["class"].unique(), [0, 7, 300, 301, 302, 303, 304, 305], strict=False))
    masked_polygon = shapely.box(world.WEST + 310, world.NORTH - 1900, world.WEST + 400, world.NORTH - 1820)
    geometries, labels = (
        [*polygons.geometry, masked_polygon],
        [*polygons["class"].map(codes), 3],
    )  # class 3 gets no sample
    gpd.GeoDataFrame({"class": labels}, geometry=geometries, crs=polygons.crs).to_file(tmp_path / "coded.gpkg")
    result = gee_lulc.run(
        site.make_project(training={"polygons": tmp_path / "coded.gpkg"}, earthengine={"download_composite": True})
    )
    class_map = read_raster(result.classification)[0]
    assert set(np.unique(class_map)) == {*codes.values(), 65535}
    assert (class_map[world.PERSISTENT_CLOUD] == 65535).all() and class_map[0, -1] == 65535
    assert np.array_equal(result.model.predict_image(read_raster(result.composite), 0), class_map)


@pytest.mark.parametrize(
    "crs", ["EPSG:4326", "+proj=laea +lat_0=37.7 +lon_0=-75.6 +datum=WGS84"], ids=["degrees", "wkt"]
)
def test_composites_match_in_custom_crs(site, service, crs, request):
    imagery, name = {"crs": crs, "resolution": 10, "bands": ["B4"]}, request.node.callspec.id
    local, remote = (
        read_raster(
            gee_lulc.composite(
                site.select_backend(select_backend).make_project(f"{name}-{select_backend}", imagery)
            ).composite
        ).astype(int)
        for select_backend in ("local", "standin")
    )
    assert local.shape == remote.shape and (np.abs(local - remote) <= 1).mean() > 0.95  # GDAL's warp is approximate


def test_auto_models_match_with_temporal_features_and_layer(site, service):
    grid = PixelGrid.from_transform(
        world.CRS, Affine(10, 0, world.WEST, 0, -10, world.NORTH), world.WIDTH, world.HEIGHT
    )
    values = np.ma.MaskedArray(np.random.default_rng(0).normal(size=(64, world.HEIGHT, world.WIDTH)), dtype="float32")
    values[0] = world.read_demo_bands()[0]["B3"][0][: world.HEIGHT, : world.WIDTH]
    asset_id = "projects/demo-proj/assets/embedding"
    service.assets[asset_id] = make_stored_image({f"A{index:02}": (values[index], grid) for index in range(64)}, {})
    layers = [{"name": "embedding", "source": asset_id}]
    settings = {"model": {"kind": "auto", "trees": 6}, "layers": layers, "imagery": {"bands": ["B4", "B8"]}}
    local, remote = (
        gee_lulc.run(site.select_backend(backend).make_project(f"temporal-{backend}", **settings))
        for backend in ("local", "standin")
    )
    max_bytes = max(request.size for request in service.requests)
    print(f"the largest request has {max_bytes:,} bytes")
    assert max_bytes < 50_000 and "B8_jan-feb" in local.model.bands
    assert local.model.bands == remote.model.bands and local.accuracy == remote.accuracy
    for name in ("layers/temporal.tif", "layers/embedding.tif", "classification.tif", "confidence.tif"):
        assert np.array_equal(*(read_raster(result.output / name) for result in (local, remote)), equal_nan=True)


def test_cloudy_season_is_dropped_alike(tmp_path, service):
    scenes = [world.Scene(date(2022, month, 1), month, clouds=[np.s_[:150]] * (month == 4)) for month in (3, 4, 5)]
    service.assets.update(world.build_catalogue(scenes))
    seasons = [{"name": f"m{month}", "start": f"2022-0{month}-01", "end": f"2022-0{month}-28"} for month in (3, 4, 5)]
    site, imagery = Site.from_scenes(tmp_path, scenes), {"seasons": seasons, "bands": ["B4", "B8"]}
    local, remote = (
        gee_lulc.run(site.select_backend(backend).make_project(backend, imagery)) for backend in ("local", "standin")
    )
    assert remote.model.features.bands == local.model.features.bands and remote.model.features.bands[2].is_dropped
    assert "Dropped the seasons m4" in repr(remote) and not remote.composite.exists()
    offline_map = remote.model.predict_image(read_raster(local.composite), 0)
    assert np.mean(offline_map == read_raster(remote.classification)[0]) > 0.999


def test_gaps_of_seasons_are_filled_alike(site, service):
    months = [("a", "01-01", "01-31"), ("b", "02-01", "02-28"), ("c", "03-01", "03-31"), ("d", "04-01", "04-30")]
    seasons = [{"name": name, "start": f"2022-{start}", "end": f"2022-{end}"} for name, start, end in months]
    project = site.make_project("filled", {"seasons": seasons, "bands": ["B4"]})
    result = gee_lulc.composite(project)
    is_gap, composite = read_raster(result.composite) == 0, Composite.from_run_record(result.record)
    rows, columns = (axis[::7] for axis in np.nonzero(is_gap.any(axis=0) & ~is_gap.all(axis=0)))
    local = LocalMapper(project, composite, result.composite).sample_pixels(rows, columns)
    remote = EarthEngineMapper(project, composite, composite.grid.footprint).sample_pixels(rows, columns)
    assert len(rows) > 100 and (local > 0).all() and np.allclose(local, remote, atol=0.01)


def test_series_agree(site, service):
    """The Landsat period has other bands, and a grid that is offset by half a Sentinel-2 pixel."""
    spectra = np.array([world.read_demo_bands()[0][band][0][:240:3, :282:3] for band in ("B2", "B3", "B4", "B8")])
    reflectance = (np.concatenate([spectra, spectra[2:] // 2]).astype(int) + 2000) // 11 * 11 - 2000
    georeferencing = {"west": world.WEST - 15, "north": world.NORTH + 15, "metres": 30, "crs": world.CRS}
    product_id = write_product(site.directory / "landsat", "LC08", 3, reflectance, **georeferencing)
    service.assets |= {name: [] for name in LANDSAT_COLLECTIONS}
    service.assets["LANDSAT/LC08/C02/T1_L2"] = [load_asset(site.directory / "landsat", product_id, 3)]
    landsat_period = {"name": "2013", "start": "2013-06-01", "end": "2013-06-30", "sensor": "landsat"}
    local, remote = (
        gee_lulc.series(
            site.select_backend(backend).make_project(
                f"series-{backend}", periods=[landsat_period | source, SEASONS[0]], model={"trees": 5}
            )
        )
        for backend, source in (("local", {"source": str(site.directory / "landsat")}), ("standin", {}))
    )
    for name in ("2013/composite.tif", "2013/classification.tif", "early/classification.tif", "first_change.tif"):
        assert np.array_equal(read_raster(local.output / name), read_raster(remote.output / name)), name
    assert remote.record["change"] == local.record["change"]


def test_series_rejects_one_asset_for_several_periods(site):
    project = site.make_project(imagery={"source": "projects/demo-proj/assets/composite"}, periods=SEASONS)
    with pytest.raises(gee_lulc.LulcError, match="several periods would read the one composite"):
        gee_lulc.series(project)
