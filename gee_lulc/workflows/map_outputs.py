"""Write the files of a finished map."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.files import write_json
from .._utils.parallel import open_thread_pool
from ..core.bands import BandSpec
from ..core.samples import SampleTable
from ..engines.base import Mapper, TrainingResult
from ..engines.local.chip_mapper import ChipMapper
from ..errors import ProjectError
from ..evaluation.class_warnings import MIN_CLASS_ACCURACY, make_coverage_warnings
from ..evaluation.holdout import assess_test_set
from ..evaluation.layer_gains import describe_layers, describe_other_bands
from ..evaluation.sample_diagnostics import SampleDiagnostics
from ..io.cog import write_class_names, write_cog
from ..io.csv_writer import write_csv
from ..io.raster_layer import RasterLayer
from ..io.tile_store import TileStore
from ..io.training_footprint import TRAINING_TAG, encode_training_footprint
from ..labels.independent_set import IndependentSampler
from ..labels.sampling import Sampler
from ..labels.training_polygons import TrainingPolygons
from ..models.chip.classifier import ChipClassifier
from ..models.serialisation import is_storable, save_model
from ..reporting import tables
from ..reporting.chip_errors import render_misclassified_chips
from ..reporting.html_report import get_credits, write_report
from ..reporting.map_images import MapImages
from ..reporting.map_png import write_map_png
from ..reporting.web_map import MAX_WEB_IMAGE_SIZE, write_web_map
from ..sources.composite import make_no_valid_pixels_error
from .composite_stage import CompositeStage
from .correction_inputs import CorrectionInputs
from .delivered_rasters import DeliveredRasters, write_delivered_rasters
from .layer_stages import LayerStages
from .model_stages import read_composite_overview

_PREVIEW_WARNING = (
    "This is a preview, from coarse pixels, few dates and no layers. Its accuracy and areas are not those of the full "
    "map."
)


@dataclass(frozen=True)
class FinishedMap:
    mapper: Mapper
    polygons: TrainingPolygons
    samples: SampleTable
    trained: TrainingResult
    test_indices: np.ndarray  # of the first fold
    test_predictions: np.ndarray
    accuracy: dict[str, Any]
    tiles: TileStore
    layer_gains: dict[str, float]
    is_in_series: bool = False


def stage_map_files(
    stage: CompositeStage,
    finished: FinishedMap,
    corrections: CorrectionInputs,
    sampler: Sampler,
    test_sampler: IndependentSampler | None,
) -> dict[str, Any]:
    """Write the files of the map to the staging directory, and return its part of run.json."""
    project, composite, polygons = stage.project, finished.mapper.composite, finished.polygons
    legend, trained, accuracy = polygons.legend, finished.trained, finished.accuracy
    classification_path = finished.tiles.write_mosaic("classification")
    areas = tables.compute_class_areas(classification_path, legend)
    if not (mapped_pixel_count := sum(area["pixels"] for area in areas)):
        raise make_no_valid_pixels_error(composite)
    overview = read_composite_overview(finished.mapper)
    summary: dict[str, Any] = {
        "areas": areas,
        "unmapped": stage.compute_unmapped_fraction(mapped_pixel_count),
        "layer_gains": finished.layer_gains,
        "advice": SampleDiagnostics(finished.samples, polygons, composite).make_advice(overview),
        "unused_polygons": sampler.unused,
    }
    layers = stage.layers.descriptions + describe_other_bands(composite, overview)
    layer_notes = describe_layers(layers, finished.layer_gains, trained.details.get("layers"))
    summary["notes"] = (
        composite.notes + layer_notes + polygons.notes + sampler.notes + trained.notes + corrections.notes
    )
    if test_sampler:
        classification = RasterLayer(composite.grid, (BandSpec("class"),), legend.nodata, classification_path)
        accuracy["independent"] = assess_test_set(test_sampler, classification, project.seed)
        summary["unused_test_polygons"] = test_sampler.unused
        summary["notes"] += test_sampler.get_notes()
    if not is_storable(trained.model):
        summary["notes"].append("No model was saved, as model.estimator can't be stored without code.")
    accuracy["warnings"][:0] = make_coverage_warnings(accuracy["classes"], areas, summary["unmapped"])
    if project.is_preview:
        accuracy["warnings"].insert(0, _PREVIEW_WARNING)
    delivered = write_delivered_rasters(
        finished.mapper, trained, legend, finished.tiles, corrections.reproject_to_grid(composite.grid, stage.aoi),
        stage.derive_stage("delivered").make_checkpoint_directory(),
    )  # fmt: skip
    if delivered.corrections:
        summary["areas"] = tables.compute_class_areas(delivered.mosaics["classification"], delivered.legend)
        if not any(area["pixels"] for area in summary["areas"]):
            raise ProjectError('corrections: the class "nodata" masks the whole map. Draw only the area to leave out.')
        summary["corrections"] = [
            entry | {"classes": names}
            for entry, names in zip(delivered.corrections, corrections.list_class_names(), strict=True)
        ]
        accuracy["warnings"] += [
            f"The correction {entry['source']} covers no pixel centre of the map. Check its shapes and their CRS."
            for entry in summary["corrections"]
            if entry["classes"] and not entry["hectares"]
        ]
    if delivered.legend.has_groups:
        summary["group_areas"] = tables.sum_group_areas(summary["areas"], delivered.legend)
    _write_map(
        stage.workspace.staging_directory, finished, delivered, stage.layers, summary, _list_page_links(stage, finished)
    )
    return summary | {"model": {"kind": project.model.model_name, **trained.details}}


def _write_map(
    directory: Path,
    finished: FinishedMap,
    delivered: DeliveredRasters,
    layers: LayerStages,
    summary: dict[str, Any],
    links: dict[str, str],
) -> None:
    """Write the map's rasters, tables, model and reports to `directory`.

    `summary` holds the areas, notes, advice, unused polygons and unmapped fraction.
    """
    mapper, polygons, model = finished.mapper, finished.polygons, finished.trained.model
    project, composite, legend = mapper.project, mapper.composite, delivered.legend
    classification_path, confidence_path = delivered.mosaics["classification"], delivered.mosaics["confidence"]
    title, credits = (
        f"Land cover: {project.title}",
        get_credits([composite], [layer.credit for layer in layers.descriptions], polygons.sources),
    )
    write_json(directory / "accuracy.json", finished.accuracy)
    write_csv(directory / "accuracy.csv", tables.ACCURACY_COLUMNS, finished.accuracy["classes"])
    write_csv(directory / "areas.csv", tables.AREA_COLUMNS, summary["areas"])
    legends = {"classification": legend}
    if legend.has_groups:
        legends["groups"] = legend.merge_groups()[0]
        write_csv(directory / "group_areas.csv", tables.AREA_COLUMNS, summary["group_areas"])
    if group_accuracy := finished.accuracy.get("groups"):
        write_csv(directory / "group_accuracy.csv", tables.ACCURACY_COLUMNS, group_accuracy["classes"])
    for name, raster_legend in legends.items():
        write_class_names(raster_legend, directory / f"{name}.tif")
    training_shapes = polygons.shapes[np.unique(finished.samples.polygon_indices)]
    footprint = encode_training_footprint(training_shapes, polygons.crs, composite.grid)
    with open_thread_pool(project.compute.thread_count) as pool:
        tasks = [
            pool.submit(
                write_cog,
                mosaic,
                directory / f"{name}.tif",
                1,
                {TRAINING_TAG: footprint} if name in legends else {},
                legends.get(name),
            )
            for name, mosaic in delivered.mosaics.items()
        ]
        if is_storable(model):
            settings = [
                builder.encode_settings()
                for builder in layers.builders
                if builder.settings.name in model.features.layer_names
            ]
            saved_model = replace(model, training_footprint=footprint, layer_settings=settings)
            tasks.append(pool.submit(save_model, saved_model, directory / "model"))
        overview_grid = composite.grid.limit_size(MAX_WEB_IMAGE_SIZE)
        overview = mapper.read_preview(overview_grid, finished.tiles)
        images = MapImages.from_rasters(overview_grid, overview, classification_path, confidence_path, legend)
        context: dict[str, Any] = summary | {
            "title": title,
            "map_legend": legend,
            "credits": credits,
            "accuracy": finished.accuracy,
        }
        context |= {"min_class_accuracy": MIN_CLASS_ACCURACY, "misclassified_chips": _render_chip_errors(finished)}
        context["links"] = {"map.html": "Interactive map"} | links
        hectares = [area["hectares"] for area in summary["areas"]]
        report_inputs = project, composite, finished.samples, finished.trained, polygons.legend, images
        tasks += [
            pool.submit(
                write_web_map, directory / "map.html", images, legend, polygons, title, credits, project.outputs
            ),
            pool.submit(write_map_png, directory / "map.png", images, legend, hectares, title, credits),
            pool.submit(write_report, directory / "report.html", *report_inputs, **context),
        ]
        for task in tasks:
            task.result()


def _list_page_links(stage: CompositeStage, finished: FinishedMap) -> dict[str, str]:
    """Return the other pages that will exist, by their relative URLs."""
    has_comparison = "comparison.csv" in stage.workspace.list_stages(stage.get_samples_key(finished.polygons))
    pages = {
        "comparison.html": ("Models compared", has_comparison),
        "../report.html": ("The series", finished.is_in_series),
    }
    return {url: text for url, (text, exists) in pages.items() if exists}


def _render_chip_errors(finished: FinishedMap) -> list[dict[str, str]]:
    mapper, model, samples = finished.mapper, finished.trained.model, finished.samples
    if not (isinstance(mapper, ChipMapper) and isinstance(model, ChipClassifier)):
        return []

    def read_chip(index: int) -> np.ndarray:
        (batch,) = mapper.read_filled_chips(samples[np.array([index])])
        return batch[0]

    return render_misclassified_chips(
        model, read_chip, samples.class_indices, finished.test_indices, finished.test_predictions
    )
