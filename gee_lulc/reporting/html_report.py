"""Write report.html (the map, its accuracy and the methods) and comparison.html."""

from pathlib import Path
from typing import Any

from PIL import Image

from .._utils.formatting import format_count, format_list
from ..config.model import ModelSettings
from ..config.project import Project
from ..core.legend import Legend
from ..core.samples import SampleTable
from ..engines.base import TrainingResult
from ..evaluation.class_warnings import MIN_CLASS_ACCURACY
from ..features.feature_set import FeatureSet
from ..geo.grid import parse_crs
from ..io.csv_writer import write_csv
from ..models.pixel.classifier import PixelClassifier
from ..sensors.registry import get_mask_rules
from ..sources.composite import Composite
from . import charts
from .map_images import MAX_UPSAMPLING, MapImages, to_data_url
from .results import ComparisonResult
from .templating import render_template

_MODEL_DESCRIPTIONS = {
    "auto": "The model shown under “The model”",
    "rf": "A random forest of {trees} trees",
    "cart": "A classification tree (CART)",
    "svm": "A support vector machine with a Gaussian kernel",
    "boosting": "A gradient-boosted model of {trees} rounds",
    "lda": "A shrinkage linear discriminant on logarithms",
}


def write_report(
    path: Path,
    project: Project,
    composite: Composite,
    samples: SampleTable,
    trained: TrainingResult,
    legend: Legend,
    images: MapImages,
    **context: Any,
) -> None:
    """Write report.html to `path`.

    `context` holds the remaining template variables: `title`, `credits`, `map_legend`, `accuracy`, `areas`, `notes`,
    `advice`, `unused_polygons`, `unmapped`, `min_class_accuracy` and `misclassified_chips`.
    """
    size = images.compute_display_size(min(1100, MAX_UPSAMPLING * max(images.grid.shape)))
    tree = trained.model if project.model.model_name == "cart" and isinstance(trained.model, PixelClassifier) else None
    importance = sorted(
        zip(
            trained.details.get("importance", ()),
            trained.details.get("features") or FeatureSet(composite.band_specs, project.model.feature_kinds).names,
            strict=False,
        ),
        reverse=True,
    )
    page = render_template(
        "report.html",
        project=project,
        composite=composite,
        legend=legend,
        details=trained.details,
        importance=importance,
        colour_url=to_data_url(images.to_colour_image().resize(size, Image.Resampling.NEAREST)),
        map_url=to_data_url(images.to_class_image(context["map_legend"]).resize(size, Image.Resampling.NEAREST)),
        scale_bar=images.compute_scale_bar(),
        is_true_colour=composite.band_specs[composite.display_bands[0]].role == "red",
        display_bands=[composite.bands[index] for index in composite.display_bands],
        signatures=charts.compute_signature_chart(samples, composite, legend),
        ndvi=isinstance(trained.model, PixelClassifier)
        and charts.compute_ndvi_chart(samples, trained.model.features, legend),
        tree=tree and charts.compute_tree_layout(tree),
        curves=charts.compute_learning_charts(trained.details.get("curves", [])),
        methods=describe_methods(project, composite, samples, context["accuracy"], trained),
        **context,
    )
    path.write_text(page, "utf-8")


def write_comparison(
    output_directory: Path, comparison: ComparisonResult, subject: str, legend: Legend, has_map: bool = False
) -> None:
    rows = comparison.rows
    write_csv(output_directory / "comparison.csv", list(rows[0]), rows)
    headings, cells = comparison.cells
    page = render_template(
        "comparison.html",
        title=f"Models compared: {subject}",
        rows=rows,
        accuracies=comparison.accuracies,
        legend=legend,
        min_class_accuracy=MIN_CLASS_ACCURACY,
        links={"report.html": "Accuracy report", "map.html": "Interactive map"} if has_map else {},
        headings=headings,
        cells=cells,
        caveat=" ".join(comparison.caveats),
    )
    (output_directory / "comparison.html").write_text(page, "utf-8")


def get_credits(composites: list[Composite], layer_credits: list[str], label_sources: list[str]) -> list[str]:
    years: dict[str, list[str]] = {}  # by attribution
    for composite in composites:
        years.setdefault(composite.sensor.attribution, []).extend(
            scene["date"][:4] for scene in composite.scenes if scene["date"]
        )
    spans = {text: "–".join(dict.fromkeys(sorted(items)[:1] + sorted(items)[-1:])) for text, items in years.items()}
    return [
        *(f"{text} {span}".strip() for text, span in spans.items() if text),
        *dict.fromkeys(filter(None, layer_credits)),
        *(f"Labels: {source}" for source in label_sources),
    ]


