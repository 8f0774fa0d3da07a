"""Zonal statistics: the area and fraction of each class in each zone, and the statistics of a second raster."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from .._utils.formatting import format_count, format_list, format_percent, format_table
from ..errors import ProjectError
from ..io.command_outputs import open_output_file
from ..io.csv_writer import write_csv
from ..reporting.results import AnalysisResult
from .class_raster import ClassRaster
from .class_selection import ClassLabels, list_labels
from .value_raster import ValueRaster
from .vector_input import store_features
from .zone_areas import ZoneAreas, measure_zone_areas
from .zone_values import ValueStatistics, ZoneValues, summarise_zone_values
from .zones import Zones

_COLUMNS = ("feature", "zone", "code", "name", "pixels", "hectares", "share", "mapped")
_GROUP_COLUMNS = ("group", "group_hectares", "group_share")
_VALUE_COLUMNS = ("mean", "std", "median", "valid_share", "zone_std", "zone_median", "zone_valid_share", "zone_mean")
_MAX_PRINTED_ROWS = 12
_MIN_COMPLETE_SHARE = 0.99
_MIN_FILL_SCORE = 4  # standard deviations from 0 to the mean of the other values, above which 0 is probably fill


def summarise_zones(
    map: str | Path,
    zones: Any,
    out: str | Path,
    *,
    values: str | Path | None = None,
    band: int | str | None = None,
    name_field: str | None = None,
    report: bool = False,
    built: ClassLabels = None,
) -> AnalysisResult:
    """Write a CSV with a row for each class in each zone. A boundary pixel is weighted by its fraction inside.

    Args:
        map: The path or URL of a single-band class raster.
        zones: A vector file with one layer of polygons in any CRS, a GeoDataFrame, or a geometry in degrees.
        out: The .csv file to write.
        values: A raster on any grid, such as surface temperature, to summarise for each row and zone.
        band: The number (from 1) or name of the band of `values`, if it has several.
        name_field: The field of `zones` that names each zone. The default is the only text field, or else is
            inferred from the field names. Zones are numbered if none matches.
        report: Whether to also write an HTML report, with the name of `out` and the suffix .html.
        built: The names or codes of the built classes, for the report. By default they are inferred from the names.

    Returns:
        A result whose `table` holds the CSV's rows. Areas are in hectares, and shares are from 0 to 1. With `report`,
        its `record` has the built classes, the statistics by class, and the regression of value on built share.

    Raises:
        LulcError: If `map` is not a class map, `band` or `built` is unknown, `zones` has no polygons or no
            `name_field`, the inputs do not overlap, or an output exists and was edited or not written by gee-lulc.
    """
    built_labels = list_labels(built)
    if band is not None and values is None:
        raise ProjectError("--band selects a band of the --values raster. Give --values too.")
    if built_labels and not report:
        raise ProjectError("--built names the built classes of the report. Give --report too.")
    class_map, zones_path, out = ClassRaster(map), store_features(zones), Path(out)
    raster = None if values is None else ValueRaster(values, band, class_map.grid)
    inputs = [class_map.path, zones_path, *([raster.band.path] if raster else [])]
    with ExitStack() as outputs:
        staged_csv = outputs.enter_context(open_output_file(out, (".csv",), inputs))
        report_path = out.with_suffix(".html") if report else None
        staged_report = report_path and outputs.enter_context(open_output_file(report_path, (".html",), inputs))
        zones = Zones.from_path(zones_path, class_map.grid, name_field)
        areas = measure_zone_areas(class_map, zones)
        statistics = summarise_zone_values(class_map, zones, areas, raster) if raster else None
        rows = _build_rows(zones, areas, statistics)
        write_csv(staged_csv, list(rows[0]), rows)
        record: dict[str, Any] = {"zones": len(zones.names)}
        lines, warnings = _format_summary(rows, len(zones.names)), class_map.list_nodata_warnings(areas.legend.codes)
        if raster and statistics:
            record["valid_share"] = round(
                min(1.0, float(statistics.by_zone.valid_hectares.sum() / areas.hectares.sum())), 4
            )
            warnings += _iter_value_warnings(raster, statistics, record["valid_share"])
        warnings += _list_zone_warnings(rows)
        if staged_report:
            from .zonal_report import ZonalReport  # its imports are slow

            page = ZonalReport(class_map, zones, areas, raster, statistics, built_labels)
            record, lines, warnings = record | page.record, lines + page.format_summary(), warnings + page.warnings
            staged_report.write_text(page.render_html(warnings, out.name), "utf-8")
    return AnalysisResult(out, rows, lines, warnings, record, report_path)


def _build_rows(zones: Zones, areas: ZoneAreas, statistics: ZoneValues | None) -> list[dict[str, Any]]:
    zone_hectares = areas.hectares.sum(axis=1)
    zone_indices, class_indices = cells = np.nonzero(areas.pixels)
    columns = {
        "code": areas.legend.codes[class_indices],
        "name": np.array([map_class.name for map_class in areas.legend], object)[class_indices],
        "pixels": areas.pixels[cells].round(4),
        "hectares": areas.hectares[cells].round(6),
        "share": (areas.hectares[cells] / zone_hectares[zone_indices]).round(8),
        "mapped": (areas.pixels.sum(axis=1)[zone_indices] / shapely.area(zones.shapes)[zone_indices]).round(4),
    }
    if areas.legend.has_groups:
        groups, indices = areas.legend.merge_groups()
        group_hectares = (areas.hectares @ np.eye(len(groups))[indices])[zone_indices, indices[class_indices]]
        columns |= {
            "group": np.array([group.name for group in groups], object)[indices[class_indices]],
            "group_hectares": group_hectares.round(6),
            "group_share": (group_hectares / zone_hectares[zone_indices]).round(8),
        }
    if statistics:
        columns |= _select_value_columns(statistics.by_zone_and_class, areas.hectares, cells, "")
        columns |= _select_value_columns(statistics.by_zone, zone_hectares, zone_indices, "zone_")
    empty_row = dict.fromkeys(
        _COLUMNS + _GROUP_COLUMNS * areas.legend.has_groups + _VALUE_COLUMNS * bool(statistics)
    ) | {
        "pixels": 0.0,
        "hectares": 0.0,
        "mapped": 0.0,
    }
    cells_by_zone: list[list[dict[str, Any]]] = [[] for _ in zones.names]
    for index, *row in zip(zone_indices.tolist(), *(column.tolist() for column in columns.values()), strict=True):
        cells_by_zone[index].append(dict(zip(columns, row, strict=True)))
    return [
        empty_row | {"feature": index + 1, "zone": name} | cell
        for index, name in enumerate(zones.names)
        for cell in cells_by_zone[index] or [{}]
    ]


def _select_value_columns(
    statistics: ValueStatistics, hectares: np.ndarray, indices: Any, prefix: str
) -> dict[str, np.ndarray]:
    columns = {name: getattr(statistics, name)[indices] for name in ("mean", "std", "median")}
    columns["valid_share"] = (statistics.valid_hectares[indices] / hectares[indices]).clip(0, 1).round(4)
    return {prefix + name: np.where(np.isnan(column), np.array(None), column) for name, column in columns.items()}


def _iter_value_warnings(raster: ValueRaster, statistics: ZoneValues, valid_share: float) -> Iterator[str]:
    path, by_class = raster.band.path, statistics.by_class
    if valid_share < _MIN_COMPLETE_SHARE:
        yield f"{path} has values for only {valid_share:.0%} of the zones' mapped area. Statistics are of that part."
    zero_share = statistics.zero_hectares / by_class.valid_hectares.sum()
    if raster.band.header.nodata is None and 1 - _MIN_COMPLETE_SHARE < zero_share < _MIN_COMPLETE_SHARE:
        # The first two moments about the stored value 0, to which the zeros contribute nothing.
        weights = by_class.valid_hectares / by_class.valid_hectares.sum() / (1 - zero_share)
        means = by_class.mean - raster.offset
        mean, mean_square = np.nansum(weights * means), np.nansum(weights * (means**2 + by_class.std**2))
        if 1e-9 < mean_square / max(mean**2, 1e-300) - 1 < _MIN_FILL_SCORE**-2:
            yield (
                f"{path} is exactly 0 in {zero_share:.0%} of the area, far from its other values, and those pixels are "
                f"counted. If 0 means no data, declare it: rio edit-info --nodata 0 {path.name}"
            )


def _list_zone_warnings(rows: list[dict[str, Any]]) -> list[str]:
    conditions = {
        "Nothing is mapped in {}": lambda row: row["code"] is None,
        "Shares are of the mapped part alone in {}": lambda row: (
            row["code"] is not None and row["mapped"] < _MIN_COMPLETE_SHARE
        ),
        "The values raster has no data in {}": lambda row: row["code"] is not None and row.get("zone_mean", 0) is None,
        "The values raster covers only part of {}": lambda row: (
            row.get("zone_mean") is not None and row["zone_valid_share"] < _MIN_COMPLETE_SHARE
        ),
    }
    return [
        f"{template.format(format_count(len(zones), 'zone'))}: {format_list(zones.values(), 5)}."
        for template, predicate in conditions.items()
        if (zones := {row["feature"]: row["zone"] or row["feature"] for row in rows if predicate(row)})
    ]


def _format_summary(rows: list[dict[str, Any]], zone_count: int) -> list[str]:
    has_values = "mean" in rows[0]

    def format_row(row: dict[str, Any]) -> list[str]:
        cells = [row["zone"], row["name"] or "–", f"{row['hectares']:,.1f}", format_percent(row["share"])]
        if has_values:
            cells += ["–" if row[key] is None else f"{row[key]:.4g}" for key in ("mean", "std", "median")]
            cells.append(format_percent(row["valid_share"]))
        return cells

    header = ["Zone", "Class", "Hectares", "Share", *["Mean", "SD", "Median", "Valid"] * has_values]
    table = format_table(header, list(map(format_row, rows[:_MAX_PRINTED_ROWS])))
    truncation_note = f", of which these are the first {_MAX_PRINTED_ROWS}" if len(rows) > _MAX_PRINTED_ROWS else ""
    return [*table, "", f"{format_count(zone_count, 'zone')} in {format_count(len(rows), 'row')}{truncation_note}."]
