"""Baseline implementations of the commands, with rasterio, GeoPandas and scikit-learn.

They compute no confidence intervals, geodesic areas or reports. Run in a city directory that has a classification,
with a key of `BASELINES` as the argument.
"""

import sys
import tempfile
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
from rasterio.windows import Window

MAP_PATH, COMPOSITE_PATH = "out/classification.tif", "out/composite.tif"


def write_cog(values: np.ndarray, template: rasterio.DatasetReader, path: str) -> None:
    with rasterio.open(
        path,
        "w",
        "COG",
        template.width,
        template.height,
        1,
        template.crs,
        template.transform,
        values.dtype,
        compress="deflate",
        num_threads="all_cpus",
    ) as dataset:
        dataset.write(values, 1)


def sample_training_pixels(dataset: rasterio.DatasetReader) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices and class codes of up to 1,000 pixels per class."""
    from rasterio.features import rasterize

    polygons, rng = gpd.read_file("polygons.geojson").to_crs(dataset.crs), np.random.default_rng(0)
    shapes = zip(polygons.geometry, polygons["class"].factorize()[0] + 1, strict=True)
    label_raster = rasterize(shapes, dataset.shape, transform=dataset.transform, dtype="uint8").ravel()
    sample_indices = np.hstack(
        [rng.permutation(np.flatnonzero(label_raster == code))[:1000] for code in range(1, label_raster.max() + 1)]
    )
    return sample_indices, label_raster[sample_indices]


def classify_image() -> None:
    from sklearn.ensemble import RandomForestClassifier

    with rasterio.open(COMPOSITE_PATH) as dataset:
        pixel_values, (sample_indices, classes) = (
            dataset.read().reshape(dataset.count, -1).T,
            sample_training_pixels(dataset),
        )
        forest = RandomForestClassifier(n_jobs=-1, random_state=0).fit(pixel_values[sample_indices], classes)
        codes = np.concatenate(
            [forest.predict(batch) for batch in np.array_split(pixel_values, len(pixel_values) // 100_000)]
        )
        write_cog(codes.reshape(dataset.shape), dataset, "usual.tif")


def draw_validation_sample() -> None:
    with rasterio.open(MAP_PATH) as dataset:
        codes, rng = dataset.read(1).ravel(), np.random.default_rng(0)
        sample_indices = np.hstack([rng.choice(np.flatnonzero(codes == code), 200) for code in np.unique(codes)])
        points = gpd.points_from_xy(*dataset.xy(*np.divmod(sample_indices, dataset.width)), crs=dataset.crs)
    gpd.GeoDataFrame(geometry=points).to_crs(4326).to_file("usual.geojson")


def assess_map() -> None:
    with rasterio.open(MAP_PATH) as dataset:
        points = gpd.read_file("labelled.geojson").to_crs(dataset.crs)
        mapped = np.ravel(list(dataset.sample(points.get_coordinates().to_numpy())))
        pixel_counts = pd.Series(dataset.read(1).ravel()).value_counts()
    pd.crosstab(mapped, points["class"], normalize="index").mul(pixel_counts, axis=0).to_csv("usual.csv")


def detect_change() -> None:
    with rasterio.open(MAP_PATH) as before, rasterio.open("again.tif") as after:
        transition_codes = before.read(1).astype("uint16") * 256 + after.read(1)
        write_cog(transition_codes, before, "usual.tif")
    pd.Series(transition_codes.ravel()).value_counts().to_csv("usual.csv")


def summarise_zones() -> None:
    from rasterstats import zonal_stats

    pd.DataFrame(zonal_stats("zones.gpkg", MAP_PATH, categorical=True)).to_csv("usual.csv")


def export_chips() -> None:
    with rasterio.open(COMPOSITE_PATH) as dataset, tempfile.TemporaryDirectory(dir=".") as output_directory:
        for pixel_index in sample_training_pixels(dataset)[0]:
            window = Window(*np.maximum(np.divmod(pixel_index, dataset.width)[::-1], 16) - 16, 32, 32)
            with rasterio.open(
                Path(output_directory) / f"{pixel_index}.tif",
                "w",
                "GTiff",
                32,
                32,
                dataset.count,
                dataset.crs,
                dataset.window_transform(window),
                dataset.dtypes[0],
            ) as chip:
                chip.write(dataset.read(window=window))


BASELINES = {
    "classify": classify_image,
    "validation": draw_validation_sample,
    "assess": assess_map,
    "change": detect_change,
    "zonal": summarise_zones,
    "chips_export": export_chips,
}

if __name__ == "__main__":
    BASELINES[sys.argv[1]]()
