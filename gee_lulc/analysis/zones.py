"""Read zones: their names, and their shapes in a map's pixel coordinates."""

import re
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from ..errors import VectorError
from ..geo.grid import Grid, is_same_crs
from ..io.vector import split_valid_parts
from .vector_input import find_field, list_fields, read_features

_NAME_FIELD_PATTERNS = ("^name$", "(ward|zone).?name", "^(ward|zone)", "name", "district|label", "id$|code")


@dataclass(frozen=True)
class Zones:
    path: Path
    features: gpd.GeoDataFrame
    names: list[str]
    shapes: np.ndarray  # in (column, row) of the map's grid; None for a feature with no area

    @classmethod
    def from_path(cls, path: Path, grid: Grid, name_field: str | None = None, key: str = "--name-field") -> "Zones":
        """`key` is the option or setting that gave `name_field`."""
        features = read_features(path)
        field = find_field(features, name_field, path, key) if name_field else _infer_name_field(features)
        names = features[field].convert_dtypes().astype("string").fillna("") if field else features.index.astype(str)
        return cls(path, features, names.tolist(), _to_pixel_shapes(features, grid, path))


def _infer_name_field(features: gpd.GeoDataFrame) -> str | None:
    """Return the only text field, or else the first field whose name matches a pattern."""
    fields = [name for name in list_fields(features) if features[name].notna().any()]
    # A field with one value for several zones, such as the city's name, does not identify them.
    text_fields = [
        name
        for name in fields
        if pd.api.types.infer_dtype(features[name]) == "string"
        and features[name].nunique(dropna=False) >= min(2, len(features))
    ]
    if len(text_fields) == 1:
        return text_fields[0]
    return next((name for pattern in _NAME_FIELD_PATTERNS for name in fields if re.search(pattern, name.lower())), None)


def _to_pixel_shapes(features: gpd.GeoDataFrame, grid: Grid, path: Path) -> np.ndarray:
    """Return one valid shape, or None, per feature, in (column, row) so that rotated grids need no special case."""
    valid_geometries, crs = split_valid_parts(features.geometry), features.crs.to_wkt()
    polygons, feature_indices = valid_geometries.to_numpy(), valid_geometries.index.to_numpy() - 1
    has_area = shapely.area(polygons) > 0
    if not has_area.any():
        raise VectorError(f"{path} has no polygons. Give the zones as polygons; buffer points or lines first.")
    polygons, feature_indices = polygons[has_area], feature_indices[has_area]
    if not is_same_crs(crs, grid.crs):  # densify, since a straight edge is curved in another CRS
        polygons = shapely.segmentize(polygons, shapely.length(polygons) / 32)
    polygons = grid.reproject_geometry(polygons, crs)
    with np.errstate(invalid="ignore"):  # for zones outside the domain of the map's CRS
        polygons = shapely.transform(polygons, lambda xy: np.column_stack(~grid.transform @ tuple(xy.T)))
        is_finite = np.isfinite(shapely.area(polygons))
    polygons, feature_indices = (
        shapely.make_valid(polygons[is_finite], method="structure", keep_collapsed=False),
        feature_indices[is_finite],
    )
    shapes = np.full(len(features), None)
    shapes[feature_indices] = polygons
    for feature_index in np.flatnonzero(np.bincount(feature_indices) > 1):
        shapes[feature_index] = shapely.union_all(polygons[feature_indices == feature_index])
    return shapely.orient_polygons(shapes)
