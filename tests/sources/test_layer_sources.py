"""The named layer sources, on real products and on recorded catalogue items."""

import json
import re
from urllib.parse import urlsplit

import numpy as np
import pytest
import rasterio
from affine import Affine
from pyproj import Transformer
from shapely.geometry import shape
from synthetic import BANDS, SHARED, make_image, make_project, needs_shared, read_values, write_raster

import gee_lulc
from gee_lulc import LulcError

RNG = np.random.default_rng(0)


@pytest.fixture
def planetary_computer(server, monkeypatch):
    """The loopback server, as Planetary Computer's token service and as a proxy for its storage hosts."""
    from planetary_computer.settings import Settings

    server.token = "SECRET"
    monkeypatch.setattr(Settings.get(), "sas_url", f"{server.url}/token")
    monkeypatch.setenv("http_proxy", server.url)
    return server


def publish_recorded_items(server, name, asset_key):
    """Serve recorded items, and issue a token for their container. Only the scheme of their links is changed."""
    text = (SHARED / f"data/other_stac_items/{name}.json").read_text("utf-8")
    server.items += json.loads(text.replace("https://", "http://"))["features"]
    url = urlsplit(server.items[0]["assets"][asset_key]["href"])
    token_path = f"/token/{url.hostname.split('.')[0]}/{url.path.split('/')[1]}"
    server.replies[token_path] = {"token": "sig=SECRET", "msft:expiry": "2099-01-01T00:00:00Z"}
    return server.items


def get_asset_path(server, item, key):
    return server.directory / urlsplit(item["assets"][key]["href"]).path.lstrip("/")


def locate_image(directory, point, crs):
    """Write the project's image with its corner at a point in degrees, and return its georeferencing."""
    west, north = np.round(Transformer.from_crs(4326, crs, always_xy=True).transform(point.x, point.y), -1)
    georeferencing = {"crs": crs, "west": west, "north": north}
    write_raster(directory / "image.tif", make_image(), BANDS, **georeferencing)
    return georeferencing


def build_layer(directory, source, catalogue, year=2024, **settings):
    layer = {"name": "a", "source": source, "catalogue": catalogue, "start": f"{year}-01-01", "end": f"{year}-12-31"}
    imagery = settings.pop("imagery", None)
    result = gee_lulc.composite(make_project(directory, imagery=imagery, layers=[layer | settings]))
    with rasterio.open(result.output / "layers/a.tif") as dataset:
        return dict(zip(dataset.descriptions, dataset.read(), strict=True))


@needs_shared
@pytest.mark.parametrize("satellite", ["LT05", "LE07", "LC08"])
def test_real_product_gives_temperature_of_its_metadata(tmp_path, satellite):
    (product,) = (SHARED / "data/landsat/c2_products").glob(f"{satellite}*")
    metadata = (product / f"{product.name}_MTL.txt").read_text("utf-8")
    scale, offset = (float(re.search(rf"TEMPERATURE_{key}_BAND_\w+ = (\S+)", metadata)[1]) for key in ("MULT", "ADD"))
    stored = read_values(next(product.glob("*_ST_B*.TIF")))
    is_valid = (read_values(product / f"{product.name}_QA_PIXEL.TIF") & 63 == 0) & (stored > 0)
    layers = [{"name": "heat", "source": "landsat-temperature"}]
    result = gee_lulc.composite(make_project(tmp_path, product, imagery={"max_cloud": 100}, layers=layers))
    expected = np.where(is_valid, stored * scale + offset - 273.15, np.nan)
    assert is_valid.any() and np.allclose(read_values(result.output / "layers/heat.tif"), expected, 0, 1e-4, True)


@needs_shared
def test_recorded_radar_slices_are_signed_joined_and_converted(planetary_computer, tmp_path):
    items = publish_recorded_items(planetary_computer, "planetary_computer_s1rtc_2024_4items", "vv")
    seam = shape(items[0]["geometry"]).intersection(shape(items[1]["geometry"]).buffer(0.002)).representative_point()
    georeferencing, power = locate_image(tmp_path, seam, "EPSG:32633"), RNG.uniform(0.001, 2, (2, 60, 60))
    for item, rows in zip(items, (np.s_[:30], np.s_[30:]), strict=False):
        for key, values in zip(("vv", "vh"), power.astype("float32"), strict=True):
            values[rows] = -32768
            write_raster(get_asset_path(planetary_computer, item, key), values, nodata=-32768, **georeferencing)
    for item in items[:2]:  # the image is smaller than the recorded footprints' error
        item["geometry"] = shape(item["geometry"]).buffer(0.02).__geo_interface__
    layer = build_layer(tmp_path, "sentinel-1", planetary_computer.url)
    assert list(layer) == ["VV_descending", "VH_descending"]
    assert np.allclose(list(layer.values()), 10 * np.log10(power), atol=1e-4)


