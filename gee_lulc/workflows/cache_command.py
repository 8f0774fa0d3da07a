"""The `cache` command: show or clear the download cache."""

from dataclasses import dataclass
from pathlib import Path

from .._utils.formatting import format_count, format_megabytes
from ..io.block_cache import DIRECTORY_VARIABLE, LIMIT_VARIABLE, get_block_cache
from ..reporting.results import CommandResult


@dataclass(frozen=True, repr=False)
class CacheResult(CommandResult):
    """The state of the download cache, and the bytes that were just deleted from it."""

    directory: Path
    blocks: int
    bytes: int
    limit_bytes: int
    cleared_bytes: int

    def __repr__(self) -> str:
        return (f"Deleted {format_megabytes(self.cleared_bytes)}.\n" if self.cleared_bytes else "") + (
            f"{self.directory} holds {format_megabytes(self.bytes)} in {format_count(self.blocks, 'block')}, "
            f"of at most {self.limit_bytes / 1e9:g} GB.\n"
            f"The environment variables {DIRECTORY_VARIABLE} and {LIMIT_VARIABLE} set its location and its limit."
        )


def manage_cache(*, clear: bool = False) -> CacheResult:
    """Show the cache of downloaded imagery, which all projects share.

    Args:
        clear: First delete every cached block. Outputs are unaffected.

    Returns:
        The cache's directory, block count, size and limit.

    Raises:
        LulcError: If the environment variable `GEE_LULC_CACHE_GB` is not a number.
    """
    cache = get_block_cache()
    initial_sizes = [size for _, size, _ in cache.list_entries()]
    if clear:
        cache.delete_group()
    sizes = [size for _, size, _ in cache.list_entries()] if clear else initial_sizes
    return CacheResult(cache.directory, len(sizes), sum(sizes), cache.limit_bytes, sum(initial_sizes) - sum(sizes))
