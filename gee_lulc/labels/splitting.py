"""The train/test split: grouped folds that hold out every spatial group, and score each sample once."""

import math
from dataclasses import dataclass

import numpy as np

from ..config.labels import TrainingSettings
from ..core.samples import Fold, SampleTable
from ..errors import VectorError
from .grouping import compute_group_means

_DEFAULT_BLOCKS_PER_AXIS = 5
_MIN_RETAINED_FRACTION = 0.25
_MAX_GROUP_FRACTION = 0.9


@dataclass(frozen=True)
class Split:
    folds: list[Fold]
    unit_ids: np.ndarray  # each sample's hold-out unit; confidence intervals resample these
    strata: np.ndarray
    divided_classes: list[int]  # classes whose test and training samples are adjacent, for lack of other groups
    buffered_count: int  # samples excluded from training in some fold, as their window overlaps a test sample's
    untrained_classes: list[int]  # classes that some fold tests although the buffer left it no training sample of them


def split_samples(
    samples: SampleTable,
    settings: TrainingSettings,
    pixel_metres: float,
    seed: int,
    radius: int = 0,
    max_fold_count: int | None = None,
) -> Split:
    """Split `samples` into folds as `settings.split` specifies.

    `radius` is the radius in pixels of the model's input neighbourhood. `max_fold_count` retains only the first folds.
    """
    units, divided = get_holdout_units(samples)
    strata = samples.class_indices
    if settings.split == "block":
        blocks = _assign_blocks(samples, settings.block_size and settings.block_size / pixel_metres)
        divided = [index for index in np.unique(strata).tolist() if np.ptp(blocks[strata == index]) == 0]
        is_single_block = np.isin(strata, divided)
        units = np.where(is_single_block, blocks.max() + 1 + units, blocks)
        strata = np.where(is_single_block, strata, -1)
    # A pixel split holds out single pixels, and has no buffer.
    fold_units, radius = (np.arange(len(samples)), 0) if settings.split == "pixel" else (units, radius)
    folds, buffered = make_buffered_folds(
        samples, fold_units, strata, settings.test_fraction, seed, radius, max_fold_count
    )
    if not folds:
        raise VectorError("Each class has a single pixel, so nothing can be tested. Draw more or larger polygons.")
    if not all(len(fold.train) for fold in buffered):
        raise VectorError(
            f"No training sample is left after excluding those within {2 * radius} pixels of a test sample, whose "
            "neighbourhood or chip they would overlap. Draw polygons further apart, "
            'or use a smaller chips.size or kind = "rf".'
        )
    pairs = list(zip(folds, buffered, strict=True))
    excluded = np.unique(
        np.concatenate([np.setdiff1d(fold.train, buffered_fold.train) for fold, buffered_fold in pairs])
    )
    untrained = [
        np.setdiff1d(samples.class_indices[fold.train], samples.class_indices[buffered_fold.train])
        for fold, buffered_fold in pairs
    ]
    return Split(buffered, units, strata, divided, len(excluded), np.unique(np.concatenate(untrained)).tolist())


def make_buffered_folds(
    samples: SampleTable,
    units: np.ndarray,
    strata: np.ndarray,
    fraction: float,
    seed: int,
    radius: int,
    max_fold_count: int | None = None,
) -> tuple[list[Fold], list[Fold]]:
    """Return folds of whole `units`, before and after `apply_spatial_buffer`.

    Units are held out at random. Where they are so dense that the buffer then excludes most of a class, they are held
    out in north-south or east-west strips if that retains more.
    """
    candidates = []
    for sort_key in (None, samples.rows, samples.columns):
        folds = make_group_folds(units, strata, fraction, seed, sort_key)[:max_fold_count]
        buffered = [apply_spatial_buffer(fold, samples, radius) for fold in folds]
        candidates.append((_compute_retained_fraction(samples.class_indices, folds, buffered), folds, buffered))
        if candidates[0][0] >= _MIN_RETAINED_FRACTION:
            break
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _compute_retained_fraction(classes: np.ndarray, folds: list[Fold], buffered: list[Fold]) -> float:
    """Return the lowest fraction of a class's training samples that the buffer retains in any fold."""
    fractions = (
        np.mean(np.isin(fold.train[classes[fold.train] == index], buffered_fold.train))
        for fold, buffered_fold in zip(folds, buffered, strict=True)
        if len(buffered_fold.train) < len(fold.train)
        for index in np.unique(classes[fold.train])
    )
    return float(min(fractions, default=1))


