"""Benchmark a city with 64 embedding bands against rioxarray and scikit-learn, each from the same composite.

The embeddings are a random projection of the composite's smoothed bands, with noise, stored as AlphaEarth stores them.
"""

import shutil
import statistics
import sys
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from measure import CLI_COMMAND, measure_process, open_city_workload
from scipy.ndimage import uniform_filter

REPEAT_COUNT = 3
PROJECT_TOML = """\
output = "layers-out"
imagery.source = "out/composite.tif"
training.polygons = "polygons.geojson"
model.kind = "{kind}"
layers = [{{name = "embeddings", source = "embeddings.tif"}}]
"""
USUAL_WAY = """
import geopandas as gpd, numpy as np, rioxarray, xarray as xr
from rasterio.features import rasterize
from sklearn.ensemble import RandomForestClassifier
composite = rioxarray.open_rasterio("out/composite.tif")
codes = rioxarray.open_rasterio("embeddings.tif").rio.reproject_match(composite).astype("float32")
stack = xr.concat([composite.astype("float32"), np.sign(codes) * (codes / 127.5) ** 2], "band")
polygons = gpd.read_file("polygons.geojson").to_crs(composite.rio.crs)
shapes = zip(polygons.geometry, polygons["class"].factorize()[0] + 1)
labels = rasterize(shapes, composite.shape[1:], transform=composite.rio.transform(), dtype="uint8").ravel()
pixels, rng = stack.values.reshape(len(stack), -1).T, np.random.default_rng(0)
train = np.concatenate([rng.permutation(np.flatnonzero(labels == code))[:1000] for code in np.unique(labels)[1:]])
forest = RandomForestClassifier(100, n_jobs=-1, random_state=0).fit(pixels[train], labels[train])
classes = forest.predict(pixels).reshape(composite.shape[1:])
xr.DataArray(classes, composite[0].coords, ("y", "x")).rio.to_raster("usual.tif", dtype="uint8", compress="deflate")
"""


def write_embeddings(composite_path: Path, path: Path) -> None:
    with rasterio.open(composite_path) as dataset:
        bands, crs, bounds = (
            uniform_filter(np.log1p(dataset.read(out_dtype="float32")), (1, 3, 3)),
            dataset.crs,
            dataset.bounds,
        )
    bands -= bands.mean(axis=(1, 2), keepdims=True)
    rng, (_, height, width) = np.random.default_rng(0), bands.shape
    layout = {"tiled": True, "blockxsize": 1024, "blockysize": 1024, "interleave": "band", "compress": "zstd"}
    south_up = Affine(10, 0, bounds.left, 0, 10, bounds.bottom)
    with rasterio.open(path, "w", "GTiff", width, height, 64, crs, south_up, "int8", -128, **layout) as dataset:
        dataset.descriptions = [f"A{index:02}" for index in range(64)]
        for number in range(1, 65):
            values = np.tensordot(rng.normal(size=len(bands)).astype("float32"), bands, 1)
            values = (values / values.std() + rng.normal(0, 0.3, values.shape)) / 8
            dataset.write(
                (np.sign(values) * np.abs(values) ** 0.5 * 127.5).clip(-127, 127).astype("int8")[::-1], number
            )


with open_city_workload(__doc__) as directory:
    measure_process(*CLI_COMMAND, "composite", directory)
    write_embeddings(directory / "out/composite.tif", directory / "embeddings.tif")
    usages = {"usual way": [], "rf": [], "auto": []}
    for _ in range(REPEAT_COUNT):
        usages["usual way"].append(measure_process(sys.executable, "-c", USUAL_WAY, cwd=directory))
        for kind in ("rf", "auto"):
            shutil.rmtree(directory / "layers-out", ignore_errors=True)
            (directory / "layers.toml").write_text(PROJECT_TOML.format(kind=kind))
            usages[kind].append(measure_process(*CLI_COMMAND, "run", directory / "layers.toml"))
    seconds = {name: statistics.median(usage.seconds for usage in runs) for name, runs in usages.items()}
    for name, runs in usages.items():
        megabytes, ratio = max(usage.megabytes for usage in runs), seconds["usual way"] / seconds[name]
        print(f"{name:10}{seconds[name]:7.1f} s {megabytes:7,.0f} MB, {ratio:.1f} times as fast as the usual way")
