"""Read byte ranges of a remote file through the block cache, and download planned ranges in the background."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from .._utils.parallel import open_thread_pool, sleep_unless_cancelled
from .._utils.urls import make_unreadable_error
from ..errors import UnreadableFileError
from .block_cache import get_block_cache
from .http import TransientError, record_success, retry_request, send_request
from .url_signing import sign_url

ByteRange = tuple[int, int]  # start and stop
PAGE_SIZE = 16_384  # metadata is read in aligned pages; the first holds the whole header of a Sentinel-2 COG
_PROBE_SIZE = 2048
_CHUNK_SIZE = 131_072  # between reports of progress, and checks for cancellation
_MAX_GAP_BYTES = 4096
_MAX_REQUEST_BYTES = 4_000_000  # one connection is slow, so longer runs of blocks are split
_DOWNLOAD_CONNECTIONS = 32  # more would share the same bandwidth, and delay the first blocks

_pending: dict[str, Future[Any]] = {}  # the request that will deliver each cache entry


@dataclass(frozen=True)
class RemoteFile:
    url: str = field(repr=False)  # it may hold secrets
    size: int
    validator: str  # the ETag or Last-Modified header, or ""
    group: str  # of its cache entries
    version: str  # changes with the file, so that stale entries are never read

    @classmethod
    def open(cls, url: str) -> "RemoteFile":
        """Identify the file's current version with one request, which is smaller if the file has been cached."""
        cache, group = get_block_cache(), get_cache_group(url)
        stop = _PROBE_SIZE if cache.has_group(group) else PAGE_SIZE

        def read_start() -> tuple[bytes, int, str]:
            with _request_range(url, 0, stop) as response:
                if not (size := _parse_file_size(response, 0)):
                    raise make_unreadable_error(url, "the server does not support range requests")
                return _read_exactly(response, min(stop, size)), size, _get_validator(response)

        start, size, validator = retry_request(url, read_start)
        version = hashlib.sha256(f"{size} {validator} ".encode() + start[:_PROBE_SIZE]).hexdigest()[:16]
        file = cls(url, size, validator, group, version)
        if len(start) == file.get_page(0)[1]:
            cache.write_entry(file.get_cache_key(file.get_page(0)), start)
        return file

    def get_page(self, offset: int) -> ByteRange:
        start = offset - offset % PAGE_SIZE
        return start, min(start + PAGE_SIZE, self.size)

    def get_stored_range(self, byte_range: ByteRange) -> ByteRange:
        """Return the range of the cache entry that holds `byte_range`. A small file's blocks are in its first page."""
        return self.get_page(0) if byte_range[1] <= self.get_page(0)[1] else byte_range

    def get_cache_key(self, stored_range: ByteRange) -> str:
        return f"{self.group}/{self.version}-{stored_range[0]}-{stored_range[1]}"

    def read_ranges(self, ranges: list[ByteRange]) -> list[memoryview]:
        """Return the bytes of `ranges`. Those that are neither cached nor on their way are requested concurrently."""
        with Download((self, byte_range) for byte_range in ranges).run_in_background() if ranges[1:] else nullcontext():
            return list(map(self._read_range, ranges))

    def _read_range(self, byte_range: ByteRange) -> memoryview:
        stored_range = self.get_stored_range(byte_range)
        if request := _pending.get(key := self.get_cache_key(stored_range)):
            with suppress(CancelledError, UnreadableFileError):  # a fault counts as lasting only if it recurs below
                request.result()
        if (data := get_block_cache().read_entry(key)) is None:
            data = memoryview(self.fetch_ranges([stored_range]))
        return data[byte_range[0] - stored_range[0] : byte_range[1] - stored_range[0]]

    def fetch_ranges(self, ranges: list[ByteRange], on_receive: Callable[[int], None] | None = None) -> bytes:
        """Download the sorted, neighbouring `ranges` to the cache in one request, and return the last one's bytes.

        A retry requests only the rest. `on_receive` gets the size of each chunk.
        """
        if ranges[-1][1] > self.size:
            raise make_unreadable_error(self.url, "the file is truncated")
        remaining, cache = list(ranges), get_block_cache()

        def stream_ranges() -> bytes:
            offset = remaining[0][0]
            with _request_range(self.url, offset, remaining[-1][1]) as response:
                if not (size := _parse_file_size(response, offset)):  # such as the error page of a proxy
                    raise TransientError("not a range response")
                if (size, _get_validator(response)) != (self.size, self.validator):
                    raise make_unreadable_error(self.url, "it changed on the server during the download")
                while remaining:
                    start, stop = remaining[0]
                    _read_exactly(response, start - offset)
                    data = _read_exactly(response, stop - start, on_receive)
                    cache.write_entry(self.get_cache_key(remaining.pop(0)), data)
                    record_success(self.url)
                    offset = stop
            return data

        return retry_request(self.url, stream_ranges)


