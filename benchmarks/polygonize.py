"""Benchmark `polygonize` against gdal_polygonize on a whole Sentinel-2 tile. Both write a GeoPackage.

Needs GDAL's tools on PATH, in a recent release: 3.6 is many times slower than 3.13.
Run: python benchmarks/polygonize.py [--map classification.tif]
"""

import argparse
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
from measure import CLI_COMMAND, measure_process
from scipy import ndimage

from gee_lulc.geo.grid import Grid


def make_codes(size: int = 1830) -> np.ndarray:
    """Return five classes in patches of many sizes, with speckle along their borders."""
    rng, scores = np.random.default_rng(0), np.zeros((5, size, size), np.float32)
    for sigma, weight in ((0.8, 0.25), (4, 0.6), (25, 1)):
        noise = ndimage.gaussian_filter(rng.standard_normal(scores.shape, np.float32), (0, sigma, sigma))
        scores += weight * noise / noise.std()
    return scores.argmax(axis=0).astype(np.uint8) + 1


def write_tile(path: Path, source: Path | None, size: int) -> Path:
    """Mirror the map `source`, or a synthetic one, until it is `size` pixels wide and high."""
    if source:
        with rasterio.open(source) as dataset:
            codes = dataset.read(1)[8:-8, 8:-8]  # an unmapped border would separate the copies
    else:
        codes = make_codes()
    codes = np.pad(codes, [(0, max(0, size - length)) for length in codes.shape], "symmetric")[:size, :size]
    grid = Grid.from_bounds((400_000, 5_700_000, 400_000 + 10 * size, 5_700_000 + 10 * size), "EPSG:32632", 10)
    profile = grid.profile | {"count": 1, "dtype": "uint8", "nodata": 255, "compress": "deflate", "tiled": True}
    with rasterio.open(path, "w", driver="GTiff", **profile) as dataset:
        dataset.write(codes, 1)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--map", type=Path, help="a uint8 class map to repeat, in place of the synthetic one")
    parser.add_argument("--size", type=int, default=10980, help="width and height of the tile, in pixels")
    arguments = parser.parse_args()
    if not (gdal_script := shutil.which("gdal_polygonize.py") or shutil.which("gdal_polygonize")):
        parser.error("gdal_polygonize is not on PATH")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        small, tile = (write_tile(directory / f"{size}.tif", arguments.map, size) for size in (64, arguments.size))
        command, options = [*CLI_COMMAND, "polygonize"], ["--min-area", 0.5, "--simplify", 10]
        measure_process(*command, small, directory / "compile.gpkg", *options)  # fills Numba's cache
        commands = {
            "gee-lulc": [*command, tile],
            "gee-lulc, 0.5 ha and 10 m": [*command, *options, tile],
            "gdal_polygonize": [gdal_script, "-q", "-f", "GPKG", tile],
        }
        for index, (name, words) in enumerate(commands.items()):
            path = directory / f"{index}.gpkg"
            start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            usage = measure_process(*words, path)
            cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
            polygon_count = pyogrio.read_info(path)["features"]
            print(f"{name:26} {usage}, {cpu_seconds:.1f} CPU s, {polygon_count:,} polygons", flush=True)
            path.unlink()


if __name__ == "__main__":
    main()
