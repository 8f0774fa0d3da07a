"""The layer of temporal features, which is rendered in the composite's pass over the scenes."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import rasterio

from .._utils.formatting import format_list
from ..config.project import Project
from ..core.bands import TEMPORAL
from ..core.periods import choose_periods, find_cloudy_periods
from ..io.layer_tile_store import LayerTileStore
from ..io.raster_layer import create_layer_file
from ..sources.composite import Composite
from ..sources.layers.rendering import LayerDescription

_COPY_SIZE = 4096
_PERIODS_TAG = "GEE_LULC_PERIODS"


def plan_temporal_periods(project: Project, composite: Composite) -> list[str]:
    """Return the periods that the composite's dates allow. Seasons replace them, and a preview has too few dates."""
    has_periods = project.imagery.seasons or any(spec.period and spec.role for spec in composite.band_specs)
    if has_periods or composite.is_ready_made or project.is_preview:
        return []
    return choose_periods(list(composite.dates.values()))


def write_temporal_layer(tiles: LayerTileStore, composite: Composite, path: Path, pixel_count: int) -> None:
    """Write the rendered periods, except those in which under half of `pixel_count` pixels were clear."""
    names, clear_counts = composite.temporal_periods, np.zeros(len(composite.temporal_periods), int)
    for bits in (tiles.read_tile("clear_periods", window) for window in tiles.windows):
        clear_counts += [np.count_nonzero(bits & (1 << bit)) for bit in range(len(names))]
    dropped = find_cloudy_periods(dict(zip(names, clear_counts.tolist(), strict=True)), pixel_count)
    kept = [name for name in names if name not in dropped]
    path.parent.mkdir(exist_ok=True)
    if not dropped:
        with suppress(OSError):  # the file system has no hard links
            path.hardlink_to(tiles.layer_path)
            return
    source_numbers = np.arange(1, len(tiles.layer_spec.bands) + 1).reshape(len(names), -1)[np.isin(names, kept)]
    with (
        rasterio.open(tiles.layer_path) as source,
        create_layer_file(path, composite.grid, composite.get_temporal_spec(kept)) as target,
    ):
        target.update_tags(**{_PERIODS_TAG: json.dumps([kept, dropped])})
        for number, source_number in enumerate(source_numbers.ravel().tolist(), 1):
            for window in composite.grid.split_windows(_COPY_SIZE):
                target.write(source.read(source_number, window=window), number, window)


def describe_temporal_layer(composite: Composite, path: Path) -> LayerDescription:
    with rasterio.open(path) as dataset:
        kept, dropped = json.loads(dataset.tags().get(_PERIODS_TAG, "null")) or (composite.temporal_periods, [])
    notes = [f"Its periods are {format_list(kept, 12)}."]
    notes += [f"Dropped {format_list(dropped, 12)}, in which most of the area had no clear date."] if dropped else []
    return LayerDescription(TEMPORAL, composite.get_temporal_bands(kept), "", notes, 0)
