"""Measure cloud detection against SCL, on Sentinel-2 scenes whose SCL is withheld from the detector.

DATA holds romania/S2_L2A_YYYYMMDD.tif (B2, B3, B4, B8, SCL) and styria_earthsearch/ID/{B02,B03,B04,B08,SCL}.tif.
Run: python benchmarks/clouds.py DATA
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import rasterio

from gee_lulc import Project
from gee_lulc.engines.local.engine import LocalEngine
from gee_lulc.engines.local.planning import LocalComposite
from gee_lulc.geo.grid import Grid
from gee_lulc.sensors.sentinel2 import SCL_MASKED
from gee_lulc.sources.cloud_masks import SceneMask

BANDS = ("B02", "B03", "B04", "B08")
SCL_GROUPS = {"cloud": (8, 9), "cirrus": (10,), "shadow": (3,), "clear": (4, 5, 6)}
Series = dict[str, list[Path]]  # by scene name in date order, the files that hold BANDS and then SCL


def read_series(series: Series) -> tuple[np.ndarray, Grid]:
    """Return the values as (dates, BANDS and SCL, rows, columns), and their grid."""
    layers = []
    for path in (path for paths in series.values() for path in paths):
        with rasterio.open(path) as dataset:
            layers.extend(dataset.read())
            grid = Grid.from_dataset(dataset)
    return np.array(layers).reshape(len(series), -1, *grid.shape), grid


def detect_masks(names: list[str], stack: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the masks that a project with default settings applies to files that hold `stack`."""
    with tempfile.TemporaryDirectory() as directory:
        for name, values in zip(names, stack, strict=True):
            profile = grid.profile | {"count": len(BANDS), "dtype": "uint16", "nodata": 0}
            with rasterio.open(Path(directory, f"{name}.tif"), "w", **profile) as dataset:
                dataset.write(values)
                dataset.descriptions = BANDS
        project = Project(imagery={"source": directory})
        composite = LocalEngine(project, None).plan_composite()
        assert isinstance(composite, LocalComposite)
        masks = [SceneMask.read(scene, scene.masks, grid, project.imagery) for scene in composite.periods[0]]
        return np.array([mask.resample(grid)[0] for mask in masks])


def compute_median(stack: np.ndarray, is_masked: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")
        return np.nanmedian(np.where(is_masked[:, None] | (stack == 0), np.nan, stack), axis=0)


def measure_series(series_list: list[Series]) -> dict[str, str]:
    """Return the figures of `series_list`, whose series are masked separately and then pooled."""
    classes, masks, medians = [], [], []
    for series in series_list:
        values, grid = read_series(series)
        stack, scl = values[:, :-1], values[:, -1]
        classes.append(scl)
        masks.append(detect_masks(list(series), stack, grid))
        variants = np.isin(scl, SCL_MASKED), masks[-1], np.zeros(scl.shape, bool)
        medians.append([compute_median(stack, is_masked) for is_masked in variants])
    scl, is_detected = np.concatenate(classes), np.concatenate(masks)
    figures = {
        f"SCL {name} masked": f"{is_detected[np.isin(scl, codes)].mean():.1%}" for name, codes in SCL_GROUPS.items()
    }
    figures["Precision: masked by SCL too"] = f"{np.isin(scl[is_detected & (scl > 0)], SCL_MASKED).mean():.1%}"
    expected, detected, unmasked = np.array(medians).transpose(1, 2, 0, 3, 4).reshape(3, len(BANDS), -1)
    has_expected, has_detected = np.isfinite(expected).all(axis=0), np.isfinite(detected).all(axis=0)
    for name, median in {"detection": detected, "no mask": unmasked}.items():
        errors = np.abs(median - expected)[:, has_expected & has_detected].mean(axis=0)
        figures[f"Median's error with {name}: mean, P99"] = f"{errors.mean():.0f}, {np.percentile(errors, 99):.0f}"
    figures["Pixels with a median by SCL only"] = f"{(has_expected & ~has_detected).mean():.1%}"
    figures["Pixels with a median by detection only"] = f"{(has_detected & ~has_expected).mean():.1%}"
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds romania/ and styria_earthsearch/")
    data_directory = parser.parse_args().data
    romania_2018, romania_2019 = (
        {path.stem: [path] for path in sorted(data_directory.glob(f"romania/S2_L2A_{year}*.tif"))}
        for year in (2018, 2019)
    )
    items = sorted(data_directory.glob("styria_earthsearch/S2*"), key=lambda path: path.name.split("_")[2])
    styria = {item.name: [item / f"{band}.tif" for band in (*BANDS, "SCL")] for item in items}
    entries = list(romania_2019.items())
    cases = {
        "Romania 2018": [romania_2018],
        "Romania 2019": [romania_2019],
        "Romania 2019, 3 dates at a time": [dict(entries[end - 3 : end]) for end in range(3, len(entries) + 1, 3)],
        "Styria": [styria],
    }
    results = list(map(measure_series, cases.values()))
    print("| | " + " | ".join(cases) + " |\n" + "|---" * (len(cases) + 1) + "|")
    for label in results[0]:
        print(f"| {label} | " + " | ".join(figures[label] for figures in results) + " |")


if __name__ == "__main__":
    main()
