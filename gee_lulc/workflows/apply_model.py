"""Apply a saved model to another image, whatever its band order and scale."""

import logging
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from .._utils.formatting import format_list
from .._utils.urls import redact_secrets
from ..config.imagery import ImagerySettings
from ..config.project import Project
from ..core.bands import TEMPORAL, get_band_names
from ..core.layer import ArrayLayer, StackedLayer
from ..engines.local.engine import LocalEngine
from ..errors import ImageryError, LulcError
from ..io.cog import get_map_raster_specs, write_class_names, write_cog
from ..io.command_outputs import get_confidence_path, open_file_workspace
from ..io.raster import read_header
from ..io.raster_layer import RasterLayer
from ..io.tile_store import TileStore
from ..io.training_footprint import TRAINING_TAG
from ..models.applicability import check_applicability
from ..models.classifier import Classifier
from ..models.serialisation import load_model
from ..reporting.results import describe_imagery, describe_unmapped
from .model_inputs import (
    build_missing_layers,
    create_layer_builders,
    open_model_temporal_layer,
    plan_matching_composite,
    rename_bands,
)

_MADE_BY_TAG = "MADE_BY"

logger = logging.getLogger(__name__)


def classify_image(
    model: Classifier | str | Path,
    image: Any,
    out: str | Path,
    *,
    force: bool = False,
    layers: Mapping[str, Any] | None = None,
    year: int | None = None,
    **imagery: Any,
) -> Path:
    """Write the class map of `image` to `out`, and its confidence raster to the same directory.

    The model's layers are read from the image's bands, or else built from their sources. If one can't be built, the
    model without that layer is used. This and other notes are logged as warnings.

    Args:
        model: A model, or the path of a saved one.
        image: A raster, or any other value that `imagery.source` accepts.
        out: The path of the class map, ending in .tif or .tiff.
        force: Also classify an image that is mostly cloud or outside the training distribution.
        layers: Other sources for the model's layers, by layer name.
        year: The year of the layers that have dates. The default is the dates of the image.
        **imagery: `[imagery]` settings, such as `band_names`, `scale` and `offset`.

    Returns:
        The absolute path of the class map.

    Raises:
        LulcError: If the model or the image can't be read, the image does not match the model's bands, resolution
            or training distribution, or `out` can't be written.
    """
    model = model if isinstance(model, Classifier) else cast(Classifier, load_model(model))
    out, image_name = Path(out).absolute(), "the image" if hasattr(image, "dims") else redact_secrets(str(image))
    project = Project(imagery={"source": image, "bands": model.bands, "max_cloud": 100, **imagery})
    builders = create_layer_builders(project, model, layers or {}, year)
    engine, thread_count = LocalEngine(project, None), project.compute.thread_count
    confidence_name = get_confidence_path(out).name
    output_names = [f"{out.name}.aux.xml", confidence_name, out.name]
    input_files = engine.list_input_files() + [path for builder in builders for path in builder.list_input_files()]
    with open_file_workspace(out, (".tif", ".tiff"), input_files) as workspace:
        if _is_classify_output(out):  # an edited copy, or one from version 0.1.0, which recorded no digest
            workspace.adopt_files(dict.fromkeys([output_names[0], out.name], ""))
        workspace.validate_output_names(output_names, input_files)
        composite, band_names = plan_matching_composite(engine, model, image_name)
        with TemporaryDirectory(dir=workspace.staging_directory) as temporary_directory:
            work_directory, grid = Path(temporary_directory), composite.grid
            rendered = engine.render_composite(composite, work_directory)
            image_layer = rename_bands(composite.open_layer(rendered.write_mosaic("composite")), band_names)
            unmapped_fraction, notes = _check_image(model, image_layer, project.imagery, image_name, force)
            included_names = {band.layer for band in model.features.bands if band.name in band_names}
            builders = [builder for builder in builders if builder.settings.name not in included_names]
            built_layers, layer_notes = build_missing_layers(
                builders, set(layers or ()), model, composite, work_directory
            )
            if composite.temporal_periods:
                built_layers.append(open_model_temporal_layer(rendered, composite, band_names))
            layer = StackedLayer.from_layers([image_layer, *built_layers]) if built_layers else image_layer
            available_names = {band.layer for band in model.features.bands if band.name in get_band_names(layer.bands)}
            if missing_names := [name for name in model.features.layer_names if name not in available_names]:
                layer_notes.append(
                    f"The reduced model was used, without the layers {format_list(missing_names, 20)}. "
                    + (
                        "Temporal features need scenes in half of the model's periods."
                        if missing_names == [TEMPORAL]
                        else "To build them, give --layer NAME=SOURCE or --year."
                    )
                )
            model = model.select_layers(available_names)
            windows = grid.split_windows(model.choose_tile_size())
            tiles = TileStore(work_directory, grid, windows, get_map_raster_specs(model.legend))
            tiles.write_tiles(model.predict_windows(layer, windows, thread_count), "Classifying", len(windows))
            tags = {_MADE_BY_TAG: "classify"} | (
                {TRAINING_TAG: model.training_footprint} if model.training_footprint else {}
            )
            staged_path = workspace.staging_directory / out.name
            write_cog(tiles.write_mosaic("classification"), staged_path, thread_count, tags, model.legend)
            write_cog(tiles.write_mosaic("confidence"), workspace.staging_directory / confidence_name, thread_count)
            write_class_names(model.legend, staged_path)
        workspace.publish_files({}, {"map": ("", output_names)}, keep=[])
    description = describe_imagery(composite.to_json(), composite.scenes)
    for note in [description, *describe_unmapped(unmapped_fraction), *composite.notes, *notes, *layer_notes]:
        logger.warning(note)
    return out


def _check_image(
    model: Classifier, layer: RasterLayer, imagery: ImagerySettings, image_name: str, force: bool
) -> tuple[float, list[str]]:
    """Return the fraction of the image that has no value, and unless `force`, the notes of `check_applicability`."""
    model, grid = model.select_layers(()), layer.grid.limit_size(500)
    names = get_band_names(layer.bands)
    indices = list(map(names.index, model.bands))
    overview = ArrayLayer(
        grid, tuple(layer.bands[index] for index in indices), layer.nodata, layer.read_overview(grid, indices).data
    )
    ((values, is_valid),) = overview.read_padded_windows(grid.split_windows(500), 0, model.features.bands)
    if not is_valid.any():
        raise ImageryError(f"{image_name} has no clear pixel. Give an image that is not all under cloud.")
    pixels = values[:, is_valid]
    has_inferred_scale = imagery.scale is None and any(band.is_optical for band in model.features.bands)
    notes = (
        []
        if force
        else check_applicability(
            model,
            pixels,
            image_name,
            check_scale=has_inferred_scale,
            check_offset=has_inferred_scale and imagery.offset is None,
        )
    )
    return 1 - is_valid.mean(), notes


def _is_classify_output(path: Path) -> bool:
    try:
        return path.is_file() and read_header(str(path)).tags.get(_MADE_BY_TAG) == "classify"
    except LulcError:
        return False
