"""NetCDF cubes, SNAP products, stacks of months, and bands that are not reflectance."""

import numpy as np
import pyproj
import pytest
import xarray
from synthetic import (
    BANDS,
    CLEAR,
    CLOUD,
    CRS,
    NORTH,
    WEST,
    compute_numpy_median,
    make_image,
    make_project,
    read_values,
    write_raster,
)

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.sensors.sentinel2 import DEFAULT_BANDS

STACK = np.array([make_image(seed) for seed in range(3)])
IS_CLOUD = np.random.default_rng(0).random((3, 60, 60)) < 0.3


def build_composite(directory, source, **imagery):
    return gee_lulc.composite(make_project(directory, source, imagery=imagery))


def make_cube(time_name="t", dtype="int16"):
    times = np.array(["2021-06-01T10:05", "2021-06-11T10:05", "2021-07-01T10:05"], "datetime64[ns]")
    coordinates = {time_name: times, "y": NORTH - 5.0 - 10 * np.arange(60), "x": WEST + 5.0 + 10 * np.arange(60)}
    layers = dict(zip(["B02", "B03", "B04", "B08"], STACK.swapaxes(0, 1), strict=True))
    layers["SCL"] = np.where(IS_CLOUD, CLOUD, CLEAR)
    variables = {
        name: (list(coordinates), layer.astype(dtype), {"grid_mapping": "crs"}) for name, layer in layers.items()
    }
    cube = xarray.Dataset(variables | {"crs": ((), np.int32(0), pyproj.CRS(CRS).to_cf())}, coordinates)
    for axis in "xy":
        cube[axis].attrs = {"standard_name": f"projection_{axis}_coordinate", "units": "m"}
    return cube


@pytest.mark.parametrize(("time_name", "dtype", "row_step"), [("t", "int16", 1), ("time", "float32", -1)])
def test_netcdf_cube_gives_masked_median_of_selected_dates(tmp_path, time_name, dtype, row_step):
    (tmp_path / "cubes").mkdir()
    make_cube(time_name, dtype).isel(y=slice(None, None, row_step)).to_netcdf(tmp_path / "cubes/a.nc", engine="scipy")
    assert np.array_equal(
        read_values(build_composite(tmp_path, "cubes/a.nc").composite), compute_numpy_median(STACK, IS_CLOUD)
    )
    result = build_composite(tmp_path, "cubes", end="2021-06-30")
    assert np.array_equal(read_values(result.composite), compute_numpy_median(STACK[:2], IS_CLOUD[:2]))
    assert [scene["date"] for scene in result.record["scenes"]] == ["2021-06-01", "2021-06-11"]


def test_netcdf_without_time_is_one_image(tmp_path):
    make_cube().isel(t=1, drop=True).drop_vars("SCL").to_netcdf(tmp_path / "a.nc", engine="scipy")
    assert np.array_equal(read_values(build_composite(tmp_path, "a.nc").composite), STACK[1])


def test_unusable_netcdf_error_names_remedy(tmp_path):
    cube = make_cube()
    cube.assign(B02=cube.B02.expand_dims(band=2)).to_netcdf(tmp_path / "bands.nc", engine="scipy")
    with pytest.raises(LulcError, match="a variable for each band"):
        build_composite(tmp_path, "bands.nc")
    cube.drop_vars("crs").drop_attrs().to_netcdf(tmp_path / "bare.nc", engine="scipy")
    with pytest.raises(LulcError, match="NetCDF file with no georeferenced variable"):
        build_composite(tmp_path, "bare.nc")


@pytest.mark.parametrize("source", ["snap/S2_20210601.dim", "snap/S2_20210601.data", "snap"])
def test_snap_product_gives_masked_bands(tmp_path, source):
    layers = dict(zip(BANDS, STACK[0], strict=True)) | {"view_zenith_B2": STACK[1, 0]}
    layers["quality_scene_classification"] = np.where(IS_CLOUD[0], CLOUD, CLEAR).astype("uint8")
    for name, layer in layers.items():
        write_raster(tmp_path / f"snap/S2_20210601.data/{name}.img", layer, [name], driver="ENVI")
    (tmp_path / "snap/S2_20210601.dim").write_text("<Dimap_Document/>")
    assert np.array_equal(read_values(build_composite(tmp_path, source).composite), STACK[0] * ~IS_CLOUD[0])


def test_stack_of_months_is_used_whole(tmp_path):
    names, values = [*DEFAULT_BANDS, *(f"{band}_1" for band in DEFAULT_BANDS)], np.tile(STACK[0], (5, 1, 1))
    write_raster(tmp_path / "a.tif", values, names)
    result = build_composite(tmp_path, "a.tif")
    assert result.record["composite"]["bands"] == names and np.array_equal(read_values(result.composite), values)


@pytest.mark.parametrize("cloud_mask", ["auto", "none"])
def test_extra_band_keeps_its_values(tmp_path, cloud_mask):
    radar = np.random.default_rng(0).uniform(-22, -8, (1, 60, 60)).astype("float32")
    write_raster(
        tmp_path / "a/20210601.tif", np.vstack([STACK[0], np.full((1, 60, 60), CLEAR, "uint16")]), [*BANDS, "SCL"]
    )
    write_raster(tmp_path / "a/20210601_radar.tif", radar, ["VV"])
    result = build_composite(tmp_path, "a", bands=[*BANDS, "VV"], cloud_mask=cloud_mask)
    assert np.array_equal(read_values(result.composite), np.vstack([STACK[0], radar]))
