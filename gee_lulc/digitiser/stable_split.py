"""Keep the samples and folds of unedited polygons fixed, so that a score changes only because of an edit.

A run reshuffles a class's folds whenever its polygon count changes. The first split here equals a run's.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import shapely

from ..config.labels import TrainingSettings
from ..core.samples import Fold, SampleTable
from ..evaluation.class_warnings import MIN_POLYGON_COUNT
from ..labels.sampling import Sampler
from ..labels.splitting import Split, apply_spatial_buffer

Assignment = tuple[int, int]  # the fold that tests a sample, or -1, and a bit mask of the folds that hold it out


def get_pixel_ids(samples: SampleTable) -> np.ndarray:
    return samples.rows.astype(np.int64) << 32 | samples.columns


class StableSplitter:
    """Remembers deleted polygons too, so that Undo restores the previous scores."""

    def __init__(self) -> None:
        self._sampled_ids: dict[bytes, np.ndarray] = {}  # pixel ids, by the polygon's WKB
        self._assignments: dict[int, Assignment] = {}  # by pixel id, so a reshaped or relabelled polygon keeps its fold
        self._initial_ids = np.empty(0, np.int64)
        self._fold_count = 0

    def select_samples(
        self, sampler: Sampler, run_samples: SampleTable, read_values: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> SampleTable:
        """Return `run_samples`, with the earlier samples of each known polygon in place of its current ones."""
        candidates, classes = sampler.candidates, sampler.polygons.class_indices
        keys = shapely.to_wkb(sampler.polygons.shapes)
        # The first polygons of a class are not fixed, because each would keep up to all of `points_per_class`.
        sampled_indices = np.unique(run_samples.polygon_indices)
        is_fixed = np.bincount(classes[sampled_indices], minlength=classes.max() + 1)[classes] >= MIN_POLYGON_COUNT
        is_known = is_fixed & [key in self._sampled_ids for key in keys]
        run_ids = get_pixel_ids(run_samples)
        for index in sampled_indices[(is_fixed & ~is_known)[sampled_indices]]:
            self._sampled_ids[keys[index]] = run_ids[run_samples.polygon_indices == index]
        selected_ids = [
            run_ids[~is_known[run_samples.polygon_indices]],
            *(self._sampled_ids[key] for key in keys[is_known]),
        ]
        samples = candidates[np.isin(get_pixel_ids(candidates), np.concatenate(selected_ids))]
        group_ids = np.arange(len(keys))
        for table in (samples, run_samples):
            group_ids[table.polygon_indices] = table.group_ids
        return replace(
            samples, group_ids=group_ids[samples.polygon_indices], values=read_values(samples.rows, samples.columns)
        )

    def assign_folds(self, samples: SampleTable, run_split: Split, settings: TrainingSettings, radius: int) -> Split:
        """Return `run_split` of `samples`, with each known sample in its earlier fold. `radius` is the buffer's."""
        pixel_ids, is_pixel_split = get_pixel_ids(samples), settings.split == "pixel"
        radius = 0 if is_pixel_split else radius
        is_divided = np.isin(samples.class_indices, run_split.divided_classes)
        if not self._fold_count:
            self._fold_count = max(len(run_split.folds), math.ceil(1 / settings.test_fraction))
            self._initial_ids = pixel_ids
            assignments = _read_assignments(run_split, radius, samples)
            self._store_assignments(pixel_ids[~is_divided], assignments[~is_divided])
            return run_split
        units = np.arange(len(samples)) if is_pixel_split else run_split.unit_ids
        assignments = np.array([self._assignments.get(pixel_id, (-1, 0)) for pixel_id in pixel_ids.tolist()])
        is_stored = assignments[:, 1] > 0
        for class_index in np.unique(samples.class_indices):
            in_class = samples.class_indices == class_index
            # If one fold held out a whole class, its model would lack that class.
            if is_divided[in_class].any() or np.bitwise_and.reduce(assignments[in_class, 1]):
                assignments[in_class], is_stored[in_class] = (-1, 0), False
        is_added = ~is_stored | ~np.isin(pixel_ids, self._initial_ids)
        order = np.argsort(units, kind="stable")
        unit_indices = np.split(order, np.flatnonzero(np.diff(units[order])) + 1)
        fold_sizes = Counter((run_split.strata[indices[0]], assignments[indices[0], 0]) for indices in unit_indices)
        for indices in (indices for indices in unit_indices if is_added[indices].any()):
            if is_stored[indices].any():  # a unit is never divided, even if an edit has joined two
                stored_indices = indices[is_stored[indices]]
                assignments[indices] = assignments[stored_indices[is_added[stored_indices].argmin()]]
            else:
                stratum = run_split.strata[indices[0]]
                fold_index = int(np.argmin([fold_sizes[stratum, index] for index in range(self._fold_count)]))
                fold_sizes[stratum, fold_index] += 1
                assignments[indices] = fold_index, 1 << fold_index
        self._store_assignments(pixel_ids[~is_stored & ~is_divided], assignments[~is_stored & ~is_divided])
        folds = [
            Fold(np.flatnonzero(~assignments[:, 1] >> index & 1), np.flatnonzero(assignments[:, 0] == index))
            for index in np.unique(assignments[assignments[:, 0] >= 0, 0])
        ]
        buffered = [apply_spatial_buffer(fold, samples, radius) for fold in folds]
        if not all(len(fold.train) for fold in buffered):
            return run_split
        all_classes = np.unique(samples.class_indices)
        untrained = [np.setdiff1d(all_classes, samples.class_indices[fold.train]) for fold in buffered]
        return replace(run_split, folds=buffered, untrained_classes=np.unique(np.concatenate(untrained)).tolist())

    def _store_assignments(self, pixel_ids: np.ndarray, assignments: np.ndarray) -> None:
        self._assignments.update(zip(pixel_ids.tolist(), map(tuple, assignments.tolist()), strict=True))


def _read_assignments(split: Split, radius: int, samples: SampleTable) -> np.ndarray:
    """Return each sample's `Assignment` in `split`, whose folds were buffered with `radius`."""
    assignments = np.tile([-1, 0], (len(samples), 1))
    for index, fold in enumerate(split.folds):
        assignments[fold.test, 0] = index
        is_excluded = np.isin(np.arange(len(samples)), fold.train, invert=True)
        # A stratum's last fold wraps around to units that were tested earlier. Other exclusions are the buffer's.
        is_repeated = assignments[:, 0] >= 0
        is_repeated &= ~np.isin(split.unit_ids, split.unit_ids[fold.train]) if radius else is_excluded
        assignments[(assignments[:, 0] == index) | is_repeated, 1] |= 1 << index
    return assignments
