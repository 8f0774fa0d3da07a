"""Benchmark the temporal features of one band against xarray, and whole runs of `auto` at up to 240 dates."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from measure import CLI_COMMAND, measure_process, time_interleaved
from workload import make_city

from gee_lulc._utils.gap_filling import fill_gaps
from gee_lulc.engines.local.median_kernel import compute_masked_median
from gee_lulc.features.feature_set import PERCENTILES
from gee_lulc.features.kernels import write_percentiles

PIXEL_COUNT, CLOUD_FRACTION = 512 * 512, 0.3


def compute_with_xarray(stack: np.ndarray, dates: pd.DatetimeIndex) -> np.ndarray:
    series = xr.DataArray(stack, {"time": dates}, ("time", "pixel")).astype("float32")
    medians = series.where(series > 0).resample(time="MS").median()
    filled = medians.interpolate_na("time", use_coordinate=False).ffill("time").bfill("time")
    return np.vstack([filled, filled.quantile(np.divide(PERCENTILES, 100), "time", skipna=False)])


def compute_with_kernels(stack: np.ndarray, dates: pd.DatetimeIndex) -> np.ndarray:
    medians = np.array([compute_masked_median(stack[dates.month == month])[0] for month in range(1, 13)])
    fill_gaps(medians, 0)
    features = np.empty((12 + len(PERCENTILES), PIXEL_COUNT), np.float32)
    features[:12] = medians
    write_percentiles(features, np.arange(12)[None], PERCENTILES, 12)
    return features


def compare_implementations(date_count: int) -> None:
    rng, dates = np.random.default_rng(0), pd.date_range("2021-01-03", "2021-12-29", date_count)
    stack = rng.integers(1, 5000, (date_count, PIXEL_COUNT), np.uint16)
    stack[rng.random(stack.shape) < CLOUD_FRACTION] = 0
    difference = np.abs(compute_with_xarray(stack, dates) - compute_with_kernels(stack, dates)).max()
    assert difference <= 1.001, difference  # the medians and the interpolated values are rounded to integers
    seconds = time_interleaved(
        {"xarray": lambda: compute_with_xarray(stack, dates), "kernels": lambda: compute_with_kernels(stack, dates)}
    )
    print(f"{date_count} dates: {seconds['xarray'] / seconds['kernels']:.0f} times as fast, within {difference:.1f}")


def measure_growth(size: int, date_counts: tuple[int, ...] = (24, 120, 240)) -> None:
    """Print the usage of `rf` and `auto`. Growth is linear if each further date adds the same time to `auto`."""
    previous = None
    for date_count in date_counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            project_path, usages = make_city(Path(temporary_directory), size, date_count) / "lulc.toml", {}
            for kind in ("rf", "auto"):
                project_path.write_text(project_path.read_text().replace('"rf"', f'"{kind}"'))
                usages[kind] = measure_process(*CLI_COMMAND, "run", project_path, "--fresh")
        seconds = usages["auto"].seconds
        slope = f"; {(seconds - previous[1]) / (date_count - previous[0]):.3f} s a further date" if previous else ""
        print(f"{date_count} dates: rf {usages['rf']}; auto {usages['auto']}{slope}", flush=True)
        previous = date_count, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="width in pixels of the workload of the whole runs")
    arguments = parser.parse_args()
    for count in (24, 240):
        compare_implementations(count)
    measure_growth(arguments.size)
