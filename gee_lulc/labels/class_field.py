"""Identify the fields of a layer that hold class codes and class names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from .._utils.formatting import find_closest_match, format_list
from ..core.colours import is_land_cover_name
from ..core.legend import Label, get_label_key, normalise_label
from ..core.limits import MAX_CODE
from ..errors import VectorError

if TYPE_CHECKING:
    import geopandas as gpd

SOURCE_FIELD = "label_source"  # written by `labels starter`: the map that supplied the polygon's class
_CLASS_FIELDS = re.compile(
    r"(lulc|lc|land_?cover|land_?use|class|klasse|classe|clase|label|category)_?(name|id|code)?|map"
)
# Row ids, measurements, and the standard fields of a KML placemark.
_NEVER_CLASS_FIELDS = re.compile(
    r"f?id|objectid|ogc_fid|system:index|(shape_)?(area|leng(th)?)|perimeter|description|timestamp|begin|end|"
    rf"altitudemode|tessellate|extrude|visibility|draworder|icon|snippet|year|date|author|{SOURCE_FIELD}|"
    r"roi_id|scp_uid"
)
# The Semi-Automatic Classification Plugin (SCP) calls the class a macroclass; `class_id` and `C_ID` number its ROIs.
_SCP_CODE_FIELDS = ("macroclass_id", "macroclass", "mc_id")
_OTHER_NAME_FIELDS = ("name", "macroclass_name", "mc_name", "mc_info")
_AOI_LAYER_NAMES = re.compile(r"(?i)aoi|roi|(study|project)[ _-]?area|area[ _-]of[ _-]interest|boundary|extent")


@dataclass(frozen=True)
class LayerLabels:
    """The label of each feature of one layer."""

    path: Path
    field: str | None  # None where the layer's name is the class
    labels: list[Label | None]
    code_names: dict[int, str]  # the names that this layer gives its codes
    has_class_names: bool = True  # False if `code_names` may be comments that pair with the codes by chance


def read_labels(
    layers: list[tuple[Path, str, "gpd.GeoDataFrame"]],
    class_field: str | None,
    code_names: dict[int, str],
    notes: list[str],
) -> list[LayerLabels]:
    """Return each layer's labels, in which a code means one class in all layers. Adds to `code_names` and `notes`."""
    return _reconcile_codes(list(_read_layer_labels(layers, class_field, notes)), code_names, notes)


def _read_layer_labels(
    layers: list[tuple[Path, str, "gpd.GeoDataFrame"]], configured_field: str | None, notes: list[str]
) -> Iterator[LayerLabels]:
    layer_names, tables = get_layer_names(layers), [get_label_columns(layer) for _, _, layer in layers]
    fields = [
        resolve_configured_field(columns, configured_field, path)
        if configured_field
        else infer_class_field(columns, path, layer_names)
        for (path, _, _), columns in zip(layers, tables, strict=True)
    ]
    field_label_keys = {
        get_label_key(label or "")
        for columns, field in zip(tables, fields, strict=True)
        if field
        for label in columns[field]
    }
    for (path, _, layer), columns, field, layer_name in zip(layers, tables, fields, layer_names, strict=True):
        if field is None:
            label = normalise_label(layer_name)
            # If other layers have labels, a layer without any may be a separate class, or not labelled yet.
            may_be_unlabelled = any(fields) and (fields.count(None) == 1 or any(map(_is_class_field, columns)))
            is_class = (
                not may_be_unlabelled
                or is_land_cover_name(layer_name)
                or get_label_key(label or "") in field_label_keys
            )
            label = label if is_class and not _AOI_LAYER_NAMES.fullmatch(layer_name) else None
            yield LayerLabels(path, None, [label] * len(layer), {})
            continue
        is_unambiguous = configured_field or (len(columns) == 1 and (len(layers) == 1 or _is_class_field(field)))
        if not is_unambiguous and (note := f"Classes are taken from the field {field!r}.") not in notes:
            notes.append(note)
        labels = columns[field]
        if name_field := find_name_field(columns, field):
            pairs = list(zip(labels, columns[name_field], strict=True))
            names = {code: str(name) for code, name in reversed(pairs) if isinstance(code, int) and name is not None}
            if not configured_field:  # both fields give the class, so a blank in either is ambiguous
                labels = [None if name is None else code for code, name in pairs]
            # Another text field may pair with the codes by chance, such as a comment or a placemark name.
            is_plausible = (
                _is_class_name_field(name_field)
                or any(map(is_land_cover_name, names.values()))
                or (not configured_field and len(names) > 1)
            )
            has_class_names = _is_class_field(name_field) or (is_plausible and len(labels) > len(names))
            yield LayerLabels(path, field, labels, names, has_class_names)
        else:
            notes += _describe_merged_names(columns, field, path)
            yield LayerLabels(
                path, field, labels, _find_codes_of_names(columns, field, is_configured=bool(configured_field))
            )


