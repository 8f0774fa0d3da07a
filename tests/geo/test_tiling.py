"""Tiles cover a grid exactly once, and pixel mappings between grids agree with GDAL."""

import numpy as np
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio.transform import rowcol, xy

from gee_lulc.geo.grid import Grid
from gee_lulc.geo.pixel_area import sum_class_areas
from gee_lulc.geo.resampling import get_pixel_mapping

sizes, offsets = st.integers(1, 70), st.integers(-40, 40)


def make_grid(width, height, left=0, top=0, pixel_size=10):
    return Grid("EPSG:32633", Affine(pixel_size, 0, 500_000 + left, 0, -pixel_size, 5_000_000 - top), width, height)


@given(sizes, sizes, sizes, offsets, offsets)
def test_tiles_cover_each_pixel_once_and_align_with_anchor_blocks(width, height, size, left, top):
    covered = np.zeros((height, width), int)
    for window in make_grid(width, height, 10 * left, 10 * top).split_windows(size, make_grid(1, 1)):
        covered[window.toslices()] += 1
        assert (left + window.col_off) // size == (left + window.col_off + window.width - 1) // size
        assert (top + window.row_off) // size == (top + window.row_off + window.height - 1) // size
    assert (covered == 1).all()


@given(sizes, sizes, offsets, offsets, st.sampled_from([10, 20, 60]))
def test_pixel_mapping_selects_source_pixel_containing_target_centre(width, height, left, top, pixel_size):
    source, target = make_grid(20, 15, pixel_size=pixel_size), make_grid(width, height, 7 * left + 0.25, 7 * top + 0.25)
    rows, cols = np.reshape(
        rowcol(source.transform, *xy(target.transform, *np.indices(target.shape).reshape(2, -1))), (2, height, width)
    )
    expected = np.where((rows >= 0) & (rows < 15) & (cols >= 0) & (cols < 20), rows * 20 + cols, -1)
    mapping, values = get_pixel_mapping(source, target), np.ma.arange(300).reshape(15, 20)
    assert (
        expected == (mapping.resample_masked_array(values[mapping.window.toslices()]).filled(-1) if mapping else -1)
    ).all()


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 5), st.integers(-70, 70))
def test_run_length_class_areas_equal_per_pixel_sums(width, height, class_count, latitude):
    tile = Grid("EPSG:4326", Affine(0.001, 0, 10, 0, -0.001, latitude), width, height)
    codes = np.random.default_rng(width).integers(class_count, size=tile.shape, dtype="uint8")
    exact = tile.compute_pixel_areas(*np.indices(tile.shape).reshape(2, -1)) / 1e4
    expected = [np.bincount(codes.ravel(), weights, 6) for weights in (None, exact)]
    np.testing.assert_allclose(sum_class_areas(codes, tile, 6), expected, rtol=1e-6)
