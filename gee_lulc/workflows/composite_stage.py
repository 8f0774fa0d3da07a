"""The composite stage: reuse the published composite, or plan, render and stage a new one."""

import platform
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.windows import Window

from .._utils.hashing import compute_cache_key, get_file_state
from .._utils.urls import redact_secrets
from ..config.model import ModelSettings
from ..config.project import Project
from ..core.bands import TEMPORAL
from ..engines import open_engine
from ..errors import UnreadableFileError
from ..geo.aoi import list_aoi_windows, rasterise_geometry
from ..io.cog import write_cog
from ..io.layer_tile_store import LayerTileStore
from ..io.raster import limit_gdal_cache
from ..io.raster_layer import RasterLayer
from ..io.tile_store import TileStore
from ..io.workspace import Workspace
from ..labels.training_polygons import TrainingPolygons
from ..sources.composite import Composite, make_no_valid_pixels_error
from .layer_stages import LayerStages
from .project_inputs import get_sampling_inputs, read_aoi
from .stage import Stage

COMPOSITE_FILES = ["composite.tif", "clear_count.tif"]
_LIBRARIES = ("numpy", "numba", "rasterio", "geopandas", "shapely", "scikit-learn", "earthengine-api")


class CompositeStage(Stage):
    def __init__(self, project: Project, workspace: Workspace, fresh: bool, with_temporal: bool) -> None:
        self.project, self.aoi = project, read_aoi(project)
        self.engine = open_engine(project, self.aoi)
        self.input_files = self.engine.list_input_files()
        super().__init__(
            workspace,
            "composite",
            project.engine,
            project.imagery.model_dump(),
            self.aoi and (self.aoi.geometry.wkb_hex, self.aoi.crs),
            self.engine.get_cache_inputs(),
            list(map(get_file_state, self.input_files)),
        )
        if fresh:
            workspace.delete_stage_directories(include_persistent=True)
        self.layers = LayerStages(project, self.aoi, self, fresh, with_temporal)
        published = Composite.from_run_record(workspace.record) if not fresh and self.is_published else None
        self.is_reused = bool(
            published and published.has_grid(project.grid) and self.layers.reuse_temporal_layer(published)
        )
        self.seconds: dict[str, float] = {}
        self.clear_pixel_count = 0
        self._write_task: Future[None] | None = None

    @classmethod
    @contextmanager
    def open(
        cls, project: Project, output_names: list[str], fresh: bool = False, with_temporal: bool = False
    ) -> Iterator["CompositeStage"]:
        """Lock the output directory, and verify that `output_names` may be written there.

        `with_temporal` makes the temporal layer even if the project's model does not take it.
        """
        with limit_gdal_cache(), Workspace.lock_directory(project.output_directory) as workspace:
            stage = cls(project, workspace, fresh, with_temporal)
            vector_sources = [*([project.aoi] if isinstance(project.aoi, str) else []), *project.training.polygons]
            vector_sources += [*project.training.test_polygons, *(entry.source for entry in project.corrections)]
            inputs = [*stage.input_files, *map(project.resolve_path, vector_sources)]
            inputs += [path for builder in stage.layers.builders for path in builder.list_input_files()]
            workspace.validate_output_names([*output_names, *stage.layers.file_names], inputs)
            try:
                yield stage
            except Exception:
                if stage._write_task:  # it must finish before the lock is released
                    stage._write_task.exception()
                raise

    @contextmanager
    def measure_time(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = round(time.perf_counter() - start, 3)

    @cached_property
    def composite(self) -> Composite:
        if self.is_reused:
            return self.layers.add_temporal_periods(Composite.from_run_record(self.workspace.record))
        with self.measure_time("find scenes"):
            return self.layers.add_temporal_periods(self.engine.plan_composite())

    def derive_pixel_stage(self, name: str, *inputs: Any) -> Stage:
        """Return a stage that reads the composite's pixels. The same settings may find other scenes in a catalogue."""
        return self.derive_stage(name, self.composite.to_json(), *inputs)

    def render_raster(self, write: bool = True) -> Path:
        """Return a local raster of the composite. With `write`, its GeoTIFFs are staged in the background.

        This replaces `composite` if a scene proves unreadable.
        """
        if self.is_reused:
            return self.workspace.directory / "composite.tif"
        tiles = self._render_tiles()
        mosaics = [tiles.write_mosaic(Path(name).stem) for name in COMPOSITE_FILES]
        self._count_clear_pixels(mosaics[1], tiles.windows)
        if write:
            executor = ThreadPoolExecutor(1)
            self._write_task = executor.submit(self._write_files, mosaics)
            executor.shutdown(wait=False)
            if isinstance(tiles, LayerTileStore):
                with self.measure_time(TEMPORAL):
                    self.layers.stage_temporal_layer(tiles, self.composite, self.clear_pixel_count)
        return mosaics[0]

    @property
    def uses_temporal(self) -> bool:
        return self.layers.uses_temporal(self.composite)

    def open_model_layers(self, settings: ModelSettings) -> list[RasterLayer]:
        """Return the layers for a model with `settings`, which may differ from the project's."""
        _ = self.predictor_layers
        return self.layers.open_model_layers(self.composite, settings)[1]

    @cached_property
    def predictor_layers(self) -> list[RasterLayer]:
        """The project's layers, reused or staged on first use, which must follow `render_raster`."""
        with self.measure_time("layers") if self.project.layers else nullcontext():
            return self.layers.render_layers(self.composite, self.key)

    @property
    def is_current(self) -> bool:
        """Whether the published composite and layers are all those that the settings describe."""
        return self.is_reused and self.layers.is_current(self.composite, self.key)

    @property
    def layer_keys(self) -> list[str]:
        return self.layers.list_keys(self.composite, self.key)

    @property
    def reused_names(self) -> list[str]:
        return [self.name] * self.is_reused + self.layers.reused_names

    def wait_for_files(self) -> dict[str, tuple[str, list[str]]]:
        """Return the entries of the composite and the layers for `Workspace.publish_files`, once they are staged."""
        if self._write_task is None:
            return self.layers.staged
        self._write_task.result()
        return {self.name: (self.key, self._file_names)} | self.layers.staged

    def get_samples_key(self, polygons: TrainingPolygons) -> str:
        """Return the key of the composite, the labels and the split, which comparisons and suggestions read."""
        class_names = [map_class.name for map_class in polygons.legend]
        return compute_cache_key(
            self.key,
            [stage.key for stage in self.layers.list_stages(self.composite, self.key)],
            get_sampling_inputs(self.project, polygons),
            class_names,
        )

    def compute_unmapped_fraction(self, mapped_pixel_count: int) -> float:
        """Return the fraction of the AOI or, without one, of the imagery's extent."""
        grid = self.composite.grid
        if self.aoi is None:
            return max(0.0, 1 - mapped_pixel_count / (self.composite.extent_pixels or grid.width * grid.height))
        geometry = self.aoi.to_grid_crs(grid)
        aoi_pixel_count = sum(
            np.count_nonzero(rasterise_geometry(geometry, grid.crop_window(window)))
            for window in list_aoi_windows(grid, self.aoi, 4096)
        )
        return (
            round(
                1 - mapped_pixel_count / aoi_pixel_count * geometry.intersection(grid.footprint).area / geometry.area, 6
            )
            + 0.0
        )

    def build_run_record(self) -> dict[str, Any]:
        """Return the part of run.json that every command writes."""
        description = self.composite.to_json()
        versions = {"python": platform.python_version(), "gdal": rasterio.__gdal_version__}
        return {
            "title": self.project.title,
            "settings": _redact_urls(self.project.model_dump(mode="json")),
            "scenes": description.pop("scenes"),
            "composite": description,
            "layers": [description.to_json() for description in self.layers.descriptions],
            "composite_key": self.key,
            "composite_reused": self.is_reused,
            "versions": versions | {name: version(name) for name in _LIBRARIES},
            "seconds": self.seconds,
        }

    def _count_clear_pixels(self, path: Path, windows: list[Window]) -> None:
        """Count the pixels that have a clear date, and drop the seasons in which most of them have none."""
        names = [period.name for period in self.project.imagery.periods]
        season_counts, self.clear_pixel_count = np.zeros(len(names), int), 0
        with rasterio.open(path) as dataset:
            for counts in (dataset.read(window=window) for window in windows):
                self.clear_pixel_count += int(np.count_nonzero(counts.any(axis=0)))
                season_counts += np.count_nonzero(counts, axis=(1, 2))
        if not self.clear_pixel_count:
            raise make_no_valid_pixels_error(self.composite)
        clear_counts = dict(zip(names, season_counts.tolist(), strict=True))
        self.composite = self.composite.drop_cloudy_seasons(clear_counts, self.clear_pixel_count)

    def _render_tiles(self) -> TileStore:
        read_errors: list[UnreadableFileError] = []
        while True:
            directory = self.derive_pixel_stage(
                "composite", self.composite.temporal_periods
            ).make_checkpoint_directory()
            try:
                with self.measure_time("composite"):
                    return self.engine.render_composite(self.composite, directory)
            except UnreadableFileError as error:
                if any(error.href == earlier.href for earlier in read_errors):
                    raise
                read_errors.append(error)
            self.composite = self.layers.add_temporal_periods(self.engine.plan_composite(read_errors))

    @property
    def _file_names(self) -> list[str]:
        return COMPOSITE_FILES[: 1 if self.composite.is_ready_made else 2]

    def _write_files(self, mosaics: list[Path]) -> None:
        for name, mosaic, tags in zip(self._file_names, mosaics, [self.composite.tags, {}], strict=False):
            write_cog(mosaic, self.workspace.staging_directory / name, self.project.compute.thread_count, tags)


def _redact_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact_urls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_redact_urls, value))
    return redact_secrets(value) if isinstance(value, str) and "://" in value else value


