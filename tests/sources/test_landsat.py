"""Landsat Collection 2 Level-2 from products, catalogues and exports."""

import json
import tarfile

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from synthetic import (
    BANDS,
    SHARED,
    compute_numpy_median,
    make_image,
    make_polygons,
    make_project,
    needs_shared,
    read_output_files,
    read_values,
    write_raster,
)

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.sources.stac_items import read_item

NAMES = ["blue", "green", "red", "nir08", "swir16", "swir22"]
NUMBERS = {"LT05": [1, 2, 3, 4, 5, 7], "LE07": [1, 2, 3, 4, 5, 7], "LC08": [2, 3, 4, 5, 6, 7]}
CLEAR, WATER, FILL = 21824, 21952, 1
PRODUCTS = SHARED / "data/landsat/c2_products"


def make_reflectance(seed):
    """Return reflectance × 10000 in multiples of 11, which Collection 2's scaling stores exactly."""
    image = make_image(seed).astype(int)
    return (np.concatenate([image, image[:2] + 300]) + 2000) // 11 * 11 - 2000


def to_stored(reflectance):
    return np.round((reflectance / 1e4 + 0.2) / 2.75e-5).astype("uint16")


def write_product(directory, satellite, day, reflectance, quality=None, row=30, **georeferencing):
    product_id = f"{satellite}_L2SP_190{row:03}_201306{day:02}_20200912_02_T1"
    quality = np.full(reflectance.shape[1:], CLEAR, "uint16") if quality is None else quality.astype("uint16")
    for number, values in zip(NUMBERS[satellite], to_stored(reflectance), strict=True):
        path = directory / f"{product_id}_SR_B{number}.TIF"
        write_raster(path, values * ((quality != FILL) | (number == 2)), nodata=0, **georeferencing)
    write_raster(directory / f"{product_id}_QA_PIXEL.TIF", quality, nodata=1, **georeferencing)
    write_raster(directory / f"{product_id}_ST_QA.TIF", quality, **georeferencing)
    return product_id


def write_three_satellites(directory):
    """Write a scene of each, with every kind of flag and Landsat 7's stripes, and return their median."""
    rng, stack, masks = np.random.default_rng(0), [], []
    for day, satellite in enumerate(NUMBERS, 1):
        quality = rng.choice([CLEAR, WATER] * 20 + [1 << bit for bit in range(1, 6)], (60, 60))
        quality[::7] = FILL if satellite == "LE07" else quality[::7]
        stack.append(make_reflectance(day))
        masks.append(~np.isin(quality, [CLEAR, WATER]))
        write_product(directory / satellite, satellite, day, stack[-1], quality)
    return compute_numpy_median(stack, masks)


def build_composite(directory, source="scenes", **imagery):
    return gee_lulc.composite(make_project(directory, source, imagery=imagery))


@pytest.mark.parametrize("packaging", ["directories", "one directory", "tar", "tar.gz"])
def test_bands_are_matched_by_role_across_satellites(tmp_path, packaging):
    expected, scenes = write_three_satellites(tmp_path / "directories"), tmp_path / packaging
    scenes.mkdir(exist_ok=True)
    for product in (tmp_path / "directories").iterdir():
        if packaging.startswith("tar"):
            with tarfile.open(scenes / f"{product.name}.{packaging}", "w:" + packaging[4:]) as archive:
                archive.add(product, ".")
        elif packaging == "one directory":
            for path in list(product.iterdir()):
                path.rename(scenes / path.name.lower())
    result = build_composite(tmp_path, packaging)
    assert np.array_equal(read_values(result.composite), expected)
    assert result.record["composite"]["bands"] == NAMES and result.record["composite"]["notes"] == []


def test_default_run_uses_indices_and_credits_landsat_alone(tmp_path):
    write_three_satellites(tmp_path / "scenes")
    make_polygons().to_file(tmp_path / "polygons.gpkg")
    result = gee_lulc.run(make_project(tmp_path, "scenes", model={"kind": "auto"}))
    assert {"NDVI", "NDBI", "MNDWI", "BSI"} <= set(result.model.features.names)
    assert result.accuracy["overall"] == 1
    pages = [content for name, content in read_output_files(result.output).items() if name.endswith("html")]
    assert all(b"U.S. Geological Survey" in page and b"Sentinel" not in page for page in pages)
    for image in (result.composite, tmp_path / "scenes"):
        path = gee_lulc.classify(result.output / "model", image, tmp_path / "again.tif")
        assert np.array_equal(read_values(path), read_values(result.classification))
    rerun = gee_lulc.run(make_project(tmp_path, result.composite, output=tmp_path / "second"))
    assert "ready-made Landsat image" in rerun.report.read_text("utf-8")


