"""Benchmark processes on a city against usual_way.py: first run, rerun, unchanged inputs, --help and `auto`."""

import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from measure import CLI_COMMAND, ProcessUsage, measure_process, open_city_workload

REPEAT_COUNT = 3


def measure_scenarios(city_directory: Path, work_directory: Path) -> dict[str, ProcessUsage]:
    project_toml = (
        (city_directory / "lulc.toml")
        .read_text()
        .replace('"polygons.geojson"', json.dumps(str(work_directory / "drawn.geojson")))
    )
    polygons, run_command = (
        json.loads((city_directory / "polygons.geojson").read_bytes()),
        [*CLI_COMMAND, "run", city_directory / "timed.toml"],
    )

    def measure_fresh_run(kind: str, **environment: str) -> ProcessUsage:
        shutil.rmtree(city_directory / "out", ignore_errors=True)
        (city_directory / "timed.toml").write_text(project_toml.replace('"rf"', f'"{kind}"'))
        return measure_process(*run_command, env=os.environ | environment)

    (work_directory / "drawn.geojson").write_text(json.dumps(polygons))
    usages = {"usual way": measure_process(sys.executable, Path(__file__).with_name("usual_way.py"), city_directory)}
    usages["usual stage"] = ProcessUsage(float(usages["usual way"].stdout.split("stage")[1].split()[0]), 0, "")
    usages["compiling"] = measure_fresh_run("rf", NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=work_directory))
    usages["auto"], usages["rf"] = measure_fresh_run("auto"), measure_fresh_run("rf")
    (work_directory / "drawn.geojson").write_text(json.dumps(polygons | {"features": polygons["features"][:-1]}))
    usages["polygons edited"], usages["nothing changed"] = measure_process(*run_command), measure_process(*run_command)
    usages["--help"] = measure_process(*CLI_COMMAND, "--help")
    return usages | {"imports": measure_process(sys.executable, "-c", "import geopandas, rasterio")}


with open_city_workload(__doc__) as city_directory, tempfile.TemporaryDirectory() as temporary_directory:
    usages_by_scenario = defaultdict(list)
    for _ in range(REPEAT_COUNT):
        for name, usage in measure_scenarios(city_directory, Path(temporary_directory)).items():
            usages_by_scenario[name].append(usage)
    seconds = {
        name: statistics.median(usage.seconds for usage in scenario_usages)
        for name, scenario_usages in usages_by_scenario.items()
    }
    for name, scenario_usages in usages_by_scenario.items():
        print(f"{name:16}{seconds[name]:7.2f} s {max(usage.megabytes for usage in scenario_usages):7,.0f} MB")
    print(f"rf is {seconds['usual way'] / seconds['rf']:.1f} times as fast as the usual way")
    print(f"compiling adds {seconds['compiling'] - seconds['rf']:.1f} s")
    for name, baseline in [
        ("auto", "rf"),
        ("polygons edited", "usual stage"),
        ("nothing changed", "imports"),
        ("--help", "imports"),
    ]:
        print(f"{name} takes {seconds[name] / seconds[baseline]:.2f} times the time of: {baseline}")
