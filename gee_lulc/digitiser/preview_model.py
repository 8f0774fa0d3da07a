"""Compute the preview: samples, split, accuracy and diagnostics as in a run, and the classification of a view."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import shapely
from affine import Affine
from PIL import Image
from rasterio.windows import Window

from ..config.model import ModelSettings
from ..config.project import Project
from ..core.legend import Legend
from ..core.samples import Fold, SampleTable, rank_round_robin
from ..engines.base import TrainingResult
from ..engines.local.mapper import LocalMapper
from ..errors import VectorError
from ..evaluation.holdout import assess_holdout
from ..evaluation.sample_diagnostics import SampleDiagnostics
from ..features.boundary_augmentation import add_boundary_samples
from ..geo.aoi import rasterise_geometry
from ..geo.grid import LONLAT, Grid
from ..labels.sampling import Sampler
from ..labels.splitting import Split
from ..labels.training_polygons import TrainingPolygons
from ..models.pixel.classifier import PixelClassifier
from ..reporting.map_images import TRANSPARENT_INDEX, to_data_url
from ..workflows.project_inputs import make_sampler, make_split
from .composite_view import Imagery, View
from .stable_blend import BlendWeightCache
from .stable_split import StableSplitter, get_pixel_ids

QUICK_TREE_COUNT = 12
QUICK_SAMPLE_COUNT = 150  # training samples per class; the test set is not subsampled
_MAX_FULL_RESOLUTION_PIXELS = 700_000  # a larger view is subsampled on a regular grid
_USUAL_FEATURE_COUNT = 40  # with more, as from layers, proportionally fewer pixels are classified
_SUBSAMPLED_PIXEL_COUNT = 250_000
_MAX_VIEW_PIXELS = 40_000_000
_SPECTRUM_GRID_SIZE = 24
_MAX_CACHED_PIXELS = 200_000
_OUTSIDE_REASON = "it lies outside"
_UNFLAGGED_REASONS = ("its class already had", _OUTSIDE_REASON)  # a polygon that is unused for these is valid


@dataclass(frozen=True, eq=False)
class Assessment:
    polygons: TrainingPolygons
    samples: SampleTable
    split: Split
    model: PixelClassifier
    quick_predictions: np.ndarray  # each sample's held-out class index from LDA, or -1 if no fold tests it
    predictions: np.ndarray  # those that `accuracy` scores
    accuracy: dict[str, Any]
    flags: dict[str, str]  # warning messages by shape key
    outside_count: int  # polygons outside the AOI or the imagery
    basis: Literal["quick", "estimate", "full"]  # an estimate is a "full" assessment, updated by the quick model


class PreviewMapper(LocalMapper):
    """Caches sampled pixels, so that an edit reads only new ones. A chip model is replaced by `auto`."""

    def __init__(self, project: Project, imagery: Imagery, previous: "PreviewMapper | None" = None) -> None:
        settings = ModelSettings() if project.model.is_chip_model else project.model
        super().__init__(
            project.model_copy(update={"model": settings}), imagery.composite, imagery.path, imagery.layers
        )
        self.imagery, self.grid = imagery, imagery.grid
        self._pixel_cache = np.empty(0, np.int64), np.empty((0, len(self.features.names)), np.float32)
        self._cache_lock = threading.Lock()
        self.splitter: StableSplitter = StableSplitter()
        self._blend_weights: BlendWeightCache = BlendWeightCache()
        self._view_cache: tuple[Window, Grid, np.ndarray, np.ndarray] | None = None
        if previous and previous.imagery is imagery and previous.features == self.features:
            self._pixel_cache, self._view_cache = previous._pixel_cache, previous._view_cache
            if _get_split_settings(previous.project) == _get_split_settings(project):
                self.splitter, self._blend_weights = previous.splitter, previous._blend_weights

    def sample_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        requested_ids = rows * self.grid.width + columns
        with self._cache_lock:
            ids, values = self._pixel_cache
            if len(ids) > _MAX_CACHED_PIXELS:
                ids, values = ids[is_requested := np.isin(ids, requested_ids)], values[is_requested]
            if (missing_ids := np.setdiff1d(requested_ids, ids)).size:
                insert_indices = np.searchsorted(ids, missing_ids)
                missing_values = super().sample_pixels(*np.divmod(missing_ids, self.grid.width))
                ids, values = self._pixel_cache = (
                    np.insert(ids, insert_indices, missing_ids),
                    np.insert(values, insert_indices, missing_values, axis=0),
                )
        return values[np.searchsorted(ids, requested_ids)]

    def assess_polygons(self, polygons: TrainingPolygons, reference: Assessment | None = None) -> Assessment:
        """Train a small forest for the overlay, and score LDA, which unlike a small forest has little random error.

        `reference` is an earlier result of `score_full_model`. Its predictions are retained for the samples whose LDA
        prediction has not changed since, so that the metrics stay comparable with it.
        """
        project, legend = self.project, polygons.legend
        sampler = make_sampler(project, polygons, self.grid, self.imagery.aoi)
        samples = self.splitter.select_samples(sampler, self.draw_samples(sampler), self.sample_pixels)
        run_split = make_split(project, samples, self.grid, [project.model])
        split = self.splitter.assign_folds(samples, run_split, project.training, self.features.radius)
        model = self.fit_quick_model(samples, legend)
        quick_predictions = np.full(len(samples), -1)
        for fold in split.folds:
            fold_model = self.fit_model(samples[fold.train], ModelSettings(kind="lda"), legend)
            quick_predictions[fold.test] = fold_model.estimator.predict(samples.values[fold.test])
        predictions = (
            _update_predictions(reference, samples, quick_predictions, legend) if reference else quick_predictions
        )
        return Assessment(
            polygons,
            samples,
            split,
            model,
            quick_predictions,
            predictions,
            assess_holdout(samples, split, [predictions[fold.test] for fold in split.folds], legend, project.seed),
            self._flag_polygons(sampler, samples),
            sum(entry["reason"].startswith(_OUTSIDE_REASON) for entry in sampler.unused),
            "estimate" if reference else "quick",
        )

    def score_full_model(
        self, assessment: Assessment, is_cancelled: Callable[[], bool] = lambda: False
    ) -> Assessment | None:
        """Return `assessment` for the project's model, or None if `is_cancelled` returns True between two fits."""
        samples, split, legend = assessment.samples, assessment.split, assessment.polygons.legend
        models = []
        for fold in (Fold(np.arange(len(samples)), np.arange(0)), *split.folds):
            if is_cancelled():
                return None
            model = self.fit_model(training := samples[fold.train], self.project.model, legend)
            estimator = self._blend_weights.apply_weights(model.estimator, training, samples[fold.test])
            models.append(replace(model, estimator=estimator))
        trained = TrainingResult(models[0], {}, list(models[1:])).configure_models(legend, self.filters)
        fold_predictions, predictions = self.predict_folds(trained, samples, split.folds)[0], np.full(len(samples), -1)
        predictions[np.concatenate([fold.test for fold in split.folds])] = np.concatenate(fold_predictions)
        accuracy = assess_holdout(samples, split, fold_predictions, legend, self.project.seed)
        assert isinstance(trained.model, PixelClassifier)
        return replace(assessment, model=trained.model, predictions=predictions, accuracy=accuracy, basis="full")

    def suggest_label_patches(self, assessment: Assessment, count: int) -> list[dict[str, Any]]:
        """Return up to `count` patches, as `labels suggest` does."""
        from ..evaluation.active_learning import suggest_patches  # scikit-learn is slow to import

        return suggest_patches(
            self.layer, self.composite, assessment.samples, assessment.polygons, count, self.project.seed
        )

    def sample_spectra(self, geometry: shapely.Geometry) -> np.ndarray | None:
        """Return (pixels, features) for some valid pixels in `geometry`, or None if it is outside the AOI."""
        shape = shapely.make_valid(self.grid.reproject_geometry(geometry, LONLAT))
        if not np.isfinite(shape.bounds).all():
            return None
        shape = shape.intersection(self.imagery.aoi_geometry).intersection(self.grid.footprint)
        if shape.is_empty:
            return None
        sample_grid = self.grid.cover_bounds(shape.bounds).limit_size(_SPECTRUM_GRID_SIZE)
        coordinates = sample_grid.compute_pixel_centres(*np.nonzero(rasterise_geometry(shape, sample_grid)))
        if not coordinates[0].size:  # it is smaller than a pixel
            coordinates = tuple(shapely.get_coordinates(shape.representative_point()).T)
        cols, rows = np.floor(~self.grid.transform @ coordinates).astype(np.int64)
        values = self.sample_pixels(rows.clip(0, self.grid.height - 1), cols.clip(0, self.grid.width - 1))
        return values[np.isfinite(values).any(axis=1)]

    def find_pixel(self, point: shapely.Point) -> tuple[int, int] | None:
        """Return the row and column of `point`, which is in degrees, or None if it is outside the AOI."""
        point = self.grid.reproject_geometry(point, LONLAT)
        if not (self.imagery.aoi_geometry.intersects(point) and self.grid.footprint.contains(point)):
            return None
        column, row = ~self.grid.transform @ (point.x, point.y)
        return int(row), int(column)

    def predict_pixel(self, model: PixelClassifier, row: int, column: int) -> np.ndarray:
        """Return each class's probability at a pixel in percent, before any map filter."""
        ((image, valid),) = self.layer.read_padded_windows([Window(column, row, 1, 1)], model.radius)
        return model.predict_percentages(image, valid)[:, 0, 0]

    def render_overlay(self, model: PixelClassifier, view: View, legend: Legend) -> tuple[str | None, str]:
        """Return the classification of `view` as a data URL, and a note if it is subsampled or omitted."""
        if (window := self.imagery.get_window(view)) is None:
            return None, ""
        if window.width * window.height > _MAX_VIEW_PIXELS:
            return None, "Zoom in to see the classification."
        step, (grid, stack, valid) = self._get_sampling_step(window), self.compute_window_features(window)
        if step == 1 and (model.filters.margin_pixels or model.is_smoothed):
            ((_, (codes, _)),) = model.predict_windows(self.layer, [window])
            class_indices = np.searchsorted(model.legend.codes, codes)
        else:
            class_indices = model.estimator.predict_top_class(stack, with_confidence=False)[0]
        class_indices[~valid] = TRANSPARENT_INDEX
        colours_by_name = {map_class.name: map_class.rgb for map_class in legend}
        colours = [colours_by_name.get(map_class.name, map_class.rgb) for map_class in model.legend]
        note = f"Zoomed out: the overlay shows one pixel in {step * step}." if step > 1 else ""
        return render_indexed_image(class_indices, colours, grid, view), note

    def get_view_window(self, view: View) -> Window:
        window = self.imagery.get_window(view)
        if window is None or window.width * window.height > _MAX_VIEW_PIXELS:
            raise VectorError("The view is outside the imagery, or too large to search. Zoom in on the imagery.")
        return window

    def compute_window_features(self, window: Window) -> tuple[Grid, np.ndarray, np.ndarray]:
        """Return the grid, the features and the mask of valid pixels in the AOI. A large `window` is subsampled."""
        if (cache := self._view_cache) is None or cache[0] != window:
            grid, step = self.grid.crop_window(window), self._get_sampling_step(window)
            if step == 1:
                ((image, valid),) = self.layer.read_padded_windows([window], margin := self.features.radius)
                values, valid = (
                    self.features.compute_features(image, valid),
                    valid[margin:, margin:][: grid.height, : grid.width],
                )
            else:
                (top, bottom), (left, right) = window.toranges()
                rows, cols = np.mgrid[top:bottom:step, left:right:step]
                centres = (rows + step // 2).clip(max=bottom - 1), (cols + step // 2).clip(max=right - 1)
                values = super().sample_pixels(*(axis.ravel() for axis in centres)).T.reshape(-1, *rows.shape)
                valid = np.isfinite(values).any(axis=0)
                values = np.where(valid, values, 0).copy(order="C")
                grid = Grid(grid.crs, grid.transform @ Affine.scale(step), rows.shape[1], rows.shape[0])
            valid = valid & rasterise_geometry(self.imagery.aoi_geometry, grid)
            cache = self._view_cache = window, grid, values, valid
        return cache[1:]

    def _get_sampling_step(self, window: Window) -> int:
        pixel_count = window.width * window.height * max(1, len(self.features.specs) / _USUAL_FEATURE_COUNT)
        if pixel_count <= _MAX_FULL_RESOLUTION_PIXELS:
            return 1
        return math.ceil((pixel_count / _SUBSAMPLED_PIXEL_COUNT) ** 0.5)

    def fit_quick_model(self, samples: SampleTable, legend: Legend) -> PixelClassifier:
        subset = add_boundary_samples(_subsample_classes(samples), self.features, self.project.seed)
        return self.fit_model(subset, ModelSettings(kind="rf", trees=QUICK_TREE_COUNT), legend)

    def fit_model(self, samples: SampleTable, settings: ModelSettings, legend: Legend) -> PixelClassifier:
        model = self.fit_subsets([samples], settings, legend, is_preview=True).model
        assert isinstance(model, PixelClassifier)
        return model

    def _flag_polygons(self, sampler: Sampler, samples: SampleTable) -> dict[str, str]:
        polygons = sampler.polygons
        flags = {
            entry["polygon"]: f"It gives no samples, as {entry['reason']}."
            for entry in sampler.unused
            if not entry["reason"].startswith(_UNFLAGGED_REASONS)
        }
        for index, predicted_index, fraction in SampleDiagnostics(
            samples, polygons, self.composite
        ).find_suspect_polygons():
            name = polygons.legend[predicted_index].name
            flags[polygons.names[index]] = (
                f"{fraction:.0%} of it looks like {name}: it may be mixed. Redraw it on pure ground."
                if fraction < 0.8
                else f"It looks like {name}: it may be mislabelled. Check it."
            )
        return flags


def _subsample_classes(samples: SampleTable) -> SampleTable:
    """Return at most `QUICK_SAMPLE_COUNT` samples of each class."""
    return samples[rank_round_robin(samples) < QUICK_SAMPLE_COUNT]


def render_indexed_image(indices: np.ndarray, colours: list[tuple[int, ...]], grid: Grid, view: View) -> str:
    """Return `view` as a data URL. Each pixel of `grid` has an index into `colours`, or `TRANSPARENT_INDEX`."""
    image = Image.fromarray(view.reproject_bands(indices.astype(np.uint8)[None], grid, TRANSPARENT_INDEX)[0])
    image.putpalette(b"".join(map(bytes, colours)).ljust(768, b"\0"))
    image.info["transparency"] = TRANSPARENT_INDEX
    return to_data_url(image)


def _get_split_settings(project: Project) -> object:
    return project.seed, project.model, project.training.model_dump(exclude={"polygons", "class_field"})


def _update_predictions(
    reference: Assessment, samples: SampleTable, quick_predictions: np.ndarray, legend: Legend
) -> np.ndarray:
    """Return `quick_predictions`, with the prediction of `reference` for each pixel where they have not changed."""
    indices_by_name = {map_class.name: index for index, map_class in enumerate(legend)}
    class_indices = np.array([*(indices_by_name.get(entry.name, -1) for entry in reference.polygons.legend), -1])
    _, indices, old_indices = np.intersect1d(
        get_pixel_ids(samples), get_pixel_ids(reference.samples), return_indices=True
    )
    old_predictions, predictions = class_indices[reference.predictions[old_indices]], quick_predictions.copy()
    is_retained = class_indices[reference.quick_predictions[old_indices]] == quick_predictions[indices]
    is_retained &= (old_predictions >= 0) & (quick_predictions[indices] >= 0)
    predictions[indices[is_retained]] = old_predictions[is_retained]
    return predictions
