"""The format of change.tif: its codes, its class names and its tags."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.legend import Legend, MapClass
from ..core.limits import MAX_CODE
from ..io.cog import write_class_names, write_cog
from ..io.tile_store import RasterSpec
from .transitions import drop_diagonal

# Paths relative to the directory of change.tif. They are present only if the composites exist.
BEFORE_COMPOSITE_TAG = "LULC_BEFORE_COMPOSITE"
AFTER_COMPOSITE_TAG = "LULC_AFTER_COMPOSITE"
# The names of the two dates, such as "1995".
BEFORE_NAME_TAG = "LULC_BEFORE_NAME"
AFTER_NAME_TAG = "LULC_AFTER_NAME"
# All land-cover classes of the two maps, including those in no transition, as written by `encode_class_legend`.
CLASSES_TAG = "LULC_CLASSES"

CHANGE_SPEC = RasterSpec("change", ["change"], "uint16", MAX_CODE + 1)
BASE_CLASSES = (MapClass(0, "No change", "#f1f1ee"), MapClass(1, "Low-confidence flip", "#c4c4c4"))
TRANSITION_SEPARATOR = " → "


def encode_transition(from_index: Any, to_index: Any, class_count: int) -> Any:
    """Return the value in change.tif of the transition from `from_index` to `to_index`."""
    return len(BASE_CLASSES) + from_index * class_count + to_index


def encode_class_legend(legend: Legend) -> str:
    """Return the value of `CLASSES_TAG`. The indices of `legend` are those given to `encode_transition`."""
    return json.dumps(legend.to_json())


def build_transition_legend(legend: Legend, transition_hectares: np.ndarray) -> Legend:
    """Return the legend of change.tif. `transition_hectares`, indexed by (from, to), is 0 for an absent transition."""
    transition_classes = [
        MapClass(
            encode_transition(from_index, to_index, len(legend)),
            legend[from_index].name + TRANSITION_SEPARATOR + legend[to_index].name,
            legend[to_index].colour,
        )
        for from_index, to_index in np.argwhere(transition_hectares).tolist()
    ]
    return Legend((*BASE_CLASSES, *transition_classes))


def write_change_raster(
    mosaic: Path, path: Path, legend: Legend, hectares: np.ndarray, names: Sequence[str], composites: Sequence[str]
) -> None:
    """Write change.tif with its class names. `composites` is empty, or holds the relative paths of both dates'."""
    tags = {CLASSES_TAG: encode_class_legend(legend), BEFORE_NAME_TAG: names[0], AFTER_NAME_TAG: names[1]}
    tags |= dict(zip((BEFORE_COMPOSITE_TAG, AFTER_COMPOSITE_TAG), composites, strict=False))
    transition_legend = build_transition_legend(legend, drop_diagonal(hectares))
    write_cog(mosaic, path, os.cpu_count() or 1, tags, transition_legend)
    write_class_names(transition_legend, path)
