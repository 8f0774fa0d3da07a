"""Compare two class maps tile by tile, and remove the differences that are not change."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from ..core.layer import ResampledLayer
from ..geo.grid import Grid
from ..io.command_outputs import RUN_MAP_NAMES, get_confidence_path
from ..io.raster_layer import RasterLayer
from ..io.workspace import Workspace
from ..models.classifier import crop_margin
from ..models.postprocessing import NO_CLASS, mask_small_patches
from ..models.series.evidence import ChangeEvidence
from ..models.series.reconciliation import reconcile_classes
from ..sources.composite import Composite
from .class_raster import CODE_COUNT, ClassRaster, RasterBand
from .map_alignment import ClassMatch

_MIN_CONFIDENCE = 34  # percent; below it, the mapped class would be less probable than the alternative


@dataclass(frozen=True)
class ComparedMap:
    """A class map, and what the run that made it left beside it."""

    classes: ClassRaster
    confidence: RasterBand | None
    composite: Composite | None = None
    imagery: RasterLayer | None = None
    series_key: str | None = None  # equal for the maps that were reconciled together

    @classmethod
    def from_path(cls, path: str | Path) -> "ComparedMap":
        classes = ClassRaster(path)
        confidence_path, directory = get_confidence_path(classes.path), classes.path.resolve().parent
        confidence = RasterBand.from_path(confidence_path) if confidence_path.exists() else None
        record, imagery_path = Workspace(directory).record, directory / "composite.tif"
        if not (classes.path.name in RUN_MAP_NAMES and "composite" in record and imagery_path.exists()):
            return cls(classes, confidence)
        composite = Composite.from_run_record(record)
        return cls(classes, confidence, composite, composite.open_layer(imagery_path), record.get("series_key"))


class MapComparison:
    def __init__(self, maps: list[ComparedMap], match: ClassMatch, grid: Grid, min_patch_pixels: int) -> None:
        self.maps, self.grid, self.min_patch_pixels = maps, grid, min_patch_pixels
        self.is_one_series = maps[0].series_key is not None and maps[0].series_key == maps[1].series_key
        self.evidence = None if self.is_one_series else _open_evidence(maps, grid)
        # Lookup tables: from a code to the map's own legend index, and from that to the joint and the other map's.
        self._own_indices = np.full((2, CODE_COUNT), NO_CLASS, np.uint8)
        self._joint_indices, self._other_indices = np.full((2, 2, NO_CLASS + 1), NO_CLASS, np.uint8)
        joint_indices = match.before_indices, match.after_indices
        for side, (item, indices) in enumerate(zip(maps, joint_indices, strict=True)):
            self._own_indices[side, item.classes.area_table.legend.codes] = np.arange(len(indices))
            self._joint_indices[side, : len(indices)] = indices
            own, other = np.nonzero(indices[:, None] == joint_indices[1 - side])
            self._other_indices[side, own] = other

    def compare_window(self, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the raw and the final index in each map's own legend, as (2, rows, columns), and the lower confidence.

        An index is `NO_CLASS` where its map has no data.
        """
        margin = self.min_patch_pixels - 1
        tile = self.grid.crop_window(window).add_margin(margin)
        raw = np.array(
            [
                table.take(item.classes.read_codes(tile))
                for table, item in zip(self._own_indices, self.maps, strict=True)
            ]
        )
        confidence = np.array(
            [
                item.confidence.read_resampled(tile).filled(100)
                if item.confidence
                else np.full(tile.shape, 100, np.uint8)
                for item in self.maps
            ]
        )
        final = raw
        if self.evidence or margin:
            is_different = self._joint_indices[0].take(raw[0]) != self._joint_indices[1].take(raw[1])
            is_changed = is_different = is_different & (raw != NO_CLASS).all(axis=0)
            if self.evidence:
                is_changed = _confirm_changes(self.evidence, window, margin, is_different, confidence)
            if margin:
                is_changed = is_changed & ~mask_small_patches(np.where(is_changed, 0, NO_CLASS), self.min_patch_pixels)
            final = self._unify_classes(raw, is_different & ~is_changed)
        interior = np.s_[:, margin : margin + window.height, margin : margin + window.width]
        return raw[interior], final[interior], crop_margin(confidence.min(axis=0), margin)

    def _unify_classes(self, raw: np.ndarray, is_stable: np.ndarray) -> np.ndarray:
        """Give both dates one class where `is_stable`: the earlier map's, unless the later map lacks it."""
        as_after, as_before = self._other_indices[0].take(raw[0]), self._other_indices[1].take(raw[1])
        keeps_before = is_stable & (as_after != NO_CLASS)
        keeps_after = is_stable & ~keeps_before & (as_before != NO_CLASS)
        return np.array([np.where(keeps_after, as_before, raw[0]), np.where(keeps_before, as_after, raw[1])])


def _open_evidence(maps: list[ComparedMap], grid: Grid) -> ChangeEvidence | None:
    runs = [(item.imagery, item.composite) for item in maps if item.imagery and item.composite and item.confidence]
    if len(runs) < len(maps):
        return None
    metres = [max(composite.source_metres, composite.grid.pixel_metres) for _, composite in runs]
    evidence = ChangeEvidence([ResampledLayer.from_layer(imagery, grid) for imagery, _ in runs], metres)
    return evidence if evidence.get_model(0, 1) else None


def _confirm_changes(
    evidence: ChangeEvidence, window: Window, margin: int, is_different: np.ndarray, confidence: np.ndarray
) -> np.ndarray:
    """Return where a change of class is more probable than an error in either map."""
    log_ratios = evidence.compute_log_ratios(0, 1, *evidence.read_tiles(window, margin))[is_different]
    # Only the two mapped classes are candidates. A map gives the other's half of the probability that is left.
    mapped = confidence[:, is_different].clip(_MIN_CONFIDENCE, 100).astype(np.uint8)
    other = (100 - mapped) // 2
    classes, _ = reconcile_classes(np.array([[mapped[0], other[0]], [other[1], mapped[1]]]), lambda *_: log_ratios)
    is_changed = is_different.copy()
    is_changed[is_different] = classes[0] != classes[1]
    return is_changed
