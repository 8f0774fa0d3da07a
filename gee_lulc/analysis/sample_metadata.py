"""Metadata that `validation` writes to a points file: the sampled map's path and legend, and each point's stratum."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd

from ..core.legend import Label, Legend
from ..core.limits import MAX_CLASSES, MAX_CODE
from ..errors import VectorError
from ..labels.legend_builder import parse_legend
from .class_raster import ClassAreaTable, ClassRaster
from .vector_input import match_field

METADATA_MEMBER = "gee_lulc"
CHANGE_TARGET_KEY = "change_of"
GEOJSON_SUFFIXES = (".geojson", ".json")
STRATUM_FIELD = "stratum_ha"  # identifies a stratum by area, so that the mapped class is hidden from the labeller
DATE_FIELDS = ("before", "after")  # hold the class on each date, for a change map
_EARTH_HECTARES = 5.11e10


def encode_stratum_areas(area_table: ClassAreaTable) -> np.ndarray:
    """Return each class's hectares, plus 1e-6 times its index so that equal areas remain distinct."""
    return (area_table.hectares.round(3) + 1e-6 * np.arange(len(area_table.legend))).round(6).clip(1e-7)


def read_stratum_areas(features: gpd.GeoDataFrame) -> np.ndarray | None:
    """Return each point's `stratum_ha`, with NaN where it is not a possible area; None if there is no such field."""
    if (field := match_field(features, STRATUM_FIELD)) is None:
        return None
    areas = pd.to_numeric(features[field].astype(str).str.replace(",", "."), errors="coerce").to_numpy(float)
    return np.where((areas > 1e-9) & (areas < _EARTH_HECTARES), areas, np.nan)


def is_same_area(stratum_areas: np.ndarray, hectares: np.ndarray) -> np.ndarray:
    """Compare elementwise, within the rounding of `encode_stratum_areas`."""
    return np.isclose(stratum_areas, hectares, rtol=1e-7, atol=1e-3)


def build_sample_metadata(class_map: ClassRaster, points_path: Path, legend: Legend | None = None) -> dict[str, Any]:
    """Return `map`, a path relative to the directory of `points_path`, and `classes`: `legend` or else the map's."""
    map_path = class_map.path.resolve()
    with suppress(ValueError):  # Windows has no relative path between drives
        map_path = Path(os.path.relpath(map_path, points_path.parent.resolve()))
    return {"map": map_path.as_posix(), "classes": (legend or _build_declared_legend(class_map)).to_json()}


def _build_declared_legend(class_map: ClassRaster) -> Legend:
    """Return the legend with the classes that the map declares but does not show, which are still valid labels."""
    legend = class_map.area_table.legend
    codes = sorted({*legend.codes.tolist(), *(code for code in class_map.names if 0 <= code <= MAX_CODE)})
    return class_map.build_legend(codes) if len(codes) <= MAX_CLASSES else legend


def read_sample_metadata(points_path: Path) -> dict[str, Any]:
    """Return what `build_sample_metadata` wrote to `points_path`, or an empty dict if it has no metadata."""
    if points_path.suffix.lower() in GEOJSON_SUFFIXES:
        with suppress(ValueError, LookupError, TypeError):  # GDAL also reads files that are not strict JSON
            return {**json.loads(points_path.read_bytes())[METADATA_MEMBER]}
    return {}


def read_change_target(points_path: Path) -> list[Label] | None:
    """Return the names of the classes whose change was sampled: empty for any change, None for a class map's sample."""
    names = read_sample_metadata(points_path).get(CHANGE_TARGET_KEY)
    return list(map(str, names)) if isinstance(names, list) else None


def read_sampled_legend(points_path: Path) -> Legend | None:
    """Return the legend that `points_path` records, or None if it records none."""
    metadata = read_sample_metadata(points_path)
    try:
        return parse_legend(metadata["classes"]) if "classes" in metadata else None
    except (ValueError, TypeError):
        raise VectorError(
            f"{points_path}: {METADATA_MEMBER}.classes is not a list of classes with a code, a name and a colour. "
            "Restore it, or delete it to interpret the labels with the assessed map's legend."
        ) from None