FileRange = tuple[RemoteFile, ByteRange]


def get_cache_group(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:32]


class Download:
    """The uncached part of `ranges`, merged into requests that are ordered by first use."""

    def __init__(self, ranges: Iterable[FileRange]) -> None:
        stored = dict.fromkeys((file, file.get_stored_range(byte_range)) for file, byte_range in ranges)
        self.needed_bytes = sum(stop - start for _, (start, stop) in stored)
        missing = [
            (file.get_cache_key((0, 0)), byte_range, priority, file)
            for priority, (file, byte_range) in enumerate(stored)
            if (key := file.get_cache_key(byte_range)) not in _pending and not get_block_cache().touch_entry(key)
        ]
        self.missing_bytes = sum(stop - start for _, (start, stop), _, _ in missing)
        self.requests: list[_Request] = []
        for _, byte_range, priority, file in sorted(missing):
            if not (self.requests and self.requests[-1].can_append(file, byte_range)):
                self.requests.append(_Request(file, priority))
            self.requests[-1].ranges.append(byte_range)
            self.requests[-1].priority = min(self.requests[-1].priority, priority)
        self.requests.sort(key=lambda request: request.priority)

    @contextmanager
    def run_in_background(self, on_receive: Callable[[int], None] | None = None) -> Iterator[None]:
        """Download while the block runs. `read_ranges` waits for its ranges, and raises their request's error."""
        keys = []
        with open_thread_pool(_DOWNLOAD_CONNECTIONS) as pool:
            try:
                for request in self.requests:
                    future = pool.submit(request.file.fetch_ranges, request.ranges, on_receive)
                    keys += (request_keys := list(map(request.file.get_cache_key, request.ranges)))
                    _pending.update(dict.fromkeys(request_keys, future))
                yield
            finally:
                for key in keys:
                    _pending.pop(key, None)


@contextmanager
def download_pinned_ranges(ranges: list[FileRange], on_receive: Callable[[int], None] | None = None) -> Iterator[None]:
    """Download `ranges` in the background, and keep them in the cache while the block runs, even beyond its limit."""
    with (
        get_block_cache().pin_new_entries() if ranges else nullcontext(),
        Download(ranges).run_in_background(on_receive),
    ):
        yield


@dataclass
class _Request:
    file: RemoteFile
    priority: int
    ranges: list[ByteRange] = field(default_factory=list)

    def can_append(self, file: RemoteFile, byte_range: ByteRange) -> bool:
        is_adjacent = file == self.file and 0 <= byte_range[0] - self.ranges[-1][1] <= _MAX_GAP_BYTES
        return is_adjacent and byte_range[1] - self.ranges[0][0] <= _MAX_REQUEST_BYTES


def _request_range(url: str, start: int, stop: int) -> Any:
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    try:
        return send_request(sign_url(url), headers=headers, stream=True)
    except UnreadableFileError as error:
        raise make_unreadable_error(url, error.cause) from None  # the unsigned URL identifies the scene


def _parse_file_size(response: Any, start: int) -> int | None:
    """Return the size of the whole file, or None unless `response` holds a range that begins at `start`."""
    match = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
    return int(match[1]) if match else None


def _get_validator(response: Any) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _read_exactly(response: Any, byte_count: int, on_receive: Callable[[int], None] | None = None) -> bytes:
    chunks = []
    while byte_count:
        sleep_unless_cancelled(0)
        if not (chunk := response.raw.read(min(byte_count, _CHUNK_SIZE))):
            raise TransientError("truncated response")
        chunks.append(chunk)
        byte_count -= len(chunk)
        if on_receive:
            on_receive(len(chunk))
    return b"".join(chunks)
