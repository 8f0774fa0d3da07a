"""A tile store with a layer that is too large to hold for a whole tile, or to write twice."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import BinaryIO

import numpy as np
import rasterio
from deflate import crc32
from rasterio.errors import RasterioError
from rasterio.windows import Window, intersect

from .._utils.files import is_cache_file_intact, write_atomic_file, write_cache_file
from ..geo.grid import Grid
from .raster_layer import create_layer_file
from .tiff_layout import TiffImage, read_tiff_images
from .tile_store import RasterSpec, TileStore


class LayerTileStore(TileStore):
    """The layer is one uncompressed GeoTIFF, written in place. `write_tile` records the CRC-32 of the tile's parts."""

    def __init__(
        self, directory: Path, grid: Grid, windows: Iterable[Window], specs: Sequence[RasterSpec], layer: RasterSpec
    ) -> None:
        super().__init__(directory, grid, windows, specs)
        self.layer_spec, self.layer_path = layer, directory / f"{layer.name}.tif"
        self._parts: list[tuple[int, tuple[int, ...], int]] = []  # band index, window and CRC-32
        self._lock = Lock()

    def list_missing_windows(self) -> list[Window]:
        """Also create the layer's file, unless it holds a finished tile."""
        missing = set(super().list_missing_windows())
        is_private = self.layer_path.exists() and self.layer_path.stat().st_nlink == 1  # a link is a published output
        windows = [window for window in self.windows if window in missing or not (is_private and self._verify(window))]
        if len(windows) == len(self.windows):
            self._create_file()
        return windows

    def write_layer_part(self, band_index: int, window: Window, values: np.ndarray) -> None:
        """Write one band of a `window` that lies within a tile. Any thread may call this."""
        values = np.ascontiguousarray(values, self.layer_spec.dtype)
        with self._lock, self.layer_path.open("r+b") as file:
            write_blocks(file, self._image, band_index, window, values)
            self._parts.append((band_index, window.flatten(), crc32(values.data)))

    def write_tile(self, window: Window, arrays: Sequence[np.ndarray]) -> None:
        """Finish a tile, all of whose layer parts have been written."""
        with self._lock:
            parts = [part for part in self._parts if intersect(window, Window(*part[1]))]
            self._parts = [part for part in self._parts if not intersect(window, Window(*part[1]))]
        with write_cache_file(self._get_record_path(window)) as temporary_path:
            temporary_path.write_text(json.dumps(parts, default=int) + "\n")
        super().write_tile(window, arrays)

    @cached_property
    def _image(self) -> TiffImage:
        return read_tiff_images(self.layer_path)[0]

    def _create_file(self) -> None:
        with write_atomic_file(self.layer_path) as path, create_layer_file(path, self.grid, self.layer_spec):
            pass  # on closing, GDAL allocates every block, in order and filled with nodata

    def _verify(self, window: Window) -> bool:
        if not is_cache_file_intact(path := self._get_record_path(window)):
            return False
        try:
            with rasterio.open(self.layer_path) as dataset:
                return all(
                    crc32(dataset.read(band_index + 1, window=Window(*bounds)).data) == checksum
                    for band_index, bounds, checksum in json.loads(path.read_bytes().partition(b"\n")[0])
                )
        except RasterioError:
            return False

    def _get_record_path(self, window: Window) -> Path:
        return self._get_tile_path(self.layer_spec, window).with_suffix(".json")


def write_blocks(file: BinaryIO, image: TiffImage, band_index: int, window: Window, values: np.ndarray) -> None:
    """Overwrite `window` of one band of an uncompressed, tiled TIFF, with one write for each row of blocks.

    GDAL would write from its cache, and can miss a disk-full error when it closes the file.
    """
    (top, bottom), (left, right) = window.toranges()
    height, width = image.block_shape
    offsets = image.byte_ranges[band_index, :, left // width : -(-right // width), 0]
    assert (np.diff(offsets) == height * width * values.itemsize).all(), "the blocks of a row must be consecutive"
    blocks = np.empty((offsets.shape[1], height, width), values.dtype)
    strip = np.empty((height, len(blocks) * width), values.dtype)
    strip_blocks = strip.reshape(height, -1, width).swapaxes(0, 1)
    for row in range(top - top % height, bottom, height):
        start, stop = max(row, top), min(row + height, bottom)
        for index in range(len(blocks)) if stop - start < height else {0, len(blocks) - 1}:  # partly overwritten
            file.seek(offsets[row // height, index])
            file.readinto(blocks[index])  # type: ignore[attr-defined]
            strip_blocks[index] = blocks[index]
        strip[start - row : stop - row, left % width :][:, : right - left] = values[start - top : stop - top]
        blocks[:] = strip_blocks
        file.seek(offsets[row // height, 0])
        file.write(blocks.data)
