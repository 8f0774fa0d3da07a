"""Labelled chips, stored on disk."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..._utils.files import is_cache_file_intact, write_cache_file
from ..._utils.formatting import format_list
from ...core.bands import Bands
from ...core.legend import Legend
from ...errors import ProjectError
from ...sensors.registry import resolve_band_names


@dataclass(frozen=True)
class ChipDataset:
    """Labelled chips. `images`, shape (chips, size, size, bands), is memory-mapped, so it may exceed the RAM."""

    images: np.ndarray
    class_indices: np.ndarray  # legend indices
    legend: Legend
    bands: Bands
    pixel_metres: float
    is_centred: bool


def select_chip_bands(bands: Bands, names: list[str] | None) -> Bands:
    """Return the bands that `chips.bands` names, or all of them if it is not set."""
    by_name = {band.name: band for band in bands}
    names = resolve_band_names(names or (), by_name)
    if missing := [name for name in names if name not in by_name]:
        raise ProjectError(
            f"chips.bands: the imagery has no {format_list(missing)}. Choose among {format_list(by_name, 40)}."
        )
    return tuple(by_name[name] for name in names or by_name)


def split_even_batches(items: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Split `items` into the fewest batches of at most `max_size` items, with sizes that differ by at most 1."""
    return np.array_split(items, -(-len(items) // max_size))


def cache_array(path: Path, row_count: int, make_batches: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """Return the concatenated batches, memory-mapped from `path`. Call `make_batches` only on a cache miss."""
    if not is_cache_file_intact(path):
        with write_cache_file(path) as temporary_path, temporary_path.open("wb") as file:
            for batch in make_batches():
                if not file.tell():
                    header = {"descr": batch.dtype.str, "fortran_order": False, "shape": (row_count, *batch.shape[1:])}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(batch.tobytes())
    return np.load(path, mmap_mode="r")
