"""Write a planned layer as a GeoTIFF on the composite's grid, and describe the result."""

from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from ..._utils.formatting import format_percent
from ...config.project import ComputeSettings
from ...core.bands import Bands, get_band_names
from ...errors import ImageryError
from ...geo.aoi import rasterise_geometry
from ...geo.grid import Grid
from ...io.planned_tasks import PlannedJob, run_planned_tasks
from ...io.raster_layer import create_layer_file
from ...io.tile_store import RasterSpec
from .base import LayerPart, LayerPlan, LayerRequest

MAX_CATEGORIES = 64
_CODE_LIMIT = 2**24  # float32 rounds larger integers
_MIN_REPORTED_GAP = 0.0005
_MAX_THREADS = 4  # each holds a tile of up to 70 MB, several times over


@dataclass(frozen=True)
class LayerDescription:
    """A finished layer, as run.json records it."""

    name: str
    bands: Bands
    credit: str
    notes: list[str]
    gap_fraction: float  # of the area, in the band that has most gaps

    def list_notes(self) -> list[str]:
        """Return `notes`, after one on the gaps if they are worth reporting."""
        gaps = f"It has no data in {format_percent(self.gap_fraction)} of the area, which is classified without it."
        return [gaps] * (self.gap_fraction >= _MIN_REPORTED_GAP) + self.notes

    def to_json(self) -> dict[str, Any]:
        bands = [asdict(band) | {"categories": list(band.categories)} for band in self.bands]
        return {
            "name": self.name,
            "bands": bands,
            "credit": self.credit,
            "notes": self.notes,
            "gaps": self.gap_fraction,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "LayerDescription":
        bands = TypeAdapter(Bands).validate_python(record["bands"])
        return cls(record["name"], bands, record["credit"], record["notes"], record["gaps"])


def list_layer_jobs(plan: LayerPlan, request: LayerRequest) -> list[PlannedJob]:
    """Return a job for each part and each tile in the area. Its key is the first band's index and the window."""
    grid, aoi_geometry, jobs = request.grid, request.aoi.to_grid_crs(request.grid), []
    for first_index, part in zip(accumulate([0, *(part.band_count for part in plan.parts)]), plan.parts, strict=False):
        for window in part.split_windows(grid):
            if aoi_geometry.intersects((tile := grid.crop_window(window)).footprint):
                jobs.append(PlannedJob((first_index, window), (part, tile, aoi_geometry), part.list_ranges(tile)))
    return jobs


def write_layer(plan: LayerPlan, request: LayerRequest, path: Path, compute: ComputeSettings) -> LayerDescription:
    name, is_categorical, grid = request.settings.name, request.settings.categorical, request.grid
    thread_count = plan.request_count or min(compute.thread_count, _MAX_THREADS)
    scheduler = None if plan.request_count else compute.scheduler
    tiles = run_planned_tasks(
        lambda: _read_clipped_tile, list_layer_jobs(plan, request), thread_count, scheduler, f"layer {name}"
    )
    gap_counts, area_counts = np.zeros((2, len(plan.bands)), np.int64)
    categories: list[set[float]] = [set() for _ in plan.bands]
    spec = RasterSpec(request.settings.name, get_band_names(plan.bands), "float32", np.nan)
    with closing(tiles), create_layer_file(path, grid, spec) as dataset:
        for (first_index, window), (values, area_count, tile_gap_counts) in tiles:
            indices = np.arange(first_index, first_index + len(values))
            dataset.write(values, (indices + 1).tolist(), window)
            area_counts[indices] += area_count
            gap_counts[indices] += tile_gap_counts
            for index, band in zip(indices, values if is_categorical else (), strict=False):
                categories[index] = _add_categories(categories[index], band)
    if (gap_fraction := float((gap_counts / area_counts.clip(1)).max())) == 1:
        raise request.make_no_data_error(
            "it" if (gap_counts == area_counts).all() else f"its band {plan.bands[gap_counts.argmax()].name}"
        )
    bands = tuple(
        replace(band, categories=tuple(sorted(map(int, codes))))
        for band, codes in zip(plan.bands, categories, strict=True)
    )
    return LayerDescription(name, bands, plan.credit, plan.notes, round(gap_fraction, 6))


def _read_clipped_tile(part: LayerPart, tile: Grid, aoi_geometry: Any) -> tuple[np.ndarray, int, np.ndarray]:
    """Return the tile's values, its number of pixels in the area, and each band's gaps among those."""
    values, is_outside = part.read_tile(tile), ~rasterise_geometry(aoi_geometry, tile)
    if outside_count := int(np.count_nonzero(is_outside)):
        np.copyto(values, np.float32("nan"), where=is_outside)
    gap_counts = np.array([np.count_nonzero(np.isnan(band)) for band in values]) - outside_count
    return values, is_outside.size - outside_count, gap_counts


def _add_categories(codes: set[float], band: np.ndarray) -> set[float]:
    codes = codes | set(np.unique(band[np.isfinite(band)])[: MAX_CATEGORIES + 1].tolist())
    if len(codes) > MAX_CATEGORIES or any(code % 1 for code in codes):
        raise ImageryError(
            f"it is categorical, but has fractional values or over {MAX_CATEGORIES} codes. Remove `categorical`, or "
            "merge codes."
        )
    if any(abs(code) >= _CODE_LIMIT for code in codes):
        raise ImageryError(f"it has codes of {_CODE_LIMIT:,} or more, which float32 would merge. Renumber them.")
    return codes
