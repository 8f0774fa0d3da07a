"""Write the tables, the change rasters and the report of a series."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from .._utils.formatting import format_count, format_percent, format_table
from .._utils.parallel import open_thread_pool
from ..analysis.change_raster import write_change_raster
from ..analysis.map_series import SeriesAreas, build_first_change_legend
from ..analysis.transitions import (
    build_gain_rows,
    build_group_gain_rows,
    drop_diagonal,
    format_gain_tables,
    list_largest_transitions,
    round_hectares,
)
from ..analysis.zone_growth import ZONE_COLUMNS, describe_zone_growth, list_zone_rows
from ..analysis.zones import Zones
from ..config.project import Project
from ..core.legend import Legend
from ..errors import VectorError
from ..evaluation.class_warnings import MIN_CLASS_ACCURACY
from ..evaluation.series_warnings import list_series_notes, list_series_warnings
from ..geo.grid import Grid
from ..io.cog import write_class_names, write_cog
from ..io.csv_writer import write_csv
from ..io.tile_store import TileStore
from ..io.workspace import Workspace
from ..reporting.change_images import choose_image_grid, read_class_images, render_change_map, render_imagery
from ..reporting.charts import compute_area_chart
from ..reporting.html_report import get_credits
from ..reporting.map_images import make_index_table, to_data_url
from ..reporting.results import AnalysisResult
from ..reporting.templating import render_template
from .series_period import SeriesPeriod

SERIES_FILES = [
    *("change.tif.aux.xml", "change.tif", "first_change.tif.aux.xml", "first_change.tif", "first_change.png"),
    *("series.csv", "group_series.csv", "common_areas.csv", "transitions.csv", "gains.csv", "zones.csv", "report.html"),
]
_AREA_COLUMNS = ("period", "code", "name", "hectares")
_TRANSITION_COLUMNS = ("from_period", "to_period", "from", "to", "from_name", "to_name", "hectares")


@dataclass(frozen=True)
class FinishedSeries:
    periods: list[SeriesPeriod]
    summaries: list[dict[str, Any]]  # each period's part of its run.json
    legend: Legend  # of the delivered maps
    label_sources: list[str]
    tiles: TileStore  # of change.tif and first_change.tif
    areas: SeriesAreas
    cloud_fractions: list[float]  # of each period, that is not masked

    @property
    def map_paths(self) -> dict[str, Path]:
        return {period.name: period.stage.workspace.staging_directory / "classification.tif" for period in self.periods}


def read_zones(project: Project, grid: Grid) -> Zones | None:
    if not project.series.zones:
        return None
    zones = Zones.from_path(
        project.resolve_path(project.series.zones), grid, project.series.zone_field, "series.zone_field"
    )
    if not shapely.intersects(zones.shapes, shapely.box(0, 0, grid.width, grid.height)).any():
        raise VectorError(f"series.zones: no zone of {zones.path} lies on the map. Check its area and its CRS.")
    return zones


def stage_series_files(
    project: Project, workspace: Workspace, finished: FinishedSeries, zones: Zones | None
) -> dict[str, Any]:
    """Write the files of `SERIES_FILES` to the staging directory, and return the content of run.json."""
    directory, legend, areas = workspace.staging_directory, finished.legend, finished.areas
    names = [period.name for period in finished.periods]
    series: dict[str, Any] = {
        "training_period": project.training_period.name,
        "periods": [_describe_period(finished, index) for index in range(len(names))],
        "agreement_with": finished.label_sources,
        "common_hectares": round_hectares(areas.common[0].sum()),
        "change": {
            "hectares": round_hectares(areas.overall.sum()),
            "changed_hectares": round_hectares(drop_diagonal(areas.overall).sum()),
            "classes": build_gain_rows(legend, areas.overall),
            "matrix": areas.overall.round(6).tolist(),
        },
    }
    if legend.has_groups:
        series["change"]["groups"] = build_group_gain_rows(legend, areas.overall)
        rows = [
            {"period": name} | area
            for name, summary in zip(names, finished.summaries, strict=True)
            for area in summary["group_areas"]
        ]
        write_csv(directory / "group_series.csv", _AREA_COLUMNS, rows)
    series["warnings"] = list_series_warnings(
        series, {} if project.training.period else workspace.record.get("series", {})
    )
    series["notes"] = list_series_notes(series, workspace.record.get("series", {}))
    write_csv(directory / "series.csv", _AREA_COLUMNS, _list_area_rows(series, "hectares"))
    write_csv(directory / "common_areas.csv", _AREA_COLUMNS, _list_area_rows(series, "common_hectares"))
    write_csv(directory / "transitions.csv", _TRANSITION_COLUMNS, list(_iter_transition_rows(names, legend, areas)))
    gain_rows = build_gain_rows(legend, areas.overall)
    write_csv(directory / "gains.csv", list(gain_rows[0]), gain_rows)
    ends = names[0], names[-1]
    composites = [f"{name}/composite.tif" for name in ends]
    write_change_raster(
        finished.tiles.write_mosaic("change"), directory / "change.tif", legend, areas.overall, ends, composites
    )
    period_legend = build_first_change_legend(names)
    write_cog(
        finished.tiles.write_mosaic("first_change"),
        directory / "first_change.tif",
        project.compute.thread_count,
        legend=period_legend,
    )
    write_class_names(period_legend, directory / "first_change.tif")
    if zones:
        write_csv(directory / "zones.csv", ZONE_COLUMNS, list_zone_rows(finished.map_paths, legend, zones))
    _write_report(project, directory, finished, series, period_legend, zones)
    return {"command": "series", "title": project.title, "series": series}


def make_series_result(workspace: Workspace) -> AnalysisResult:
    series = workspace.record["series"]
    periods, change = series["periods"], series["change"]
    cells = [
        [
            period["name"],
            format_percent(period["overall"]),
            *(f"{period['samples'][key]:,}" for key in ("used", "changed", "no_data")),
        ]
        for period in periods
    ]
    lines = [
        *format_table(["Period", "Accuracy", "Samples", "Changed", "No data"], cells),
        "",
        *format_gain_tables(change, periods[0]["name"], periods[-1]["name"]),
        f"{change['changed_hectares']:,.1f} of {change['hectares']:,.1f} ha changed class from {periods[0]['name']} to "
        f"{periods[-1]['name']}. The polygons were taken as drawn on {series['training_period']}.",
    ]
    lines += series["notes"]
    rows = _list_area_rows(series, "hectares")
    return AnalysisResult(
        workspace.directory, rows, lines, series["warnings"], series, workspace.directory / "report.html"
    )


def _describe_period(finished: FinishedSeries, index: int) -> dict[str, Any]:
    period, areas = finished.periods[index], finished.areas
    accuracy = json.loads((period.stage.workspace.staging_directory / "accuracy.json").read_bytes())
    composite = period.stage.composite
    dates = [day.isoformat() for day in sorted(composite.dates.values())]
    scenes = format_count(len(composite.scenes), f"{composite.sensor.title} scene".lstrip())
    model_rows = {  # a class that only a correction has is not among them
        metrics["code"]: {key: metrics[key] for key in ("producers", "consumers", "test_polygons")}
        | {"samples": {key: counts[class_index] for key, counts in period.sample_counts.items()}}
        for class_index, metrics in enumerate(accuracy["classes"])
    }
    return {
        "name": period.name,
        "imagery": f"{scenes}, {' to '.join(dict.fromkeys(dates[:1] + dates[-1:])) or 'undated'}",
        "notes": composite.notes + _describe_ignored_grid(period.stage.project),
        "cloud_fraction": round(finished.cloud_fractions[index], 4),
        "corrections": finished.summaries[index].get("corrections", []),
        "dates": dates[:1] + dates[-1:],
        "overall": accuracy["overall"],
        "overall_interval": accuracy["overall_interval"],
        "samples": {key: sum(counts) for key, counts in period.sample_counts.items()},
        "first_change_hectares": round_hectares(areas.first_change[index]) if index else None,
        "classes": [
            {
                "code": area["code"],
                "name": area["name"],
                "hectares": area["hectares"],
                "common_hectares": round_hectares(common),
            }
            | model_rows.get(area["code"], {"producers": None, "consumers": None, "test_polygons": 0, "samples": None})
            for area, common in zip(finished.summaries[index]["areas"], areas.common[index], strict=True)
        ],
    }


def _describe_ignored_grid(project: Project) -> list[str]:
    metres, grid = project.imagery.resolution, project.grid
    is_ignored = grid and metres and not np.isclose(metres, grid.pixel_metres, 0.01)
    return ["Its resolution is not used, as every period has the grid of the training period."] * bool(is_ignored)


def _list_area_rows(series: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [
        {"period": period["name"], "code": row["code"], "name": row["name"], "hectares": row[key]}
        for period in series["periods"]
        for row in period["classes"]
    ]


def _iter_transition_rows(names: list[str], legend: Legend, areas: SeriesAreas) -> Iterator[dict[str, Any]]:
    for pair, hectares in zip(pairwise(names), areas.steps, strict=True):
        for row, column in np.argwhere(hectares).tolist():
            old, new = legend[row], legend[column]
            values = *pair, old.code, new.code, old.name, new.name, round_hectares(hectares[row, column])
            yield dict(zip(_TRANSITION_COLUMNS, values, strict=True))


def _write_report(
    project: Project,
    directory: Path,
    finished: FinishedSeries,
    series: dict[str, Any],
    period_legend: Legend,
    zones: Zones | None,
) -> None:
    legend, paths, grid = finished.legend, finished.map_paths, finished.tiles.grid
    image_grid, title = choose_image_grid(grid, len(paths)), f"Land cover over time: {project.title}"

    def render_frame(period: SeriesPeriod) -> dict[str, str]:
        images = read_class_images(paths[period.name], image_grid, make_index_table(legend))
        imagery = render_imagery(period.mapper.composite_layer, period.stage.composite.display_bands, image_grid)
        return {"name": period.name, "map": to_data_url(images.to_class_image(legend)), "imagery": imagery}

    with open_thread_pool(project.compute.thread_count) as pool:
        frames = list(pool.map(render_frame, finished.periods))
    stages = [period.stage for period in finished.periods]
    layer_credits = [layer.credit for stage in stages for layer in stage.layers.descriptions]
    credits = get_credits([stage.composite for stage in stages], layer_credits, finished.label_sources)
    first_change = read_class_images(directory / "first_change.tif", choose_image_grid(grid, 1))
    first, *_, last = paths.values()
    page = render_template(
        "series.html",
        title=title,
        series=series,
        legend=legend,
        frames=frames,
        credits=credits,
        area_chart=series["common_hectares"] and compute_area_chart(list(paths), finished.areas.common, legend),
        change_map=render_change_map(
            first_change,
            period_legend,
            finished.areas.first_change.tolist(),
            directory / "first_change.png",
            f"First change: {project.title}",
            credits,
        ),
        largest=list_largest_transitions(finished.areas.overall),
        growth=zones and describe_zone_growth(first, last, legend, zones, grid),
        min_class_accuracy=MIN_CLASS_ACCURACY,
        removes_flicker=len(paths) > 2 and not project.series.keep_flicker,
    )
    (directory / "report.html").write_text(page, "utf-8")
