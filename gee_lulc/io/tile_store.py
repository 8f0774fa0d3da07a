"""Completed tiles on disk. An interrupted run resumes from them, and GDAL reads them as one VRT mosaic."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import rasterio
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.io import MemoryFile
from rasterio.windows import Window

from .._utils.files import is_cache_file_intact, write_atomic_file, write_cache_file
from .._utils.progress import track_progress
from ..geo.grid import Grid


@dataclass(frozen=True)
class RasterSpec:
    """The name, bands, dtype and nodata value of one raster."""

    name: str
    bands: Sequence[str]
    dtype: str
    nodata: float | None
    scale: float = 1  # a layer file's GDAL metadata


class TileStore:
    def __init__(self, directory: Path, grid: Grid, windows: Iterable[Window], specs: Sequence[RasterSpec]) -> None:
        self.directory, self.grid, self.windows, self.specs = directory, grid, list(windows), specs

    def list_missing_windows(self) -> list[Window]:
        return [
            window
            for window in self.windows
            if not all(is_cache_file_intact(self._get_tile_path(spec, window)) for spec in self.specs)
        ]

    def write_tiles(
        self, tiles: Iterable[tuple[Window, Sequence[np.ndarray]]], description: str, tile_count: int
    ) -> None:
        for window, arrays in track_progress(tiles, description, tile_count):
            self.write_tile(window, arrays)

    def write_tile(self, window: Window, arrays: Sequence[np.ndarray]) -> None:
        """Write one array for each entry of `specs`."""
        for spec, array in zip(self.specs, arrays, strict=True):
            profile = self.grid.crop_window(window).profile | {"count": len(spec.bands), "dtype": spec.dtype}
            # Encode in memory, because GDAL can miss a disk-full error when it closes a file, whereas Python raises it.
            with MemoryFile() as memory_file, write_cache_file(self._get_tile_path(spec, window)) as temporary_path:
                with memory_file.open(driver="GTiff", interleave="band", blockysize=64, **profile) as tile:
                    tile.write(array.reshape(-1, window.height, window.width))
                temporary_path.write_bytes(memory_file.getbuffer())

    def read_tile(self, name: str, window: Window) -> np.ndarray:
        with rasterio.open(self._get_tile_path(self._get_spec(name), window)) as dataset:
            return dataset.read()

    def write_mosaic(self, name: str) -> Path:
        """Write a VRT of the raster `name`, with nodata where there is no tile, and return its path."""
        spec, root = self._get_spec(name), make_vrt_root(self.grid)
        for band_number, description in enumerate(spec.bands, 1):
            band = SubElement(
                root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[spec.dtype]], band=str(band_number)
            )
            SubElement(band, "Description").text = description
            if spec.nodata is not None:
                SubElement(band, "NoDataValue").text = str(spec.nodata)
            for window in self.windows:
                source = SubElement(band, "SimpleSource")
                SubElement(source, "SourceFilename", relativeToVRT="1").text = self._get_tile_path(spec, window).name
                SubElement(source, "SourceBand").text = str(band_number)
                size = {"xSize": str(window.width), "ySize": str(window.height)}
                SubElement(source, "SrcRect", size, xOff="0", yOff="0")
                SubElement(source, "DstRect", size, xOff=str(window.col_off), yOff=str(window.row_off))
        with write_atomic_file(self.directory / f"{name}.vrt") as temporary_path:
            temporary_path.write_bytes(tostring(root))
        return self.directory / f"{name}.vrt"

    def _get_spec(self, name: str) -> RasterSpec:
        return next(spec for spec in self.specs if spec.name == name)

    def _get_tile_path(self, spec: RasterSpec, window: Window) -> Path:
        return self.directory / f"{spec.name}-{window.row_off}-{window.col_off}-{window.height}x{window.width}.tif"


def make_vrt_root(grid: Grid) -> Element:
    root = Element("VRTDataset", rasterXSize=str(grid.width), rasterYSize=str(grid.height))
    SubElement(root, "SRS").text = grid.crs
    SubElement(root, "GeoTransform").text = ", ".join(str(float(term)) for term in grid.transform.to_gdal())
    return root
