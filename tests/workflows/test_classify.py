"""Applying a saved model to other images and to labelled arrays."""

import numpy as np
import pytest
import xarray as xr
from synthetic import BANDS, SITES, make_image, make_project, make_true_map, needs_shared, read_values, write_raster

import gee_lulc
from gee_lulc import LulcError


@pytest.fixture
def model(site):
    return gee_lulc.run(make_project(site)).model


def add_cloud(image, row_count):
    image[:, :row_count] = np.array([4000, 3900, 3900, 4500])[:, None, None] + image[:, :row_count] // 5
    return image


def test_mostly_cloudy_image_is_rejected_unless_forced(site, model):
    cloudy_path = write_raster(site / "other.tif", add_cloud(make_image(1), 40), BANDS)
    with pytest.raises(LulcError, match=r"67% of .* looks like cloud"):
        gee_lulc.classify(model, cloudy_path, site / "map.tif")
    assert not (site / "map.tif").exists()
    assert np.array_equal(
        read_values(gee_lulc.classify(model, cloudy_path, site / "map.tif", force=True))[0, 40:], make_true_map()[40:]
    )


def test_partly_cloudy_image_logs_cloud_warnings(site, model, caplog):
    gee_lulc.classify(model, write_raster(site / "other.tif", add_cloud(make_image(1), 15), BANDS), site / "map.tif")
    assert "No clouds were masked" in caplog.text and "25% of" in caplog.text and "Imagery: " in caplog.text


def test_image_outside_training_distribution_is_rejected(site, model):
    with pytest.raises(LulcError, match="outside the range of the model's training samples"):
        image = make_image(1)
        image[2, 5:] += 4000
        gee_lulc.classify(model, write_raster(site / "other.tif", image, BANDS), site / "map.tif")


@needs_shared
@pytest.mark.parametrize("bands", [None, BANDS])
def test_real_cloudy_dates_are_rejected_and_clear_dates_accepted(tmp_path, bands):
    directory = SITES / "slovenia"
    project = make_project(directory, "S2_L1C_20150711.tif", "LULC.gpkg", {"bands": bands}, output=tmp_path / "out")
    model = gee_lulc.run(project).model
    for day in ("0731", "0820"):
        with pytest.raises(LulcError, match="looks like cloud"):
            gee_lulc.classify(model, directory / f"S2_L1C_2015{day}.tif", tmp_path / "map.tif")
    for day in ("0830", "0909"):
        path = gee_lulc.classify(model, directory / f"S2_L1C_2015{day}.tif", tmp_path / "map.tif")
        assert len(np.unique(read_values(path))) >= 4


def test_predict_image_matches_labelled_bands_by_name(model):
    expected = model.predict_image(make_image())
    array = xr.DataArray(make_image()[::-1], {"band": ["nir", "B04", "green", "B2"]}, ("band", "y", "x"))
    numbered_array = array.assign_coords(band=[1, 2, 3, 4]).assign_attrs(long_name=tuple(BANDS[::-1]))
    for image in (
        array,
        array.transpose("y", "x", "band"),
        array.to_dataset("band"),
        numbered_array,
        numbered_array[[2, 0, 3, 1]],
    ):
        assert np.array_equal(model.predict_image(image), expected)
    with pytest.raises(LulcError, match="needs the columns or bands B2, B3, B4, B8"):
        model.predict_image(array.assign_coords(band=["B11", "B4", "B3", "B2"]))
    filled_array = array.where(array.y > 0, 0).assign_attrs(_FillValue=0)
    assert np.array_equal(model.predict_image(filled_array)[0], np.full(60, 255))
