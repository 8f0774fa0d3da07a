"""Time `series` on ten periods of a city against one `run`, then with an eleventh, and with nothing changed."""

import shutil
import tomllib

import tomlkit
from measure import CLI_COMMAND, measure_process, open_city_workload

PERIOD_COUNT = 10

with open_city_workload(__doc__) as city_directory:
    settings, path = tomllib.loads((city_directory / "lulc.toml").read_text()), city_directory / "timed.toml"
    scene_ids = sorted(path.name for path in city_directory.glob("stac/*/"))

    def measure_command(command: str, period_count: int = 0) -> float:
        # Each map omits another scene, so that the periods differ and each costs as much as the run.
        periods = [{"name": index, "exclude": scene_ids[index]} | settings["imagery"] for index in range(period_count)]
        changes = {"output": "out", "periods": periods, "training": settings["training"] | {"period": 0}}
        path.write_text(
            tomlkit.dumps(settings | changes | {"imagery": settings["imagery"] | {"exclude": scene_ids[0]}})
        )
        usage = measure_process(*CLI_COMMAND, command, path)
        print(f"{command}, {period_count or 1} periods: {usage}", flush=True)
        return usage.seconds

    run_seconds = []
    for _ in range(3):
        shutil.rmtree(city_directory / "out", ignore_errors=True)
        run_seconds.append(measure_command("run"))
    shutil.rmtree(city_directory / "out")
    for description, period_count in (
        ("first", PERIOD_COUNT),
        ("extended", PERIOD_COUNT + 1),
        ("unchanged", PERIOD_COUNT + 1),
    ):
        ratio = measure_command("series", period_count) / sorted(run_seconds)[1]
        print(f"The {description} series takes {ratio:.2f} times one run")
    shutil.rmtree(city_directory / "out")
