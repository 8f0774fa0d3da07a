"""Warnings derived from a confusion matrix: failing and undersampled classes, worst first, with corrective hints."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from .._utils.formatting import format_count, format_list
from ..core.legend import Legend
from .confusion_matrix import ConfusionMatrix

MIN_CLASS_ACCURACY = 0.7
MIN_POLYGON_COUNT = 5
MIN_SAMPLE_COUNT = 30
_LARGE_UNMAPPED_FRACTION = 0.2
_MAX_CONFUSED_PAIRS = 5
_DIVIDED_CLASS_WARNING = (
    "Nearly all of it was drawn in one place, which was divided to test it, so its accuracy is overestimated."
)


def make_class_warnings(classes: list[dict[str, Any]], matrix: ConfusionMatrix) -> list[str]:
    """Return warnings for the failing classes, then the untested ones, then the undersampled ones."""
    failing = [
        f"{description} It rests on {format_count(row['test_polygons'], 'polygon')} and "
        f"{format_count(row['test_samples'], 'sample')}. {_get_failure_hint(row)}"
        + (f" {_DIVIDED_CLASS_WARNING}" if row["divided"] else "")
        for row, description in _iter_failures(classes, matrix, "map")
    ]
    untested = [
        row["name"]
        + (" is on the map untested." if row["samples"] else " gave no samples, and is missing from the map.")
        + f" Draw at least {MIN_POLYGON_COUNT} polygons of it on clear ground in the area."
        for row in classes
        if not row["test_samples"]
    ]
    undersampled = [
        describe_undersampled_class(row["name"], row["polygons"], row["samples"], row["divided"])
        for row in sorted(classes, key=itemgetter("polygons"))
        if row["test_samples"] and _get_min_accuracy(row) >= MIN_CLASS_ACCURACY
    ]
    return [*failing, *untested, *filter(None, undersampled)]


def make_test_set_warnings(metrics: dict[str, Any]) -> list[str]:
    """Return warnings for the classes that fail on an independent test set, then for those with few test polygons."""
    classes, matrix = metrics["classes"], ConfusionMatrix(np.array(metrics["matrix"]))
    warnings = [f"On the test set, {description}" for _, description in _iter_failures(classes, matrix, "map")]
    if names := [row["name"] for row in classes if 0 < row["test_polygons"] < MIN_POLYGON_COUNT]:
        warnings.append(
            f"The test set has fewer than {MIN_POLYGON_COUNT} separate polygons of {format_list(names)}, so the test "
            "accuracy is uncertain. Add more across the area."
        )
    return warnings


def make_coverage_warnings(
    classes: list[dict[str, Any]], areas: list[dict[str, Any]], unmapped_fraction: float
) -> list[str]:
    """Return warnings for sampled classes that the delivered map lacks, and for a large `unmapped_fraction`."""
    warnings = [
        f"{row['name']} is missing from the map: the model, after any filter, gives no pixel that class, despite "
        f"its {format_count(row['samples'], 'sample')}. Draw more polygons of it, check that another class does not "
        "cover the same ground, or lower model.min_mapping_unit and model.majority."
        for row, area in zip(classes, areas, strict=True)
        if row["samples"] and not area["pixels"]
    ]
    if unmapped_fraction >= _LARGE_UNMAPPED_FRACTION:
        warnings.append(
            f"{unmapped_fraction:.0%} of the area is unmapped, as it is under cloud on every date (of one season, if "
            "there are seasons), or has no data in some band. Widen the dates, or add imagery that covers it."
        )
    return warnings


def describe_failing_classes(metrics: dict[str, Any]) -> list[str]:
    """Return warnings for an image dataset, which has no polygons to refer to."""
    classes, matrix = metrics["classes"], ConfusionMatrix(np.array(metrics["matrix"]))
    lines = [description for _, description in _iter_failures(classes, matrix, "model")]
    lines += ["Check those classes' labels, give more images of them, or try another model."] * bool(lines)
    return lines + [f"{row['name']} has no test image." for row in classes if not row["test_samples"]]


def _get_min_accuracy(row: dict[str, Any]) -> float:
    return min((row[key] for key in ("producers", "consumers") if row[key] is not None), default=1)


def describe_undersampled_class(name: str, polygon_count: int, sample_count: int, divided: bool) -> str | None:
    if polygon_count >= MIN_POLYGON_COUNT and sample_count >= MIN_SAMPLE_COUNT and not divided:
        return None
    caveat = _DIVIDED_CLASS_WARNING if divided else "Its accuracy is uncertain."
    return (
        f"{name} is thinly sampled, with {format_count(polygon_count, 'polygon')} and "
        f"{format_count(sample_count, 'sample')}. {caveat} Draw more across the area: "
        f"at least {MIN_POLYGON_COUNT} polygons and {MIN_SAMPLE_COUNT} pixels."
    )


def describe_confused_pairs(matrix: ConfusionMatrix, legend: Legend) -> list[str]:
    fractions = matrix.counts / np.maximum(matrix.reference_totals, 1)[:, None]
    np.fill_diagonal(fractions, 0)
    flat_indices = np.argsort(-fractions, axis=None, kind="stable")[:_MAX_CONFUSED_PAIRS]
    return [
        f"{fractions[row, column]:.0%} of {legend[row].name} was mapped as {legend[column].name} "
        f"({matrix.counts[row, column]:,} of {matrix.reference_totals[row]:,} samples)."
        for row, column in zip(*np.unravel_index(flat_indices, fractions.shape), strict=True)
        if fractions[row, column] >= 0.005
    ]


def _iter_failures(
    classes: list[dict[str, Any]], matrix: ConfusionMatrix, subject: str
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each tested class below `MIN_CLASS_ACCURACY`, worst first, with a description of its main error."""
    errors = matrix.counts - np.diag(matrix.correct)
    for index, row in sorted(enumerate(classes), key=lambda entry: _get_min_accuracy(entry[1])):
        if not row["test_samples"] or _get_min_accuracy(row) >= MIN_CLASS_ACCURACY:
            continue
        if row["consumers"] is None or row["producers"] <= row["consumers"]:
            cause = (
                f"the {subject} finds only {row['producers']:.0%} of it (producer accuracy), "
                f"and most often calls it {classes[errors[index].argmax()]['name']}"
            )
        else:
            cause = (
                f"only {row['consumers']:.0%} of what the {subject} assigns to it is correct (consumer accuracy); "
                f"much is {classes[errors[:, index].argmax()]['name']}"
            )
        yield row, f"{row['name']} fails: {cause}."


def _get_failure_hint(row: dict[str, Any]) -> str:
    if row["polygons"] < MIN_POLYGON_COUNT:
        return f"Draw more polygons of it, at least {MIN_POLYGON_COUNT}, scattered over the area."
    alternative = f"quote its group, {row['group']}" if "group" in row else "group the two in [[classes]]"
    return f"Check both classes' polygons for wrong labels, draw more where they meet, or {alternative}."
