"""Edits, undo and redo. Each edit rereads the files first, so changes by other processes are preserved."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

import shapely

from ..config.project import Project, ProjectLike
from ..core.legend import MapClass, normalise_label
from ..errors import ProjectError
from ..geo.aoi import Aoi, validate_aoi_size
from ..geo.grid import LONLAT, reproject_geometry
from . import target_layer
from .drawn_corrections import DrawnCorrections
from .file_editors import ConcurrentModificationError, FeatureRecord, acquire_edit_lock, get_file_state, open_editor
from .geometry import InvalidGeometryError, is_degenerate, validate_geometry
from .label_snapshot import LabelSnapshot, Shape, VectorLayer
from .label_writer import LabelWriter
from .pending_edits import Drawing, PendingDrawings
from .project_file import ProjectFile
from .undo_stack import Step, UndoStack

P = ParamSpec("P")
T = TypeVar("T")
_MAX_ATTEMPTS = 3


def _run_as_edit(
    method: Callable[Concatenate["PolygonStore", P], T],
) -> Callable[Concatenate["PolygonStore", P], T]:
    """Run each call of `method` through `PolygonStore._run_edit`."""

    @wraps(method)
    def run_method(store: "PolygonStore", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return store._run_edit(partial(method, store, *arguments, **keywords))

    return run_method


class PolygonStore:
    def __init__(self, project: ProjectLike) -> None:
        self.project_file = ProjectFile(project)
        self._writer = LabelWriter(self.project_file)
        self.corrections = DrawnCorrections(self.project_file)
        self.unsaved = PendingDrawings(self.project_file.project.output_directory)
        self.lost_drawings: list[Drawing] = []  # saved by this store, then removed by another process
        self.notes: list[str] = []
        self._saved_drawings: dict[str, Drawing] = {}  # by shape key, including those that were undone
        self._history = UndoStack(self._run_edit)
        self._aoi_entries: dict[object, list[Step]] = {}  # undo entries, by the `aoi` that each one reverts

    @property
    def shapes(self) -> LabelSnapshot:
        return self._writer.shapes

    @property
    def can_undo(self) -> bool:
        return bool(self._history.undo_entries or self.unsaved.drawings)

    @property
    def can_redo(self) -> bool:
        return bool(self._history.redo_entries)

    def refresh_snapshot(self) -> None:
        """Reload modified files, and record in `lost_drawings` the drawings that another process removed."""
        previous_keys = self.shapes.by_key.keys()
        if self._writer.reload_files():
            geometries = [shape.lonlat for shape in self.shapes]
            for key in (self._saved_drawings.keys() & previous_keys) - self.shapes.by_key.keys():
                drawing = self._saved_drawings.pop(key)
                if not shapely.intersects(drawing.lonlat.envelope, geometries).any():  # else it was only edited
                    self.lost_drawings.append(drawing)

    def refresh_if_changed(self) -> None:
        """Call `refresh_snapshot` under the edit lock, if a file has changed.

        The lock prevents a read between the writes of another digitiser's edit, such as a class rename.
        """
        if self._writer.is_outdated:
            with acquire_edit_lock():
                self.refresh_snapshot()

    def save_drawing(self, geometry: shapely.Geometry, class_name: str, replaces: str | None = None) -> Shape:
        """Add a shape, or replace the geometry of the shape with key `replaces`.

        If the write fails, the drawing stays queued for `save_pending_drawings`.
        """
        validate_geometry(geometry)
        drawing = Drawing(shapely.to_wkt(geometry, rounding_precision=-1), class_name, replaces)
        self.unsaved.add_drawing(drawing)
        for earlier_drawing in self.unsaved.drawings[:-1]:
            self._save_if_queued(earlier_drawing)
        return self._run_edit(lambda: self._save_and_dequeue(drawing))

    def save_pending_drawings(self) -> list[Shape]:
        self.unsaved.refresh_drawings()
        return [shape for drawing in list(self.unsaved.drawings) if (shape := self._save_if_queued(drawing))]

    def restore_lost_drawings(self) -> None:
        while self.lost_drawings:
            self.unsaved.add_drawing(self.lost_drawings.pop())
        self.save_pending_drawings()

    @_run_as_edit
    def relabel_shape(self, key: str, class_name: str) -> Shape:
        old_shape = self._writer.get_editable_shape(key)
        fields = self._writer.make_class_fields(old_shape.layer, class_name)
        self._history.record_step(self._writer.update_shapes([(key, fields, None)]))
        return self.shapes.get_shape_in_row(old_shape.layer, old_shape.row)

    @_run_as_edit
    def delete_shape(self, key: str) -> None:
        self._history.record_step(self._writer.remove_shapes([key]))

    @_run_as_edit
    def add_correction(self, geometry: shapely.Geometry, label: str) -> None:
        validate_geometry(geometry)
        self._history.record_step(self.corrections.add_polygon(geometry, label))

    @_run_as_edit
    def delete_correction(self, feature: FeatureRecord) -> None:
        self._history.record_step(self.corrections.remove_feature(feature))

    def undo_edit(self) -> None:
        if self.unsaved.drawings:
            self.unsaved.remove_drawing(self.unsaved.drawings[-1])
        else:
            self._history.undo_edit()

    def redo_edit(self) -> None:
        self._history.redo_edit()

    @_run_as_edit
    def add_class(self, name: str, colour: str | None = None) -> MapClass:
        added_class = self._writer.add_class(self._validate_class_name(name), colour)
        self._history.record_step(partial(self.project_file.remove_class, added_class))
        return added_class

    @_run_as_edit
    def change_class(self, name: str, new_name: str, colour: str) -> str:
        """Set the name and colour of the class `name`, and return its normalised new name."""
        old_class = self._writer.get_class(name)
        if new_name != old_class.name:
            new_name = self._validate_class_name(new_name, old_class)
        entry = self._history.record_step(self._writer.update_class(old_class.name, new_name, colour))
        if new_name != old_class.name:
            self._history.record_step(self.corrections.rename_class(old_class.name, new_name), entry)
        return new_name

    def remove_class(self, name: str, target_name: str | None = None) -> None:
        """Remove a class in one undoable edit. Its shapes move to the class `target_name`, or else are deleted."""
        entry: list[Step] = []

        def write_changes() -> None:
            map_class, writer = self._writer.get_class(name), self._writer
            if target_name and writer.get_class(target_name) == map_class:
                raise ProjectError(f"{name} can't be merged into itself. Choose another class.")
            shapes = [writer.get_editable_shape(shape.key) for shape in self.shapes.list_class_shapes(map_class.name)]
            for layer in dict.fromkeys(shape.layer for shape in shapes):
                keys = [shape.key for shape in shapes if shape.layer is layer]
                if target_name:
                    fields = writer.make_class_fields(writer.get_editable_shape(keys[0]).layer, target_name)
                    self._history.record_step(writer.update_shapes([(key, fields, None) for key in keys]), entry)
                else:
                    self._history.record_step(writer.remove_shapes(keys), entry)
            if target_name:
                self._history.record_step(self.corrections.rename_class(map_class.name, target_name), entry)
            if self.project_file.has_class(map_class):
                self._history.record_step(self.project_file.remove_class(map_class), entry)

        self._run_edit(write_changes)

    @_run_as_edit
    def set_aoi(self, geometry: shapely.Geometry) -> None:
        """Write `geometry` to a new file and set `aoi` to its path. The previous AOI file is not modified."""
        validate_geometry(geometry)
        project, name = self.project_file.project, self.project_file.find_unused_path("aois")
        area = shapely.make_valid(geometry, method="structure")
        validate_aoi_size(Aoi(area, LONLAT), project.compute.max_area_km2)
        with open_editor(project.resolve_path(name), "", get_file_state(project.resolve_path(name))) as editor:
            editor.append_feature(area, {})
        self._aoi_entries[name] = self._history.record_step(self.project_file.set_aoi(name))
        self.notes.append(f"The area is saved as {name}.")

    @_run_as_edit
    def revert_aoi(self, project: Project) -> bool:
        """Undo the `set_aoi` that set `project.aoi`, if it was this store's and is current. Return whether it did."""
        entry = self._aoi_entries.get(project.aoi)
        if entry is None or entry not in self._history.undo_entries or self.project_file.project.aoi != project.aoi:
            return False
        entry[0]()
        self._history.undo_entries.remove(entry)
        return True

    @_run_as_edit
    def make_editable_copy(self) -> None:
        self.notes.append(target_layer.make_editable_copy(self.shapes, self.project_file))

    def _run_edit(self, edit: Callable[[], T]) -> T:
        """Call `edit` under the edit lock on a current snapshot. Retry it if another program writes meanwhile."""
        with acquire_edit_lock():
            for attempt in range(1, _MAX_ATTEMPTS + 1):
                self.refresh_snapshot()
                try:
                    result = edit()
                    break
                except ConcurrentModificationError:
                    if attempt == _MAX_ATTEMPTS:
                        raise
            self._writer.reload_files()
        return result

    @_run_as_edit
    def _save_if_queued(self, drawing: Drawing) -> Shape | None:
        """Save `drawing`, unless another digitiser saved or undid it before the edit lock was acquired."""
        self.unsaved.refresh_drawings()
        return self._save_and_dequeue(drawing) if drawing in self.unsaved.drawings else None

    def _save_and_dequeue(self, drawing: Drawing) -> Shape:
        old_shape = self.shapes.by_key.get(drawing.replaces or "")
        shape = self._replace_geometry(old_shape.key, drawing) if old_shape else self._append_drawing(drawing)
        self.unsaved.remove_drawing(drawing)
        self._saved_drawings[shape.key] = Drawing(drawing.wkt, drawing.class_name)
        return shape

    def _replace_geometry(self, key: str, drawing: Drawing) -> Shape:
        old_shape = self._writer.get_editable_shape(key)
        geometry = self._reproject_drawing(drawing, old_shape.layer)
        self._history.record_step(self._writer.update_shapes([(key, {}, geometry)]))
        return self.shapes.get_shape_in_row(old_shape.layer, old_shape.row)

    def _append_drawing(self, drawing: Drawing) -> Shape:
        for existing_shape in self.shapes.list_class_shapes(drawing.class_name):  # another digitiser may have saved it
            if existing_shape.lonlat.equals_exact(drawing.lonlat, 1e-8):
                return existing_shape
        if not (layer := target_layer.find_target_layer(drawing.class_name, self.shapes, self.project_file.project)):
            self.notes.append(target_layer.add_polygon_file(self.shapes, self.project_file))
            self._writer.reload_files()
            return self._append_drawing(drawing)
        self._writer.append_shape(layer, self._reproject_drawing(drawing, layer), drawing.class_name)
        self.unsaved.remove_drawing(drawing)  # if a later step fails, a retry must not append it again
        if drawing.replaces:
            self.notes.append("Another program changed that polygon meanwhile, so your outline is saved beside it.")
        added_shape = self._writer.reload_shape(layer, len(layer.frame) + 1)
        self._history.record_step(partial(self._writer.remove_shapes, [added_shape.key]))
        return added_shape

    def _reproject_drawing(self, drawing: Drawing, layer: VectorLayer) -> shapely.Geometry:
        if is_degenerate(geometry := reproject_geometry(drawing.lonlat, LONLAT, layer.crs)):
            self.unsaved.remove_drawing(drawing)
            raise InvalidGeometryError(
                f"Nothing was changed: the shape is outside the valid range of the CRS of {layer.path.name}. "
                "Draw it on the imagery."
            )
        return geometry

    def _validate_class_name(self, text: str, renamed_class: MapClass | None = None) -> str:
        name = normalise_label(text)
        if not isinstance(name, str):
            raise ProjectError("A class needs a name that is not just a number. Type one.")
        if self.shapes.find_class(name) not in (None, renamed_class):
            raise ProjectError(f"There is a class {name!r} already. Choose another name.")
        return name
