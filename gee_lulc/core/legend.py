"""The classes of a map: their codes, names and colours."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

Label = int | str


@dataclass(frozen=True)
class MapClass:
    code: int
    name: str
    colour: str
    group: str | None = None

    @property
    def rgb(self) -> tuple[int, ...]:
        return tuple(bytes.fromhex(self.colour[1:]))


@dataclass(frozen=True)
class Legend:
    """Classes sorted by code. Samples and models refer to a class by its index in `classes`."""

    classes: tuple[MapClass, ...]

    def __len__(self) -> int:
        return len(self.classes)

    def __iter__(self) -> Iterator[MapClass]:
        return iter(self.classes)

    def __getitem__(self, index: int) -> MapClass:
        return self.classes[index]

    @property
    def dtype(self) -> str:
        return "uint8" if self.classes[-1].code < 255 else "uint16"

    @property
    def nodata(self) -> int:
        return int(np.iinfo(self.dtype).max)

    @property
    def codes(self) -> np.ndarray:
        return np.array([map_class.code for map_class in self], self.dtype)

    def to_json(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in asdict(entry).items() if value is not None} for entry in self]

    @property
    def has_groups(self) -> bool:
        return any(map_class.group for map_class in self)

    def merge_groups(self) -> tuple["Legend", np.ndarray]:
        """Return the legend of the groups, and each class's index in it.

        A group has the code and the colour of its first class. A class without a group is one of its own name.
        """
        groups: dict[Label, MapClass] = {}
        keys = [get_name_key(entry.group or entry.name) for entry in self]
        for key, entry in zip(keys, self, strict=True):
            groups.setdefault(key, MapClass(entry.code, entry.group or entry.name, entry.colour))
        return Legend(tuple(groups.values())), np.array(list(map(list(groups).index, keys)))


def normalise_label(value: Any) -> Label | None:
    """Convert a field value to a label: `1`, `1.0` and `"1"` all give the code 1, and a blank value gives None."""
    if value is None or str(value) in ("nan", "<NA>", "NaT"):
        return None
    text = unicodedata.normalize("NFC", " ".join(re.sub(r"[\x00-\x1f\x7f\u200b\ufeff]", " ", str(value)).split()))
    if integer_match := re.fullmatch(r"([-+]?\d{1,18})(?:[.,]0*)?", text):
        return int(integer_match[1])
    return text or None


def get_label_key(label: Label) -> Label:
    """Return a key that ignores case, Unicode normalisation form and trailing full stops."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") if isinstance(label, str) else label


def get_name_key(name: str) -> Label:
    """Return the key by which a name in `[[classes]]` or in the registry matches a label."""
    return get_label_key(str(normalise_label(name)))
