"""Diagnose training samples from their spectra and locations, without a trained model."""

from itertools import combinations

import numpy as np

from .._utils.formatting import format_count, format_list
from ..core.samples import SampleTable, select_balanced_subset
from ..features.feature_set import FeatureSet
from ..labels.grouping import compute_group_means
from ..labels.training_polygons import TrainingPolygons
from ..models.estimators.linear import compute_pooled_covariance
from ..models.estimators.scaling import apply_scaling, make_log_scaling
from ..sources.composite import Composite

OVERVIEW_SIZE = 64  # the maximum width and height, in pixels, of the overview that represents the area
MIN_SEPARABILITY = 1.5  # Jeffries-Matusita, from 0 to 2
_MIN_RELATIVE_DISPERSION = 0.15  # a class's spatial standard deviation, as a fraction of the area's
_MIN_NOVEL_FRACTION = 0.05
_MAX_NOVELTY_SAMPLES = 2000
_MAX_NOVELTY_MEDIANS = 4
_MIN_DISTANCE = 1e-6
_REGION_NAMES = ["north-west", "north", "north-east", "west", "middle", "east", "south-west", "south", "south-east"]


class SampleDiagnostics:
    def __init__(self, samples: SampleTable, polygons: TrainingPolygons, composite: Composite) -> None:
        self.samples, self.polygons, self.grid = samples, polygons, composite.grid
        self._scaling = make_log_scaling(FeatureSet(composite.band_specs), len(composite.bands))
        self.spectra = self.to_log_spectra(samples.values)
        # `_first_samples` has one row per sampled polygon, and `_polygon_rows` gives each sample's row in it.
        _, first_indices, self._polygon_rows, self._polygon_sizes = np.unique(
            samples.polygon_indices, return_index=True, return_inverse=True, return_counts=True
        )
        self._first_samples = samples[first_indices]

    def to_log_spectra(self, values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(apply_scaling(values.T, self._scaling).T)

    def make_advice(self, overview: np.ma.MaskedArray) -> list[str]:
        """Return advice on the samples. `overview` holds every band, on the grid limited to `OVERVIEW_SIZE`."""
        legend, names = self.polygons.legend, self.polygons.names
        suspects = self.find_suspect_polygons()
        lines = [
            f"{names[polygon]} is labelled {legend[self.polygons.class_indices[polygon]].name}, but "
            + (
                f"{fraction:.0%} of it looks like {legend[similar_class].name}: it may be mixed. "
                "Redraw it on pure ground."
                if fraction < 0.8
                else f"looks like {legend[similar_class].name}: it may be mislabelled. Check it."
            )
            for polygon, similar_class, fraction in suspects[:20]
        ]
        if suspects[20:]:
            lines.append(
                f"{format_count(len(suspects) - 20, 'more polygon')} may be wrong: "
                f"{format_list(names[polygon] for polygon, _, _ in suspects[20:])}."
            )
        lines += [
            f"{legend[class_index].name} and {legend[similar_class].name} hardly separate in the composite "
            f"(Jeffries-Matusita {distance:.2f} of 2). If the map confuses them, draw purer polygons, group them, "
            "or add dates or a layer in which they differ."
            for distance, class_index, similar_class in self.compute_separabilities()[:8]
            if distance < MIN_SEPARABILITY
        ]
        return lines + self._list_clustering_warnings() + self._list_novelty_warnings(overview)

    def compute_separabilities(self) -> list[tuple[float, int, int]]:
        """Return (Jeffries-Matusita distance, class index, class index) for each pair of classes, ascending."""
        moments = {}
        for class_index in np.unique(self.samples.class_indices):
            class_spectra = self.spectra[self.samples.class_indices == class_index]
            if len(class_spectra) > class_spectra.shape[1]:
                covariance = np.atleast_2d(np.cov(class_spectra.T)) + 1e-8 * np.eye(class_spectra.shape[1])
                moments[int(class_index)] = class_spectra.mean(axis=0), covariance, np.linalg.slogdet(covariance)[1]
        separabilities = []
        for (class1, (mean1, covariance1, log_det1)), (class2, (mean2, covariance2, log_det2)) in combinations(
            moments.items(), 2
        ):
            mean_difference, mean_covariance = mean1 - mean2, (covariance1 + covariance2) / 2
            bhattacharyya = (
                mean_difference @ np.linalg.solve(mean_covariance, mean_difference) / 8
                + np.linalg.slogdet(mean_covariance)[1] / 2
                - (log_det1 + log_det2) / 4
            )
            separabilities.append((float(2 * (1 - np.exp(-bhattacharyya))), class1, class2))
        return sorted(separabilities)

    def find_suspect_polygons(self) -> list[tuple[int, int, float]]:
        """Return (polygon index, class index, pixel fraction) for each polygon that resembles another class.

        A pixel counts as misclassified only if both the nearest class centre and the nearest other polygon have a class
        that differs from its label.
        """
        polygon_rows, first_samples = self._polygon_rows, self._first_samples
        means = compute_group_means(polygon_rows, *self.spectra.T)
        present_classes, centre_indices = np.unique(first_samples.class_indices, return_inverse=True)
        centres = np.array([np.median(means[centre_indices == index], axis=0) for index in range(len(present_classes))])
        residuals = self.spectra - centres[centre_indices[polygon_rows]]
        weights = 1 / self._polygon_sizes[polygon_rows]
        for _ in range(2):  # the second iteration down-weights outliers, so they do not inflate the covariance
            whitening = np.linalg.inv(np.linalg.cholesky(compute_pooled_covariance(residuals, weights))).T
            squared_norms = ((residuals @ whitening) ** 2).sum(axis=1)
            weights = weights / np.maximum(squared_norms / (2 * np.median(squared_norms) + 1e-9), 1) ** 2
        pixels, means = self.spectra @ whitening, means @ whitening
        nearest_centres = _compute_squared_distances(pixels, centres @ whitening).argmin(axis=1)
        outliers = np.flatnonzero(nearest_centres != centre_indices[polygon_rows])
        nearest_polygons = _find_nearest_neighbours(
            pixels[outliers], means, self.samples.group_ids[outliers], first_samples.group_ids
        )[1]
        misclassified = outliers[centre_indices[nearest_polygons] != centre_indices[polygon_rows[outliers]]]
        fractions = np.bincount(polygon_rows[misclassified], minlength=len(means)) / self._polygon_sizes
        suspects = []
        for row in np.flatnonzero(fractions >= np.where(self._polygon_sizes >= 8, 0.35, 0.99)):
            peer_fractions = np.delete(fractions, row)[np.delete(centre_indices, row) == centre_indices[row]]
            # If the class's other polygons are misclassified too, this polygon's label is not the cause.
            if len(peer_fractions) >= 2 and np.median(peer_fractions) < 0.15:
                similar_index = np.bincount(nearest_centres[misclassified[polygon_rows[misclassified] == row]]).argmax()
                suspects.append(
                    (
                        int(first_samples.polygon_indices[row]),
                        int(present_classes[similar_index]),
                        float(fractions[row]),
                    )
                )
        return sorted(suspects, key=lambda suspect: -suspect[2])

    def compute_novelty(self, values: np.ndarray) -> np.ndarray:
        """Return the spectral distance from each row of `values` to the nearest sample. Above 1 is novel.

        The unit is the 99th percentile of the nearest-neighbour distance between samples of different polygon groups,
        after the area of applicability of Meyer and Pebesma (2021). It is at most `_MAX_NOVELTY_MEDIANS` times their
        median, because with few groups one unusual polygon determines that percentile.
        """
        selected_indices = select_balanced_subset(self.samples, _MAX_NOVELTY_SAMPLES)
        standard_deviation = self.spectra.std(axis=0).clip(1e-6)
        sample_spectra, groups = (
            self.spectra[selected_indices] / standard_deviation,
            self.samples.group_ids[selected_indices],
        )
        sample_distances = _find_nearest_neighbours(sample_spectra, sample_spectra, groups, groups)[0]
        median, threshold = np.percentile(sample_distances, [50, 99])
        if median > _MIN_DISTANCE:  # or else most samples are duplicates, as in a saturated or quantised image
            threshold = min(threshold, _MAX_NOVELTY_MEDIANS * median)
        distances, _ = _find_nearest_neighbours(self.to_log_spectra(values) / standard_deviation, sample_spectra)
        return distances / max(threshold, _MIN_DISTANCE)

    def _list_clustering_warnings(self) -> list[str]:
        centroids = compute_group_means(self._polygon_rows, self.samples.rows, self.samples.columns)
        area_dispersion = np.hypot(*self.grid.shape) / 12**0.5
        names = [
            legend_class.name
            for class_index, legend_class in enumerate(self.polygons.legend)
            if len(class_centroids := centroids[self._first_samples.class_indices == class_index]) > 1
            and np.hypot(*class_centroids.std(axis=0)) < _MIN_RELATIVE_DISPERSION * area_dispersion
        ]
        advice = "If a class occurs elsewhere too, draw it there: neighbouring polygons overestimate accuracy."
        return (
            [f"The polygons of {format_list(names)} are clustered in one part of the area. {advice}"] if names else []
        )

    def _list_novelty_warnings(self, overview: np.ma.MaskedArray) -> list[str]:
        rows, columns = np.nonzero(~np.ma.getmaskarray(overview).any(axis=0))
        novelty = self.compute_novelty(overview.data[:, rows, columns].T) if rows.size else np.zeros(1)
        if (fraction := np.mean(is_novel := novelty > 1)) < _MIN_NOVEL_FRACTION:
            return []
        overview_grid = self.grid.limit_size(OVERVIEW_SIZE)
        region_indices = rows * 3 // overview_grid.height * 3 + columns * 3 // overview_grid.width
        region_index = np.bincount(region_indices[is_novel]).argmax()
        example_index = np.where(region_indices == region_index, novelty, 0).argmax()
        lon, lat = overview_grid.compute_lonlat(rows[example_index], columns[example_index])
        return [
            f"{fraction:.0%} of the area looks unlike any sample, most of all in the "
            f"{_REGION_NAMES[region_index]} (such as at longitude "
            f"{lon:.4f}, latitude {lat:.4f}). The map is unreliable there; "
            "`gee-lulc labels suggest` shows where to draw."
        ]


def _compute_squared_distances(points: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    return (points**2).sum(axis=1)[:, None] - 2 * points @ candidates.T + (candidates**2).sum(axis=1)


def _find_nearest_neighbours(
    points: np.ndarray,
    candidates: np.ndarray,
    groups: np.ndarray | None = None,
    candidate_groups: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance to, and index of, each point's nearest candidate; with `groups`, in a different group."""
    distances, indices = np.zeros(len(points)), np.zeros(len(points), np.intp)
    batch_size = max(1, 200_000 // len(candidates))
    for start in range(0, len(points), batch_size):
        batch = slice(start, start + batch_size)
        squared_distances = _compute_squared_distances(points[batch], candidates)
        if groups is not None:
            squared_distances[groups[batch, None] == candidate_groups] = np.inf
        indices[batch], distances[batch] = (
            squared_distances.argmin(axis=1),
            np.sqrt(squared_distances.min(axis=1).clip(0)),
        )
    return distances, indices
