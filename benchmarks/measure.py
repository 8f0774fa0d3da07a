"""Shared benchmark utilities: timing of functions and processes, and the city workload."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from workload import make_city

CLI_COMMAND = [sys.executable, "-m", "gee_lulc"]


@dataclass(frozen=True)
class ProcessUsage:
    seconds: float
    megabytes: float
    stdout: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def measure_process(*command: object, **options: object) -> ProcessUsage:
    """Run `command`, and return its wall time, peak memory and standard output.

    A minimal launcher process spawns it, because this process's memory would otherwise count towards the peak.
    """
    launcher_script = (
        "import os, sys, time; start = time.perf_counter();"
        "child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ);"
        "_, status, used = os.wait4(child, 0); print(time.perf_counter() - start, used.ru_maxrss); sys.exit(status > 0)"
    )
    stdout = subprocess.run(
        [sys.executable, "-S", "-c", launcher_script, *map(str, command)],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        **options,
    ).stdout
    seconds, max_rss = stdout.split()[-2:]
    return ProcessUsage(float(seconds), int(max_rss) / (1e6 if sys.platform == "darwin" else 1e3), stdout)


def time_interleaved(functions: dict[str, Callable[[], object]], repeat_count: int = 3) -> dict[str, float]:
    """Return the median seconds of each of `functions`. Calls are interleaved, so that system load affects all."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeat_count):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            durations[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in durations.items()}


@contextmanager
def open_city_workload(description: str | None) -> Iterator[Path]:
    """Parse the command line, and yield the `--city` directory or a temporary workload of `--size` pixels."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--city", type=Path, help="an existing workload directory; its `out` directory is replaced")
    parser.add_argument("--size", type=int, default=2100, help="width in pixels of a new workload, without --city")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield arguments.city or make_city(Path(temporary_directory), arguments.size)
