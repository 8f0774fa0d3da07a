"""Read the true transition of each validation point of a change map."""

from pathlib import Path

import geopandas as gpd
import numpy as np

from .._utils.formatting import find_closest_match, format_count, format_list
from ..core.legend import Label, get_label_key, normalise_label
from ..errors import VectorError
from .change_map import FLIP_CLASS, NO_CHANGE_CLASS, ChangeMap
from .reference_points import OTHER_CLASS_NAME, read_labels
from .sample_metadata import DATE_FIELDS, read_sampled_legend
from .vector_input import match_field


def has_date_labels(features: gpd.GeoDataFrame) -> bool:
    """Return whether the points have a class for each date, as opposed to one transition in the field `class`."""

    def is_filled(name: str) -> bool:
        field = match_field(features, name)
        return field is not None and any(normalise_label(value) is not None for value in features[field])

    has_fields = all(match_field(features, name) for name in DATE_FIELDS)
    return has_fields and (any(map(is_filled, DATE_FIELDS)) or not is_filled("class"))


def read_date_labels(features: gpd.GeoDataFrame, path: Path, change_map: ChangeMap) -> np.ndarray:
    """Return the transitions, with shape (points, 2). Labels are names, as the two maps' codes may differ."""
    names = [map_class.name for map_class in change_map.classes] + [OTHER_CLASS_NAME]
    # A class of the sampled map that this map lacks is valid, and counts as any other class.
    indices = {get_label_key(map_class.name): len(names) - 1 for map_class in read_sampled_legend(path) or ()}
    indices |= {get_label_key(name): index for index, name in reversed(list(enumerate(names)))}
    columns = []
    for field in DATE_FIELDS:
        labels = read_labels(features, field, path)
        columns.append([indices.get(get_label_key(str(label))) for label in labels])
        _validate_labels(labels, columns[-1], field, path, names)
    return np.array(columns).T


def read_transition_labels(
    features: gpd.GeoDataFrame, field: str, path: Path, change_map: ChangeMap
) -> tuple[np.ndarray, list[str]]:
    """Return the transitions and warnings for labels such as "Forest → Urban", "No change" or a code of the map."""
    other_index, labels = len(change_map.classes), read_labels(features, field, path)
    sampled_legend = read_sampled_legend(path)
    names_by_code = {entry.code: entry.name for entry in sampled_legend} if sampled_legend else change_map.raster.names
    stable_names = dict.fromkeys([NO_CHANGE_CLASS.name, FLIP_CLASS.name], (other_index, other_index))
    known = {_get_transition_key(name): pair for name, pair in (change_map.transitions_by_name | stable_names).items()}
    names = [label if isinstance(label, str) else names_by_code.get(label) for label in labels]
    # A spare code is a transition that the map lacks, between unknown classes.
    transitions = [
        (other_index, other_index + 1) if name is None else known.get(_get_transition_key(name)) for name in names
    ]
    _validate_labels(labels, transitions, field, path, [NO_CHANGE_CLASS.name, *change_map.transitions_by_name])
    flip_key = _get_transition_key(FLIP_CLASS.name)
    treatments = {
        f"{FLIP_CLASS.name!r}, which is not a class. They count as no change": [
            name is not None and _get_transition_key(name) == flip_key for name in names
        ],
        "a spare code. They count as change, but as no class's gain or loss": [name is None for name in names],
    }
    warnings = [
        f"The label of {format_count(sum(is_affected), 'point')} is {treatment}. Label them with the true transition: "
        f"feature {format_list(features.index[is_affected], 8)}."
        for treatment, is_affected in treatments.items()
        if any(is_affected)
    ]
    return np.array(transitions), warnings


def _get_transition_key(name: str) -> Label:
    return get_label_key("→".join(part.strip() for part in name.replace("->", "→").split("→")))


def _validate_labels(labels: list[Label], resolved: list, field: str, path: Path, names: list[str]) -> None:
    if feature_ids := [feature_id for feature_id, value in enumerate(resolved, 1) if value is None]:
        unknown = list(dict.fromkeys(labels[feature_id - 1] for feature_id in feature_ids))
        raise VectorError(
            f"{path} has unknown labels in the field {field!r}: {format_list(map(repr, unknown))}, in feature "
            f"{format_list(feature_ids, 8)}. Did you mean {find_closest_match(str(unknown[0]), names)!r}? Use these "
            f"names, and no codes: {format_list(names, 30)}."
        )
