"""GeoDataFrames, geometries, xarray objects and scikit-learn classifiers, wherever a path or a kind goes."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from synthetic import (
    BANDS,
    CLEAR,
    CLOUD,
    CRS,
    NORTH,
    WEST,
    compute_numpy_median,
    make_image,
    make_lonlat_box,
    make_polygons,
    make_project,
    make_square,
    read_values,
    write_raster,
)

import gee_lulc
from gee_lulc import LulcError, Project

COORDINATES = {"y": NORTH - 5 - 10 * np.arange(60), "x": WEST + 5 + 10 * np.arange(60)}


def make_array(values, names=BANDS):
    return xr.DataArray(values, {"band": names, **COORDINATES}, ("band", "y", "x"), attrs={"crs": CRS})


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array,
        lambda array: array.transpose("x", "y", "band"),
        lambda array: array.to_dataset("band").assign_attrs(crs=CRS),
    ],
)
def test_objects_give_the_map_of_files(site, convert):
    expected = read_values(gee_lulc.run(make_project(site)).classification)
    settings = {"output": site / "objects", "model": {"kind": "rf", "trees": 10}}

    def run_objects():
        imagery = {"source": convert(make_array(make_image()))}
        return gee_lulc.run(Project(imagery=imagery, training={"polygons": make_polygons()}, **settings))

    result = run_objects()
    assert np.array_equal(read_values(result.classification), expected) and run_objects().reused
    again = gee_lulc.classify(result.model, convert(make_array(make_image())), site / "map.tif")
    assert np.array_equal(read_values(again), expected)


def test_dataset_with_time_gives_the_masked_median(tmp_path):
    stack = np.array([make_image(seed) for seed in range(3)])
    is_cloud = np.random.default_rng(0).random((3, 60, 60)) < 0.1
    layers = dict(zip(BANDS, stack.swapaxes(0, 1), strict=True)) | {
        "SCL": np.where(is_cloud, CLOUD, CLEAR).astype("uint8")
    }
    variables = {name: (("time", "y", "x"), values) for name, values in layers.items()}
    cube = xr.Dataset(variables, COORDINATES | {"time": pd.date_range("2021-06-01", periods=3)}, {"crs": CRS})
    result = gee_lulc.composite(Project(output=tmp_path, imagery={"source": cube}))
    assert np.array_equal(read_values(result.composite), compute_numpy_median(stack, is_cloud))


def test_result_gives_a_dataset_that_is_a_valid_input(site):
    height = make_array(np.random.default_rng(0).normal(size=(1, 60, 60)).astype("float32"), ["height"])
    result = gee_lulc.run(make_project(site, layers=[{"name": "terrain", "source": height[:, ::-1]}]))
    dataset = result.to_xarray()
    assert np.array_equal(dataset.terrain, height) and np.array_equal(dataset.x, COORDINATES["x"])
    assert np.array_equal(dataset.classification, read_values(result.classification)[0])
    again = gee_lulc.composite(Project(output=site / "again", imagery={"source": dataset.composite}))
    assert np.array_equal(read_values(again.composite), make_image())


def test_geometries_are_areas_and_zones(site):
    area = gpd.GeoSeries([make_square(0, 0, 30)], crs=CRS)
    for aoi in (area, area.to_frame("geometry"), area.to_crs(4326).iloc[0]):
        assert (
            np.count_nonzero(read_values(gee_lulc.composite(make_project(site, aoi=aoi)).composite)[0] < 65535) == 900
        )
    result = gee_lulc.run(make_project(site))
    assert gee_lulc.zonal(result.classification, area.to_frame("geometry"), site / "a.csv").table["pixels"].sum() == 900
    zone = shapely.box(*make_lonlat_box())
    assert gee_lulc.zonal(result.classification, zone, site / "b.csv").table["pixels"].sum() == 3600


def test_objects_without_georeferencing_are_refused():
    with pytest.raises(LulcError, match="has no CRS, and is not in degrees"):
        Project(aoi=make_square(0, 0))
    with pytest.raises(LulcError, match="the xarray object has no CRS"):
        Project(imagery={"source": make_array(make_image()).drop_attrs()})


@pytest.mark.parametrize("estimator", [KNeighborsClassifier(3), make_pipeline(StandardScaler(), LinearSVC())])
def test_any_classifier_is_scored_and_mapped_but_not_saved(site, estimator):
    expected = read_values(gee_lulc.run(make_project(site)).classification)
    result = gee_lulc.run(make_project(site, model={"estimator": estimator}))
    assert np.array_equal(read_values(result.classification), expected) and result.accuracy["overall"] == 1
    assert "No model was saved" in repr(result) and not (result.output / "model/model.json").exists()
    assert not hasattr(estimator, "classes_") and type(estimator).__name__ in result.report.read_text("utf-8")
    with pytest.raises(LulcError, match="No model was saved"):
        _ = result.model


def test_scikit_learn_forest_is_saved_and_its_parameters_are_in_the_cache_key(site):
    def run_forest(**parameters):
        return gee_lulc.run(make_project(site, model={"estimator": RandomForestClassifier(5, **parameters)}))

    result = run_forest()
    assert np.array_equal(result.model.predict_image(make_image()), read_values(result.classification)[0])
    assert run_forest().reused and not run_forest(max_depth=1).reused


def build_object_layer(directory, array):
    result = gee_lulc.composite(make_project(directory, layers=[{"name": "a", "source": array}]))
    return read_values(result.output / "layers/a.tif")


@pytest.mark.parametrize(("numbers", "descriptions"), [([1, 1, 1, 1], "B2"), ([1, 2, 3, 4], ("B2", None, None, None))])
def test_bands_with_repeated_labels_are_all_kept(site, numbers, descriptions):
    array = make_array(make_image(), numbers).assign_attrs(long_name=descriptions)
    assert np.array_equal(build_object_layer(site, array), make_image())


def test_numbered_variables_are_named_by_their_descriptions(tmp_path):
    dataset = make_array(make_image(), [f"band_{number}" for number in range(1, 5)]).to_dataset("band")
    for variable, name in zip(dataset.values(), BANDS, strict=True):
        variable.attrs["long_name"] = name
    result = gee_lulc.composite(Project(imagery={"source": dataset}, output=tmp_path))
    assert result.to_xarray().band.to_numpy().tolist() == BANDS


def test_each_selected_band_has_its_own_scale(site):
    array = make_array(np.full((3, 60, 60), 8), [1, 2, 3]).assign_attrs(scales=(1, 0.5, 0.25), offsets=(0, 0, 5))
    assert build_object_layer(site, array.sel(band=[3, 2]))[:, 0, 0].tolist() == [7, 4]


@pytest.mark.parametrize(("dtype", "nodata"), [("bool", 0), ("bool", -9999), ("uint8", -9999), ("int16", np.nan)])
def test_nodata_of_an_earlier_dtype_is_ignored(site, dtype, nodata):
    values = (make_image() > 1000).astype(dtype)
    assert np.array_equal(build_object_layer(site, make_array(values).assign_attrs(_FillValue=nodata)), values)


@pytest.mark.parametrize("array", [make_array(make_image()[:0], []), make_array(make_image().astype(str))])
def test_array_without_numeric_bands_is_refused(array):
    with pytest.raises(LulcError, match="one or more bands"):
        Project(imagery={"source": array})


def test_composite_keeps_its_sensor_and_offset_through_xarray(tmp_path):
    bright_image = make_image() + 1500
    write_raster(tmp_path / "L8_image.tif", bright_image, ["SR_B2", "SR_B3", "SR_B4", "SR_B5"])
    composite = gee_lulc.composite(make_project(tmp_path, "L8_image.tif")).to_xarray().composite
    for array, scale in (composite, 0.0001), ((composite / 10000).assign_attrs(composite.attrs), 1):
        result = gee_lulc.composite(Project(imagery={"source": array}, output=tmp_path / str(scale)))
        attributes = result.to_xarray().composite.attrs
        assert attributes["GEE_LULC_SENSOR"] == "landsat"
        assert (float(attributes["REFLECTANCE_SCALE"]), float(attributes["REFLECTANCE_OFFSET"])) == (scale, 0)


def test_layer_may_have_the_name_of_a_coordinate(site):
    layers = [{"name": name, "source": site / "image.tif"} for name in ("x", "band", "a", "a_band")]
    dataset = gee_lulc.composite(make_project(site, layers=layers)).to_xarray()
    assert list(dataset) == ["composite", "layer_x", "layer_band", "a", "layer_a_band"]


def test_frame_keeps_its_index_and_any_column():
    frame = make_polygons().dissolve("class").assign(geom=1, duration=pd.Timedelta(days=1))
    (path,) = Project(training={"polygons": frame}).training.polygons
    assert list(gpd.read_file(path).columns) == ["class", "geom", "duration", "geometry"]
    with pytest.raises(LulcError, match="same name"):
        Project(training={"polygons": frame.assign(Geom=2)})


@pytest.mark.parametrize("estimator", [LinearRegression(), KMeans(3), KNeighborsClassifier, "rf"])
def test_estimator_must_be_a_classifier(estimator):
    with pytest.raises(LulcError, match="give an instance of a scikit-learn classifier"):
        Project(model={"estimator": estimator})
