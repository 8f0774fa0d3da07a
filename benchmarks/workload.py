"""The benchmark workload: dated scenes as COGs in a static STAC catalogue, with polygons and a project file.

Reflectance is the demo's real image, extended by symmetric padding. The dates, noise and clouds are synthetic.
Run: python benchmarks/workload.py DIRECTORY
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import geopandas as gpd
import numpy as np
import pystac
import rasterio
import shapely
from affine import Affine
from PIL import Image

REPOSITORY = Path(__file__).parents[1]
ASSETS = {"blue": "B02", "green": "B03", "red": "B04", "rededge1": "B05", "rededge2": "B06", "rededge3": "B07",
          "nir": "B08", "nir08": "B8A", "swir16": "B11", "swir22": "B12"}  # fmt: skip
EXTENSIONS = [
    f"https://stac-extensions.github.io/{name}/schema.json" for name in ("projection/v2.0.0", "raster/v1.1.0")
]
PROJECT_TOML = """\
aoi = "aoi.geojson"
output = "out"
imagery.source = "stac/catalog.json"
training.polygons = "polygons.geojson"
model.kind = "rf"
"""


def read_source_bands(size: int) -> tuple[dict[str, np.ndarray], Affine, str]:
    """Return the demo bands at native resolution, covering `size` 10 m pixels, and the 10 m transform and CRS."""
    bands = {}
    for key, name in reversed(ASSETS.items()):
        with rasterio.open(REPOSITORY / "imagery" / "eastern-shore" / f"{name}.tif") as dataset:
            band_size, values = size * 10 // round(dataset.res[0]), dataset.read(1)
            bands[key] = np.pad(values, [(0, max(0, band_size - length)) for length in values.shape], "symmetric")[
                :band_size, :band_size
            ]
            transform, crs = dataset.transform, dataset.crs.to_string()
    return dict(reversed(bands.items())), transform, crs


def make_city(directory: Path, size: int = 2100, date_count: int = 24) -> Path:
    """Write the workload to `directory`. `size` is an even width in 10 m pixels: 2,100 gives 441 km²."""
    bands, transform, crs = read_source_bands(size)
    extent = gpd.GeoSeries([shapely.box(*(transform @ (0, size)), *(transform @ (size, 0)))], crs=crs)
    footprint = extent.to_crs(4326).iloc[0]

    def write_scene(date_index: int) -> pystac.Item:
        rng = np.random.default_rng(date_index)
        acquisition_time = datetime(2021, 7, 1, 16, tzinfo=UTC) + timedelta(days=date_index * max(1, 360 // date_count))
        offset = 1000 * (acquisition_time >= datetime(2022, 1, 25, tzinfo=UTC))
        cloud_field = Image.fromarray(rng.random((size // 60 + 2,) * 2, np.float32)).resize((size // 2,) * 2)
        cloud_mask = np.asarray(cloud_field) > rng.uniform(0.75, 0.95)
        properties = {
            "eo:cloud_cover": 100 * cloud_mask.mean(),
            "proj:code": crs,
            "s2:processing_baseline": "04.00" if offset else "03.01",
        }
        item = pystac.Item(
            f"S2_{acquisition_time:%Y%m%d}",
            footprint.__geo_interface__,
            footprint.bounds,
            acquisition_time,
            properties,
            stac_extensions=EXTENSIONS,
        )
        (item_directory := directory / "stac" / item.id).mkdir(parents=True)
        for key, values in [*bands.items(), ("scl", np.where(cloud_mask, 9, 4).astype("uint8"))]:
            scale_factor, band_metadata = size // len(values), {"nodata": 0, "data_type": values.dtype.name}
            if key != "scl":
                noisy_values = values * np.float32(rng.uniform(0.9, 1.1)) + 30 * rng.standard_normal(
                    values.shape, np.float32
                )
                noisy_values[cloud_mask.repeat(2 // scale_factor, 0).repeat(2 // scale_factor, 1)] += 4000
                values, band_metadata = (
                    noisy_values.clip(1).astype("uint16") + offset,
                    band_metadata | {"scale": 1e-4, "offset": -offset / 1e4},
                )
            band_transform = transform @ Affine.scale(scale_factor)
            options = {"compress": "deflate", "level": 1, "predictor": 2, "blocksize": 1024, "overviews": "none"}
            with rasterio.open(
                item_directory / f"{key}.tif",
                "w",
                "COG",
                *values.shape,
                1,
                crs,
                band_transform,
                values.dtype,
                0,
                **options,
            ) as dataset:
                dataset.write(values, 1)
            fields = {
                "proj:shape": values.shape,
                "proj:transform": list(band_transform)[:6],
                "raster:bands": [band_metadata],
            }
            item.add_asset(
                key, pystac.Asset(f"./{key}.tif", media_type=pystac.MediaType.COG, roles=["data"], extra_fields=fields)
            )
        return item

    catalogue = pystac.Catalog("city", "Synthetic dates over a real Sentinel-2 image")
    with ThreadPoolExecutor(2) as pool:
        catalogue.add_items(pool.map(write_scene, range(date_count)))
    catalogue.normalize_and_save(str(directory / "stac"), pystac.CatalogType.SELF_CONTAINED)
    extent.buffer(-20, join_style="mitre").to_crs(4326).to_file(directory / "aoi.geojson")
    polygons = gpd.read_file(REPOSITORY / "training_polygons" / "eastern-shore.geojson")[["class", "geometry"]]
    polygons[polygons.within(footprint)].to_file(directory / "polygons.geojson")
    (directory / "lulc.toml").write_text(PROJECT_TOML)
    return directory


def make_zones(raster_path: Path, output_path: Path, zone_count: int = 1000) -> None:
    """Write `zone_count` Voronoi polygons that cover the raster to `output_path`."""
    with rasterio.open(raster_path) as dataset:
        bounds, crs = dataset.bounds, dataset.crs
    centres = shapely.multipoints(np.random.default_rng(0).uniform(bounds[:2], bounds[2:], (zone_count, 2)))
    zones = shapely.intersection(shapely.get_parts(shapely.voronoi_polygons(centres)), shapely.box(*bounds))
    gpd.GeoDataFrame(geometry=shapely.segmentize(zones, 50), crs=crs).to_file(output_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--size", type=int, default=2100)
    parser.add_argument("--dates", type=int, default=24)
    arguments = parser.parse_args()
    make_city(arguments.directory, arguments.size, arguments.dates)
