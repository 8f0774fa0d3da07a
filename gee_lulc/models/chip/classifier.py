"""A trained chip model, which classifies chips, and maps an image with a sliding window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._utils.formatting import format_list
from ...errors import ModelError
from ...io.cog import CONFIDENCE_NODATA
from ..classifier import Classifier, crop_margin
from ..estimators.base import Estimator, apply_softmax, select_top_class, to_percent
from . import texture
from .preprocessing import ChipPreprocessing, fill_gaps, filter_images, resize_image
from .recipes import Recipe

if TYPE_CHECKING:
    from .keras.network import Network

_TARGET_TILE_SIZE = 384  # pixels: large enough to amortise the margin, small enough to bound activation memory
_BATCH_VALUES = 1 << 22
_MIN_PROBABILITY_MARGIN = 0.1  # (top − second) / (top + second) below which bfloat16 rounding may change the class
_FILTER_RADIUS = 5


@dataclass(frozen=True)
class Branch:
    recipe: Recipe
    arrays: Sequence[np.ndarray]  # the network's weights
    head: Estimator | None  # None if the network's last layer outputs the class logits


@dataclass(frozen=True, eq=False, repr=False)
class ChipClassifier(Classifier):
    preprocessing: ChipPreprocessing
    stride: int
    branches: tuple[Branch, ...]
    _networks: dict[tuple[int, str, bool], "Network"] = field(default_factory=dict)

    def predict(self, chips: np.ndarray) -> np.ndarray:
        """Classify chips.

        Args:
            chips: Shape (chip_count, rows, columns, band_count), in the units of the training images and the order of
                `bands`. Chips are resized to the training size.

        Returns:
            Class codes of shape (chip_count,).

        Raises:
            ModelError: If `chips` is empty, is not four-dimensional, or has the wrong band count.
        """
        return self.legend.codes[self.predict_proba(chips).argmax(axis=1)]

    def predict_proba(self, chips: np.ndarray) -> np.ndarray:
        """Estimate the class probabilities of chips.

        Args:
            chips: Shape (chip_count, rows, columns, band_count), as for `predict`.

        Returns:
            Probabilities of shape (chip_count, class_count), in the order of `classes_`.

        Raises:
            ModelError: If `chips` is empty, is not four-dimensional, or has the wrong band count.
        """
        if np.ndim(chips) != 4 or not len(chips) or np.shape(chips)[3] != len(self.bands):
            raise ModelError(
                f"The model takes an array of (chips, rows, columns, {len(self.bands)}), with the bands "
                f"{format_list(self.bands, 40)}, but was given {np.shape(chips)}. A whole image goes to predict_image."
            )
        probabilities = self._predict_selected_chips(chips, np.arange(len(chips)), exact=False)
        second_probability, top_probability = np.sort(probabilities, axis=1)[:, -2:].T
        is_low_precision = self.branches[0].head is None and self.get_network(0).stack.precision != "float32"
        if (
            is_low_precision
            and (
                ambiguous_indices := np.flatnonzero(
                    top_probability - second_probability
                    < _MIN_PROBABILITY_MARGIN * (top_probability + second_probability)
                )
            ).size
        ):
            probabilities[ambiguous_indices] = self._predict_selected_chips(chips, ambiguous_indices, exact=True)
        return probabilities

    @property
    def tile_size(self) -> int:
        """A multiple of `stride`, because window centres are measured from each tile's corner."""
        return self.stride * max(1, _TARGET_TILE_SIZE // self.stride)

    @property
    def radius(self) -> int:
        networks = filter(None, map(self._get_sliding_network, range(len(self.branches))))
        padding_pixels = max(
            (-(-network.stack.padding_pixels // network.zoom_factor) for network in networks), default=0
        )
        return self.stride + (self.preprocessing.size + 1) // 2 + padding_pixels + _FILTER_RADIUS

    def predict_class_indices(
        self, image: np.ndarray, valid: np.ndarray, required: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return select_top_class(self._compute_map_probabilities(image, valid, required))

    def predict_percentages(self, image: np.ndarray, valid: np.ndarray) -> np.ndarray:
        inner_valid = crop_margin(valid, self.radius)
        percentages = to_percent(self._compute_map_probabilities(image, valid, inner_valid))
        return np.where(inner_valid, percentages, np.uint8(CONFIDENCE_NODATA))

    def _compute_map_probabilities(self, image: np.ndarray, valid: np.ndarray, required: np.ndarray) -> np.ndarray:
        """Classify a window centred on every `stride`th pixel, and interpolate the probabilities bilinearly."""
        tile_offsets = [np.arange(length) - self.filters.margin_pixels for length in required.shape]
        first_cells = [offsets[0] // self.stride for offsets in tile_offsets]
        grid_rows, grid_columns = (
            offsets / self.stride - first_cell for offsets, first_cell in zip(tile_offsets, first_cells, strict=True)
        )
        required_cells = np.zeros((int(grid_rows[-1]) + 2, int(grid_columns[-1]) + 2), bool)
        rows, columns = np.nonzero(required)
        for row_step, column_step in np.ndindex(2, 2):
            required_cells[grid_rows[rows].astype(int) + row_step, grid_columns[columns].astype(int) + column_step] = (
                True
            )
        probabilities = np.zeros((len(self.legend), *required_cells.shape), np.float32)
        if required_cells.any():
            corner_offset = self.margin_pixels - self.preprocessing.size // 2
            tops, lefts = (
                (cell + first_cell) * self.stride + corner_offset
                for cell, first_cell in zip(np.nonzero(required_cells), first_cells, strict=True)
            )
            filled_image = fill_gaps(np.moveaxis(image, 0, -1), valid)
            probabilities[:, required_cells] = self._sum_branch_probabilities(
                self._predict_branch_windows, filled_image, tops, lefts
            ).T
        return _interpolate_axis(_interpolate_axis(probabilities, grid_rows, 1), grid_columns, 2)

    def has_valid_arrays(self) -> bool:
        preprocessing, band_count = self.preprocessing, len(self.bands)
        has_valid_bands = len(preprocessing.means) == len(preprocessing.standard_deviations) == band_count and all(
            0 <= band < band_count for band in preprocessing.rgb_indices
        )
        if not (has_valid_bands and self.branches and 1 <= self.stride <= 1024):
            return False
        blank_chip = np.zeros((1, preprocessing.size, preprocessing.size, band_count), np.float32)
        output_sizes = [
            self._compute_outputs(branch_index, blank_chip).shape[1] for branch_index in range(len(self.branches))
        ]
        return all(
            branch.head.has_valid_arrays(output_size, len(self.legend))
            if branch.head
            else output_size == len(self.legend)
            for branch, output_size in zip(self.branches, output_sizes, strict=True)
        )

    def get_network(self, branch_index: int, exact: bool = False, sliding: bool = False) -> "Network":
        """Return a branch's network, whose `model` attribute is a `keras.Model`.

        Args:
            branch_index: An index into `branches`. The branch must have a network.
            exact: Compute in float32, even if the CPU supports bfloat16.
            sliding: Pad with zeros instead of edge values, for application to a complete image.

        Returns:
            The network with its trained weights, cached for later calls.
        """
        from .keras.backend import get_fast_precision
        from .keras.network import Network

        key = branch_index, "float32" if exact else get_fast_precision(), self.preprocessing.is_centred and not sliding
        if key not in self._networks:
            branch = self.branches[branch_index]
            self._networks[key] = Network(branch.recipe, self.preprocessing, len(self.legend), *key[1:], branch.arrays)
        return self._networks[key]

    def _predict_selected_chips(self, chips: np.ndarray, indices: np.ndarray, exact: bool) -> np.ndarray:
        batch_size = 2 ** (_BATCH_VALUES // np.size(chips[0])).bit_length()  # a power of 2, to fill network batches
        batches = (
            np.stack(
                [resize_image(chips[index], self.preprocessing.size) for index in indices[start : start + batch_size]]
            )
            for start in range(0, len(indices), batch_size)
        )
        return np.concatenate(
            [self._sum_branch_probabilities(self._predict_branch_chips, batch, exact) for batch in batches]
        )

    def _sum_branch_probabilities(self, predict_branch: Callable[..., np.ndarray], *arguments: object) -> np.ndarray:
        return np.sum([predict_branch(branch_index, *arguments) for branch_index in range(len(self.branches))], axis=0)

    def _get_sliding_network(self, branch_index: int) -> "Network | None":
        network = (
            self.get_network(branch_index, sliding=True) if self.branches[branch_index].recipe.is_network else None
        )
        return network if network and network.zoom_factor else None

    def _predict_branch_windows(
        self, branch_index: int, image: np.ndarray, tops: np.ndarray, lefts: np.ndarray
    ) -> np.ndarray:
        if network := self._get_sliding_network(branch_index):
            return self._compute_weighted_probabilities(
                branch_index,
                network.compute_window_outputs(filter_images(image[None], network.recipe.filter)[0], tops, lefts),
            )
        windows = sliding_window_view(image, (self.preprocessing.size,) * 2, (0, 1)).transpose(0, 1, 3, 4, 2)
        batch_size = max(1, _BATCH_VALUES // windows[0, 0].size)
        batches = (
            windows[tops[start : start + batch_size], lefts[start : start + batch_size]]
            for start in range(0, len(tops), batch_size)
        )
        return np.concatenate([self._predict_branch_chips(branch_index, batch) for batch in batches])

    def _predict_branch_chips(self, branch_index: int, chips: np.ndarray, exact: bool = False) -> np.ndarray:
        return self._compute_weighted_probabilities(branch_index, self._compute_outputs(branch_index, chips, exact))

    def _compute_outputs(self, branch_index: int, chips: np.ndarray, exact: bool = False) -> np.ndarray:
        recipe = self.branches[branch_index].recipe
        return compute_branch_outputs(
            recipe, self.preprocessing, self.get_network(branch_index, exact) if recipe.is_network else None, chips
        )

    def _compute_weighted_probabilities(self, branch_index: int, outputs: np.ndarray) -> np.ndarray:
        branch = self.branches[branch_index]
        return branch.recipe.share * (branch.head.predict_proba(outputs) if branch.head else apply_softmax(outputs.T).T)


def compute_branch_outputs(
    recipe: Recipe, preprocessing: ChipPreprocessing, network: "Network | None", chips: np.ndarray
) -> np.ndarray:
    """Return the features or logits that a branch's body computes for `chips`, shape (chip_count, output_size)."""
    chips = filter_images(chips, recipe.filter)
    if network is None:
        return texture.compute_texture_features(recipe.body, preprocessing.to_rgb(chips), recipe.image_size)
    return np.mean(
        [network.compute_outputs(np.rot90(chips, rotation, (1, 2))) for rotation in range(recipe.turns)], axis=0
    )


def _interpolate_axis(values: np.ndarray, coordinates: np.ndarray, axis: int) -> np.ndarray:
    lower_indices = coordinates.astype(int)
    fractions = (coordinates - lower_indices).astype(np.float32).reshape(-1, *[1] * (values.ndim - 1 - axis))
    return values.take(lower_indices, axis) * (1 - fractions) + values.take(lower_indices + 1, axis) * fractions
