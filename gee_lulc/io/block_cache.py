"""The persistent cache of downloaded byte ranges, which all projects and processes of a user share.

Each entry is one file, written atomically and checksummed, whose modification time is its last use. A reader treats a
missing or damaged entry as a miss, so processes need no lock.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock

from deflate import crc32
from platformdirs import user_cache_path

from .._utils.files import write_atomic_file
from ..errors import OutputError, ProjectError

DIRECTORY_VARIABLE, LIMIT_VARIABLE = "GEE_LULC_CACHE_DIR", "GEE_LULC_CACHE_GB"
DEFAULT_LIMIT_GB = 20
_SUFFIX = ".block"
_CHECKSUM_SIZE = 4
_TRIM_FRACTION = 0.1  # of the limit, which a process may write before it measures the cache again


class BlockCache:
    """Entries are named `group/name`. A group holds the ranges of one URL."""

    def __init__(self, directory: Path, limit_bytes: int) -> None:
        self.directory, self.limit_bytes = directory, limit_bytes
        self._lock, self._free_bytes = Lock(), 0
        self._pin_times: list[float] = []

    def has_group(self, group: str) -> bool:
        return (self.directory / group).is_dir()

    def touch_entry(self, key: str) -> bool:
        """Mark an entry as used, and return whether it exists."""
        try:
            os.utime(self._get_path(key))
        except OSError:
            return False
        return True

    def read_entry(self, key: str) -> memoryview | None:
        try:
            content = memoryview(self._get_path(key).read_bytes())
        except OSError:
            return None
        self.touch_entry(key)
        data = content[:-_CHECKSUM_SIZE]
        return data if content[-_CHECKSUM_SIZE:] == _compute_checksum(key, data) else None

    def write_entry(self, key: str, data: bytes) -> None:
        path = self._get_path(key)
        try:
            with self._lock:
                if len(data) > self._free_bytes:
                    self._trim_entries(_TRIM_FRACTION)
                self._free_bytes -= len(data)
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with write_atomic_file(path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines([data, _compute_checksum(key, data)])
        except (FileNotFoundError, FileExistsError, PermissionError):
            pass  # another process has evicted the group, or on Windows has the entry open
        except OSError as error:
            raise OutputError(
                f"The download cache {self.directory} can't be written ({error.strerror}). "
                f"Free some space, or set the environment variable {DIRECTORY_VARIABLE} to another directory."
            ) from None

    def delete_group(self, group: str = "*") -> None:
        """Delete the entries of `group`, by default of all groups."""
        for path in self._list_paths(group):
            _delete_entry(path)

    def list_entries(self) -> list[tuple[float, int, Path]]:
        """Return the time of last use, the size and the path of each entry, least recently used first."""
        entries = []
        for path in self._list_paths("*"):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        return sorted(entries)

    @contextmanager
    def pin_new_entries(self) -> Iterator[None]:
        """Exempt the entries that are used inside the block from eviction by this process, until the block ends."""
        self._pin_times.append(pin_time := time.time() - 0.02)  # a file system's clock lags by a tick
        try:
            yield
        finally:
            with self._lock:
                self._pin_times.remove(pin_time)
                if not self._pin_times:
                    self._trim_entries(0)

    def _trim_entries(self, free_fraction: float) -> None:
        """Evict the least recently used entries, until `free_fraction` of the limit is free."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        entries = self.list_entries()
        used_bytes = sum(size for _, size, _ in entries)
        limit_bytes = min(self.limit_bytes, (used_bytes + shutil.disk_usage(self.directory).free) // 2)
        pin_time = min(self._pin_times, default=float("inf"))
        for use_time, size, path in entries:
            if used_bytes <= (1 - free_fraction) * limit_bytes or use_time >= pin_time:
                break
            _delete_entry(path)
            used_bytes -= size
        self._free_bytes = int(free_fraction * limit_bytes)

    def _list_paths(self, group: str) -> list[Path]:
        paths: list[Path] = []
        for directory in self.directory.glob(group):
            with suppress(FileNotFoundError):  # another process has evicted the group
                paths += directory.glob(f"*{_SUFFIX}")
        return paths

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}{_SUFFIX}"


def get_block_cache() -> BlockCache:
    """Return the cache that the environment variables configure."""
    root = os.environ.get(DIRECTORY_VARIABLE) or user_cache_path("gee-lulc")
    return _open_cache(Path(root).expanduser().absolute(), os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB))


@cache
def _open_cache(root: Path, limit_gb: str) -> BlockCache:
    if not limit_gb.strip().replace(".", "", 1).isdecimal():
        raise ProjectError(f"{LIMIT_VARIABLE} is {limit_gb!r}. Set it to a number of gigabytes, such as 20 or 0.5.")
    directory = root / "blocks"
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):  # a read-only home directory, as in many containers
        directory = _make_private_temporary_directory()
    return BlockCache(directory, int(float(limit_gb) * 1e9))


def _make_private_temporary_directory() -> Path:
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    (directory := Path(tempfile.gettempdir()) / f"gee-lulc-blocks-{user_id}").mkdir(0o700, exist_ok=True)
    if directory.lstat().st_uid != user_id:
        raise OutputError(f"{directory} belongs to another user. Set {DIRECTORY_VARIABLE} to a writable directory.")
    return directory


def _compute_checksum(key: str, data: bytes | memoryview) -> bytes:
    return crc32(data, crc32(key.encode())).to_bytes(_CHECKSUM_SIZE)


def _delete_entry(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
        path.parent.rmdir()  # if it is now empty
