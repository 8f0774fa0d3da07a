"""The layer that is written in place, against NumPy, and its recovery from damage."""

import numpy as np
import pytest
from synthetic import read_values

from gee_lulc.geo.grid import Grid
from gee_lulc.io.layer_tile_store import LayerTileStore
from gee_lulc.io.tile_store import RasterSpec

GRID = Grid.from_shape((300, 410))


def open_store(directory, dtype="uint16", nodata=0, tile_size=150):
    specs = [RasterSpec("count", ["count"], "uint8", None)]
    layer = RasterSpec("layer", ["a", "b"], dtype, nodata)
    return LayerTileStore(directory, GRID, GRID.split_windows(tile_size), specs, layer)


def write_windows(store, values, windows):
    for window in windows:
        for band_index, band in enumerate(values):
            store.write_layer_part(band_index, window, band[window.toslices()])
        store.write_tile(window, [np.zeros((window.height, window.width), "uint8")])


@pytest.mark.parametrize(
    ("dtype", "nodata", "tile_size"), [("uint16", 0, 97), ("uint16", 0, 256), ("float32", np.nan, 290)]
)
def test_parts_equal_array_and_unwritten_tile_is_nodata(tmp_path, dtype, nodata, tile_size):
    store, rng = open_store(tmp_path, dtype, nodata, tile_size), np.random.default_rng(0)
    values = rng.uniform(1, 9999, (2, *GRID.shape)).astype(dtype)
    windows = store.list_missing_windows()
    unwritten, *written = (windows[index] for index in rng.permutation(len(windows)))
    write_windows(store, values, written)
    values[:, *unwritten.toslices()] = nodata
    assert np.array_equal(read_values(store.layer_path), values, equal_nan=True)
    assert open_store(tmp_path, dtype, nodata, tile_size).list_missing_windows() == [unwritten]


@pytest.mark.parametrize(("damage", "missing_count"), [("pixel", 1), ("header", 6), ("truncated", 3), ("published", 6)])
def test_damaged_tiles_are_written_again(tmp_path, damage, missing_count):
    store, values = open_store(tmp_path), np.random.default_rng(0).integers(1, 9999, (2, *GRID.shape), "uint16")
    write_windows(store, values, store.list_missing_windows())
    content = store.layer_path.read_bytes()
    damaged = {
        "pixel": content.replace(values[0, 0, :9].tobytes(), bytes(18)),
        "header": bytes(100) + content[100:],
        "truncated": content[: -4 * 128 * 128 * 2],
    }
    store.layer_path.write_bytes(damaged.get(damage, content))
    if damage == "published":
        (tmp_path / "published.tif").hardlink_to(store.layer_path)
    resumed = open_store(tmp_path)
    windows = resumed.list_missing_windows()
    assert len(windows) == missing_count
    write_windows(resumed, values, windows)
    assert np.array_equal(read_values(resumed.layer_path), values) and resumed.layer_path.stat().st_nlink == 1
