"""Temporal features against xarray, their stage, models that take them, and seasons with gaps."""

import re
from datetime import date, timedelta

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from synthetic import (
    CLEAR,
    CLOUD,
    SITES,
    compute_numpy_median,
    make_image,
    make_polygons,
    make_project,
    make_true_map,
    needs_shared,
    read_values,
    write_item,
    write_raster,
    write_stack,
)

import gee_lulc
from gee_lulc._utils.gap_filling import fill_gaps
from gee_lulc.core.periods import choose_periods
from gee_lulc.core.samples import SampleTable
from gee_lulc.features.feature_set import FeatureSet
from gee_lulc.features.gap_augmentation import add_gap_samples
from gee_lulc.geo.grid import Grid
from gee_lulc.sources.composite import Composite

AUTO = {"kind": "auto"}
EXPECTED_CODES = make_true_map()


def list_dates(first, count, step_days):
    return [date.fromisoformat(first) + timedelta(step_days * index) for index in range(count)]


def make_series(dates, seed=0):
    """Return images in which forest and urban have the same median, and opposite seasons."""
    stack = np.array([make_image(seed + index) for index in range(len(dates))])
    for index, (image, day) in enumerate(zip(stack, dates, strict=True)):
        image[:, :, 40:] = make_image(seed + 100 + index)[:, :, 20:40]
        amplitude = 1000 * np.sin(2 * np.pi * day.timetuple().tm_yday / 365)
        image[3, :, 20:] = image[3, :, 20:] + np.repeat([amplitude, -amplitude], 20)
    return stack


def write_series(directory, dates, seed=0, cloud_fraction=0.3):
    stack, rng = make_series(dates, seed), np.random.default_rng(seed)
    is_cloud = (rng.random((len(dates), 15, 15)) < cloud_fraction).repeat(4, 1).repeat(4, 2)
    for day, image, mask in zip(dates, stack, is_cloud, strict=True):
        write_stack(
            directory / f"{day}.tif", np.where(mask, 7000, image).astype("uint16"), np.where(mask, CLOUD, CLEAR)
        )
    return stack, is_cloud


@pytest.fixture
def series_site(tmp_path):
    make_polygons().to_file(tmp_path / "polygons.gpkg")
    write_series(tmp_path / "scenes", list_dates("2021-01-05", 24, 15))
    return tmp_path


def compute_monthly_reference(dates, stack, is_cloud):
    values = np.where(is_cloud[:, None], np.nan, stack)
    medians = (
        xr.DataArray(values, {"time": pd.to_datetime(dates)}, ("time", "band", "y", "x")).resample(time="MS").median()
    )
    frame = pd.DataFrame(medians.to_numpy().reshape(len(medians), -1)).interpolate(limit_direction="both")
    return frame.to_numpy().reshape(medians.shape)


@given(st.integers(0, 99), st.integers(1, 12), st.sampled_from([0.1, 0.5, 0.9]))
def test_gaps_are_filled_as_numpy_interpolates(seed, count, gap_fraction):
    rng = np.random.default_rng(seed)
    series, positions = rng.normal(size=(count, 600)).astype("float32"), np.sort(rng.choice(12, count, replace=False))
    series[rng.random(series.shape) < gap_fraction] = np.nan
    expected = [
        np.interp(positions, positions[is_value], column[is_value]) if (is_value := ~np.isnan(column)).any() else column
        for column in series.T
    ]
    expected = np.transpose(expected)
    fill_gaps(series, np.nan, positions)
    assert np.allclose(series, expected, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        (list_dates("2021-11-05", 8, 15), ["nov", "dec", "jan", "feb"]),
        (list_dates("2021-01-05", 10, 36), ["jan-feb", "mar-apr", "may-jun", "jul-aug", "sep-oct", "nov-dec"]),
        (list_dates("2018-02-15", 4, 91), ["jan-mar", "apr-jun", "jul-sep", "oct-dec"]),
        (list_dates("2015-07-11", 3, 30), ["jul", "aug", "sep"]),
        (list_dates("2021-06-01", 10, 5), []),
        (list_dates("2018-06-15", 5, 365), []),
    ],
)
def test_periods_follow_the_calendar_and_the_density_of_dates(dates, expected):
    assert choose_periods(dates) == expected


