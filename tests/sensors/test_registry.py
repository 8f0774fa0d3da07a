"""A sensor is added by one entry in the registry."""

import re

import numpy as np
from synthetic import compute_numpy_median, make_image, make_project, read_values, write_raster

import gee_lulc
from gee_lulc.sensors import registry
from gee_lulc.sensors.base import MaskRule, Sensor

ROLES = {"CH1": "blue", "CH2": "green", "CH3": "red", "CH4": "nir"}
EXAMPLE_SENSOR = Sensor(
    name="example",
    title="ExampleSat",
    attribution="Contains ExampleSat data",
    roles=ROLES,
    mask_rules=(MaskRule("FLAGS", "auto", "FLAGS bit 3", bits=1 << 3),),
    match_band_name=lambda text: (match := re.search("CH[1-4]|FLAGS", text.upper())) and match[0],
    scene_pattern="EXSAT",
    calibration=(2e-4, -0.2),
)


def test_registered_sensor_supplies_bands_mask_calibration_and_credit(site, monkeypatch):
    monkeypatch.setattr(registry, "SENSORS", [*registry.SENSORS, EXAMPLE_SENSOR])
    reflectance = [make_image(seed) // 2 * 2 + 2 for seed in range(3)]
    is_cloud = np.zeros((3, 60, 60), bool)
    is_cloud[0, :10] = True
    for day, (values, cloud) in enumerate(zip(reflectance, is_cloud, strict=True), 1):
        stack = np.concatenate([values // 2 + 1000, [1 + 8 * cloud]]).astype("uint16")
        write_raster(site / f"scenes/EXSAT_2023-06-0{day}.tif", stack, [*map(str.lower, ROLES), "flags"])

    result = gee_lulc.run(make_project(site, "scenes", model={"features": ["indices"]}))

    assert np.array_equal(read_values(result.composite), compute_numpy_median(reflectance, is_cloud))
    assert result.model.features.names == [*ROLES, "NDVI", "NDWI", "NGRDI", "NGBDI"]
    report = result.report.read_text("utf-8")
    assert "Contains ExampleSat data 2023" in report and "FLAGS bit 3" in report and "Sentinel" not in report


def test_unknown_image_is_credited_to_no_sensor(site):
    write_raster(site / "image.tif", make_image())
    report = gee_lulc.run(make_project(site)).report.read_text("utf-8")
    assert "<footer>Made with gee-lulc." in report and "Sentinel" not in report
