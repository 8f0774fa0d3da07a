"""Select the layer for a new polygon. Only GeoJSON and GeoPackage are edited; for other formats a file is added."""

import json
from collections import Counter
from pathlib import Path

import geopandas as gpd
import pandas as pd
import pyogrio

from .._utils.formatting import format_list
from ..config.project import Project
from ..errors import OutputError
from ..geo.grid import LONLAT
from .file_editors import GEOPACKAGE_SUFFIX, GeoJsonEditor, can_edit, get_file_state, guard_file_write, replace_text
from .label_snapshot import (
    LabelSnapshot,
    VectorLayer,
    list_existing_entries,
    list_existing_sources,
    replace_training_settings,
)
from .project_file import ProjectFile

POLYGON_DIRECTORY = "training_polygons"


def find_target_layer(class_name: str, shapes: LabelSnapshot, project: Project) -> VectorLayer | None:
    """Return an editable polygon layer, preferring one that contains `class_name`, or else an empty file's layer."""
    class_layers = {shape.layer for shape in shapes.list_class_shapes(class_name)}
    for layer in sorted(shapes.layers, key=lambda layer: layer not in class_layers):
        if layer.is_editable and (
            layer.path.suffix.lower() != GEOPACKAGE_SUFFIX or _can_store_polygons(layer.path, layer.name)
        ):
            return layer
    nonempty_paths = {layer.path for layer in shapes.layers}
    field = project.training.class_field or "class"
    for path in map(project.resolve_path, [*project.training.polygons, *list_existing_sources(project)]):
        if path not in nonempty_paths and can_edit(path) and shapes.can_add_file(field):
            return _open_empty_layer(path, field)
    return None


def add_polygon_file(shapes: LabelSnapshot, project_file: ProjectFile) -> str:
    """Add an editable polygon file to the project, and return a message for the user."""
    project = project_file.project
    if not shapes.can_add_file(project.training.class_field or "class"):
        return make_editable_copy(shapes, project_file)
    name = project_file.find_unused_path(POLYGON_DIRECTORY)
    _write_and_register_file(project_file, name, [], list_existing_entries(project))
    return f"New polygons go to {name}, which is added to training.polygons."


def make_editable_copy(shapes: LabelSnapshot, project_file: ProjectFile) -> str:
    """Replace the non-editable files in `training.polygons` with a GeoJSON copy. The originals are not modified."""
    project = project_file.project
    read_only_paths = {layer.path for layer in shapes.layers if not layer.is_editable}
    layers = [layer for layer in shapes.layers if layer.path in read_only_paths]
    fields = {layer.field for layer in layers}
    field = project.training.class_field or (len(fields) == 1 and fields.pop()) or "class"
    has_only_codes = not any(isinstance(label, str) for layer in layers for label in layer.labels)
    features = []
    for layer in layers:
        frame = layer.frame.to_crs(LONLAT).drop(columns=layer.field or [])
        copies = json.loads(frame.to_json(na="drop", drop_id=True, default=str))["features"]
        for feature, label in zip(copies, layer.labels, strict=True):
            feature["properties"][field] = label if has_only_codes or label is None else str(label)
        features += copies
    name = project_file.find_unused_path(POLYGON_DIRECTORY)
    retained_sources = [
        source for source in list_existing_sources(project) if project.resolve_path(source) not in read_only_paths
    ]
    settings = {} if retained_sources else {"class_field": field}
    _write_and_register_file(project_file, name, features, retained_sources, shapes.counts, **settings)
    return (
        f"{format_list(sorted(path.name for path in read_only_paths))} can't be edited in place, and is left as it "
        f"was. Its copy, {name}, replaces it in training.polygons."
    )


def _write_and_register_file(
    project_file: ProjectFile,
    name: str,
    features: list[dict],
    sources: list[str],
    expected_counts: Counter | None = None,
    **settings: str,
) -> None:
    project, path = project_file.project, project_file.project.resolve_path(name)
    replace_text(
        path, GeoJsonEditor({"type": "FeatureCollection", "features": features}).to_json(), get_file_state(path)
    )
    values = {
        "polygons": sources if path.parent in map(project.resolve_path, sources) else [*sources, name],
        **settings,
    }
    try:
        if expected_counts and LabelSnapshot(replace_training_settings(project, **values)).counts != expected_counts:
            raise OutputError("A copy would change the classes. Save the polygons as one GeoPackage in QGIS instead.")
        project_file.set_training(**values)
    except BaseException:
        path.unlink()
        raise


def _can_store_polygons(path: Path, layer_name: str) -> bool:
    return any(word in (pyogrio.read_info(path, layer_name)["geometry_type"] or "") for word in ("Polygon", "Unknown"))


def _open_empty_layer(path: Path, field: str) -> VectorLayer:
    """Return an existing polygon layer of `path`, with its CRS and field types, or else a new layer."""
    for name, _ in pyogrio.list_layers(path) if get_file_state(path) else []:
        if _can_store_polygons(path, name):
            frame = pyogrio.read_dataframe(path, name)
            existing_field = next((column for column in frame if column.casefold() == field.casefold()), None)
            if frame.crs and (existing_field or path.suffix.lower() != GEOPACKAGE_SUFFIX):
                return VectorLayer(path, name, frame, existing_field or field)
    frame = gpd.GeoDataFrame({field: pd.Series([], dtype=object)}, geometry=[], crs=LONLAT)
    if path.suffix.lower() == GEOPACKAGE_SUFFIX:
        with guard_file_write(path):
            pyogrio.write_dataframe(frame, path, "drawn", geometry_type="Polygon")
    return VectorLayer(path, "drawn", frame, field)
