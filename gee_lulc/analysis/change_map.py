"""Read change.tif as transitions between land-cover classes, and stratify it for validation."""

import csv
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np

from ..core.legend import Label, Legend, MapClass
from ..errors import ProjectError
from ..geo.grid import Grid
from ..io.workspace import Workspace
from ..labels.legend_builder import build_legend, parse_legend
from .change_raster import (
    AFTER_COMPOSITE_TAG,
    AFTER_NAME_TAG,
    BASE_CLASSES,
    BEFORE_COMPOSITE_TAG,
    BEFORE_NAME_TAG,
    CLASSES_TAG,
    TRANSITION_SEPARATOR,
)
from .class_raster import CODE_COUNT, UNMAPPED_CODE, ClassRaster
from .class_selection import select_class_codes

NO_CHANGE_CLASS, FLIP_CLASS = BASE_CLASSES
# The outcomes of a transition, for a target of some classes and for none. The strata have the same codes.
STABLE_CODE, GAIN_CODE, LOSS_CODE, OMISSION_CODE = range(4)
TARGET_OUTCOMES = (
    MapClass(STABLE_CODE, "Stable", "#c4c4c4"),
    MapClass(GAIN_CODE, "Gain", "#c4501b"),
    MapClass(LOSS_CODE, "Loss", "#4a7d96"),
)
ANY_CHANGE_OUTCOMES = (MapClass(STABLE_CODE, NO_CHANGE_CLASS.name, "#c4c4c4"), MapClass(GAIN_CODE, "Change", "#c4501b"))
_OMISSION_STRATUM = MapClass(OMISSION_CODE, "Likely omission", "#e8b43a")


@dataclass(frozen=True)
class ChangeDate:
    name: str
    composite_path: Path | None


class ChangeMap:
    """A transition is a pair of indices in `classes`. The index `len(classes)` is any other or an unknown class."""

    def __init__(self, raster: ClassRaster) -> None:
        self.raster, self.classes = raster, _read_classes(raster)
        self.transitions_by_name = {
            before.name + TRANSITION_SEPARATOR + after.name: (before_index, after_index)
            for before_index, before in enumerate(self.classes)
            for after_index, after in enumerate(self.classes)
        }
        self.transitions_by_code = np.full((CODE_COUNT, 2), len(self.classes))  # a flip is not a mapped change
        for code, name in raster.names.items():
            self.transitions_by_code[code] = self.transitions_by_name.get(name, len(self.classes))

    @classmethod
    def from_raster(cls, raster: ClassRaster, class_labels: list[Label] | None = None) -> "ChangeMap | None":
        """Return None if `raster` is not a change.tif, or raise `ProjectError` if `class_labels` require one."""
        if CLASSES_TAG in raster.band.header.tags or all(
            raster.names.get(base.code) == base.name for base in BASE_CLASSES
        ):
            return cls(raster)
        if class_labels:
            raise ProjectError(
                f"--class selects the class whose gain and loss to estimate, but {raster.path} is not a change map. "
                "Give the change.tif of `gee-lulc change` or `gee-lulc series`, or leave the option out."
            )
        return None

    def select_target(self, labels: list[Label]) -> list[int]:
        """Return the indices of the classes that `labels` name."""
        names = dict(enumerate(map_class.name for map_class in self.classes))
        target = select_class_codes(
            labels,
            names,
            dict(enumerate(entry.group for entry in self.classes)),
            "--class",
            self.raster.path,
            accepts_codes=False,
        )
        if labels and len(target) == len(names):
            raise ProjectError("--class names every class, so there is no gain or loss. Leave it out for any change.")
        return target

    def list_dates(self) -> list[ChangeDate]:
        """Return the earlier and the later date, each with its composite if that exists."""
        tags, directory = self.raster.band.header.tags, self.raster.path.parent
        # Without tags, the record of `change` still names the two maps, which are beside their composites.
        inputs = Workspace(directory).record.get("inputs", [])
        default_paths = [Path(path).with_name("composite.tif") for path in inputs] if len(inputs) == 2 else [None] * 2
        names = tags.get(BEFORE_NAME_TAG, "Before"), tags.get(AFTER_NAME_TAG, "After")
        paths = [
            directory / tags[tag] if tag in tags else default_path
            for tag, default_path in zip((BEFORE_COMPOSITE_TAG, AFTER_COMPOSITE_TAG), default_paths, strict=True)
        ]
        return [
            ChangeDate(name, path if path and path.is_file() and paths[0] != paths[1] else None)
            for name, path in zip(names, paths, strict=True)
        ]


