"""Sample, train and classify in Earth Engine."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import ee
import numpy as np
import shapely
from rasterio.windows import Window

from ..._utils.formatting import format_megabytes
from ..._utils.parallel import run_tasks
from ...config.project import Project
from ...core.bands import BandSpec
from ...core.legend import Legend
from ...core.samples import Fold, SampleTable
from ...errors import EarthEngineError, RemoteComputationError
from ...geo.grid import Grid
from ...io.raster_layer import RasterLayer
from ...io.tile_store import RasterSpec, TileStore
from ...models.pixel.classifier import PixelClassifier
from ...sources.composite import Composite, make_no_valid_pixels_error
from ..base import Mapper, TrainingResult
from .client import compute_with_bisection
from .compositing import CompositeImage
from .download import TILE_SIZE, Download, fill_store
from .encoding import ROW, sample_image, sanitise_band_names, select_rows
from .feature_image import build_feature_image
from .training import Trainer, build_map_images
from .verification import OVERLAP_PIXELS, OverlapVerifier, verify_patches

MAX_TABLE_BYTES = 2_000_000  # of the samples that every tile's request carries
_MAX_VALUES_PER_PAGE = 1_000_000  # per response
_BATCH_SIZE = 100  # pixels that bisection never splits; a failure at this size is not caused by the size
_OVERVIEW_SIZE = 256  # pixels
_MAX_OVERVIEW_FACTOR = 8  # limits the mask pixels that one request for clear counts reads
_PREVIEW_SPEC = RasterSpec("preview", ["red", "green", "blue"], "uint16", 0)

logger = logging.getLogger(__name__)


class EarthEngineMapper(Mapper):
    def __init__(self, project: Project, composite: Composite, aoi_geometry: shapely.Geometry) -> None:
        super().__init__(project, composite)
        composite_image = CompositeImage(project, composite)
        self.aoi_geometry, self.image = aoi_geometry, composite_image.image
        filled_image = composite_image.build_filled_image(composite.dropped_seasons)
        self.feature_image = build_feature_image(filled_image, self.features)
        self.feature_names = sanitise_band_names(self.features.names)

    def drop_cloudy_seasons(self) -> "EarthEngineMapper":
        """Return a mapper without the seasons in which most of the AOI has no clear date, judged on a coarse grid."""
        composite, imagery = self.composite, self.project.imagery
        if len(imagery.seasons) < 2 or composite.dropped_seasons:
            return self
        grid = composite.grid.limit_size(max(_OVERVIEW_SIZE, max(composite.grid.shape) // _MAX_OVERVIEW_FACTOR))
        image = CompositeImage(self.project, replace(composite, grid=grid)).counts
        is_clear = self._fetch_bands(image, len(imagery.seasons), grid, _OVERVIEW_SIZE) > 0
        clear_counts = {season.name: int(mask.sum()) for season, mask in zip(imagery.seasons, is_clear, strict=True)}
        composite = composite.drop_cloudy_seasons(clear_counts, int(is_clear.any(axis=0).sum()))
        return EarthEngineMapper(self.project, composite, self.aoi_geometry)

    def sample_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        def build_sample_query(batches: Sequence[np.ndarray]) -> ee.List:
            pixel_indices = np.concatenate(batches)
            sampled_table = sample_image(
                self.feature_image,
                self.composite.grid,
                {ROW: pixel_indices},
                rows[pixel_indices],
                columns[pixel_indices],
            )
            return select_rows(sampled_table, [ROW, *self.feature_names])

        # Sort by row and column, so that half of the pixels need about half of the composite.
        batches = np.split(np.lexsort((columns, rows)), range(_BATCH_SIZE, len(rows), _BATCH_SIZE))
        batches_per_page = max(1, _MAX_VALUES_PER_PAGE // _BATCH_SIZE // len(self.feature_names))
        values = np.full((len(rows), len(self.feature_names)), np.nan, np.float32)
        for start in range(0, len(batches), batches_per_page):
            for row, *pixel_values in compute_with_bisection(
                build_sample_query, batches[start : start + batches_per_page]
            ):
                values[int(row)] = pixel_values
        if np.isnan(values).all():
            grid = self.composite.grid.limit_size(_OVERVIEW_SIZE)
            if not self._fetch_bands(self.image, len(self.composite.bands), grid).any():
                raise make_no_valid_pixels_error(self.composite)
        return values

    def train_models(self, samples: SampleTable, folds: Sequence[Fold], legend: Legend) -> TrainingResult:
        trainer, grid = Trainer.from_samples(self.project, self.features, samples), self.composite.grid
        if trainer.table_bytes > MAX_TABLE_BYTES:
            raise RemoteComputationError(
                f"The request for each tile would carry {format_megabytes(trainer.table_bytes)} of samples."
            )
        trees, details = trainer.fetch_trees(len(legend))
        map_images = build_map_images(self.feature_image, trainer.build_classifier(), trainer.classes)
        verify_patches([self.feature_image, *map_images], grid, samples, self.features, trees)

        def predict_fold(fold: Fold) -> list[list[int]]:
            fold_trainer = Trainer.from_samples(self.project, self.features, samples[fold.train])
            return [array.tolist() for array in fold_trainer.fetch_predictions(samples.values[fold.test])]

        jobs = ((index, (fold,)) for index, fold in enumerate(folds))
        results = [result for _, result in sorted(run_tasks(predict_fold, jobs, self.project.earthengine.requests))]
        model = PixelClassifier.from_estimator(self.project.model.kind, trees, legend, self.features, grid, samples)
        return TrainingResult(model, details, remote_state={"folds": results, "max_leaves": trainer.max_leaves})

    def predict_folds(
        self, training_result: TrainingResult, samples: SampleTable, folds: Sequence[Fold]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        results = [np.array(result, np.intp) for result in training_result.remote_state["folds"]]
        return [result[0] for result in results], [result[1] for result in results]

    def classify_tiles(
        self, training_result: TrainingResult, samples: SampleTable, legend: Legend, store: TileStore
    ) -> None:
        """Each tile also brings the bands of the report's preview, so that the composite is not computed again."""
        trainer = Trainer(self.project, self.feature_names, samples, training_result.remote_state["max_leaves"])
        map_images = build_map_images(self.feature_image, trainer.build_classifier(), legend.codes[trainer.classes])
        store = TileStore(store.directory, store.grid, store.windows, [*store.specs, _PREVIEW_SPEC])
        images, verifier = [*map_images, self._select_bands(self.composite.display_bands)], OverlapVerifier(store)

        def convert_pixels(window: Window, pixels: np.ndarray) -> list[np.ndarray]:
            codes, confidence = pixels[:2]
            if calibration := training_result.model.calibration:
                calibrated = calibration.calibrate_confidence(
                    np.asarray(np.searchsorted(legend.codes, codes)), confidence
                )
                np.copyto(confidence, calibrated, where=codes != legend.nodata)
            verifier.verify_tile(window, codes, confidence)
            return np.split(pixels[:, OVERLAP_PIXELS:-OVERLAP_PIXELS, OVERLAP_PIXELS:-OVERLAP_PIXELS], [1, 2])

        download = Download.from_images(images, store.specs, OVERLAP_PIXELS)
        fill_store(store, download, self.aoi_geometry, self.project.earthengine.requests, "Classifying", convert_pixels)

    def read_preview(self, grid: Grid, store: TileStore) -> np.ma.MaskedArray:
        path = TileStore(store.directory, store.grid, store.windows, [_PREVIEW_SPEC]).write_mosaic(_PREVIEW_SPEC.name)
        return RasterLayer(store.grid, tuple(map(BandSpec, _PREVIEW_SPEC.bands)), 0, path).read_overview(grid, range(3))

    def read_overview(self, grid: Grid, band_indices: Sequence[int]) -> np.ma.MaskedArray:
        """If the service can't compute it, every pixel is masked: only advice depends on it."""
        try:
            values = self._fetch_bands(self._select_bands(band_indices), len(band_indices), grid)
        except EarthEngineError as error:
            logger.warning("The advice omits the areas that are unlike any sample. %s", error)
            values = np.zeros((len(band_indices), *grid.shape), np.uint16)
        return np.ma.MaskedArray(values, values == 0)

    def _select_bands(self, band_indices: Sequence[int]) -> ee.Image:
        return ee.Image.cat(*(self.image.select([index]) for index in band_indices))  # indices may repeat

    def _fetch_bands(self, image: ee.Image, band_count: int, grid: Grid, tile_size: int = TILE_SIZE) -> np.ndarray:
        """Return uint16 (bands, rows, columns), with 0 where `image` is masked and outside the AOI."""
        download = Download.from_images([image], [RasterSpec("", [""] * band_count, "uint16", 0)])
        values, windows = np.zeros((band_count, *grid.shape), np.uint16), grid.split_windows(tile_size)
        for window, pixels in download.fetch_tiles(self.aoi_geometry, grid, windows, self.project.earthengine.requests):
            values[:, *window.toslices()] = pixels
        return values
