"""Build a map's legend: assign a code, name and colour to each class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from .._utils.formatting import format_list
from ..config.labels import ClassSettings
from ..core.colours import choose_class_colour
from ..core.legend import Label, Legend, MapClass, get_label_key, get_name_key
from ..core.limits import MAX_CLASSES, MAX_CODE
from ..errors import ProjectError, VectorError

_ClassKey = tuple[str, Label]  # a code in [[classes]] and the same code in the polygons may be different classes


@dataclass(frozen=True)
class RegisteredClass:
    """A class of a previous map."""

    code: int
    name: str | None  # None if the class now has another code
    colour: str | None
    is_removed: bool = False  # the latest map lacks it


@dataclass
class _ClassDraft:
    """The attributes of a class before its code is assigned."""

    name: str
    polygon_code: int | None
    entry: ClassSettings | None  # from [[classes]]
    required_code: int | None  # given by `entry`, or by a label that is only a code
    registered: RegisteredClass | None


def build_legend(
    labels: Sequence[Label],
    settings: Sequence[ClassSettings],
    names: dict[int, str],
    registry: Sequence[RegisteredClass] = (),
    notes: list[str] | None = None,
) -> tuple[Legend, np.ndarray]:
    """Return the legend, and each label's index in it.

    `names` are those that the polygons give their codes, and `registry` holds the classes of earlier maps. A class is
    identified by its name where it has one. Each code or name of the polygons that is overridden is added to `notes`.
    """
    spellings: dict[Label, Label] = {}
    for label in labels:
        spellings.setdefault(get_label_key(label), label)
    _validate_labels(list(spellings.values()))
    notes = [] if notes is None else notes
    drafts, class_keys = _identify_classes(spellings, settings, names, registry, notes)
    codes = _assign_codes(drafts, settings, registry)
    colours = _assign_colours(drafts, codes, settings, registry)
    notes += [
        f"Class {draft.name!r} has code {codes[key]} in the map, and not the polygons' code {draft.polygon_code}, "
        "which conflicts with [[classes]] or an earlier map. To choose its code, give its name and code in [[classes]]."
        for key, draft in drafts.items()
        if draft.polygon_code not in (None, codes[key])
    ]
    unnamed_groups = {entry.code: entry.group for entry in settings if not entry.name}
    groups = {
        key: (draft.entry and draft.entry.group) or unnamed_groups.get(codes[key]) for key, draft in drafts.items()
    }
    legend = Legend(
        tuple(
            MapClass(codes[key], drafts[key].name, colours[key], groups[key])
            for key in sorted(codes, key=codes.__getitem__)
        )
    )
    return legend, np.searchsorted(
        [map_class.code for map_class in legend], [codes[class_keys[get_label_key(label)]] for label in labels]
    )


def _identify_classes(
    spellings: dict[Label, Label],
    settings: Sequence[ClassSettings],
    names: dict[int, str],
    registry: Sequence[RegisteredClass],
    notes: list[str],
) -> tuple[dict[_ClassKey, _ClassDraft], dict[Label, _ClassKey]]:
    """Return the classes by key in order of first appearance, and the class key of each label key."""
    by_code, by_name = _index_class_settings(settings)
    by_merged_label = _index_merged_labels(settings)
    registered = {get_name_key(entry.name): entry for entry in registry if entry.name}
    codes_by_name = {get_label_key(name): code for code, name in reversed(names.items())}
    polygon_names = {get_label_key(names.get(key, key) if isinstance(key, int) else key) for key in spellings}
    drafts: dict[_ClassKey, _ClassDraft] = {}
    class_keys: dict[Label, _ClassKey] = {}
    for key, label in spellings.items():
        code = label if isinstance(label, int) else codes_by_name.get(key)
        name = str(label) if code is None else names.get(code)
        entry = by_name.get(get_label_key(name)) if name else None
        code_entry = None if code is None else by_code.get(code)
        # An entry renames a code, unless its name is that of another class in the polygons.
        if (
            not entry
            and code_entry
            and code_entry.name
            and not (name and get_name_key(code_entry.name) in polygon_names)
        ):
            entry = code_entry
            if name and (note := f"[[classes]] renames code {code} from {name!r} to {entry.name!r}.") not in notes:
                notes.append(note)
        keys = get_name_key(name or ""), str(code), entry and get_name_key(entry.name or "")
        if merging_entry := next(filter(None, map(by_merged_label.get, keys)), None):
            entry, code, name = merging_entry, None, merging_entry.name
        required_code = entry.code if entry else None if name else code
        map_name = (entry and entry.name) or name or str(code)
        class_keys[key] = (
            ("required", required_code)
            if required_code is not None
            else ("label", get_name_key(map_name) if code is None else code)
        )
        previous = registered.get(get_name_key(map_name))
        drafts.setdefault(class_keys[key], _ClassDraft(map_name, code, entry, required_code, previous))
    return drafts, class_keys


def _assign_codes(
    drafts: dict[_ClassKey, _ClassDraft], settings: Sequence[ClassSettings], registry: Sequence[RegisteredClass]
) -> dict[_ClassKey, int]:
    """Assign each class its required code, else its registered code, its polygons' code or the lowest unused code."""
    codes = {key: draft.required_code for key, draft in drafts.items() if draft.required_code is not None}
    code_owners = {code: f"the label {code} in the polygons" for code in codes.values()}
    code_owners |= {
        entry.code: f"{entry.name!r} in [[classes]]" for entry in settings if entry.name and entry.code is not None
    }
    for key, draft in drafts.items():
        if key in codes or draft.registered is None:
            continue
        if (code := draft.registered.code) in code_owners:
            raise ProjectError(
                f"Code {code} belongs to class {draft.name!r} in the earlier maps of this output directory, but "
                f"{code_owners[code]} also has it. Use another code there, or add a [[classes]] entry with name = "
                f'"{draft.name}" and the code that this class should have.'
            )
        codes[key], code_owners[code] = code, repr(draft.name)
    # A new name on a code of the latest map is a rename. On a removed class's code, it is another class.
    code_owners |= {
        entry.code: repr(entry.name) for entry in registry if entry.is_removed and entry.name != str(entry.code)
    }
    for key, draft in drafts.items():
        if key not in codes and draft.polygon_code is not None and draft.polygon_code not in code_owners:
            codes[key], code_owners[draft.polygon_code] = draft.polygon_code, repr(draft.name)
    reserved = {
        *code_owners,
        *(entry.code for entry in settings),
        *(entry.code for entry in registry),
        *(draft.polygon_code for draft in drafts.values()),
    }
    unused_codes = (code for code in count(1) if code not in reserved)
    return {key: codes[key] if key in codes else next(unused_codes) for key in drafts}


