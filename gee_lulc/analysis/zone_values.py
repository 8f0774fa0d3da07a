"""Area-weighted statistics of a continuous raster, by zone and class, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import shapely
from rasterio.windows import Window

from ..evaluation.weighted_statistics import GroupedValues, merge_moments
from ..geo.grid import Grid
from ..geo.pixel_area import compute_pixel_hectares
from ..geo.polygon_coverage import iter_coverage_fractions, make_window_box
from .class_raster import CODE_COUNT, ClassRaster, list_tile_windows, make_no_overlap_error, map_over_tiles
from .value_raster import ValueRaster
from .zone_areas import ZoneAreas
from .zones import Zones

# The medians of zones that span tiles need their samples from all tiles. Beyond this many, quantiles are kept instead.
_MAX_RETAINED_SAMPLES = 4_000_000
_MIN_QUANTILE_COUNT = 256  # of one class of one zone in one tile
_MIN_SAMPLE_HECTARES = 1e-12


@dataclass(frozen=True)
class ValueStatistics:
    """Arrays of one shape, in the raster's physical unit. They are NaN where `valid_hectares` is 0."""

    valid_hectares: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    median: np.ndarray


@dataclass(frozen=True)
class ZoneValues:
    by_zone_and_class: ValueStatistics
    by_zone: ValueStatistics
    by_class: ValueStatistics  # over all zones, without medians
    zero_hectares: float  # where the stored value is 0


@dataclass(frozen=True)
class _BatchSummary:
    """The statistics of some zones in one tile. A group is a zone index times the class count, plus a class index."""

    zone_indices: np.ndarray
    moments: np.ndarray  # (3, zones × classes)
    medians: np.ndarray | None  # (zones, classes + 1), with the whole zone last; None for zones that span tiles
    retained: GroupedValues | None  # for zones that span tiles
    zero_hectares: float


def summarise_zone_values(class_map: ClassRaster, zones: Zones, areas: ZoneAreas, raster: ValueRaster) -> ZoneValues:
    """Return the statistics of `raster` over the mapped pixels of `zones`."""
    zone_count, class_count = areas.hectares.shape
    medians, zero_hectares = np.full((zone_count, class_count + 1), np.nan), 0.0
    groups, moments, retained = [np.empty(0, int)], [np.empty((3, 0))], []
    for batch in _iter_batch_summaries(class_map, zones, areas, raster):
        groups.append((batch.zone_indices[:, None] * class_count + np.arange(class_count)).ravel())
        moments.append(batch.moments)
        zero_hectares += batch.zero_hectares
        if batch.retained:
            retained.append(replace(batch.retained, groups=groups[-1].astype(np.int32)[batch.retained.groups]))
        else:
            medians[batch.zone_indices] = batch.medians
    if retained:
        samples, retained = GroupedValues.concatenate(retained), []
        medians = np.fmax(medians, _compute_medians(samples, zone_count, class_count))
    cell_moments = merge_moments(np.concatenate(groups), np.hstack(moments), zone_count * class_count)
    if not cell_moments[0].any():
        raise make_no_overlap_error(class_map.band, raster.band)
    zone_indices, class_indices = np.indices(areas.hectares.shape).reshape(2, -1)

    def build_statistics(moments: np.ndarray, medians: np.ndarray) -> ValueStatistics:
        hectares, means, squared_deviations = moments.reshape(3, *medians.shape)
        std = abs(raster.scale) * np.sqrt(squared_deviations / np.where(hectares > 0, hectares, np.nan))
        means = np.where(hectares > 0, means, np.nan)
        return ValueStatistics(
            hectares, means * raster.scale + raster.offset, std, medians * raster.scale + raster.offset
        )

    return ZoneValues(
        build_statistics(cell_moments, medians[:, :-1]),
        build_statistics(merge_moments(zone_indices, cell_moments, zone_count), medians[:, -1]),
        build_statistics(merge_moments(class_indices, cell_moments, class_count), np.full(class_count, np.nan)),
        zero_hectares,
    )


