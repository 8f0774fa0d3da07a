"""The `plot` command: a class raster as a print map."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from affine import Affine

from .._utils.formatting import format_count, format_list
from ..errors import OutputError, ProjectError
from ..geo.grid import Grid
from ..io.command_outputs import open_output_file
from ..io.workspace import Workspace
from ..reporting.html_report import get_credits
from ..reporting.map_images import TRANSPARENT_INDEX, MapImages
from ..reporting.print_map.layout import PAPERS, MapContent
from ..reporting.print_map.matplotlib_backend import write_page
from ..reporting.results import AnalysisResult
from ..sources.composite import Composite
from .change_raster import AFTER_NAME_TAG, BEFORE_NAME_TAG
from .class_raster import CODE_COUNT, ClassRaster, map_over_tiles

_DPI = 300
_SUFFIXES = (".pdf", ".svg", ".png")


def plot_map(
    map: str | Path,
    out: str | Path,
    *,
    paper: str = "A4",
    title: str | None = None,
    zones: Any = None,
    name_field: str | None = None,
    credit: str | Sequence[str] | None = None,
) -> AnalysisResult:
    """Draw a map with its title, legend and areas, scale bar, north arrow, coordinates, CRS and credits.

    Args:
        map: The path or URL of a single-band class raster.
        out: The .pdf, .svg or .png file to write. A PNG has 300 dpi.
        paper: "A4" or "A3". The orientation is the one that gives the larger map.
        title: The default is the title of the run that made `map`, or else its file name.
        zones: Polygons to outline and label: a vector file in any CRS, a GeoDataFrame, or a geometry in degrees.
        name_field: The field of `zones` that names each zone. The default is inferred, as for `zonal`.
        credit: One or more credits, which follow those of the run that made `map`.

    Returns:
        A result whose `table` holds the legend's classes and hectares, and whose `warnings` name any character that
        no font has and any zone label that did not fit.

    Raises:
        LulcError: If `map` is not a class map, `paper` or the format is unknown, `zones` has no polygon on the map,
            or `out` exists and was edited or not written by gee-lulc.
    """
    if (paper := paper.upper()) not in PAPERS:
        raise ProjectError(f"--paper is {paper!r}. Give one of {format_list(PAPERS)}.")
    if name_field and zones is None:
        raise ProjectError("--name-field selects a field of --zones. Give --zones too.")
    class_map, out = ClassRaster(map), Path(out)
    if out.suffix.lower() not in _SUFFIXES:
        raise OutputError(f"{out} is not a format for a print map. Give a name that ends in {format_list(_SUFFIXES)}.")
    with open_output_file(out, _SUFFIXES, [class_map.path]) as staged_path:
        grid = _choose_image_grid(class_map.grid, round(0.85 * PAPERS[paper].long_side / 72 * _DPI))
        named_shapes, warnings = ([], []) if zones is None else _read_zones(zones, name_field, grid, class_map)
        legend, hectares = class_map.area_table.legend, class_map.area_table.hectares.tolist()
        run_title, credits = _describe_source(class_map.path, class_map.band.header.tags)
        title = run_title if title is None else title
        credits += [credit] if isinstance(credit, str) else credit or []
        image = MapImages(grid, np.empty(0), _read_indices(class_map, grid), np.empty(0)).to_class_image(legend)
        content = MapContent(grid, image, legend, hectares, title, credits, named_shapes)
        warnings += class_map.list_nodata_warnings(legend.codes) + write_page(staged_path, content, paper, _DPI)
    rows = [
        {"code": entry.code, "name": entry.name, "colour": entry.colour, "hectares": round(area, 6)}
        for entry, area in zip(legend, hectares, strict=True)
    ]
    return AnalysisResult(out, rows, [], warnings, {"title": title, "paper": paper, "credits": credits})


def _choose_image_grid(grid: Grid, max_size: int) -> Grid:
    """Return a north-up grid of up to `max_size` pixels. Small maps are magnified, as some PDF readers blur pixels."""
    grid = grid.orient_north_up().limit_size(max_size)
    factor = max_size // max(grid.shape)
    return Grid(grid.crs, grid.transform @ Affine.scale(1 / factor), grid.width * factor, grid.height * factor)


def _read_indices(class_map: ClassRaster, grid: Grid) -> np.ndarray:
    legend, index_by_code = class_map.area_table.legend, np.full(CODE_COUNT, TRANSPARENT_INDEX, np.uint8)
    index_by_code[legend.codes] = np.arange(len(legend))
    indices = np.empty(grid.shape, np.uint8)
    for window, codes in map_over_tiles(lambda window, tile: (window, class_map.read_codes(tile)), grid, "Drawing"):
        indices[window.toslices()] = index_by_code[codes]
    return indices


def _read_zones(
    source: Any, name_field: str | None, grid: Grid, class_map: ClassRaster
) -> tuple[list[tuple[str, shapely.Geometry]], list[str]]:
    """Return the zones that are on `grid`, as `MapContent` takes them, and a warning about any others."""
    from .vector_input import make_outside_map_error, store_features  # GeoPandas is slow to import
    from .zones import Zones

    zones = Zones.from_path(store_features(source), grid, name_field)
    shapes = shapely.transform(zones.shapes, lambda xy: xy / grid.shape[::-1])
    is_visible = shapely.intersects(shapes, shapely.box(0, 0, 1, 1))
    if not is_visible.any():
        raise make_outside_map_error(zones.features, zones.path, class_map.band)
    hidden = [zones.names[index] for index in np.flatnonzero(~is_visible)]
    warning = f"Left out {format_count(len(hidden), 'zone')} with no area on the map: {format_list(hidden)}."
    return [(zones.names[index], shapes[index]) for index in np.flatnonzero(is_visible)], [warning] * bool(hidden)


def _describe_source(path: Path, tags: dict[str, str]) -> tuple[str, list[str]]:
    """Return the title and credits of the command whose run.json lists `path`, or else the file's stem and none."""
    directory = path.absolute().parent
    record = Workspace(directory).record
    if not any(path.name in stage["files"] for stage in record.get("stages", {}).values()):
        return path.stem, []
    # `series` and `change` take their imagery from other runs.
    directories = [directory, *(Path(source).parent for source in record.get("inputs", []))]
    periods = [period["name"] for period in record.get("series", {}).get("periods", [])]
    directories += [directory / period for period in periods]
    runs = {source: run for source in directories if "composite" in (run := Workspace(source).record)}
    label_sources = []
    for source in runs:
        with suppress(OSError, ValueError, KeyError):
            label_sources += json.loads((source / "accuracy.json").read_bytes())["agreement_with"]
    credits = get_credits(
        [Composite.from_run_record(run) for run in runs.values()],
        [layer["credit"] for run in runs.values() for layer in run.get("layers", [])],
        list(dict.fromkeys(label_sources)),
    )
    name = next((run["settings"].get("name") for run in runs.values()), None)
    name = name or (directory.parent.name if directory.name in ("out", "output") else directory.name)
    if BEFORE_NAME_TAG in tags:
        return f"Change: {tags[BEFORE_NAME_TAG]} to {tags[AFTER_NAME_TAG]}", credits
    if "series" in record:  # a period's name is the project's, with the period appended
        return f"First change: {name.removesuffix(f', {periods[0]}')}", credits
    return f"Land cover: {name}", credits
