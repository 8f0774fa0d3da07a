"""Reduce a composite to a preview: coarser pixels, read from the overviews of the clearest dates."""

from dataclasses import replace

from shapely import make_valid, union_all

from ..config.imagery import ImagerySettings
from ..geo.aoi import Aoi, unwrap_longitudes
from ..geo.grid import Grid
from ..io.raster import read_headers
from ..io.remote_file import Download
from .read_plan import list_extent_ranges
from .scene import Asset, Scene, group_by_acquisition
from .search import group_by_period

MAX_DATES = 6  # for each period
_BYTE_FRACTION = 0.08  # of the full run's, which leaves room for headers and masks within a tenth


def select_clearest_dates(
    scenes: list[Scene], imagery: ImagerySettings, aoi: Aoi | None, date_count: int
) -> list[Scene]:
    """Return the scenes of the `date_count` acquisitions of each period that should show most of `aoi` clear."""

    def measure_area(group: list[Scene]) -> float:
        footprint = union_all([unwrap_longitudes(scene.footprint) for scene in group if scene.footprint])
        return (footprint.intersection(make_valid(aoi.lonlat)) if aoi else footprint).area

    def get_rank(group: list[Scene]) -> float:
        coverage = measure_area(group) / full_area if full_area else 1
        return -coverage * (100 - max(scene.cloud_percent or 0 for scene in group))

    full_area = measure_area(scenes)
    periods = group_by_period(scenes, [scene.acquisition_date for scene in scenes], imagery)
    groups = [group for period in periods for group in sorted(group_by_acquisition(period), key=get_rank)[:date_count]]
    selected_ids = {id(scene) for group in groups for scene in group}
    return [scene for scene in scenes if id(scene) in selected_ids]


def choose_preview_metres(grid: Grid) -> float:
    size = max(grid.shape)
    return round(grid.pixel_metres * (8 if size >= 4096 else 4 if size >= 512 else 2), 3)


def switch_to_overviews(scenes: list[Scene], bands: list[str], grid: Grid) -> float:
    """Point the bands of `scenes` at overviews, and return the fraction of the bytes under `grid` that remains.

    Masks keep their full resolution, as they are small, and their overviews may have averaged the classes.
    """
    full_bytes, metres = Download(list_extent_ranges(scenes, bands, grid)).needed_bytes, choose_preview_metres(grid)
    headers = read_headers((scene.assets[band].href for scene in scenes for band in bands), metres)

    def switch_asset(asset: Asset) -> Asset:
        return replace(asset, cached_header=replace(headers[asset.href], alpha_band=asset.header.alpha_band))

    for scene in scenes:
        scene.assets = scene.assets | {band: switch_asset(scene.assets[band]) for band in bands}
    return Download(list_extent_ranges(scenes, bands, grid)).needed_bytes / full_bytes if full_bytes else 0


def count_affordable_dates(date_count: float, byte_fraction: float) -> int:
    """Return how many of a period's `date_count` dates fit the budget, if each costs `byte_fraction` of a full one."""
    return max(1, min(MAX_DATES, int(_BYTE_FRACTION * date_count / byte_fraction))) if byte_fraction else MAX_DATES
