"""Synthetic sources of predictor layers, in the formats of the public archives."""

from dataclasses import dataclass

import geopandas as gpd
import numpy as np
import pandas as pd
import pyproj
import rasterio
import shapely
from affine import Affine

EMBEDDING_BANDS = [f"A{index:02}" for index in range(64)]


@dataclass(frozen=True)
class Raster:
    values: np.ma.MaskedArray  # (bands, rows, columns)
    crs: str
    transform: Affine

    @classmethod
    def from_function(cls, compute_values, function_crs, crs, transform, shape, dtype="float32"):
        """Evaluate `compute_values(x, y)` at the pixel centres, with coordinates in `function_crs`."""
        rows, columns = np.indices(shape) + 0.5
        x, y = pyproj.Transformer.from_crs(crs, function_crs, always_xy=True).transform(*transform @ (columns, rows))
        return cls(np.ma.asarray(compute_values(x, y)).astype(dtype).reshape(-1, *shape), crs, transform)

    @property
    def lonlat_footprint(self):
        height, width = self.values.shape[1:]
        corners = [self.transform @ corner for corner in [(0, 0), (width, 0), (width, height), (0, height)]]
        return gpd.GeoSeries([shapely.Polygon(corners)], crs=self.crs).to_crs(4326).iloc[0]

    def write_file(self, path, nodata=None, band_names=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        profile = {"crs": self.crs, "transform": self.transform, "dtype": self.values.dtype, "nodata": nodata}
        with rasterio.open(path, "w", "GTiff", *self.values.shape[::-1], tiled=True, **profile) as dataset:
            dataset.write(self.values.filled(nodata or 0))
            if band_names:
                dataset.descriptions = band_names
        return path


def publish_item(server, collection, item_id, timestamp, assets, properties=()):
    """Add a STAC item to the loopback `server`. `assets` maps each key to a raster and its no-data value."""
    for key, (raster, nodata) in assets.items():
        raster.write_file(server.directory / item_id / f"{key}.tif", nodata)
    item = {"type": "Feature", "id": item_id, "collection": collection, "assets": {key: {} for key in assets}}
    item["properties"] = {"datetime": f"{timestamp}Z"} | dict(properties)
    server.publish_item(item | {"geometry": raster.lonlat_footprint.__geo_interface__})


def publish_dem_tile(server, name, elevation):
    assets = {"data": (elevation, None)}
    publish_item(server, "cop-dem-glo-30", f"Copernicus_DSM_COG_10_{name}_DEM", "2021-04-22T00:00:00", assets)


def publish_radar_slice(server, product_name, timestamp, direction, decibels):
    """Publish the bands VV and VH of `decibels` as Sentinel-1 RTC, which stores linear power."""
    assets = {
        key: (Raster((10 ** (band[None] / 10)).astype("float32"), decibels.crs, decibels.transform), -32768)
        for key, band in zip(("vv", "vh"), decibels.values, strict=True)
    }
    properties = {"platform": "SENTINEL-1A", "sat:orbit_state": direction}
    properties["s1:datatake_id"] = str(int(product_name.split("_")[-2], 16))
    publish_item(server, "sentinel-1-rtc", f"{product_name[:-5]}_rtc", timestamp, assets, properties)


def publish_thermal_scene(server, scene_id, timestamp, thermal, quality, cloud_percent):
    """Publish a Landsat scene. `thermal` holds stored values, and also stands in for the reflectance bands."""
    keys = ["blue", "green", "red", "nir08", "swir16", "swir22", "lwir11" if scene_id[3] in "89" else "lwir"]
    assets = dict.fromkeys(keys, (thermal, 0)) | {"qa_pixel": (quality, 1)}
    publish_item(server, "landsat-c2-l2", scene_id, timestamp, assets, {"eo:cloud_cover": cloud_percent})


def write_embeddings(directory, codes_by_year):
    """Write north-up int8 rasters, listed by year, as AlphaEarth's south-up files with their parquet index."""
    rows = []
    for year, rasters in codes_by_year.items():
        for index, raster in enumerate(rasters):
            transform = raster.transform @ Affine.translation(0, raster.values.shape[1]) @ Affine.scale(1, -1)
            name = f"{year}/{int(raster.crs[-2:])}N/tile{index}-0000000000-0000000000.tiff"
            Raster(raster.values[:, ::-1], raster.crs, transform).write_file(directory / name, -128, EMBEDDING_BANDS)
            rows.append([f"s3://bucket/v1/annual/{name}", year, *raster.lonlat_footprint.bounds])
    columns = ["path", "year", *(f"wgs84_{side}" for side in ("west", "south", "east", "north"))]
    pd.DataFrame(rows, columns=columns).to_parquet(directory / "aef_index.parquet")
