"""The independent test set, `training.test_polygons`: its classes in the training legend, and its pixels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely

from .._utils.formatting import format_count, format_list
from ..config.labels import ClassSettings, TrainingSettings
from ..core.layer import Layer
from ..core.samples import SampleTable
from ..errors import VectorError
from ..geo.aoi import Aoi
from .legend_builder import build_legend
from .sampling import Sampler
from .training_polygons import TrainingPolygons, read_labelled_shapes

if TYPE_CHECKING:
    import geopandas as gpd

_POINTS_PER_CLASS = 100_000  # `Sampler` then takes every pixel of a polygon, up to 1.6 million
_UNKNOWN_CLASS_REASON = "its class is not in the training set"
_MAX_LISTED_POLYGONS = 10


def build_test_polygons(
    files: dict[Path, dict[str, "gpd.GeoDataFrame"]],
    training: TrainingSettings,
    class_settings: Sequence[ClassSettings],
    training_polygons: TrainingPolygons,
) -> TrainingPolygons:
    """Return the shapes of `files` with the legend of `training_polygons`. Those of other classes are in `unused`."""
    subject, legend = f"training.test_polygons: {format_list(path.name for path in files)}", training_polygons.legend
    if not any(files.values()):
        raise VectorError(f"{subject} has no features. Give labelled polygons, or remove the key.")
    test = read_labelled_shapes(files, training.class_field, class_settings, training_polygons.code_names)
    # A legend of both sets identifies their classes by the same rules as for two training files.
    try:
        labels = [*training_polygons.labels, *test.labels]
        joint_legend, joint_indices = build_legend(labels, class_settings, test.code_names)
    except VectorError as error:
        raise VectorError(f"{subject}: {error}") from None
    training_indices, test_indices = np.split(joint_indices, [len(training_polygons.labels)])
    legend_indices = np.full(len(joint_legend), -1)
    legend_indices[training_indices] = training_polygons.class_indices
    if not np.array_equal(legend_indices[training_indices], training_polygons.class_indices):
        raise VectorError(f"{subject} pairs codes and names differently from [[classes]]. Use the same pairs in both.")
    class_indices = legend_indices[test_indices]
    is_known = class_indices >= 0
    unknown_records = [
        {"polygon": test.names[index], "class": joint_legend[test_indices[index]].name, "reason": _UNKNOWN_CLASS_REASON}
        for index in np.flatnonzero(~is_known)
    ]
    if not is_known.any():
        raise VectorError(
            f"{subject} has no class of the training set. It has {_list_classes(unknown_records) or 'no labels'}, and "
            f"the training set has {format_list(entry.name for entry in legend)}. Use the same labels in both, or pair "
            "each code with its name in [[classes]]."
        )
    names = [test.names[index] for index in np.flatnonzero(is_known)]
    return TrainingPolygons(
        test.shapes[is_known], test.crs, class_indices[is_known], names, legend, test.unused + unknown_records,
        test.sources, test.notes, test.feature_ids[is_known],
    )  # fmt: skip


class IndependentSampler(Sampler):
    """Every pixel of the test polygons that is in no training polygon. The constructor reads no imagery."""

    role = "test"

    def __init__(self, polygons: TrainingPolygons, training: Sampler, aoi: Aoi | None, seed: int) -> None:
        super().__init__(polygons, training.grid, aoi, _POINTS_PER_CLASS, seed)
        self._exclusion_warnings: list[str] = []
        is_overlapping = self._mask_training_pixels(training)
        self.overlap_count = int(is_overlapping.sum())
        self._exclude_candidates(is_overlapping, "in training polygons")

    def read_mapped_samples(self, classification: Layer) -> tuple[SampleTable, np.ndarray]:
        """Return the candidates that have a class in `classification`, and the legend index of that class."""
        legend, codes = self.polygons.legend, np.empty(len(self.candidates), self.polygons.legend.dtype)
        for indices, patches, _ in classification.read_patches(self.candidates.rows, self.candidates.columns, 1):
            codes[indices] = patches.ravel()
        is_unmapped = codes == legend.nodata
        self._exclude_candidates(is_unmapped, "unmapped")
        # With constant spectra, only isolated clusters are merged.
        group_ids = self._merge_clusters(self.candidates, np.zeros((len(self.candidates), 1)))
        return replace(self.candidates, group_ids=group_ids), np.searchsorted(legend.codes, codes[~is_unmapped])

    def make_warnings(self) -> list[str]:
        """Return a warning for each kind of class, polygon and pixel that is not scored."""
        legend, unused, warnings = self.polygons.legend, self.unused, []
        if unknown_records := [record for record in unused if record["reason"] == _UNKNOWN_CLASS_REASON]:
            warnings.append(
                f"The test set has {_list_classes(unknown_records)}, which the training set lacks. The map can't be "
                "correct there, and the test accuracy omits those errors. Check the labels, or add training polygons."
            )
        if absent_names := [legend[i].name for i in np.setdiff1d(range(len(legend)), self.candidates.class_indices)]:
            warnings.append(
                f"The test set has no usable pixel of {format_list(absent_names)}, so the test accuracy does not "
                "measure how much of it the map finds. Add test polygons of every class."
            )
        for reason in dict.fromkeys(record["reason"] for record in unused):
            names = [record["polygon"] for record in unused if record["reason"] == reason]
            warnings.append(
                f"{format_count(len(names), 'test polygon')} not scored ({reason}): "
                f"{format_list(names, _MAX_LISTED_POLYGONS)}."
            )
        return warnings + self._exclusion_warnings

    def get_notes(self) -> list[str]:
        return [f"Test set: {note}" for note in self.polygons.notes + self.notes]

    def _mask_training_pixels(self, training: Sampler) -> np.ndarray:
        """Return which candidates have their centre in a training polygon, or are the pixel of a training point."""
        candidates, width = self.candidates, self.grid.width
        is_overlapping = np.isin(
            candidates.rows * width + candidates.columns, training.candidates.rows * width + training.candidates.columns
        )
        # The candidates of `training` are only a subset of the pixels of its large polygons.
        shapes = training._shapes[np.isfinite(shapely.bounds(training._shapes)).all(axis=1)]
        polygon_indices = np.unique(candidates.polygon_indices)
        nearby_indices = polygon_indices[shapely.STRtree(shapes).query(self._shapes[polygon_indices])[0]]
        indices = np.flatnonzero(np.isin(candidates.polygon_indices, nearby_indices))
        centres = shapely.points(
            *self.grid.compute_pixel_centres(candidates.rows[indices], candidates.columns[indices])
        )
        is_overlapping[indices[shapely.STRtree(centres).query(shapes, "contains")[1]]] = True
        return is_overlapping

    def _exclude_candidates(self, is_excluded: np.ndarray, state: str) -> None:
        """Remove the candidates that `is_excluded` marks, and record that they are `state`, such as "unmapped"."""
        if not is_excluded.any():
            return
        polygon_indices = self.candidates.polygon_indices
        names = [self.polygons.names[index] for index in np.unique(polygon_indices[is_excluded])]
        self._exclusion_warnings.append(
            f"{format_count(int(is_excluded.sum()), 'test pixel')} not scored ({state}), in "
            f"{format_list(names, _MAX_LISTED_POLYGONS)}."
        )
        self._record_unused_polygons(polygon_indices, polygon_indices[~is_excluded], f"its pixels are {state}")
        self.candidates = self.candidates[~is_excluded]
        self._validate_class_count(self.candidates)

    def _validate_class_count(self, samples: SampleTable) -> None:
        """Unlike a training set, a test set may have a single class."""
        if not len(samples):
            records = [f"{record['polygon']} ({record['reason']})" for record in self.unused]
            raise VectorError(
                f"training.test_polygons has no pixel to score: {format_list(records, 5)}. Give polygons on clear "
                "ground inside the area, apart from those of training.polygons."
            )


def _list_classes(records: list[dict[str, str]]) -> str:
    return format_list(dict.fromkeys(repr(record["class"]) for record in records))
