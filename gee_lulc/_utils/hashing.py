"""Cache keys and file digests."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .. import __version__


def compute_cache_key(*inputs: Any) -> str:
    """Return a hash of `inputs` and the package version."""
    text = json.dumps([__version__, *inputs], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def get_file_state(path: Path) -> tuple[str, int, int, int]:
    """Return the path, size, mtime and ctime, which detect a rewrite without reading the file."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
