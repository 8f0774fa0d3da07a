"""The independent test set and the confidence calibration, on the fake Earth Engine server."""

from dataclasses import replace

import numpy as np
import rasterio
from rasterio.features import geometry_mask

import gee_lulc

from . import world
from .conftest import read_raster


def test_downloaded_tiles_are_scored_and_calibrated(service, site):
    polygons = world.make_polygons()
    training = {"polygons": polygons[::2], "test_polygons": polygons[1::2]}
    result = gee_lulc.run(site.make_project(training=training, earthengine={"download_composite": True}))
    with rasterio.open(result.classification) as file:
        codes = file.read(1)
        is_test = geometry_mask(polygons[1::2].to_crs(file.crs).geometry, file.shape, file.transform, invert=True)
    expected_totals = [np.sum(codes[is_test] == code) for code in result.model.classes_]
    assert np.sum(result.accuracy["independent"]["matrix"], axis=0).tolist() == expected_totals

    confidence = read_raster(result.output / "confidence.tif")
    for name, model in {"stored": result.model, "raw": replace(result.model, calibration=None)}.items():
        gee_lulc.classify(model, result.composite, site.directory / f"{name}.tif")
    # The tree text omits the trees' weights, so the offline model's raw confidence may differ by one point.
    raw, stored = (read_raster(site.directory / f"{name}_confidence.tif")[0] for name in ("raw", "stored"))
    is_mapped, calibrate_confidence = codes != 255, result.model.calibration.calibrate_confidence
    low, high = (calibrate_confidence(codes[is_mapped] - 1, values[is_mapped]) for values in (raw - 1, raw + 1))
    assert ((low <= confidence[0][is_mapped]) & (confidence[0][is_mapped] <= high)).all()
    print(f"{np.mean(stored == confidence):.1%} of the confidence is the same")
    assert np.mean(stored == confidence) > 0.95
    assert np.mean(read_raster(site.directory / "raw_confidence.tif") == confidence) < 0.5