def _assign_colours(
    drafts: dict[_ClassKey, _ClassDraft],
    codes: dict[_ClassKey, int],
    settings: Sequence[ClassSettings],
    registry: Sequence[RegisteredClass],
) -> dict[_ClassKey, str]:
    """Assign each class its colour in `settings`, else its registered colour, or a conventional or unused colour."""
    unnamed_entries = {entry.code: entry for entry in settings if not entry.name}
    matched = {draft.registered.code for draft in drafts.values() if draft.registered}
    renamed = {entry.code: entry for entry in registry if entry.name and entry.code not in matched}
    colours: dict[_ClassKey, str] = {}
    for key, draft in drafts.items():
        entries = (draft.entry, unnamed_entries.get(codes[key]), draft.registered, renamed.get(codes[key]))
        if colour := next((entry.colour for entry in entries if entry and entry.colour), None):
            colours[key] = colour
    used = {*colours.values(), *(entry.colour for entry in registry)}
    for key, draft in drafts.items():  # by first appearance, so that a new class recolours nothing
        if key not in colours:
            colours[key] = choose_class_colour(draft.name, used)
            used.add(colours[key])
    return colours


def _index_class_settings(
    settings: Sequence[ClassSettings],
) -> tuple[dict[int, ClassSettings], dict[Label, ClassSettings]]:
    by_code = [(entry.code, entry) for entry in settings if entry.code is not None]
    by_name = [(get_name_key(entry.name), entry) for entry in settings if entry.name]
    for pairs in (by_code, by_name):
        if duplicates := {key for key, entry_count in Counter(key for key, _ in pairs).items() if entry_count > 1}:
            raise ProjectError(f"classes: {format_list(duplicates)} is given twice. Give each class one entry.")
    return dict(by_code), dict(by_name)


def _index_merged_labels(settings: Sequence[ClassSettings]) -> dict[Any, ClassSettings]:
    """Return the entry that merges each label, including its own name."""
    entries: dict[Any, ClassSettings] = {}
    for entry in settings:
        for label in [entry.name, *entry.merge] if entry.merge else ():
            if entries.setdefault(get_name_key(str(label)), entry) is not entry:
                raise ProjectError(f"classes: {label!r} is merged into two classes. List it in one `merge`.")
    return entries


def _validate_labels(labels: list[Label]) -> None:
    if len(labels) > MAX_CLASSES:
        raise VectorError(
            f"The polygons have {len(labels):,} classes ({format_list(labels, 4)}), and the limit is {MAX_CLASSES}. "
            "Check that training.class_field names the class, and not an id."
        )
    if invalid_codes := [label for label in labels if isinstance(label, int) and not 0 <= label <= MAX_CODE]:
        raise VectorError(
            f"Class codes run from 0 to {MAX_CODE}, but the polygons have {format_list(invalid_codes)}. Renumber them."
        )


def parse_legend(records: list[dict[str, Any]]) -> Legend:
    """Return the legend that `Legend.to_json` wrote. Raises `ValueError` for an invalid code or colour."""
    entries = [ClassSettings(**record) for record in records]
    return Legend(
        tuple(MapClass(int(entry.code or 0), str(entry.name), str(entry.colour), entry.group) for entry in entries)
    )
