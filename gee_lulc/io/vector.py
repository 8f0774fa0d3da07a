"""Read AOIs and labels from common vector formats, as valid two-dimensional geometries."""

import json
import math
import warnings
import zipfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import geopandas as gpd
import numpy as np
import pandas as pd
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from .._utils.formatting import format_list
from .._utils.urls import redact_secrets
from ..core.limits import MAX_FEATURES, MAX_VERTICES
from ..errors import VectorError
from ..geo.grid import LONLAT
from .csv_table import normalise_column_name, parse_table, read_text

MAX_BYTES = 300_000_000  # of a file, once unzipped
_GEOJSON_SUFFIXES = (".geojson", ".json")
_GDAL_SUFFIXES = (*_GEOJSON_SUFFIXES, ".gpkg", ".shp", ".kml", ".kmz", ".fgb")
_ARCHIVE_SUFFIXES = (".zip", ".scp", ".scpx")  # the Semi-Automatic Classification Plugin's (SCP) files are zips
WORKBOOK_SUFFIXES = (".xlsx", ".ods")
SUFFIXES = (*_GDAL_SUFFIXES, *_ARCHIVE_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", ".geoparquet", ".csv")
_SCP_CLASS_LIST = "macroclasses.xml"
_LONGITUDE_COLUMNS = ("longitude", "lon", "long", "lng", "x")
_LATITUDE_COLUMNS = ("latitude", "lat", "y")
_GEOMETRY_COLUMNS = (".geo", "wkt", "geometry", "geom", "the_geom")
# How deeply each geometry type nests its positions in arrays (RFC 7946, section 3.1).
_ARRAY_DEPTHS = {"point": 0, "multipoint": 1, "linestring": 1, "multilinestring": 2, "polygon": 2, "multipolygon": 3}


class MissingCoordinatesError(VectorError):
    """A CSV or a workbook has no coordinate columns."""


def read_layers(path: Path) -> dict[str, gpd.GeoDataFrame]:
    """Return the non-empty layers of `path` by name, each with a CRS and a row index that starts at 1."""
    if not path.exists():
        raise VectorError(
            f"{redact_secrets(str(path))}: no such file. Paths in a project file are relative to that file."
        )
    try:
        _validate_file_size(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # GDAL warns about geometries that are repaired later
            warnings.filterwarnings("ignore", "Could not parse column")  # a field that mixes numbers and text
            layers = {name: layer for name, layer in _read_file(path).items() if len(layer)}
    except (
        DataSourceError,
        DataLayerError,
        zipfile.BadZipFile,
        shapely.errors.ShapelyError,
        ElementTree.ParseError,
        ValueError,
    ) as error:
        raise VectorError(
            f"{path} can't be read as a vector file ({str(error).split(';')[0]}). Save it again as "
            "GeoJSON in UTF-8, GeoPackage, shapefile, KML, GeoParquet, CSV or .xlsx."
        ) from None
    feature_count = sum(map(len, layers.values()))
    vertex_count = sum(shapely.get_num_coordinates(layer.geometry.array).sum() for layer in layers.values())
    if feature_count > MAX_FEATURES or vertex_count > MAX_VERTICES:
        raise VectorError(
            f"{path} has {feature_count:,} features and {vertex_count:,} vertices, and the limits are "
            f"{MAX_FEATURES:,} and {MAX_VERTICES:,}. Clip it to your area, or simplify its shapes."
        )
    return {name: validate_layer_crs(layer, path) for name, layer in layers.items()}


def split_valid_parts(shapes: gpd.GeoSeries) -> gpd.GeoSeries:
    """Return valid single-part geometries, indexed by their source feature. Empty geometries are dropped."""
    # After the split, so that the two lobes of a self-crossing polygon remain one polygon.
    return split_parts(shapes).make_valid(method="structure", keep_collapsed=True)


def split_parts(shapes: gpd.GeoSeries) -> gpd.GeoSeries:
    """Return the same parts as `split_valid_parts`, without repairing invalid ones."""
    shapes = shapes[shapes.count_coordinates() > 0].force_2d()
    while shapes.geom_type.str.contains("Multi|Collection").any():
        shapes = shapes.explode(index_parts=False)
    return shapes[~shapes.is_empty]


def _validate_file_size(path: Path) -> None:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise VectorError(
            f"{path} holds {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB unzipped. "
            "Clip it to your area, or simplify its shapes."
        )


def _read_file(path: Path) -> dict[str, gpd.GeoDataFrame]:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".geoparquet"):
        return {path.stem: gpd.read_parquet(path)}
    if suffix in (".csv", ".tsv", ".txt"):
        return _read_tables({path.stem: read_text(path)}, path)
    if suffix in WORKBOOK_SUFFIXES:
        return _read_tables(_read_sheets(path), path)
    if suffix in _ARCHIVE_SUFFIXES:
        return _read_archive(path)
    return _read_with_gdal(str(path), path, path.read_bytes() if suffix in _GEOJSON_SUFFIXES else None)


def _read_with_gdal(source: str, path: Path, geojson: bytes | None) -> dict[str, gpd.GeoDataFrame]:
    """`geojson` is the content of `source` if that is GeoJSON, and `path` names `source` in messages."""
    # A file with more arrays than this exceeds MAX_VERTICES, so parsing it would only delay that error.
    is_checkable = geojson and geojson.count(b"[") <= 2 * MAX_VERTICES
    dataset = (geojson and is_checkable and _normalise_geojson(geojson, path)) or source
    return {
        name: pyogrio.read_dataframe(dataset, layer=index, max_features=MAX_FEATURES + 1, on_invalid="fix")
        for index, (name, shape_type) in enumerate(pyogrio.list_layers(dataset))
        if shape_type is not None
    }


def _normalise_geojson(content: bytes, path: Path) -> bytes | None:
    """Return `content` with each entry of `features` as a Feature object, or None if it needs no change.

    GDAL skips any other entry without an error, and likewise some malformed parts of a geometry.
    """
    try:
        collection = json.loads(content)
    except (ValueError, RecursionError):  # GDAL reads GeoJSON sequences too, and reports syntax errors
        return None
    if _get_type(collection) != "featurecollection" or not isinstance(entries := collection.get("features"), list):
        return None
    features = list(map(_make_feature, entries))
    if malformed := [
        feature_number
        for feature_number, feature in enumerate(features, 1)
        if not _is_well_formed(feature.get("geometry"))
    ]:
        raise VectorError(
            f"{path}: feature {format_list(malformed)} has a malformed geometry: an unknown type, wrongly nested "
            "coordinates, or a coordinate that is not a number. Draw it again, or delete it."
        )
    if features == entries:
        return None
    return json.dumps({"type": "FeatureCollection", "name": path.stem} | collection | {"features": features}).encode()


def _get_type(value: Any) -> str | None:
    return str(value.get("type")).lower() if isinstance(value, dict) else None


def _make_feature(entry: Any) -> dict[str, Any]:
    if isinstance(entry, dict) and (_get_type(entry) == "feature" or "geometry" in entry or "properties" in entry):
        geometry = {"geometry": entry} if "coordinates" in entry and "geometry" not in entry else {}
        return entry | geometry | {"type": "Feature"}
    return {"type": "Feature", "properties": {}, "geometry": entry}


def _is_well_formed(geometry: Any) -> bool:
    """Return whether `geometry` is valid GeoJSON. Null and empty ones are: their features are reported as unused."""
    if not geometry:
        return True
    geometry_type = _get_type(geometry)
    if geometry_type == "geometrycollection":
        return isinstance(members := geometry.get("geometries"), list) and all(map(_is_well_formed, members))
    return geometry_type in _ARRAY_DEPTHS and _has_positions(
        geometry.get("coordinates") or [], _ARRAY_DEPTHS[geometry_type]
    )


def _has_positions(array: Any, depth: int) -> bool:
    if not isinstance(array, list):
        return False
    if depth:
        return all(_has_positions(member, depth - 1) for member in array)
    return len(array) != 1 and all(
        type(value) is int or (type(value) is float and math.isfinite(value)) for value in array[:3]
    )


def _read_archive(path: Path) -> dict[str, gpd.GeoDataFrame]:
    layers: dict[str, gpd.GeoDataFrame] = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if Path(member).name.startswith(".") or not member.lower().endswith(_GDAL_SUFFIXES):
                continue
            geojson = archive.read(member) if member.lower().endswith(_GEOJSON_SUFFIXES) else None
            for name, layer in _read_with_gdal(f"/vsizip/{{{path}}}/{member}", path / member, geojson).items():
                layers[f"{name} {len(layers) + 1}" if name in layers else name] = layer
        if _SCP_CLASS_LIST in archive.namelist():
            root = ElementTree.fromstring(archive.read(_SCP_CLASS_LIST))
            names = {element.get("id"): element.get("name") for element in root}
            for layer in layers.values():
                if "macroclass_id" in layer:
                    layer["macroclass_name"] = layer["macroclass_id"].astype(str).map(names)
    return layers


def _read_sheets(path: Path) -> dict[str, str]:
    """Return each sheet of a workbook as CSV text, so that its header is found in the same way."""
    sheets = {}
    for name, _ in pyogrio.list_layers(path):
        cells = pyogrio.read_dataframe(path, layer=name, HEADERS="DISABLE", FIELD_TYPES="STRING")
        sheets[name] = cells.to_csv(header=False, index=False)
    return sheets


def _read_tables(texts: dict[str, str], path: Path) -> dict[str, gpd.GeoDataFrame]:
    """Return those of the CSV `texts` that have longitude and latitude columns, WKT, or Earth Engine's `.geo`."""
    tables = {
        name: table for name, text in texts.items() if (table := parse_table(text, _has_coordinate_columns)) is not None
    }
    if not tables:
        raise MissingCoordinatesError(
            f"{path} has no header that names the coordinates. Give it the columns longitude and latitude, "
            f"or one of {format_list(_GEOMETRY_COLUMNS)}."
        )
    return {name: _parse_geometry_columns(table, path) for name, table in tables.items()}


def _parse_geometry_columns(table: pd.DataFrame, path: Path) -> gpd.GeoDataFrame:
    table = table.replace("", None)
    columns = {normalise_column_name(name): name for name in table.columns}
    if geometry_column := next((columns[name] for name in _GEOMETRY_COLUMNS if name in columns), None):
        texts = table.pop(geometry_column).to_numpy(dtype=object, na_value=None)
        geometry = (
            shapely.from_geojson(texts) if normalise_column_name(geometry_column) == ".geo" else shapely.from_wkt(texts)
        )
    else:
        names = [
            next(columns[name] for name in candidates if name in columns)
            for candidates in (_LONGITUDE_COLUMNS, _LATITUDE_COLUMNS)
        ]
        x, y = (_parse_coordinates(table.pop(name), path) for name in names)
        geometry = np.where(np.isnan(x + y), np.array(None), shapely.points(x, y))
    return gpd.GeoDataFrame(table, geometry=geometry, crs=LONLAT)


def _has_coordinate_columns(keys: set[str]) -> bool:
    return bool(keys & set(_GEOMETRY_COLUMNS) or (keys & set(_LONGITUDE_COLUMNS) and keys & set(_LATITUDE_COLUMNS)))


def _parse_coordinates(column: pd.Series, path: Path) -> np.ndarray:
    coordinates = pd.to_numeric(
        column.str.normalize("NFKC").str.replace(",", ".").str.replace("−", "-"), errors="coerce"
    )
    if (invalid_values := column[coordinates.isna() & column.notna()]).size:
        raise VectorError(
            f"{path}: {invalid_values.iloc[0]!r} in column {column.name} is not a number. "
            "Give decimal degrees, like -3.25."
        )
    return coordinates.to_numpy(dtype=float, na_value=np.nan)


def validate_layer_crs(layer: gpd.GeoDataFrame, path: Path) -> gpd.GeoDataFrame:
    if layer.crs is None or "undefined" in layer.crs.name.lower():
        raise VectorError(
            f"{path} has no CRS, so its coordinates can't be located. A shapefile needs its .prj file beside it; "
            "otherwise assign the CRS in QGIS and save the file again."
        )
    west, south, east, north = layer.total_bounds
    if layer.crs.is_geographic and max(abs(south), abs(north), abs(west) / 4, abs(east) / 4) > 90:
        is_swapped = max(abs(west), abs(east)) <= 90 and max(abs(south), abs(north)) <= 180
        raise VectorError(
            f"{path} should be in degrees, but x runs from {west:g} to {east:g} and y from {south:g} to {north:g}. "
            + (
                "Longitude and latitude look swapped: put longitude first."
                if is_swapped
                else "Its CRS is missing or wrong: save it as a GeoPackage with the right CRS, or in EPSG:4326."
            )
        )
    return _merge_case_variants(layer.set_axis(range(1, len(layer) + 1)))


def _merge_case_variants(layer: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
    """Merge fields such as `class` and `Class`, which result from joining files, if no feature has both."""
    first_spellings: dict[str, str] = {}
    for field in layer.columns.drop(layer.geometry.name):
        first = first_spellings.setdefault(str(field).casefold(), field)
        if first != field and not (layer[first].notna() & layer[field].notna()).any():
            layer[first] = layer[first].astype(object).where(layer[first].notna(), layer.pop(field)).infer_objects()
    return layer
