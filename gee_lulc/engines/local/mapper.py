"""Sample, train and classify on this machine, from a composite on disk."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ..._utils.parallel import run_tasks
from ..._utils.progress import track_progress
from ...config.model import ModelSettings
from ...config.project import Project
from ...core.bands import BandSpec
from ...core.layer import Layer, StackedLayer
from ...core.legend import Legend
from ...core.samples import Fold, SampleTable
from ...features.gap_augmentation import add_gap_samples, has_unsampled_gaps
from ...geo.grid import Grid
from ...io.raster_layer import RasterLayer
from ...io.tile_store import TileStore
from ...models.pixel.classifier import PixelClassifier
from ...models.pixel.held_out import predict_held_out
from ...sources.composite import Composite
from ..base import Mapper, TrainingResult

_UNSAMPLED_GAPS_NOTE = (
    "Part of the area has fewer clear dates than the polygons, so the model was also trained on simulated gaps. "
    "The map is less reliable there: see clear_count.tif, and draw polygons in that part too."
)


class LocalMapper(Mapper):
    def __init__(self, project: Project, composite: Composite, path: Path, layers: Sequence[Layer] = ()) -> None:
        super().__init__(project, composite, tuple(band for layer in layers for band in layer.bands))
        self.composite_layer = composite.open_layer(path)
        self._count_layer = RasterLayer(composite.grid, (BandSpec("clear_count"),), None, path.with_stem("clear_count"))
        self.layer = StackedLayer.from_layers([self.composite_layer, *layers]) if layers else self.composite_layer

    def sample_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.features.sample_layer(self.layer, rows, columns)

    def train_models(self, samples: SampleTable, folds: Sequence[Fold], legend: Legend) -> TrainingResult:
        subsets = [samples, *(samples[fold.train] for fold in folds)]
        return self.fit_subsets(subsets, self.project.model, legend).configure_models(legend, self.filters)

    def fit_subsets(
        self, subsets: Sequence[SampleTable], settings: ModelSettings, legend: Legend, is_preview: bool = False
    ) -> TrainingResult:
        """Fit the final model to `subsets[0]`, and a fold model to each other subset, with no filters.

        If `is_preview`, there is no progress bar and no report details.
        """
        from ...models.pixel.layer_training import EstimatorFitter, fit_estimator  # scikit-learn is slow to import

        fitter = EstimatorFitter(settings, self.features, len(legend), self.project.seed)
        training_sets: Iterable[SampleTable] = subsets
        notes = []
        if settings.model_name == "auto" and self.features.series and has_unsampled_gaps(self._count_layer, subsets[0]):
            training_sets = (add_gap_samples(subset, self.features, self.project.seed) for subset in subsets)
            notes.append(_UNSAMPLED_GAPS_NOTE)
        jobs = ((index, (fitter, subset, index == 0 and not is_preview)) for index, subset in enumerate(training_sets))
        results = run_tasks(fit_estimator, jobs, self.project.compute.thread_count)
        fits = dict(results if is_preview else track_progress(results, "Training", len(subsets)))
        model, *fold_models = (
            PixelClassifier.from_estimator(
                settings.model_name, fits[index].estimator, legend, self.features, self.layer.grid, subset
            )
            for index, subset in enumerate(subsets)
        )
        return TrainingResult(model, fits[0].details, list(fold_models), notes=notes)

    def predict_folds(
        self, training_result: TrainingResult, samples: SampleTable, folds: Sequence[Fold]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        models = training_result.fold_models or [training_result.model]
        results = predict_held_out(models, self.layer, [samples[fold.test] for fold in folds])
        return [result[0] for result in results], [result[1] for result in results]

    def classify_tiles(
        self, training_result: TrainingResult, samples: SampleTable, legend: Legend, store: TileStore
    ) -> None:
        missing_windows, compute = store.list_missing_windows(), self.project.compute
        store.write_tiles(
            training_result.model.predict_windows(self.layer, missing_windows, compute.thread_count, compute.scheduler),
            "Classifying",
            len(missing_windows),
        )

    def read_overview(self, grid: Grid, band_indices: Sequence[int]) -> np.ma.MaskedArray:
        return self.composite_layer.read_overview(grid, band_indices)
