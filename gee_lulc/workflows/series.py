"""The `series` command: a map for each period, consistent over time, and the change between them."""

from contextlib import ExitStack
from typing import Any

import shapely

from .._utils.formatting import format_list
from .._utils.hashing import compute_cache_key
from .._utils.urls import redact_secrets
from ..config.model import PIXEL_KINDS
from ..config.project import Project, ProjectLike, as_project, load_project
from ..engines import open_engine
from ..errors import ProjectError, name_period_errors
from ..io.workspace import Workspace
from ..labels.code_registry import read_registry, register_legend
from ..reporting.results import AnalysisResult
from .composite_stage import COMPOSITE_FILES, CompositeStage
from .map_labels import MapLabels
from .mapping import MAP_FILES, list_map_inputs, publish_map
from .series_outputs import SERIES_FILES, make_series_result, read_zones, stage_series_files
from .stage import Stage


def run_series(project: ProjectLike = "lulc.toml", *, fresh: bool = False) -> AnalysisResult:
    """Map each of the project's `periods` from one set of polygons, and measure the change between them.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        fresh: Recompute every stage.

    Returns:
        A result whose `table` holds the rows of series.csv, and whose `record` holds each period's accuracy and
        sample counts, and the change from the first period to the last. Areas are in hectares.

    Raises:
        LulcError: If a setting, a period's imagery or the polygons can't be used, or the outputs can't be written.
            Earlier outputs are then unchanged.
    """
    project = load_project(project)
    _validate_settings(project)
    training_name = project.training_period.name
    # The codes of an earlier series, or else those of a run or of the digitiser in the training period's directory.
    labels = MapLabels.from_project(project if read_registry(project.output_directory) else as_project(project))
    with Workspace.lock_directory(project.output_directory) as workspace, ExitStack() as locks:
        workspace.validate_output_names(
            SERIES_FILES, [project.resolve_path(project.series.zones)] if project.series.zones else []
        )
        stages = _open_stages(project, locks, fresh)
        inputs: list[Any] = [(name, stage.key, list_map_inputs(stage, labels)) for name, stage in stages.items()]
        inputs += [training_name, project.series.keep_flicker]
        map_stages = {name: stage.derive_stage("map", inputs) for name, stage in stages.items()}
        zones = read_zones(project, stages[training_name].composite.grid)
        series_stage = Stage(
            workspace, "series", inputs, zones and (zones.names, shapely.to_wkb(zones.shapes, hex=True).tolist())
        )
        is_current = all(stage.is_current and map_stages[name].is_published for name, stage in stages.items())
        if is_current and series_stage.is_published:
            return make_series_result(workspace)

        from .series_mapping import SeriesMapper  # Numba and folium are slow to import

        mapper = SeriesMapper(stages, training_name, labels)
        finished = mapper.stage_maps(series_stage.make_checkpoint_directory())
        record = stage_series_files(project, workspace, finished, zones)
        for (name, stage), summary in zip(stages.items(), finished.summaries, strict=True):
            publish_map(stage, map_stages[name], mapper.labels, summary | {"series_key": compute_cache_key(inputs)})
        names = [name for name in SERIES_FILES if (workspace.staging_directory / name).exists()]
        with register_legend(workspace.directory, finished.legend):
            workspace.publish_files(record, {series_stage.name: (series_stage.key, names)}, keep=[])
        return make_series_result(workspace)


def _validate_settings(project: Project) -> None:
    if len(project.periods) < 2:
        raise ProjectError(
            f"periods: a series needs two or more, and the project has {len(project.periods)}. Add a [[periods]] "
            "table with a name, a start and an end for each, or make one map with `gee-lulc run`."
        )
    if project.engine == "earthengine":  # where a source with a slash is an exported composite, which has no dates
        sources = [source for period in project.periods for source in project.select_period(period).imagery.source]
        if shared_assets := [source for source in sources if "/" in source and sources.count(source) > 1]:
            raise ProjectError(
                f"imagery.source: several periods would read the one composite {redact_secrets(shared_assets[0])}. "
                "Move source to the [[periods]] table of the period that it was exported for."
            )
    if project.model.is_chip_model:
        raise ProjectError(f"model.kind: a series needs a pixel model. Give one of {format_list(PIXEL_KINDS)}.")


def _open_stages(project: Project, locks: ExitStack, fresh: bool) -> dict[str, CompositeStage]:
    """Lock each period's directory and find its scenes, so that any bad period is reported before a download."""
    training_period = project.training_period
    projects = {period.name: project.select_period(period) for period in project.ordered_periods}

    def open_stage(name: str, settings: Project) -> CompositeStage:
        with name_period_errors(name):
            return locks.enter_context(CompositeStage.open(settings, MAP_FILES + COMPOSITE_FILES, fresh))

    reference = open_stage(training_period.name, projects[training_period.name])
    for name, settings in projects.items() if not reference.is_reused else ():  # planning it downloads cloud masks
        with name_period_errors(name):
            (
                reference.engine if name == training_period.name else open_engine(settings, reference.aoi)
            ).validate_scenes()
    with name_period_errors(training_period.name):
        grid = reference.composite.grid
    stages = {
        period.name: reference
        if period is training_period
        else open_stage(period.name, project.select_period(period, grid))
        for period in project.ordered_periods
    }
    for name, stage in stages.items():
        with name_period_errors(name):
            if not stage.is_reused:
                stage.engine.validate_scenes()
    for name, stage in stages.items():
        with name_period_errors(name):
            stage.layers.plan_layers(stage.composite, stage.key)
    inheriting_names = [period.name for period in project.ordered_periods if "source" not in period.overrides]
    if len(undated := [name for name in inheriting_names if not stages[name].composite.dates]) > 1:
        raise ProjectError(
            f"imagery.source has no dates, so the periods {format_list(undated)} would have the same imagery. "
            "Give each period its own source, or put each file's date in its name, as YYYY-MM-DD."
        )
    return stages
