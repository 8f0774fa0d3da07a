"""The composite is rebuilt when any file that GDAL reads for it changes."""

import os
import zipfile

import numpy as np
import pytest
import rasterio
from synthetic import BANDS, NORTH, SIZE, WEST, make_image, make_project, read_values, write_item, write_raster

import gee_lulc


def write_vrt(path, source, mask_source=None):
    def format_source(name, band):
        filename = f'<SourceFilename relativeToVRT="1">{name}</SourceFilename>'
        return f"<SimpleSource>{filename}<SourceBand>{band}</SourceBand></SimpleSource>"

    bands = "".join(
        f'<VRTRasterBand dataType="UInt16" band="{band}">{format_source(source, band)}</VRTRasterBand>'
        for band in range(1, 5)
    )
    if mask_source:
        bands += f'<MaskBand><VRTRasterBand dataType="Byte">{format_source(mask_source, 1)}</VRTRasterBand></MaskBand>'
    path.write_text(
        f'<VRTDataset rasterXSize="{SIZE}" rasterYSize="{SIZE}"><SRS>EPSG:32633</SRS>'
        f"<GeoTransform>{WEST},10,0,{NORTH},0,-10</GeoTransform>{bands}</VRTDataset>"
    )


def assert_invalidates_composite(settings, modify_files):
    gee_lulc.composite(settings)
    assert gee_lulc.composite(settings).reused
    modify_files()
    result = gee_lulc.composite(settings)
    assert not result.reused
    return result


def test_nested_vrt_source_change_invalidates_composite(tmp_path):
    write_raster(tmp_path / "data/image.tif", make_image(1))
    write_vrt(tmp_path / "data/inner.vrt", "image.tif")
    write_vrt(tmp_path / "outer.vrt", "data/inner.vrt")
    settings = make_project(tmp_path, "outer.vrt")
    result = assert_invalidates_composite(settings, lambda: write_raster(tmp_path / "data/image.tif", make_image(2)))
    assert np.array_equal(read_values(result.composite), make_image(2))
    assert_invalidates_composite(settings, lambda: (tmp_path / "data/image.tif.aux.xml").write_text("<PAMDataset/>"))


def test_vrt_zipped_or_mask_source_change_invalidates_composite(tmp_path):
    def write_archive(seed):
        with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
            archive.write(write_raster(tmp_path / "temporary.tif", make_image(seed)), "image.tif")

    write_archive(1)
    mask = write_raster(tmp_path / "mask.tif", np.full((SIZE, SIZE), 255, "uint8"))
    write_vrt(tmp_path / "stack.vrt", f"/vsizip/{tmp_path}/data.zip/image.tif", mask.name)
    assert_invalidates_composite(make_project(tmp_path, "stack.vrt"), lambda: write_archive(2))
    assert_invalidates_composite(
        make_project(tmp_path, "stack.vrt"), lambda: write_raster(mask, 255 * np.tri(SIZE, dtype="uint8"))
    )


@pytest.mark.parametrize("sidecar", ["image.tif.aux.xml", "image.tif.msk", "image.tif.ovr", "image.tfw"])
def test_sidecar_change_invalidates_composite(tmp_path, sidecar):
    path = write_raster(tmp_path / "image.tif", make_image(), BANDS, profile="BASELINE", tfw="YES")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK="NO", TIFF_USE_OVR="YES"), rasterio.open(path, "r+") as dataset:
        dataset.write_mask(True)
        dataset.build_overviews([2])
    if sidecar == "image.tfw":  # GDAL reads it only if the .aux.xml has no transform
        (tmp_path / "image.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:32633</SRS></PAMDataset>")
    assert_invalidates_composite(make_project(tmp_path), lambda: os.utime(tmp_path / sidecar, (0, 0)))


def test_catalogue_asset_sidecar_change_invalidates_composite(tmp_path):
    write_item(tmp_path / "in", "a", "2021-06-01", make_image())
    sidecar = tmp_path / "in/a/red.tif.aux.xml"
    assert_invalidates_composite(make_project(tmp_path, "in"), lambda: sidecar.write_text("<PAMDataset/>"))
    assert_invalidates_composite(make_project(tmp_path, "in"), sidecar.unlink)


def test_unrelated_file_with_same_stem_does_not_invalidate_composite(tmp_path):
    write_raster(tmp_path / "image.tif", make_image(), BANDS)
    gee_lulc.composite(make_project(tmp_path))
    (tmp_path / "image.qml").write_text("<qgis/>")
    assert gee_lulc.composite(make_project(tmp_path)).reused
