"""The area of interest (AOI): its geometry, size limit and intersection with a grid."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from rasterio.features import geometry_mask
from rasterio.windows import Window
from shapely.affinity import translate

from ..errors import ProjectError
from .grid import GEOD, LONLAT, Grid, find_utm_zone, is_same_crs, reproject_geometry


@dataclass(frozen=True)
class Aoi:
    """A geometry in its source CRS. Longitudes continue past 180° if it crosses the antimeridian."""

    geometry: shapely.Geometry
    crs: str

    @cached_property
    def lonlat(self) -> shapely.Geometry:
        return unwrap_longitudes(reproject_geometry(self._densified_geometry, self.crs, LONLAT))

    @property
    def _densified_geometry(self) -> shapely.Geometry:
        """The geometry with added vertices, so that long edges are reprojected accurately."""
        west, south, east, north = self.geometry.bounds
        return shapely.segmentize(self.geometry, max(east - west, north - south) / 100)

    @property
    def km2(self) -> float:
        return abs(GEOD.geometry_area_perimeter(shapely.orient_polygons(self.lonlat))[0]) / 1e6

    @property
    def utm_crs(self) -> str:
        centre = self.lonlat.envelope.centroid
        return find_utm_zone(centre.x, centre.y)

    @property
    def bounding_boxes(self) -> list[tuple[float, float, float, float]]:
        """Bounding boxes within ±180°: two where the area crosses the antimeridian."""
        west, south, east, north = self.lonlat.bounds
        spans = [(max(west + offset, -180), min(east + offset, 180)) for offset in (0, -360, 360)]
        return [(left, south, right, north) for left, right in spans if left < right]

    def intersects_footprint(self, footprint: shapely.Geometry) -> bool:
        """Return whether `footprint`, in degrees, intersects the AOI."""
        footprint = unwrap_longitudes(footprint)
        return any(self.lonlat.intersects(translate(footprint, offset)) for offset in (0, 360, -360))

    def to_grid_crs(self, grid: Grid) -> shapely.Geometry:
        """Return the geometry in the CRS of `grid`, or an empty polygon if it is outside the domain of that CRS."""
        shape = grid.reproject_geometry(
            self.geometry if is_same_crs(self.crs, grid.crs) else self._densified_geometry, self.crs
        )
        if not np.isfinite(shapely.get_coordinates(shape)).all():
            return shapely.Polygon()
        return shapely.make_valid(shape, method="structure", keep_collapsed=False)

    def __str__(self) -> str:
        return describe_extent(self.lonlat)


def validate_aoi_size(aoi: Aoi, max_area_km2: float) -> None:
    """Raise `ProjectError` if the area of `aoi` exceeds `max_area_km2`."""
    west, south, east, north = aoi.lonlat.bounds
    # Geodesic areas wrap beyond a hemisphere. Small but widely separated parts still need a large grid.
    if (
        east - west > 90
        or north - south > 90
        or aoi.km2 > max_area_km2
        or Aoi(aoi.lonlat.envelope, LONLAT).km2 > 10 * max_area_km2
    ):
        raise ProjectError(
            f"aoi: the area ({aoi}) is too large. The limit is {max_area_km2:,.0f} km², and ten times that for its "
            "bounding box. Check that it is the area you meant; for a whole country raise max_area_km2 under [compute]."
        )


def rasterise_geometry(geometry: shapely.Geometry, grid: Grid, all_touched: bool = False) -> np.ndarray:
    """Return a boolean mask of the pixels of `grid` whose centre is inside `geometry`, or of all that touch it."""
    if geometry.contains(grid.footprint):
        return np.ones(grid.shape, bool)
    return geometry_mask([geometry], grid.shape, grid.transform, all_touched, invert=True)


def describe_extent(lonlat: shapely.Geometry) -> str:
    west, south, east, north = lonlat.bounds
    return f"longitude {west:.4f} to {east:.4f}, latitude {south:.4f} to {north:.4f}"


def get_axis_swap_hint(lonlat: shapely.Geometry, aoi: Aoi) -> str:
    """Return a hint for an error message if `lonlat` intersects `aoi` with its axes swapped, otherwise ""."""
    swapped = shapely.transform(lonlat.envelope, lambda xy: xy[:, ::-1])
    return " Longitude and latitude look swapped: put longitude first." if aoi.intersects_footprint(swapped) else ""


def make_aoi_from_box(west: float, south: float, east: float, north: float) -> Aoi:
    if max(abs(west), abs(east)) > 180 or not -90 <= south < north <= 90 or west == east:
        raise ProjectError(
            f"aoi: {[west, south, east, north]} is not a box in degrees. Give [west, south, east, north]: "
            "longitudes within ±180, latitudes within ±90, and south below north."
        )
    return Aoi(shapely.box(west, south, east + 360 * (east < west), north), LONLAT)


def unwrap_longitudes(lonlat: shapely.Geometry) -> shapely.Geometry:
    """Return `lonlat` with continuous longitudes if it is split at, or wraps across, the antimeridian."""
    longitudes = shapely.get_coordinates(lonlat)[:, 0]
    if not longitudes.size or np.ptp(longitudes) <= 180 or not 0 < np.ptp(longitudes % 360) < 90:
        return lonlat
    return shapely.transform(lonlat, lambda x, y: (x % 360, y), interleaved=False)


def list_aoi_windows(
    grid: Grid, aoi: Aoi | None, size: int, anchor: Grid | None = None, merge_slivers: bool = False
) -> list[Window]:
    """Return the windows of `grid.split_windows` that intersect `aoi`, or all if `aoi` is None."""
    windows = grid.split_windows(size, anchor, merge_slivers=merge_slivers)
    if aoi is None:
        return windows
    geometry = aoi.to_grid_crs(grid)
    shapely.prepare(geometry)
    return [window for window in windows if geometry.intersects(grid.crop_window(window).footprint)]
