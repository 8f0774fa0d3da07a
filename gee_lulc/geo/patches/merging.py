"""Merge patches under a minimum area into their neighbours."""

from collections.abc import Iterable, Iterator

import numpy as np
from rasterio.windows import Window

from ..grid import Grid
from .labelling import Patches, label_patches


def merge_small_patches(
    strips: Iterable[np.ndarray], grid: Grid, nodata: int, min_hectares: float
) -> Iterator[np.ndarray]:
    """Yield the rows of `strips` again. Only a patch that borders no other remains under `min_hectares`.

    Rows are held back while a small patch in them may still grow, so the yielded strips have other heights.
    """
    top, codes = 0, np.full((1, grid.width + 2), nodata, np.uint16)  # its first row was already yielded
    for strip in strips:
        codes = np.vstack([codes, np.pad(strip, ((0, 0), (1, 1)), constant_values=nodata)])
        tile = grid.crop_window(Window(0, top, grid.width, len(codes) - 1))
        first_row_ids = np.append(0, np.cumsum(codes[0, 1:] != codes[0, :-1]))
        while True:
            patches = label_patches(codes, first_row_ids, tile)
            patches.hectares[patches.labels[0]] = np.inf  # these are large enough, or have no neighbour
            is_small = (patches.hectares < min_hectares) & (patches.codes != nodata)
            is_open = np.zeros_like(is_small)
            is_open[patches.labels[-1]] = top + tile.height < grid.height
            small_labels, neighbours, lengths = _measure_borders(patches, is_small, nodata)
            # Merging only into a larger patch rules out cycles. Of equal patches, the earlier one counts as larger.
            excess = patches.hectares[neighbours] - patches.hectares[small_labels]
            is_allowed = ~is_open[small_labels] & np.where(excess == 0, neighbours < small_labels, excess > 0)
            if not is_allowed.any():
                break
            targets = _choose_targets(small_labels[is_allowed], neighbours[is_allowed], lengths[is_allowed], patches)
            codes = patches.codes[targets].take(patches.labels)
        is_pending = is_small & is_open
        is_pending[small_labels] = True
        end = np.append(is_pending.take(patches.labels).any(axis=1), True).argmax()
        if end > 1:
            yield codes[1:end, 1:-1]
        top, codes = top + int(end) - 1, codes[end - 1 :]


def _measure_borders(patches: Patches, is_small: np.ndarray, nodata: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pair of a small patch and a neighbour, as two arrays, and the pixel edges that the pair shares."""
    labels, width, patch_count = patches.labels.ravel(), patches.labels.shape[1], len(is_small)
    pixels, pairs = np.flatnonzero(is_small.take(labels)), []
    for offset in (-width, -1, 1, width):
        pixels = pixels[pixels + offset < len(labels)]
        own, other = labels[pixels], labels[pixels + offset]
        is_border = (own != other) & (patches.codes[other] != nodata)
        pairs.append(own[is_border].astype(np.int64) * patch_count + other[is_border])
    keys, lengths = np.unique(np.concatenate(pairs), return_counts=True)
    return keys // patch_count, keys % patch_count, lengths


def _choose_targets(labels: np.ndarray, neighbours: np.ndarray, lengths: np.ndarray, patches: Patches) -> np.ndarray:
    """Return the patch that each one joins, by following the longest borders. The largest neighbour wins a tie."""
    order = np.lexsort((patches.hectares[neighbours], lengths, labels))
    best = order[np.append(np.diff(labels[order]) > 0, True)]
    targets = np.arange(len(patches.codes))
    targets[labels[best]] = neighbours[best]
    while (targets != targets[targets]).any():
        targets = targets[targets]
    return targets
