"""Render the map and the composite as images, for the report, the web map and the print map."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from PIL import Image
from rasterio.warp import reproject

from ..core.colours import parse_colours
from ..core.legend import Legend
from ..geo.grid import GEOD, Grid
from .print_map.georeferencing import round_down_to_step

MAX_IMAGE_SIZE = 2400  # pixels: a city at full resolution, and small enough for a browser
MAX_UPSAMPLING = 6  # keeps a small image's pixels sharp in a page; more only adds encoding time
TRANSPARENT_INDEX = 255  # the palette index of pixels that are not drawn
CONFIDENCE_COLOURS = {0: "#2d0000", 25: "#7f0000", 50: "#ef6548", 75: "#fdd49e", 100: "#ffffff"}


@dataclass(frozen=True)
class MapImages:
    """uint8 layers on one downsampled grid."""

    grid: Grid
    colour: np.ndarray  # (3, rows, columns)
    classes: np.ndarray  # class indices, or TRANSPARENT_INDEX
    confidence: np.ndarray  # percent, or TRANSPARENT_INDEX

    @classmethod
    def from_rasters(
        cls, grid: Grid, overview: np.ma.MaskedArray, classification_path: Path, confidence_path: Path, legend: Legend
    ) -> "MapImages":
        with rasterio.open(classification_path) as class_dataset, rasterio.open(confidence_path) as confidence_dataset:
            codes, confidence_percent = (
                class_dataset.read(1, out_shape=grid.shape),
                confidence_dataset.read(1, out_shape=grid.shape),
            )
        grid, layers = orient_layers(
            grid, np.stack([*stretch_contrast(overview), make_index_table(legend)[codes], confidence_percent])
        )
        return cls(grid, layers[:3], layers[3], layers[4])

    def measure_extent_metres(self) -> tuple[float, float]:
        """Return the geodesic width and height, measured through the centre of the grid."""
        height, width = self.grid.shape
        lon, lat = self.grid.compute_lonlat(
            np.array([0.5, 0.5, 0, 1]) * height - 0.5, np.array([0, 1, 0.5, 0.5]) * width - 0.5
        )
        return GEOD.line_length(lon[:2], lat[:2]), GEOD.line_length(lon[2:], lat[2:])

    def compute_display_size(self, max_size: int) -> tuple[int, int]:
        """Return (width, height), at most `max_size` pixels, in the geodesic aspect ratio.

        The grid's own aspect ratio differs from this if its pixels are in degrees.
        """
        width, height = self.measure_extent_metres()
        return max(1, round(max_size * width / max(width, height))), max(
            1, round(max_size * height / max(width, height))
        )

    def compute_scale_bar(self) -> tuple[float, str]:
        """Return a round distance, as a fraction of the image width and as a label."""
        width = self.measure_extent_metres()[0]
        metres = round_down_to_step(width / 3)
        return metres / width, f"{metres / 1000:g} km" if metres >= 1000 else f"{metres:g} m"

    def to_colour_image(self) -> Image.Image:
        alpha = (self.classes != TRANSPARENT_INDEX).view(np.uint8) * np.uint8(255)
        return Image.merge("RGBA", [Image.fromarray(band) for band in (*self.colour, alpha)])

    def to_class_image(self, legend: Legend) -> Image.Image:
        return make_palette_image(self.classes, np.array([legend_class.rgb for legend_class in legend]))

    def to_confidence_image(self) -> Image.Image:
        return make_palette_image(self.confidence, compute_confidence_ramp())


def compute_confidence_ramp() -> np.ndarray:
    """Return a distinct RGB colour for each percentage."""
    stops = parse_colours(CONFIDENCE_COLOURS.values())
    return np.column_stack([np.interp(range(101), list(CONFIDENCE_COLOURS), channel) for channel in stops.T]).astype(
        int
    )


def make_index_table(legend: Legend) -> np.ndarray:
    """Return the lookup table from a code to its legend index, or to `TRANSPARENT_INDEX`."""
    index_by_code = np.full(legend.nodata + 1, TRANSPARENT_INDEX, np.uint8)
    index_by_code[legend.codes] = np.arange(len(legend))
    return index_by_code


def orient_layers(grid: Grid, layers: np.ndarray) -> tuple[Grid, np.ndarray]:
    """Return a north-up grid and the uint8 `layers` on it, since an image has no transform to orient it."""
    target = grid.orient_north_up()
    return (grid, layers) if target == grid else (target, reproject_layers(layers, grid, target))


def reproject_layers(layers: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Resample uint8 `layers` by nearest neighbour. Pixels outside `source` are `TRANSPARENT_INDEX`."""
    result = np.full((*layers.shape[:-2], *target.shape), TRANSPARENT_INDEX, np.uint8)
    reproject(layers, result, source.transform, src_crs=source.crs, dst_transform=target.transform,
              dst_crs=target.crs, init_dest_nodata=False, warp_mem_limit=32)  # fmt: skip
    return result


def stretch_contrast(bands: np.ma.MaskedArray) -> np.ndarray:
    """Stretch three bands to uint8, with an offset per band to remove haze and a common gain to preserve hue."""
    step = max(1, max(bands.shape) // 300)
    valid_values = [band[::step, ::step].compressed() for band in bands]
    lows, highs = np.transpose([np.percentile(band, [0.2, 98.5]) if band.size else (0, 1) for band in valid_values])
    value_range = (highs - lows).max() or 1

    def stretch_band(band: np.ma.MaskedArray, low: float) -> np.ndarray:
        use_lookup_table = band.dtype == np.uint16
        values = (np.arange(65536) if use_lookup_table else band.filled(low)).astype(np.float32)
        levels = (255 * ((values - low) / value_range * 0.98 + 0.02).clip(0, 1) ** 0.7).astype(np.uint8)
        return levels[band.data] if use_lookup_table else levels

    return np.stack(list(map(stretch_band, bands, lows.tolist())))


def to_data_url(image: Image.Image) -> str:
    """Encode a palette image as lossless PNG, and any other as WebP, which is small and supports transparency."""
    options: dict[str, Any] = {"compress_level": 1} if image.mode == "P" else {"quality": 85, "method": 0}
    image_format, buffer = "png" if image.mode == "P" else "webp", io.BytesIO()
    image.save(buffer, image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def make_palette_image(indices: np.ndarray, colours: np.ndarray) -> Image.Image:
    palette = np.full((256, 3), 255, np.uint8)
    palette[: len(colours)] = colours
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    image.info["transparency"] = TRANSPARENT_INDEX
    return image
