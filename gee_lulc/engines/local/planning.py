"""Plan a local composite: choose its scenes, bands, masks, grid and calibration."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass, field
from datetime import date
from itertools import product
from typing import Any

import numpy as np
import shapely
from rasterio.windows import Window

from ..._utils.formatting import format_count, format_list
from ..._utils.parallel import open_thread_pool
from ..._utils.urls import is_url, redact_secrets
from ...config.imagery import ImagerySettings
from ...config.project import Project
from ...core.bands import REFLECTANCE_SCALE, format_period_name
from ...core.periods import choose_periods
from ...geo.aoi import Aoi, list_aoi_windows
from ...geo.grid import Grid, is_same_crs
from ...io.remote_file import Download, FileRange
from ...sources import preview
from ...sources.acquisitions import validate_acquisitions
from ...sources.calibration import needs_pixel_sample, resolve_calibration
from ...sources.cloud_detection import describe_detection, detect_clouds
from ...sources.cloud_masks import can_detect_clouds, choose_masks
from ...sources.composite import Composite
from ...sources.grid_selection import choose_grid, count_extent_pixels, validate_overlap
from ...sources.read_plan import BLOCK_SIZE, find_redundant_scenes, list_mask_ranges, plan_tile_reads
from ...sources.scene import Scene, group_by_acquisition
from ...sources.scene_selection import SceneSelection, choose_bands, find_rgb_bands
from ...sources.search import group_by_period

_REMOTE_THREAD_COUNT = 16
ReadPlan = dict[Window, list[FileRange]]  # every tile, and its remote blocks


@dataclass(frozen=True, kw_only=True)
class LocalComposite(Composite):
    """A composite, with what is needed to render it."""

    periods: list[list[Scene]]  # the scenes of each
    input_bands: list[str]
    aoi_geometry: shapely.Geometry  # in the grid's CRS
    read_plan: ReadPlan
    float_bands: list[str] = field(default_factory=list)  # those of `input_bands` whose values a median keeps


def plan_local_composite(selection: SceneSelection, project: Project, aoi: Aoi | None) -> LocalComposite:
    imagery, notes = project.imagery, selection.notes
    selection.filter_by_metadata()
    date_count = len(group_by_acquisition(selection.scenes)) / len(imagery.periods)
    if project.is_preview:
        selection.scenes = preview.select_clearest_dates(selection.scenes, imagery, aoi, preview.MAX_DATES)
    selection.drop_incomplete_scenes()
    bands = choose_bands(selection.scenes, imagery, notes)
    selection.read_headers(bands)
    thread_count = project.compute.thread_count
    with open_thread_pool(_REMOTE_THREAD_COUNT if _has_remote_assets(selection.scenes) else thread_count) as pool:
        choose_masks(selection.scenes, imagery, pool, notes)
        is_detection_planned = can_detect_clouds(selection.scenes, imagery)
        selection.filter_by_measured_cloud(pool)
        scenes = sorted(selection.scenes, key=lambda scene: (scene.acquisition_date or date.min, scene.id))
        grid, anchor_grid = choose_grid(scenes, imagery, aoi, project.compute.max_area_km2)
        is_regridded = project.grid not in (None, grid)
        if project.grid:
            grid = project.grid
            validate_overlap(scenes, grid)
        if project.is_preview:
            byte_fraction = preview.switch_to_overviews(scenes, bands, grid)
            affordable_count = preview.count_affordable_dates(date_count, byte_fraction)
            scenes = preview.select_clearest_dates(scenes, imagery, aoi, affordable_count)
            coarse_imagery = imagery.model_copy(update={"resolution": preview.choose_preview_metres(grid)})
            grid, anchor_grid = choose_grid(scenes, coarse_imagery, aoi, project.compute.max_area_km2)
        aoi_geometry = aoi.to_grid_crs(grid) if aoi else grid.footprint
        _assign_priorities(scenes, grid, aoi_geometry)
        with Download(list_mask_ranges(scenes, grid)).run_in_background():
            blocks = list(map(grid.crop_window, list_aoi_windows(grid, aoi, BLOCK_SIZE, anchor_grid, True)))
            with open_thread_pool(thread_count) as compute_pool:
                scenes = _drop_redundant_scenes(scenes, blocks, aoi_geometry, imagery, compute_pool, notes)
            resolve_calibration(scenes, imagery, aoi, pool, notes)
            validate_acquisitions(scenes, bands, pool)
    with open_thread_pool(thread_count) as pool:
        if can_detect_clouds(scenes, imagery):
            detect_clouds(scenes, grid, anchor_grid, aoi, imagery, pool)  # after calibration: it compares reflectance
        elif is_detection_planned:  # max_cloud or a preview left one acquisition, which needs its note
            choose_masks(scenes, imagery, pool, notes)
        selection.scenes = scenes
        selection.filter_by_measured_cloud(pool)
    scenes = selection.scenes
    notes += describe_detection(scenes)
    selection.add_summary_notes()
    is_ready_made, specs = _is_ready_made(scenes, imagery), scenes[0].sensor.get_band_specs(bands, 1, 0)
    other_bands = [spec.name for spec in specs if not spec.is_optical]
    float_bands = bands if scenes[0].keeps_values or other_bands == bands else other_bands
    if not (is_ready_made or imagery.bands) and other_bands and float_bands != bands:
        notes.append(
            f"Left out {format_list(other_bands)}, which is not reflectance. To use it, list it in imagery.bands."
        )
        bands, float_bands = [band for band in bands if band not in other_bands], []
    encoding: dict[str, Any] = {}
    if is_ready_made:
        encoding = _get_ready_made_encoding(scenes, bands, has_other_bands=0 < len(other_bands) < len(bands))
    elif float_bands:
        encoding = {"dtype": "float32", "nodata": math.nan, "float_bands": float_bands}
        if float_bands == bands:
            encoding |= {"scale": scenes[0].calibration.scale, "offset": scenes[0].calibration.offset}
    periods = imagery.periods
    period_scenes = group_by_period(scenes, [scene.acquisition_date for scene in scenes], imagery)
    # A coarser grid reads more source pixels per output pixel, and a ready-made image all its bands at once.
    # A Dask worker holds the medians of up to 12 periods until its tile is complete.
    dates = [scene.acquisition_date for scene in scenes if scene.acquisition_date]
    is_large = encoding or (project.compute.scheduler and project.model.uses_temporal and choose_periods(dates))
    tile_scale = min(1, round(anchor_grid.pixel_metres / grid.pixel_metres, 2)) / (2 if is_large else 1)
    windows = list_aoi_windows(grid, aoi, max(16, int(project.compute.tile_size * tile_scale)), anchor_grid, True)
    read_plan: ReadPlan = {window: [] for window in windows}
    with open_thread_pool(thread_count) as pool:
        for window, group in product(windows, filter(_has_remote_assets, period_scenes)):
            tile = grid.crop_window(window)
            read_plan[window] += plan_tile_reads(group, bands, tile, anchor_grid, aoi_geometry, imagery, pool)
    return LocalComposite(
        grid,
        [format_period_name(band, period.name) for period in periods for band in bands],
        list(map(_encode_scene, scenes)),
        notes=notes,
        rgb_bands=[format_period_name(band, periods[0].name) for band in find_rgb_bands(scenes[0], bands)],
        extent_pixels=None if aoi else count_extent_pixels(scenes, grid),
        sensor_name=scenes[0].sensor_name,
        is_regridded=is_regridded,
        source_metres=anchor_grid.pixel_metres,
        periods=period_scenes,
        input_bands=bands,
        read_plan=read_plan,
        aoi_geometry=aoi_geometry,
        **encoding,
    )


def _has_remote_assets(scenes: list[Scene]) -> bool:
    return any(is_url(asset.href) for scene in scenes for asset in scene.assets.values())


def _assign_priorities(scenes: list[Scene], grid: Grid, aoi_geometry: shapely.Geometry) -> None:
    """Prefer products that need no reprojection, then the newest baseline, then the tile that covers most."""
    coverage = {
        source: round(Aoi(source.footprint, source.crs).to_grid_crs(grid).intersection(aoi_geometry).area, -3)
        for source in {scene.finest_grid for scene in scenes if scene.kind == "product"}
    }
    for scene in scenes:
        if scene.kind == "product":
            source = scene.finest_grid
            scene.priority = is_same_crs(source.crs, grid.crs), scene.processing[:5], coverage[source]


def _drop_redundant_scenes(
    scenes: list[Scene],
    blocks: list[Grid],
    aoi_geometry: shapely.Geometry,
    imagery: ImagerySettings,
    pool: Executor,
    notes: list[str],
) -> list[Scene]:
    """Drop each duplicate that adds no pixel, if its calibration would need its pixels to be read."""

    def find_costly_duplicates(group: list[Scene]) -> list[Scene]:
        if not any(needs_pixel_sample(scene, imagery) for scene in group[1:]):
            return []
        redundant = find_redundant_scenes(group, blocks, aoi_geometry, imagery)
        return [scene for scene in redundant if needs_pixel_sample(scene, imagery)]

    groups = group_by_acquisition([scene for scene in scenes if scene.kind == "product"])
    dropped = {id(scene): scene.id for group in pool.map(find_costly_duplicates, groups) for scene in group}
    if dropped:
        notes.append(
            f"{format_count(len(dropped), 'scene')} did not have to be read, as another scene of the same acquisition "
            f"covers the area: {format_list(dropped.values(), 3)}."
        )
    return [scene for scene in scenes if id(scene) not in dropped]


def _is_ready_made(scenes: list[Scene], imagery: ImagerySettings) -> bool:
    is_single_image = len(group_by_acquisition(scenes)) == 1 and not imagery.seasons
    has_uniform_calibration = len({(scene.calibration.scale, scene.calibration.offset) for scene in scenes}) == 1
    is_unmasked_file = all(scene.kind == "file" and not (scene.masks or scene.detected_mask) for scene in scenes)
    return is_single_image and has_uniform_calibration and is_unmasked_file


def _get_ready_made_encoding(scenes: list[Scene], bands: list[str], has_other_bands: bool) -> dict[str, Any]:
    """Return the `Composite` fields that keep a single image's stored values."""
    headers = [scene.assets[band].header for scene in scenes for band in bands]
    dtype = np.result_type(*(header.dtype for header in headers))
    if dtype.kind == "f" or dtype.itemsize > 4:
        dtype, nodata = np.result_type(dtype, np.float32), math.nan
    elif all(header.nodata == 0 for header in headers) and not has_other_bands:
        nodata = 0
    else:  # 0 may be a real value
        dtype = np.dtype(np.uint16) if dtype == np.uint8 else dtype
        nodata = int(np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min)
    scale, offset = scenes[0].calibration.scale or REFLECTANCE_SCALE, scenes[0].calibration.offset or 0.0
    return {"is_ready_made": True, "dtype": dtype.name, "nodata": nodata, "scale": scale, "offset": offset}


def _encode_scene(scene: Scene) -> dict[str, Any]:
    return {
        "id": redact_secrets(scene.id),
        "date": scene.acquisition_date and scene.acquisition_date.isoformat(),
        "acquisition": scene.acquisition,
        "cloud": scene.cloud_percent,
        "mask": "temporal detection" if scene.detected_mask else "+".join(scene.masks) or "none",
        "scale": scene.calibration.scale,
        "offset": round((scene.calibration.offset or 0) / REFLECTANCE_SCALE),
        "offset_reason": scene.calibration.reason,
    }