def test_model_takes_other_sensor_only_if_roles_and_quantities_match(site):
    write_three_satellites(site / "scenes")
    sentinel = gee_lulc.run(make_project(site))
    landsat = gee_lulc.run(make_project(site, "scenes", imagery={"bands": ["Blue", "red", "NIR"]}, output=site / "l"))
    assert list(landsat.model.bands) == ["blue", "red", "nir08"]
    path = gee_lulc.classify(sentinel.model, site / "scenes", site / "map.tif")
    assert np.array_equal(read_values(path), read_values(landsat.classification))
    path = gee_lulc.classify(landsat.model, site / "image.tif", site / "map.tif")
    assert np.array_equal(read_values(path), read_values(sentinel.classification))
    with pytest.raises(LulcError, match="of Sentinel-2"):
        other = write_raster(site / "other.tif", make_image(), ["B2", "B3", "B4", "B5"])
        gee_lulc.classify(landsat.model, other, site / "map.tif")
    write_raster(site / "L8_counts.tif", make_image(), [*BANDS[:3], "B5"])
    with pytest.raises(LulcError, match="needs the bands blue, red, nir08"):
        gee_lulc.classify(landsat.model, site / "L8_counts.tif", site / "map.tif")


def test_rows_of_one_pass_count_once(tmp_path):
    quality = np.full((60, 60), CLEAR)
    quality[:20] = FILL
    write_product(tmp_path / "scenes", "LC08", 1, make_reflectance(1), row=30)
    write_product(tmp_path / "scenes", "LC08", 1, make_reflectance(2), quality, row=31)
    result = build_composite(tmp_path)
    expected = np.concatenate([make_reflectance(1)[:, :20], make_reflectance(2)[:, 20:]], axis=1)
    assert np.array_equal(read_values(result.composite), expected)
    assert (read_values(result.output / "clear_count.tif") == 1).all()


def test_snow_is_kept_on_request(tmp_path):
    write_product(tmp_path / "scenes", "LC08", 1, make_reflectance(1), np.full((60, 60), 30048))
    with pytest.raises(LulcError, match="under cloud"):
        build_composite(tmp_path)
    assert np.array_equal(read_values(build_composite(tmp_path, scl_classes=[3, 8, 9]).composite), make_reflectance(1))


@pytest.mark.parametrize("convert", [to_stored, lambda x: to_stored(x) * 1.0, lambda x: x / 1e4, np.uint16])
@pytest.mark.parametrize(("name", "satellite"), [("city_L8.tif", "LC08"), ("a.tif", "LC08"), ("a.tif", "LT05")])
def test_export_gives_reflectance_in_any_scaling(tmp_path, convert, name, satellite):
    write_raster(tmp_path / name, convert(make_reflectance(1)), [f"SR_B{number}" for number in NUMBERS[satellite]])
    result = build_composite(tmp_path, name)
    record = result.record["composite"]
    assert (record["bands"], record["sensor"]) == (NAMES, "landsat")
    assert np.allclose(read_values(result.composite) * record["scale"] + record["offset"], make_reflectance(1) / 1e4)


def test_band_numbers_of_unknown_satellite_raise_error(tmp_path):
    write_raster(tmp_path / "a.tif", make_image(), ["SR_B2", "SR_B3", "SR_B4", "SR_B5"])
    with pytest.raises(LulcError, match="Put the satellite in its name"):
        build_composite(tmp_path, "a.tif")
    result = build_composite(tmp_path, "a.tif", sensor="Landsat", band_names=["blue", "green", "red", "nir"])
    assert result.record["composite"]["bands"] == NAMES[:4]


@pytest.mark.parametrize("names", [BANDS, ["blue_dry", "green_dry", "red_dry", "nir08_dry"], NAMES[:4]])
def test_coincidental_names_do_not_identify_landsat(site, names):
    write_raster(site / "L8/plot_L5.tif", make_image(), names)
    assert "Landsat" not in gee_lulc.run(make_project(site, "L8")).report.read_text("utf-8")


def test_mixed_sensors_need_setting(tmp_path):
    write_product(tmp_path / "scenes", "LC08", 1, make_reflectance(1))
    write_raster(tmp_path / "scenes/S2_20130602.tif", make_image(), BANDS)
    with pytest.raises(LulcError, match=r"several sensors.*imagery\.sensor"):
        build_composite(tmp_path)
    assert np.array_equal(read_values(build_composite(tmp_path, sensor="landsat").composite), make_reflectance(1))
    assert np.array_equal(read_values(build_composite(tmp_path, sensor="Sentinel 2").composite), make_image())


