"""The stages of a project's layers. Each is keyed by what it reads, and is reused apart from the composite."""

from dataclasses import replace
from datetime import date
from pathlib import Path

from .._utils.formatting import format_download_size, format_list
from ..config.model import ModelSettings
from ..config.project import Project
from ..core.bands import TEMPORAL, get_band_names
from ..geo.aoi import Aoi
from ..io.layer_tile_store import LayerTileStore
from ..io.planned_tasks import measure_download
from ..io.raster_layer import RasterLayer, write_stack_vrt
from ..sources.composite import Composite
from ..sources.layers.base import LayerPlan, LayerRequest
from ..sources.layers.rendering import LayerDescription, list_layer_jobs
from ..sources.search import CATALOGUE_INGEST_DELAY
from .layer_builder import LayerBuilder, open_layers
from .stage import Stage
from .temporal_layer import describe_temporal_layer, plan_temporal_periods, write_temporal_layer

PREDICTORS_NAME = "predictors.vrt"


def get_layer_file_name(name: str) -> str:
    return f"layers/{name}.tif"


_TEMPORAL_FILE = get_layer_file_name(TEMPORAL)


class LayerStages:
    """The project's layers, followed by the temporal layer if the model takes it and the dates allow it."""

    def __init__(
        self, project: Project, aoi: Aoi | None, composite_stage: Stage, fresh: bool, with_temporal: bool
    ) -> None:
        self.builders = [LayerBuilder(project, settings, aoi) for settings in project.layers]
        self.project, self.workspace, self.fresh = project, composite_stage.workspace, fresh
        self.inputs = [builder.get_cache_inputs() for builder in self.builders]
        self.descriptions: list[LayerDescription] = []
        self.staged: dict[str, tuple[str, list[str]]] = {}  # for `Workspace.publish_files`
        self.reused_names: list[str] = []
        self._plans: dict[str, LayerPlan] = {}  # by stage key
        self._is_published: dict[str, bool] = {}
        self._rendered: list[tuple[LayerDescription, Path]] = []  # the project's layers
        self._temporal_stage = composite_stage.derive_stage(f"layer {TEMPORAL}")
        self._needs_temporal = with_temporal or project.model.uses_temporal

    @property
    def file_names(self) -> list[str]:
        names = [get_layer_file_name(builder.settings.name) for builder in self.builders]
        return [*names, PREDICTORS_NAME] if names else []

    def add_temporal_periods(self, composite: Composite) -> Composite:
        periods = plan_temporal_periods(self.project, composite) if self._needs_temporal else []
        return replace(composite, temporal_periods=periods)

    def reuse_temporal_layer(self, published: Composite) -> bool:
        """Keep the temporal layer of a `published` composite. Return False if it is needed but must be rendered."""
        if self._temporal_stage.is_published:
            self.reused_names.append(self._temporal_stage.name)
            return True
        return not self.add_temporal_periods(published).temporal_periods

    def stage_temporal_layer(self, tiles: LayerTileStore, composite: Composite, clear_pixel_count: int) -> None:
        write_temporal_layer(tiles, composite, self.workspace.staging_directory / _TEMPORAL_FILE, clear_pixel_count)
        self.staged[self._temporal_stage.name] = self._temporal_stage.key, [_TEMPORAL_FILE]
        self.workspace.start_digest(_TEMPORAL_FILE)

    def get_temporal_path(self, composite: Composite) -> Path | None:
        is_reused = self._temporal_stage.name in self.reused_names
        directory = self.workspace.directory if is_reused else self.workspace.staging_directory
        return directory / _TEMPORAL_FILE if composite.temporal_periods else None

    def uses_temporal(self, composite: Composite) -> bool:
        return self.project.model.uses_temporal and bool(composite.temporal_periods)

    def list_keys(self, composite: Composite, composite_key: str) -> list[str]:
        """Return the key of each layer that the project's model takes."""
        stages = self.list_stages(composite, composite_key) + [self._temporal_stage] * self.uses_temporal(composite)
        return [stage.key for stage in stages]

    def list_stages(self, composite: Composite, composite_key: str) -> list[Stage]:
        """Return the stage of each of `builders`."""
        stages = []
        for builder, inputs in zip(self.builders, self.inputs, strict=True):
            request = builder.make_request(composite)
            imagery = builder.project.imagery
            scene_inputs = builder.settings.source == "landsat-temperature" and (imagery.max_cloud, imagery.exclude)
            extent = request.grid.to_json(), request.aoi.geometry.wkb_hex, request.aoi.crs, request.dates
            is_recent = request.dates and request.dates[1] > date.today() - CATALOGUE_INGEST_DELAY
            stages.append(
                Stage(
                    self.workspace,
                    f"layer {builder.settings.name}",
                    inputs,
                    extent,
                    scene_inputs,
                    builder.reads_imagery(composite) and composite_key,
                    is_recent and date.today(),
                )
            )
        return stages

    def is_current(self, composite: Composite, composite_key: str) -> bool:
        """Return whether the output directory holds exactly these layers, unedited."""
        published_names = [record["name"] for record in self.workspace.record.get("layers", [])]
        stages = self.list_stages(composite, composite_key)
        has_same_layers = published_names == [builder.settings.name for builder in self.builders] + [
            TEMPORAL
        ] * self.uses_temporal(composite)
        return (
            has_same_layers
            and all(map(self._is_reusable, stages))
            and (not published_names or self.workspace.is_unedited(PREDICTORS_NAME))
        )

    def plan_layers(self, composite: Composite, composite_key: str) -> list[tuple[LayerPlan, LayerRequest]]:
        """Find and validate the sources of the layers that can't be reused, without reading their pixels."""
        plans = []
        for builder, stage in zip(self.builders, self.list_stages(composite, composite_key), strict=True):
            if not self._is_reusable(stage):
                if stage.key not in self._plans:
                    self._plans[stage.key] = builder.plan_layer(composite)
                plans.append((self._plans[stage.key], builder.make_request(composite)))
        return plans

    def describe_plans(self, composite: Composite, composite_key: str) -> list[str]:
        """Return the bands, the download size and the notes of each layer that is yet to be made."""
        notes = []
        for plan, request in self.plan_layers(composite, composite_key):
            name, download = request.settings.name, measure_download(list_layer_jobs(plan, request))
            notes += [f"Layer {name} has the bands {format_list(get_band_names(plan.bands), 8)}.", *plan.notes]
            if download.needed_bytes:
                notes.append(format_download_size(download.needed_bytes, download.missing_bytes, f"layer {name}"))
        return notes

    def render_layers(self, composite: Composite, composite_key: str) -> list[RasterLayer]:
        """Reuse or stage each layer, stage the VRT of all predictors, and return the layers."""
        self.plan_layers(composite, composite_key)
        records = {record["name"]: record for record in self.workspace.record.get("layers", [])}
        self._rendered = []
        for builder, stage in zip(self.builders, self.list_stages(composite, composite_key), strict=True):
            file_name = get_layer_file_name(builder.settings.name)
            if self._is_reusable(stage):
                description = LayerDescription.from_json(records[builder.settings.name])
                self._rendered.append((description, self.workspace.directory / file_name))
                self.reused_names.append(stage.name)
            else:
                path = self.workspace.staging_directory / file_name
                self._rendered.append((builder.write_layer(self._plans[stage.key], composite, path), path))
                self.staged[stage.name] = stage.key, [file_name]
                self.workspace.start_digest(file_name)
        self.descriptions, layers = self.open_model_layers(composite, self.project.model)
        if layers:
            relative_paths = map(
                Path, ["composite.tif", *(get_layer_file_name(layer.name) for layer in self.descriptions)]
            )
            stack = zip([composite.open_layer(Path()), *layers], relative_paths, strict=True)
            write_stack_vrt(
                [replace(layer, path=path) for layer, path in stack],
                self.workspace.staging_directory / PREDICTORS_NAME,
                composite.tags,
            )
            self.staged["predictors"] = "", [PREDICTORS_NAME]
        return layers

    def open_model_layers(
        self, composite: Composite, settings: ModelSettings
    ) -> tuple[list[LayerDescription], list[RasterLayer]]:
        """Return the layers for a model with `settings`, once `render_layers` has run."""
        descriptions, paths = [item[0] for item in self._rendered], [item[1] for item in self._rendered]
        if settings.uses_temporal and (path := self.get_temporal_path(composite)):
            descriptions.append(describe_temporal_layer(composite, path))
            paths.append(path)
        return descriptions, open_layers(descriptions, paths, composite)

    def _is_reusable(self, stage: Stage) -> bool:
        if stage.key not in self._is_published:  # this reads the whole file
            names = [f"layer {record['name']}" for record in self.workspace.record.get("layers", [])]
            self._is_published[stage.key] = not self.fresh and stage.name in names and stage.is_published
        return self._is_published[stage.key]
