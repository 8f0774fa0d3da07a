"""Read rasters onto any grid by nearest neighbour, and list the remote blocks that a read needs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.windows import Window

from .._utils.files import read_file_ranges
from .._utils.parallel import open_thread_pool
from .._utils.urls import is_url
from ..errors import UnreadableFileError
from ..geo.grid import Grid
from ..geo.resampling import get_pixel_mapping
from .http import MAX_CONNECTIONS
from .nodata import read_masked
from .raster_header import RasterHeader, call_on_dataset, find_image, open_remote, read_level_header, retry_read
from .remote_file import FileRange

CACHE_BYTES = 96 << 20
_ALPHA_SAMPLE_SIZE = 256
_STRIPE_PIXELS = 16_000_000


def limit_gdal_cache() -> rasterio.Env:
    """Return an environment that limits GDAL's block cache, whose default is 5% of physical memory."""
    return rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES)


def read_header(href: str) -> RasterHeader:
    return read_headers([href])[href]


def read_headers(
    hrefs: Iterable[str], max_pixel_metres: float = 0, errors: dict[str, UnreadableFileError] | None = None
) -> dict[str, RasterHeader]:
    """Return each raster's header: of its coarsest overview with pixels of up to `max_pixel_metres`, if it has one.

    If `errors` is given, it collects the unreadable files, which otherwise raise.
    """
    headers, parsed = {}, dict[str, RasterHeader]()  # the latter by metadata key, as parsing takes most of the time
    with open_thread_pool(MAX_CONNECTIONS) as pool:
        downloads = {href: is_url(href) and pool.submit(open_remote, href) for href in dict.fromkeys(hrefs)}
        for href, download in downloads.items():  # on this thread, as GDAL takes 15 ms to set up each new one
            try:
                remote = download.result() if download else None
                if (key := remote.metadata_key if remote else href) not in parsed:
                    parsed[key] = read_level_header(href, remote, max_pixel_metres)
                image = find_image(remote.images, parsed[key].grid) if remote else parsed[key].image
                headers[href] = _verify_alpha_band(replace(parsed[key], href=href, remote=remote, image=image))
            except UnreadableFileError as error:
                if errors is None:
                    raise
                errors[href] = error
    return headers


def read_resampled(
    header: RasterHeader, bands: Sequence[int], target: Grid, is_needed: np.ndarray | None = None
) -> np.ma.MaskedArray | None:
    """Return `bands` resampled to `target` with nodata masked, or None if the raster does not overlap `target`.

    With the mask `is_needed`, blocks that hold no needed pixel may be skipped, and their pixels are then 0.
    """
    mapping, parts = get_pixel_mapping(header.grid, target), list_needed_parts(header, target, is_needed)
    if not (mapping and parts):
        return None
    return mapping.resample_masked_array(read_window(header, bands, mapping.window, parts))


def read_window(
    header: RasterHeader, bands: Sequence[int], window: Window, parts: list[Window] | None = None
) -> np.ma.MaskedArray:
    """Return `bands` with nodata masked. If `parts` of `window` are given, the rest may be 0."""
    parts = parts or (header.image.split_window(window) if header.image and header.is_decodable else [window])

    def read_parts(dataset: Any) -> np.ma.MaskedArray:
        if not header.remote or sum(part.width * part.height for part in parts) == window.width * window.height:
            return read_masked(dataset, bands, header.alpha_band, window=window)
        values = np.ma.zeros((len(bands), window.height, window.width), header.dtype)
        for part in parts:
            top, left = part.row_off - window.row_off, part.col_off - window.col_off
            part_values = read_masked(dataset, bands, header.alpha_band, window=part)
            values[:, top : top + part.height, left : left + part.width] = part_values
        return values

    def read_values() -> np.ma.MaskedArray:
        if header.is_decodable:
            return np.ma.MaskedArray(_decode_parts(header, window, parts)[None])
        ranges = [byte_range for _, byte_range in list_window_ranges(header, bands, parts)]
        return call_on_dataset(header.href, header.remote, read_parts, ranges, header.overview_level)

    return retry_read(header.href, read_values)


def read_decimated(header: RasterHeader, band: int, max_size: int) -> np.ma.MaskedArray:
    """Return a whole band with at most `max_size` pixels a side, from an overview if the file has one."""
    grid = header.grid.limit_size(max_size)
    source = replace(read_level_header(header.href, header.remote, grid.pixel_metres), alpha_band=0)
    row_count = max(1, _STRIPE_PIXELS * grid.height // (source.grid.width * source.grid.height))
    stripes = map(grid.crop_window, grid.split_windows(grid.width, rows=row_count))
    return np.ma.concatenate([read_resampled(source, [band], stripe) for stripe in stripes], axis=1)[0]


def list_needed_parts(header: RasterHeader, target: Grid, is_needed: np.ndarray | None = None) -> list[Window]:
    """Return the part under `target` of each block that supplies a needed pixel."""
    if not (mapping := get_pixel_mapping(header.grid, target)):
        return []
    has_block_reads = header.remote or header.is_decodable
    parts = header.image.split_window(mapping.window) if header.image and has_block_reads else [mapping.window]
    return parts if is_needed is None else mapping.select_source_windows(parts, is_needed)


def list_window_ranges(header: RasterHeader, bands: Sequence[int], windows: list[Window]) -> list[FileRange]:
    """Return the blocks of a remote file that hold `windows` of `bands`, with those of its alpha band and mask."""
    if not ((remote := header.remote) and windows):
        return []
    bands = [*bands, header.alpha_band] if header.alpha_band else bands
    images = [image for image in remote.images if image.shape == header.grid.shape]
    ranges = [byte_range for image in images for byte_range in image.list_byte_ranges(windows, bands)]
    return [(remote.file, byte_range) for byte_range in (ranges if images else remote.list_chunk_ranges())]


def _verify_alpha_band(header: RasterHeader) -> RasterHeader:
    if header.alpha_band:
        # GDAL tags the fourth band of an 8-bit GeoTIFF as alpha by default, even if it is near infrared.
        sample = read_decimated(header, header.alpha_band, _ALPHA_SAMPLE_SIZE).data
        visible = sample[sample > 0]
        if visible.size and np.mean(visible == visible.max()) <= 0.5:
            return replace(header, alpha_band=0)
    return header


def _decode_parts(header: RasterHeader, window: Window, parts: list[Window]) -> np.ndarray:
    assert header.image
    values = np.zeros((window.height, window.width), header.dtype)
    ranges = {part: byte_range for part in parts for byte_range in header.image.list_byte_ranges([part], [1])}
    read_ranges: Any = header.remote.file.read_ranges if header.remote else partial(read_file_ranges, Path(header.href))
    for part, data in zip(ranges, read_ranges(list(ranges.values())), strict=True):
        header.image.decode_block(data, part, values, window)
    return values
