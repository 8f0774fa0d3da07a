"""Read a class raster from any producer: its codes by tile, its class names and colours, and its class areas."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import shapely
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from .._utils.parallel import open_thread_pool
from .._utils.progress import track_progress
from .._utils.urls import is_url, redact_secrets
from ..core.colours import is_land_cover_name
from ..core.legend import Legend, MapClass
from ..core.limits import MAX_CLASSES, MAX_CODE
from ..errors import ImageryError
from ..geo.aoi import Aoi
from ..geo.grid import Grid
from ..geo.pixel_area import sum_class_areas
from ..geo.resampling import get_pixel_mapping
from ..io.cog import CREATOR_TAG
from ..io.raster import read_header, read_window
from ..io.raster_header import RasterHeader, read_raster
from ..labels.legend_builder import build_legend
from .class_names import read_class_names
from .unclassified import find_unclassified_codes, is_unclassified_name

if TYPE_CHECKING:
    import geopandas as gpd

T = TypeVar("T")
TILE_SIZE = 1024
_MAX_THREADS = 8  # limits memory, as each thread holds a tile
UNMAPPED_CODE = MAX_CODE + 1
CODE_COUNT = UNMAPPED_CODE + 1  # the length of a lookup table indexed by code


@dataclass(frozen=True)
class RasterBand:
    """One band of a raster."""

    path: Path  # without the credentials that `href` may hold
    header: RasterHeader
    href: str
    band_number: int = 1

    @classmethod
    def from_path(cls, path: str | Path) -> "RasterBand":
        href = str(path)
        if not is_url(href) and (not Path(href).exists() or Path(href, "run.json").exists()):
            raise ImageryError(
                f"{redact_secrets(href)}: no such file. Give a GeoTIFF, such as a run's classification.tif."
            )
        return cls(Path(redact_secrets(href) if is_url(href) else href), read_header(href), href)

    @property
    def grid(self) -> Grid:
        return self.header.grid

    @property
    def extent(self) -> Aoi:
        return Aoi(self.grid.footprint, self.grid.crs)

    def read_resampled(self, grid: Grid) -> np.ma.MaskedArray:
        """Return the values on `grid`, resampled by nearest neighbour and masked where there is no data."""
        values = np.ma.MaskedArray(np.zeros(grid.shape, self.header.dtype), True)
        if (pixel_mapping := get_pixel_mapping(self.grid, grid)) is None:
            return values
        # A much finer raster is read in smaller windows, to limit memory.
        if pixel_mapping.window.width * pixel_mapping.window.height > 16 * TILE_SIZE**2:
            for window in grid.split_windows((max(grid.shape) + 1) // 2):
                values[window.toslices()] = self.read_resampled(grid.crop_window(window))
            return values
        return pixel_mapping.resample_masked_array(self.read_window(pixel_mapping.window))

    def read_window(self, window: Window) -> np.ma.MaskedArray:
        values = read_window(self.header, [self.band_number], window)[0]
        return np.ma.masked_equal(values, 0, copy=False) if self.header.nodata == 0 else values


@dataclass(frozen=True)
class ClassAreaTable:
    """The classes that occur on a map, with the pixels and true area of each."""

    legend: Legend
    pixels: np.ndarray
    hectares: np.ndarray


class ClassRaster:
    def __init__(self, path: str | Path, default_names: dict[int, str] | None = None) -> None:
        """Open `path`. `default_names` is the legend of a known product, used if the raster names no code."""
        self.band = RasterBand.from_path(path)
        self.path, self.grid = self.band.path, self.band.grid
        if (band_count := read_raster(self.band.href, _count_data_bands)) > 1:
            raise self._make_not_class_map_error(f"it has {band_count} bands")
        names, nodata = read_class_names(path) or default_names or {}, self.band.header.nodata
        self._nodata_name = next((name for code, name in names.items() if code == nodata and name != str(code)), None)
        if self._nodata_name and is_land_cover_name(self._nodata_name):
            raise self.make_nodata_conflict_error(f"its legend names that code {self._nodata_name!r}")
        unclassified_codes = find_unclassified_codes(names, CREATOR_TAG in self.band.header.tags)
        self._unclassified_codes = [code for code in unclassified_codes if code != nodata and 0 <= code <= MAX_CODE]
        self.is_unnamed_zero_masked = 0 in self._unclassified_codes and names.get(0, "0") == "0"
        self._has_read_masked_zero = False
        self.names = {code: name for code, name in names.items() if code != nodata and code not in unclassified_codes}

    @cached_property
    def groups(self) -> dict[int, str]:
        """The group of each code that has one."""
        tags = read_raster(self.band.href, lambda dataset: dataset.tags(1))
        return {code: tags[f"GROUP_{code}"] for code in self.names if f"GROUP_{code}" in tags}

    @property
    def has_names(self) -> bool:
        return any(name != str(code) for code, name in self.names.items())

    def read_codes(self, grid: Grid) -> np.ndarray:
        """Return the uint16 class codes on `grid`, with `UNMAPPED_CODE` where there is no data."""
        values = self.band.read_resampled(grid)
        filled = values.filled(0)
        codes = filled.astype(np.uint16)
        if filled.dtype != np.uint8 and (invalid_values := filled[codes != filled]).size:
            raise self._make_not_class_map_error(
                f"it holds {invalid_values[0]:g}, which is neither its no-data value nor a class code"
            )
        np.putmask(codes, np.ma.getmaskarray(values), UNMAPPED_CODE)
        for code in self._unclassified_codes:
            if (is_unclassified := codes == code).any():
                np.putmask(codes, is_unclassified, UNMAPPED_CODE)
                if code == 0 and self.is_unnamed_zero_masked:
                    self._has_read_masked_zero = True
        return codes

    def locate_pixels(self, features: "gpd.GeoDataFrame") -> tuple[np.ndarray, np.ndarray]:
        """Return the row and column of each point of `features`, which may be outside the grid."""
        with np.errstate(invalid="ignore"):  # for points outside the domain of the CRS
            points = self.grid.reproject_geometry(shapely.centroid(features.geometry.to_numpy()), features.crs.to_wkt())
            indices = np.floor(~self.grid.transform @ tuple(shapely.get_coordinates(points).T))
        columns, rows = np.nan_to_num(indices, nan=-1).clip(-1, 2**30).astype(int)
        return rows, columns

    def read_point_codes(self, features: "gpd.GeoDataFrame") -> np.ndarray:
        rows, columns = self.locate_pixels(features)
        codes = np.full(len(features), UNMAPPED_CODE)
        for window in self.grid.split_windows(TILE_SIZE):
            in_window, tile_indices = find_pixels_in_window(rows, columns, window)
            if in_window.any():
                codes[in_window] = self.read_codes(self.grid.crop_window(window))[tile_indices]
        return codes

    @cached_property
    def area_table(self) -> ClassAreaTable:
        return self.compute_area_table()

    def compute_area_table(self, within: "ClassRaster | None" = None) -> ClassAreaTable:
        """Return the class areas of the whole map, or only of the pixels where `within` also has data."""

        def measure_tile(_: Window, tile: Grid) -> np.ndarray:
            codes = self.read_codes(tile)
            if within:
                codes[within.read_codes(tile) == UNMAPPED_CODE] = UNMAPPED_CODE
            return sum_class_areas(codes, tile, CODE_COUNT)

        pixels, hectares = reduce(np.add, map_over_tiles(measure_tile, self.grid, f"Measuring {self.path.name}"))
        present_codes = np.flatnonzero(pixels[:UNMAPPED_CODE])
        if not present_codes.size:
            raise (
                make_no_overlap_error(self.band, within.band)
                if within
                else ImageryError(f"{self.path} has no mapped pixel. Check its no-data value, or give another map.")
            )
        return ClassAreaTable(
            self.build_legend(present_codes.tolist()), pixels[present_codes].astype(int), hectares[present_codes]
        )

    def build_legend(self, codes: list[int], extra_names: dict[int, str] | None = None) -> Legend:
        """Return a legend of `codes` with the file's colours, named by `extra_names`, the file or else the code."""
        self.validate_class_count(len(codes))
        colours = read_raster(self.band.href, _read_colours)
        default_legend, _ = build_legend(codes, [], self.names | (extra_names or {}))
        return Legend(
            tuple(
                MapClass(
                    map_class.code,
                    map_class.name,
                    colours.get(map_class.code, map_class.colour),
                    self.groups.get(map_class.code),
                )
                for map_class in default_legend
            )
        )

    def list_nodata_warnings(self, class_codes: Iterable[int]) -> list[str]:
        """Return the assumptions about no-data in the pixels read so far. `class_codes` are the classes found."""
        nodata, warnings = self.band.header.nodata, []
        if self._nodata_name and not is_unclassified_name(self._nodata_name):
            warnings.append(
                f"{self.path} names its no-data value {nodata:g} {self._nodata_name!r}, and those pixels are excluded. "
                f"If that is a class, {self._unset_nodata_hint}."
            )
        if self._has_read_masked_zero:
            warnings.append(
                f"Pixels of value 0 in {self.path} are excluded as unclassified, because its legend names the other "
                "codes but not 0. If 0 is a class, name it in the legend."
            )
        if nodata is None and 0 not in self.names and 0 in class_codes:
            warnings.append(
                f"The value 0 in {self.path} is counted as a class, because the file declares no no-data value. "
                f"If 0 means unclassified, declare it: rio edit-info --nodata 0 {self.path.name}"
            )
        return warnings

    def make_nodata_conflict_error(self, evidence: str) -> ImageryError:
        """Return the error for a no-data value that is also a class. `evidence` states why it appears to be one."""
        nodata = f"{self.band.header.nodata:g}"
        return ImageryError(
            f"{self.path} has the no-data value {nodata}, but {evidence}, so that class can't be distinguished from "
            f"missing pixels. If {nodata} is a class, {self._unset_nodata_hint}. If not, remove that class."
        )

    @property
    def _unset_nodata_hint(self) -> str:
        return f"unset the no-data value (rio edit-info --unset-nodata {self.path.name})"

    def validate_class_count(self, class_count: int) -> None:
        if class_count > MAX_CLASSES:
            raise self._make_not_class_map_error(
                f"it has at least {class_count:,} different values, and the limit is {MAX_CLASSES}"
            )

    def _make_not_class_map_error(self, reason: str) -> ImageryError:
        return ImageryError(
            f"{self.path} is not a class map: {reason}. Give one band of whole numbers from 0 to {MAX_CODE}, "
            "such as a run's classification.tif."
        )


