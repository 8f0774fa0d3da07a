"""Benchmark each command and its Python function on a city, against the baselines in usual_commands.py."""

import shutil
import sys
from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
import usual_commands
from measure import CLI_COMMAND, measure_process, open_city_workload
from usual_commands import COMPOSITE_PATH, MAP_PATH
from workload import make_zones

# Function name: (command line, Python arguments). The order matters, because commands read earlier outputs.
COMMANDS = {
    "init": ("init new --aoi aoi.geojson", "'new', aoi='aoi.geojson'"),
    "composite": ("composite --fresh", "fresh=True"),
    "run": ("run --fresh", "fresh=True"),
    "check": ("check", ""),
    "compare": ("compare --models rf,cart,lda", "models=['rf', 'cart', 'lda']"),
    "labels_suggest": ("labels suggest", ""),
    "labels_starter": (f"labels starter --from {MAP_PATH}", f"source='{MAP_PATH}'"),
    "classify": (f"classify out/model {COMPOSITE_PATH} again.tif", f"'out/model', '{COMPOSITE_PATH}', 'again.tif'"),
    "validation": (f"validation {MAP_PATH} points.geojson", f"'{MAP_PATH}', 'points.geojson'"),
    "assess": (f"assess {MAP_PATH} labelled.geojson --output new", f"'{MAP_PATH}', 'labelled.geojson', output='new'"),
    "change": (f"change {MAP_PATH} again.tif --output new", f"'{MAP_PATH}', 'again.tif', output='new'"),
    "zonal": (f"zonal {MAP_PATH} zones.gpkg new/zones.csv", f"'{MAP_PATH}', 'zones.gpkg', 'new/zones.csv'"),
    "chips_export": ("chips export", ""),
}
TIMED_CALL_TEMPLATE = (
    "import time, gee_lulc; call = gee_lulc.{}; start = time.perf_counter(); call({});"
    "print(time.perf_counter() - start)"
)


def prepare_inputs(city_directory: Path, name: str) -> None:
    for output_name in ("new", "out/chips"):
        shutil.rmtree(city_directory / output_name, ignore_errors=True)
    if name == "validation":
        (city_directory / "points.geojson").unlink(missing_ok=True)
    if name == "zonal":
        make_zones(city_directory / MAP_PATH, city_directory / "zones.gpkg")
    if name == "assess":  # synthetic reference labels: the mapped codes, with 10% shuffled
        with rasterio.open(city_directory / MAP_PATH) as dataset:
            points, rng = gpd.read_file(city_directory / "points.geojson").to_crs(dataset.crs), np.random.default_rng(0)
            codes = np.ravel(list(dataset.sample(points.get_coordinates().to_numpy())))
        points["class"] = np.where(rng.random(len(codes)) < 0.1, rng.permutation(codes), codes)
        points.to_file(city_directory / "labelled.geojson")


with open_city_workload(__doc__) as city_directory:
    for name, (command_line, arguments) in COMMANDS.items():
        prepare_inputs(city_directory, name)
        call_usage = measure_process(
            sys.executable, "-c", TIMED_CALL_TEMPLATE.format(name, arguments), cwd=city_directory
        )
        prepare_inputs(city_directory, name)
        command_usage = measure_process(*CLI_COMMAND, *command_line.split(), cwd=city_directory)
        line = f"{name:15} command {command_usage}; "
        line += f"call {float(call_usage.stdout.split()[-3]):.2f} s, {call_usage.megabytes:,.0f} MB"
        if name in usual_commands.BASELINES:
            baseline_usage = measure_process(sys.executable, usual_commands.__file__, name, cwd=city_directory)
            line += f"; by hand {baseline_usage}; {baseline_usage.seconds / command_usage.seconds:.1f} times as fast"
        print(line, flush=True)