@needs_shared
@pytest.mark.parametrize("satellite", NUMBERS)
def test_real_product_gives_reflectance_of_its_metadata(tmp_path, satellite):
    (product,) = PRODUCTS.glob(f"{satellite}*")
    stored = np.concatenate([read_values(product / f"{product.name}_SR_B{band}.TIF") for band in NUMBERS[satellite]])
    is_valid = (read_values(product / f"{product.name}_QA_PIXEL.TIF") & 63 == 0) & (stored > 0) & (stored < 65535)
    expected = np.where(is_valid, ((stored * 2.75e-5 - 0.2) * 1e4).clip(1), 0)
    for source in (product, product / f"{product.name}_MTL.txt"):
        result = build_composite(tmp_path, source, max_cloud=100)
        assert np.abs(read_values(result.composite) - expected).max() <= 0.501 and is_valid.any()
        assert result.record["scenes"][0]["offset_reason"] == "the product's MTL file"


@needs_shared
def test_recorded_items_are_read_by_role():
    paths = [path for path in (SHARED / "data/other_stac_items").glob("*.json") if "MTL" not in path.name]
    documents = [json.loads(path.read_bytes()) for path in paths]
    items = [item for document in documents for item in document.get("features", [document]) if item["id"][0] == "L"]
    assert len(items) == 8
    for item in items:
        scene = read_item(item, "https://127.0.0.1/search")
        assert scene.assets["red"].href.endswith("SR_B4.TIF" if item["id"][1] in "CO" else "SR_B3.TIF")
        assert (scene.sensor.name, scene.calibration.scale, scene.calibration.offset) == ("landsat", 2.75e-5, -0.2)
        assert "QA_PIXEL" in scene.assets and set(scene.bands) - {"coastal"} == set(NAMES)


def test_southern_scenes_are_searched_and_signed(server, tmp_path, monkeypatch):
    from planetary_computer.settings import Settings

    georeferencing = {"crs": "EPSG:32655", "west": 500_025, "north": -4_499_985, "metres": 30}
    footprint = gpd.GeoSeries([shapely.box(500_025, -4_501_785, 501_825, -4_499_985)], crs=32655)
    for day, tier in [(1, "T1"), (2, "T1"), (3, "T2")]:
        name = write_product(server.directory / "landsat-c2", "LC08", day, make_reflectance(day), **georeferencing)
        layers = dict(zip(NAMES, [f"SR_B{number}" for number in NUMBERS["LC08"]], strict=True))
        prefix = f"http://landsateuwest.blob.core.windows.net/landsat-c2/{name}"
        item = {"type": "Feature", "id": f"LC08_L2SP_190030_2013060{day}_02_{tier}", "collection": "landsat-c2-l2"}
        item["assets"] = {key: {"href": f"{prefix}_{layer}.TIF"} for key, layer in layers.items()}
        item["assets"]["qa_pixel"] = {"href": f"{prefix}_QA_PIXEL.TIF"}
        item["properties"] = {"datetime": f"2013-06-0{day}T00:00:00Z", "eo:cloud_cover": -1}
        server.items.append(item | {"geometry": footprint.to_crs(4326).iloc[0].__geo_interface__})
    server.token = "SECRET"
    server.replies["/token/landsateuwest/landsat-c2"] = {"token": "sig=SECRET", "msft:expiry": "2099-01-01T00:00:00Z"}
    monkeypatch.setattr(Settings.get(), "sas_url", f"{server.url}/token")
    monkeypatch.setenv("http_proxy", server.url)  # so that requests for the storage host reach the loopback server
    monkeypatch.setattr("gee_lulc.sources.stac_search.CATALOGUE_URLS", {"planetary-computer": server.url})
    footprint.to_file(tmp_path / "aoi.gpkg")
    imagery = {"sensor": "landsat", "start": "2013-06-01", "end": "2013-06-30"}
    result = gee_lulc.composite(gee_lulc.Project(aoi=tmp_path / "aoi.gpkg", output=tmp_path / "out", imagery=imagery))
    with rasterio.open(result.composite) as dataset:
        assert (dataset.crs.to_epsg(), dataset.bounds.top) == (32655, -4_499_985)
        assert np.array_equal(dataset.read(), np.mean([make_reflectance(1), make_reflectance(2)], axis=0).round())
    assert "1 Tier 2 scene" in repr(result)
