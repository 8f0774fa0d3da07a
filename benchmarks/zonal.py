"""Benchmark class fractions in 1,000 zones against rasterstats, on a synthetic map of 3,000 × 3,000 pixels.

Both read the same files and write a CSV. Needs `pip install rasterstats`. Run: python benchmarks/zonal.py
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
from rasterstats import zonal_stats
from workload import make_zones

from gee_lulc.analysis.zonal import summarise_zones
from gee_lulc.geo.grid import Grid


def make_inputs(directory: Path, size: int) -> tuple[Path, Path]:
    rng = np.random.default_rng(0)
    grid = Grid.from_bounds((250_000, 2_530_000, 250_000 + 10 * size, 2_530_000 + 10 * size), "EPSG:32643", 10)
    patches = rng.integers(1, 7, (size // 20 + 1,) * 2, "uint8").repeat(20, 0).repeat(20, 1)[:size, :size]
    codes = np.where(rng.random(grid.shape) < 0.1, rng.integers(1, 7, grid.shape, "uint8"), patches)
    profile = grid.profile | {"count": 1, "dtype": "uint8", "nodata": 255, "compress": "deflate"}
    with rasterio.open(directory / "map.tif", "w", driver="COG", **profile) as dataset:
        dataset.write(codes, 1)
    make_zones(directory / "map.tif", directory / "zones.gpkg")
    return directory / "map.tif", directory / "zones.gpkg"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=3000, help="width and height of the map, in pixels")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        map_path, zones_path = make_inputs(directory, arguments.side)
        functions = {
            "gee-lulc": lambda output_path: summarise_zones(map_path, zones_path, output_path),
            "rasterstats": lambda output_path: pd.DataFrame(zonal_stats(zones_path, map_path, categorical=True)).to_csv(
                output_path
            ),
        }
        durations: dict[str, list[float]] = {name: [] for name in functions}
        for _ in range(arguments.repeats):
            for name, function in functions.items():
                start_time = time.perf_counter()
                function(directory / f"{name}.csv")
                durations[name].append(time.perf_counter() - start_time)
        gee_lulc_fractions = (
            pd.read_csv(directory / "gee-lulc.csv").pivot(index="feature", columns="code", values="share").fillna(0)
        )
        rasterstats_counts = (
            pd.read_csv(directory / "rasterstats.csv")[gee_lulc_fractions.columns.astype(str)].fillna(0).to_numpy()
        )
    medians = {name: statistics.median(samples) for name, samples in durations.items()}
    for name, median in medians.items():
        print(f"{name:12} {median:.2f} s")
    mean_difference = np.abs(
        gee_lulc_fractions.to_numpy() - rasterstats_counts / rasterstats_counts.sum(axis=1, keepdims=True)
    ).mean()
    print(
        f"{medians['rasterstats'] / medians['gee-lulc']:.1f} times as fast; "
        f"shares differ by {mean_difference:.5f} on average"
    )


if __name__ == "__main__":
    main()
