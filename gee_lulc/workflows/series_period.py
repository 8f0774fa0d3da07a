"""One period of a series: its samples, its models and its class probabilities, each reused until its inputs change."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from .._utils.files import is_cache_file_intact, write_cache_file
from .._utils.formatting import format_list
from .._utils.hashing import compute_cache_key
from .._utils.progress import track_progress
from ..core.bands import BandSpec
from ..core.samples import Fold, SampleTable
from ..engines.base import TrainingResult
from ..engines.local.mapper import LocalMapper
from ..errors import VectorError
from ..geo.aoi import list_aoi_windows
from ..io.cog import CONFIDENCE_NODATA
from ..io.raster_layer import RasterLayer, create_layer_file
from ..io.tile_store import RasterSpec
from ..labels.splitting import Split
from ..labels.training_polygons import TrainingPolygons
from ..models.classifier import Classifier
from ..models.pixel.held_out import predict_held_out_percentages
from .composite_stage import CompositeStage
from .model_stages import ModelStages

_MIN_CLASS_SAMPLES = 10


class SeriesPeriod:
    def __init__(
        self,
        name: str,
        stage: CompositeStage,
        mapper: LocalMapper,
        polygons: TrainingPolygons,
        samples: SampleTable,
        split: Split,
        is_stable: np.ndarray,
    ) -> None:
        """`samples` are the series' own, with this period's values, and `split` is theirs."""
        self.name, self.stage, self.mapper, self.legend = name, stage, mapper, polygons.legend
        is_clear = np.isfinite(samples.values).any(axis=1)
        self.is_used = is_clear & is_stable
        self.samples, self.split = samples[self.is_used], _select_samples(split, self.is_used)
        self.sample_counts = {
            key: np.bincount(samples.class_indices[mask], minlength=len(self.legend)).tolist()
            for key, mask in (("used", self.is_used), ("changed", is_clear & ~is_stable), ("no_data", ~is_clear))
        }
        self._validate_samples()
        indices = [
            self.samples.rows,
            self.samples.columns,
            self.samples.group_ids,
            *(fold.train for fold in self.split.folds),
        ]
        self.model_stages = ModelStages(
            stage, mapper, polygons, self.samples, compute_cache_key([array.tolist() for array in indices])
        )
        trained = self.load_models()
        # Held-out probabilities, also where the label does not apply, as they bear on the other periods' classes.
        self.percentages = np.full((len(self.legend), len(samples)), CONFIDENCE_NODATA, np.uint8)
        tested = {
            index: rows for index, fold in enumerate(split.folds) if (rows := fold.test[is_clear[fold.test]]).size
        }
        models, subsets = [trained.fold_models[index] for index in tested], [samples[rows] for rows in tested.values()]
        results = predict_held_out_percentages(models, mapper.layer, subsets)
        self.percentages[:, np.concatenate(list(tested.values()))] = np.hstack(results)
        self.probabilities = self._load_or_predict(trained.model)

    @property
    def unsampled_classes(self) -> list[int]:
        """The classes that have lost so many samples that its model can't map them."""
        used, counts = np.array(self.sample_counts["used"]), np.sum(list(self.sample_counts.values()), axis=0)
        return np.flatnonzero(used < np.minimum(_MIN_CLASS_SAMPLES, counts / 2)).tolist()

    def load_models(self) -> TrainingResult:
        """Train, or read the cache. The models are not retained, as those of 40 periods would fill the memory."""
        return self.model_stages.train_models(self.split.folds)

    def predict_probabilities(self, model: Classifier, windows: Sequence[Window], path: Path) -> None:
        """Write the class probabilities of `windows` to `path`, in percent."""
        layer, compute = self.mapper.layer, self.stage.project.compute
        tiles = model.predict_percentage_windows(layer, windows, compute.thread_count, compute.scheduler)
        spec = RasterSpec("probabilities", list(map(str, range(len(self.legend)))), "uint8", CONFIDENCE_NODATA)
        with create_layer_file(path, layer.grid, spec) as target:
            for window, percentages in track_progress(tiles, f"Classifying {self.name}", len(windows)):
                target.write(percentages, window=window)

    def open_probabilities(self, path: Path) -> RasterLayer:
        bands = tuple(BandSpec(str(index)) for index in range(len(self.legend)))
        return RasterLayer(self.mapper.layer.grid, bands, CONFIDENCE_NODATA, path)

    def _load_or_predict(self, model: Classifier) -> RasterLayer:
        path = self.model_stages.training.derive_stage("probabilities").make_cache_directory() / "probabilities.tif"
        if not is_cache_file_intact(path):
            windows = list_aoi_windows(self.mapper.layer.grid, self.stage.aoi, model.choose_tile_size())
            with write_cache_file(path) as temporary_path:
                self.predict_probabilities(model, windows, temporary_path)
        return self.open_probabilities(path)

    def _validate_samples(self) -> None:
        names = [
            map_class.name for map_class, count in zip(self.legend, self.sample_counts["used"], strict=True) if count
        ]
        if len(names) < 2 or not all(len(fold.train) for fold in self.split.folds):
            changed_count, missing_count = (sum(self.sample_counts[key]) for key in ("changed", "no_data"))
            raise VectorError(
                f"Too few samples are left to train and test a model: {len(self.samples):,}, of "
                f"{format_list(names) or 'no class'}. {missing_count:,} lie under cloud or outside its imagery, and "
                f"{changed_count:,} on ground that changed. Draw polygons on ground that is clear and the same in "
                "every period, or widen the period's dates."
            )


def _select_samples(split: Split, is_selected: np.ndarray) -> Split:
    """Return the split of the selected samples, each of which keeps its role in each fold."""
    new_indices = np.cumsum(is_selected) - 1
    folds = [
        Fold(*(new_indices[indices[is_selected[indices]]] for indices in (fold.train, fold.test)))
        for fold in split.folds
    ]
    return replace(split, folds=folds, unit_ids=split.unit_ids[is_selected], strata=split.strata[is_selected])
