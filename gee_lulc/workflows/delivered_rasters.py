"""The rasters that are delivered: the model's map with the user's corrections, its groups and its probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rasterio.windows import Window

from .._utils.progress import track_progress
from ..core.legend import Legend
from ..engines.base import Mapper, TrainingResult
from ..engines.local.mapper import LocalMapper
from ..io.cog import CONFIDENCE_NODATA, get_map_raster_specs
from ..io.tile_store import RasterSpec, TileStore
from ..models.probabilities import align_percentages
from ..reporting.map_images import TRANSPARENT_INDEX, make_index_table

if TYPE_CHECKING:
    from ..analysis.corrections import Corrections

_CORRECTED_PERCENT = 100  # a model's confidence is at most 99


@dataclass(frozen=True)
class DeliveredRasters:
    legend: Legend
    mosaics: dict[str, Path]  # classification and confidence, and maybe groups and probabilities
    corrections: list[dict[str, Any]] = field(default_factory=list)  # source, hectares and changed_hectares


def write_delivered_rasters(
    mapper: Mapper,
    trained: TrainingResult,
    model_legend: Legend,
    tiles: TileStore,
    corrections: "Corrections | None",
    directory: Path,
) -> DeliveredRasters:
    """Derive the delivered rasters from the model's `tiles`, in `directory`."""
    legend, has_probabilities = (
        corrections.legend if corrections else model_legend,
        mapper.project.outputs.probabilities,
    )
    groups, group_indices = legend.merge_groups()
    specs = get_map_raster_specs(legend) * bool(corrections)
    specs += [RasterSpec("groups", ["group"], groups.dtype, groups.nodata)] * legend.has_groups
    specs += [
        RasterSpec("probabilities", [entry.name for entry in legend], "uint8", CONFIDENCE_NODATA)
    ] * has_probabilities
    mosaics = {name: tiles.write_mosaic(name) for name in ("classification", "confidence")}
    if not specs:
        return DeliveredRasters(legend, mosaics)
    store, index_table = TileStore(directory, tiles.grid, tiles.windows, specs), make_index_table(model_legend)
    hectares = {}
    for window, percentages in track_progress(
        _iter_percentages(mapper, trained, tiles.windows), "Finishing", len(tiles.windows)
    ):
        indices, arrays = index_table.take(tiles.read_tile("classification", window)[0]), {}
        if corrections:
            indices, is_corrected, hectares[window] = corrections.correct_tile(indices, tiles.grid.crop_window(window))
            confidence = np.where(is_corrected, _CORRECTED_PERCENT, tiles.read_tile("confidence", window)[0])
            arrays["classification"] = _look_up_codes(legend.codes, legend.nodata, indices)
            arrays["confidence"] = np.where(indices == TRANSPARENT_INDEX, CONFIDENCE_NODATA, confidence)
            if percentages is not None:
                percentages, model_percentages = np.zeros((len(legend), *indices.shape), np.uint8), percentages
                percentages[corrections.model_indices] = model_percentages
                is_own_class = np.arange(len(legend))[:, None] == indices[is_corrected]
                percentages[:, is_corrected] = _CORRECTED_PERCENT * is_own_class
        if legend.has_groups:
            arrays["groups"] = _look_up_codes(groups.codes[group_indices], groups.nodata, indices)
        if percentages is not None:
            arrays["probabilities"] = align_percentages(percentages, indices)
        store.write_tile(window, [arrays[spec.name] for spec in specs])
    records = (
        [
            {"source": item.name, "hectares": round(covered, 4), "changed_hectares": round(changed, 4)}
            for item, (covered, changed) in zip(
                corrections.items, np.sum([hectares[window] for window in tiles.windows], axis=0).tolist(), strict=True
            )
        ]
        if corrections
        else []
    )
    return DeliveredRasters(legend, mosaics | {spec.name: store.write_mosaic(spec.name) for spec in specs}, records)


def _iter_percentages(
    mapper: Mapper, trained: TrainingResult, windows: list[Window]
) -> Iterator[tuple[Window, np.ndarray | None]]:
    if not mapper.project.outputs.probabilities:
        return zip(windows, repeat(None))
    assert isinstance(mapper, LocalMapper)
    compute = mapper.project.compute
    return trained.model.predict_percentage_windows(mapper.layer, windows, compute.thread_count, compute.scheduler)


def _look_up_codes(codes: np.ndarray, nodata: int, indices: np.ndarray) -> np.ndarray:
    return np.append(codes, np.array(nodata, codes.dtype)).take(indices, mode="clip")
