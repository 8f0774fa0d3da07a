"""A layer backed by a local GeoTIFF or VRT."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import SubElement, tostring

import numpy as np
import rasterio
from rasterio.errors import RasterioError
from rasterio.windows import Window

from .. import __version__
from ..core.layer import Layer
from ..geo.grid import Grid
from .cog import CREATOR_TAG, make_write_error
from .tile_store import RasterSpec, make_vrt_root

_BLOCK_SIZE = 128


@dataclass(frozen=True, eq=False)
class RasterLayer(Layer):
    path: Path

    def read_windows(self, windows: Iterable[Window]) -> Iterator[np.ndarray]:
        with rasterio.open(self.path) as dataset:
            for window in windows:
                yield dataset.read(window=window)

    def read_overview(self, grid: Grid, band_indices: Sequence[int]) -> np.ma.MaskedArray:
        """Return these bands on `grid`, which is the layer's grid at a coarser resolution."""
        with rasterio.open(self.path) as dataset:
            values = dataset.read([index + 1 for index in band_indices], out_shape=(len(band_indices), *grid.shape))
        return np.ma.MaskedArray(values, np.isnan(values) if values.dtype.kind == "f" else values == self.nodata)


@contextmanager
def create_layer_file(path: Path, grid: Grid, spec: RasterSpec) -> Iterator[Any]:
    """Yield a GeoTIFF to write to. It is uncompressed, as deflating many bands takes longer than the rest of a run."""
    profile = grid.profile | {
        "count": len(spec.bands),
        "dtype": spec.dtype,
        "nodata": spec.nodata,
        "interleave": "band",
    }
    profile |= {"tiled": True, "blockxsize": _BLOCK_SIZE, "blockysize": _BLOCK_SIZE, "bigtiff": "if_safer"}
    path.parent.mkdir(exist_ok=True)
    try:
        with rasterio.open(path, "w", "GTiff", **profile) as dataset:
            dataset.descriptions = spec.bands
            if spec.scale != 1:
                dataset.scales = [spec.scale] * len(spec.bands)
            dataset.update_tags(**{CREATOR_TAG: __version__})
            yield dataset
        # GDAL can miss a failure on closing.
        if path.stat().st_size < np.dtype(spec.dtype).itemsize * len(spec.bands) * grid.width * grid.height:
            raise RasterioError("it is incomplete")
    except RasterioError as error:
        raise make_write_error(path, error) from error


def write_stack_vrt(layers: Sequence[RasterLayer], path: Path, tags: Mapping[str, object]) -> None:
    """Write a float32 VRT of the bands of `layers`, whose paths are relative to it, with NaN for no data."""
    root = make_vrt_root(layers[0].grid)
    metadata = SubElement(root, "Metadata")
    for key, value in tags.items():
        SubElement(metadata, "MDI", key=key).text = str(value)
    sources = [(layer, number, spec) for layer in layers for number, spec in enumerate(layer.bands, 1)]
    for band_number, (layer, source_number, spec) in enumerate(sources, 1):
        band = SubElement(root, "VRTRasterBand", dataType="Float32", band=str(band_number))
        SubElement(band, "Description").text = spec.name
        SubElement(band, "NoDataValue").text = "nan"
        source = SubElement(band, "ComplexSource")
        SubElement(source, "SourceFilename", relativeToVRT="1").text = layer.path.as_posix()
        SubElement(source, "SourceBand").text = str(source_number)
        SubElement(source, "NODATA").text = str(layer.nodata)
    path.write_bytes(tostring(root))