def _describe_merged_names(columns: dict[str, list[Label | None]], field: str, path: Path) -> Iterator[str]:
    """Yield a note for each class field with several names for one code of `field`, due to subclasses or a typo."""
    for name_field in filter(_is_class_field, columns):
        names: dict[int, dict[Label, str]] = defaultdict(dict)
        for code, name in zip(columns[field], columns[name_field], strict=True):
            if isinstance(code, int) and isinstance(name, str):
                names[code].setdefault(get_label_key(name), name)
        if merged := [f"{code} ({format_list(group.values(), 5)})" for code, group in names.items() if len(group) > 1]:
            yield (
                f"{path.name}: code {format_list(merged)} of the field {field!r} is one class, although "
                f'{name_field!r} gives it several names. To separate them, set training.class_field = "{name_field}".'
            )


def _find_codes_of_names(columns: dict[str, list[Label | None]], field: str, is_configured: bool) -> dict[int, str]:
    """Return names by code, for the codes that mostly pair with one name in the text `field`.

    `is_configured` is whether `field` was set by `training.class_field`.
    """
    code_fields = [name for name in columns if name.lower() == "classvalue"]
    if not code_fields and not is_configured:
        code_fields = [name for name in columns if name != field and _is_class_field(name)]
    if len(code_fields) != 1 or not _has_value_type(columns[field], str):
        return {}
    rows = zip(columns[code_fields[0]], columns[field], strict=True)
    pairs = [(code, str(name)) for code, name in rows if isinstance(code, int) and name is not None]
    spellings = {get_label_key(name): name for _, name in reversed(pairs)}
    pair_counts = Counter((code, get_label_key(name)) for code, name in pairs)
    totals = Counter(value for pair in pair_counts.elements() for value in pair)
    return {
        code: spellings[key]
        for (code, key), pair_count in pair_counts.items()
        if 2 * pair_count > max(totals[code], totals[key]) and 0 <= code <= MAX_CODE
    }


