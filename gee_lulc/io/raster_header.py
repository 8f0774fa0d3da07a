"""Open a raster with GDAL, on disk or over HTTP, and describe it."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import rasterio
from deflate import DeflateError
from rasterio.enums import ColorInterp, Compression, Interleaving, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from .._utils.urls import is_url, make_unreadable_error, redact_secrets
from ..errors import UnreadableFileError
from ..geo.grid import Grid
from .block_cache import get_block_cache
from .nodata import get_declared_alpha_band
from .remote_file import ByteRange, get_cache_group
from .remote_raster import RemoteRaster
from .tiff_layout import TiffImage, read_tiff_images

T = TypeVar("T")
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module="rasterio")  # `_parse_header` raises instead


@dataclass(frozen=True)
class RasterHeader:
    href: str = field(repr=False)  # it may hold secrets
    grid: Grid
    dtype: str
    nodata: float | None
    descriptions: tuple[str | None, ...]
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    tags: dict[str, str]
    alpha_band: int = 0  # the number of the band whose zeros mask the others, or 0 if there is none
    rgb_bands: tuple[int, ...] = ()  # the numbers of the bands tagged red, green and blue, if all three exist
    remote: RemoteRaster | None = None
    overview_level: int | None = None  # of the overview that `grid` describes
    image: TiffImage | None = None  # of `grid`; known for every remote TIFF
    is_decodable: bool = False  # `image.decode_block` gives what GDAL would
    is_striped: bool = False  # its blocks are as wide as the raster
    is_interleaved: bool = False  # each block holds all bands


def read_raster(href: str, callback: Callable[[Any], T]) -> T:
    """Return `callback(dataset)` for the open raster. The dataset of a URL has metadata, but no pixels."""
    remote = open_remote(href) if is_url(href) else None
    return retry_read(href, lambda: call_on_dataset(href, remote, callback))


def read_level_header(href: str, remote: RemoteRaster | None, max_pixel_metres: float) -> RasterHeader:
    parse_header = partial(_parse_header, href=href, remote=remote, max_pixel_metres=max_pixel_metres)
    return retry_read(href, lambda: call_on_dataset(href, remote, parse_header))


def open_remote(href: str) -> RemoteRaster:
    return retry_read(href, lambda: RemoteRaster.open(href))


def find_image(images: list[TiffImage], grid: Grid) -> TiffImage | None:
    return next((image for image in images if image.shape == grid.shape), None)


def call_on_dataset(
    href: str,
    remote: RemoteRaster | None,
    callback: Callable[[Any], T],
    pixel_ranges: Sequence[ByteRange] = (),
    overview_level: int | None = None,
) -> T:
    options = {} if overview_level is None else {"overview_level": overview_level}
    with remote.open_dataset(pixel_ranges, **options) if remote else rasterio.open(href, **options) as dataset:
        return callback(dataset)


def retry_read(href: str, read: Callable[[], T]) -> T:
    """Return `read()`. A remote file gets a second attempt, without its cached blocks if it can't be decoded."""
    for is_last_attempt in (False, True):
        try:
            return read()
        except UnreadableFileError:
            if is_last_attempt or not is_url(href):
                raise
        except (RasterioError, DeflateError, ValueError, OSError) as error:
            if not is_url(href):
                raise make_unreadable_error(href, str(error.__cause__ or error).strip(". ")) from None
            get_block_cache().delete_group(get_cache_group(href))
    raise make_unreadable_error(href, "it is corrupt, or not a GeoTIFF")


def _parse_header(dataset: Any, href: str, remote: RemoteRaster | None, max_pixel_metres: float) -> RasterHeader:
    if dataset.crs is None or dataset.transform.is_identity:
        raise UnreadableFileError(
            f"{redact_secrets(href)} is not georeferenced. Download it as a GeoTIFF with a CRS, not as a picture.", href
        )
    grid, colours = Grid.from_dataset(dataset), dataset.colorinterp
    factors = dataset.overviews(1) if max_pixel_metres else []
    levels = [level for level, factor in enumerate(factors) if factor * grid.pixel_metres <= 1.01 * max_pixel_metres]
    if levels:
        grid = call_on_dataset(href, remote, Grid.from_dataset, overview_level=levels[-1])
    has_plain_values = (
        dataset.count == 1 and not dataset.nodata and MaskFlags.per_dataset not in dataset.mask_flag_enums[0]
    )
    images = remote.images if remote else []
    is_deflated_tiff = dataset.driver == "GTiff" and has_plain_values and dataset.compression == Compression.deflate
    if is_deflated_tiff and not remote and Path(href).is_file():
        with suppress(ValueError):  # GDAL has opened it, and can read it
            images = read_tiff_images(href)
    image = find_image(images, grid)
    return RasterHeader(
        href,
        grid,
        dataset.dtypes[0],
        dataset.nodata,
        dataset.descriptions,
        dataset.scales,
        dataset.offsets,
        dataset.tags(),
        get_declared_alpha_band(dataset),
        tuple(colours.index(colour) + 1 for colour in _RGB) if set(_RGB) <= set(colours) else (),
        remote,
        levels[-1] if levels else None,
        image,
        bool(has_plain_values and image and image.deflated_dtype == dataset.dtypes[0]),
        dataset.block_shapes[0][1] == dataset.width,
        dataset.interleaving == Interleaving.pixel,
    )
