"""Predict from the masks which scenes and blocks a composite reads.

Compositing reads whatever it needs, so a plan affects the speed of a download, and never a pixel.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor

import numpy as np
import shapely
from rasterio.windows import Window

from ..config.imagery import ImagerySettings
from ..geo.aoi import rasterise_geometry
from ..geo.grid import Grid
from ..io.raster import list_needed_parts, list_window_ranges
from ..io.remote_file import Download, FileRange
from ..sensors import sentinel2
from ..sensors.registry import get_mask_rules
from .cloud_masks import SceneMask, find_source_window
from .scene import Scene, group_by_acquisition

BLOCK_SIZE = 1024  # that of the catalogues' COGs, so that each block is decoded once
_MAX_ROOF_FRACTION = 0.1  # of a block; more pixels that are nearly always flagged are snow or persistent cloud


def list_extent_ranges(scenes: list[Scene], layers: Iterable[str], grid: Grid) -> list[FileRange]:
    """Return the remote blocks of `layers` under the whole of `grid`, regardless of masks and duplicates."""
    assets = [scene.assets[layer] for scene in scenes for layer in layers if layer in scene.assets]
    assets = [asset for asset in assets if asset.header.remote]
    windows = {source: find_source_window(grid, source) for source in {asset.grid for asset in assets}}
    return [
        file_range
        for asset in assets
        if (window := windows[asset.grid])
        for file_range in list_window_ranges(asset.header, [asset.band_number], [window])
    ]


def list_mask_ranges(scenes: list[Scene], grid: Grid) -> list[FileRange]:
    return [item for scene in scenes for item in list_extent_ranges([scene], _list_separate_masks(scene), grid)]


def plan_tile_reads(
    scenes: list[Scene],
    bands: list[str],
    tile: Grid,
    anchor_grid: Grid,
    aoi_geometry: shapely.Geometry,
    imagery: ImagerySettings,
    pool: Executor,
) -> list[FileRange]:
    """Return the remote blocks that one period's median over `tile` needs, in the order of their use."""
    acquisitions = group_by_acquisition(scenes)

    def plan_block(block: Grid) -> list[tuple[tuple[int, int], list[FileRange]]]:
        aoi_mask, entries = rasterise_geometry(aoi_geometry, block, all_touched=True), []
        claims = [
            (scene, np.packbits(is_claimed), np.packbits(is_cloudy))
            for group in acquisitions
            for scene, is_claimed, is_cloudy in _iter_claims(group, block, aoi_mask, imagery)
        ]
        possible_roofs = _find_possible_roofs(claims)
        for scene, is_claimed, is_cloudy in claims:
            needed_bits = is_claimed & (~is_cloudy | possible_roofs)
            is_needed = np.unpackbits(needed_bits, count=aoi_mask.size).view(bool).reshape(block.shape)
            parts_by_layout: dict[object, list[Window]] = {}
            for band_index, asset in enumerate(scene.assets[band] for band in bands):
                header = asset.header
                layout = header.grid, header.image and header.image.block_shape, header.remote is None
                if layout not in parts_by_layout:
                    parts_by_layout[layout] = list_needed_parts(header, block, is_needed)
                ranges = list_window_ranges(header, [asset.band_number], parts_by_layout[layout])
                entries.append(((round(header.grid.pixel_metres), band_index), ranges))
        return entries

    blocks = map(tile.crop_window, tile.split_windows(BLOCK_SIZE, anchor_grid, merge_slivers=True))
    with Download(mask_ranges := list_mask_ranges(scenes, tile)).run_in_background():
        entries = [entry for block_entries in pool.map(plan_block, blocks) for entry in block_entries]
    return mask_ranges + [
        file_range for _, ranges in sorted(entries, key=lambda entry: entry[0]) for file_range in ranges
    ]


def find_redundant_scenes(
    group: list[Scene], blocks: list[Grid], aoi_geometry: shapely.Geometry, imagery: ImagerySettings
) -> list[Scene]:
    """Return the scenes of one acquisition whose every pixel of the AOI is observed by a preferred scene's mask."""
    gap_layers = {layer for layer, rule in get_mask_rules().items() if rule.marks_gaps}
    redundant = group[1:] if all(gap_layers.intersection(_list_separate_masks(scene)) for scene in group) else []
    for block in blocks:
        if redundant:
            claims = _iter_claims(group, block, rasterise_geometry(aoi_geometry, block), imagery)
            used_ids = {id(scene) for scene, is_claimed, _ in claims if is_claimed.any()}
            redundant = [scene for scene in redundant if id(scene) not in used_ids]
    return redundant


def _iter_claims(
    group: list[Scene], block: Grid, is_unfilled: np.ndarray, imagery: ImagerySettings
) -> Iterator[tuple[Scene, np.ndarray, np.ndarray]]:
    """Yield each scene of an acquisition, the pixels that it is the first to observe, and its cloud flags."""
    for scene in group:
        if is_unfilled.any() and find_source_window(block, scene.finest_grid):
            is_cloudy, is_missing = SceneMask.read(scene, _list_separate_masks(scene), block, imagery).resample(block)
            is_missing = is_missing | scene.find_outside_pixels(block)
            yield scene, is_unfilled & ~is_missing, is_cloudy
            is_unfilled = is_unfilled & is_missing


def _find_possible_roofs(claims: list[tuple[Scene, np.ndarray, np.ndarray]]) -> np.ndarray | np.uint8:
    """Return the packed mask of pixels that may be roofs, whose flagged dates are read too."""
    if len(claims) < sentinel2.ROOF_MIN_DATES:
        return np.uint8(0)
    observed_count, flagged_count = np.zeros((2, 8 * claims[0][1].size), np.uint16)
    for _, is_claimed, is_cloudy in claims:
        observed_count += np.unpackbits(is_claimed)
        flagged_count += np.unpackbits(is_claimed & is_cloudy)
    is_possible = sentinel2.is_nearly_always_flagged(observed_count, flagged_count)
    return np.packbits(is_possible) if is_possible.mean() <= _MAX_ROOF_FRACTION else np.uint8(0)


def _list_separate_masks(scene: Scene) -> list[str]:
    """Return the mask layers that can be read without downloading a band."""
    band_hrefs = {scene.assets[band].href for band in scene.bands}
    return [layer for layer in scene.masks if scene.assets[layer].href not in band_hrefs]
