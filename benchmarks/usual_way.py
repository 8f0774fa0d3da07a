"""Baseline: map a city with odc-stac, xarray, bottleneck and scikit-learn, on all cores.

Run: python benchmarks/usual_way.py CITY [URL], where URL serves CITY.
It prints the seconds of its train-and-classify stage.
"""

import sys
import tempfile
import time
from pathlib import Path

import dask
import geopandas as gpd
import numpy as np
import odc.stac
import pystac
import rasterio
import xarray
from rasterio.features import rasterize
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from workload import ASSETS


def write_cog(values: np.ndarray, path: Path, geobox: odc.geo.geobox.GeoBox) -> None:
    with rasterio.open(
        path,
        "w",
        "COG",
        geobox.width,
        geobox.height,
        len(values),
        geobox.crs.wkt,
        geobox.affine,
        values.dtype,
        compress="deflate",
        num_threads="all_cpus",
    ) as dataset:
        dataset.write(values)


def main(city_directory: Path, url: str | None, output_directory: Path) -> None:
    catalogue = pystac.Catalog.from_file(city_directory / "stac" / "catalog.json")
    catalogue.make_all_asset_hrefs_absolute()
    items = sorted(catalogue.get_items(), key=lambda item: item.datetime)
    if url:
        odc.stac.configure_rio(cloud_defaults=True)
        dask.config.set(num_workers=32)
        for asset in [asset for item in items for asset in item.assets.values()]:
            asset.href = asset.href.replace(city_directory.as_posix(), url)
    stack = odc.stac.load(items, [*ASSETS, "scl"], chunks={"time": -1, "y": 1024, "x": 1024})
    offsets = np.float32([1e4 * item.assets["blue"].extra_fields["raster:bands"][0]["offset"] for item in items])
    reflectance = stack[list(ASSETS)].astype("float32") + xarray.DataArray(offsets, dims="time")
    median = reflectance.where(~stack["scl"].isin([0, 1, 3, 8, 9, 10])).median("time")
    image, geobox = median.fillna(0).round().astype("uint16").to_array().to_numpy(), stack.odc.geobox
    write_cog(image, output_directory / "composite.tif", geobox)

    start_time = time.perf_counter()
    polygons = gpd.read_file(city_directory / "polygons.geojson").to_crs(geobox.crs.wkt)
    label_raster = rasterize(
        zip(polygons.geometry, polygons["class"].astype("category").cat.codes + 1, strict=True),
        geobox.shape,
        transform=geobox.affine,
    ).ravel()
    pixel_values, rng = image.reshape(len(image), -1).T, np.random.default_rng(0)
    sample_indices = np.hstack(
        [rng.permutation(np.flatnonzero(label_raster == code))[:1000] for code in np.unique(label_raster)[1:]]
    )
    train, test = train_test_split(sample_indices, test_size=0.3, random_state=0)
    forest = RandomForestClassifier(n_jobs=-1, random_state=0).fit(pixel_values[train], label_raster[train])
    print("accuracy", forest.score(pixel_values[test], label_raster[test]))
    write_cog(
        forest.predict(pixel_values).astype("uint8").reshape(1, *geobox.shape), output_directory / "map.tif", geobox
    )
    print("stage", time.perf_counter() - start_time)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]).absolute(), sys.argv[2] if sys.argv[2:] else None, Path(temporary_directory))
