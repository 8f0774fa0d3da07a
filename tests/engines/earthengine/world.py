"""Synthetic scenes from the demo image, as files for the local engine and as the fake server's catalogue."""

from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import cache
from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
import shapely
from affine import Affine

from .standin import PixelGrid, make_stored_image

REPOSITORY = Path(__file__).parents[3]
POLYGONS = REPOSITORY / "training_polygons" / "eastern-shore.geojson"
BANDS = ["B2", "B3", "B4", "B8", "B11"]
CRS, WEST, NORTH = "EPSG:32618", 441_360, 4_177_620  # aligned to 60 m, like real tiles
STEP = 3  # subsampling step, so that the demo image's full extent fits a small raster
WIDTH, HEIGHT = 276, 234
ROOF = np.s_[60:66, 120:126]  # flagged on every date, with stable values
PERSISTENT_CLOUD = np.s_[180:192, 30:42]  # flagged on every date, with varying values
LEVEL_2A, SCORES = "COPERNICUS/S2_SR_HARMONIZED", "GOOGLE/CLOUD_SCORE_PLUS/V1/S2_HARMONIZED"


@cache
def read_demo_bands():
    layers = {}
    for band in BANDS:
        with rasterio.open(REPOSITORY / "imagery" / "eastern-shore" / f"B{band[1:]:0>2}.tif") as image:
            layers[band] = image.read(1)[::STEP, ::STEP], round(image.res[0])
            origin = image.transform.c, image.transform.f
    return layers, origin


def make_polygons():
    """Return the demo polygons, scaled by 1 / `STEP` like the image."""
    (x, y), polygons = read_demo_bands()[1], gpd.read_file(POLYGONS).to_crs(CRS)
    geometries = polygons.translate(-x, -y).scale(1 / STEP, 1 / STEP, origin=(0, 0)).translate(WEST, NORTH)
    return polygons.set_geometry(geometries)


def make_aoi():
    """Return the image's footprint with one corner cut off."""
    corners = [(0, 0), (WIDTH - 40.3, 0), (WIDTH, 50.6), (WIDTH, HEIGHT), (0, HEIGHT)]
    return gpd.GeoDataFrame(geometry=[shapely.Polygon([(WEST + 10 * x, NORTH - 10 * y) for x, y in corners])], crs=CRS)


