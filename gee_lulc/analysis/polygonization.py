"""The `polygonize` command: a class raster as polygons."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from .._utils.formatting import format_count, format_list, format_table
from .._utils.progress import track_progress
from ..errors import OutputError, ProjectError
from ..geo.grid import Grid
from ..geo.patches.merging import merge_small_patches
from ..geo.patches.tracing import trace_patches
from ..geo.patches.wkb import encode_polygons
from ..io.command_outputs import open_output_file
from ..io.polygon_writer import FORMATS, SCHEMA, write_polygons
from ..io.qgis_style import write_polygon_style
from ..reporting.results import AnalysisResult
from .class_raster import UNMAPPED_CODE, ClassRaster

STRIP_ROWS = 256


def polygonize_map(map: str | Path, out: str | Path, *, min_area: float = 0, simplify: float = 0) -> AnalysisResult:
    """Write a polygon with `code`, `name` and `hectares` for each patch of a class, and a QGIS style beside the file.

    Args:
        map: The path or URL of a single-band class raster.
        out: The file to write: .gpkg, .shp, .zip, .fgb, .parquet, .geojson, .kml, .kmz or .csv.
        min_area: In hectares. A smaller patch joins the neighbour with which it shares the longest border.
        simplify: The distance in metres by which a boundary may move. Neighbours keep their shared edges.

    Returns:
        A result whose `table` holds each class's count of polygons and its hectares.

    Raises:
        LulcError: If `map` is not a class map, an option is negative, the format is unknown, or `out` or a companion
            of it exists and was edited or not written by gee-lulc.
    """
    for option, value, unit in (("--min-area", min_area, "hectares"), ("--simplify", simplify, "metres")):
        if not 0 <= value < math.inf:
            raise ProjectError(f"{option} is {value:g}. Give a number of {unit} that is 0 or more.")
    class_map, out = ClassRaster(map), Path(out)
    if not (vector_format := FORMATS.get(out.suffix.lower())):
        raise OutputError(f"{out} is not a format for polygons. Give a name that ends in {format_list(FORMATS)}.")
    if vector_format.driver == "KML" and _crosses_antimeridian(class_map.grid):
        raise OutputError(f"{class_map.path} extends past longitude 180°, which KML can't hold. Write a .gpkg file.")
    with open_output_file(out, tuple(FORMATS), [class_map.path], vector_format.companion_suffixes) as staged_path:
        grid, legend = class_map.grid, class_map.area_table.legend
        names, totals = pa.array([map_class.name for map_class in legend]), np.zeros((3, len(legend)))

        def iter_batches() -> Iterator[pa.RecordBatch]:
            windows = grid.split_windows(grid.width, rows=STRIP_ROWS)
            strips = (class_map.read_codes(grid.crop_window(window)) for window in windows)
            rows = iter(track_progress(strips, f"Tracing {class_map.path.name}", len(windows)))
            rows = merge_small_patches(rows, grid, UNMAPPED_CODE, min_area) if min_area else rows
            for patches in trace_patches(rows, grid, UNMAPPED_CODE, simplify):
                indices = np.searchsorted(legend.codes, patches.codes)
                weights = None, patches.hectares, patches.hectares < min_area * (1 - 1e-6)
                totals[:] += [np.bincount(indices, weight, len(legend)) for weight in weights]
                polygons = encode_polygons(patches, grid, vector_format.is_lonlat)
                columns = [patches.codes.astype(np.int32), names.take(indices), patches.hectares, polygons]
                yield pa.RecordBatch.from_arrays(columns, schema=SCHEMA)

        write_polygons(staged_path, iter_batches(), grid.crs, legend)
    warnings = class_map.list_nodata_warnings(legend.codes)
    style_path = out.with_suffix(".qml")
    try:
        with open_output_file(style_path, (".qml",), []) as staged_path:
            write_polygon_style(staged_path, legend)
    except OutputError as error:
        warnings.append(f"No QGIS style was written. {error}")
    if isolated_count := int(totals[2].sum()):
        warnings.append(f"Kept {format_count(isolated_count, 'polygon')} under {min_area:g} ha with no neighbour.")
    table = [
        {"code": map_class.code, "name": map_class.name, "polygons": int(count), "hectares": round(float(hectares), 6)}
        for map_class, count, hectares in zip(legend, totals[0], totals[1], strict=True)
    ]
    if merged_names := [row["name"] for row in table if not row["polygons"]]:
        warnings.append(f"No polygon of {format_list(merged_names)} remains, as every patch is under {min_area:g} ha.")
    cells = [[row["name"], f"{row['polygons']:,}", f"{row['hectares']:,.1f}"] for row in table]
    record = {"polygons": int(totals[0].sum()), "hectares": round(float(totals[1].sum()), 6)}
    return AnalysisResult(out, table, [*format_table(["Class", "Polygons", "Hectares"], cells), ""], warnings, record)


def _crosses_antimeridian(grid: Grid) -> bool:
    longitudes, _ = grid.compute_lonlat(*(np.indices((9, 9)).reshape(2, -1) / 8 * np.c_[list(grid.shape)] - 0.5))
    return bool(np.abs(np.unwrap(longitudes.reshape(9, 9), period=360)).max() > 180 + 1e-9)
