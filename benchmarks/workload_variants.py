"""Copies of a city workload with what real catalogues add: second processings, overviews and a second UTM zone."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import geopandas as gpd
import rasterio
import shapely
from affine import Affine


def list_item_paths(city: Path) -> list[Path]:
    return sorted((city / "stac").glob("*/*.json"))


def add_duplicates(city: Path, target: Path) -> Path:
    """List each acquisition twice."""
    _copy_city(city, target)
    for path in list_item_paths(target):
        _copy_item(path, "duplicate")
    return target


def add_overviews(city: Path, target: Path) -> Path:
    """Give every raster three overviews."""
    _copy_city(city, target)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(_rewrite_raster, (target / "stac").rglob("*.tif")))
    return target


def add_second_zone(city: Path, target: Path) -> tuple[Path, list[tuple[list[Path], gpd.GeoSeries]]]:
    """Add a tile in the next UTM zone, a quarter of the width to the east, and extend the AOI into it.

    Returns the directory, and the rasters of each tile with the region that only it can supply.
    """
    _copy_city(city, target)
    first_paths = list((target / "stac").rglob("*.tif"))
    with rasterio.open(first_paths[0]) as dataset:
        (west, south, east, north), crs = dataset.bounds, dataset.crs.to_epsg()
    width = east - west
    corner = gpd.GeoSeries([shapely.Point(west + width / 4, north)], crs=crs).to_crs(crs + 1).iloc[0]
    origin = round(corner.x, -2), round(corner.y, -2)
    footprint = gpd.GeoSeries([shapely.box(origin[0], origin[1] - width, origin[0] + width, origin[1])], crs=crs + 1)
    geometry = footprint.to_crs(4326).iloc[0].__geo_interface__
    directories = [_copy_item(path, "east", geometry=geometry) for path in list_item_paths(target)]
    second_paths = [path for directory in directories for path in directory.glob("*.tif")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda path: _rewrite_raster(path, crs + 1, origin), second_paths))
    extension = shapely.box(east, north - 0.4 * width, east + 0.1 * width, north - 0.1 * width)
    regions = [gpd.GeoSeries([shape], crs=crs) for shape in (shapely.box(west, south, east, north), extension)]
    regions[0].union(regions[1]).buffer(-20, join_style="mitre").to_file(target / "aoi.geojson")
    return target, list(zip([first_paths, second_paths], regions, strict=True))


def _copy_city(city: Path, target: Path) -> None:
    shutil.copytree(city / "stac", target / "stac")
    for name in ("aoi.geojson", "polygons.geojson"):
        shutil.copy(city / name, target)


def _copy_item(path: Path, suffix: str, **fields: object) -> Path:
    """Copy an item's directory, list the copy in the catalogue, and return it."""
    directory, item = path.parent.with_name(f"{path.parent.name}-{suffix}"), json.loads(path.read_bytes())
    shutil.copytree(path.parent, directory)
    (directory / path.name).write_text(json.dumps(item | {"id": directory.name} | fields))
    catalogue = json.loads((catalogue_path := path.parents[1] / "catalog.json").read_bytes())
    catalogue["links"].append({"rel": "item", "href": f"./{directory.name}/{path.name}"})
    catalogue_path.write_text(json.dumps(catalogue))
    return directory


def _rewrite_raster(path: Path, epsg: int | None = None, origin: tuple[float, float] | None = None) -> None:
    with rasterio.open(path) as dataset:
        values, size = dataset.read(), dataset.res[0]
        transform = Affine(size, 0, origin[0], 0, -size, origin[1]) if origin else dataset.transform
        profile = dataset.meta | {"driver": "COG", "crs": epsg or dataset.crs, "transform": transform}
    overview_options = {"overviews": "none"} if origin else {"overview_count": 3, "resampling": "average"}
    options = {"compress": "deflate", "level": 1, "predictor": 2, "blocksize": 1024} | overview_options
    with rasterio.open(path, "w", **profile | options) as dataset:
        dataset.write(values)
