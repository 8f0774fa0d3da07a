"""Build the content of the accuracy.json of `assess` from a stratified sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.formatting import format_list
from ..core.legend import Legend
from ..evaluation.area_estimators import Estimate, StratifiedSample, compute_disagreement
from ..evaluation.class_warnings import MIN_CLASS_ACCURACY, MIN_SAMPLE_COUNT
from ..evaluation.confusion_matrix import ConfusionMatrix, to_json_number
from .class_raster import ClassAreaTable


@dataclass(frozen=True)
class Assessment:
    accuracy: dict[str, Any]  # the content of accuracy.json
    legend: Legend
    strata_source: str | None  # as `Strata.source`


def compute_accuracy(sample: StratifiedSample, legend: Legend, area_table: ClassAreaTable) -> dict[str, Any]:
    """Return the content of accuracy.json, without its warnings."""
    counts, proportions = ConfusionMatrix.from_labels(sample.reference, sample.mapped, len(legend)), sample.proportions
    overall, area_fractions, disagreement = sample.overall, sample.area_fractions, compute_disagreement(proportions)
    rates = {"producers": sample.producers, "consumers": sample.consumers}
    pixels, mapped_hectares = np.zeros((2, len(legend)))
    mapped_indices = np.searchsorted(legend.codes, area_table.legend.codes)
    pixels[mapped_indices], mapped_hectares[mapped_indices] = area_table.pixels, area_table.hectares
    metrics = {
        **{name: rate.value for name, rate in rates.items()},
        "f1": proportions.f1,
        **{f"{name}_ci95": rate.ci95 for name, rate in rates.items()},
        "hectares": area_fractions.value * sample.areas.sum(),
        "hectares_ci95": area_fractions.ci95 * sample.areas.sum(),
        "mapped_hectares": mapped_hectares,
        **{f"{name}_disagreement": values for name, values in disagreement.items()},
    }
    class_rows = [
        {
            "code": map_class.code,
            "name": map_class.name,
            **{name: to_json_number(values[index]) for name, values in metrics.items()},
            # The producer's accuracy of a class that the map lacks is exactly 0, and not an estimate.
            **{
                f"{name}_interval": get_interval(rate, index) if pixels[index] else None for name, rate in rates.items()
            },
            "hectares_interval": get_interval(area_fractions, index, sample.areas.sum()),
            "test_samples": int(counts.reference_totals[index]),
            "test_polygons": int(counts.reference_totals[index]),  # a point counts as a polygon, as it does in a run
            "mapped_samples": int(counts.map_totals[index]),
            "pixels": int(pixels[index]),
        }
        for index, map_class in enumerate(legend)
    ]
    return {
        "split": "stratified",
        "points": len(sample.strata),
        "overall": to_json_number(overall.value),
        "overall_ci95": to_json_number(overall.ci95),
        "overall_interval": get_interval(overall),
        "pixel_split_overall": None,
        "kappa": to_json_number(proportions.kappa),
        "macro_f1": to_json_number(proportions.macro_f1),
        **{f"{name}_disagreement": float(values.sum() / 2) for name, values in disagreement.items()},
        "matrix": counts.counts.tolist(),
        "proportions": proportions.counts.tolist(),
        "classes": class_rows,
    }


def get_interval(estimate: Estimate, index: int | None = None, scale: float = 1) -> list[float] | None:
    limits = estimate.interval if index is None else estimate.interval[index]
    return None if np.isnan(limits).any() else (limits * scale).tolist()


def split_intervals(row: dict[str, Any], keys: Sequence[str]) -> dict[str, float | None]:
    """Return the intervals `keys` of `row` as CSV columns that end in _low and _high."""
    return {
        f"{key}_{name}": limit
        for key in keys
        for name, limit in zip(("low", "high"), row[key] or (None, None), strict=True)
    }


def iter_class_warnings(rows: list[dict[str, Any]]) -> Iterator[str]:
    for row in rows:
        name, producers, consumers = row["name"], row["producers"], row["consumers"]
        if not row["pixels"]:
            continue
        if consumers is not None and consumers < min(MIN_CLASS_ACCURACY, producers or 1):
            yield f"{name} fails: only {consumers:.0%} of the area mapped as that class is correct."
        elif producers is not None and producers < MIN_CLASS_ACCURACY:
            yield f"{name} fails: the map finds only {producers:.0%} of it."
    if undersampled_names := [
        row["name"] for row in rows if row["mapped_samples"] < min(MIN_SAMPLE_COUNT, row["pixels"])
    ]:
        yield (
            f"Fewer than {MIN_SAMPLE_COUNT} points fall in {format_list(undersampled_names)}, so the intervals are "
            "wide. Label a larger sample."
        )


def format_area_interval(interval: list[float] | None, is_signed: bool = False) -> str:
    """Format limits in hectares, with enough decimals that they differ."""
    if interval is None:
        return "–"
    decimals = _count_decimals(interval)
    sign, separator = ("+", " to ") if is_signed else ("", "–")
    return separator.join(f"{round(limit, decimals) + 0:{sign},.{decimals}f}" for limit in interval)


def format_area_estimate(hectares: float, interval: list[float] | None) -> str:
    """Format an estimate with the decimals of its interval, so that rounding keeps it inside."""
    return f"{hectares:,.{_count_decimals(interval) if interval else 1}f}"


def _count_decimals(interval: list[float]) -> int:
    return max(1, int(np.ceil(-np.log10(interval[1] - interval[0]))) + 1)