def make_pixel_fold(samples: SampleTable, fraction: float, seed: int) -> Fold:
    """Return one random split of the pixels, stratified by class, as most published work uses."""
    return make_group_folds(np.arange(len(samples)), samples.class_indices, fraction, seed)[0]


def make_inner_folds(samples: SampleTable, seed: int, radius: int = 0) -> list[Fold]:
    """Return grouped folds of the training `samples`, for selecting hyperparameters without the test set."""
    folds = make_buffered_folds(samples, get_holdout_units(samples)[0], samples.class_indices, 1 / 3, seed, radius)[1]
    return [fold for fold in folds if len(np.unique(samples.class_indices[fold.train])) > 1]


def apply_spatial_buffer(fold: Fold, samples: SampleTable, radius: int) -> Fold:
    """Exclude the training samples whose square window of this `radius` overlaps that of a held-out sample."""
    if not radius:
        return fold
    radius *= 2
    stride = samples.columns.max() + 2 * radius + 1
    flat_indices = samples.rows * stride + samples.columns
    held_out, starts = np.sort(np.delete(flat_indices, fold.train)), flat_indices[fold.train] - radius
    is_near = np.zeros(len(starts), bool)
    for row in range(-radius, radius + 1):  # is any held-out pixel in this row of the square?
        is_near |= np.searchsorted(held_out, starts + row * stride) < np.searchsorted(
            held_out, starts + row * stride + 2 * radius + 1
        )
    return Fold(fold.train[~is_near], fold.test)


def get_holdout_units(samples: SampleTable) -> tuple[np.ndarray, list[int]]:
    """Return each sample's hold-out unit (its spatial group), and the classes whose largest group was bisected.

    A group with nearly all samples of its class is bisected along its longer axis, because the class would otherwise
    have no training samples when that group is held out.
    """
    units, divided = samples.group_ids.copy(), []
    for class_index in np.unique(samples.class_indices):
        sizes = np.bincount(samples.group_ids[samples.class_indices == class_index])
        if sizes.max() > _MAX_GROUP_FRACTION * sizes.sum():
            indices = np.flatnonzero((samples.class_indices == class_index) & (samples.group_ids == sizes.argmax()))
            rows, cols = samples.rows[indices], samples.columns[indices]
            order = np.lexsort((cols, rows) if np.ptp(rows) >= np.ptp(cols) else (rows, cols))
            units[indices[order[len(indices) // 2 :]]] = units.max() + 1
            divided.append(int(class_index))
    return units, divided


def make_group_folds(
    units: np.ndarray, strata: np.ndarray, fraction: float, seed: int, sort_key: np.ndarray | None = None
) -> list[Fold]:
    """Return folds that each hold out `fraction` (at least one) of every stratum's units, until all are tested.

    Units are held out in random order, or in order of their mean `sort_key`.
    """
    unit_ranks, unit_counts, held_out_counts = np.zeros((3, len(units)), np.int64)
    for stratum in np.unique(strata):
        stratum_mask = strata == stratum
        unique_units, inverse = np.unique(units[stratum_mask], return_inverse=True)
        unit_count = len(unique_units)
        ranks = np.random.default_rng([seed, int(stratum) + 1]).permutation(unit_count)
        if sort_key is not None:
            ranks = np.argsort(np.lexsort((ranks, compute_group_means(inverse, sort_key[stratum_mask])[:, 0])))
        unit_ranks[stratum_mask] = ranks[inverse]
        unit_counts[stratum_mask], held_out_counts[stratum_mask] = (
            unit_count,
            min(unit_count - 1, max(1, math.floor(fraction * unit_count + 0.5))),
        )
    test_fold_indices = np.where(held_out_counts > 0, unit_ranks // np.maximum(held_out_counts, 1), -1)
    return [
        Fold(
            np.flatnonzero((unit_ranks - fold_index * held_out_counts) % unit_counts >= held_out_counts),
            np.flatnonzero(test_fold_indices == fold_index),
        )
        for fold_index in range(test_fold_indices.max() + 1)
    ]


def _assign_blocks(samples: SampleTable, block_size: float | None) -> np.ndarray:
    """Return the id of the square block that contains the centroid of each sample's group, so no group is divided."""
    _, group_indices = np.unique(samples.group_ids, return_inverse=True)
    block_size = block_size or (max(np.ptp(samples.rows), np.ptp(samples.columns)) + 1) / _DEFAULT_BLOCKS_PER_AXIS
    centroids = compute_group_means(
        group_indices, samples.rows - samples.rows.min(), samples.columns - samples.columns.min()
    )
    return np.unique(centroids // block_size, axis=0, return_inverse=True)[1].ravel()[group_indices]
