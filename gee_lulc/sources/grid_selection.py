"""Choose the composite's grid."""

import shapely

from ..config.imagery import ImagerySettings
from ..errors import ImageryError, ProjectError
from ..geo.aoi import Aoi, rasterise_geometry, validate_aoi_size
from ..geo.grid import LONLAT, Grid, get_metres_per_unit, is_same_crs, parse_crs
from .scene import Scene


def parse_configured_crs(imagery: ImagerySettings) -> str | None:
    if imagery.crs is None:
        return None
    try:
        return parse_crs(f"EPSG:{imagery.crs}" if imagery.crs.isdigit() else imagery.crs).to_wkt()
    except RuntimeError:
        raise ProjectError(f'imagery.crs: {imagery.crs!r} is not a known CRS. Write it like "EPSG:32643".') from None


def validate_overlap(scenes: list[Scene], grid: Grid) -> None:
    """Raise `ImageryError` unless a scene overlaps `grid`, which is the grid of a series."""
    extents = [Aoi(source.footprint, source.crs) for source in {scene.finest_grid for scene in scenes}]
    if not any(extent.to_grid_crs(grid).intersection(grid.footprint).area for extent in extents):
        raise ImageryError(
            f"Its imagery ({extents[0]}) does not overlap the training period's ({Aoi(grid.footprint, grid.crs)}). "
            "Give imagery of the same area, and check its CRS."
        )


def make_aligned_grid(crs: str, metres: float, extent: Aoi) -> Grid:
    """Return a grid of `metres` resolution with pixel edges at multiples of the pixel size, for `Grid.cover_*`."""
    origin = Grid.from_bounds((0, 0, 0, 0), parse_crs(crs).to_wkt(), metres / get_metres_per_unit(crs))
    # A geographic grid starts at `extent`, so that longitudes near the antimeridian stay contiguous.
    return origin.cover_bounds(extent.lonlat.bounds) if parse_crs(crs).is_geographic else origin


def validate_grid_size(grid: Grid, max_area_km2: float) -> None:
    limit = max_area_km2 * 1e5  # ten times the area, in 10 m pixels
    if grid.width * grid.height > limit:
        raise ProjectError(
            f"The map would be {grid.width:,} × {grid.height:,} pixels, and the limit is {limit:,.0f} in all. "
            "Check imagery.resolution, which is in metres, or give a smaller aoi."
        )


def compute_lonlat_footprint(grid: Grid) -> shapely.Geometry:
    return Aoi(grid.footprint, grid.crs).lonlat


def count_extent_pixels(scenes: list[Scene], grid: Grid) -> int:
    """Count the pixels of `grid` within the imagery's extent, which omits the corners if the scenes are rotated."""
    sources = {scene.finest_grid for scene in scenes}
    if all(
        is_same_crs(source.crs, grid.crs) and (~grid.transform @ source.transform).is_rectilinear for source in sources
    ):
        return grid.width * grid.height
    extent = shapely.union_all([Aoi(source.footprint, source.crs).to_grid_crs(grid) for source in sources]).convex_hull
    return sum(int(rasterise_geometry(extent, grid.crop_window(window)).sum()) for window in grid.split_windows(4096))


def choose_grid(
    scenes: list[Scene], imagery: ImagerySettings, aoi: Aoi | None, max_area_km2: float
) -> tuple[Grid, Grid]:
    """Return the composite's grid, and the scene grid that matches it most closely."""
    grids = sorted(dict.fromkeys(scene.finest_grid for scene in scenes), key=lambda grid: round(grid.pixel_metres, 3))
    extent = aoi or Aoi(shapely.union_all([compute_lonlat_footprint(grid) for grid in grids]), LONLAT)
    if aoi is None:
        validate_aoi_size(extent, max_area_km2)
    crs, metres = parse_configured_crs(imagery), imagery.resolution
    if crs is None:
        has_single_crs = all(is_same_crs(grid.crs, grids[0].crs) for grid in grids)
        crs = (
            grids[0].crs
            if has_single_crs and not (metres and parse_crs(grids[0].crs).is_geographic)
            else extent.utm_crs
        )
    reference = next((grid for grid in grids if is_same_crs(grid.crs, crs)), grids[0])
    is_native = is_same_crs(reference.crs, crs) and metres in (None, reference.pixel_metres)
    base_grid = reference if is_native else make_aligned_grid(crs, metres or round(grids[0].pixel_metres, 1), extent)
    coverage = shapely.union_all([Aoi(grid.footprint, grid.crs).to_grid_crs(base_grid) for grid in grids])
    coverage = coverage.intersection(aoi.to_grid_crs(base_grid)) if aoi else coverage
    if coverage.area == 0:
        raise ImageryError(f"The aoi ({extent}) and the scenes do not overlap in that CRS. Check aoi and imagery.crs.")
    grid = base_grid.cover_geometry(coverage)
    validate_grid_size(grid, max_area_km2)
    return grid, reference
