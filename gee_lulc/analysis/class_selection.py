"""Select classes of a map by the names or codes that a user gives, or by what their names mean."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from .._utils.formatting import find_closest_match, format_list
from ..core.legend import Label, get_label_key, normalise_label
from ..errors import ProjectError

ClassLabels = Label | Iterable[Label] | None

_BUILT_NAME = re.compile(
    r"urban|built|building|settle|artificial|resident|industr|commerc|imperv|infrastru|developed|sealed|paved|concrete"
    r"|asphalt|\broads?\b|\broofs?\b|\bhous|\bcity\b|\btown\b|siedlung|bebau"
)
_NOT_BUILT_NAME = re.compile(
    r"\b(non|not\b|un(built|developed|sealed|paved))|green|\bparks?\b|veget|forest|\btrees?\b|grass|water|\blakes?\b"
    r"|agri|open space"
)


def list_labels(labels: ClassLabels) -> list[Label]:
    return (
        []
        if labels is None
        else list(labels)
        if isinstance(labels, Iterable) and not isinstance(labels, str)
        else [labels]
    )


def select_class_codes(
    labels: list[Label],
    names: dict[int, str],
    groups: Mapping[int, str | None],
    option: str,
    map_path: Path,
    accepts_codes: bool = True,
) -> list[int]:
    """Return the sorted keys of `names` that `labels` give by name, group or code. `option` is for the error."""
    codes = []
    for label in labels:
        key = normalise_label(label)
        matches = [
            code
            for code, name in names.items()
            if get_label_key(str(key)) in map(get_label_key, (name, groups.get(code) or name))
        ]
        if not (matches := matches or [code for code in names if accepts_codes and code == key]):
            raise ProjectError(
                f"{option}: {map_path} has no class {label!r}. Did you mean "
                f"{find_closest_match(str(label), names.values() or [''])!r}? It has {format_list(names.values(), 30)}."
            )
        codes += matches
    return sorted(set(codes))


def is_built_name(name: str) -> bool:
    """Return whether `name` describes built-up land, as "Residential" does and "Urban green" does not."""
    text = name.casefold().replace("_", " ")
    return bool(_BUILT_NAME.search(text)) and not _NOT_BUILT_NAME.search(text)
