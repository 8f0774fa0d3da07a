"""Download the composite and the medians of its periods in one request for each tile."""

import numpy as np
import shapely
from rasterio.windows import Window

from ...core.periods import PeriodSeries
from ...io.layer_tile_store import LayerTileStore
from ..temporal_tile import TemporalTile
from .compositing import CompositeImage
from .download import Download, fill_store


def fill_temporal_store(store: LayerTileStore, composite_image: CompositeImage, aoi_geometry: shapely.Geometry) -> None:
    composite, project = composite_image.composite, composite_image.project
    series = PeriodSeries.from_dates(list(composite.dates.values()), composite.temporal_periods)
    band_count, observed_indices = len(composite.bands), np.unique(series.date_indices)
    images = [composite_image.image, composite_image.counts, composite_image.build_period_medians(series)]
    median_spec = composite.get_temporal_spec(series.observed_names)
    download = Download.from_images(images, [*store.specs[:2], median_spec])

    def split_pixels(window: Window, pixels: np.ndarray) -> list[np.ndarray]:
        values, counts, medians = np.split(pixels, [band_count, band_count + 1])
        tile = TemporalTile.from_composite(composite, window, store.write_layer_part)
        for band in range(band_count):
            band_series = np.zeros((len(series.names), *values.shape[1:]), np.uint16)
            band_series[observed_indices] = medians[band::band_count]
            tile.write_series(band, band_series, Window(0, 0, window.width, window.height))
        return [values, counts, tile.clear_bits]

    fill_store(store, download, aoi_geometry, project.earthengine.requests, "Compositing", split_pixels)
