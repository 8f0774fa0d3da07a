"""Send a run SIGKILL at 20 random times and verify the remaining and resumed outputs; time SIGINT at 5 delays."""

import json
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from measure import CLI_COMMAND, measure_process
from workload import make_city

RASTER_NAMES = ("composite.tif", "clear_count.tif", "classification.tif", "confidence.tif")


def read_raster(path: Path) -> np.ndarray:
    with rasterio.open(path) as dataset:
        return dataset.read()


def measure_stop_latency(city_directory: Path, delay_seconds: float, stop_signal: signal.Signals) -> float:
    """Start a run, send `stop_signal` after `delay_seconds`, and return the seconds from the signal to its exit."""
    shutil.rmtree(city_directory / "out", ignore_errors=True)
    with subprocess.Popen(
        [*CLI_COMMAND, "run", city_directory], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        time.sleep(delay_seconds)
        process.send_signal(stop_signal)
        start_time = time.perf_counter()
    return time.perf_counter() - start_time


def assert_outputs_match(output_directory: Path, expected_directory: Path) -> None:
    for path in output_directory.glob("[!.]*"):
        if path.name in RASTER_NAMES:
            assert np.array_equal(read_raster(path), read_raster(expected_directory / path.name)), path
        elif path.name == "run.json":
            assert json.loads(path.read_bytes())["stages"]
        elif path.suffix in (".csv", ".json", ".png") or path.name == "report.html":
            assert path.read_bytes() == (expected_directory / path.name).read_bytes(), path


signal.signal(signal.SIGINT, signal.default_int_handler)  # children of a background job would ignore SIGINT
with tempfile.TemporaryDirectory() as temporary_directory:
    city_directory, rng = make_city(Path(temporary_directory), 1200, 12), random.Random(0)
    with (city_directory / "lulc.toml").open("a") as project_file:
        project_file.write("compute.tile_size = 512\n")
    run_seconds = measure_process(*CLI_COMMAND, "run", city_directory).seconds
    expected_directory = (city_directory / "out").rename(city_directory / "expected")
    for _ in range(20):
        measure_stop_latency(city_directory, rng.uniform(0.2, 1) * run_seconds, signal.SIGKILL)
        assert_outputs_match(city_directory / "out", expected_directory)
        measure_process(*CLI_COMMAND, "run", city_directory)
        assert_outputs_match(city_directory / "out", expected_directory)
        assert all((city_directory / "out" / name).exists() for name in (*RASTER_NAMES, "report.html"))
    print("after each of 20 kills, every file was intact, and the next run gave the same result")
    max_latency = max(
        measure_stop_latency(city_directory, fraction * run_seconds, signal.SIGINT)
        for fraction in (0.2, 0.35, 0.5, 0.7, 0.85)
    )
    print(f"Ctrl-C stopped it within {max_latency:.2f} s")
