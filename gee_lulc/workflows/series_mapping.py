"""Train, test and map the periods of a series together."""

from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.windows import Window

from .._utils.formatting import format_count, format_list
from .._utils.parallel import open_thread_pool
from .._utils.progress import track_progress
from ..analysis.corrections import NO_DATA
from ..analysis.map_series import SERIES_SPECS, SeriesAreas, compare_series_tile
from ..errors import ImageryError, name_period_errors
from ..evaluation.layer_gains import measure_layer_gains
from ..geo.aoi import list_aoi_windows
from ..geo.grid import pad_window
from ..io.cog import CONFIDENCE_NODATA, get_map_raster_specs
from ..io.tile_store import TileStore
from ..models.applicability import measure_haze_fraction
from ..models.calibration import ConfidenceCalibration
from ..models.classifier import encode_map_tile
from ..models.series.evidence import ChangeEvidence
from ..models.series.reconciler import Reconciler
from ..models.series.stable_samples import select_stable_samples
from ..sources.composite import Composite
from .composite_stage import CompositeStage
from .map_labels import MapLabels
from .map_outputs import FinishedMap, stage_map_files
from .mapping import assess_predictions
from .model_stages import create_local_mapper
from .project_inputs import make_sampler, make_split, make_test_sampler
from .series_outputs import FinishedSeries
from .series_period import SeriesPeriod

_MAX_CLOUD_FRACTION = 0.5  # beyond which the evidence of change can't be fitted
_MAX_FLICKER_DAYS = 3 * 366  # between the neighbours of a period whose class may be flicker


