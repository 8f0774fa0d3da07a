"""The Earth Engine backend: plan a composite from the settings, then render its tiles or create a mapper."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from affine import Affine
from rasterio.windows import Window

from ..._utils.formatting import format_count, format_megabytes
from ...config.project import Project
from ...core.bands import format_period_name
from ...errors import ProjectError, UnreadableFileError
from ...geo.aoi import Aoi, list_aoi_windows
from ...geo.grid import Grid
from ...io.layer_tile_store import LayerTileStore
from ...io.tile_store import TileStore
from ...sensors import landsat, sentinel2
from ...sources.composite import Composite
from ...sources.grid_selection import make_aligned_grid, parse_configured_crs, validate_grid_size
from ...sources.search import get_search_date, validate_search_bounds
from .client import connect_client
from .collection_search import SCORE_BAND, CollectionSource, find_scenes, group_scenes_by_period
from .composite_asset import plan_asset_composite
from .compositing import CompositeImage
from .download import Download, choose_tile_size, fill_store
from .encoding import to_ee_geometry
from .mapper import EarthEngineMapper
from .temporal import fill_temporal_store

logger = logging.getLogger(__name__)


class EarthEngine:
    def __init__(self, project: Project, aoi: Aoi | None) -> None:
        self.project, self.imagery = project, project.imagery
        self.source, self.aoi = (
            CollectionSource.from_settings(project.imagery),
            validate_search_bounds(project.imagery, aoi),
        )

    def list_input_files(self) -> list[Path]:
        return []

    def get_cache_inputs(self) -> Any:
        threshold = self.project.earthengine.cloud_score_threshold if SCORE_BAND in self.source.masks else None
        return threshold, get_search_date(self.imagery)

    def validate_scenes(self) -> None:
        """Do nothing, as `plan_composite` reads no pixel."""

    def plan_composite(self, read_errors: Sequence[UnreadableFileError] = ()) -> Composite:
        grid, notes = self.project.grid or self._select_grid(), list[str]()
        connect_client(self.project)
        bands = [format_period_name(band, period.name) for period in self.imagery.periods for band in self.source.bands]
        composite = Composite(grid, bands, [], sensor_name=landsat.LANDSAT.name if self.source.is_landsat else None)
        composite = replace(composite, source_metres=self._native_metres, is_regridded=grid != self._select_grid())
        if self.source.asset_id:
            return plan_asset_composite(self.source.asset_id, composite)
        # The search is slow with a detailed geometry, and does not need one.
        search_geometry = self.aoi.to_grid_crs(grid).convex_hull.simplify(grid.transform.a)
        scenes = find_scenes(self.source, self.imagery, to_ee_geometry(search_geometry, grid), notes)
        group_scenes_by_period(scenes, self.imagery)
        return replace(composite, scenes=scenes, notes=notes)

    def render_composite(self, composite: Composite, directory: Path) -> TileStore:
        connect_client(self.project)
        logger.info("Downloading %s from Earth Engine.", self._describe_pixels(composite))
        image, aoi_geometry = CompositeImage(self.project, composite), self.aoi.to_grid_crs(composite.grid)
        store = composite.create_tile_store(directory, self._list_windows(composite), self.imagery)
        if isinstance(store, LayerTileStore):
            fill_temporal_store(store, image, aoi_geometry)
        else:
            download = Download.from_images([image.image, image.counts], store.specs)
            fill_store(store, download, aoi_geometry, self.project.earthengine.requests, "Compositing")
        return store

    def create_mapper(self, composite: Composite, is_for_training: bool = True) -> EarthEngineMapper | None:
        if is_for_training and not self._can_train_remotely(composite):
            return None
        connect_client(self.project)
        mapper = EarthEngineMapper(self.project, composite, self.aoi.to_grid_crs(composite.grid))
        return mapper.drop_cloudy_seasons() if is_for_training else mapper

    def describe_download(self, composite: Composite) -> list[str]:
        if self._can_train_remotely(composite):
            return []
        alternative = 'features = ["indices", "context"] omits the periods, and ' * bool(composite.temporal_periods)
        return [
            f"The model is trained and applied on this machine, from a download of {self._describe_pixels(composite)}"
            + (", besides the layers." if self.project.layers else ".")
            + f' Under [model], {alternative}kind = "rf" runs in Earth Engine.' * (self.project.model.kind == "auto")
        ]

    def _can_train_remotely(self, composite: Composite) -> bool:
        model = self.project.model
        has_layers = self.project.layers or composite.temporal_periods
        needs_pixels = model.majority > 1 or model.min_mapping_unit or self.project.outputs.probabilities
        return model.model_name in ("rf", "cart") and not (has_layers or needs_pixels)

    def _count_downloaded_bands(self, composite: Composite) -> int:
        return len(composite.bands) * (1 + len(composite.temporal_periods)) + len(self.imagery.periods)

    def _list_windows(self, composite: Composite) -> list[Window]:
        size = min(self.project.compute.tile_size, choose_tile_size(self._count_downloaded_bands(composite)))
        return list_aoi_windows(composite.grid, self.aoi, size)

    def _describe_pixels(self, composite: Composite) -> str:
        pixel_count = sum(window.width * window.height for window in self._list_windows(composite))
        size, periods = 2 * pixel_count * self._count_downloaded_bands(composite), composite.temporal_periods
        medians = f" and the medians of {format_count(len(periods), 'period')}" if periods else ""
        return f"the composite{medians} ({format_megabytes(size)} uncompressed)"

    @property
    def _native_metres(self) -> float:
        return min(sentinel2.METRES.get(band, landsat.METRES) for band in self.source.bands)

    def _select_grid(self) -> Grid:
        crs, metres = parse_configured_crs(self.imagery), self.imagery.resolution
        if self.source.is_landsat and not (crs or metres):
            # USGS's own grid: the northern code of the zone in both hemispheres, with edges at odd multiples of 15 m.
            grid = make_aligned_grid(self.aoi.utm_crs.replace(":327", ":326"), landsat.METRES, self.aoi)
            aligned_grid = replace(grid, transform=grid.transform @ Affine.translation(0.5, 0.5))
        else:
            aligned_grid = make_aligned_grid(crs or self.aoi.utm_crs, metres or self._native_metres, self.aoi)
        aoi_geometry = self.aoi.to_grid_crs(aligned_grid)
        if aoi_geometry.is_empty:
            raise ProjectError(f"imagery.crs can't hold the aoi ({self.aoi}). Remove the key, to use its UTM zone.")
        grid = aligned_grid.cover_bounds(aoi_geometry.bounds)
        validate_grid_size(grid, self.project.compute.max_area_km2)
        return grid