def _reconcile_codes(layers: list[LayerLabels], code_names: dict[int, str], notes: list[str]) -> list[LayerLabels]:
    """Resolve conflicting (code, name) pairs: the first pair is retained, and other features are labelled by name."""
    sources: dict[int, dict[Label, tuple[str, Path]]] = defaultdict(dict)  # each name of a code, with its first file
    name_keys = set(map(get_label_key, code_names.values()))
    for layer in sorted(layers, key=lambda layer: not layer.has_class_names):
        for code, name in layer.code_names.items():
            if layer.has_class_names:
                sources[code].setdefault(get_label_key(name), (name, layer.path))
            if code not in code_names and get_label_key(name) not in name_keys:
                code_names[code] = name
                name_keys.add(get_label_key(name))
            elif not layer.has_class_names and get_label_key(code_names.get(code, name)) != get_label_key(name):
                notes.append(
                    f"Code {code} is one class, {code_names[code]!r}, although {layer.path.name} has {name!r} beside "
                    "it. If that is another class, give it another code."
                )
    conflicts = {
        code: f"Code {code} is " + " and ".join(f"{name!r} in {path.name}" for name, path in names.values())
        for code, names in sources.items()
        if len(names) > 1
    }
    notes += [f"{conflict}. They are mapped as separate classes, by name." for conflict in conflicts.values()]
    reconciled = []
    for layer in layers:
        replacements: dict[Label | None, Label] = {}
        for code in sorted(sources.keys() & set(layer.labels)):
            layer_name = layer.code_names.get(code) if layer.has_class_names else None
            if layer_name is None and code in conflicts:
                raise VectorError(
                    f"{conflicts[code]}, so the class of code {code} in {layer.path} is unknown. "
                    "Give each class the same code in all files."
                )
            name = layer_name or next(iter(sources[code].values()))[0]
            if get_label_key(name) != get_label_key(code_names.get(code, "")):
                replacements[code] = name
                if code not in conflicts:
                    notes.append(
                        f"{name!r} has code {code} in {layer.path.name} and another elsewhere. It is one class."
                    )
        reconciled.append(replace(layer, labels=[replacements.get(label, label) for label in layer.labels]))
    return reconciled


def get_layer_names(layers: list[tuple[Path, str, "gpd.GeoDataFrame"]]) -> list[str]:
    is_single_file = len({path for path, _, _ in layers}) == 1
    return _strip_common_affixes([name if is_single_file else path.stem for path, name, _ in layers])


def get_label_columns(layer: "gpd.GeoDataFrame") -> dict[str, list[Label | None]]:
    return {str(name): list(map(normalise_label, layer[name])) for name in layer.columns if name != layer.geometry.name}


def resolve_configured_field(columns: dict[str, list[Label | None]], configured_field: str, path: Path) -> str:
    # A shapefile truncates field names to 10 characters.
    spellings = (
        configured_field.casefold(),
        configured_field.casefold()[:10] if path.suffix.lower() in (".shp", ".zip") else None,
    )
    matches = (
        [configured_field]
        if configured_field in columns
        else [name for name in columns if name.strip().casefold() in spellings]
    )
    if len(matches) == 1:
        return matches[0]
    if not columns:
        raise VectorError(
            f"training.class_field: {path} has no fields, so none called {configured_field!r}. "
            "Add one, or remove the key if the layers or files name the classes."
        )
    raise VectorError(
        f"training.class_field: {path} has no field {configured_field!r}. Its fields are {format_list(columns, 30)}. "
        f"Did you mean {find_closest_match(configured_field, columns)!r}?"
    )


def infer_class_field(columns: dict[str, list[Label | None]], path: Path, layer_names: list[str]) -> str | None:
    """Return the class field, or None if the layer name is the class. Raises `VectorError` if it is ambiguous."""
    non_empty_fields = [name for name, values in columns.items() if any(value is not None for value in values)]
    candidates = {
        name: columns[name] for name in non_empty_fields if not _NEVER_CLASS_FIELDS.fullmatch(name.strip().lower())
    }
    class_fields = [name for name in candidates if _is_class_field(name)]
    class_fields = _find_application_fields(candidates, class_fields) or class_fields
    if not class_fields and len(layer_names) > 1 and _is_labelled_by_layer_name(candidates, path, layer_names):
        return None
    # QGIS gives each new layer a field `id`, which users often fill with the class. Its values then repeat.
    choices = (
        class_fields
        or list(candidates)
        or [name for name in non_empty_fields if name == "id" and len(set(columns[name])) < len(columns[name])]
    )
    if len(choices) == 1:
        return choices[0]
    if len(choices) == 2:
        for code, name in (choices, choices[::-1]):
            if find_name_field({field: columns[field] for field in choices}, code) == name:
                return code
        if len(text_fields := [name for name in class_fields if _has_value_type(columns[name], str)]) == 1:
            return text_fields[0]  # if codes and names disagree, prefer the names, which the user saw
    fields = f"Its fields are {format_list(columns, 30)}" if columns else "It has no fields"
    raise VectorError(
        f"{path}: {'more than one field could hold' if choices else 'no field holds'} the class. {fields}. "
        "Set class_field under [training] (--class-field), or give a layer or a file for each class."
    )