def _iter_batch_summaries(
    class_map: ClassRaster, zones: Zones, areas: ZoneAreas, raster: ValueRaster
) -> Iterator[_BatchSummary]:
    tree, windows, class_count = shapely.STRtree(zones.shapes), _list_windows(class_map.grid, raster), len(areas.legend)
    boxes = np.array(list(map(make_window_box, windows)), object)
    spans_tiles = np.bincount(tree.query(boxes)[1], minlength=len(zones.names)) > 1
    pixel_count = min(areas.pixels[spans_tiles].sum(), shapely.area(boxes).sum() * spans_tiles.sum())
    retained_fraction = _MAX_RETAINED_SAMPLES / max(1, pixel_count * raster.subdivision**2)
    indices_by_code = np.full(CODE_COUNT, class_count, np.uint8)
    indices_by_code[areas.legend.codes] = np.arange(class_count)

    def summarise_batch(zone_indices: np.ndarray, samples: GroupedValues) -> _BatchSummary:
        moments = samples.compute_moments(len(zone_indices) * class_count)
        zero_hectares = float(samples.weights[samples.values == 0].sum())
        if not spans_tiles[zone_indices[0]]:
            medians = _compute_medians(samples, len(zone_indices), class_count)
            return _BatchSummary(zone_indices, moments, medians, None, zero_hectares)
        if retained_fraction < 1:
            samples = samples.sort_by_value().compress_groups(retained_fraction, _MIN_QUANTILE_COUNT)
        return _BatchSummary(zone_indices, moments, None, samples, zero_hectares)

    def summarise_tile(window: Window, tile: Grid) -> list[_BatchSummary]:
        if not (tile_zones := tree.query(make_window_box(window))).size:
            return []
        class_indices = indices_by_code.take(class_map.read_codes(tile).ravel())
        values, hectares = raster.read_samples(tile)
        hectares *= (compute_pixel_hectares(tile).ravel() * (class_indices < class_count))[:, None]
        summaries = []
        for zone_indices in filter(len, (tile_zones[spans_tiles[tile_zones]], tile_zones[~spans_tiles[tile_zones]])):
            for shape_indices, pixel_indices, fractions in iter_coverage_fractions(zones.shapes[zone_indices], window):
                weights = (hectares.take(pixel_indices, axis=0) * fractions[:, None]).ravel()
                if not (is_valid := weights > _MIN_SAMPLE_HECTARES).any():
                    continue
                first, last = shape_indices[[0, -1]]
                groups = (shape_indices - first) * class_count + class_indices.take(pixel_indices)
                samples = GroupedValues(
                    groups.repeat(values.shape[1]), values.take(pixel_indices, axis=0).ravel(), weights
                )
                samples = samples if is_valid.all() else samples.select_rows(is_valid)
                summaries.append(summarise_batch(zone_indices[first : last + 1], samples.merge_runs()))
        return summaries

    for summaries in map_over_tiles(summarise_tile, class_map.grid, "Summarising values", windows):
        yield from summaries


def _list_windows(grid: Grid, raster: ValueRaster) -> list[Window]:
    """Return tiles of `grid` with a bounded sample count. For a finer raster, they cover only its extent."""
    if not raster.is_finer:
        return list_tile_windows(grid)
    overlap = raster.band.extent.to_grid_crs(grid).intersection(grid.footprint)
    if not overlap.area:
        return []
    extent = grid.get_covering_window(overlap.bounds).intersection(Window(0, 0, grid.width, grid.height))
    return [
        Window(extent.col_off + window.col_off, extent.row_off + window.row_off, window.width, window.height)
        for window in list_tile_windows(grid.crop_window(extent), raster.subdivision)
    ]


def _compute_medians(samples: GroupedValues, zone_count: int, class_count: int) -> np.ndarray:
    """Return shape (`zone_count`, `class_count` + 1): the median of each class, then that of the whole zone."""
    samples = samples.sort_by_value()
    class_medians = samples.compute_medians(zone_count * class_count).reshape(zone_count, class_count)
    zone_medians = replace(samples, groups=samples.groups // class_count).compute_medians(zone_count)
    return np.column_stack([class_medians, zone_medians])
