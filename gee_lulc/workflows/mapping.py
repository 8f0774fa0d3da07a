"""The `run` and `composite` commands: from a project to its published outputs."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from .._utils.parallel import import_in_background
from ..config.project import Project, ProjectLike, as_project
from ..core.samples import Fold, SampleTable
from ..engines.base import Mapper
from ..errors import ProjectError, RemoteComputationError
from ..evaluation.holdout import assess_holdout
from ..evaluation.layer_gains import measure_layer_gains
from ..labels.code_registry import register_legend
from ..labels.independent_set import IndependentSampler
from ..labels.sampling import Sampler
from ..labels.splitting import Split, make_pixel_fold
from ..labels.training_polygons import TrainingPolygons
from ..models.serialisation import MODEL_FILES
from ..reporting.results import Result
from .composite_stage import COMPOSITE_FILES, CompositeStage, publish_composite
from .map_labels import MapLabels
from .model_stages import ModelStages, create_local_mapper, get_estimator_key
from .project_inputs import make_sampler, make_split, make_test_sampler
from .stage import Stage

# In the order of publication: the report is published last and removed first.
MAP_FILES = [
    *(f"model/{name}" for name in MODEL_FILES),
    *("classification.tif.aux.xml", "classification.tif", "confidence.tif", "probabilities.tif"),
    *("groups.tif.aux.xml", "groups.tif", "group_areas.csv", "group_accuracy.csv"),
    *("areas.csv", "accuracy.csv", "accuracy.json", "map.png", "map.html", "report.html"),
]

logger = logging.getLogger(__name__)


def run_project(project: ProjectLike = "lulc.toml", *, fresh: bool = False, preview: bool = False) -> Result:
    """Make the composite, the map and the accuracy report, reusing each stage whose inputs are unchanged.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        fresh: Recompute every stage.
        preview: Make a coarse first map from the overviews of the clearest scenes, in the subdirectory `preview`.

    Returns:
        The paths of the outputs, the accuracy metrics and the model.

    Raises:
        LulcError: If a setting, the imagery or the polygons can't be used, or the outputs can't be written.
            Earlier outputs are then unchanged.
    """
    project = as_project(project)
    labels = MapLabels.from_project(project)
    project = project.make_preview() if preview else project
    with CompositeStage.open(project, MAP_FILES + COMPOSITE_FILES, fresh) as stage:
        workspace = stage.workspace
        if "series_key" in workspace.record:
            raise ProjectError(
                f"{workspace.directory} holds a map of a series, which `run` would replace with one that is not "
                "consistent with the other periods. Use `gee-lulc series`."
            )
        output_stage = stage.derive_stage("map", *list_map_inputs(stage, labels))
        needs_composite = project.earthengine.download_composite or stage.name in workspace.record.get("stages", {})
        if not fresh and (stage.is_current or not needs_composite) and output_stage.is_published:
            return Result(workspace.directory, workspace.record, reused=True)

        publish_map(stage, output_stage, *_stage_map(stage, labels))
        return Result(workspace.directory, workspace.record)


def build_composite(project: ProjectLike = "lulc.toml", *, fresh: bool = False) -> Result:
    """Make only the composite and the layers. A map that was made from another composite moves to `superseded/`.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        fresh: Recompute the composite even if its inputs are unchanged.

    Returns:
        A result whose `composite` is the path of the GeoTIFF.

    Raises:
        LulcError: If a setting or the imagery can't be used, or the outputs can't be written.
    """
    stage = publish_composite(as_project(project), fresh)
    return Result(
        stage.workspace.directory,
        stage.workspace.record,
        has_map=False,
        reused=stage.is_reused and not stage.layers.staged,
    )


def list_map_inputs(stage: CompositeStage, labels: MapLabels) -> list[Any]:
    """Return what the map's files depend on, besides the composite."""
    return [
        stage.project.model_dump(include={"name", "seed", "training", "model", "chips", "classes", "outputs"}),
        stage.layers.inputs,
        get_estimator_key(stage.project),
        labels.get_cache_inputs(),
    ]


def publish_map(stage: CompositeStage, output_stage: Stage, labels: MapLabels, summary: dict[str, Any]) -> None:
    """Publish the staged composite, layers and map. `summary` is the map's part of run.json."""
    workspace = stage.workspace
    names = [name for name in MAP_FILES if (workspace.staging_directory / name).exists()]
    stages = stage.wait_for_files() | {output_stage.name: (output_stage.key, names)}
    keep = workspace.list_stages(stage.get_samples_key(labels.polygons)) + stage.reused_names
    with register_legend(workspace.directory, labels.corrections.legend):
        workspace.publish_files(stage.build_run_record() | summary, stages, keep)


