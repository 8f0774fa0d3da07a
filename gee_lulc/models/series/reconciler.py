"""Map all periods of a series together, from each period's class probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from rasterio.windows import Window

from ...core.layer import Layer
from ...io.cog import CONFIDENCE_NODATA
from ..postprocessing import MapFilters
from .evidence import ChangeEvidence, Tile
from .reconciliation import LogRatios, impute_unsampled_classes, reconcile_classes

_MAX_TILE_VALUES = 100_000_000  # a smaller tile decodes more blocks for its margin


@dataclass(frozen=True)
class Reconciler:
    evidence: ChangeEvidence
    filters: MapFilters
    flicker_spans: np.ndarray | None  # for `reconcile_classes`
    training_period: int
    unsampled_classes: list[list[int]]  # of each period

    def choose_tile_size(self, class_count: int) -> int:
        size, band_count = 512, sum(len(bands) + class_count for bands in self.evidence.bands)
        while size**2 * band_count > _MAX_TILE_VALUES:
            size //= 2
        return size

    def predict_window(self, window: Window, probabilities: Sequence[Layer]) -> tuple[np.ndarray, np.ndarray]:
        """Return the class indices, and the raw confidence or `CONFIDENCE_NODATA`, as (periods, rows, columns)."""
        margin, tiles = self.filters.margin_pixels, self.evidence.read_tiles(window, self.filters.margin_pixels)
        padded = (next(layer.read_padded_windows([window], margin)) for layer in probabilities)
        percentages = np.array([np.where(valid, values, np.uint8(CONFIDENCE_NODATA)) for values, valid in padded])
        results = self._reconcile_classes(
            percentages.reshape(*percentages.shape[:2], -1),
            lambda first, second: self.evidence.compute_log_ratios(first, second, tiles[first], tiles[second]),
        )
        classes, confidence = (array.reshape(-1, *percentages.shape[2:]) for array in results)
        if margin:
            classes = np.array(list(map(self.filters.apply_filters, classes, confidence != CONFIDENCE_NODATA)))
        interior = np.s_[:, margin : margin + window.height, margin : margin + window.width]
        return classes[interior], confidence[interior]

    def predict_points(
        self, rows: np.ndarray, columns: np.ndarray, percentages: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what `predict_window` gives at these pixels with no filter, for (periods, classes, pixels)."""
        evidence = self.evidence

        @cache
        def read_tile(period: int) -> Tile:
            return evidence.read_point_tiles(rows, columns, period)

        def get_log_ratios(first: int, second: int) -> np.ndarray:
            return evidence.select_points(
                evidence.compute_log_ratios(first, second, read_tile(first), read_tile(second))
            )

        return self._reconcile_classes(percentages.copy(), get_log_ratios)

    def _reconcile_classes(self, percentages: np.ndarray, get_log_ratios: LogRatios) -> tuple[np.ndarray, np.ndarray]:
        for period, class_indices in enumerate(self.unsampled_classes):
            if class_indices:
                log_ratios = get_log_ratios(*sorted((period, self.training_period))).ravel()
                impute_unsampled_classes(
                    percentages[period], percentages[self.training_period], class_indices, log_ratios
                )
        return reconcile_classes(percentages, get_log_ratios, self.flicker_spans)
