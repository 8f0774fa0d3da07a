"""A snapshot of the project's polygon files: each feature with its class, layer and row."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from ..config.project import Project
from ..core.legend import Label, Legend, MapClass, get_label_key
from ..geo.grid import LONLAT, reproject_geometry
from ..io.vector import split_valid_parts
from ..labels import class_field
from ..labels.code_registry import build_project_legend
from ..labels.training_polygons import TrainingPolygons
from ..workflows.project_inputs import list_polygon_sources, read_source
from .file_editors import can_edit, get_file_state


@dataclass(frozen=True, eq=False)
class VectorLayer:
    path: Path
    name: str
    frame: gpd.GeoDataFrame
    field: str | None  # None if the layer name is the class
    labels: Sequence[Label | None] = ()  # one for each row

    @cached_property
    def name_field(self) -> str | None:
        """The field with the names of the codes in `field`."""
        if self.field and self.labels:
            return class_field.find_name_field(class_field.get_label_columns(self.frame), self.field)
        return None

    @cached_property
    def crs(self) -> str:
        return self.frame.crs.to_wkt()

    @cached_property
    def is_editable(self) -> bool:
        return self.field is not None and can_edit(self.path)

    def make_class_fields(self, label: Label, name: str) -> dict[str, Any]:
        """Return the field values for a class, converted to the layer's field type."""
        assert self.field
        value = label if self.is_numeric else str(label)
        return {self.field: value} | ({self.name_field: name} if self.name_field else {})

    @property
    def is_numeric(self) -> bool:
        return self.field in self.frame and pd.api.types.is_numeric_dtype(self.frame[self.field])


@dataclass(frozen=True, eq=False)
class Shape:
    key: str  # a hash of the geometry and label, so it is stable when the file is reordered or rewritten
    layer: VectorLayer
    row: int
    lonlat: shapely.Geometry
    label: Label | None
    class_name: str | None

    @property
    def title(self) -> str:
        return f"{self.layer.path.name} feature {self.row}"

    @property
    def attributes(self) -> dict[str, Any]:
        frame = self.layer.frame
        return frame.loc[self.row].drop(frame.geometry.name).dropna().to_dict()


def list_existing_entries(project: Project) -> list[str]:
    """Return the entries of `training.polygons` that are assets, or paths that exist."""
    return [name for name in project.training.polygons if project.is_asset(name) or project.resolve_path(name).exists()]


def replace_training_settings(project: Project, **values: Any) -> Project:
    return project.model_copy(update={"training": project.training.model_copy(update=values)})


def list_existing_sources(project: Project) -> list[str]:
    """Return `list_existing_entries`, with each directory expanded to its vector files."""
    entries = list_existing_entries(project)
    return list_polygon_sources(replace_training_settings(project, polygons=entries)) if entries else []


def get_source_states(project: Project) -> dict[Path, object]:
    return {path: get_file_state(path) for path in map(project.resolve_path, list_existing_sources(project))}


