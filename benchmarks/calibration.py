"""The calibration error and Brier score of raw and calibrated confidence, on pixels outside the training polygons.

Usage: python benchmarks/calibration.py DIRECTORY, where DIRECTORY holds `slovenia` and `muenster_city`.
"""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import geopandas as gpd
import numpy as np
import rasterio
from rasterio.features import rasterize

import gee_lulc

SEEDS = range(10)


def compute_calibration_error(percent: np.ndarray, is_correct: np.ndarray, codes: np.ndarray | int = 0) -> float:
    """Return the mean absolute difference of confidence and accuracy over ten equal bins, in percentage points.

    With `codes`, each mapped class has its own bins, so that one class's excess does not cancel another's deficit.
    """
    bins = np.minimum(percent // 10, 9) + 10 * np.asarray(codes, int)
    return float(np.abs(np.bincount(bins, percent - 100.0 * is_correct)).sum() / len(percent))


def read_band(path: Path) -> np.ndarray:
    with rasterio.open(path) as dataset:
        return dataset.read(1)


def rasterise_codes(polygons: gpd.GeoDataFrame, field: str, raster_path: Path) -> np.ndarray:
    with rasterio.open(raster_path) as dataset:
        shapes = zip(polygons.geometry.to_crs(dataset.crs), polygons[field], strict=True)
        return rasterize(shapes, dataset.shape, transform=dataset.transform)


def measure_run(reference: np.ndarray, **settings: Any) -> list[float]:
    """Return the map's accuracy where `reference` is not 0, its held-out accuracy, and the calibration metrics."""
    with TemporaryDirectory() as directory:
        result = gee_lulc.run(gee_lulc.Project(output=directory, **settings))
        raw_model = replace(result.model, calibration=None)
        gee_lulc.classify(raw_model, result.composite, Path(directory, "raw/map.tif"), force=True)
        codes, *confidence = (
            read_band(result.output / name)[reference > 0]
            for name in ("classification.tif", "raw/map_confidence.tif", "confidence.tif")
        )
        is_correct = codes == reference[reference > 0]
        errors = [compute_calibration_error(percent, is_correct) for percent in confidence]
        class_errors = [compute_calibration_error(percent, is_correct, codes) for percent in confidence]
        brier_scores = [100 * np.mean((percent / 100 - is_correct) ** 2) for percent in confidence]
        return [100 * is_correct.mean(), 100 * result.accuracy["overall"], *errors, *class_errors, *brier_scores]


def measure_slovenia(site: Path, kind: str, seed: int) -> list[float]:
    """Train on half of each class's parcels. Cultivated land, with 11 pixels, is omitted."""
    parcels, reference = gpd.read_file(site / "LULC.gpkg").query("LULC_ID > 1"), read_band(site / "LULC.tif")
    training = parcels.groupby("LULC_ID").sample(frac=0.5, random_state=seed)
    reference[(reference == 1) | (rasterise_codes(training, "LULC_ID", site / "LULC.tif") > 0)] = 0
    imagery = {"source": [site / f"S2_L1C_2015{day}.tif" for day in ("0711", "0830", "0909")], "cloud_mask": "none"}
    return measure_run(reference, seed=seed, model={"kind": kind}, imagery=imagery, training={"polygons": training})


def measure_muenster(site: Path, kind: str) -> list[float]:
    reference = rasterise_codes(gpd.read_file(site / "validation-polygons.shp"), "id", next(site.glob("S2/*B02*.jp2")))
    imagery, training = {"source": site / "S2", "offset": -1000}, {"polygons": site / "training-polygons.shp"}
    return measure_run(reference, model={"kind": kind}, imagery=imagery, training=training)


def main() -> None:
    sites = Path(sys.argv[1])
    print("site, model, map accuracy, held-out accuracy, then raw and calibrated: error, error by class, Brier score")
    for kind in ("auto", "rf"):
        slovenia = np.mean([measure_slovenia(sites / "slovenia", kind, seed) for seed in SEEDS], axis=0)
        for name, row in {
            "muenster_city": measure_muenster(sites / "muenster_city", kind),
            "slovenia": slovenia,
        }.items():
            print(name, kind, *(f"{value:.1f}" for value in row), sep=", ")


if __name__ == "__main__":
    main()
