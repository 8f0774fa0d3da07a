"""Encode grids, geometries, band names and tables for Earth Engine."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import ee
import numpy as np
import shapely
from shapely.geometry import mapping

from ...geo.grid import Grid, get_metres_per_unit, parse_crs

ROW = "row"  # the row index property; the service does not guarantee the order of results


@lru_cache
def encode_crs(crs: str) -> str:
    code = parse_crs(crs).to_epsg()
    return f"EPSG:{code}" if code else parse_crs(crs).to_wkt("WKT1_GDAL")


def to_projection(grid: Grid) -> ee.Projection:
    """Return the projection whose coordinates are the column and row indices of `grid`."""
    return ee.Projection(encode_crs(grid.crs), list(grid.transform)[:6])


def to_pixel_grid(grid: Grid) -> dict[str, Any]:
    crs, coefficient_names = encode_crs(grid.crs), ("scaleX", "shearX", "translateX", "shearY", "scaleY", "translateY")
    return {
        "crsCode" if crs.startswith("EPSG:") else "crsWkt": crs,
        "dimensions": {"width": grid.width, "height": grid.height},
        "affineTransform": dict(zip(coefficient_names, grid.transform, strict=False)),
    }


def to_ee_geometry(geometry: shapely.Geometry, grid: Grid) -> ee.Geometry:
    """Convert `geometry` in the CRS of `grid`, where edges are planar and the antimeridian needs no handling."""
    decimals = 2 + round(np.log10(get_metres_per_unit(grid.crs)))  # centimetres
    rounded = shapely.transform(geometry, lambda points: points.round(decimals))
    return ee.Geometry(mapping(rounded), encode_crs(grid.crs), False if geometry.length else None)


def sanitise_band_names(bands: Sequence[str]) -> list[str]:
    """Return names that are valid as band names, as property names and in tree text, for any season name."""
    names = [band.replace(" ", "_") for band in bands]
    return [
        name if re.fullmatch(r"\w+", name, re.ASCII) else f"band{band_number}"
        for band_number, name in enumerate(names, 1)
    ]


def encode_table(columns: dict[str, np.ndarray]) -> ee.FeatureCollection:
    """Encode numeric `columns` as features, sent as one JSON string because that is much smaller than a list."""
    rows = zip(*map(_encode_column, columns.values()), strict=True)
    text = json.dumps(list(rows), separators=(",", ":"))
    features = ee.List(ee.String(text).decodeJSON()).map(
        lambda row: ee.Feature(None, ee.Dictionary.fromLists(list(columns), row))
    )
    return ee.FeatureCollection(features)


def sample_image(
    image: ee.Image, grid: Grid, properties: dict[str, np.ndarray], rows: np.ndarray, columns: np.ndarray
) -> Any:
    """Return the table `properties` with the values of `image` at `rows`, `columns`, omitting masked pixels.

    A pixel is omitted if any of its bands is masked.
    """
    projection = to_projection(grid)
    points = encode_table(properties | {"x": columns + 0.5, "y": rows + 0.5}).map(
        lambda row: row.setGeometry(ee.Geometry.Point(ee.List([row.get("x"), row.get("y")]), projection))
    )
    return image.sampleRegions(points, list(properties), projection=projection, tileScale=4, geometries=True)


def select_rows(collection: ee.Collection, properties: Sequence[str]) -> ee.List:
    """Return a list of `properties` per element. Unlike collections, lists are not limited to 5,000 elements."""
    return ee.List(collection.reduceColumns(ee.Reducer.toList(len(properties)), list(properties)).get("list"))


def _encode_column(column: np.ndarray) -> list[float]:
    # Converting through str gives a float32 its shortest decimal representation.
    return (column.astype(str).astype(float) if (column % 1).any() else column.astype(np.int64)).tolist()
