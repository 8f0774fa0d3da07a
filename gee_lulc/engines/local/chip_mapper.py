"""Train a chip model on a composite, and map with it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...config.project import Project
from ...core.legend import Legend
from ...core.samples import Fold, SampleTable
from ...labels.splitting import apply_spatial_buffer, make_group_folds
from ...models.chip.dataset import ChipDataset, cache_array, select_chip_bands
from ...models.chip.image_directory import HOLDOUT_FRACTION
from ...models.chip.preprocessing import fill_gaps
from ...models.chip.recipes import RECIPES
from ...models.chip.training import fit_chips
from ...sources.composite import Composite
from ..base import TrainingResult
from .mapper import LocalMapper


class ChipMapper(LocalMapper):
    def __init__(self, project: Project, composite: Composite, path: Path, checkpoint_directory: Path) -> None:
        super().__init__(project, composite, path)
        self.checkpoint_directory, self.chip_size = checkpoint_directory, project.chips.size
        bands = select_chip_bands(self.layer.bands, project.chips.bands)
        self.chip_bands = tuple(replace(band, layer="") for band in bands)  # a network needs every band

    def read_chips(self, samples: SampleTable) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each sample's index, its chip as (bands, rows, columns) and its valid mask, in block order."""
        for indices, patches, valid in self.layer.read_patches(
            samples.rows, samples.columns, self.chip_size, self.chip_bands, 1
        ):
            yield indices[0], np.ascontiguousarray(patches[:, 0]), valid[0]

    def read_filled_chips(self, samples: SampleTable) -> Iterator[np.ndarray]:
        """Yield chips as a model takes them: (1, rows, columns, bands), with no gaps."""
        return (fill_gaps(np.moveaxis(chip, 0, -1), valid)[None] for _, chip, valid in self.read_chips(samples))

    def train_models(self, samples: SampleTable, folds: Sequence[Fold], legend: Legend) -> TrainingResult:
        """Train on `folds[0]` only. The evaluated model is also the final model."""
        project, directory = self.project, self.checkpoint_directory
        order = np.concatenate(list(self.layer.group_pixels(samples.rows, samples.columns).values()))
        images = cache_array(directory / "chips.npy", len(samples), lambda: self.read_filled_chips(samples))
        chips = ChipDataset(
            images, samples.class_indices[order], legend, self.chip_bands, self.layer.grid.pixel_metres, True
        )
        train, validation = (np.argsort(order)[indices] for indices in self._split_validation(samples, folds[0]))
        model, details = fit_chips(
            chips, train, validation, directory,
            settings=project.model, chip_settings=project.chips, weights=project.weights_source, seed=project.seed,
        )  # fmt: skip
        return TrainingResult(model, details)

    def _split_validation(self, samples: SampleTable, fold: Fold) -> tuple[np.ndarray, np.ndarray]:
        """Return training and validation indices. Polygons are scarce, so only early stopping reserves any."""
        train = samples[fold.train]
        stops_early = any(recipe.patience for recipe in RECIPES[self.project.model.kind])
        if stops_early and (
            inner_folds := make_group_folds(train.group_ids, train.class_indices, HOLDOUT_FRACTION, self.project.seed)
        ):
            buffered = apply_spatial_buffer(inner_folds[0], train, self.chip_size // 2)
            if set(train.class_indices[buffered.train]) == set(train.class_indices):
                return fold.train[buffered.train], fold.train[buffered.test]
        return fold.train, fold.train[:0]