@needs_shared
def test_recorded_terrain_items_are_signed(planetary_computer, tmp_path):
    items = publish_recorded_items(planetary_computer, "planetary_computer_copdem30_2items", "data")
    georeferencing = locate_image(tmp_path, shape(items[1]["geometry"]).centroid, "EPSG:3031")
    georeferencing |= {"west": georeferencing["west"] - 100, "north": georeferencing["north"] + 100}
    elevation = np.broadcast_to(np.arange(80, dtype="float32") * 2 - 50, (80, 80))
    for item in items:
        write_raster(get_asset_path(planetary_computer, item, "data"), elevation, **georeferencing)
    layer = build_layer(tmp_path, "copernicus-dem", planetary_computer.url)
    assert np.array_equal(layer["elevation"], elevation[10:70, 10:70])
    assert np.allclose(
        layer["slope"], np.degrees(np.arctan(2 / 10 * 0.9728)), atol=0.01
    )  # the projection's scale there


@needs_shared
def test_recorded_landsat_items_give_temperature(planetary_computer, tmp_path):
    item, _ = publish_recorded_items(planetary_computer, "planetary_computer_landsat9_2024_2items", "lwir11")
    georeferencing = locate_image(tmp_path, shape(item["geometry"]).centroid, "EPSG:32655")
    stored = RNG.integers(30_000, 45_000, (60, 60), "uint16")
    for key, values in [("lwir11", stored), ("qa_pixel", np.full_like(stored, 21824))]:
        write_raster(get_asset_path(planetary_computer, item, key), values, **georeferencing)
    layer = build_layer(tmp_path, "landsat-temperature", planetary_computer.url, imagery={"max_cloud": 50})
    assert np.allclose(layer["temperature"], stored * 0.00341802 + 149 - 273.15, atol=1e-4)


@needs_shared
def test_refused_token_names_the_layer(planetary_computer, tmp_path):
    items = publish_recorded_items(planetary_computer, "planetary_computer_s1rtc_2024_4items", "vv")
    locate_image(tmp_path, shape(items[0]["geometry"]).centroid, "EPSG:32633")
    planetary_computer.faults["/token"] = [403] * 20
    with pytest.raises(LulcError, match=r"Layer 'a': Planetary Computer issued no token.*PC_SDK_SUBSCRIPTION_KEY"):
        build_layer(tmp_path, "sentinel-1", planetary_computer.url)


@needs_shared
def test_requester_pays_link_names_the_layer(server, tmp_path):
    (item,) = publish_recorded_items(server, "earthsearch_landsat8_2023_1item", "lwir11")
    locate_image(tmp_path, shape(item["geometry"]).centroid, "EPSG:32613")
    with pytest.raises(LulcError, match=r"Layer 'a': s3://usgs-landsat.* charge the requester.*planetary-computer"):
        build_layer(tmp_path, "landsat-temperature", server.url, 2023)


@pytest.mark.parametrize("interleave", ["band", "pixel"])
def test_south_up_embedding_file_is_flipped_and_dequantised(site, interleave):
    codes = RNG.integers(-127, 128, (64, 60, 60), "int8")
    codes[:, 0, :5] = -128
    path = write_raster(
        site / "aef.tiff", codes[:, ::-1], [f"A{index:02}" for index in range(64)], nodata=-128, interleave=interleave
    )
    with rasterio.open(path, "r+") as dataset:
        dataset.transform = Affine(10, 0, dataset.bounds.left, 0, 10, dataset.bounds.bottom)
    result = gee_lulc.run(make_project(site, layers=[{"name": "a", "source": path}]))
    expected = np.where(codes == -128, np.nan, np.sign(codes) * (codes / 127.5) ** 2)
    assert np.allclose(read_values(result.output / "layers/a.tif"), expected, 0, 1e-7, True)
    assert "produced by Google and Google DeepMind" in result.report.read_text("utf-8")
