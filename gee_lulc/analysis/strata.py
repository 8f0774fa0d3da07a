"""Determine the strata of validation points, from a raster's classes or from the areas that the points record."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._utils.formatting import format_count, format_list
from ..errors import VectorError
from ..evaluation.area_estimators import MIN_STRATUM_POINTS, StratifiedSample
from .class_raster import UNMAPPED_CODE, ClassAreaTable, ClassRaster
from .reference_points import SamplePoints
from .sample_metadata import STRATUM_FIELD, is_same_area
from .vector_input import make_outside_map_error


@dataclass(frozen=True)
class Strata:
    is_used: np.ndarray  # per point: whether it is included in the estimates
    indices: np.ndarray  # the stratum index of each used point
    names: list[str]
    hectares: np.ndarray
    pixels: np.ndarray
    source: str | None  # a description for the report; None if the strata are the assessed map's classes

    def build_sample(self, reference: np.ndarray, mapped: np.ndarray, class_count: int) -> StratifiedSample:
        """Return the sample of the used points, whose class indices are `reference` and `mapped`."""
        # Stehman applies the finite population correction and Olofsson does not. A one-pixel stratum has no variance.
        population_sizes = self.pixels if self.source else np.where(self.pixels == 1, 1, np.inf)
        return StratifiedSample(
            self.indices, reference, mapped, class_count, self.hectares, population_sizes, self.source is None
        )

    def is_nested_in(self, mapped: np.ndarray, class_hectares: np.ndarray) -> bool:
        """Return whether each stratum lies in one map class. `mapped` holds the class index of each used point."""
        class_by_stratum = np.zeros(len(self.hectares), int)
        class_by_stratum[self.indices] = mapped
        hectares = np.bincount(class_by_stratum, self.hectares, len(class_hectares))
        tolerance = 1e-3 * len(self.hectares)  # each recorded area is rounded
        return (class_by_stratum[self.indices] == mapped).all() and np.allclose(
            hectares, class_hectares, 1e-7, tolerance
        )


def find_strata(
    points: SamplePoints, mapped_codes: np.ndarray, class_map: ClassRaster, strata_map: ClassRaster
) -> Strata:
    """Return the strata of `points`.

    `mapped_codes` holds the code of `class_map` at each point. `strata_map` is the raster given as `strata`, or else
    `class_map` itself.
    """
    if (mapped_codes == UNMAPPED_CODE).all():
        raise make_outside_map_error(points.features, points.path, class_map.band)
    if strata_map is class_map and (
        recorded_strata := _read_recorded_strata(points, mapped_codes, class_map.area_table)
    ):
        return recorded_strata
    area_table, codes = (
        (class_map.area_table, mapped_codes)
        if strata_map is class_map
        else (strata_map.compute_area_table(within=class_map), strata_map.read_point_codes(points.features))
    )
    is_used = (mapped_codes != UNMAPPED_CODE) & np.isin(codes, area_table.legend.codes)
    if unsampled_names := [entry.name for entry in area_table.legend if entry.code not in codes[is_used]]:
        raise VectorError(
            f"{points.path} has no point where {strata_map.path} shows {format_list(unsampled_names)}, so that stratum "
            "can't be estimated. Draw a sample with `gee-lulc validation`, "
            "or give the raster that this one was drawn from with --strata."
            + "".join(
                f" {warning}"
                for warning in strata_map.list_nodata_warnings(np.setdiff1d(area_table.legend.codes, codes))
            )
        )
    indices, names = (
        np.searchsorted(area_table.legend.codes, codes[is_used]),
        [entry.name for entry in area_table.legend],
    )
    source = None if strata_map is class_map else f"the classes of {strata_map.path.name}"
    return Strata(is_used, indices, names, area_table.hectares, area_table.pixels, source)


def iter_design_warnings(class_map: ClassRaster, points: SamplePoints, strata: Strata) -> Iterator[str]:
    if not strata.is_used.all():
        yield (
            f"Left out {format_count((~strata.is_used).sum(), 'point')} off the map or on no data: "
            f"feature {format_list(points.features.index[~strata.is_used], 8)}."
        )
    if (covered_fraction := strata.hectares.sum() / class_map.area_table.hectares.sum()) < 0.99:
        yield f"The strata cover {covered_fraction:.0%} of the map, and the estimates are for that part alone."
    is_undersampled = np.bincount(strata.indices) < np.minimum(MIN_STRATUM_POINTS, strata.pixels)
    if names := [strata.names[index] for index in np.flatnonzero(is_undersampled)]:
        yield (
            f"There are no intervals, as {format_list(names)} has one point. "
            f"Label at least {MIN_STRATUM_POINTS} in each."
        )


def _read_recorded_strata(points: SamplePoints, mapped_codes: np.ndarray, area_table: ClassAreaTable) -> Strata | None:
    """Return the strata that `points` record, or None if they record none or were drawn from the assessed map."""
    if (recorded_areas := points.stratum_areas) is None:
        return None
    if (is_invalid := np.isnan(recorded_areas)).any():
        raise VectorError(
            f"{points.path} has no valid {STRATUM_FIELD} in feature "
            f"{format_list(points.features.index[is_invalid], 8)}. Points that `gee-lulc validation` did not draw "
            "would bias the estimates: delete them. If the value was edited, restore the stratum's area, "
            "a finite positive number of hectares."
        )
    is_used = mapped_codes != UNMAPPED_CODE
    mapped_hectares = area_table.hectares[np.searchsorted(area_table.legend.codes, mapped_codes[is_used])]
    if is_same_area(recorded_areas[is_used], mapped_hectares).all():
        return None
    areas, indices, sample_sizes = np.unique(recorded_areas[is_used], return_inverse=True, return_counts=True)
    # Scale each stratum's area by the fraction of its points that are on this map.
    hectares = areas * sample_sizes / (recorded_areas == areas[:, None]).sum(axis=1)
    # On a part of the sampled map, `hectares` is an estimate, so the limit allows for its sampling error.
    if hectares.sum() > area_table.hectares.sum() * (1 + 10 / np.sqrt(is_used.sum())):
        raise VectorError(
            f"The {STRATUM_FIELD} values in {points.path} add up to {hectares.sum():,.1f} ha, but the map covers "
            f"{area_table.hectares.sum():,.1f} ha. The largest is in feature "
            f"{format_list(points.features.index[recorded_areas == areas[-1]], 8)}. Restore each stratum's area in "
            "hectares, or give the raster that the points were drawn from with --strata."
        )
    pixels = np.maximum(sample_sizes, (hectares * area_table.pixels.sum() / area_table.hectares.sum()).round())
    names = [f"the stratum of {area:,.1f} ha" for area in areas]
    return Strata(is_used, indices, names, hectares, pixels, "the classes of another map, as the points record them")
