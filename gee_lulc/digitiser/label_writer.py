"""Write features and classes to the project's files, and keep a snapshot of them. The caller holds the edit lock."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import shapely

from ..config.labels import ClassSettings
from ..core.legend import MapClass, normalise_label
from ..errors import LulcError, VectorError
from ..labels.code_registry import read_registry
from ..labels.legend_builder import build_legend
from .file_editors import FeatureRecord, get_file_state, open_editor
from .label_snapshot import LabelSnapshot, Shape, VectorLayer, get_source_states
from .project_file import ProjectFile
from .undo_stack import Step

ShapeChange = tuple[str, dict[str, Any], shapely.Geometry | None]  # a key, field values and a geometry


class NotEditableError(VectorError):
    def __init__(self, layer: VectorLayer) -> None:
        super().__init__(
            f"{layer.path.name} can't be edited in place: only GeoJSON and GeoPackage with a class field can. "
            "Make an editable copy, which replaces it in the project."
        )


class LabelWriter:
    def __init__(self, project_file: ProjectFile) -> None:
        self._project_file = project_file
        self.shapes = LabelSnapshot(project_file.project)

    @property
    def is_outdated(self) -> bool:
        """Whether the project or a polygon file has changed since `shapes` was read."""
        project = self._project_file.project
        return (
            self._project_file.is_modified
            or project is not self.shapes.project
            or get_source_states(project) != self.shapes.states
        )

    def reload_files(self) -> bool:
        """Update `shapes` if it is outdated, and return whether it was."""
        if is_outdated := self.is_outdated:
            self._project_file.reload_project()
            self.shapes = LabelSnapshot(self._project_file.project, self.shapes)
        return is_outdated

    def get_editable_shape(self, key: str) -> Shape:
        if (shape := self.shapes.by_key.get(key)) is None:
            raise VectorError("Another program has changed or removed that polygon. Its version is kept, and shown.")
        if not shape.layer.is_editable:
            raise NotEditableError(shape.layer)
        return shape

    def get_class(self, name: str) -> MapClass:
        if (map_class := self.shapes.find_class(name)) is None:
            raise LulcError(f"There is no class {name!r} any more. Pick another.")
        return map_class

    def append_shape(self, layer: VectorLayer, geometry: shapely.Geometry, class_name: str) -> None:
        fields = self.make_class_fields(layer, class_name)
        with self._open_layer_editor(layer) as editor:
            editor.append_feature(geometry, fields)

    def update_shapes(self, changes: list[ShapeChange]) -> Step:
        """Change the fields, and unless it is None the geometry, of shapes of one layer."""
        shapes = [self.get_editable_shape(key) for key, _, _ in changes]
        layer, old_values = shapes[0].layer, []
        with self._open_layer_editor(layer) as editor:
            for shape, (_, fields, geometry) in zip(shapes, changes, strict=True):
                attributes, old_geometry = (
                    shape.attributes,
                    None if geometry is None else layer.frame.geometry[shape.row],
                )
                old_values.append(({name: attributes.get(name) for name in fields}, old_geometry))
                editor.update_feature(shape.row, fields, geometry)
        self.reload_files()
        keys = [self.shapes.get_shape_in_row(layer, shape.row).key for shape in shapes]
        return partial(self.update_shapes, [(key, *values) for key, values in zip(keys, old_values, strict=True)])

    def remove_shapes(self, keys: list[str]) -> Step:
        """Remove shapes of one layer."""
        shapes = sorted(map(self.get_editable_shape, keys), key=lambda shape: -shape.row)
        with self._open_layer_editor(shapes[0].layer) as editor:
            records = [(shape, editor.remove_feature(shape.row)) for shape in shapes]
        self.reload_files()
        return partial(self._restore_shapes, records[::-1])

    def reload_shape(self, layer: VectorLayer, row: int) -> Shape:
        self.reload_files()
        return self.shapes.get_shape_in_row(layer, row)

    def add_class(self, name: str, colour: str | None) -> MapClass:
        """Add a class to the project, with a code that neither the legend nor a previous map uses."""
        codes = [map_class.code for map_class in self.shapes.legend]
        code = max([*codes, *self._read_registered_codes()], default=0) + 1
        entries = [ClassSettings(**entry) for entry in self.shapes.legend.to_json()]
        added_class = build_legend([*codes, code], [*entries, ClassSettings(code=code, name=name, colour=colour)], {})[
            0
        ][-1]
        code_setting = {"code": code} if _has_integer_labels(self.shapes) else {}
        self._project_file.set_class_settings(added_class, **code_setting, name=name, colour=added_class.colour)
        return added_class

    def update_class(self, old_name: str, name: str, colour: str) -> Step:
        """Set the name and colour of a class in the project, and rename it in the features that store its name."""
        old_class = self.get_class(old_name)
        entry = ClassSettings(name=name, colour=colour).model_dump(exclude_defaults=True)
        class_shapes = self.shapes.list_class_shapes(old_class.name)
        if _has_integer_labels(class_shapes) or old_class.code in self._read_registered_codes():
            entry = {"code": old_class.code} | entry
        if name != old_class.name:
            self._rename_shapes(class_shapes, old_class.code, name)
        self._project_file.set_class_settings(old_class, **entry)
        return partial(self.update_class, name, old_class.name, old_class.colour)

    def make_class_fields(self, layer: VectorLayer, class_name: str) -> dict[str, Any]:
        """Return the field values for `class_name` in the representation that `layer` uses: code or name."""
        if (map_class := self.shapes.find_class(class_name)) is None:  # it was removed after it was selected
            code = normalise_label(class_name)  # an unnamed class's name is its code
            next_code = max((entry.code for entry in self.shapes.legend), default=0) + 1
            map_class = MapClass(code if isinstance(code, int) else next_code, class_name, "")
        class_shapes = self.shapes.list_class_shapes(map_class.name)
        for class_shape in class_shapes:
            if class_shape.layer is layer and class_shape.label is not None:
                # `class_shape.label` may be the name of the code that the field stores.
                label = normalise_label(class_shape.attributes.get(layer.field or ""))
                return layer.make_class_fields(
                    class_shape.label if label is None else label,
                    class_shape.attributes.get(layer.name_field or "", map_class.name),
                )
        if not _has_integer_labels(class_shapes):
            if not (layer.is_numeric or _has_integer_labels(shape for shape in self.shapes if shape.layer is layer)):
                return layer.make_class_fields(map_class.name, map_class.name)
            if all(entry.code != map_class.code for entry in self._project_file.project.classes):
                self._project_file.set_class_settings(map_class, code=map_class.code, name=map_class.name)
        return layer.make_class_fields(map_class.code, map_class.name)

    def _restore_shapes(self, records: list[tuple[Shape, FeatureRecord]]) -> Step:
        with self._open_layer_editor(records[0][0].layer) as editor:
            for shape, record in records:
                editor.restore_feature(shape.row, record)
        return partial(self.remove_shapes, [shape.key for shape, _ in records])

    def _rename_shapes(self, class_shapes: list[Shape], code: int, name: str) -> None:
        """Write `name` to those of `class_shapes` that store a name. Write nothing unless all those are editable."""
        named_shapes = [
            self.get_editable_shape(shape.key)
            for shape in class_shapes
            if isinstance(shape.label, str) or (shape.layer.is_editable and shape.layer.name_field)
        ]
        for layer in dict.fromkeys(shape.layer for shape in named_shapes):
            with self._open_layer_editor(layer) as editor:
                for shape in (self.get_editable_shape(shape.key) for shape in named_shapes if shape.layer is layer):
                    label = code if isinstance(shape.label, int) else name
                    editor.update_feature(shape.row, layer.make_class_fields(label, name))
            self.reload_files()

    def _read_registered_codes(self) -> list[int]:
        return [entry.code for entry in read_registry(self._project_file.project.output_directory)]

    def _open_layer_editor(self, layer: VectorLayer) -> AbstractContextManager[Any]:
        """Open `layer` at the file state at which its rows were numbered, or at the current state if it has no rows."""
        state = self.shapes.states.get(layer.path, []) if len(layer.frame) else get_file_state(layer.path)
        return open_editor(layer.path, layer.name, state)


def _has_integer_labels(shapes: Iterable[Shape]) -> bool:
    return any(isinstance(shape.label, int) for shape in shapes)
