"""Render any view of the composite at screen resolution, with a contrast stretch that is the same for all views."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import rasterio
import shapely
from affine import Affine
from PIL import Image
from rasterio.warp import reproject as warp
from rasterio.warp import transform_bounds
from rasterio.windows import Window

from ..config.project import Project
from ..core.bands import RGB_ROLES, TEMPORAL, find_band, select_display_bands
from ..core.layer import compute_valid_mask
from ..errors import OutputError
from ..geo.aoi import Aoi
from ..geo.grid import LONLAT, Grid, get_transformer
from ..io.raster_header import read_raster
from ..io.raster_layer import RasterLayer
from ..io.workspace import Workspace
from ..reporting.map_images import stretch_contrast, to_data_url
from ..sources.composite import Composite
from ..sources.discovery import is_remote
from ..sources.layers.rendering import LayerDescription
from ..workflows.layer_builder import open_layers
from ..workflows.layer_stages import get_layer_file_name
from .file_editors import get_file_state

MERCATOR = "EPSG:3857"
_OVERVIEW_SIZE_PIXELS = 768
_MAX_GREY_BANDS = 4  # a layer with more is shown as one colour image

Palette = tuple[Path, list[int]]  # a raster, and the indices of the bands to show as red, green and blue
Box = tuple[float, float, float, float]  # west, south, east, north, in degrees


@dataclass(frozen=True)
class View:
    box: Box
    width: int
    height: int

    @cached_property
    def grid(self) -> Grid:
        """The view's grid in Web Mercator, because Leaflet positions an image only by its corners."""
        west, south, east, north = self.box
        to_metres = get_transformer(LONLAT, MERCATOR).transform
        (metres_per_degree, top), (_, bottom) = to_metres(1, min(north, 89)), to_metres(0, max(south, -89))
        pixel_width, pixel_height = (east - west) * metres_per_degree / self.width, (top - bottom) / self.height
        return Grid(
            MERCATOR, Affine(pixel_width, 0, west * metres_per_degree, 0, -pixel_height, top), self.width, self.height
        )

    def reproject_bands(self, bands: np.ndarray, grid: Grid, fill_value: int = 0) -> np.ndarray:
        """Reproject uint8 `bands` from `grid` to this view, with nearest-neighbour resampling."""
        target = np.full((len(bands), self.height, self.width), fill_value, np.uint8)
        transforms = {"src_transform": grid.transform, "dst_transform": self.grid.transform}
        warp(bands, target, src_crs=grid.crs, dst_crs=MERCATOR, init_dest_nodata=False, **transforms)
        return target


def needs_aoi(project: Project) -> bool:
    """Return whether `project` has no AOI, and its imagery requires one."""
    return project.aoi is None and (project.engine == "earthengine" or any(map(is_remote, project.imagery.source)))


