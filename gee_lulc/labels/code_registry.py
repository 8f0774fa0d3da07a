"""The registry of class codes and colours used in an output directory, which later runs must preserve."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.files import write_json
from ..config.labels import ClassSettings
from ..core.legend import Label, Legend, get_name_key
from ..errors import OutputError, ProjectError
from ..io.workspace import RECORD_NAME, SUPERSEDED_DIRECTORY_NAME, WORK_DIRECTORY_NAME
from .legend_builder import RegisteredClass, build_legend

REGISTRY_PATH = Path(WORK_DIRECTORY_NAME, "classes.json")
# Outputs that list a map's classes, each with the key of the list. Only the first has colours.
_LEGEND_SOURCES = (("model/model.json", "classes"), (RECORD_NAME, "areas"), ("accuracy.json", "classes"))
_PARSE_ERRORS = (ValueError, LookupError, TypeError, ProjectError)


def build_project_legend(
    settings: Sequence[ClassSettings],
    output_directory: Path,
    labels: Sequence[Label],
    code_names: dict[int, str],
    notes: list[str] | None = None,
    include_undrawn: bool = False,
) -> tuple[Legend, np.ndarray]:
    """Return the legend that a run into `output_directory` gives to `labels`, and each label's index in it.

    `include_undrawn` adds the `[[classes]]` entries that no label matches.
    """
    registry = read_registry(output_directory)
    legend, indices = build_legend(labels, settings, code_names, registry, notes)
    if not include_undrawn:
        return legend, indices
    codes = {map_class.code for map_class in legend}
    undrawn = [entry.name or entry.code or 0 for entry in settings if entry.code not in codes]
    legend, indices = build_legend([*labels, *undrawn], settings, code_names, registry)
    return legend, indices[: len(labels)]


def read_registry(output_directory: Path) -> list[RegisteredClass]:
    """Return one entry for each code ever used. Without a registry file, use the classes of the latest map."""
    path = output_directory / REGISTRY_PATH
    if not path.is_file():
        return _read_latest_map_classes(output_directory)
    try:
        return _parse_classes(json.loads(path.read_bytes())["classes"])
    except (OSError, *_PARSE_ERRORS) as error:
        raise OutputError(
            f"The class registry {path} can't be read ({error}). Delete it to keep the codes of the latest map only."
        ) from None


@contextmanager
def register_legend(output_directory: Path, legend: Legend) -> Iterator[None]:
    """Add `legend` to the registry, and undo that if the block, which publishes the map, fails.

    The caller holds the lock.
    """
    path, registry = output_directory / REGISTRY_PATH, read_registry(output_directory)
    previous = json.loads(path.read_bytes()) if path.is_file() else None
    names = {get_name_key(map_class.name) for map_class in legend}
    entries = {}
    for entry in registry:
        is_renumbered = entry.name is not None and get_name_key(entry.name) in names
        entries[entry.code] = replace(entry, name=None if is_renumbered else entry.name, is_removed=True)
    entries |= {entry.code: entry for entry in _parse_classes(legend.to_json())}
    records = [
        {"code": entry.code, "name": entry.name, "colour": entry.colour, "removed": entry.is_removed}
        for entry in entries.values()
    ]
    write_json(path, {"classes": records})
    with ExitStack() as rollback:
        rollback.callback(lambda: write_json(path, previous) if previous else path.unlink())
        yield
        rollback.pop_all()


def _read_latest_map_classes(output_directory: Path) -> list[RegisteredClass]:
    """Return the latest map's classes. A new composite moves the map to a timestamped directory in `superseded/`."""
    for directory in (output_directory, *sorted(output_directory.glob(f"{SUPERSEDED_DIRECTORY_NAME}/*"), reverse=True)):
        for file_name, key in _LEGEND_SOURCES:
            with suppress(OSError, *_PARSE_ERRORS):
                return _parse_classes(json.loads((directory / file_name).read_bytes())[key])
    return []


def _parse_classes(records: list[dict[str, Any]]) -> list[RegisteredClass]:
    entries = []
    for record in records:
        code = int(record["code"])
        validated = ClassSettings(code=code, name=record["name"], colour=record.get("colour"))
        entries.append(RegisteredClass(code, validated.name, validated.colour, bool(record.get("removed"))))
    return entries
