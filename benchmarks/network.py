"""Benchmark `run` through range_server.py: time against the usual way and a bare download, and bytes against need."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
import requests
import shapely
from measure import CLI_COMMAND, ProcessUsage, measure_process, open_city_workload
from workload_variants import add_duplicates, add_overviews, add_second_zone, list_item_paths

BENCHMARKS = Path(__file__).parent
PROJECT_TOML = """\
aoi = "aoi.geojson"
output = "{output}"
imagery.source = "{url}/stac/catalog.json"
imagery.end = {end}
training.polygons = "polygons.geojson"
model.kind = "rf"
"""


@contextmanager
def serve_city(city: Path, latency_seconds: float = 0.15, megabytes_per_second: float = 125) -> Iterator[str]:
    command = [sys.executable, BENCHMARKS / "range_server.py", city, str(latency_seconds), str(megabytes_per_second)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def measure_run(
    label: str, city: Path, url: str, *options: str, end: str = "2099-01-01", is_cold: bool = True
) -> tuple:
    """Print and return the usage of one run, and the bytes that it downloaded."""
    for directory in (output, cache)[: 1 + is_cold]:
        shutil.rmtree(directory, ignore_errors=True)
    (city / "network.toml").write_text(PROJECT_TOML.format(output=output.as_posix(), url=url, end=end))
    usage = measure_process(*CLI_COMMAND, "run", city / "network.toml", *options, stderr=subprocess.DEVNULL)
    return usage, print_usage(label, usage, url)


def print_usage(label: str, usage: ProcessUsage, url: str) -> int:
    counts = requests.get(f"{url}/counts", timeout=9).json()
    print(f"{label:28}{usage}, {counts['requests']:,} requests, {counts['bytes'] / 1e6:,.1f} MB sent", flush=True)
    return counts["bytes"]


def time_bare_download(city: Path, url: str) -> float:
    urls = [f"{url}/{path.relative_to(city).as_posix()}" for path in (city / "stac").rglob("*.tif")]
    start_time, session = time.perf_counter(), requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=32))
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda file_url: len(session.get(file_url, timeout=99).content), urls))
    seconds = time.perf_counter() - start_time
    print_usage("bare download", ProcessUsage(seconds, 0, ""), url)
    return seconds


def count_needed_bytes(paths: list[Path], region: gpd.GeoSeries) -> int:
    """Return the stored size of the blocks of `paths` that intersect `region`, as GDAL reports it."""
    byte_count = 0
    for path in paths:
        with rasterio.open(path) as dataset:
            shape = region.to_crs(dataset.crs).union_all()
            for (row, column), window in dataset.block_windows():
                if shape.intersects(shapely.box(*dataset.window_bounds(window))):
                    byte_count += dataset.block_size(1, row, column)
    return byte_count


def benchmark_times(city: Path) -> None:
    with serve_city(city) as url:
        measure_run("warm-up", city, url, "--preview")
        first, cold_bytes = measure_run("cold cache", city, url)
        last_date = json.loads(list_item_paths(city)[-3].read_bytes())["properties"]["datetime"][:10]
        warm_bytes = measure_run("other dates, warm cache", city, url, end=last_date, is_cold=False)[1]
        usual = measure_process(sys.executable, BENCHMARKS / "usual_way.py", city, url)
        print_usage("usual way", usual, url)
        second = measure_run("cold cache", city, url)[0]
    with serve_city(city, latency_seconds=0.3) as url:
        distant = measure_run("300 ms", city, url)[0]
    with serve_city(city, megabytes_per_second=12.5) as url:
        narrow, bare_seconds = measure_run("100 Mbit/s", city, url)[0], time_bare_download(city, url)
    cold_seconds = np.mean([first.seconds, second.seconds])
    print(f"A cold run is {usual.seconds / cold_seconds:.1f} times as fast as the usual way")
    print(f"At 300 ms it takes {distant.seconds / cold_seconds:.2f} times the time at 150 ms")
    print(f"At 100 Mbit/s it takes {narrow.seconds / bare_seconds:.2f} times the bare download")
    print(f"Other dates take {warm_bytes / cold_bytes:.2%} of the bytes")


def benchmark_bytes(city: Path, work_directory: Path) -> None:
    aoi = gpd.read_file(city / "aoi.geojson").geometry
    needed_bytes = count_needed_bytes(list((city / "stac").rglob("*.tif")), aoi)
    with serve_city(duplicated := add_duplicates(city, work_directory / "duplicates")) as url:
        ratio = measure_run("duplicates", duplicated, url)[1] / needed_bytes
        print(f"Duplicates take {ratio:.3f} times the bytes of the needed blocks")
    for variant in (city, add_overviews(city, work_directory / "overviews")):
        with serve_city(variant) as url:
            ratio = measure_run("preview", variant, url, "--preview")[1] / needed_bytes
            print(f"A preview {'without' if variant == city else 'with'} overviews takes {ratio:.1%} of the bytes")
    two_zones, regions = add_second_zone(city, work_directory / "two-zones")
    needed_bytes = sum(count_needed_bytes(paths, region) for paths, region in regions)
    with serve_city(two_zones) as url:
        ratio = measure_run("two zones", two_zones, url)[1] / needed_bytes
        print(f"Two tiles in two zones take {ratio:.3f} times the bytes of the needed blocks")


with open_city_workload(__doc__) as city_directory, tempfile.TemporaryDirectory() as temporary_directory:
    output, cache = Path(temporary_directory) / "out", Path(temporary_directory) / "cache"
    os.environ |= {"GEE_LULC_CACHE_DIR": str(cache), "no_proxy": "127.0.0.1"}
    benchmark_times(city_directory)
    benchmark_bytes(city_directory, Path(temporary_directory))