@dataclass
class Scene:
    acquisition_date: date
    seed: int
    tile: str = "18SVG"
    baseline: str = "04.00"
    columns: tuple = (0, WIDTH)  # the column range that has data
    cloud: float = 5.0  # the cloud percentage in its metadata
    clouds: list = field(default_factory=list)  # slices of 10 m pixels, in addition to one random cloud
    patches: list = field(default_factory=list)  # (slices, value in every band, is_flagged), applied last
    crs: str = CRS
    origin: tuple = (WEST, NORTH)

    @property
    def index(self):
        return (
            f"{self.acquisition_date:%Y%m%d}T155049_"
            f"{self.acquisition_date:%Y%m%d}T16{self.baseline.replace('.', '')}_T{self.tile}"
        )

    def make_layers(self):
        """Return {name: (masked array, PixelGrid)}, with the offset removed as in Earth Engine's collection."""
        rng = np.random.default_rng(self.seed)
        cloud_mask, roof_mask, nodata_mask = np.zeros((3, HEIGHT, WIDTH), bool)
        top, left = 6 * rng.integers(12, 24), 6 * rng.integers(0, 36)
        for block in [np.s_[top : top + 36, left : left + 48], PERSISTENT_CLOUD, *self.clouds]:
            cloud_mask[block] = True
        roof_mask[ROOF], nodata_mask[:, : self.columns[0]], nodata_mask[:, self.columns[1] :] = True, True, True
        patched = np.zeros((HEIGHT, WIDTH))
        for block, value, is_flagged in self.patches:
            patched[block], cloud_mask[block] = value, is_flagged
        cloud_value, layers = 2500 * 1.35 ** (self.seed % 7), {}

        def add_layer(name, values, metres, dtype):
            step = metres // 10
            grid = PixelGrid.from_transform(
                self.crs, Affine(metres, 0, self.origin[0], 0, -metres, self.origin[1]), WIDTH // step, HEIGHT // step
            )
            layers[name] = np.ma.MaskedArray(values.astype(dtype), nodata_mask[::step, ::step].copy()), grid

        for band, (values, metres) in read_demo_bands()[0].items():
            step = metres // 10
            values = values[: HEIGHT // step, : WIDTH // step]
            values = values * rng.uniform(0.9, 1.1) + rng.normal(0, 15, values.shape)
            values = np.where(roof_mask[::step, ::step], 6000 + 20 * (self.seed % 5), values)
            values = np.where(cloud_mask[::step, ::step], cloud_value, values)
            add_layer(
                band, np.where(patched[::step, ::step], patched[::step, ::step], values).clip(1), metres, np.uint16
            )
        add_layer("SCL", np.where(cloud_mask | roof_mask, 9, 4)[::2, ::2], 20, np.uint8)
        cirrus = np.zeros_like(cloud_mask)
        cirrus[:12, 6 * (self.seed % 9) :][:, :12] = True  # flagged only in QA60
        add_layer("QA60", (cloud_mask << 10 | cirrus << 11)[::6, ::6], 60, np.uint16)
        if (
            date(2022, 1, 25) <= self.acquisition_date <= date(2024, 2, 28)
        ):  # masked in some scenes, and all zero in others
            layers["QA60"][0].data[:] = 0
            layers["QA60"][0].mask |= bool(self.seed % 2)
        add_layer("cs_cdf", np.where(cloud_mask, 0.3, 0.9), 10, np.float64)
        return layers


def make_year_scenes(start_date=date(2022, 1, 10)):
    """Return ten acquisitions. One has two overlapping tiles, and one has two baselines with different clouds."""
    scenes = [Scene(start_date + timedelta(days=35 * index), index) for index in range(9)]
    scenes[2].columns = (0, 180)
    return [
        *scenes,
        Scene(scenes[2].acquisition_date, 20, tile="18SWG", columns=(120, WIDTH)),
        Scene(scenes[4].acquisition_date, 21, baseline="05.10", clouds=[np.s_[12:48, 12:60]], columns=(0, 240)),
        Scene(start_date.replace(month=12, day=31), 22),
    ]


def build_catalogue(scenes, unscored=()):
    assets = {LEVEL_2A: [], SCORES: []}
    for scene in scenes:
        layers, start = scene.make_layers(), datetime(*scene.acquisition_date.timetuple()[:3], 15, 52, tzinfo=UTC)
        properties = {"system:index": scene.index, "system:time_start": int(start.timestamp() * 1000)}
        scores = {"cs_cdf": layers.pop("cs_cdf")}
        if scene not in unscored:
            assets[SCORES].append(make_stored_image(scores, properties))
        metadata = {"CLOUDY_PIXEL_PERCENTAGE": scene.cloud, "PROCESSING_BASELINE": scene.baseline}
        assets[LEVEL_2A].append(make_stored_image(layers, properties | metadata))
    return assets


def write_scenes(scenes, directory):
    for scene in scenes:
        scene_directory = (
            directory / f"S2A_{scene.acquisition_date:%Y%m%d}_N{scene.baseline.replace('.', '')}_T{scene.tile}"
        )
        scene_directory.mkdir(parents=True)
        for name, (values, grid) in scene.make_layers().items():
            if name != "cs_cdf":
                georeferencing = {"crs": grid.projection.crs, "transform": grid.projection.transform}
                with rasterio.open(
                    scene_directory / f"{name}.tif",
                    "w",
                    "GTiff",
                    grid.width,
                    grid.height,
                    1,
                    dtype=values.dtype,
                    **georeferencing,
                ) as file:
                    file.write(values.filled(0), 1)
