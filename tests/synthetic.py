"""Small synthetic imagery and polygons, in the real formats."""

import json
import subprocess
import sys
from pathlib import Path

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine

from gee_lulc import Project

SHARED = Path(__file__).resolve().parents[2] / "shared"
SITES = SHARED / "data/sentinel2"
needs_shared = pytest.mark.skipif(not SITES.is_dir(), reason="the shared data is absent")

CRS, WEST, NORTH, SIZE = "EPSG:32633", 500_000, 5_000_040, 60
BANDS = ["B2", "B3", "B4", "B8"]
SPECTRA = {"water": [500, 450, 300, 150], "forest": [300, 550, 350, 3200], "urban": [1500, 1600, 1800, 2200]}
CLEAR, CLOUD = 4, 9


def make_true_map(size=SIZE):
    """Return three vertical stripes, coded 1 to 3."""
    return np.broadcast_to(1 + np.arange(size) * 3 // size, (size, size))


def make_image(seed=0, size=SIZE):
    spectra = np.array(list(SPECTRA.values()))[make_true_map(size) - 1].transpose(2, 0, 1)
    return (spectra + np.random.default_rng(seed).normal(0, 25, spectra.shape)).clip(1).astype("uint16")


def write_raster(path, values, names=None, metres=10, crs=CRS, west=WEST, north=NORTH, tags=None, **options):
    values = values[None] if values.ndim == 2 else values
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = {"driver": "GTiff", "count": len(values), "height": values.shape[1], "width": values.shape[2]}
    transform = Affine(metres, 0, west, 0, -metres, north)
    with rasterio.open(path, "w", dtype=values.dtype, crs=crs, transform=transform, **profile | options) as file:
        file.write(values)
        file.update_tags(**tags or {})
        if names:
            file.descriptions = names
    return path


def write_stack(path, values, mask=None, mask_name="SCL", **options):
    mask = np.full(values.shape[1:], CLEAR) if mask is None else mask
    return write_raster(path, np.concatenate([values, mask[None].astype(values.dtype)]), [*BANDS, mask_name], **options)


def write_item(
    directory, name, date, values, scl=None, properties=None, offset=None, collection=None, **georeferencing
):
    """Write a STAC item with a COG for each band, named as Earth Search names them."""
    scl = np.full([size // 2 for size in values.shape[1:]], CLEAR) if scl is None else scl
    layers = [(key, band, 10) for key, band in zip(("blue", "green", "red", "nir"), values, strict=True)]
    assets = {}
    for key, layer, metres in [*layers, ("scl", scl.astype("uint8"), 20)]:
        path = write_raster(
            directory / name / f"{key}.tif",
            layer,
            None,
            metres,
            driver="COG",
            blocksize=128,
            nodata=0,
            **georeferencing,
        )
        declared = {} if offset is None else {"raster:bands": [{"scale": 0.0001, "offset": offset}]}
        assets[key] = {"href": f"./{key}.tif", **declared}
    with rasterio.open(path) as file:
        footprint = gpd.GeoSeries([shapely.box(*file.bounds)], crs=file.crs).to_crs(4326).iloc[0]
    item = {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": name,
        "collection": collection,
        "links": [],
        "assets": assets,
        "geometry": footprint.__geo_interface__,
        "bbox": footprint.bounds,
        "properties": {"datetime": f"{date}T10:00:00Z", "eo:cloud_cover": 5, "s2:processing_baseline": "03.01"}
        | (properties or {}),
    }
    (directory / name / "item.json").write_text(json.dumps(item))
    return item


def make_square(row, column, size=4):
    return shapely.box(WEST + 10 * column, NORTH - 10 * (row + size), WEST + 10 * (column + size), NORTH - 10 * row)


def make_polygons(labels=tuple(SPECTRA), per_class=6):
    shapes = [make_square(2 + 9 * step, 20 * stripe + 3 + step) for stripe in range(3) for step in range(per_class)]
    return gpd.GeoDataFrame({"class": [label for label in labels for _ in range(per_class)]}, geometry=shapes, crs=CRS)


def make_lonlat_box(row=0, column=0, size=SIZE):
    return list(gpd.GeoSeries([make_square(row, column, size)], crs=CRS).to_crs(4326).total_bounds)


def make_project(directory, source="image.tif", labels="polygons.gpkg", imagery=None, training=None, **settings):
    sources = [
        name if "://" in str(name) else directory / name
        for name in ([source] if isinstance(source, str | Path) else source)
    ]
    return Project(
        output=settings.pop("output", directory / "out"),
        imagery={"source": sources} | (imagery or {}),
        training={"polygons": directory / labels} | (training or {}),
        **settings | {"model": {"kind": "rf", "trees": 10} | settings.get("model", {})},
    )


def read_values(path):
    with rasterio.open(path) as file:
        return file.read()


def compute_numpy_median(stack, is_masked):
    """Return the reference median of (dates, bands, rows, columns) and (dates, rows, columns)."""
    masked = np.ma.MaskedArray(
        stack, np.broadcast_to(np.asarray(is_masked)[:, None], np.shape(stack)) | (np.asarray(stack) == 0)
    )
    return np.ma.median(masked, axis=0).filled(0).round().astype("uint16")


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "gee_lulc", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)


def read_output_files(directory):
    """Return the content of each file in an output directory, except the work directory."""
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and ".gee-lulc" not in path.parts
    }
