"""The corrections that are drawn in the digitiser: one GeoJSON file, which `[[corrections]]` lists."""

import json
from functools import partial
from pathlib import Path

import shapely
from shapely.geometry import shape

from ..core.legend import get_name_key
from ..errors import OutputError, ProjectError
from .file_editors import FeatureRecord, get_file_state, open_editor
from .project_file import ProjectFile
from .undo_stack import Step

NO_DATA_LABEL = "nodata"
_DIRECTORY = "corrections"


class DrawnCorrections:
    def __init__(self, project_file: ProjectFile) -> None:
        self._project_file = project_file

    def list_features(self) -> list[FeatureRecord]:
        """Return the polygons in the order in which they apply, or none if the file can't be parsed."""
        try:
            return json.loads(self._get_path(self._find_source() or "").read_bytes())["features"]
        except (OSError, ValueError, KeyError, TypeError):
            return []

    def find_feature_at(self, point: shapely.Point) -> FeatureRecord | None:
        features = reversed(self.list_features())
        return next((item for item in features if item["geometry"] and shape(item["geometry"]).intersects(point)), None)

    def add_polygon(self, geometry: shapely.Geometry, label: str) -> Step:
        feature = {
            "type": "Feature",
            "properties": {"class": label},
            "geometry": json.loads(shapely.to_geojson(geometry)),
        }
        return self._insert_feature(len(self.list_features()) + 1, feature)

    def remove_feature(self, feature: FeatureRecord) -> Step:
        path = self._get_path(self._find_source() or "")
        state, features = get_file_state(path), self.list_features()
        if feature not in features:
            raise OutputError("Another program has changed or removed that correction. Its version is kept, and shown.")
        with open_editor(path, "", state) as editor:
            editor.remove_feature(row := features.index(feature) + 1)
        return partial(self._insert_feature, row, feature)

    def rename_class(self, old_name: str, name: str) -> Step:
        """Give the corrections of the class `old_name`, drawn or listed, the class `name`."""
        key = get_name_key(old_name)
        labels = ((feature["properties"] or {}).get("class") for feature in self.list_features())
        rows = {row: name for row, label in enumerate(labels, 1) if get_name_key(str(label)) == key}
        entries = enumerate(self._project_file.project.corrections)
        return self._set_labels(
            rows, {index: name for index, entry in entries if get_name_key(entry.class_name or "") == key}
        )

    def _set_labels(self, by_row: dict[int, str], by_entry: dict[int, str]) -> Step:
        """Set the class of drawn features, by row, and of `[[corrections]]` entries, by index."""
        features, entries = self.list_features(), self._project_file.project.corrections
        if max(by_row, default=0) > len(features) or max(by_entry, default=-1) >= len(entries):
            raise ProjectError("Another program has removed a correction. Its version is kept.")
        old_rows = {row: features[row - 1]["properties"]["class"] for row in by_row}
        old_entries = {index: entries[index].class_name or "" for index in by_entry}
        if by_row:
            path = self._get_path(self._find_source() or "")
            with open_editor(path, "", get_file_state(path)) as editor:
                for row, label in by_row.items():
                    editor.update_feature(row, {"class": label})
        if by_entry:
            self._project_file.set_correction_classes(by_entry)
        return partial(self._set_labels, old_rows, old_entries)

    def _insert_feature(self, row: int, feature: FeatureRecord) -> Step:
        source = self._find_source()
        path = self._get_path(name := source or self._project_file.find_unused_path(_DIRECTORY))
        with open_editor(path, "", get_file_state(path)) as editor:
            editor.restore_feature(row, feature)
        if source is None:
            self._project_file.add_correction(name)
        return partial(self.remove_feature, feature)

    def _find_source(self) -> str | None:
        sources = (entry.source for entry in reversed(self._project_file.project.corrections) if not entry.class_name)
        return next((source for source in sources if Path(source).match(f"{_DIRECTORY}/*-drawn*.geojson")), None)

    def _get_path(self, source: str) -> Path:
        return self._project_file.project.resolve_path(source)
