"""Layers, against NumPy's padding and slicing."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gee_lulc.core.bands import BandSpec
from gee_lulc.core.layer import ArrayLayer
from gee_lulc.geo.grid import Grid

BANDS = BandSpec("red", quantity="reflectance", scale=0.5), BandSpec("height", offset=100)
VALUES = np.random.default_rng(0).integers(9, size=(2, 530, 21))
LAYER = ArrayLayer(Grid.from_shape(VALUES.shape[1:]), BANDS, 0, VALUES)


@given(st.integers(8, 600), st.integers(0, 30))
def test_padded_windows_match_padded_array(size, margin):
    padded, windows = np.pad(VALUES, [(0, 0), (margin, margin), (margin, margin)]), LAYER.grid.split_windows(size)
    for window, (values, valid) in zip(windows, LAYER.read_padded_windows(windows, margin), strict=True):
        expected = padded[:, *(slice(start, stop + 2 * margin) for start, stop in window.toranges())]
        assert np.array_equal(values, expected) and np.array_equal(valid, expected.all(axis=0))


@given(st.integers(0, 100), st.integers(1, 8), st.integers(1, 50))
def test_patches_are_centred_on_pixels(seed, size, batch_size):
    rows, columns = np.random.default_rng(seed).integers(VALUES.shape[1:], size=(40, 2)).T
    padded, patches = np.pad(VALUES, [(0, 0), (size // 2, size), (size // 2, size)]), {}
    for indices, values, _ in LAYER.read_patches(rows, columns, size, batch_size=batch_size):
        patches |= dict(zip(indices.tolist(), values.swapaxes(0, 1), strict=True))
    for index, (row, column) in enumerate(zip(rows, columns, strict=True)):
        assert np.array_equal(patches[index], padded[:, row : row + size, column : column + size])


def test_only_optical_bands_are_converted():
    ((values, _),) = LAYER.read_padded_windows(
        LAYER.grid.split_windows(600), 0, (BandSpec("height"), BandSpec("red", quantity="reflectance"))
    )
    assert np.array_equal(values, [VALUES[1], VALUES[0] / 2])
