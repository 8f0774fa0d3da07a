"""The diagnostic commands, which do not modify the map: `check`, `compare` and `labels suggest`."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from .._utils.files import write_json
from ..config.imagery import PeriodSettings
from ..config.model import PIXEL_KINDS, ModelSettings
from ..config.project import Project, ProjectLike, as_project, load_project
from ..engines import open_engine
from ..engines.base import Mapper
from ..engines.local.engine import estimate_download
from ..engines.local.mapper import LocalMapper
from ..errors import name_period_errors
from ..evaluation.class_warnings import describe_undersampled_class
from ..evaluation.holdout import assess_holdout, compute_macro_metrics
from ..evaluation.sample_diagnostics import SampleDiagnostics
from ..geo.aoi import list_aoi_windows
from ..labels.training_polygons import TrainingPolygons
from ..reporting.results import CheckResult, ComparisonResult, SuggestionResult, describe_imagery
from .composite_stage import CompositeStage, open_published_composite
from .correction_inputs import CorrectionInputs
from .model_stages import create_local_mapper, read_composite_overview
from .project_inputs import make_sampler, make_split, make_test_sampler, read_polygons, read_test_polygons

if TYPE_CHECKING:
    from .live_check import LiveCheckResult


def check_project(project: ProjectLike = "lulc.toml", *, live: bool = False) -> "CheckResult | LiveCheckResult":
    """Check the settings, the imagery, the layers and the polygons, without training or downloading a composite.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        live: Instead, test on a few pixels what the Earth Engine engine assumes of the service.

    Returns:
        The planned composite and its download size, the polygon and pixel counts of each class, and any
        warnings and advice. With `live`, the outcome for each assumption.

    Raises:
        LulcError: If a setting, the imagery or the polygons can't be used.
    """
    series, project = load_project(project), as_project(project)
    if live:
        from .live_check import check_live_service  # ee is slow to import

        return check_live_service(project)
    polygons = read_polygons(project) if project.training.polygons else None
    test_polygons = read_test_polygons(project, polygons) if polygons else None
    if polygons:
        CorrectionInputs(project, polygons)  # raises for a bad file or class
    with CompositeStage.open(project, []) as stage:
        composite, sizes = stage.composite, estimate_download(stage.composite)
        if series.series.zones:
            from .series_outputs import read_zones

            read_zones(series, composite.grid)
        period_notes = [_check_period(series, period, stage) for period in series.ordered_periods]
        layer_notes = (
            period_notes + stage.engine.describe_download(composite) + stage.layers.describe_plans(composite, stage.key)
        )
        if polygons is None:
            notes = [*composite.notes, *layer_notes, "training.polygons is not set yet."]
            return CheckResult(composite.to_json(), [], [], [], notes, [], sizes)
        max_pixel_count = project.training.points_per_class
        mapper: Mapper | None = stage.engine.create_mapper(composite, is_for_training=False)
        if mapper is None and sizes is None:
            stage.composite = replace(composite, temporal_periods=[])
            path = stage.render_raster(write=False)
            mapper = LocalMapper(project, composite := stage.composite, path)
        sampler = make_sampler(project, polygons, composite.grid, stage.aoi)
        test_sampler = make_test_sampler(project, test_polygons, sampler, stage.aoi)
        if mapper:
            samples = mapper.draw_samples(sampler)
            advice = SampleDiagnostics(samples, polygons, composite).make_advice(read_composite_overview(mapper))
        else:
            samples, advice = (
                sampler.candidates,
                ["For advice on the polygons' spectra, run `gee-lulc composite` first."],
            )
    classes, warnings = [], []
    for class_index, legend_class in enumerate(polygons.legend):
        group_ids = samples.group_ids[samples.class_indices == class_index]
        polygon_count, pixel_count = len(np.unique(group_ids)), min(len(group_ids), max_pixel_count)
        classes.append(
            {"code": legend_class.code, "name": legend_class.name, "polygons": polygon_count, "pixels": pixel_count}
        )
        warnings.append(
            describe_undersampled_class(legend_class.name, polygon_count, pixel_count, divided=polygon_count == 1)
        )
    notes = composite.notes + layer_notes + polygons.notes + sampler.notes
    if test_sampler:
        warnings += test_sampler.make_warnings()
        notes += test_sampler.get_notes()
    return CheckResult(composite.to_json(), classes, list(filter(None, warnings)), advice, notes, sampler.unused, sizes)


def _check_period(series: Project, period: PeriodSettings, training_stage: CompositeStage) -> str:
    """Return a description of the imagery of `period`."""
    composite = training_stage.composite
    if period.name != series.training_period.name:
        with name_period_errors(period.name):
            composite = open_engine(series.select_period(period, composite.grid), training_stage.aoi).plan_composite()
    return f"Period {period.name}. {describe_imagery(composite.to_json(), composite.scenes)}"


def compare_models(project: ProjectLike = "lulc.toml", models: Sequence[str] = PIXEL_KINDS) -> ComparisonResult:
    """Score models locally on the same samples and split, and write comparison.csv and comparison.html.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        models: The kinds of pixel or chip model.

    Returns:
        A result with one row of metrics and timings per model.

    Raises:
        LulcError: If a setting, the imagery or the polygons can't be used, or the outputs can't be written.
    """
    from ..reporting.html_report import write_comparison

    project = as_project(project)
    variants = [project.replace_model_kind(kind) for kind in models]
    polygons, rows, accuracies = read_polygons(project), [], []
    with open_published_composite(
        project, ["comparison.csv", "comparison.html"], any(variant.uses_temporal for variant in variants)
    ) as stage:
        grid, legend = stage.composite.grid, polygons.legend
        baseline_mapper = _create_mapper(stage, ModelSettings(trees=2, features=["indices", "context"]), polygons)
        baseline_samples = baseline_mapper.draw_samples(make_sampler(project, polygons, grid, stage.aoi))
        split = make_split(project, baseline_samples, grid, variants)
        # This imports the libraries, so that import time is not counted in the first model's training time.
        baseline_mapper.train_models(baseline_samples, split.folds[:1], legend)
        for settings in variants:
            mapper = _create_mapper(stage, settings, polygons)
            samples, training_start = (
                replace(baseline_samples, values=mapper.sample_pixels(baseline_samples.rows, baseline_samples.columns)),
                time.perf_counter(),
            )
            trained = mapper.train_models(samples, split.folds, legend)
            predictions, _ = mapper.predict_folds(trained, samples, split.folds)
            training_end, tile_size = time.perf_counter(), trained.model.choose_tile_size()
            windows, compute = list_aoi_windows(grid, stage.aoi, tile_size), project.compute
            deque(trained.model.predict_windows(mapper.layer, windows, compute.thread_count, compute.scheduler), 0)
            seconds = {
                "training_seconds": round(training_end - training_start, 2),
                "mapping_seconds": round(time.perf_counter() - training_end, 2),
            }
            accuracy = assess_holdout(samples, split, predictions, legend, project.seed)
            accuracies.append(accuracy)
            rows.append({"model": settings.model_name, **compute_macro_metrics(accuracy), **seconds})
        split_note = (
            "With a chip model, all models are tested on one rotation of the split, and exclude "
            f"{split.buffered_count:,} training samples whose chips would overlap a test chip. "
            "So a pixel model may score lower here than in a run."
        )
        notes = [split_note] if len({variant.is_chip_model for variant in variants}) > 1 else []
        comparison = ComparisonResult(stage.workspace.directory / "comparison.csv", rows, notes, accuracies)
        write_comparison(
            stage.workspace.staging_directory, comparison, project.title, legend, "areas" in stage.workspace.record
        )
        stage.workspace.publish_extra_files(stage.get_samples_key(polygons), "comparison.csv", "comparison.html")
        return comparison


def suggest_labels(project: ProjectLike = "lulc.toml", *, count: int = 20) -> SuggestionResult:
    """Rank patches to label next, and write them to suggestions.geojson in the output directory.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        count: The maximum number of patches.

    Returns:
        The path of the file, and its GeoJSON features in rank order.

    Raises:
        LulcError: If a setting, the imagery or the polygons can't be used, or the file can't be written.
    """
    from ..evaluation.active_learning import suggest_patches

    project = as_project(project)
    polygons = read_polygons(project)
    with open_published_composite(project, ["suggestions.geojson"]) as stage:
        mapper = _create_mapper(stage, ModelSettings(), polygons)
        sampler = make_sampler(project, polygons, stage.composite.grid, stage.aoi)
        features = suggest_patches(
            mapper.layer, stage.composite, mapper.draw_samples(sampler), polygons, count, project.seed
        )
        write_json(
            stage.workspace.staging_directory / "suggestions.geojson",
            {"type": "FeatureCollection", "features": features},
        )
        return SuggestionResult(
            stage.workspace.publish_extra_files(stage.get_samples_key(polygons), "suggestions.geojson"), features
        )


def _create_mapper(stage: CompositeStage, settings: ModelSettings, polygons: TrainingPolygons) -> LocalMapper:
    return create_local_mapper(stage.project.model_copy(update={"model": settings}), stage, polygons)
