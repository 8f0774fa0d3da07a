"""Measure time and memory at 10 times the area, 10 times the dates, and on a full tile. Needs 20 GB of disk."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from measure import CLI_COMMAND, measure_process
from rasterio.windows import Window
from workload import ASSETS, REPOSITORY, make_city, read_source_bands

TILE_SIZE = 10_980


def measure_full_tile(directory: Path) -> None:
    bands, transform, crs = read_source_bands(TILE_SIZE)
    with rasterio.open(
        directory / "tile.tif",
        "w",
        "GTiff",
        TILE_SIZE,
        TILE_SIZE,
        len(bands),
        crs,
        transform,
        "uint16",
        0,
        tiled=True,
        blockxsize=512,
        blockysize=512,
        bigtiff="yes",
    ) as dataset:
        dataset.descriptions = list(ASSETS.values())
        for top in range(0, TILE_SIZE, 512):
            rows, columns = np.arange(top, min(top + 512, TILE_SIZE)), np.arange(TILE_SIZE)
            strip = [
                band[rows * len(band) // TILE_SIZE][:, columns * len(band) // TILE_SIZE] for band in bands.values()
            ]
            dataset.write(np.stack(strip), window=Window(0, top, TILE_SIZE, len(rows)))
    polygons_path = REPOSITORY / "training_polygons" / "eastern-shore.geojson"
    run_command = [*CLI_COMMAND, "run", "--imagery", "tile.tif", "--polygons", polygons_path, "--output", "out"]
    print(f"a whole tile, run with auto: {measure_process(*run_command, cwd=directory)}")
    print(f"its web map: {(directory / 'out' / 'map.html').stat().st_size / 1e6:.1f} MB")
    classify_usage = measure_process(*CLI_COMMAND, "classify", "out", "tile.tif", "map.tif", cwd=directory)
    print(f"a whole tile, classify: {classify_usage}")


with tempfile.TemporaryDirectory() as temporary_directory:
    for size, date_count in [(2100, 24), (6640, 24), (2100, 240)]:
        directory = make_city(Path(temporary_directory) / "city", size, date_count)
        print(
            f"{size**2 / 1e4:,.0f} km², {date_count} dates: {measure_process(*CLI_COMMAND, 'run', directory)}",
            flush=True,
        )
        shutil.rmtree(directory)
    measure_full_tile(Path(temporary_directory))