def find_name_field(columns: dict[str, list[Label | None]], code_field: str) -> str | None:
    """Return a text field whose values map one-to-one to the codes in `code_field`, or None."""
    if not _has_value_type(columns[code_field], int):
        return None
    for name in sorted(columns, key=lambda name: (not _is_class_name_field(name), "name" not in name.lower())):
        values = columns[name]
        is_filled = 2 * values.count(None) <= len(values)  # a few comments may pair with the codes by chance
        if is_filled and _has_value_type(values, str) and not _NEVER_CLASS_FIELDS.fullmatch(name.lower()):
            rows = zip(columns[code_field], values, strict=True)
            pairs = {(code, get_label_key(text)) for code, text in rows if code is not None and text is not None}
            if pairs and len(pairs) == len({code for code, _ in pairs}) == len({text for _, text in pairs}):
                return name
    return None


def _find_application_fields(columns: dict[str, list[Label | None]], class_fields: list[str]) -> list[str]:
    """Return the class fields of ArcGIS's or SCP's training samples; none if the layer has other class fields."""
    spellings = {name.strip().lower(): name for name in columns}
    class_keys = {name.strip().lower() for name in class_fields}
    if "classvalue" in spellings and class_keys <= {"classname", "classcode"}:
        return [spellings[key] for key in ("classvalue", "classname") if key in spellings]
    code_fields = [spellings[key] for key in _SCP_CODE_FIELDS if key in spellings]
    return (
        [name for name in code_fields if _has_value_type(columns[name], int)][:1] if class_keys <= {"class_id"} else []
    )


def _is_class_name_field(name: str) -> bool:
    return _is_class_field(name) or name.strip().lower() in _OTHER_NAME_FIELDS


def _is_class_field(name: str) -> bool:
    return _CLASS_FIELDS.fullmatch(name.strip().lower().replace(" ", "_")) is not None


def _is_labelled_by_layer_name(columns: dict[str, list[Label | None]], path: Path, layer_names: list[str]) -> bool:
    """Return whether `layer_names` are the classes, even if a field such as `year` also groups the features."""
    distinct = {
        name: {get_label_key(value) for value in values if value is not None} for name, values in columns.items()
    }
    grouping_fields = {name: values for name, values in distinct.items() if 1 < len(values) <= len(columns[name]) / 2}
    if not grouping_fields:
        return True
    layer_score, *field_scores = (
        fmean(map(is_land_cover_name, names)) for names in (layer_names, *grouping_fields.values())
    )
    if max(field_scores) <= layer_score <= max(*field_scores, 0.5):
        raise VectorError(
            f"{path}: the class could be in the field {format_list(grouping_fields)}, "
            f"or in the names {format_list(layer_names, 5)}. "
            "Set class_field under [training] (--class-field), or remove that field if the names are the classes."
        )
    return layer_score > max(field_scores)


def _has_value_type(values: list[Label | None], value_type: type) -> bool:
    return {type(value) for value in values if value is not None} == {value_type}


def _strip_common_affixes(names: list[str]) -> list[str]:
    """Remove the leading and trailing words common to all `names`: `cls_forest_smpls` becomes `forest`."""
    token_lists = [re.split(r"([_\- ]+)", name) for name in names]
    prefix_length = _get_common_prefix_length(token_lists)
    suffix_length = _get_common_prefix_length([tokens[::-1] for tokens in token_lists])
    stripped_names = [
        "".join(tokens[prefix_length : len(tokens) - suffix_length]).strip("_- ") for tokens in token_lists
    ]
    return stripped_names if all(stripped_names) else names


def _get_common_prefix_length(token_lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*token_lists, strict=False))))
