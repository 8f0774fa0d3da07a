"""Starter polygons from an existing land-cover map: small, dispersed squares in the interior of each class."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import requests
import shapely

from .._utils.files import translate_disk_errors, write_json
from .._utils.formatting import format_count, format_list, format_warnings
from .._utils.progress import track_progress
from .._utils.urls import is_url, redact_secrets
from ..analysis.class_raster import UNMAPPED_CODE, ClassRaster
from ..config.project import Project, ProjectLike, as_project
from ..engines import open_engine
from ..errors import ImageryError, OutputError
from ..geo.aoi import Aoi, rasterise_geometry
from ..geo.grid import LONLAT, Grid, reproject_geometry
from ..io.raster import limit_gdal_cache
from ..labels.class_field import SOURCE_FIELD
from ..labels.sampling import make_pixel_squares
from ..reporting.results import CommandResult
from .project_inputs import read_aoi

WORLDCOVER_URL = "https://esa-worldcover.s3.eu-central-1.amazonaws.com/v200/2021/map"
WORLDCOVER_VARIABLE = "GEE_LULC_WORLDCOVER_URL"  # for a mirror
WORLDCOVER_CREDIT = (
    "© ESA WorldCover project / Contains modified Copernicus Sentinel data (2021) "
    "processed by ESA WorldCover consortium"
)
WORLDCOVER_CLASSES = {
    10: "Tree cover", 20: "Shrubland", 30: "Grassland", 40: "Cropland", 50: "Built-up", 60: "Bare or sparse",
    70: "Snow and ice", 80: "Permanent water", 90: "Herbaceous wetland", 95: "Mangroves", 100: "Moss and lichen",
}  # fmt: skip
_SQUARE_SIZES = (5, 3, 1)  # in pixels of the source map, in order of preference
_MIN_POLYGON_COUNT = 3  # a class with fewer could not be tested
_TILE_SIZE = 1024
_MAX_CANDIDATE_COUNT = 200  # per class, square size and tile


@dataclass(frozen=True, repr=False)
class StarterLabels(CommandResult):
    path: Path
    polygons: dict[str, int]  # by class
    left_out: list[str]
    in_project: bool
    warnings: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        lines = format_warnings(self.warnings)
        lines += [f"Wrote {format_count(sum(self.polygons.values()), 'polygon')} to {self.path}:"]
        lines += [f"  {name}: {count}" for name, count in self.polygons.items()]
        lines += [f"Left out, with too few homogeneous patches: {format_list(self.left_out)}."] if self.left_out else []
        lines += [] if self.in_project else ["Add this file to `polygons` under [training] in the project file."]
        return "\n".join([*lines, "A map made from them is scored by its agreement with the source, so check them."])


def make_starter_labels(
    project: ProjectLike = "lulc.toml", source: str | Path = "worldcover", *, per_class: int = 40
) -> StarterLabels:
    """Write training polygons sampled from an existing land-cover map to a new GeoJSON file.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        source: The path or URL of a class raster, "worldcover" for ESA WorldCover 2021, or "dynamic-world" for the
            most frequent Dynamic World label of the project's dates, from Earth Engine.
        per_class: The maximum number of polygons per class.

    Returns:
        A path-like result with the polygon count of each class, and the classes that were left out.

    Raises:
        LulcError: If `source` can't be read or has fewer than two usable classes in the AOI, or the file can't be
            written.
    """
    project = as_project(project)
    with limit_gdal_cache():
        aoi = read_aoi(project) or _get_imagery_extent(project)
        with _open_class_maps(project, str(source), aoi) as (class_maps, credit):
            candidates = _find_candidate_squares(class_maps, aoi, np.random.default_rng(project.seed))
    names = {code: name for class_map in class_maps for code, name in class_map.names.items()}
    warnings = [warning for class_map in class_maps for warning in class_map.list_nodata_warnings(candidates)]
    selected = {
        code: _select_dispersed_squares(squares_by_size, per_class)
        for code, squares_by_size in sorted(candidates.items())
    }
    retained = {code: squares for code, squares in selected.items() if len(squares) >= _MIN_POLYGON_COUNT}
    if len(retained) < 2:
        raise ImageryError(
            f"{redact_secrets(str(source))} has homogeneous patches of {format_count(len(retained), 'class')} "
            f"in the area ({aoi}), and a map needs two or more. "
            "Check that it covers the area, or draw polygons yourself."
        )
    features = [
        {"type": "Feature", "geometry": square.__geo_interface__,
         "properties": {"class": code, "class_name": names.get(code, f"Class {code}"), SOURCE_FIELD: credit}}
        for code, squares in retained.items() for square in squares
    ]  # fmt: skip
    path, in_project = _choose_output_path(project)
    with translate_disk_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"type": "FeatureCollection", "features": features})
    counts = {names.get(code, f"Class {code}"): len(squares) for code, squares in retained.items()}
    left_out = [names.get(code, str(code)) for code in selected if code not in retained]
    return StarterLabels(path, counts, left_out, in_project, warnings)


@contextmanager
def _open_class_maps(project: Project, source: str, aoi: Aoi) -> Iterator[tuple[list[ClassRaster], str]]:
    """Yield the class rasters of `source` and its credit. A downloaded raster is deleted on exit."""
    if source.lower() == "dynamic-world":
        from ..engines.earthengine import dynamic_world  # ee is slow to import

        with TemporaryDirectory(prefix="gee-lulc-") as directory:
            with translate_disk_errors(Path(directory)):
                path = dynamic_world.download_label_mode(project, aoi, Path(directory))
            yield [ClassRaster(path, dynamic_world.CLASS_NAMES)], dynamic_world.CREDIT
        return
    if source.lower() == "worldcover":
        hrefs, credit = list(_iter_worldcover_urls(aoi)), WORLDCOVER_CREDIT
    else:
        href = source if is_url(source) or Path(source).exists() else str(project.resolve_path(source))
        hrefs, credit = [href], Path(redact_secrets(href)).name
    yield [ClassRaster(href, WORLDCOVER_CLASSES if "ESA_WorldCover" in href else None) for href in hrefs], credit


def _get_imagery_extent(project: Project) -> Aoi:
    grid = open_engine(project, None).plan_composite().grid
    return Aoi(grid.footprint, grid.crs)


def _iter_worldcover_urls(aoi: Aoi) -> Iterator[str]:
    """Yield the URLs of the 3° tiles that intersect `aoi`. There are no tiles over open sea."""
    base_url = os.environ.get(WORLDCOVER_VARIABLE, WORLDCOVER_URL).rstrip("/")
    for west, south, east, north in aoi.bounding_boxes:
        for lat in range(3 * math.floor(south / 3), math.ceil(north), 3):
            for lon in range(3 * math.floor(west / 3), math.ceil(east), 3):
                tile = f"{'NS'[lat < 0]}{abs(lat):02}{'EW'[lon < 0]}{abs(lon):03}"
                url = f"{base_url}/ESA_WorldCover_10m_2021_v200_{tile}_Map.tif"
                try:
                    if requests.head(url, timeout=30).status_code != 404:
                        yield url
                except requests.RequestException as error:
                    raise ImageryError(
                        f"ESA WorldCover at {redact_secrets(base_url)} can't be reached ({type(error).__name__}). "
                        "Check the connection, or download a map and give it with --from."
                    ) from None


def _find_candidate_squares(
    class_maps: list[ClassRaster], aoi: Aoi, rng: np.random.Generator
) -> dict[int, dict[int, list[Any]]]:
    """Return squares in degrees, by class code and size. Each has a one-pixel margin of the same class."""
    candidates: dict[int, dict[int, list[Any]]] = {}
    tiles = list(_iter_aoi_tiles(class_maps, aoi))
    for class_map, tile in track_progress(tiles, "Reading the map", len(tiles)):
        values = class_map.read_codes(tile).astype(np.int32)
        codes = np.where(rasterise_geometry(aoi.to_grid_crs(tile), tile) & (values != UNMAPPED_CODE), values, -1)
        present_codes = np.setdiff1d(codes[np.diff(codes, prepend=-1) != 0], -1).tolist()
        for code in present_codes:
            candidates.setdefault(code, {size: [] for size in _SQUARE_SIZES})
        class_map.validate_class_count(len(candidates))
        for size in reversed(_SQUARE_SIZES):
            codes = _erode_classes(codes)
            for code in present_codes:
                pixel_indices = np.flatnonzero(codes == code)
                rows, columns = np.divmod(
                    rng.choice(pixel_indices, min(len(pixel_indices), _MAX_CANDIDATE_COUNT), replace=False), tile.width
                )
                squares = make_pixel_squares(tile, rows, columns, size)
                candidates[code][size] += list(reproject_geometry(squares, tile.crs, LONLAT))
    return candidates


def _erode_classes(codes: np.ndarray) -> np.ndarray:
    """Return `codes` with −1 for each pixel whose eight neighbours do not all have its code."""
    padded = np.pad(codes, 1, constant_values=-1)
    padded = np.where((padded[:-2] == padded[1:-1]) & (padded[2:] == padded[1:-1]), padded[1:-1], -1)
    return np.where((padded[:, :-2] == padded[:, 1:-1]) & (padded[:, 2:] == padded[:, 1:-1]), padded[:, 1:-1], -1)


def _iter_aoi_tiles(class_maps: list[ClassRaster], aoi: Aoi) -> Iterator[tuple[ClassRaster, Grid]]:
    for class_map in class_maps:
        grid = class_map.grid
        if (overlap := aoi.to_grid_crs(grid).intersection(grid.footprint)).area:
            extent = grid.cover_bounds(overlap.bounds)
            yield from ((class_map, extent.crop_window(window)) for window in extent.split_windows(_TILE_SIZE, grid))


def _select_dispersed_squares(squares_by_size: dict[int, list[Any]], count: int) -> list[Any]:
    """Select up to `count` squares by farthest-point sampling, of the largest size that gives at least `count` / 4.

    If no size gives that many, use the size that gives the most.
    """
    selected: list[Any] = []
    for squares in filter(None, squares_by_size.values()):
        centres = shapely.get_coordinates(shapely.centroid(squares))
        west, south, east, north = shapely.bounds(squares).T
        min_distances = np.full(len(squares), np.inf)
        selected_indices: list[int] = []
        # Distances are in square widths. Squares within 3 of each other are near duplicates.
        while len(selected_indices) < count and min_distances.max() > 3:
            selected_indices.append(index := int(min_distances.argmax()))
            min_distances = np.minimum(
                min_distances, np.hypot(*((centres - centres[index]).T / [east - west, north - south]))
            )
        selected = max(selected, [squares[index] for index in selected_indices], key=len)
        if len(selected) >= count / 4:
            break
    return selected


def _choose_output_path(project: Project) -> tuple[Path, bool]:
    """Return the output path, and whether `training.polygons` includes it.

    This is the first GeoJSON file in `training.polygons` that does not exist, or else a new one in training_polygons/.
    """
    configured_paths = [project.resolve_path(name) for name in project.training.polygons]
    if missing_paths := [path for path in configured_paths if not path.exists() and path.suffix.lower() == ".geojson"]:
        return missing_paths[0], True
    directory = project.resolve_path("training_polygons")
    for file_index in range(1, 1000):
        if not os.path.lexists(
            path := directory / ("starter.geojson" if file_index == 1 else f"starter-{file_index}.geojson")
        ):
            return path, directory in configured_paths
    raise OutputError(f"{directory} already has 999 starter files. Remove some.")
