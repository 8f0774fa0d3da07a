"""Download pixels from Earth Engine in tiles that satisfy its request limits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import ee
import numpy as np
import shapely
from rasterio.windows import Window

from ..._utils.parallel import run_tasks
from ...geo.aoi import rasterise_geometry
from ...geo.grid import Grid
from ...io.tile_store import RasterSpec, TileStore
from .client import send_request
from .encoding import to_pixel_grid
from .service_errors import ResourceLimitError

MAX_BYTES = 48 * 2**20
TILE_SIZE = 512  # computing a median needs far more memory than the response size
_FLOAT_FILL = -(2.0**100)
_MIN_TILE_SIZE = 32  # pixels; a request that fails at this size is not split further


@dataclass(frozen=True)
class Download:
    """Layers concatenated into one image, with masked pixels set to per-band `fill_values`."""

    image: ee.Image
    fill_values: Sequence[float]
    dtype: str = "uint16"
    margin: int = 0  # pixels that `fetch_tiles` adds on each side of a window

    @classmethod
    def from_images(cls, images: Sequence[ee.Image], specs: Sequence[RasterSpec], margin: int = 0) -> "Download":
        # By default the service returns masked pixels as 0, which may be a class code.
        filled_images = [image.unmask(int(spec.nodata or 0), False) for image, spec in zip(images, specs, strict=True)]
        fill_values = [int(spec.nodata or 0) for spec in specs for _ in spec.bands]
        return cls(
            ee.Image.cat(*filled_images).toUint16().rename([f"b{index}" for index in range(len(fill_values))]),
            fill_values,
            margin=margin,
        )

    @classmethod
    def fetch_float_pixels(cls, image: ee.Image, band_count: int, grid: Grid) -> np.ndarray:
        """Return float32 (bands, rows, columns) on `grid`, with NaN where `image` is masked or not finite."""
        filled = (
            image.toFloat().unmask(_FLOAT_FILL, False).toFloat().rename([f"b{index}" for index in range(band_count)])
        )
        pixels = cls(filled, [_FLOAT_FILL] * band_count, "float32")._fetch_pixels(grid)
        return np.where(np.isfinite(pixels) & (pixels != _FLOAT_FILL), pixels, np.float32("nan"))

    def fetch_tiles(
        self, aoi_geometry: shapely.Geometry, grid: Grid, windows: Sequence[Window], max_concurrent_requests: int
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield each of `windows` with its clipped pixels, in order of completion."""
        jobs = ((window, (aoi_geometry, grid.crop_window(window).add_margin(self.margin))) for window in windows)
        return run_tasks(self.fetch_clipped_pixels, jobs, max_concurrent_requests)

    def fetch_clipped_pixels(self, aoi_geometry: shapely.Geometry, grid: Grid) -> np.ndarray:
        """Return (bands, rows, columns) on `grid`, with fill values outside `aoi_geometry`.

        Clipping is local, so it selects the same pixels as the local engine and the geometry is not sent.
        """
        pixels = self._fetch_pixels(grid)
        np.copyto(
            pixels, np.array(self.fill_values, np.uint16)[:, None, None], where=~rasterise_geometry(aoi_geometry, grid)
        )
        return pixels

    def _fetch_pixels(self, grid: Grid) -> np.ndarray:
        if _fits_request(grid.width * grid.height * len(self.fill_values), self.dtype):
            options = {"fileFormat": "NUMPY_NDARRAY", "grid": to_pixel_grid(grid)}
            try:
                bands = send_request(lambda image: ee.data.computePixels({"expression": image} | options), self.image)
                return np.stack(
                    [bands[f"b{index}"] for index in range(len(self.fill_values))], dtype=self.dtype, casting="unsafe"
                )
            except ResourceLimitError:
                if max(grid.shape) <= _MIN_TILE_SIZE:
                    raise
        is_tall = grid.height >= grid.width
        windows = (
            grid.split_windows(grid.width, rows=-(-grid.height // 2))
            if is_tall
            else grid.split_windows(-(-grid.width // 2), rows=grid.height)
        )
        return np.concatenate(
            [self._fetch_pixels(grid.crop_window(window)) for window in windows], axis=1 if is_tall else 2
        )


def choose_tile_size(band_count: int, dtype: str = "uint16") -> int:
    return TILE_SIZE if _fits_request(TILE_SIZE**2 * band_count, dtype) else TILE_SIZE // 2


def fill_store(
    store: TileStore,
    download: Download,
    aoi_geometry: shapely.Geometry,
    max_concurrent_requests: int,
    progress_label: str,
    convert_pixels: Callable[[Window, np.ndarray], Sequence[np.ndarray]] | None = None,
) -> None:
    """Download the missing tiles of `store` in parallel.

    `convert_pixels` returns an array for each of `store.specs`. By default the downloaded bands are divided among them.
    """
    windows, split_indices = store.list_missing_windows(), np.cumsum([len(spec.bands) for spec in store.specs[:-1]])
    convert = convert_pixels or (lambda _, pixels: np.split(pixels, split_indices))
    tiles = download.fetch_tiles(aoi_geometry, store.grid, windows, max_concurrent_requests)
    store.write_tiles(((window, convert(window, pixels)) for window, pixels in tiles), progress_label, len(windows))


def _fits_request(value_count: int, dtype: str) -> bool:
    return value_count * (np.dtype(dtype).itemsize + 1) <= MAX_BYTES  # the service counts a byte for the mask