@pytest.mark.parametrize("tile_size", [2048, 32])
def test_features_equal_those_of_xarray(tmp_path, tile_size):
    dates = list_dates("2021-07-05", 24, 15)
    stack, is_cloud = write_series(tmp_path / "scenes", dates)
    make_polygons().to_file(tmp_path / "polygons.gpkg")
    result = gee_lulc.run(make_project(tmp_path, "scenes", model=AUTO, compute={"tile_size": tile_size}))
    assert np.array_equal(read_values(result.composite), compute_numpy_median(stack, is_cloud))
    with rasterio.open(result.output / "layers/temporal.tif") as dataset:
        assert dataset.descriptions[2:5] == ("B4_jul", "B8_jul", "B2_aug") and set(dataset.scales) == {1e-4}
        monthly = dataset.read().reshape(12, 4, 60, 60)
    assert np.abs(monthly - compute_monthly_reference(dates, stack, is_cloud)).max() <= 1  # two roundings

    features, padded = result.model.features, np.pad(read_values(result.predictors), [(0, 0), (2, 2), (2, 2)])
    values = dict(zip(features.names, features.compute_features(padded, padded[0] > 0), strict=True))
    ndvi = (monthly[:, 3] * 1.0 - monthly[:, 2]) / (monthly[:, 3] * 1.0 + monthly[:, 2])
    assert np.allclose(values["NDVI_aug"], ndvi[1], atol=1e-6)
    for rank in (10, 50, 90):
        assert np.allclose(values[f"NDVI p{rank}"], np.percentile(ndvi, rank, axis=0), atol=1e-6)
        assert np.allclose(values[f"B8 p{rank}"], np.percentile(monthly[:, 3], rank, axis=0), atol=1e-2)


def test_auto_tells_classes_apart_by_their_seasons_in_any_year(series_site, caplog):
    result = gee_lulc.run(make_project(series_site, "scenes", model=AUTO))
    assert np.array_equal(read_values(result.classification)[0], EXPECTED_CODES)
    assert result.record["layer_gains"]["temporal"] > 0.05
    out, model = series_site / "map.tif", result.output / "model"
    write_series(series_site / "later", list_dates("2023-06-20", 17, 21), seed=50)
    for image in (series_site / "scenes", series_site / "later", result.predictors):
        assert np.mean(read_values(gee_lulc.classify(model, image, out))[0] == EXPECTED_CODES) > 0.995
    assert "reduced" not in caplog.text
    reduced = read_values(gee_lulc.classify(model, result.composite, out))[0]
    assert "without the layers temporal" in caplog.text and np.array_equal(reduced[:, :19], EXPECTED_CODES[:, :19])
    assert np.array_equal(result.model.predict_image(read_values(result.composite)), reduced)


def test_mostly_cloudy_period_is_dropped_and_named(series_site):
    for day in ("03-06", "03-21"):
        mask = np.where(np.arange(60)[:, None] < 50, CLOUD, CLEAR) * np.ones((60, 60))
        write_stack(series_site / f"scenes/2021-{day}.tif", make_image(), mask)
    result = gee_lulc.run(make_project(series_site, "scenes", model=AUTO))
    assert "Dropped mar, in which" in repr(result) and result.record["unmapped"] == 0
    assert {"B2_feb", "B2_apr"} <= set(result.model.bands) and "B2_mar" not in result.model.bands
    with rasterio.open(result.output / "layers/temporal.tif") as dataset:
        assert dataset.descriptions[8] == "B2_apr" and set(dataset.scales) == {1e-4}
        april = dataset.read(12)
    dates = list_dates("2021-01-05", 24, 15)
    assert abs(np.median(april[:, 20:40] - make_series(dates)[6:8, 3, :, 20:40].mean(axis=0))) < 5