def list_tile_windows(grid: Grid, subdivision: int = 1) -> list[Window]:
    """Return the tiles of `grid`, smaller by the factor `subdivision` on each axis."""
    return grid.split_windows(max(1, TILE_SIZE // subdivision))


def map_over_tiles(
    function: Callable[[Window, Grid], T], grid: Grid, description: str, windows: list[Window] | None = None
) -> Iterator[T]:
    """Yield `function(window, tile)` for each tile of `grid`, from threads but in order, so sums are deterministic."""
    windows = list_tile_windows(grid) if windows is None else windows
    with open_thread_pool(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        yield from track_progress(
            pool.map(function, windows, map(grid.crop_window, windows)), description, len(windows)
        )


def find_pixels_in_window(
    rows: np.ndarray, columns: np.ndarray, window: Window
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Return whether each pixel is in `window`, and the rows and columns in `window` of those that are."""
    rows, columns = rows - window.row_off, columns - window.col_off
    in_window = (rows >= 0) & (rows < window.height) & (columns >= 0) & (columns < window.width)
    return in_window, (rows[in_window], columns[in_window])


def make_no_overlap_error(first: RasterBand, second: RasterBand) -> ImageryError:
    return ImageryError(
        f"{first.path} ({first.extent}) and {second.path} ({second.extent}) do not overlap, or not where both have "
        "data. Give rasters of the same area, and check the CRS of each."
    )


def _count_data_bands(dataset: Any) -> int:
    return sum(interpretation != ColorInterp.alpha for interpretation in dataset.colorinterp)


def _read_colours(dataset: Any) -> dict[int, str]:
    colormap = dataset.colormap(1) if dataset.colorinterp[0] == ColorInterp.palette else {}
    return {code: f"#{bytes(colour[:3]).hex()}" for code, colour in colormap.items()}
