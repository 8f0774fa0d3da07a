"""The interfaces through which workflows access pixels, locally or in Earth Engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..config.project import Project
from ..core.bands import Bands
from ..core.legend import Legend
from ..core.samples import Fold, SampleTable
from ..errors import UnreadableFileError
from ..features.feature_set import FeatureSet
from ..geo.grid import Grid
from ..io.tile_store import TileStore
from ..labels.sampling import Sampler
from ..models.calibration import ConfidenceCalibration
from ..models.classifier import Classifier
from ..models.postprocessing import MapFilters
from ..sources.composite import Composite


@dataclass(frozen=True)
class TrainingResult:
    """The state that a `Mapper` needs to evaluate and apply its trained models."""

    model: Classifier
    details: dict[str, Any]  # out_of_bag_error and importance (by feature); leaves; a blend's members; curves
    fold_models: list[Classifier] = field(default_factory=list)  # empty if `model` itself is scored, or remote
    remote_state: dict[str, Any] = field(default_factory=dict)  # JSON, from a service that keeps no models
    notes: list[str] = field(default_factory=list)

    def attach_calibration(self, calibration: ConfidenceCalibration) -> "TrainingResult":
        """Return a copy whose map has calibrated confidence."""
        return replace(self, model=replace(self.model, calibration=calibration))

    def configure_models(self, legend: Legend, filters: MapFilters) -> "TrainingResult":
        """Return a copy whose models have the settings that training does not read."""
        fold_models = [replace(model, legend=legend, filters=filters) for model in self.fold_models]
        return replace(self, model=replace(self.model, legend=legend, filters=filters), fold_models=fold_models)


class Mapper(ABC):
    """Sampling, training and classification of one composite. No method depends on an earlier call."""

    def __init__(self, project: Project, composite: Composite, layer_bands: Bands = ()) -> None:
        self.project, self.composite = project, composite
        self.features = FeatureSet(composite.band_specs + layer_bands, project.model.feature_kinds)
        self.filters = MapFilters.from_settings(project.model, composite.grid.pixel_metres)

    def draw_samples(self, sampler: Sampler) -> SampleTable:
        return sampler.draw_samples(self.sample_pixels, len(self.composite.bands))

    @abstractmethod
    def sample_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return float32 (pixels, features), with NaN where there is no data."""

    @abstractmethod
    def train_models(self, samples: SampleTable, folds: Sequence[Fold], legend: Legend) -> TrainingResult:
        """Fit one model to the training set of each fold, and the final model."""

    @abstractmethod
    def predict_folds(
        self, training_result: TrainingResult, samples: SampleTable, folds: Sequence[Fold]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return each fold's legend indices for its test set, and its raw confidence."""

    @abstractmethod
    def classify_tiles(
        self, training_result: TrainingResult, samples: SampleTable, legend: Legend, store: TileStore
    ) -> None:
        """Write the missing tiles of `store`: class codes, then confidence."""

    @abstractmethod
    def read_overview(self, grid: Grid, band_indices: Sequence[int]) -> np.ma.MaskedArray:
        """Return the bands `band_indices` on `grid`, which is the composite's grid at a coarser resolution."""

    def read_preview(self, grid: Grid, store: TileStore) -> np.ma.MaskedArray:
        """Return an overview of the display bands for the report, after `classify_tiles` has filled `store`."""
        return self.read_overview(grid, self.composite.display_bands)


class Engine(Protocol):
    def list_input_files(self) -> list[Path]:
        """Return the local files that the composite is made from."""

    def get_cache_inputs(self) -> Any:
        """Return the composite's cache key inputs other than the settings and the AOI. Makes no request."""

    def validate_scenes(self) -> None:
        """Raise `ImageryError` if no scene is left, where `plan_composite` would first download masks."""

    def plan_composite(self, read_errors: Sequence[UnreadableFileError] = ()) -> Composite:
        """Find and validate the scenes, without compositing them. Those with a file in `read_errors` are left out."""

    def render_composite(self, composite: Composite, directory: Path) -> TileStore:
        """Write the tiles of a result of `plan_composite` to `directory`."""

    def create_mapper(self, composite: Composite, is_for_training: bool = True) -> Mapper | None:
        """Return an engine-specific mapper, or None if the work needs a local copy of the composite."""

    def describe_download(self, composite: Composite) -> list[str]:
        """Return notes on what a `LocalMapper` needs from a service that could otherwise train."""
