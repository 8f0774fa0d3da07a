"""A raster's georeferencing (CRS, transform and size) as one immutable value."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyproj
import shapely
from affine import Affine
from rasterio.windows import Window

LONLAT = "EPSG:4326"
METRES_PER_DEGREE = 111_319.49
GEOD = pyproj.Geod(ellps="WGS84")
_SNAP_TOLERANCE = 1e-6  # in pixels; absorbs the rounding in stored transforms


@lru_cache
def parse_crs(text: str) -> pyproj.CRS:
    return pyproj.CRS.from_user_input(text)


@lru_cache
def is_same_crs(first: str, second: str) -> bool:
    return first == second or parse_crs(first).equals(parse_crs(second), ignore_axis_order=True)


@lru_cache
def get_transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(parse_crs(source), parse_crs(target), always_xy=True)


def reproject_geometry(geometry: Any, source: str, target: str) -> Any:
    """Reproject the vertices of a geometry, or of an array of geometries, from CRS `source` to CRS `target`."""
    if is_same_crs(source, target):
        return geometry
    return shapely.transform(geometry, get_transformer(source, target).transform, interleaved=False)


def get_metres_per_unit(crs: str) -> float:
    return METRES_PER_DEGREE if parse_crs(crs).is_geographic else parse_crs(crs).axis_info[0].unit_conversion_factor


def find_utm_zone(longitude: float, latitude: float) -> str:
    return f"EPSG:{(32601 if latitude >= 0 else 32701) + int((longitude + 180) // 6) % 60}"


def pad_window(window: Window, margin: int) -> Window:
    return Window(
        window.col_off - margin, window.row_off - margin, window.width + 2 * margin, window.height + 2 * margin
    )


@dataclass(frozen=True)
class Grid:
    crs: str
    transform: Affine
    width: int
    height: int

    @classmethod
    def from_dataset(cls, dataset: Any) -> "Grid":
        return cls(dataset.crs.to_wkt(), dataset.transform, dataset.width, dataset.height)

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Grid":
        """Return a grid with an identity transform, for tiling an array that has no georeferencing."""
        return cls(LONLAT, Affine.identity(), shape[1], shape[0])

    @classmethod
    def from_bounds(cls, bounds: tuple[float, ...], crs: str, pixel_size: float) -> "Grid":
        """Return the smallest grid that covers `bounds` and whose pixel edges are multiples of `pixel_size`."""
        return cls(crs, Affine.scale(pixel_size, -pixel_size), 1, 1).cover_bounds(bounds)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Grid":
        return cls(record["crs"], Affine(*record["transform"]), record["width"], record["height"])

    def to_json(self) -> dict[str, Any]:
        return {"crs": self.crs, "transform": list(self.transform)[:6], "width": self.width, "height": self.height}

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def profile(self) -> dict[str, Any]:
        return {"crs": self.crs, "transform": self.transform, "width": self.width, "height": self.height}

    @property
    def footprint(self) -> shapely.Polygon:
        corners = [(0, 0), (self.width, 0), (self.width, self.height), (0, self.height)]
        return shapely.Polygon([self.transform @ corner for corner in corners])

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        return self.footprint.bounds

    @property
    def pixel_metres(self) -> float:
        """The nominal pixel size in metres. For areas use `compute_pixel_areas`."""
        return math.hypot(self.transform.b, self.transform.e) * get_metres_per_unit(self.crs)

    @property
    def is_axis_aligned(self) -> bool:
        return self.transform.b == self.transform.d == 0

    def crop_window(self, window: Window) -> "Grid":
        shift = Affine.translation(window.col_off, window.row_off)
        return Grid(self.crs, self.transform @ shift, window.width, window.height)

    def clip_window(self, window: Window) -> Window:
        return window.intersection(Window(0, 0, self.width, self.height))

    def add_margin(self, margin: int) -> "Grid":
        return self.crop_window(Window(-margin, -margin, self.width + 2 * margin, self.height + 2 * margin))

    def cover_bounds(self, bounds: tuple[float, ...]) -> "Grid":
        """Return the smallest grid aligned with this one that covers `bounds`. It may extend beyond this grid."""
        return self.crop_window(self.get_covering_window(bounds))

    def get_covering_window(self, bounds: tuple[float, ...]) -> Window:
        west, south, east, north = bounds
        return self._compute_window(np.array([west, east, west, east]), np.array([south, south, north, north]))

    def cover_geometry(self, geometry: shapely.Geometry) -> "Grid":
        """Return the smallest grid aligned with this one that covers the vertices of `geometry`, not its `bounds`."""
        return self.crop_window(self._compute_window(*shapely.get_coordinates(geometry).T))

    def orient_north_up(self) -> "Grid":
        """Return a grid over `bounds` with pixels of about this size, whose columns run east and rows south."""
        a, b, _, d, e, _ = self.transform[:6]
        if self.is_axis_aligned and a > 0 > e:
            return self
        west, south, east, north = self.bounds
        width = max(1, round((east - west) / math.hypot(a, b)))
        height = max(1, round((north - south) / math.hypot(d, e)))
        return Grid(self.crs, Affine((east - west) / width, 0, west, 0, (south - north) / height, north), width, height)

    def _compute_window(self, x: np.ndarray, y: np.ndarray) -> Window:
        cols, rows = ~self.transform @ (x, y)
        left, top = math.floor(cols.min() + _SNAP_TOLERANCE), math.floor(rows.min() + _SNAP_TOLERANCE)
        right, bottom = math.ceil(cols.max() - _SNAP_TOLERANCE), math.ceil(rows.max() - _SNAP_TOLERANCE)
        return Window(left, top, max(right - left, 1), max(bottom - top, 1))

    def limit_size(self, max_size: int) -> "Grid":
        """Return a grid with the same extent, and a width and height of at most `max_size` pixels."""
        scale_factor = max(1, max(self.shape) / max_size)
        width, height = max(1, round(self.width / scale_factor)), max(1, round(self.height / scale_factor))
        return Grid(self.crs, self.transform @ Affine.scale(self.width / width, self.height / height), width, height)

    def find_pixel_offset(self, reference: "Grid") -> tuple[int, int] | None:
        """Return the (row, column) of this grid's origin in `reference`, or None if their pixels are not aligned."""
        if not is_same_crs(self.crs, reference.crs):
            return None
        relative = ~reference.transform @ self.transform
        row, col = round(relative.f), round(relative.c)
        return (row, col) if relative.almost_equals(Affine.translation(col, row), _SNAP_TOLERANCE) else None

    def split_windows(
        self, size: int, anchor: "Grid | None" = None, rows: int | None = None, merge_slivers: bool = False
    ) -> list[Window]:
        """Return windows that tile the grid, `size` pixels wide and `rows` (by default `size`) pixels high.

        Window edges are aligned with the block edges of a raster on the `anchor` grid. With `merge_slivers`, an outer
        window of under an eighth of the size joins its neighbour, as each window has a fixed cost.
        """
        row_offset, col_offset = (anchor and self.find_pixel_offset(anchor)) or (0, 0)

        def split_axis(length: int, step: int, offset: int) -> list[tuple[int, int]]:
            margin = step // 8 * merge_slivers
            edges = [edge for edge in range(step - offset % step, length, step) if margin <= edge <= length - margin]
            return list(pairwise([0, *edges, length]))

        return [
            Window(left, top, right - left, bottom - top)
            for top, bottom in split_axis(self.height, rows or size, row_offset)
            for left, right in split_axis(self.width, size, col_offset)
        ]

    def compute_pixel_centres(self, rows: np.ndarray, cols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.transform @ (cols + 0.5, rows + 0.5)

    def compute_lonlat(self, rows: np.ndarray, cols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return get_transformer(self.crs, LONLAT).transform(*self.compute_pixel_centres(rows, cols))

    def reproject_geometry(self, geometry: Any, crs: str) -> Any:
        """Reproject `geometry` from `crs` to the grid's CRS. Longitudes are wrapped to within 180° of its centre."""
        geometry = reproject_geometry(geometry, crs, self.crs)
        if not parse_crs(self.crs).is_geographic:
            return geometry
        centre_longitude = self.footprint.centroid.x
        return shapely.transform(
            geometry, lambda x, y: (x - 360 * np.round((x - centre_longitude) / 360), y), interleaved=False
        )

    def measure_pixel_metres(self) -> tuple[float, float]:
        """Return the geodesic width and height of a pixel at the centre of the grid."""
        rows, cols = np.array([[0, 0, -0.5, 0.5], [-0.5, 0.5, 0, 0]]) + (np.c_[list(self.shape)] - 1) / 2
        lon, lat = self.compute_lonlat(rows, cols)
        return GEOD.line_length(lon[:2], lat[:2]), GEOD.line_length(lon[2:], lat[2:])

    def compute_pixel_areas(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the geodesic area of each pixel in m², on the WGS 84 ellipsoid."""
        corners = self.compute_lonlat(rows[:, None] + [-0.5, -0.5, 0.5, 0.5], cols[:, None] + [-0.5, 0.5, 0.5, -0.5])
        return np.array([abs(GEOD.polygon_area_perimeter(*corner)[0]) for corner in zip(*corners, strict=True)])