def publish_composite(project: Project, fresh: bool = False, with_temporal: bool = False) -> CompositeStage:
    """Publish the composite and the layers, unless they are current. Other outputs are kept only if made from them."""
    with CompositeStage.open(project, COMPOSITE_FILES, fresh, with_temporal) as stage:
        if stage.is_current:
            return stage
        stage.layers.plan_layers(stage.composite, stage.key)  # reports a bad layer before any download
        stage.render_raster()
        previous, _ = stage.workspace.record, stage.predictor_layers
        unmapped = previous["unmapped"] if stage.is_reused else stage.compute_unmapped_fraction(stage.clear_pixel_count)
        record, stages = stage.build_run_record() | {"unmapped": unmapped}, stage.wait_for_files()
        previous_keys = [
            previous.get("stages", {}).get(f"layer {layer['name']}", {}).get("key")
            for layer in previous.get("layers", [])
        ]
        is_unchanged = (previous.get("composite_key"), previous.get("scenes"), previous_keys) == (
            stage.key,
            record["scenes"],
            stage.layer_keys,
        )
        is_unchanged = is_unchanged and Composite.from_run_record(previous).grid == stage.composite.grid
        keep = [name for name in previous["stages"] if name not in stages] if is_unchanged else stage.reused_names
        stage.workspace.publish_files(previous if "map" in keep else record, stages, keep)
        return stage


@contextmanager
def open_published_composite(
    project: Project, output_names: list[str], with_temporal: bool = False
) -> Iterator[CompositeStage]:
    publish_composite(project, with_temporal=with_temporal)
    with CompositeStage.open(project, output_names, with_temporal=with_temporal) as stage:
        yield stage
