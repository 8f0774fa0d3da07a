"""Parse and validate the geometry that the browser's drawing tool reports."""

from typing import Any

import numpy as np
import shapely

from ..errors import VectorError


class InvalidGeometryError(VectorError):
    """A drawing that can never be saved, so it is not queued for a retry."""


def parse_geometry(feature: dict[str, Any]) -> shapely.Geometry:
    """Return an empty polygon for the malformed coordinates that remain when a shape's last ring is removed."""
    try:
        return shapely.geometry.shape(feature["geometry"])
    except (TypeError, ValueError, IndexError, shapely.errors.ShapelyError):
        return shapely.Polygon()


def is_degenerate(geometry: shapely.Geometry) -> bool:
    """Return whether `geometry` is empty, is not finite, or has collapsed to a lower dimension."""
    if not np.isfinite(shapely.get_coordinates(geometry)).all():
        return True
    return bool(shapely.make_valid(geometry, method="structure", keep_collapsed=False).is_empty)


def validate_geometry(geometry: shapely.Geometry) -> None:
    if is_degenerate(geometry):
        raise InvalidGeometryError(
            "Nothing was changed: a polygon needs at least three corners that enclose an area. "
            "To remove a polygon, select it and choose Delete."
        )