def _stage_map(stage: CompositeStage, labels: MapLabels) -> tuple[MapLabels, dict[str, Any]]:
    """Stage the files of the map. Return the labels with their final colours, and the map's part of run.json."""
    project, planned_grid, notes = stage.project, stage.composite.grid, list[str]()
    polygons, test_polygons = labels.polygons, labels.test_polygons
    sampler = make_sampler(project, polygons, planned_grid, stage.aoi)  # reports bad polygons before any download
    test_sampler = make_test_sampler(project, test_polygons, sampler, stage.aoi)
    if project.engine == "local" and not stage.is_reused:
        # Numba and the SciPy module that it loads come first, so that two threads never enter SciPy's import cycles.
        import_in_background("numba", "scipy.linalg", "sklearn.tree", "folium")
    staged = None
    try:
        if mapper := stage.engine.create_mapper(stage.composite):
            staged = _stage_mapper_outputs(stage, mapper, labels, sampler, test_sampler, notes)
    except RemoteComputationError as error:
        notes.append(f"{error.cause} The model is therefore trained on this machine, from the composite.")
        logger.warning(notes[-1])
    if staged:
        if project.earthengine.download_composite:
            stage.render_raster()
        return staged
    mapper = create_local_mapper(project, stage, polygons)
    if (grid := mapper.composite.grid) != planned_grid:  # an unreadable scene was left out
        sampler = make_sampler(project, polygons, grid, stage.aoi)
        test_sampler = make_test_sampler(project, test_polygons, sampler, stage.aoi)
    notes += stage.engine.describe_download(mapper.composite)
    return _stage_mapper_outputs(stage, mapper, labels, sampler, test_sampler, notes)


def _stage_mapper_outputs(
    stage: CompositeStage,
    mapper: Mapper,
    labels: MapLabels,
    sampler: Sampler,
    test_sampler: IndependentSampler | None,
    notes: list[str],
) -> tuple[MapLabels, dict[str, Any]]:
    project, composite = stage.project, mapper.composite
    with stage.measure_time("sample"):
        samples = mapper.draw_samples(sampler)
    labels = labels.apply_colours(samples, composite.band_specs)
    polygons = labels.polygons
    model_stages = ModelStages(stage, mapper, polygons, samples)
    with stage.measure_time("train and test"):
        split = make_split(project, samples, composite.grid, [project.model])
        folds = list(split.folds)
        if project.training.split != "pixel" and not project.model.is_chip_model:
            folds.append(make_pixel_fold(samples, project.training.test_fraction, project.seed))
        trained = model_stages.train_models(folds)
        trained = replace(trained, notes=notes + trained.notes)
        predictions, confidence = model_stages.predict_folds(trained, folds)
        trained = trained.attach_calibration(
            model_stages.fit_calibration(split.folds, predictions, confidence, sampler)
        )
        accuracy = assess_predictions(project, polygons, samples, split, folds[-1], predictions)
    with stage.measure_time("classify"):
        tiles = model_stages.classify_composite(trained)
    with stage.measure_time("outputs"):
        from .map_outputs import FinishedMap, stage_map_files  # folium is slow to import

        gains = measure_layer_gains(trained.fold_models, samples, split.folds)
        finished = FinishedMap(
            mapper, polygons, samples, trained, folds[0].test, predictions[0], accuracy, tiles, gains
        )
        return labels, stage_map_files(stage, finished, labels.corrections, sampler, test_sampler)


def assess_predictions(
    project: Project,
    polygons: TrainingPolygons,
    samples: SampleTable,
    split: Split,
    last_fold: Fold,
    predictions: list[np.ndarray],
) -> dict[str, Any]:
    """Return the content of accuracy.json. A fold beyond those of `split` is the pixel split, for comparison."""
    accuracy = assess_holdout(samples, split, predictions[: len(split.folds)], polygons.legend, project.seed)
    levels = [(accuracy, np.arange(len(polygons.legend)))]
    levels += [(accuracy["groups"], polygons.legend.merge_groups()[1])] if polygons.legend.has_groups else []
    for level, indices in levels:
        pixel_split_accuracy = level["overall"] if project.training.split == "pixel" else None
        if len(predictions) > len(split.folds):
            is_correct = indices[predictions[-1]] == indices[samples.class_indices[last_fold.test]]
            pixel_split_accuracy = float(is_correct.mean())
        level |= {
            "split": project.training.split,
            "pixel_split_overall": pixel_split_accuracy,
            "agreement_with": polygons.sources,
        }
    if project.training.split == "pixel":
        accuracy["warnings"].append(
            "A pixel split tests on the neighbours of training pixels, and so overestimates accuracy. "
            'Use split = "polygon".'
        )
    if polygons.sources:
        accuracy["warnings"].append(
            "Labels were taken from an existing map, so these figures are agreement with that map, and not accuracy "
            "on the ground. Check the polygons against the imagery, and draw your own."
        )
    return accuracy
