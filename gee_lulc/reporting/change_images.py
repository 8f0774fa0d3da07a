"""The images of the reports on change: each date's map and imagery for the swipe, and a map of what changed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from PIL import Image

from ..core.layer import ArrayLayer, ResampledLayer
from ..core.legend import Legend
from ..geo.grid import Grid
from ..io.raster_layer import RasterLayer
from .map_images import MAX_IMAGE_SIZE, MapImages, orient_layers, stretch_contrast, to_data_url
from .map_png import write_map_png

_FULL_SIZE_FRAME_COUNT = 6  # with more dates, the images shrink so that the page does not grow


def choose_image_grid(grid: Grid, frame_count: int) -> Grid:
    return grid.limit_size(round(MAX_IMAGE_SIZE * min(1, (_FULL_SIZE_FRAME_COUNT / frame_count) ** 0.5)))


def read_class_images(path: Path, grid: Grid, index_by_value: np.ndarray | None = None) -> MapImages:
    """Read a raster of legend indices, or of values that `index_by_value` converts, on the coarser `grid`."""
    with rasterio.open(path) as dataset:
        values = dataset.read(1, out_shape=grid.shape)
    grid, indices = orient_layers(grid, values if index_by_value is None else index_by_value[values])
    return MapImages(grid, np.empty(0), indices, np.empty(0))


def render_imagery(layer: RasterLayer, band_indices: list[int], grid: Grid) -> str:
    """Return the data URL of three bands of `layer` on `grid`."""
    overview_grid = layer.grid.limit_size(
        max(grid.shape) if layer.grid.footprint.equals(grid.footprint) else MAX_IMAGE_SIZE
    )
    overview = ArrayLayer(overview_grid, layer.bands[:1] * 3, None, layer.read_overview(overview_grid, band_indices))
    (values,) = ResampledLayer.from_layer(overview, grid).read_windows(grid.split_windows(max(grid.shape)))
    bands = np.ma.asarray(values)
    _, colour = orient_layers(grid, np.where(np.ma.getmaskarray(bands), np.uint8(255), stretch_contrast(bands)))
    return to_data_url(Image.merge("RGB", list(map(Image.fromarray, colour))))


def render_change_map(
    images: MapImages, legend: Legend, hectares: Sequence[float | None], png_path: Path, title: str, credits: list[str]
) -> dict[str, Any]:
    """Write `images` to `png_path`, and return what templates/change_parts.html needs to show it."""
    write_map_png(png_path, images, legend, hectares, title, [*credits, "Made with gee-lulc"])
    return {
        "url": to_data_url(images.to_class_image(legend)),
        "legend": legend,
        "size": images.compute_display_size(1000),
        "scale_bar": images.compute_scale_bar(),
        "metres": images.measure_extent_metres()[0],
        "pixels": images.grid.width,
    }
