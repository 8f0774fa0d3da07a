"""Per-tile compositing tasks. They can run on any thread or worker."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import groupby, product

import numpy as np
from rasterio.windows import Window

from ..._utils.parallel import open_thread_pool
from ...config.imagery import ImagerySettings
from ...core.bands import REFLECTANCE_SCALE
from ...geo.aoi import rasterise_geometry
from ...geo.grid import Grid, is_same_crs
from ...geo.resampling import get_pixel_mapping
from ...io.nodata import MIN_FILL_BANDS, find_fill_pixels
from ...sensors import sentinel2
from ...sources.band_reader import read_bands
from ...sources.cloud_masks import PackedMask, SceneMask, find_source_window
from ...sources.read_plan import BLOCK_SIZE
from ...sources.scene import Scene, group_by_acquisition
from ..temporal_tile import PartWriter, TemporalTile
from .float_median import compute_float_median
from .median_kernel import MASKED_VALUE, NODATA_VALUE, compute_masked_median, harmonise_values
from .planning import LocalComposite

STACK_BYTES = 650_000_000  # at 2.5 bytes a value, which allows for merged slivers


def render_tile(
    composite: LocalComposite,
    window: Window,
    imagery: ImagerySettings,
    thread_count: int,
    write_part: PartWriter | None,
) -> tuple[Sequence[np.ndarray], list[tuple[int, Window, np.ndarray]]]:
    """Return a tile's array for each of the composite's raster specs, and the unwritten parts of its temporal layer.

    Each part goes to `write_part` as soon as it is complete. A Dask worker has none, and returns them all.
    """
    tile, parts = composite.grid.crop_window(window), list[tuple[int, Window, np.ndarray]]()
    if composite.is_ready_made:
        return _mosaic_image_tile(composite, tile), parts
    bands, float_bands, temporal = composite.input_bands, composite.float_bands, None
    is_float, is_outside = np.isin(bands, float_bands), ~rasterise_geometry(composite.aoi_geometry, tile)
    medians = np.full((len(composite.periods), len(bands), *tile.shape), composite.nodata, composite.dtype)
    counts = np.zeros((len(composite.periods), *tile.shape), np.uint16)
    if composite.temporal_periods:
        temporal = TemporalTile.from_composite(
            composite, window, write_part or (lambda *part: parts.append(part)), is_outside
        )
    with open_thread_pool(thread_count) as pool:
        for scenes, median, count in zip(composite.periods, medians, counts, strict=True):
            if not (scenes := [scene for scene in scenes if find_source_window(tile, scene.finest_grid)]):
                continue
            if float_bands:
                float_temporal = temporal if is_float.all() else None
                median[is_float], count[:] = compute_float_median(scenes, composite, tile, imagery, float_temporal)
            if not is_float.all():
                stored = np.zeros(((~is_float).sum(), *tile.shape), np.uint16) if float_bands else median
                _SeasonCompositor(scenes, composite, tile, imagery, pool, temporal).write_median(stored, count)
                if float_bands:
                    median[~is_float] = np.where(stored == NODATA_VALUE, np.float32("nan"), stored)
    if is_outside.any():
        np.copyto(medians, medians.dtype.type(composite.nodata), where=is_outside)
        counts[:, is_outside] = 0
    return [medians, counts, *([temporal.clear_bits] if temporal else ())], parts


def _mosaic_image_tile(composite: LocalComposite, tile: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the stored values of one image, mosaicked from its shards, and a uint16 valid mask."""
    values = np.full((len(composite.bands), *tile.shape), composite.nodata, composite.dtype)
    aoi_mask = rasterise_geometry(composite.aoi_geometry, tile)
    specs, is_mapped = composite.band_specs, np.zeros(tile.shape, bool)
    # A pixel is taken whole from one shard. Each season has its own gaps.
    periods = {spec.name: spec.period if spec.role else "" for spec in specs if not spec.layer}
    for period_index, period in enumerate(dict.fromkeys(periods.values())):
        required = [name for name in periods if periods[name] == period]
        optional = [spec.name for spec in specs if spec.layer and not period_index]
        is_unfilled = aoi_mask.copy()
        for scene in group_by_acquisition(composite.periods[0])[0]:
            layers = dict(read_bands(scene, required + optional, tile, is_unfilled))
            if len(layers) < len(required + optional):
                continue
            copy_mask = is_unfilled & ~find_fill_pixels([layers[band].data for band in required], composite.scale)
            for band in required:
                copy_mask &= ~np.ma.getmaskarray(layers[band])
                if scene.assets[band].header.nodata == 0:
                    copy_mask &= layers[band].data != 0
            for band, layer in layers.items():
                target = values[composite.bands.index(band)]
                band_mask = copy_mask & ~np.ma.getmaskarray(layer) if band in optional else copy_mask
                np.copyto(target, layer.data, "unsafe", band_mask)
                if composite.nodata > 0:  # a saturated value must not equal the nodata value
                    target[band_mask & (target == composite.nodata)] -= 1
            is_unfilled &= ~copy_mask
            is_mapped |= copy_mask
    return values, is_mapped.astype(np.uint16)