def test_gaps_are_simulated_only_if_the_polygons_miss_them(tmp_path):
    dates = list_dates("2021-01-05", 12, 15)
    for day, image in zip(dates, make_series(dates), strict=True):
        mask = np.full((60, 60), CLEAR)
        if day.month == 3:  # a partial swath
            image[:, 40:] = mask[40:] = 0
        write_stack(tmp_path / f"scenes/{day}.tif", image, mask)
    polygons = make_polygons()
    is_north = polygons.bounds.miny > polygons.total_bounds[3] - 350
    for subset, is_simulated in [(polygons, False), (polygons[is_north], True)]:
        subset.to_file(tmp_path / "polygons.gpkg")
        result = gee_lulc.run(make_project(tmp_path, "scenes", model=AUTO | {"trees": 10}))
        assert ("simulated gaps" in repr(result)) == is_simulated
        assert np.mean(read_values(result.classification)[0, 40:] == EXPECTED_CODES[40:]) > 0.99


def test_gap_samples_have_the_features_of_an_interpolated_series():
    periods, indices = ["jan", "feb", "mar", "apr", "may", "jun"], np.arange(50)
    composite = Composite(Grid.from_shape((1, 50)), ["B4", "B8"], [])
    features = FeatureSet(composite.band_specs + composite.get_temporal_bands(periods), ("indices",))

    def compute_features(series):
        filled = pd.DataFrame(series.reshape(6, -1)).interpolate(limit_direction="both").to_numpy()
        bands = np.vstack([np.nanmedian(series, axis=0), filled.reshape(12, 50)])
        return features.compute_features(bands[:, None], np.ones((1, 50), bool))[:, 0].T

    series = np.random.default_rng(0).uniform(100, 5000, (6, 2, 50)).astype("float32")
    augmented = add_gap_samples(SampleTable(*[indices] * 6, compute_features(series)), features, seed=0)
    is_gap = augmented.values[50:, 2:14].T.reshape(series.shape) != series
    assert set(is_gap[:, 0].sum(axis=0)) == {1, 2, 3} and np.array_equal(is_gap[:, 0], is_gap[:, 1])
    expected = np.vstack([compute_features(series), compute_features(np.where(is_gap, np.nan, series))])
    assert np.allclose(augmented.values, expected, rtol=1e-5, atol=1e-5)


def test_temporal_layer_is_made_only_when_needed_and_then_kept(series_site):
    def run_model(**model):
        return gee_lulc.run(make_project(series_site, "scenes", model=model))

    path = run_model().output / "layers/temporal.tif"
    assert not path.exists()
    project = make_project(series_site, "scenes")
    assert gee_lulc.compare(project, ["auto", "rf"]).table["f1"].diff().iloc[1] < -0.05
    assert run_model().reused
    mtime_ns = path.stat().st_mtime_ns
    for model in (AUTO, {"features": ["temporal"]}, {}, AUTO | {"features": ["indices"]}):
        result = run_model(**model)
        assert result.record["composite_reused"] and path.stat().st_mtime_ns == mtime_ns
        assert (len(result.model.bands) > 4) == (model in (AUTO, {"features": ["temporal"]}))
        assert len(read_values(result.predictors)) == len(result.model.bands) and run_model(**model).reused
    assert not (result.output / "superseded/layers").exists()


def test_remote_scenes_are_downloaded_once(server, tmp_path):
    for index, day in enumerate(list_dates("2021-01-15", 6, 15)):
        server.publish_item(write_item(server.directory, f"s{index}", str(day), make_image(index)))
    imagery = {"start": "2021-01-01", "end": "2021-12-31"}
    aoi = list(server.items[0]["bbox"])
    result = gee_lulc.composite(make_project(tmp_path, server.url, imagery=imagery, aoi=aoi, model=AUTO))
    paths = [path for _, path, _ in server.requests if path.endswith(".tif")]
    assert len(paths) == len(set(paths)) and len(read_values(result.output / "layers/temporal.tif")) == 12


