"""Estimate a map's accuracy and adjusted areas from a labelled stratified random sample."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.windows import Window

from .._utils.files import write_json
from .._utils.formatting import format_count, format_interval, format_list, format_percent, format_table
from ..core.legend import Legend
from ..errors import VectorError
from ..evaluation.class_warnings import MIN_CLASS_ACCURACY
from ..io.command_outputs import open_output_directory
from ..io.csv_writer import write_csv
from ..reporting.results import AnalysisResult
from ..reporting.tables import ACCURACY_COLUMNS
from ..reporting.templating import render_template
from .accuracy_record import (
    Assessment,
    compute_accuracy,
    format_area_estimate,
    format_area_interval,
    iter_class_warnings,
    split_intervals,
)
from .change_assessment import assess_change, format_change_area, format_change_summary, write_change_csv
from .change_map import ChangeMap
from .class_raster import UNMAPPED_CODE, ClassAreaTable, ClassRaster, find_pixels_in_window
from .class_selection import ClassLabels, list_labels
from .map_description import describe_map
from .reference_points import ReferencePoints
from .strata import find_strata, iter_design_warnings
from .training_overlap import validate_sample_independence
from .vector_input import store_features

_OUTPUT_FILES = ["accuracy.json", "accuracy.csv", "group_accuracy.csv", "areas.csv", "matrix.csv", "report.html"]
_INTERVAL_KEYS = ("hectares_interval", "producers_interval", "consumers_interval")
_LIMIT_COLUMNS = tuple(f"{key}_{limit}" for key in _INTERVAL_KEYS for limit in ("low", "high"))
_ACCURACY_COLUMNS = (
    *ACCURACY_COLUMNS,
    "producers_ci95",
    "consumers_ci95",
    "hectares",
    "hectares_ci95",
    *_LIMIT_COLUMNS,
)
_AREA_COLUMNS = ("code", "name", "pixels", "hectares", "hectares_ci95", "mapped_hectares", *_LIMIT_COLUMNS[:2])
_MATRIX_COLUMNS = ("reference", "map", "reference_name", "map_name", "points", "share")


def assess_map(
    map: str | Path,
    reference: Any,
    *,
    output: str | Path,
    class_field: str | None = None,
    strata: str | Path | None = None,
    classes: ClassLabels = None,
) -> AnalysisResult:
    """Estimate a class map's accuracy, and each class's true area, with 95% intervals.

    Args:
        map: The path or URL of a single-band class raster.
        reference: A vector file or GeoDataFrame of random points, labelled with the map's class names or codes.
            For a change.tif, the fields `before` and `after` hold the class name on each date.
        output: The directory for accuracy.json, accuracy.csv, areas.csv, matrix.csv and report.html.
        class_field: The field of `reference` that holds the labels. The default is "class".
        strata: The class raster that stratified the sample, if it is not `map`. Points from `validation` record
            their strata, and do not need it.
        classes: For a change.tif, the name of the class, or the names of a group, whose gain and loss to estimate.
            The default is what `validation` was given.

    Returns:
        A result whose `table` has one row per class, with areas in hectares and accuracies from 0 to 1, and whose
        `record` is the content of accuracy.json. For a change.tif, its `changes` are also written to changes.csv.

    Raises:
        LulcError: If a raster is not a class map, a label is missing or unknown, a stratum has no point, the points
            are training data, or the outputs can't be written.
    """
    class_map, reference, output = ClassRaster(map), store_features(reference), Path(output)
    strata_map, class_labels = class_map if strata is None else ClassRaster(strata), list_labels(classes)
    change_map = ChangeMap.from_raster(class_map, class_labels)
    file_names = [*_OUTPUT_FILES, *(["changes.csv"] if change_map else [])]
    with open_output_directory(output, "assess", file_names, [class_map.path, reference, strata_map.path]) as workspace:
        assessment = (
            assess_change(change_map, reference, class_field, class_labels, strata_map)
            if change_map
            else _assess_classes(class_map, reference, class_field, strata_map)
        )
        accuracy, staging_directory = assessment.accuracy, workspace.staging_directory
        csv_rows = [row | split_intervals(row, _INTERVAL_KEYS) for row in accuracy["classes"]]
        write_json(staging_directory / "accuracy.json", accuracy)
        write_csv(staging_directory / "accuracy.csv", _ACCURACY_COLUMNS, csv_rows)
        write_csv(staging_directory / "areas.csv", _AREA_COLUMNS, csv_rows)
        write_csv(staging_directory / "matrix.csv", _MATRIX_COLUMNS, _build_matrix_rows(accuracy, assessment.legend))
        lines = _format_summary(accuracy)
        if groups := accuracy.get("groups"):
            group_rows = [row | split_intervals(row, _INTERVAL_KEYS) for row in groups["classes"]]
            write_csv(staging_directory / "group_accuracy.csv", _ACCURACY_COLUMNS, group_rows)
            lines += ["", "By group:", *_format_summary(groups)]
        if change_map:
            write_change_csv(staging_directory / "changes.csv", accuracy["changes"])
            lines = format_change_summary(accuracy["changes"]) + lines
        title, description = describe_map(class_map)
        report_html = render_template(
            "assess.html",
            title=f"{'Change' if change_map else 'Accuracy and'} areas: {title}",
            subject=f"{description}. Assessed on {date.today()}.",
            accuracy=accuracy,
            legend=assessment.legend,
            failing=MIN_CLASS_ACCURACY,
            sample=reference.name,
            strata=assessment.strata_source,
            format_area_interval=format_area_interval,
            format_area_estimate=format_area_estimate,
            format_change_area=format_change_area,
        )
        (staging_directory / "report.html").write_text(report_html, "utf-8")
    return AnalysisResult(output, accuracy["classes"], lines, accuracy["warnings"], accuracy, output / "report.html")


def _assess_classes(class_map: ClassRaster, path: Path, class_field: str | None, strata_map: ClassRaster) -> Assessment:
    points = ReferencePoints.from_path(path, class_field, class_map)
    mapped_codes = class_map.read_point_codes(points.features)
    _validate_nodata_labels(class_map, points, mapped_codes)
    strata = find_strata(points, mapped_codes, class_map, strata_map)
    validate_sample_independence(points, class_map, strata)
    reference_codes, mapped_codes = points.codes[strata.is_used], mapped_codes[strata.is_used]
    legend = class_map.build_legend(
        np.union1d(class_map.area_table.legend.codes, reference_codes).tolist(), points.absent_names
    )
    reference_indices, mapped_indices = np.searchsorted(legend.codes, [reference_codes, mapped_codes])
    sample = strata.build_sample(reference_indices, mapped_indices, len(legend))
    accuracy = compute_accuracy(sample, legend, class_map.area_table)
    if legend.has_groups:
        groups, indices = legend.merge_groups()
        pixels, hectares = (
            np.bincount(indices, [row[key] for row in accuracy["classes"]]) for key in ("pixels", "mapped_hectares")
        )
        sample = strata.build_sample(indices[reference_indices], indices[mapped_indices], len(groups))
        sample = replace(sample, is_stratified_by_map=strata.is_nested_in(indices[mapped_indices], hectares))
        accuracy["groups"] = compute_accuracy(sample, groups, ClassAreaTable(groups, pixels, hectares))
    accuracy["warnings"] = [
        *_iter_absent_class_warnings(accuracy["classes"], class_map),
        *class_map.list_nodata_warnings(np.setdiff1d(legend.codes, points.codes)),
        *iter_design_warnings(class_map, points, strata),
        *iter_class_warnings(accuracy["classes"]),
    ]
    return Assessment(accuracy, legend, strata.source)


def _validate_nodata_labels(class_map: ClassRaster, points: ReferencePoints, mapped_codes: np.ndarray) -> None:
    """Raise if a label equals the value of the masked pixel under it, as the whole class would be excluded."""
    height, width = class_map.grid.shape
    is_on_grid, _ = find_pixels_in_window(*class_map.locate_pixels(points.features), Window(0, 0, width, height))
    nodata, is_masked = class_map.band.header.nodata, is_on_grid & (mapped_codes == UNMAPPED_CODE)

    def describe_points(is_selected: np.ndarray) -> str:
        features = format_list(points.features.index[is_selected], 5)
        return f"{points.path} has that label on {format_count(is_selected.sum(), 'point')} there (feature {features})"

    if nodata is not None and (is_conflict := is_masked & (points.codes == nodata)).any():
        raise class_map.make_nodata_conflict_error(describe_points(is_conflict))
    if class_map.is_unnamed_zero_masked and (is_conflict := is_masked & (points.codes == 0)).any():
        raise VectorError(
            f"The legend of {class_map.path} does not name 0, so its pixels of value 0 are treated as no data, but "
            f"{describe_points(is_conflict)}. If 0 is a class, name it in the legend. If not, delete those points."
        )


def _iter_absent_class_warnings(rows: list[dict[str, Any]], class_map: ClassRaster) -> Iterator[str]:
    for row in rows:
        if not row["pixels"]:
            cause = "The map's legend has no such class: add it to the training polygons, or check those labels."
            if row["code"] == class_map.band.header.nodata:
                cause = f"The map's no-data value is {row['code']}: unset it if that code is a class, and sample again."
            elif row["code"] in class_map.names:
                cause = "The map's legend has it, but no pixel was classified as it: add training polygons for it."
            yield (
                f"Class {row['name']} is nowhere on the map, but is the label of "
                f"{format_count(row['test_samples'], 'point')}, or about {row['hectares']:,.1f} ha. {cause}"
            )
    listed_codes = {row["code"] for row in rows}
    if unlisted_names := [name for code, name in class_map.names.items() if code not in listed_codes]:
        yield (
            f"The map's legend has {format_list(unlisted_names)}, but the map has no such pixel and the sample no such "
            "label, so it is not assessed."
        )


def _build_matrix_rows(accuracy: dict[str, Any], legend: Legend) -> list[dict[str, Any]]:
    return [
        {
            "reference": reference_class.code,
            "map": mapped_class.code,
            "reference_name": reference_class.name,
            "map_name": mapped_class.name,
            "points": accuracy["matrix"][row][column],
            "share": accuracy["proportions"][row][column],
        }
        for row, reference_class in enumerate(legend)
        for column, mapped_class in enumerate(legend)
    ]


def _format_summary(accuracy: dict[str, Any]) -> list[str]:
    rows = [
        [
            row["name"],
            format_percent(row["producers"]),
            format_interval(row["producers_interval"]),
            format_percent(row["consumers"]),
            format_interval(row["consumers_interval"]),
            f"{row['test_samples']:,}",
            f"{row['mapped_hectares']:,.1f}",
            format_area_estimate(row["hectares"], row["hectares_interval"]),
            format_area_interval(row["hectares_interval"]),
        ]
        for row in sorted(accuracy["classes"], key=lambda row: row["pixels"] > 0)
    ]
    header = ["Class", "Producer", "95%", "Consumer", "95%", "Points", "Mapped ha", "Adjusted ha", "95% interval"]
    return [
        *format_table(header, rows),
        "",
        f"Overall accuracy by area, from {format_count(accuracy['points'], 'point')}: "
        f"{format_percent(accuracy['overall'])} (95% interval "
        f"{format_interval(accuracy['overall_interval']) or 'unknown'}). Disagreement: "
        f"quantity {accuracy['quantity_disagreement']:.1%}, allocation {accuracy['allocation_disagreement']:.1%}.",
    ]
