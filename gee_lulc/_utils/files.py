"""Atomic and checksummed file writes, and disk errors as `OutputError`."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import get_ident
from typing import Any

from deflate import crc32

from ..errors import OutputError

_CHECKSUM_SIZE = 4


@contextmanager
def write_atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    temporary_path = path.with_name(f".{os.getpid()}-{get_ident()}.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_cache_file(path: Path) -> Iterator[Path]:
    """Write as `write_atomic_file` does, and append a CRC-32, which TIFF, NPY and NPZ readers ignore."""
    with write_atomic_file(path) as temporary_path:
        yield temporary_path
        checksum = _compute_checksum(temporary_path, temporary_path.stat().st_size)
        with temporary_path.open("ab") as file:
            file.write(checksum)


def is_cache_file_intact(path: Path) -> bool:
    """Return whether `path` exists and its CRC-32 is valid. A power failure can truncate or zero a recent file."""
    if not path.is_file() or (size := path.stat().st_size - _CHECKSUM_SIZE) <= 0:
        return False
    with path.open("rb") as file:
        file.seek(size)
        return file.read() == _compute_checksum(path, size)


def _compute_checksum(path: Path, size: int) -> bytes:
    checksum, block_size = 0, 1 << 20
    with path.open("rb") as file:
        for offset in range(0, size, block_size):
            checksum = crc32(file.read(min(block_size, size - offset)), checksum)
    return checksum.to_bytes(_CHECKSUM_SIZE)


def read_file_ranges(path: Path, ranges: list[tuple[int, int]]) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        for start, stop in ranges:
            file.seek(start)
            yield file.read(stop - start)


def write_json(path: Path, content: Any) -> None:
    with write_atomic_file(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")


@contextmanager
def translate_disk_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutputError(
                f"The disk that holds {directory} is full, or limits the size of a file (as `ulimit -f` and FAT32 do). "
                "Free some space or lift the limit, and run again: earlier outputs are whole, "
                "and finished tiles are kept."
            ) from None
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EBUSY):
            raise OutputError(
                f"{error.filename or directory}: {error.strerror}. Check the path and its permissions, "
                "and close any program that has the file open."
            ) from None
        raise
