"""Both engines make the same Landsat composite and map."""

from datetime import UTC, datetime

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from synthetic import make_polygons, make_project

import gee_lulc
from gee_lulc.engines.earthengine.collection_search import LANDSAT_COLLECTIONS
from tests.sources.test_landsat import CLEAR, FILL, NUMBERS, make_reflectance, write_product

from .conftest import read_raster
from .standin import FakeServer, PixelGrid, make_stored_image


def load_asset(directory, product_id, day):
    layers = {}
    for path in directory.glob(f"{product_id}_*"):
        with rasterio.open(path) as dataset:
            grid = PixelGrid.from_transform(dataset.crs.to_string(), dataset.transform, *dataset.shape[::-1])
            layers[path.stem.removeprefix(f"{product_id}_")] = dataset.read(1, masked=True), grid
    satellite, _, path_and_row, date_stamp, *_ = product_id.split("_")
    properties = {"system:index": f"{satellite}_{path_and_row}_{date_stamp}", "SPACECRAFT_ID": satellite}
    timestamp = int(datetime(2013, 6, day, 10, tzinfo=UTC).timestamp() * 1000)
    return make_stored_image(layers, properties | {"system:time_start": timestamp, "CLOUD_COVER": day - 2})


@pytest.mark.parametrize("north", [5_000_025, -4_499_985])
def test_engines_agree_on_three_satellites(tmp_path, north):
    rng, assets = np.random.default_rng(0), {name: [] for name in LANDSAT_COLLECTIONS}
    for day, satellite, row in [(1, "LT05", 30), (2, "LE07", 30), (3, "LC08", 30), (3, "LC08", 31)]:
        quality = rng.choice([CLEAR] * 20 + [FILL, FILL] + [1 << bit for bit in range(1, 6)], (60, 60))
        georeferencing = {"west": 500_025, "north": north, "metres": 30}
        reflectance = make_reflectance(day + row)
        product_id = write_product(tmp_path / "scenes", satellite, day, reflectance, quality, row, **georeferencing)
        assets[f"LANDSAT/{satellite}/C02/T1_L2"].append(load_asset(tmp_path / "scenes", product_id, day))
    transform = Affine.translation(500_025, north) @ Affine.scale(3) @ Affine.translation(-500_000, -5_000_040)
    polygons = make_polygons()
    polygons.set_geometry(polygons.affine_transform(transform.to_shapely())).to_file(tmp_path / "polygons.gpkg")
    gpd.GeoSeries([shapely.box(500_030, north - 1795, 501_820, north - 5)], crs=32633).to_file(tmp_path / "aoi.gpkg")
    imagery = {"sensor": "landsat", "start": "2013-06-01", "end": "2013-06-30"}
    local = gee_lulc.run(make_project(tmp_path, "scenes", imagery=imagery, aoi=tmp_path / "aoi.gpkg"))
    project = make_project(tmp_path, aoi=tmp_path / "aoi.gpkg", engine="earthengine", output=tmp_path / "remote")
    project.imagery, project.earthengine.download_composite = imagery, True
    with FakeServer(assets) as server, server.connect_client():
        remote = gee_lulc.run(project)
    assert local.record["composite"]["grid"]["transform"] == remote.record["composite"]["grid"]["transform"]
    assert np.abs(read_raster(local.composite).astype(int) - read_raster(remote.composite)).max() <= 1
    for name in ("clear_count.tif", "classification.tif"):
        assert np.array_equal(read_raster(local.output / name), read_raster(remote.output / name))
    assert len({scene["acquisition"] for scene in remote.record["scenes"]}) == len(NUMBERS)
    report = remote.report.read_text("utf-8")
    assert "3 Landsat acquisitions" in report and "Sentinel" not in report