class SeriesMapper:
    def __init__(
        self,
        stages: dict[str, CompositeStage],
        training_name: str,
        labels: MapLabels,
    ) -> None:
        """Render every period's composite, and train its models on the samples that are valid for it."""
        reference, polygons = stages[training_name], labels.polygons
        self.project, self.aoi, self.grid = reference.project, reference.aoi, reference.composite.grid
        self.training_index = list(stages).index(training_name)
        self.sampler = make_sampler(self.project, polygons, self.grid, self.aoi)  # reports bad polygons first
        self.test_sampler = make_test_sampler(self.project, labels.test_polygons, self.sampler, self.aoi)
        mappers = []
        for name, stage in stages.items():
            with name_period_errors(name):
                mappers.append(create_local_mapper(stage.project, stage, polygons))
                if stage.composite.grid != self.grid:
                    raise ImageryError("A scene that determined the grid can't be read. List it in imagery.exclude.")
        composites = [stage.composite for stage in stages.values()]
        self.evidence = ChangeEvidence(
            [mapper.composite_layer for mapper in mappers], [composite.source_metres for composite in composites]
        )
        self.cloud_fractions = self._measure_unmasked_cloud(list(stages), composites)
        with name_period_errors(training_name):
            self.samples = samples = mappers[self.training_index].draw_samples(self.sampler)
        self.labels = labels.apply_colours(samples, reference.composite.band_specs)
        self.polygons, self.corrections = self.labels.polygons, self.labels.corrections
        self.split = make_split(self.project, samples, self.grid, [self.project.model])
        self._training_tile = self.evidence.read_point_tiles(samples.rows, samples.columns, self.training_index)
        self.periods = []
        for index, ((name, stage), mapper) in enumerate(zip(stages.items(), mappers, strict=True)):
            with name_period_errors(name), stage.measure_time("train and classify"):
                own_samples, is_stable = samples, np.ones(len(samples), bool)
                if name != training_name:
                    own_samples = replace(samples, values=mapper.sample_pixels(samples.rows, samples.columns))
                    is_stable = self._find_stable_samples(index)
                self.periods.append(SeriesPeriod(name, stage, mapper, polygons, own_samples, self.split, is_stable))
        flicker_spans = None if self.project.series.keep_flicker else _find_flicker_spans(composites)
        unsampled_classes = [period.unsampled_classes for period in self.periods]
        self.reconciler = Reconciler(
            self.evidence, mappers[0].filters, flicker_spans, self.training_index, unsampled_classes
        )

    def stage_maps(self, directory: Path) -> FinishedSeries:
        """Stage each period's reconciled map, and write the tiles of the change rasters to `directory`."""
        classes, confidence = self._predict_held_out()
        predictions, calibrations = [], []
        for period, *arrays in zip(self.periods, classes, confidence, strict=True):
            fold_classes, fold_confidence = (_split_by_fold(period, array) for array in arrays)
            predictions.append(fold_classes)
            calibrations.append(
                period.model_stages.fit_calibration(period.split.folds, fold_classes, fold_confidence, self.sampler)
            )
        stores, change_tiles, areas = self._write_tiles(calibrations, directory)
        summaries = list(map(self._stage_map, self.periods, predictions, stores))
        return FinishedSeries(
            self.periods,
            summaries,
            self.corrections.legend,
            self.polygons.sources,
            change_tiles,
            areas,
            self.cloud_fractions,
        )

    def _measure_unmasked_cloud(self, names: list[str], composites: list[Composite]) -> list[float]:
        """Return the fraction of each unmasked period that looks like cloud, beyond that of the clearest period."""
        evidence, is_unmasked = (
            self.evidence,
            [any(scene["mask"] == "none" for scene in item.scenes) for item in composites],
        )
        if not any(is_unmasked):
            return [0.0] * len(names)
        fractions = [
            measure_haze_fraction(evidence.get_sample(index), bands) for index, bands in enumerate(evidence.bands)
        ]
        baseline = min((fraction for fraction in fractions if fraction is not None), default=0)
        excess = [
            (fraction or baseline) - baseline if flag else 0.0
            for fraction, flag in zip(fractions, is_unmasked, strict=True)
        ]
        for name, fraction in zip(names, excess, strict=True):
            if fraction > _MAX_CLOUD_FRACTION:
                raise ImageryError(
                    f"Period {name}: {fraction:.0%} of it looks like cloud, haze or snow, and it has no cloud mask. "
                    "Give a clear image or several scenes, or remove the period."
                )
        return excess

    def _find_stable_samples(self, index: int) -> np.ndarray:
        evidence, samples = self.evidence, self.samples
        tiles = {
            self.training_index: self._training_tile,
            index: evidence.read_point_tiles(samples.rows, samples.columns, index),
        }
        first, second = sorted(tiles)
        if (model := evidence.get_model(first, second)) is None:
            raise ImageryError(
                "Almost no pixel is clear in both it and the training period, so the polygons can't be checked for "
                "change. Widen its dates, or give imagery of the same area."
            )
        log_ratios = evidence.select_points(evidence.compute_log_ratios(first, second, tiles[first], tiles[second]))
        spectra = evidence.get_point_spectra(tiles[index], index)
        is_clear = np.isfinite(spectra).all(axis=1)
        is_stable = np.zeros(len(samples), bool)
        is_changed = log_ratios + model.prior_log_odds > 0
        is_stable[is_clear] = select_stable_samples(replace(samples, values=spectra)[is_clear], is_changed[is_clear])
        return is_stable

    def _predict_held_out(self) -> np.ndarray:
        """Return the reconciled class index and raw confidence of each sample, as (2, periods, samples).

        In every period, a sample is predicted by the model of the one fold that holds it out.
        """
        samples, margin = self.samples, self.reconciler.filters.margin_pixels
        if not margin:
            percentages = np.array([period.percentages for period in self.periods])
            return np.array(self.reconciler.predict_points(samples.rows, samples.columns, percentages))
        results = np.zeros((2, len(self.periods), len(samples)), np.uint8)
        for fold_index, fold in enumerate(self.split.folds):
            rows, columns = samples.rows[fold.test], samples.columns[fold.test]
            groups, layers = self.evidence.layers[0].group_pixels(rows, columns), []
            padded = [self.grid.clip_window(pad_window(window, margin)) for window in groups]
            for period in self.periods:
                path = period.stage.derive_stage("fold").make_checkpoint_directory() / "probabilities.tif"
                period.predict_probabilities(period.load_models().fold_models[fold_index], padded, path)
                layers.append(period.open_probabilities(path))
            for window, indices in groups.items():
                tile = np.array(self.reconciler.predict_window(window, layers))
                results[..., fold.test[indices]] = tile[
                    ..., rows[indices] - window.row_off, columns[indices] - window.col_off
                ]
        return results

    def _write_tiles(
        self, calibrations: list[ConfidenceCalibration], directory: Path
    ) -> tuple[list[TileStore], TileStore, SeriesAreas]:
        legend, layers = self.polygons.legend, [period.probabilities for period in self.periods]
        windows = list_aoi_windows(self.grid, self.aoi, self.reconciler.choose_tile_size(len(legend)))
        stores = [
            TileStore(
                period.stage.derive_stage("reconciled").make_checkpoint_directory(),
                self.grid,
                windows,
                get_map_raster_specs(legend),
            )
            for period in self.periods
        ]
        corrections = self.corrections.reproject_to_grid(self.grid, self.aoi)
        change_tiles = TileStore(directory, self.grid, windows, SERIES_SPECS)

        def write_tile(window: Window) -> SeriesAreas:
            classes, confidence = self.reconciler.predict_window(window, layers)
            valid = confidence != CONFIDENCE_NODATA
            for store, calibration, indices, raw, is_valid in zip(
                stores, calibrations, classes, confidence, valid, strict=True
            ):
                store.write_tile(window, encode_map_tile(indices, raw, is_valid, legend, calibration))
            tile = self.grid.crop_window(window)
            if corrections:
                classes = np.array(
                    [corrections.correct_tile(indices, tile)[0] for indices in np.where(valid, classes, NO_DATA)]
                )
                valid = classes != NO_DATA
            rasters, areas = compare_series_tile(classes, valid, tile, len(self.corrections.legend))
            change_tiles.write_tile(window, rasters)
            return areas

        with open_thread_pool(self.project.compute.thread_count) as pool:  # in order, so that sums are deterministic
            areas = reduce(add, track_progress(pool.map(write_tile, windows), "Reconciling", len(windows)))
        return stores, change_tiles, areas

    def _stage_map(self, period: SeriesPeriod, predictions: list[np.ndarray], tiles: TileStore) -> dict[str, Any]:
        stage, samples, split = period.stage, period.samples, period.split
        with name_period_errors(period.name), stage.measure_time("outputs"):
            # The saved model maps one image, so its confidence is calibrated on its own predictions.
            own_classes = _split_by_fold(period, period.percentages.argmax(axis=0))
            own_confidence = _split_by_fold(period, period.percentages.max(axis=0))
            trained = period.load_models()
            trained = trained.attach_calibration(
                period.model_stages.fit_calibration(split.folds, own_classes, own_confidence, self.sampler)
            )
            trained = replace(trained, notes=[*trained.notes, *self._describe_period(period)])
            accuracy = assess_predictions(stage.project, self.polygons, samples, split, split.folds[-1], predictions)
            gains = measure_layer_gains(trained.fold_models, samples, split.folds)
            finished = FinishedMap(
                period.mapper,
                self.polygons,
                samples,
                trained,
                split.folds[0].test,
                predictions[0],
                accuracy,
                tiles,
                gains,
                is_in_series=True,
            )
            is_training_period = period is self.periods[self.training_index]
            return stage_map_files(
                stage, finished, self.corrections, self.sampler, self.test_sampler if is_training_period else None
            )

    def _describe_period(self, period: SeriesPeriod) -> list[str]:
        others = format_list((other.name for other in self.periods if other is not period), 8)
        notes = [
            f"The map and its accuracy are reconciled with {others}: a class changes only with evidence of spectral "
            "change. The saved model maps one image, and is not reconciled."
        ]
        if period is not (reference := self.periods[self.training_index]):
            changed_count, missing_count = (sum(period.sample_counts[key]) for key in ("changed", "no_data"))
            notes.append(
                f"The polygons were drawn on {reference.name}. Of {format_count(len(self.samples), 'sample')}, "
                f"{changed_count:,} were dropped as the ground had changed, and {missing_count:,} had no data."
            )
        return notes


def _split_by_fold(period: SeriesPeriod, values: np.ndarray) -> list[np.ndarray]:
    """Return, for each fold of `period`, its test samples' entries of `values`, which has one for every sample."""
    return [values[period.is_used][fold.test].astype(np.intp) for fold in period.split.folds]


def _find_flicker_spans(composites: list[Composite]) -> np.ndarray:
    """Return which pairs of periods are undated, or so near in time that a class only between them is not lasting."""
    dates = [[day.toordinal() for day in composite.dates.values()] for composite in composites]
    days = np.array([np.median(ordinals) if ordinals else np.nan for ordinals in dates])
    return ~(np.abs(days[:, None] - days) > _MAX_FLICKER_DAYS)
