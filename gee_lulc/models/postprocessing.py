"""Optional majority and sieve filters for a class map. Both have a bounded radius, so tiling changes no result."""

import math
from dataclasses import dataclass

import numpy as np

from ..config.model import ModelSettings
from ..errors import ProjectError

MAX_PATCH_PIXELS = 400
NO_CLASS = 255


@dataclass(frozen=True)
class MapFilters:
    majority_size: int = 1  # window width, in pixels
    min_patch_pixels: int = 1  # patches are 8-connected

    @classmethod
    def from_settings(cls, settings: ModelSettings, pixel_metres: float) -> "MapFilters":
        return cls(
            settings.majority, count_patch_pixels(settings.min_mapping_unit, pixel_metres, "model.min_mapping_unit")
        )

    @property
    def margin_pixels(self) -> int:
        """The maximum distance, in pixels, at which one input pixel affects another's result."""
        return self.majority_size // 2 + self.min_patch_pixels - 1 + self._dilation_count

    @property
    def _dilation_count(self) -> int:
        return math.isqrt(self.min_patch_pixels - 1)

    def apply_filters(self, classes: np.ndarray, valid: np.ndarray) -> np.ndarray:
        classes = np.where(valid, classes, NO_CLASS).astype(np.uint8)
        if self.majority_size > 1:
            classes = np.where(valid, _apply_majority_filter(classes, self.majority_size), classes)
        if self.min_patch_pixels > 1:
            sieved = np.where(mask_small_patches(classes, self.min_patch_pixels), NO_CLASS, classes)
            for _ in range(self._dilation_count):  # dilate the retained patches into the removed ones
                sieved = np.where(valid & (sieved == NO_CLASS), _apply_majority_filter(sieved, 3), sieved)
            classes = np.where(sieved == NO_CLASS, classes, sieved)
        return classes


def count_patch_pixels(hectares: float, pixel_metres: float, key: str) -> int:
    """Return the pixel count of a minimum mapping unit. `key` names the setting."""
    pixel_count = max(1, math.ceil(round(hectares * 1e4 / pixel_metres**2, 1)))
    if pixel_count > MAX_PATCH_PIXELS:
        raise ProjectError(
            f"{key} is in hectares, and {hectares:g} is {pixel_count:,} pixels. "
            f"The limit is {MAX_PATCH_PIXELS} pixels: give a smaller unit, or make the map at a coarser resolution."
        )
    return pixel_count


def _apply_majority_filter(classes: np.ndarray, window_size: int) -> np.ndarray:
    """Return the most frequent class in each `window_size` square. A tie favours the centre pixel's class."""
    from scipy.ndimage import correlate1d

    majority_classes, max_scores = np.full_like(classes, NO_CLASS), np.zeros(classes.shape, np.uint16)
    for class_index in np.setdiff1d(classes, [NO_CLASS]):
        class_mask = (classes == class_index).astype(np.uint16)
        row_sums = correlate1d(class_mask, np.ones(window_size), axis=1, mode="constant")
        scores = 2 * correlate1d(row_sums, np.ones(window_size), axis=0, mode="constant") + class_mask
        majority_classes[scores > max_scores] = class_index
        np.maximum(max_scores, scores, out=max_scores)
    return majority_classes


def mask_small_patches(classes: np.ndarray, min_pixel_count: int) -> np.ndarray:
    """Return a mask of the pixels in 8-connected patches of fewer than `min_pixel_count` pixels."""
    from scipy.ndimage import label

    is_small = np.zeros(classes.shape, bool)
    for class_index in np.setdiff1d(classes, [NO_CLASS]):
        patch_labels, _ = label(classes == class_index, np.ones((3, 3)))
        is_small |= (np.bincount(patch_labels.ravel()) < min_pixel_count)[patch_labels] & (patch_labels > 0)
    return is_small