def describe_methods(
    project: Project, composite: Composite, samples: SampleTable, accuracy: dict[str, Any], trained: TrainingResult
) -> str:
    training, grid = project.training, composite.grid
    held_out_units = {
        "polygon": "each class's spatial groups (touching or clustered polygons)",
        "pixel": "each class's pixels",
        "block": "the spatial blocks",
    }
    buffered_count = accuracy["samples_too_near"]
    buffer_note = (
        f" {format_count(buffered_count, 'sample')} whose neighbourhood or chip overlaps a test sample's "
        "were left out of training."
        if buffered_count
        else ""
    )
    return " ".join([
        _describe_compositing(project, composite),
        *(["The imagery was processed in Google Earth Engine."] if project.engine == "earthengine" else []),
        f"The bands were {format_list(composite.bands, 200)}, on a {grid.pixel_metres:.3g} m grid "
        f"in {parse_crs(grid.crs).name}.",
        f"From {format_count(len(set(samples.polygon_indices)), 'labelled polygon')}, "
        f"{format_count(len(samples), 'pixel')} were drawn: up to "
        f"{training.points_per_class:,} for each class, spread evenly over its polygons (seed {project.seed}).",
        _describe_model(project, composite, trained.details),
        f"For testing, {training.test_fraction:.0%} of {held_out_units[training.split]} were held out, in "
        f"{format_count(accuracy['rotations'], 'rotation')}. Each held-out sample was scored once, "
        f"by a model that had not seen it.{buffer_note} "
        "The 95% intervals come from a bootstrap of whole groups, or blocks.",
        "The delivered map is the scored model's." if project.model.is_chip_model
        else "The delivered map is from a refit on all the samples, which cross-validation does not score.",
        *(["It was scored on an independent set of test polygons."] if "independent" in accuracy else []),
        *(["Its confidence was calibrated on the held-out predictions, by Platt scaling."]
          if trained.model.calibration else []),
    ])  # fmt: skip


def _describe_pixel_model(settings: ModelSettings) -> str:
    if settings.estimator is not None:
        return f"The scikit-learn classifier {type(settings.estimator).__name__}"
    return _MODEL_DESCRIPTIONS[settings.kind].format(trees=settings.trees)


def _describe_model(project: Project, composite: Composite, details: dict[str, Any]) -> str:
    settings, features = project.model, FeatureSet(composite.band_specs, project.model.feature_kinds)
    if settings.is_chip_model:
        text = (
            f"The chip model {settings.kind} was trained on squares of {project.chips.size} pixels, each labelled "
            f"by its centre. It was applied every {details['stride']} pixels, and its scores interpolated. "
            f"In RGB, full brightness was a reflectance of {details['white']:.3g}."
        )
    else:
        text = f"{_describe_pixel_model(settings)} was trained on the bands"
        text += (
            f", the indices {format_list((spec.name for spec in features.indices), 200)}" if features.indices else ""
        )
        window_size = 2 * features.radius + 1
        text += (
            f", and means and standard deviations over {window_size} × {window_size} pixels."
            if features.radius
            else "."
        )
    if "members" in details and features.radius:
        text += " The probabilities of its members without those were smoothed over the same window, preserving edges."
    if layer_names := details.get("layers"):
        text += f" It also used the layers {format_list(layer_names, 20)}; a gap in one was classified without it."
    if settings.model_name in ("auto", "cart", "svm"):
        text += " Its settings were chosen by cross-validation over polygons, within each training part."
    if settings.majority > 1:
        text += f" A {settings.majority} × {settings.majority} majority filter was applied."
    if settings.min_mapping_unit:
        text += f" Patches under {settings.min_mapping_unit:g} ha were merged into their surroundings."
    return text + (
        " Accuracy is that of the filtered map." if settings.majority > 1 or settings.min_mapping_unit else ""
    )


def _describe_compositing(project: Project, composite: Composite) -> str:
    imagery, scenes = project.imagery, composite.scenes
    dates = sorted(scene["date"] for scene in scenes if scene["date"])
    period = "" if not dates else f" of {dates[0]}" if dates[0] == dates[-1] else f" from {dates[0]} to {dates[-1]}"
    sensor = f"{composite.sensor.title} ".lstrip()
    if composite.is_ready_made:
        return f"A ready-made {sensor}image{period} was classified as it is, with no cloud mask."
    acquisitions = format_count(len({scene["acquisition"] for scene in scenes}), f"{sensor}acquisition")
    is_cloud_filtered = any(scene["cloud"] is not None for scene in scenes)
    cloud = f", in scenes with at most {imagery.cloud_limit:g}% cloud" if is_cloud_filtered else ""
    seasons = (
        f", for each of the seasons {format_list(season.name for season in imagery.seasons)}" if imagery.seasons else ""
    )
    descriptions = {layer: rule.description for layer, rule in get_mask_rules().items()}
    layers = dict.fromkeys(descriptions.get(layer, layer) for scene in scenes for layer in scene["mask"].split("+"))
    layers.pop("none", None)
    buffer = f", and {imagery.cloud_buffer:g} m around them" if imagery.cloud_buffer else ""
    masking = f"Clouds were masked with {' and '.join(layers)}{buffer}." if layers else "No cloud mask was applied."
    offset_scene_count = sum(scene["offset"] != 0 for scene in scenes)
    offset = (
        f" The radiometric offset was removed from {format_count(offset_scene_count, 'scene')}."
        if offset_scene_count
        else ""
    )
    return f"The composite is the per-band median of {acquisitions}{period}{cloud}{seasons}. {masking}{offset}"