@dataclass
class _Block:
    """A part of a tile, whose stack of dates is in memory at once."""

    grid: Grid
    is_needed: np.ndarray
    is_unmasked: np.ndarray | None  # roofs, whose cloud flags are ignored
    flags: dict[int, list[np.ndarray]] = field(default_factory=dict)  # packed results of `_get_flags`, by id(scene)


class _SeasonCompositor:
    """Computes one season's median over one tile, by block and by file to bound memory use."""

    def __init__(
        self,
        scenes: list[Scene],
        composite: LocalComposite,
        tile: Grid,
        imagery: ImagerySettings,
        pool: Executor,
        temporal: TemporalTile | None,
    ) -> None:
        self.scenes, self.tile, self.imagery, self.pool = scenes, tile, imagery, pool
        self.bands = [band for band in composite.input_bands if band not in composite.float_bands]
        self.aoi_geometry = composite.aoi_geometry
        self.observations, self.temporal = group_by_acquisition(scenes), temporal
        self.period_rows = temporal.sort_observations(self.observations) if temporal else []
        self.reference_assets = max(scenes, key=lambda scene: scene.priority).assets
        self.roof_mask = np.zeros(tile.shape, bool)
        self.masks: dict[int, SceneMask] = {}  # by id(scene); a duplicate's are read only if it is needed
        self.edge_fill: dict[int, PackedMask] = {}  # by id(scene); only scenes with edge fill in this tile
        self.buffer = np.empty(0, np.uint16)
        self.write_task: Future[None] | None = None

    def write_median(self, median: np.ndarray, count: np.ndarray) -> None:
        count[:] = MASKED_VALUE
        # Bands that share a file are read together, as their pixels may be interleaved.
        bands_by_file = [list(group) for _, group in groupby(self.bands, lambda band: self.reference_assets[band].href)]
        grids = [self.tile, *(self._select_native_grid(bands) for bands in bands_by_file[1:])]
        for grid in dict.fromkeys(grids):
            groups = [bands for bands, native_grid in zip(bands_by_file, grids, strict=True) if native_grid == grid]
            working_grid = self.tile if self.edge_fill or self.roof_mask.any() else grid
            values, clear_count = self._compute_medians(groups, working_grid)
            pixel_mapping = get_pixel_mapping(working_grid, self.tile)
            assert pixel_mapping
            rows, columns = pixel_mapping.window.toslices()
            for band, layer in values.items():
                median[self.bands.index(band)] = pixel_mapping.resample_array(layer[rows, columns])
            np.minimum(count, pixel_mapping.resample_array(clear_count[rows, columns]), out=count)
        if self.write_task:
            self.write_task.result()

    def _select_native_grid(self, bands: list[str]) -> Grid:
        """Return the native grid of `bands` if it is coarser and all scenes and masks align to it, else the tile.

        Compositing 20 m bands on their native grid takes a quarter of the work.
        """
        source_grid = self.reference_assets[bands[0]].grid
        grids = {scene.assets[name].grid for scene in self.scenes for name in (*bands, *scene.masks)}
        is_coarser = is_same_crs(source_grid.crs, self.tile.crs) and source_grid.pixel_metres > self.tile.pixel_metres
        is_aligned = source_grid.is_axis_aligned and self.tile.is_axis_aligned
        is_shared = is_coarser and is_aligned and all(grid.find_pixel_offset(source_grid) for grid in grids)
        return source_grid.cover_geometry(self.tile.footprint) if is_shared else self.tile

    def _compute_medians(self, groups: list[list[str]], grid: Grid) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return each band's median and the clear count, and write the medians of the periods."""
        medians = {band: np.empty(grid.shape, np.uint16) for bands in groups for band in bands}
        clear_count = np.full(grid.shape, MASKED_VALUE, np.uint16)
        max_band_count = max(map(len, groups))
        height = width = BLOCK_SIZE if max_band_count == 1 else BLOCK_SIZE // 2
        while height > 1 and 2.5 * max_band_count * len(self.observations) * height * width > STACK_BYTES:
            height //= 2
        blocks = []
        for window in grid.split_windows(width, self.reference_assets[groups[0][0]].grid, height, merge_slivers=True):
            block_grid, slices = grid.crop_window(window), window.toslices()
            roofs = self.roof_mask[slices] if grid == self.tile and self.roof_mask[slices].any() else None
            aoi_mask = rasterise_geometry(self.aoi_geometry, block_grid, all_touched=True)
            blocks.append((slices, _Block(block_grid, aoi_mask, roofs)))
        for bands, (slices, block) in product(groups, blocks):  # file by file, which is the order of a download
            results = self._reduce_stacks(bands, block)
            if bands[0] == self.bands[0] and (roofs := self._detect_roofs(block, *results[0][:2])).any():
                self.roof_mask[slices] = block.is_unmasked = roofs
                results = self._reduce_stacks(bands, block)
            for band, (median, count, series) in zip(bands, results, strict=True):
                medians[band][slices] = median.reshape(block.grid.shape)
                np.minimum(clear_count[slices], count.reshape(block.grid.shape), out=clear_count[slices])
                if self.temporal:
                    if self.write_task:  # one at a time, which bounds memory use
                        self.write_task.result()
                    self.write_task = self.pool.submit(self._write_series, band, series, block.grid)
        return medians, clear_count

    def _write_series(self, band: str, series: np.ndarray, grid: Grid) -> None:
        if self.temporal and (mapping := get_pixel_mapping(grid, self.tile)):
            self.temporal.write_series(self.bands.index(band), series, *mapping.crop_target(self.tile.shape))

    def _reduce_stacks(self, bands: list[str], block: _Block) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return each band's median, its clear count, and the median of each period."""
        results = []
        for stack in self._read_stack(bands, block):
            medians = self.pool.map(
                lambda rows: compute_masked_median(rows)[0], [stack[rows] for rows in self.period_rows]
            )
            series = np.array(list(medians), np.uint16).reshape(-1, *block.grid.shape)
            results.append((*compute_masked_median(stack, self.pool), series))
        return results

    def _read_stack(self, bands: list[str], block: _Block) -> np.ndarray:
        """Return harmonised values as (bands, observations, pixels), in a buffer that the next call overwrites."""
        size = len(bands) * len(self.observations) * block.is_needed.size
        if self.buffer.size < size:
            self.buffer = np.empty(0, np.uint16)  # free the previous buffer before allocating
            self.buffer = np.empty(size, np.uint16)
        stack = self.buffer[:size].reshape(len(bands), len(self.observations), -1)

        def read_observation(scenes: list[Scene], rows: np.ndarray) -> None:
            rows[:], is_unfilled = NODATA_VALUE, block.is_needed
            for index, scene in enumerate(scenes):
                if index:
                    is_unfilled = is_unfilled & (rows == NODATA_VALUE).any(axis=0).reshape(block.grid.shape)
                if not is_unfilled.any():
                    break
                self._fill_rows(scene, bands, block, is_unfilled, rows)

        list(self.pool.map(read_observation, self.observations, stack.swapaxes(0, 1)))
        return stack

    def _fill_rows(
        self, scene: Scene, bands: list[str], block: _Block, is_unfilled: np.ndarray, rows: np.ndarray
    ) -> None:
        """Write the scene's harmonised `bands` where `rows` has no data. Blocks with no clear pixel are not read."""
        is_cloudy, is_missing = self._get_flags(scene, block)
        is_needed = is_unfilled > (is_cloudy if is_missing is None else is_cloudy | is_missing)  # "and not"
        scale, offset = scene.calibration.scale or REFLECTANCE_SCALE, scene.calibration.offset or 0
        layers = dict(read_bands(scene, bands, block.grid, is_needed))
        for band, row in zip(bands, rows, strict=True):
            raw = layers[band].filled(0) if band in layers else np.zeros(block.grid.shape, np.uint16)
            if band == self.bands[0]:
                self._record_edge_fill(scene, block.grid, (raw == sentinel2.EDGE_FILL) & is_needed)
            if edge_fill := self.edge_fill.get(id(scene)):
                raw[edge_fill.resample(block.grid)] = 0
            if is_missing is not None:
                raw[is_missing] = 0
            harmonise_values(raw.ravel(), is_cloudy.ravel(), scale / REFLECTANCE_SCALE, offset / REFLECTANCE_SCALE, row)

    def _get_flags(self, scene: Scene, block: _Block) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the scene's cloudy pixels in `block`, and its missing pixels if it has any."""
        if id(scene) not in self.masks:
            self.masks[id(scene)] = SceneMask.read(scene, scene.masks, self.tile, self.imagery)
        if id(scene) not in block.flags:
            is_cloudy, is_missing = self.masks[id(scene)].resample(block.grid)
            block.flags[id(scene)] = [np.packbits(is_cloudy), *([np.packbits(is_missing)] if is_missing.any() else [])]
        is_cloudy, *gaps = (
            np.unpackbits(bits, count=block.is_needed.size).view(bool).reshape(block.grid.shape)
            for bits in block.flags[id(scene)]
        )
        return is_cloudy if block.is_unmasked is None else is_cloudy & ~block.is_unmasked, gaps[0] if gaps else None

    def _record_edge_fill(self, scene: Scene, block_grid: Grid, is_fill: np.ndarray) -> None:
        """Add those of the candidates `is_fill` that are `EDGE_FILL` in every further band to `edge_fill`.

        Further bands are read only while candidates remain, infrared first because it excludes most dark surfaces.
        """
        if len(self.bands) < MIN_FILL_BANDS or not is_fill.any():
            return
        for _, layer in read_bands(scene, self.bands[:0:-1], block_grid, is_fill):
            is_fill &= layer.data == sentinel2.EDGE_FILL
            if not is_fill.any():
                return
        recorded, offset = self.edge_fill.get(id(scene)), block_grid.find_pixel_offset(self.tile)
        assert offset, "the first band is composited on the tile's grid"
        tile_fill = recorded.resample(self.tile) if recorded else np.zeros(self.tile.shape, bool)
        tile_fill[offset[0] : offset[0] + block_grid.height, offset[1] : offset[1] + block_grid.width] |= is_fill
        self.edge_fill[id(scene)] = PackedMask.from_array(self.tile, tile_fill)

    def _detect_roofs(self, block: _Block, clear_median: np.ndarray, clear_count: np.ndarray) -> np.ndarray:
        """Return a mask of roofs: pixels that are flagged on nearly every date but whose first band is stable.

        `self.buffer` must hold the first band's stack.
        """
        date_count, roof_mask = len(self.observations), np.zeros(block.grid.shape, bool)
        is_rarely_clear = clear_count <= int((1 - sentinel2.ROOF_FLAGGED_FRACTION) * date_count + 1e-9)
        candidates = np.flatnonzero(is_rarely_clear & block.is_needed.ravel())
        if date_count < sentinel2.ROOF_MIN_DATES or not candidates.size:
            return roof_mask
        observed_count = np.zeros(candidates.size, np.uint16)
        for row in self.buffer[: date_count * clear_count.size].reshape(date_count, -1):
            observed_count += row[candidates] != NODATA_VALUE
        is_flagged = sentinel2.is_nearly_always_flagged(observed_count, observed_count - clear_count[candidates])
        if is_flagged.any():
            candidates, observed_count = candidates[is_flagged], observed_count[is_flagged]
            roof_mask.flat[candidates] = True
            unmasked = self._read_stack(self.bands[:1], _Block(block.grid, roof_mask, roof_mask, block.flags))[0]
            median = compute_masked_median(unmasked)[0][candidates].astype(np.float32)
            stable_count = sum(
                np.abs(row[candidates] - median) <= sentinel2.ROOF_TOLERANCE * median for row in unmasked
            )
            # Snow and persistent cloud are also stable, but their clear observations have different values.
            matches_clear = np.abs(clear_median[candidates] - median) <= sentinel2.ROOF_TOLERANCE * median
            is_stable = (median > 0) & (stable_count >= sentinel2.ROOF_STABLE_FRACTION * observed_count)
            roof_mask.flat[candidates] = is_stable & (matches_clear | (clear_count[candidates] == 0))
        return roof_mask
