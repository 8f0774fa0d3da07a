"""Layers from Earth Engine equal those of the local engine, and the functions that define the synthetic ground."""

from dataclasses import dataclass
from datetime import UTC, date, datetime

import ee
import geopandas as gpd
import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from affine import Affine
from layer_sources import (
    EMBEDDING_BANDS,
    Raster,
    publish_dem_tile,
    publish_radar_slice,
    publish_thermal_scene,
    write_embeddings,
)

import gee_lulc
from gee_lulc import LulcError

from . import world
from .conftest import Site, read_raster
from .standin import FakeServer, PixelGrid, ServiceError, make_stored_image

DEM, RADAR, EMBEDDINGS = "COPERNICUS/DEM/GLO30_2024_1", "COPERNICUS/S1_GRD", "GOOGLE/SATELLITE_EMBEDDING/V1/ANNUAL"
LANDSAT = [f"LANDSAT/{name}/C02/T1_L2" for name in ("LT04", "LT05", "LE07", "LC08", "LC09")]
ASSET = "projects/demo-proj/assets/soil"
SIZE = 60  # of the AOI, in 10 m pixels
SOUTH, EAST = 10 * np.indices((SIZE, SIZE)) + 5.0  # of the pixel centres, in metres from the AOI's north-west corner
SCENES = [world.Scene(date(2022, 6, 1), 0)]
ROUNDING = 1e-4  # float32 arithmetic on values of up to a few hundred


