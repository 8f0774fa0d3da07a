"""Read the vector features, points or zones, that a command overlays on a map."""

from pathlib import Path
from typing import Any

import geopandas as gpd
import shapely

from .._utils.formatting import find_closest_match, format_list
from ..config.objects import store_vector_object
from ..errors import VectorError
from ..geo.aoi import Aoi, get_axis_swap_hint
from ..io.vector import read_layers
from .class_raster import RasterBand


def store_features(features: Any) -> Path:
    """Return the path `features`, or that of a temporary file if it is a GeoDataFrame or a geometry."""
    try:
        return Path(store_vector_object(features))
    except ValueError as error:
        raise VectorError(f"{str(error).capitalize()}.") from None


def read_features(path: Path) -> gpd.GeoDataFrame:
    layers = read_layers(path)
    if len(layers) != 1:
        contents = f"{len(layers)} layers ({format_list(layers)})" if layers else "no features"
        raise VectorError(f"{path} has {contents}. Give a file with one layer of features.")
    return next(iter(layers.values()))


def list_fields(features: gpd.GeoDataFrame) -> list[str]:
    return [name for name in features.columns if name != features.geometry.name]


def match_field(features: gpd.GeoDataFrame, name: str) -> str | None:
    """Return the field that equals `name`, or else the first that does in another letter case."""
    matches = [field for field in list_fields(features) if field.strip().casefold() == name.casefold()]
    return name if name in matches else next(iter(matches), None)


def find_field(features: gpd.GeoDataFrame, name: str, path: Path, option: str) -> str:
    if field := match_field(features, name):
        return field
    fields = list_fields(features)
    hint = (
        f"Its fields are {format_list(fields, 30)}: did you mean {find_closest_match(name, fields)!r}?"
        if fields
        else "Add one."
    )
    raise VectorError(f"{path} has no field {name!r}. {hint} Name the field with {option}.")


def make_outside_map_error(features: gpd.GeoDataFrame, path: Path, band: RasterBand) -> VectorError:
    extent = Aoi(shapely.box(*features.total_bounds).buffer(1e-6), features.crs.to_wkt())
    return VectorError(
        f"{path} ({extent}) does not overlap the mapped part of {band.path} ({band.extent}). "
        f"Give files of the same area, and check the CRS of each.{get_axis_swap_hint(extent.lonlat, band.extent)}"
    )
