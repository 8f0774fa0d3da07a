"""Open a remote raster with GDAL, from bytes that the block cache supplies. GDAL itself makes no request."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

import rasterio
from rasterio.io import MemoryFile

from .._utils.urls import redact_secrets
from .remote_file import PAGE_SIZE, ByteRange, RemoteFile
from .tiff_layout import TiffImage, read_tiff_images

_CHUNK_SIZE = 1 << 20


@dataclass(frozen=True, eq=False)
class RemoteRaster:
    file: RemoteFile
    metadata_ranges: list[ByteRange]
    images: list[TiffImage]  # empty for JPEG 2000, which has no index of its blocks, and is downloaded whole
    metadata_key: str  # equal for files that differ only in their pixels, as a tile's dates do

    @classmethod
    def open(cls, url: str) -> "RemoteRaster":
        """Read the metadata. Raises `ValueError` if it is not valid."""
        file = RemoteFile.open(url)
        if redact_secrets(url).lower().endswith(".jp2"):
            return cls(file, [(0, min(_CHUNK_SIZE, file.size)), file.get_page(file.size - 1)], [], file.version)
        reader, digest = PageReader(file), hashlib.sha256()
        if not (images := read_tiff_images(reader, digest.update)):
            raise ValueError("the TIFF has no image")
        if not (file.validator or images[0].is_compressed):  # nothing would reveal that its pixels have changed
            file = replace(file, version=uuid4().hex)
        return cls(file, list(reader.pages), images, digest.hexdigest())

    def list_chunk_ranges(self) -> list[ByteRange]:
        return [(start, min(start + _CHUNK_SIZE, self.file.size)) for start in range(0, self.file.size, _CHUNK_SIZE)]

    @contextmanager
    def open_dataset(self, pixel_ranges: Iterable[ByteRange], **options: Any) -> Iterator[Any]:
        """Yield a dataset that has the metadata and `pixel_ranges`. Reading any other block raises an error."""
        ranges = list(dict.fromkeys([*self.metadata_ranges, *pixel_ranges]))
        with MemoryFile() as content:
            regions = []
            for (start, stop), data in zip(ranges, self.file.read_ranges(ranges), strict=True):
                regions.append(_format_region(content.name, content.tell(), start, stop))
                content.write(bytes(data))
            # The first region that holds an offset is used. Without this last one, a gap would read as zeros.
            regions.append(_format_region(f"{content.name}.absent", 0, 0, self.file.size))
            index = f"<VSISparseFile><Length>{self.file.size}</Length>{''.join(regions)}</VSISparseFile>"
            # The driver is explicit, because with auto-detection GDAL would follow a remote VRT to local files.
            driver = "GTiff" if self.images else "JP2OpenJPEG"
            with (
                MemoryFile(index.encode(), ext=".xml") as sparse_file,
                rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"),
                rasterio.open(f"/vsisparse/{sparse_file.name}", driver=driver, **options) as dataset,
            ):
                yield dataset


def _format_region(source: str, source_offset: int, start: int, stop: int) -> str:
    return (
        f'<SubfileRegion><Filename relative="0">{source}</Filename><SourceOffset>{source_offset}</SourceOffset>'
        f"<DestinationOffset>{start}</DestinationOffset><RegionLength>{stop - start}</RegionLength></SubfileRegion>"
    )


class PageReader(io.RawIOBase):
    """A file object that records which pages of a remote file were read."""

    def __init__(self, file: RemoteFile) -> None:
        self.file, self.position, self.pages = file, 0, dict[ByteRange, memoryview]()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self.position
        stop = max(start, min(start + len(target), self.file.size))
        pages = [self.file.get_page(offset) for offset in range(start - start % PAGE_SIZE, stop, PAGE_SIZE)]
        if unread_pages := [page for page in pages if page not in self.pages]:
            self.pages |= zip(unread_pages, self.file.read_ranges(unread_pages), strict=True)
        data = b"".join(self.pages[page][max(start - page[0], 0) : stop - page[0]] for page in pages)
        target[: len(data)], self.position = data, stop
        return len(data)
