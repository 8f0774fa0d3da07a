"""Where a TIFF stores its blocks, as parsed by tifffile, and a fast decoder for the commonest kind of block."""

import logging
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from deflate import zlib_decompress
from rasterio.windows import Window

_DEFLATE_CODES = (8, 32946)
_UNCOMPRESSED, _NO_PREDICTOR, _HORIZONTAL_PREDICTOR = 1, 1, 2
_BLOCK_POSITION_TAGS = (273, 279, 324, 325)  # the offsets and byte counts of strips and tiles
_MAX_IMAGES = 64  # overviews and masks

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it warns about tags that only GDAL interprets


@dataclass(frozen=True, eq=False)
class TiffImage:
    """One image of a TIFF: the full resolution, an overview, or the mask of either."""

    shape: tuple[int, int]
    block_shape: tuple[int, int]
    byte_ranges: np.ndarray  # (planes, block rows, block columns, 2); empty for a block that a sparse file omits
    is_compressed: bool
    is_differenced: bool
    deflated_dtype: str | None  # the type of its values, if `decode_block` supports it

    @classmethod
    def from_page(cls, page: Any) -> "TiffImage":
        shape = page.imagelength, page.imagewidth
        block_shape = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
        block_counts = [-(-length // block_length) for length, block_length in zip(shape, block_shape, strict=True)]
        starts = np.array(page.dataoffsets, np.int64)
        byte_ranges = np.stack([starts, starts + page.databytecounts], -1).reshape(-1, *block_counts, 2)
        is_supported = (
            page.is_tiled
            and page.compression in _DEFLATE_CODES
            and page.predictor in (_NO_PREDICTOR, _HORIZONTAL_PREDICTOR)
            and (page.samplesperpixel, page.sampleformat, page.fillorder, page.parent.byteorder) == (1, 1, 1, "<")
            and page.bitspersample in (8, 16)
        )
        is_compressed, is_differenced = page.compression != _UNCOMPRESSED, page.predictor == _HORIZONTAL_PREDICTOR
        dtype = f"uint{page.bitspersample}" if is_supported else None
        return cls(shape, block_shape, byte_ranges, is_compressed, is_differenced, dtype)

    def split_window(self, window: Window) -> list[Window]:
        """Return the part of `window` in each block that it intersects."""
        (top, bottom), (left, right) = window.toranges()
        height, width = self.block_shape
        return [
            Window.from_slices((max(row, top), min(row + height, bottom)), (max(col, left), min(col + width, right)))
            for row in range(top - top % height, bottom, height)
            for col in range(left - left % width, right, width)
        ]

    def list_byte_ranges(self, windows: Iterable[Window], bands: Sequence[int]) -> list[tuple[int, int]]:
        """Return the byte ranges of the blocks that hold `windows` of the bands with these numbers."""
        planes = self.byte_ranges[[band - 1 for band in bands]] if len(self.byte_ranges) > 1 else self.byte_ranges
        (height, width), byte_ranges = self.block_shape, []
        for (top, bottom), (left, right) in (window.toranges() for window in windows):
            blocks = planes[:, top // height : -(-bottom // height), left // width : -(-right // width)]
            byte_ranges += [(start, stop) for start, stop in blocks.reshape(-1, 2).tolist() if stop > start]
        return byte_ranges

    def decode_block(self, data: bytes | memoryview, part: Window, values: np.ndarray, origin: Window) -> None:
        """Decode `part`, which lies in the block `data`, into the array `values` of the window `origin`.

        This takes half of GDAL's time, which restores and copies the whole block and its padding.
        """
        height, width = self.block_shape
        block = np.frombuffer(zlib_decompress(data, height * width * values.itemsize), values.dtype).reshape(-1, width)
        row, col = part.row_off % height, part.col_off % width
        rows = block[row : row + part.height].reshape(part.height, width)  # raises if the block is too short
        top, left = part.row_off - origin.row_off, part.col_off - origin.col_off
        if self.is_differenced:
            from .predictor_kernel import write_running_sums  # Numba is slow to import

            write_running_sums(rows, col, part.width, values, top, left)
        else:
            values[top : top + part.height, left : left + part.width] = rows[:, col : col + part.width]


def read_tiff_images(file: Any, on_metadata: Callable[[bytes], None] | None = None) -> list[TiffImage]:
    """Return the images of a path or file object, full resolution first. Raises `ValueError` if it is no valid TIFF.

    With `on_metadata`, every tag is read, and each that does not locate blocks is passed to it.
    """
    import tifffile

    try:
        with tifffile.TiffFile(file, is_ome=False, is_scanimage=False) as tiff:
            pages: list[Any] = list(islice(tiff.pages, _MAX_IMAGES))
            for tag in [tag for page in pages if on_metadata for tag in page.tags]:
                tiff.filehandle.seek(tag.valueoffset)
                value = tiff.filehandle.read(tag.valuebytecount)
                if on_metadata and tag.code not in _BLOCK_POSITION_TAGS:
                    on_metadata(f"{tiff.byteorder}{tag.code} {tag.dtype} {tag.count}".encode() + value)
            return [TiffImage.from_page(page) for page in pages]
    except (ArithmeticError, LookupError, TypeError, struct.error) as error:  # how damaged tags surface
        raise ValueError(f"invalid TIFF tags: {error}") from None