def classify_transitions(transitions: np.ndarray, target: list[int]) -> np.ndarray:
    """Return the outcome code of each row of `transitions`. Change within `target`, or outside it, is stable."""
    if not target:
        return np.where(transitions[:, 0] != transitions[:, 1], GAIN_CODE, STABLE_CODE)
    was_target, is_target = np.isin(transitions, target).T
    return np.select([is_target & ~was_target, was_target & ~is_target], [GAIN_CODE, LOSS_CODE], STABLE_CODE)


class ChangeStrata(ClassRaster):
    """The mapped outcomes of a change map, with a stratum for the stable pixels that most probably changed.

    Those are low-confidence flips, other transitions, and pixels within `buffer_pixels` of a gain or loss.
    """

    def __init__(self, change_map: ChangeMap, target: list[int], buffer_pixels: int) -> None:
        super().__init__(change_map.raster.band.href)
        self._buffer_pixels = buffer_pixels
        self._strata = (*(TARGET_OUTCOMES if target else ANY_CHANGE_OUTCOMES), _OMISSION_STRATUM)
        outcomes = classify_transitions(change_map.transitions_by_code, target)
        self._strata_by_code = np.where(outcomes == STABLE_CODE, OMISSION_CODE, outcomes).astype(np.uint16)
        self._strata_by_code[[NO_CHANGE_CLASS.code, UNMAPPED_CODE]] = STABLE_CODE, UNMAPPED_CODE

    def read_codes(self, grid: Grid) -> np.ndarray:
        margin, (height, width) = self._buffer_pixels, grid.shape
        strata = self._strata_by_code.take(super().read_codes(grid.add_margin(margin)))
        is_near, offsets = (strata == GAIN_CODE) | (strata == LOSS_CODE), range(2 * margin + 1)
        is_near = reduce(np.logical_or, (is_near[offset : offset + height] for offset in offsets))
        is_near = reduce(np.logical_or, (is_near[:, offset : offset + width] for offset in offsets))
        strata = strata[margin : margin + height, margin : margin + width]
        return np.where(is_near & (strata == STABLE_CODE), np.uint16(OMISSION_CODE), strata)

    def build_legend(self, codes: list[int], extra_names: dict[int, str] | None = None) -> Legend:
        return Legend(tuple(stratum for stratum in self._strata if stratum.code in codes))


def _read_classes(raster: ClassRaster) -> Legend:
    """Return the classes in the tag. Version 0.1.0 wrote none, and they are in gains.csv and the transitions' names."""
    with suppress(KeyError, ValueError, TypeError):
        return parse_legend(json.loads(raster.band.header.tags[CLASSES_TAG]))
    names = []
    with suppress(OSError, KeyError, ValueError), raster.path.with_name("gains.csv").open(encoding="utf-8") as file:
        names = [row["name"].removeprefix("'") for row in csv.DictReader(file)]
    names += [
        name
        for transition in raster.names.values()
        if TRANSITION_SEPARATOR in transition
        for name in transition.split(TRANSITION_SEPARATOR, 1)
    ]
    names = list(dict.fromkeys(names))
    return build_legend(range(len(names)), [], dict(enumerate(names)))[0]
