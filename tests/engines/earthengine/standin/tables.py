"""Geometries, features, collections, filters and plain values."""

import json
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache

import numpy as np
import pyproj
import shapely
from affine import Affine
from shapely.geometry import mapping, shape

from .graph import FUNCTIONS, ServiceError, register_function


@dataclass(frozen=True)
class Projection:
    crs: str
    transform: Affine


WGS84 = Projection("EPSG:4326", Affine.identity())  # one degree per pixel: the default projection of every composite


@cache
def _get_transformer(source, target):
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def transform_coordinates(x, y, source, target):
    """Transform the coordinates `x`, `y` from the projection `source` to `target`."""
    x, y = source.transform @ (x, y)
    if source.crs != target.crs:
        x, y = _get_transformer(source.crs, target.crs).transform(x, y)
    return ~target.transform @ (x, y)


@dataclass(frozen=True)
class Geometry:
    shape: shapely.Geometry
    projection: Projection = WGS84

    def to_projection(self, projection):
        return shapely.transform(
            self.shape, lambda x, y: transform_coordinates(x, y, self.projection, projection), interleaved=False
        )


@dataclass(frozen=True)
class Feature:
    geometry: Geometry | None = None
    properties: dict = field(default_factory=dict)

    def to_json(self):
        return {"type": "Feature", "geometry": self.geometry and mapping(self.geometry.to_projection(WGS84)),
                "properties": self.properties}  # fmt: skip


class Collection(list):
    pass


@dataclass(frozen=True)
class Reducer:
    name: str
    size: int | None = None  # the tuple size for toList; maxRaw for median and mode


@register_function("Projection")
def make_projection(crs, transform=None):
    return crs if isinstance(crs, Projection) else Projection(crs, Affine(*transform or (1, 0, 0, 0, 1, 0)))


@register_function("GeometryConstructors.Point")
def make_point(coordinates, crs):
    return Geometry(shapely.Point(coordinates), crs or WGS84)


def _make_planar_constructor(kind):
    def build_geometry(coordinates, crs, geodesic):
        if geodesic is not False:
            raise ServiceError("The fake server does not implement geodesic edges, which are the default.")
        return Geometry(shape({"type": kind, "coordinates": coordinates}), crs or WGS84)

    return build_geometry


for _kind in ("Polygon", "MultiPolygon", "LineString"):
    FUNCTIONS[f"GeometryConstructors.{_kind}"] = _make_planar_constructor(_kind)


@register_function("GeometryConstructors.Rectangle")
def make_rectangle(coordinates, crs, geodesic, even_odd):
    return _make_planar_constructor("Polygon")([shapely.box(*np.ravel(coordinates)).exterior.coords[:]], crs, geodesic)


@register_function("Collection.loadTable")
def load_collection(assets, name):
    if name not in assets:
        raise ServiceError(f"Collection asset '{name}' not found (does not exist or caller does not have access).")
    return Collection(assets[name])


@register_function("Collection.reduceColumns")
def reduce_columns(collection, reducer, selectors):
    if reducer != Reducer("toList", len(selectors)):
        raise ServiceError("The fake server implements only toList with a tuple size of len(selectors).")
    rows = ([element.properties.get(name) for name in selectors] for element in collection)
    return {"list": [row for row in rows if None not in row]}


@register_function("Collection.limit")
def limit_collection(collection, max_count, key, ascending):
    ordered = (
        sorted(collection, key=lambda element: element.properties[key], reverse=not ascending) if key else collection
    )
    return Collection(ordered[:max_count])


@register_function("Collection.geometry")
def merge_geometries(collection, max_error):
    """Return the elements' polygons as one geometry in degrees. As in the service, overlaps are not dissolved."""
    return Geometry(shapely.MultiPolygon([element.geometry.to_projection(WGS84) for element in collection]))


@register_function("DateRange")
def make_date_range(start, end):
    return [datetime.fromisoformat(date_text).replace(tzinfo=UTC).timestamp() * 1000 for date_text in (start, end)]


@register_function("Filter.dateRangeContains")
def make_date_filter(left_field, right_value, right_field, date_range_ms):
    return lambda element: date_range_ms[0] <= element.properties.get(right_field, np.nan) < date_range_ms[1]


@register_function("Filter.intersects")
def make_intersection_filter(left_field, right_value):
    geometry = right_value if isinstance(right_value, Geometry) else right_value.geometry
    return lambda element: element.geometry.to_projection(geometry.projection).intersects(geometry.shape)


FUNCTIONS.update({
    "AggregateFeatureCollection.array": lambda collection, name: [element.properties[name] for element in collection],
    "Collection": lambda features: Collection(features),
    "Collection.filter": lambda collection, predicate: Collection(filter(predicate, collection)),
    "Collection.first": lambda collection: next(iter(collection), None),
    "Collection.map": lambda collection, algorithm: Collection(map(algorithm, collection)),
    "Collection.size": lambda collection: len(collection),
    "ErrorMargin": lambda value, unit: value,
    "Dictionary.fromLists": lambda keys, values: dict(zip(keys, values, strict=True)),
    "Dictionary.get": lambda dictionary, key: dictionary[key],
    "Dictionary": lambda value: dict(value),
    "Element.get": lambda element, name: element.properties.get(name),
    "Feature": lambda geometry, properties: Feature(geometry, properties),
    "Feature.setGeometry": lambda feature, geometry: replace(feature, geometry=geometry),
    "Filter.equals": lambda name, value: lambda element: element.properties.get(name) == value,
    "Filter.listContains": lambda name, value: lambda element: value in element.properties.get(name, []),
    "Filter.or": lambda predicates: lambda element: any(predicate(element) for predicate in predicates),
    "ImageCollection.fromImages": lambda images: Collection(images),
    "List.map": lambda items, algorithm: list(map(algorithm, items)),
    "Reducer.count": lambda: Reducer("count"),
    "Reducer.max": lambda: Reducer("max"),
    "Reducer.median": lambda buckets, width, max_raw: Reducer("median", max_raw),
    "Reducer.min": lambda: Reducer("min"),
    "Reducer.mode": lambda buckets, width, max_raw: Reducer("mode", max_raw),
    "Reducer.toList": lambda size: Reducer("toList", size),
    "String.decodeJSON": lambda text: json.loads(text),
})  # fmt: skip