def list_palettes(composite: Composite, path: Path, layers: list[RasterLayer]) -> dict[str, Palette]:
    """Return the ways to display the composite at `path` and `layers`, by label."""
    specs, display_bands = composite.band_specs, composite.display_bands
    is_true_colour = composite.rgb_bands or all(find_band(specs, role) is not None for role in RGB_ROLES)
    palettes = {"True colour" if is_true_colour else "Image": (path, display_bands)}
    infrared = (find_band(specs, role) for role in ("nir", "nir08"))
    if (index := next((index for index in infrared if index is not None), None)) is not None:
        palettes["False colour"] = path, [index, *display_bands[:2]]
    period_palettes: dict[str, Palette] = {}
    for layer in [composite.open_layer(path), *layers]:
        for period in dict.fromkeys(band.period for band in layer.bands if band.period):
            indices = [index for index, band in enumerate(layer.bands) if band.period == period]
            rgb_indices = select_display_bands(tuple(layer.bands[index] for index in indices))
            period_palettes[f"Season {period}"] = layer.path, [indices[index] for index in rgb_indices]
        indices = [index for index, band in enumerate(layer.bands) if band.layer]
        if indices and layer.bands[0].layer == TEMPORAL:  # one band in three periods, so that colour shows change
            series = [index for index in indices if layer.bands[index].role == "nir"] or indices[
                :: len(indices) // len({band.period for band in layer.bands})
            ]
            palettes["Through the year"] = layer.path, [series[len(series) * third // 3] for third in range(3)]
        elif len(indices) > _MAX_GREY_BANDS:
            palettes[layer.bands[indices[0]].layer] = layer.path, indices[:3]
        else:
            palettes |= {layer.bands[index].name: (layer.path, [index] * 3) for index in indices}
    return palettes | period_palettes


class Imagery:
    """The composite and the layers in an output directory. `ImageryLoader` builds and reopens them."""

    def __init__(self, output_directory: Path, aoi: Aoi | None = None) -> None:
        self.path, self.aoi = output_directory / "composite.tif", aoi
        self._file_states = {path: get_file_state(path) for path in [self.path, *output_directory.glob("layers/*.tif")]}
        record = Workspace(output_directory).record
        if "composite" not in record or not self._file_states[self.path]:
            raise OutputError(f"{self.path} is missing. Run `gee-lulc composite`.")
        self.composite = Composite.from_run_record(record)
        self.grid = self.composite.grid
        descriptions = list(map(LayerDescription.from_json, record.get("layers", [])))
        paths = [output_directory / get_layer_file_name(description.name) for description in descriptions]
        self.layers = open_layers(descriptions, paths, self.composite)
        self.aoi_geometry = self.aoi.to_grid_crs(self.grid) if self.aoi else self.grid.footprint
        shapely.prepare(self.aoi_geometry)
        self.palettes = list_palettes(self.composite, self.path, self.layers)
        self._stretch_curves: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}

    @property
    def is_replaced(self) -> bool:
        """Whether a file has changed, so that `grid` may no longer describe it."""
        return any(get_file_state(path) != state for path, state in self._file_states.items())

    @cached_property
    def full_view(self) -> View:
        overview = self.grid.limit_size(_OVERVIEW_SIZE_PIXELS)
        return View(Aoi(self.grid.footprint, self.grid.crs).lonlat.bounds, overview.width, overview.height)

    def get_window(self, view: View) -> Window | None:
        """Return the window of the composite that covers `view`, or None if they do not overlap."""
        overlap = shapely.box(*view.box).intersection(shapely.box(*self.full_view.box))
        if not overlap.area:
            return None
        (top, bottom), (left, right) = self.grid.get_covering_window(
            transform_bounds(LONLAT, self.grid.crs, *overlap.bounds)
        ).toranges()
        top, left, bottom, right = max(top, 0), max(left, 0), min(bottom, self.grid.height), min(right, self.grid.width)
        return Window(left, top, right - left, bottom - top) if top < bottom and left < right else None

    def render_view(self, view: View, palette: str) -> str | None:
        """Return `view` as a data URL, which unlike a tile server is reachable wherever the kernel runs."""
        if self.is_replaced or (window := self.get_window(view)) is None:
            return None
        grid = self.grid.crop_window(window).limit_size(max(view.width, view.height))
        bands = self._read_window(self.palettes[palette], window, grid)
        levels = [
            np.interp(band, *curve)
            for band, curve in zip(bands.filled(0), self._get_stretch_curves(palette), strict=True)
        ]
        rgba = np.array([*levels, 255 * ~np.ma.getmaskarray(bands)[0]]).astype(np.uint8)
        return to_data_url(Image.merge("RGBA", list(map(Image.fromarray, view.reproject_bands(rgba, grid)))))

    def _read_window(self, palette: Palette, window: Window | None, grid: Grid) -> np.ma.MaskedArray:
        path, bands = palette

        def read_bands(dataset: rasterio.DatasetReader) -> np.ma.MaskedArray:
            values = dataset.read([band + 1 for band in bands], window=window, out_shape=(len(bands), *grid.shape))
            return np.ma.MaskedArray(values, np.broadcast_to(~compute_valid_mask(values, dataset.nodata), values.shape))

        return read_raster(str(path), read_bands)

    def _get_stretch_curves(self, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
        if name not in self._stretch_curves:
            self._stretch_curves[name] = self._compute_stretch_curves(self.palettes[name])
        return self._stretch_curves[name]

    def _compute_stretch_curves(self, palette: Palette) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return (values, display levels) for each band, from the report's contrast stretch of the whole raster."""
        overview, curves = self._read_window(palette, None, self.grid.limit_size(_OVERVIEW_SIZE_PIXELS)), []
        for band, stretched in zip(overview, stretch_contrast(overview), strict=True):
            levels, first_indices = np.unique(stretched[~band.mask], return_index=True)
            curves.append((band.compressed()[first_indices], levels) if levels.size else (np.zeros(1), np.zeros(1)))
        return curves