def test_generic_series_keeps_its_values(tmp_path):
    dates, stack = (
        list_dates("2021-01-05", 6, 15),
        np.random.default_rng(0).uniform(-25, 0, (6, 2, 60, 60)).astype("f4"),
    )
    is_gap = np.zeros((6, 60, 60), bool)
    is_gap[2:4, :9] = True
    for day, image, mask in zip(dates, stack, is_gap, strict=True):
        write_raster(tmp_path / f"scenes/{day}.tif", np.where(mask, np.nan, image), ["VV", "VH"])
    result = gee_lulc.composite(make_project(tmp_path, "scenes", model=AUTO))
    expected = compute_monthly_reference(dates, stack, is_gap).reshape(6, 60, 60)
    assert np.allclose(read_values(result.output / "layers/temporal.tif"), expected, atol=1e-5)


def make_monthly_seasons(year, months):
    starts = [pd.Timestamp(year, month, 1) for month in months]
    return [
        {"name": f"m{start.month}", "start": start.date(), "end": (start + pd.offsets.MonthEnd()).date()}
        for start in starts
    ]


def test_cloudy_season_unmaps_no_pixel(series_site):
    for day in ("03-06", "03-21"):
        write_stack(series_site / f"scenes/2021-{day}.tif", make_image(), np.where(make_true_map() < 3, CLOUD, CLEAR))
    result = gee_lulc.run(
        make_project(series_site, "scenes", imagery={"seasons": make_monthly_seasons(2021, range(1, 13)), "offset": 0})
    )
    assert "Dropped the seasons m3" in repr(result) and result.record["unmapped"] == 0
    assert not read_values(result.composite)[8:12, :, :40].any()
    classes = read_values(result.classification)
    assert np.mean(classes[0] == EXPECTED_CODES) > 0.995
    assert np.array_equal(
        read_values(gee_lulc.classify(result.model, result.composite, series_site / "map.tif")), classes
    )


@needs_shared
def test_monthly_seasons_map_all_of_a_cloudy_site(tmp_path):
    directory = SITES / "romania"
    with rasterio.open(directory / "S2_L2A_20180701.tif") as dataset:
        red, transform, crs = dataset.read(3), dataset.transform, dataset.crs
    rows, columns = np.mgrid[5:100:10, 5:100:10].reshape(2, -1)
    labels = np.where(red[rows, columns] > np.median(red), "bright", "dark")
    points = gpd.GeoDataFrame(
        {"class": labels}, geometry=gpd.points_from_xy(*transform @ (columns + 0.5, rows + 0.5)), crs=crs
    )
    imagery = {"source": sorted(directory.glob("S2_L2A_2018*")), "seasons": make_monthly_seasons(2018, range(1, 12))}
    result = gee_lulc.run(gee_lulc.Project(output=tmp_path, imagery=imagery, training={"polygons": points}))
    assert result.record["unmapped"] == 0 and "Dropped the seasons" in repr(result)


def test_report_charts_ndvi_of_each_period(series_site):
    result = gee_lulc.run(make_project(series_site, "scenes", model={"features": ["temporal"]}))
    pixels = read_values(result.predictors)[:, 30].T
    periods, ndvi = result.model.features.compute_ndvi_series(pixels)
    red, nir = pixels[:, 6::4], pixels[:, 7::4]
    assert periods[:2] == ["jan", "feb"] and np.allclose(ndvi, (nir - red) / (nir + red), atol=1e-6)
    assert re.search(r">NDVI</text>.*>jan</text>.*>dec</text>", result.report.read_text("utf-8"), re.DOTALL)
