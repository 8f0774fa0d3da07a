"""The training, testing and classification stages."""

from collections.abc import Sequence
from pickle import PicklingError
from typing import Any
from uuid import uuid4

import numpy as np

from ..config.project import Project
from ..core.samples import Fold, SampleTable
from ..engines.base import Mapper, TrainingResult
from ..engines.local.mapper import LocalMapper
from ..evaluation.calibration_fit import compute_training_fractions, fit_calibration
from ..evaluation.sample_diagnostics import OVERVIEW_SIZE
from ..geo.aoi import list_aoi_windows
from ..io.cog import get_map_raster_specs
from ..io.tile_store import TileStore
from ..labels.sampling import Sampler
from ..labels.training_polygons import TrainingPolygons
from ..models.calibration import ConfidenceCalibration
from ..models.serialisation import decode_model, encode_model
from .composite_stage import CompositeStage
from .project_inputs import get_sampling_inputs
from .stage import Arrays


def get_estimator_key(project: Project) -> str | None:
    """Return a hash of `model.estimator`, or a new value each time if it can't be pickled."""
    if project.model.estimator is None:
        return None
    import joblib

    try:
        return joblib.hash(project.model.estimator)
    except (PicklingError, TypeError):
        return uuid4().hex


def get_training_inputs(project: Project, polygons: TrainingPolygons) -> object:
    """Return what training reads, besides the composite: no class name, code or colour, and no filter."""
    chip_inputs = project.model.is_chip_model and (project.chips.model_dump(), project.weights_source)
    return (
        get_sampling_inputs(project, polygons),
        project.model.model_dump(exclude={"majority", "min_mapping_unit"}),
        chip_inputs,
        get_estimator_key(project),
    )


def create_local_mapper(project: Project, stage: CompositeStage, polygons: TrainingPolygons) -> LocalMapper:
    stage.layers.plan_layers(stage.composite, stage.key)  # reports a bad layer before any download
    path, layers = stage.render_raster(), stage.open_model_layers(project.model)
    if not project.model.is_chip_model:
        return LocalMapper(project, stage.composite, path, layers)
    from ..engines.local.chip_mapper import ChipMapper

    directory = stage.derive_pixel_stage("chips", get_training_inputs(project, polygons)).make_checkpoint_directory()
    return ChipMapper(project, stage.composite, path, directory)


def read_composite_overview(mapper: Mapper) -> np.ma.MaskedArray:
    composite = mapper.composite
    return mapper.read_overview(composite.grid.limit_size(OVERVIEW_SIZE), range(len(composite.bands)))


class ModelStages:
    """Trains, tests and classifies with `mapper`, each only if its inputs have changed."""

    def __init__(
        self,
        stage: CompositeStage,
        mapper: Mapper,
        polygons: TrainingPolygons,
        samples: SampleTable,
        *sample_inputs: Any,
    ) -> None:
        """`sample_inputs` identifies the samples and their folds, if the composite and the polygons do not."""
        self.mapper, self.legend, self.samples, self.aoi = mapper, polygons.legend, samples, stage.aoi
        inputs = get_training_inputs(mapper.project, polygons), *sample_inputs
        self.training = stage.derive_pixel_stage("training", inputs, stage.layer_keys, isinstance(mapper, LocalMapper))
        self.testing = self.training.derive_stage("testing", mapper.filters, "as JSON")

    def train_models(self, folds: Sequence[Fold]) -> TrainingResult:
        if self.mapper.project.model.estimator is not None:  # most can't be stored without code
            return self.mapper.train_models(self.samples, folds, self.legend)

        def train_and_encode() -> tuple[Any, Arrays]:
            trained, arrays = self.mapper.train_models(self.samples, folds, self.legend), Arrays()
            models = [trained.model, *trained.fold_models]
            entries = [encode_model(model, arrays, f"{index}/") for index, model in enumerate(models)]
            return (entries, trained.details, trained.remote_state, trained.notes), arrays

        (entries, details, remote_state, notes), arrays = self.training.load_or_compute(train_and_encode)
        models: list[Any] = [decode_model(entry, arrays, f"{index}/") for index, entry in enumerate(entries)]
        trained = TrainingResult(models[0], details, models[1:], remote_state, notes)
        return trained.configure_models(self.legend, self.mapper.filters)

    def predict_folds(
        self, trained: TrainingResult, folds: Sequence[Fold]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return each fold's legend indices for its test set, and its raw confidence."""

        def predict_and_encode() -> tuple[Any, Arrays]:
            results = self.mapper.predict_folds(trained, self.samples, folds)
            return [[array.tolist() for array in arrays] for arrays in results], {}

        predictions, confidence = self.testing.load_or_compute(predict_and_encode)[0]
        return [np.array(indices, np.intp) for indices in predictions], list(map(np.array, confidence))

    def fit_calibration(
        self, folds: Sequence[Fold], predictions: list[np.ndarray], confidence: list[np.ndarray], sampler: Sampler
    ) -> ConfidenceCalibration:
        """Fit to `folds`, which are the first folds of `predict_folds`."""
        held_out = self.samples[np.concatenate([fold.test for fold in folds])]
        mapped, raw_percent = (np.concatenate(arrays[: len(folds)]) for arrays in (predictions, confidence))
        polygon_sizes = np.bincount(sampler.candidates.polygon_indices)  # limited to 16 × points_per_class
        settings = self.mapper.project.model  # a chip model is not refitted to all samples
        fractions = 1.0 if settings.is_chip_model else compute_training_fractions(self.samples, folds)
        return fit_calibration(
            held_out, mapped, raw_percent, polygon_sizes, len(self.legend), settings.model_name, fractions
        )

    def classify_composite(self, trained: TrainingResult) -> TileStore:
        grid = self.mapper.composite.grid
        tile_size = trained.model.choose_tile_size(max(self.mapper.project.compute.tile_size // 2, 16))
        windows = list_aoi_windows(grid, self.aoi, tile_size)
        inputs = self.mapper.filters, self.legend.codes.tolist(), trained.model.calibration
        stage = self.training.derive_stage("classification", *inputs)
        tiles = TileStore(stage.make_cache_directory(), grid, windows, get_map_raster_specs(self.legend))
        self.mapper.classify_tiles(trained, self.samples, self.legend, tiles)
        return tiles