def make_raster(compute_values, metres=10, east=-120, south=-120, shape=None, dtype="float32"):
    """Return `compute_values(east, south)` on a UTM grid with its corner at `east`, `south`, in metres as `EAST`."""
    transform = Affine(metres, 0, world.WEST + east, 0, -metres, world.NORTH - south)
    return sample_ground(compute_values, world.CRS, transform, shape or (840 // metres,) * 2, dtype)


def sample_ground(compute_values, *grid):
    return Raster.from_function(lambda x, y: compute_values(x - world.WEST, world.NORTH - y), world.CRS, *grid)


def make_image(rasters, index="", day="", **properties):
    """Return a stored image. `rasters` maps comma-separated band names to a raster that has those bands."""
    layers = {
        name: (band, PixelGrid.from_transform(raster.crs, raster.transform, *band.shape[::-1]))
        for names, raster in rasters.items()
        for name, band in zip(names.split(","), raster.values, strict=True)
    }
    if day:
        properties["system:time_start"] = int(datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp() * 1000)
    return make_stored_image(layers, properties | {"system:index": index})


@dataclass
class Layer:
    values: np.ndarray
    band_names: list
    record: dict


def build_layer(site, source, backend="standin", imagery=(), **settings):
    layers = [{"name": "extra", "source": source} | settings]
    result = gee_lulc.composite(site.select_backend(backend).make_project(backend, imagery, layers=layers))
    with rasterio.open(result.output / "layers" / "extra.tif") as dataset:
        assert dataset.bounds == (world.WEST, world.NORTH - 10 * SIZE, world.WEST + 10 * SIZE, world.NORTH)
        return Layer(dataset.read(), list(dataset.descriptions), result.record["layers"][0])


def assert_engines_match(site, source, catalogue, expected, tolerances, **settings):
    """Compare both engines with each other and with `expected`, a dictionary of bands. Return the remote layer."""
    remote = build_layer(site, source, **settings)
    local = build_layer(site, source, "local", catalogue=catalogue, **settings)
    assert remote.band_names == local.band_names == list(expected)
    assert (remote.record["bands"], remote.record["notes"]) == (local.record["bands"], local.record["notes"])
    assert remote.record["credit"] and remote.record["credit"] in local.record["credit"]
    bands = zip(remote.values, local.values, expected.values(), np.broadcast_to(tolerances, len(expected)), strict=True)
    for remote_band, local_band, expected_band, tolerance in bands:
        np.testing.assert_allclose(remote_band, expected_band, rtol=0, atol=tolerance)
        np.testing.assert_allclose(local_band, expected_band, rtol=0, atol=tolerance)
        np.testing.assert_allclose(remote_band, local_band, rtol=0, atol=tolerance)
    return remote


@pytest.fixture(scope="module")
def scene_assets():
    return world.build_catalogue(SCENES)


@pytest.fixture
def service(scene_assets):
    """The fake server, with one Sentinel-2 scene and the empty collections of the named sources."""
    assets = scene_assets | {name: [] for name in [DEM, RADAR, EMBEDDINGS, *LANDSAT]}
    with FakeServer(assets) as server, server.connect_client():
        yield server


@pytest.fixture
def site(tmp_path):
    site = Site.from_scenes(tmp_path, SCENES)
    box = shapely.box(world.WEST, world.NORTH - 10 * SIZE, world.WEST + 10 * SIZE, world.NORTH)
    gpd.GeoSeries([box], crs=world.CRS).to_file(tmp_path / "aoi.gpkg")
    return site


def test_terrain_is_continuous_across_tiles(site, service, server):
    def compute_elevation(east, south):
        return -20.5 + 0.1 * east - 0.05 * south + 2e-4 * east * south

    corner = pyproj.Transformer.from_crs(world.CRS, 4326, always_xy=True).transform(world.WEST - 150, world.NORTH + 150)
    for index in range(2):  # of 1 arcsecond, and adjacent in the middle of the AOI
        transform = Affine.translation(*corner) @ Affine.scale(1 / 3600, -1 / 3600) @ Affine.translation(18 * index, 0)
        tile = sample_ground(compute_elevation, "EPSG:4326", transform, (32, 18))
        publish_dem_tile(server, f"N37_00_W07{index}_00", tile)
        water = Raster(tile.values.astype("uint8"), tile.crs, transform)
        service.assets[DEM].append(make_image({"DEM": tile, "WBM": water}, str(index), "2010-12-01"))
    slope = np.degrees(np.arctan(np.hypot(0.1 + 2e-4 * SOUTH, -0.05 + 2e-4 * EAST)))
    expected = {"elevation": compute_elevation(EAST, SOUTH), "slope": slope}
    # Nearest neighbour would be up to 3 m and several degrees off.
    layer = assert_engines_match(site, "copernicus-dem", server.url, expected, [0.01, 0.02])
    assert layer.values[0].min() < -40 and "Copernicus WorldDEM-30" in layer.record["credit"]


def compute_backscatter(east, south):
    return np.array([-3 + 0.01 * east, -19.5 - 0.005 * south])


def add_radar_slice(service, server, day, direction, gain, south=-125, rows=86):
    """Add a slice of the pass of `day`, whose backscatter is `gain` dB above the ground's."""
    raster = make_raster(lambda *xy: compute_backscatter(*xy) + gain, east=-125, south=south, shape=(rows, 86))
    time = f"{day.replace('-', '')}T1000{len(service.assets[RADAR]):02}"
    name = f"S1A_IW_GRDH_1SDV_{time}_{time}_041234_{day[2:].replace('-', '')}_ABCD"
    publish_radar_slice(server, name, datetime.fromisoformat(time).isoformat(), direction, raster)
    properties = {"instrumentMode": "IW", "resolution_meters": 10, "transmitterReceiverPolarisation": ["VV", "VH"]}
    image = make_image({"VV,VH": raster}, name, day, orbitProperties_pass=direction.upper(), **properties)
    service.assets[RADAR].append(image)


def test_radar_is_median_of_passes_in_decibels(site, service, server):
    gains = {"ascending": [-2, -1, 0.5, 1, 3, 7], "descending": [-4, 2.5]}
    for month, gain in enumerate(gains["ascending"][:-1], 1):
        add_radar_slice(service, server, f"2022-{month:02}-01", "ascending", gain)
    for south in (-125, 195):  # two overlapping slices of one pass, on the last day
        add_radar_slice(service, server, "2022-12-31", "ascending", gains["ascending"][-1], south, rows=54)
    for month, gain in enumerate(gains["descending"], 1):
        add_radar_slice(service, server, f"2022-{month:02}-07", "descending", gain)
    add_radar_slice(service, server, "2023-01-01", "descending", 20)
    for mode, metres, bands in [("EW", 10, "VV,VH"), ("IW", 40, "VV,VH"), ("IW", 10, "HH,HV"), ("IW", 10, "VV,angle")]:
        properties = {"instrumentMode": mode, "resolution_meters": metres, "orbitProperties_pass": "ASCENDING"}
        properties["transmitterReceiverPolarisation"] = bands.removesuffix(",angle").split(",")
        raster = make_raster(lambda *xy: compute_backscatter(*xy) + 30)
        service.assets[RADAR].append(make_image({bands: raster}, f"S1A_{mode}_{bands}_0", "2022-08-01", **properties))
    expected = {
        f"{name}_{direction}": band + np.median(gains[direction])
        for direction in gains
        for name, band in zip(("VV", "VH"), compute_backscatter(EAST, SOUTH), strict=True)
    }
    # Interpolating power and interpolating decibels differ by 0.0003 dB over a step of 0.1 dB.
    assert_engines_match(site, "sentinel-1", server.url, expected, 0.001)


def test_radar_direction_with_partial_coverage_is_left_out(site, service, server):
    add_radar_slice(service, server, "2022-03-01", "ascending", 1, rows=40)
    add_radar_slice(service, server, "2022-03-07", "descending", 0)
    expected = {"VH_descending": compute_backscatter(EAST, SOUTH)[1]}
    layer = assert_engines_match(site, "sentinel-1", server.url, expected, 0.001, bands=["vh"])
    assert layer.record["notes"] == ["Left out the ascending passes, which cover only part of the area."]


def add_embeddings(service, server, year):
    """Add random embeddings as two tiles, and return their values in the AOI."""
    codes = np.ma.asarray(np.random.default_rng(year).integers(-127, 128, (64, SIZE, SIZE), np.int8))
    codes[:, 5:9, 20:40] = np.ma.masked
    values, tiles = np.sign(codes) * (codes / 127.5) ** 2, []
    for left in (0, 30):
        transform = Affine(10, 0, world.WEST + 10 * left, 0, -10, world.NORTH)
        tiles.append(Raster(codes[..., left : left + 30], world.CRS, transform))
        raster = Raster(values[..., left : left + 30], world.CRS, transform)
        service.assets[EMBEDDINGS].append(make_image({",".join(EMBEDDING_BANDS): raster}, "", f"{year}-01-01"))
    return values.filled(np.nan), tiles


def test_embeddings_are_those_of_the_year(site, service, server):
    years = {year: add_embeddings(service, server, year) for year in (2021, 2022, 2023)}
    write_embeddings(server.directory / "annual", {year: tiles for year, (_, tiles) in years.items()})
    expected, dates = years[2022][0], {"start": "2022-03-01", "end": "2022-05-31"}  # without the images' 1 January
    bands = dict(zip(EMBEDDING_BANDS, expected, strict=True))
    layer = assert_engines_match(site, "alphaearth", f"{server.url}/annual", bands, 1e-7, **dates)
    assert (expected == 0).any() and np.array_equal(layer.values == 0, expected == 0)
    assert layer.record["gaps"] == pytest.approx(80 / SIZE**2, abs=1e-6)


def test_temperature_is_clear_sky_median_in_celsius(site, service, server):
    def compute_celsius(east, south):
        return -1 + 0.002 * east + 0.001 * south

    def find_cloud(east, south, index):
        return (east // 90 == index) | ((east // 90 == 5) & (south // 90 == 2))  # the latter on every date

    scenes = [("LE07", 34, 1, -3, 5), ("LC08", 34, 2, 0.5, 5), ("LC09", 34, 3, 6, 5), ("LC09", 35, 3, 6, 5)]
    for satellite, row, day, offset, cloud_percent in [*scenes, ("LC08", 34, 4, 30, 90)]:

        def compute_stored(east, south, day=day, offset=offset):
            celsius = np.where(find_cloud(east, south, day), -50, compute_celsius(east, south) + offset)
            return np.round((celsius + 273.15 - 149) / 0.00341802)

        def compute_quality(east, south, day=day):
            return np.where(find_cloud(east, south, day), 1 << day + 1, 21824)

        thermal, quality = (make_raster(function, 30, dtype="uint16") for function in (compute_stored, compute_quality))
        scene_id, timestamp = f"{satellite}_L2SP_0140{row}_2022070{day}_02_T1", f"2022-07-0{day}T15:40:00"
        publish_thermal_scene(server, scene_id, timestamp, thermal, quality, cloud_percent)
        bands = {"ST_B6" if satellite == "LE07" else "ST_B10": thermal, "QA_PIXEL": quality}
        properties = {"CLOUD_COVER": cloud_percent, "SPACECRAFT_ID": f"LANDSAT_{satellite[-1]}"}
        image = make_image(bands, f"{satellite}_0140{row}_2022070{day}", timestamp, **properties)
        service.assets[f"LANDSAT/{satellite}/C02/T1_L2"].append(image)
    stack = [
        np.ma.MaskedArray(compute_celsius(EAST, SOUTH) + offset, find_cloud(EAST, SOUTH, day))
        for _, _, day, offset, _ in scenes[:3]
    ]
    expected = np.ma.median(np.ma.stack(stack), axis=0).filled(np.nan)
    # Beside a cloud, interpolation is one-sided: up to 10 m of the gradient on each axis, and half a stored step.
    layer = assert_engines_match(site, "landsat-temperature", server.url, {"temperature": expected}, 0.03 + 0.0018)
    assert np.nanmin(layer.values) < 0 < np.nanmax(layer.values) and np.isnan(layer.values).sum() == 81


def compute_soil(east, south):
    return np.array([(east - 305) / 80, -1000.25 + 0 * south, np.zeros_like(east)])


@pytest.mark.parametrize("backend", ["standin", "local"])
def test_image_asset_is_interpolated_and_keeps_its_values(site, service, backend):
    service.assets[ASSET] = make_image({"clay,depth,zero": make_raster(compute_soil, 30)})
    layer = build_layer(site, ASSET, backend)
    assert layer.band_names == ["clay", "depth", "zero"] and layer.record["gaps"] == 0
    np.testing.assert_allclose(layer.values, compute_soil(EAST, SOUTH), rtol=0, atol=ROUNDING)
    assert not layer.values[2].any()


def compute_zones(east, south):
    return np.ma.masked_where(south // 30 == 3, np.array([0, 7, 200])[(east // 30 % 3).astype(int)])


@pytest.mark.parametrize("backend", ["standin", "local"])
@pytest.mark.parametrize("is_collection", [False, True])
def test_categorical_asset_keeps_its_codes(site, service, backend, is_collection):
    image = make_image({"zone": make_raster(compute_zones, 30, dtype="uint8")}, day="2022-01-01")
    service.assets[ASSET] = [image] if is_collection else image
    layer = build_layer(site, ASSET, backend, categorical=True)
    np.testing.assert_array_equal(layer.values[0], compute_zones(EAST, SOUTH).astype(float).filled(np.nan))
    assert layer.record["bands"][0]["categories"] == [0, 7, 200]


def test_finer_categorical_asset_is_not_read_from_overviews(site, service):
    stripes = make_raster(lambda east, south: np.where(east // 2 % 5 == 0, 50, 10), 2, dtype="uint8")
    service.assets[ASSET] = make_image({"zone": stripes})
    assert (build_layer(site, ASSET, categorical=True).values == 10).all()


def add_collection(service, gains_by_day):
    """Add images whose band `clay` is the ground's plus a gain. They differ in their other bands, and in type."""
    service.assets[ASSET] = []
    for index, (day, gain) in enumerate(gains_by_day.items()):
        dtype = ("float32", "float64")[index % 2]
        raster = make_raster(lambda *xy, gain=gain: compute_soil(*xy)[:2] + gain, 30, dtype=dtype)
        service.assets[ASSET].append(make_image({f"clay,flag{index}": raster}, str(index), day))


def test_collection_is_median_of_selected_band_in_dates(site, service):
    gains = [5, -1, 0.25, 9, -7, 0.5]
    add_collection(service, {"2021-12-31": 99} | {f"2022-0{month}-01": gain for month, gain in enumerate(gains, 1)})
    layer = build_layer(site, ASSET, bands=["clay"])
    np.testing.assert_allclose(layer.values[0], compute_soil(EAST, SOUTH)[0] + np.median(gains), rtol=0, atol=ROUNDING)
    assert layer.band_names == ["clay"] and layer.record["notes"] == []


def test_collection_outside_dates_is_used_with_note(site, service):
    add_collection(service, {"2010-01-01": 1, "": 2})
    layer = build_layer(site, ASSET, bands=[1])
    np.testing.assert_allclose(layer.values[0], compute_soil(EAST, SOUTH)[0] + 1.5, rtol=0, atol=ROUNDING)
    assert layer.record["notes"] == [f"{ASSET} has no image from 2022-01-01 to 2022-12-31, so all its dates are used."]


@pytest.mark.parametrize("backend", ["standin", "local"])
def test_python_image_is_evaluated_as_given(site, service, backend):
    add_collection(service, {"2010-01-01": 0})
    mosaic = ee.ImageCollection(ASSET).map(lambda image: image.select(["clay"]).multiply(-2)).mosaic()
    layer = build_layer(site, mosaic.updateMask(mosaic.lt(5)).rename(["scaled"]), backend)
    expected = -2 * compute_soil(EAST // 30 * 30 + 15, SOUTH)[0]  # by nearest neighbour
    np.testing.assert_array_equal(layer.values[0], np.where(expected < 5, expected, np.nan))
    assert layer.band_names == ["scaled"] and 0 < layer.record["gaps"] < 1


def test_infinite_values_are_gaps(site, service):
    raster = make_raster(lambda east, south: np.select([east < 100, east > 500], [-np.inf, np.inf], -3e38))
    service.assets[ASSET] = make_image({"ratio": raster})
    expected = np.where((EAST < 100) | (EAST > 500), np.nan, np.float32(-3e38))
    np.testing.assert_array_equal(build_layer(site, ee.Image(ASSET)).values[0], expected)


def test_run_learns_classes_that_only_the_layer_separates(site, service):
    def compute_classes(east, south):
        return 1 + (east // 50 + south // 50) % 2  # a chequerboard, unrelated to the imagery

    service.assets[ASSET] = make_image({"height": make_raster(lambda *xy: 0.5 * compute_classes(*xy) - 1)})
    east, south = 50 * np.indices((6, 4)).reshape(2, -1) * [[1], [3]] + 25
    squares = shapely.buffer(shapely.points(world.WEST + east, world.NORTH - south), 15, cap_style="square")
    polygons = gpd.GeoDataFrame({"class": compute_classes(east, south)}, geometry=squares, crs=world.CRS)
    polygons.to_file(site.directory / "polygons.gpkg")
    project = site.make_project(layers=[{"name": "height", "source": ASSET}])
    result = gee_lulc.run(project)
    classification, is_clear = read_raster(result.classification)[0], read_raster(result.composite)[0] > 0
    assert is_clear.mean() > 0.8 and np.mean((classification == compute_classes(EAST, SOUTH))[is_clear]) > 0.97
    with rasterio.open(result.output / "predictors.vrt") as predictors:
        assert predictors.descriptions == (*world.BANDS, "height")
    assert not any(request.has_function_call("Classifier.train") for request in service.requests)
    service.requests.clear()
    assert gee_lulc.run(project).reused and not service.requests


def make_distant_image(names, **properties):
    raster = make_raster(lambda east, south: [east] * len(names.split(",")), 30, east=50_000)
    return make_image({names: raster}, "0", "2022-01-01", **properties)


@pytest.mark.parametrize("source", ["copernicus-dem", "sentinel-1", "alphaearth", ASSET, f"{ASSET}-collection"])
def test_layer_outside_aoi_is_named_with_remedy(site, service, source):
    image = make_distant_image(
        "DEM,VV,VH,A00", instrumentMode="IW", resolution_meters=10, transmitterReceiverPolarisation=["VV", "VH"]
    )
    service.assets |= {ASSET: image} | {name: [image] for name in (DEM, RADAR, EMBEDDINGS, f"{ASSET}-collection")}
    with pytest.raises(LulcError, match=r"Layer 'extra': .* has no data in the area \(longitude .* remove the layer"):
        build_layer(site, source)
    assert not (site.directory / "standin" / "composite.tif").exists()


def test_temperature_without_scenes_is_named_with_remedy(site, service):
    with pytest.raises(LulcError, match=r"Layer 'extra': .* no scene .* 2022-01-01 to 2022-12-31\. Check the aoi"):
        build_layer(site, "landsat-temperature")


def test_year_without_embeddings_lists_available_years(site, service, server):
    for year in (2020, 2021):
        add_embeddings(service, server, year)
    with pytest.raises(LulcError, match=r"Layer 'extra': .* of 2022 here; it has 2020.* 2021\. Give the layer a start"):
        build_layer(site, "alphaearth")
    assert not service.list_requests("image:computePixels")


@pytest.mark.parametrize("backend", ["standin", "local"])
def test_missing_asset_is_named_with_remedy(site, service, backend):
    with pytest.raises(LulcError, match=rf"Layer 'extra': .*'{ASSET}' not found.* Check the id, and that it is shared"):
        build_layer(site, ASSET, backend)


def test_unusable_assets_are_named_with_remedy(site, service):
    service.assets[ASSET] = [object()]  # a table
    with pytest.raises(LulcError, match=r"Layer 'extra': .* Give the id of an image or of an image collection"):
        build_layer(site, ASSET)
    add_collection(service, {"2022-01-01": 0, "2022-02-01": 0})
    with pytest.raises(LulcError, match=r"Layer 'extra': it has no band sand\. Choose from clay"):
        build_layer(site, ASSET, bands=["sand"])
    with pytest.raises(LulcError, match=r"Layer 'extra': .*'flag0' did not match.* Check that every image has"):
        build_layer(site, ASSET)
    with pytest.raises(LulcError, match=r"Layer 'extra': its image has no bands\. .* check that collection's filters"):
        build_layer(site, ee.ImageCollection(ASSET).filterDate("1990-01-01", "1991-01-01").mosaic())


def test_failed_collection_query_reports_its_own_error(site, service):
    def fail_size_query(request):
        if request.has_function_call("Collection.size"):
            raise ServiceError("Computation timed out.")

    add_collection(service, {"2022-01-01": 0})
    service.request_hook = fail_size_query
    with pytest.raises(LulcError, match=r"Layer 'extra': .*Computation timed out.* Shorten the dates"):
        build_layer(site, ASSET)


def test_standin_resamples_composite_at_one_degree(site, service):
    add_collection(service, {"2022-01-01": 0})
    with pytest.raises(LulcError, match="has no data in the area"):
        build_layer(site, ee.ImageCollection(ASSET).mosaic().resample("bilinear"))
