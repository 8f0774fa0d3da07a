"""Edit the project settings that the digitiser changes: the AOI, the polygon files and the classes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit

from ..config.project import Project, ProjectLike, as_project, load_project
from ..core.legend import MapClass, get_label_key, normalise_label
from ..errors import ProjectError
from .file_editors import get_file_state, replace_text
from .undo_stack import Step


class ProjectFile:
    """A project and its TOML file. If it was built in Python, `path` is None and only the object is modified."""

    def __init__(self, project: ProjectLike) -> None:
        self.original_project = load_project(project)
        self.project = as_project(self.original_project).model_copy(deep=True)
        self.path = _find_project_file(project)
        self._file_state = self.path and get_file_state(self.path)

    @property
    def is_modified(self) -> bool:
        return self.path is not None and get_file_state(self.path) != self._file_state

    def reload_project(self) -> None:
        """Reload the project if another process modified its file."""
        if self.path and (state := get_file_state(self.path)) != self._file_state:
            self.project, self._file_state = as_project(self.path), state

    def set_aoi(self, aoi: str | tuple[float, ...] | None) -> Step:
        with self._edit_document() as document:
            previous_aoi = self.project.aoi
            if aoi is None:
                document.pop("aoi", None)
            else:
                document["aoi"] = aoi if isinstance(aoi, str) else list(aoi)
        return partial(self.set_aoi, previous_aoi)

    def set_training(self, **values: Any) -> None:
        with self._edit_document() as document:
            document.setdefault("training", {}).update(values)

    def add_correction(self, source: str) -> None:
        with self._edit_document() as document:
            document.setdefault("corrections", tomlkit.aot()).append({"source": source})

    def set_correction_classes(self, names_by_index: dict[int, str]) -> None:
        with self._edit_document() as document:
            for index, name in names_by_index.items():
                entry = document["corrections"][index]
                entry[next(key for key in entry if key.lower() in ("class", "class_name"))] = name

    def set_class_settings(self, map_class: MapClass, **values: Any) -> None:
        with self._edit_document() as document:
            class_index, entries = self._find_class_index(map_class), document.setdefault("classes", tomlkit.aot())
            if class_index is None:
                entries.append({})
            entry = entries[-1 if class_index is None else class_index]
            if "colour" in values:
                entry.pop("color", None)
            entry.update(values)
            if entry.get("name") == str(map_class.code):  # an unnamed class
                del entry["name"]

    def has_class(self, map_class: MapClass) -> bool:
        return self._find_class_index(map_class) is not None

    def remove_class(self, map_class: MapClass) -> Step:
        """Remove the entry of `map_class` from `[[classes]]`, if it has one."""
        if (class_index := self._find_class_index(map_class)) is None:
            return partial(self.remove_class, map_class)
        with self._edit_document() as document:
            entry = document["classes"][class_index].unwrap()
            del document["classes"][class_index]
        return partial(self._restore_class, map_class, class_index, entry)

    def find_unused_path(self, directory: str) -> str:
        """Return the project-relative path of a GeoJSON file in `directory` that does not exist yet."""
        stem = re.sub(r"\W+", "-", self.project.resolve_path(self.project.output).name.lower()).strip("-")
        names = (f"{directory}/{stem}-drawn{f'-{suffix}' if suffix > 1 else ''}.geojson" for suffix in count(1))
        return next(name for name in names if not os.path.lexists(self.project.resolve_path(name)))

    def _restore_class(self, map_class: MapClass, class_index: int, entry: dict[str, Any]) -> Step:
        key = get_label_key(map_class.name)
        for existing in self.project.classes:
            if get_label_key(existing.name or "") == key or existing.code == entry.get("code", -1):
                raise ProjectError(f"Another program has added a class with the name or code of {map_class.name!r}.")
        with self._edit_document() as document:
            entries = document.setdefault("classes", tomlkit.aot())
            entries.insert(min(class_index, len(entries)), entry)
        return partial(self.remove_class, map_class)

    def _find_class_index(self, map_class: MapClass) -> int | None:
        keys = [get_label_key(normalise_label(entry.name) or "") for entry in self.project.classes]
        if (key := get_label_key(map_class.name)) in keys:
            return keys.index(key)
        return next((index for index, entry in enumerate(self.project.classes) if entry.code == map_class.code), None)

    @contextmanager
    def _edit_document(self) -> Iterator[Any]:
        """Yield the TOML document, then validate and save it. Comments and layout are preserved."""
        self.reload_project()
        if self.path:
            document = tomlkit.parse(self.path.read_bytes().decode("utf-8-sig"))
        else:
            document = tomlkit.parse(tomlkit.dumps(self.project.model_dump(mode="json", exclude_defaults=True)))
        yield document
        text = tomlkit.dumps(document)
        validated = Project(**tomlkit.parse(text).unwrap())
        if self.path:
            replace_text(self.path, text, self._file_state)
            self._file_state = get_file_state(self.path)
        changes = {name: getattr(validated, name) for name in ("aoi", "training", "classes", "corrections")}
        self.project = self.project.model_copy(update=changes)
        for name, value in changes.items():  # so that `run(project)` sees them
            setattr(self.original_project, name, value)


def _find_project_file(project: ProjectLike) -> Path | None:
    if not isinstance(project, Project):
        return (Path(project) / "lulc.toml" if Path(project).is_dir() else Path(project)).absolute()
    for path in sorted(project.resolve_path(".").glob("*.toml")):
        with suppress(ProjectError):
            if Project.load(path) == project:
                return path
    return None
