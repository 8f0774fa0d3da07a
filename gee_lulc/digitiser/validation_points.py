"""A file of validation points, labelled one at a time."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from ..analysis.vector_input import match_field, read_features
from ..core.legend import Label, MapClass, get_label_key, normalise_label
from ..errors import OutputError, VectorError
from ..geo.grid import LONLAT, reproject_geometry
from .file_editors import acquire_edit_lock, can_edit, get_file_state, open_editor


class PointConflictError(VectorError):
    """Another process labelled or removed a point after it was read."""


def is_label_of_class(label: Label | None, map_class: MapClass) -> bool:
    return label is not None and get_label_key(label) in (map_class.code, get_label_key(map_class.name))


class ValidationPoints:
    """The points of a file. Each has a label in each of `fields`, which `assess` reads."""

    def __init__(self, path: Path, fields: tuple[str, ...] = ("class",)) -> None:
        self.path, self.fields = path, fields
        self._undo_stack: list[Callable[[], int]] = []
        self._read_points()
        if not can_edit(path):
            raise VectorError(f"{path} can't be edited in place. Save it as GeoJSON or GeoPackage, and open that.")

    def set_label(self, index: int, map_class: MapClass, field_index: int = 0) -> int:
        """Label point `index`, and return its current index in the file.

        Raises `PointConflictError` if another process removed the point, or gave it a different label, since it was
        read.
        """
        geometry, previous_label = self.geometries[index], self.labels[index][field_index]
        label = map_class.code if self._stores_codes else map_class.name
        index = self._replace_label(geometry, index, field_index, previous_label, label, map_class)
        saved_label = self.labels[index][field_index]
        self._undo_stack.append(partial(self._replace_label, geometry, index, field_index, saved_label, previous_label))
        return index

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    def undo_label(self) -> int:
        """Restore the label that the last `set_label` replaced, and return the index of its point."""
        revert_label = self._undo_stack.pop()
        try:
            return revert_label()
        except OutputError:  # a write error may be transient, unlike a conflict
            self._undo_stack.append(revert_label)
            raise

    def _replace_label(
        self,
        geometry: shapely.Geometry,
        index: int,
        field_index: int,
        expected_label: Label | None,
        new_label: Label | None,
        map_class: MapClass | None = None,
    ) -> int:
        """Write `new_label`, if the point's label is empty, `expected_label`, or already that of `map_class`."""
        with acquire_edit_lock():
            self._read_points()  # another process may have labelled, added or removed points
            matching_indices = np.flatnonzero(shapely.equals_exact(self.geometries, geometry, 1e-8))
            if not matching_indices.size:
                raise PointConflictError(f"Another program has removed point {index + 1} from {self.path}.")
            row = index if index in matching_indices else int(matching_indices[0])
            label, field = self.labels[row][field_index], self._field_names[field_index]
            if label not in (None, expected_label) and not (map_class and is_label_of_class(label, map_class)):
                raise PointConflictError(
                    f"Your label was not saved: another tab or program has labelled point {row + 1}, and its label is "
                    "kept. To change it, go back to that point."
                )
            with open_editor(self.path, self._layer_name, self._file_state) as editor:
                editor.update_feature(row + 1, {field: new_label})
            self._read_points()
            return row

    def _read_points(self) -> None:
        self._file_state, frame = get_file_state(self.path), read_features(self.path)
        if (frame.geometry.count_coordinates() != 1).any():
            raise VectorError(f"{self.path} has features that are not points. Make some with `gee-lulc validation`.")
        self._layer_name = next(name for name, geometry_type in pyogrio.list_layers(self.path) if geometry_type)
        self._field_names = [match_field(frame, field) or field for field in self.fields]
        self.geometries = reproject_geometry(shapely.centroid(frame.geometry.to_numpy()), frame.crs.to_wkt(), LONLAT)
        columns = [map(normalise_label, frame.get(field, [None] * len(frame))) for field in self._field_names]
        self.labels = list(zip(*columns, strict=True))
        field, *other_fields = self._field_names  # the dates of a change map are always labelled by name
        self._stores_codes = not other_fields and field in frame and frame[field].dtype.kind in "iuf"
