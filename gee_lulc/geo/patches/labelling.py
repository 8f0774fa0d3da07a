"""Label the patches of a strip of rows, continuing those of the row above it."""

from typing import NamedTuple

import numpy as np
from numba import njit

from ..grid import Grid
from ..pixel_area import compute_area_factors


class Patches(NamedTuple):
    labels: np.ndarray  # of each pixel, numbered from 0 in scan order
    labels_by_id: np.ndarray  # of each id of the first row
    codes: np.ndarray  # of each patch
    hectares: np.ndarray  # of each patch, without the first row


def label_patches(codes: np.ndarray, first_row_ids: np.ndarray, grid: Grid) -> Patches:
    """Label `codes`, which covers `grid` with one more row above it and one more column on each side.

    Pixels of the first row that have equal `first_row_ids` are connected further up.
    """
    row_factors, column_factors = compute_area_factors(grid)
    return Patches(*_label_pixels(codes, first_row_ids, np.pad(row_factors, (1, 0)), np.pad(column_factors, 1)))


@njit(nogil=True, cache=True, inline="always")
def _find_root(parents: np.ndarray, label: int) -> int:
    while parents[label] != label:
        parents[label] = parents[parents[label]]
        label = parents[label]
    return label


@njit(nogil=True, cache=True)
def _label_pixels(
    codes: np.ndarray, first_row_ids: np.ndarray, row_factors: np.ndarray, column_factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    height, width = codes.shape
    labels, parents = np.empty(codes.shape, np.int32), np.empty(codes.size, np.int32)
    id_count = 0
    for column in range(width):
        labels[0, column], parents[column] = first_row_ids[column], column
        id_count = max(id_count, first_row_ids[column] + 1)
    label_count = id_count
    for row in range(1, height):
        label, upper_label = -1, -1
        for column in range(width):
            code = codes[row, column]
            if column and code != codes[row, column - 1]:
                label, upper_label = -1, -1
            if code == codes[row - 1, column] and labels[row - 1, column] != upper_label:
                upper_label = labels[row - 1, column]
                root = _find_root(parents, upper_label)
                if label >= 0:
                    root, child = min(root, label), max(root, label)
                    parents[child] = root
                label = root
            elif label < 0:
                parents[label_count] = label = label_count
                label_count += 1
            labels[row, column] = label
    patch_count = 0
    for label in range(label_count):  # a parent is lower than its child, so it is renumbered first
        if parents[label] == label:
            parents[label] = patch_count
            patch_count += 1
        else:
            parents[label] = parents[parents[label]]
    patch_codes, hectares = np.empty(patch_count, codes.dtype), np.zeros(patch_count)
    for row in range(height):
        for column in range(width):
            labels[row, column] = label = parents[labels[row, column]]
            patch_codes[label] = codes[row, column]
            hectares[label] += row_factors[row] * column_factors[column]
    return labels, parents[:id_count], patch_codes, hectares
