"""Imagery of other sensors keeps its values, and is not described as Sentinel-2."""

import re

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from synthetic import (
    BANDS,
    SHARED,
    SITES,
    make_image,
    make_polygons,
    make_project,
    needs_shared,
    read_values,
    write_raster,
)

import gee_lulc
from gee_lulc import LulcError, Project


def assert_no_sensor_is_named(result):
    for text in (repr(result), *(path.read_text("utf-8") for path in result.output.glob("*.html"))):
        assert not re.search(r"Sentinel|Copernicus|Landsat|[rR]eflectance\b", re.sub(r"base64,[\w+/=]+", "", text))


@pytest.mark.parametrize(
    ("names", "convert", "indices"),
    [
        (["VV", "VH", "HH", "HV"], lambda image: (image / 100 - 30).astype("float32"), []),
        (
            ["blue", "green", "red", "nir"],
            lambda image: (image // 16).astype("uint8"),
            ["NDVI", "NDWI", "NGRDI", "NGBDI"],
        ),
    ],
)
def test_median_keeps_values(tmp_path, names, convert, indices):
    stack = np.array([convert(make_image(seed)) for seed in range(3)])
    for day, values in enumerate(stack, 1):
        write_raster(tmp_path / f"scenes/2021060{day}.tif", values, names, metres=3)
    polygons = make_polygons()
    polygons.set_geometry(polygons.scale(0.3, 0.3, origin=(500_000, 5_000_040))).to_file(tmp_path / "polygons.gpkg")
    result = gee_lulc.run(make_project(tmp_path, "scenes", model={"kind": "auto"}))
    assert np.array_equal(read_values(result.composite), np.median(stack, axis=0))
    assert [spec.name for spec in result.model.features.indices] == indices and result.accuracy["overall"] == 1
    assert ("No clouds were masked" in repr(result)) == bool(indices)
    assert_no_sensor_is_named(result)
    for image in (result.composite, tmp_path / "scenes"):
        again = gee_lulc.classify(result.output / "model", image, tmp_path / "map.tif")
        assert np.array_equal(read_values(again), read_values(result.classification))


def test_setting_overrides_band_names(site):
    result = gee_lulc.run(make_project(site, imagery={"sensor": "generic"}))
    assert np.array_equal(read_values(result.composite), make_image())
    assert_no_sensor_is_named(result)


def test_sentinel_2_model_refuses_landsat_counts_with_the_same_band_names(site):
    model = gee_lulc.run(make_project(site, imagery={"bands": BANDS[:3]})).model
    with pytest.raises(LulcError, match="differ in role or quantity"):
        gee_lulc.classify(model, write_raster(site / "L8_20210601.tif", make_image()[:3], BANDS[:3]), site / "map.tif")


@needs_shared
def test_level_1_landsat_is_mapped_with_its_own_roles(tmp_path):
    directory = SHARED / "data/landsat/hong_kong"
    training = {"polygons": directory / "polygons.gpkg", "class_field": "VALUE", "points_per_class": 200}
    result = gee_lulc.run(
        Project(output=tmp_path, imagery={"source": directory / "L8_20141116.tif"}, training=training)
    )
    source, composite = read_values(directory / "L8_20141116.tif"), read_values(result.composite)
    assert np.array_equal(composite[:, source.all(axis=0)], source[:, source.all(axis=0)])
    assert {spec.role: spec.name for spec in result.model.features.bands}["nir"] == "B5"
    assert result.accuracy["overall"] > 0.5  # of 13 climate zones
    again = gee_lulc.classify(result.model, directory / "L8_20141116.tif", tmp_path / "again/map.tif")
    assert np.array_equal(read_values(again), read_values(result.classification))
    assert_no_sensor_is_named(result)


@needs_shared
@pytest.mark.parametrize(("sensor", "min_agreement"), [("S1", 0.85), ("S2", 0.9)])
def test_flood_is_mapped_from_radar_alone_and_with_sentinel_2(tmp_path, sensor, min_agreement):
    paths = {name: SITES / f"spain_flood_s1s2/Spain_7370579_{name}Hand.tif" for name in ("S1", "S2", "Label")}
    with rasterio.open(paths["Label"]) as dataset:
        labels, transform = dataset.read(1), dataset.transform
    corners = np.random.default_rng(0).integers(0, 505, (100, 2))
    squares = [
        {"class": int(block[0, 0]) + 1, "geometry": shapely.box(*transform @ (x, y + 5), *transform @ (x + 5, y))}
        for y, x in corners
        if (block := labels[y : y + 5, x : x + 5]).min() == block.max() >= 0
    ]
    layers = [{"name": "radar", "source": paths["S1"]}] if sensor == "S2" else []
    training = {"polygons": gpd.GeoDataFrame(squares, crs=4326)}
    result = gee_lulc.run(Project(output=tmp_path, imagery={"source": paths[sensor]}, layers=layers, training=training))
    assert np.array_equal(read_values(result.predictors)[-2:], read_values(paths["S1"]))
    assert np.mean((read_values(result.classification)[0] == labels + 1)[labels >= 0]) > min_agreement
    if sensor == "S1":
        assert_no_sensor_is_named(result)