class LabelSnapshot:
    """Unlike `read_polygons`, accepts fewer than two classes. Unchanged files are reused from `previous`."""

    def __init__(self, project: Project, previous: "LabelSnapshot | None" = None) -> None:
        self.project, self.states = project, get_source_states(project)
        self._frames: dict[Path, dict[str, gpd.GeoDataFrame]] = {}
        for source in list_existing_sources(project):
            path = project.resolve_path(source)
            if previous and path in previous.states and previous.states[path] == self.states.get(path):
                self._frames[path] = previous._frames[path]
            else:
                is_empty = path.is_file() and not path.stat().st_size
                self._frames[path] = {} if is_empty else read_source(project, source)
        self._source_layers = [
            (path, name, frame) for path, frames in self._frames.items() for name, frame in frames.items()
        ]
        self._code_names: dict[int, str] = {}
        self.layers = self._read_layers(self._source_layers, self._code_names)
        used_labels = [label for layer in self.layers for label in layer.labels if label is not None]
        self.legend, class_indices = build_project_legend(
            project.classes, project.output_directory, used_labels, self._code_names, include_undrawn=True
        )
        class_names = {
            label: self.legend[class_index].name for label, class_index in zip(used_labels, class_indices, strict=False)
        }
        self.by_key: dict[str, Shape] = {}
        for layer in self.layers:
            self._add_layer_shapes(layer, class_names)

    def __iter__(self) -> Iterator[Shape]:
        return iter(self.by_key.values())

    @property
    def counts(self) -> Counter[str | None]:
        return Counter(shape.class_name for shape in self)

    def find_class(self, name: str | None) -> MapClass | None:
        key = get_label_key(name or "")
        return next((map_class for map_class in self.legend if get_label_key(map_class.name) == key), None)

    def find_renamed_class(self, name: str, previous_legend: Legend) -> MapClass | None:
        """Return the class that has the code of `name` in `previous_legend`, if that legend lacks its current name."""
        previous_codes = {get_label_key(map_class.name): map_class.code for map_class in previous_legend}
        code = previous_codes.get(get_label_key(name))
        added_classes = (map_class for map_class in self.legend if get_label_key(map_class.name) not in previous_codes)
        return next((map_class for map_class in added_classes if map_class.code == code), None)

    def list_class_shapes(self, name: str) -> list[Shape]:
        return [shape for shape in self if shape.class_name == name]

    def get_shape_in_row(self, layer: VectorLayer, row: int) -> Shape:
        """Return the shape in `row` of `layer`, which may come from a previous snapshot."""
        is_only_layer = len(self._frames[layer.path]) == 1
        candidates = (shape for shape in self if shape.row == row and shape.layer.path == layer.path)
        return next(shape for shape in candidates if is_only_layer or shape.layer.name == layer.name)

    def find_shape_at(self, point: shapely.Point, tolerance_degrees: float) -> Shape | None:
        """Return the smallest shape within `tolerance_degrees` of `point`, if any."""
        shapes = list(self)
        nearby_indices = np.flatnonzero(
            shapely.dwithin(np.array([shape.lonlat for shape in shapes], object), point, tolerance_degrees)
        )
        return min((shapes[index] for index in nearby_indices), key=lambda shape: shape.lonlat.area, default=None)

    def can_add_file(self, field: str) -> bool:
        """Return whether adding a file with `field` preserves the labels.

        A label that is derived from a layer name or a file name depends on the other layers and files.
        """
        placeholder_frame = gpd.GeoDataFrame({field: ["class"]}, geometry=[None])
        *layers, _ = self._read_layers([*self._source_layers, (Path("drawn"), "drawn", placeholder_frame)], {})
        return [layer.labels for layer in layers] == [layer.labels for layer in self.layers]

    def to_training_polygons(self) -> TrainingPolygons | None:
        """Return the polygons that a run would read, named by shape key, or None for fewer than two classes."""
        shapes = [shape for shape in self if shape.label is not None]
        if len({shape.class_name for shape in shapes}) < 2:
            return None
        valid_geometries = split_valid_parts(gpd.GeoSeries([shape.lonlat for shape in shapes]))
        source_shapes = [shapes[index] for index in valid_geometries.index]
        legend, classes = build_project_legend(
            self.project.classes,
            self.project.output_directory,
            [shape.label for shape in source_shapes if shape.label is not None],
            self._code_names,
        )
        field = class_field.SOURCE_FIELD
        source_maps = {
            str(text) for layer in self.layers if field in layer.frame for text in layer.frame[field].dropna()
        }
        keys = [shape.key for shape in source_shapes]
        sources, feature_ids = sorted(source_maps - {""}), valid_geometries.index.to_numpy()
        return TrainingPolygons(
            valid_geometries.to_numpy(), LONLAT, classes, keys, legend, [], sources, [], feature_ids
        )

    def _read_layers(self, source_layers: list[Any], code_names: dict[int, str]) -> list[VectorLayer]:
        layer_labels = class_field.read_labels(source_layers, self.project.training.class_field, code_names, [])
        return [
            VectorLayer(path, name, frame, entry.field, entry.labels)
            for (path, name, frame), entry in zip(source_layers, layer_labels, strict=True)
        ]

    def _add_layer_shapes(self, layer: VectorLayer, class_names: dict[Label, str]) -> None:
        geometries = reproject_geometry(shapely.force_2d(layer.frame.geometry.to_numpy()), layer.crs, LONLAT)
        wkb_geometries = shapely.to_wkb(shapely.transform(geometries, lambda xy: xy.round(7)))
        for row, (geometry, wkb, label) in enumerate(zip(geometries, wkb_geometries, layer.labels, strict=True), 1):
            if geometry is None or geometry.is_empty:
                continue
            key = hashlib.sha1(wkb + repr(label).encode(), usedforsecurity=False).hexdigest()[:16]
            while key in self.by_key:  # a duplicate feature
                key += "+"
            self.by_key[key] = Shape(key, layer, row, geometry, label, None if label is None else class_names[label])
