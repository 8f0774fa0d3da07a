"""The `change` command: the transitions between two maps, reconciled with their imagery if they are runs."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from rasterio.windows import Window

from .._utils.formatting import format_list
from ..core.legend import Legend, MapClass
from ..errors import ProjectError
from ..geo.grid import Grid
from ..geo.pixel_area import sum_class_areas
from ..io.command_outputs import open_output_directory
from ..io.csv_writer import write_csv
from ..io.tile_store import RasterSpec, TileStore
from ..models.postprocessing import NO_CLASS, count_patch_pixels
from ..reporting.change_images import choose_image_grid, read_class_images, render_change_map, render_imagery
from ..reporting.map_images import TRANSPARENT_INDEX, to_data_url
from ..reporting.results import AnalysisResult
from ..reporting.templating import render_template
from .change_raster import BASE_CLASSES, CHANGE_SPEC, encode_transition, write_change_raster
from .class_raster import TILE_SIZE, make_no_overlap_error, map_over_tiles
from .map_alignment import ClassMatch, compute_common_grid, match_classes
from .map_comparison import ComparedMap, MapComparison
from .transitions import (
    build_gain_rows,
    build_group_gain_rows,
    drop_diagonal,
    format_gain_tables,
    list_largest_transitions,
    round_hectares,
)

_OUTPUT_FILES = [
    "transitions.csv",
    "gains.csv",
    "group_gains.csv",
    "change.tif",
    "change.tif.aux.xml",
    "change.png",
    "report.html",
]
_DEFAULT_MIN_CONFIDENCE = 70
# Besides change.tif, layers of legend indices for the report's images.
_LAYERS = [
    CHANGE_SPEC,
    *(RasterSpec(name, [name], "uint8", TRANSPARENT_INDEX) for name in ("before", "after", "became")),
]


def detect_change(
    before: str | Path,
    after: str | Path,
    *,
    output: str | Path,
    min_confidence: float | None = None,
    min_mapping_unit: float = 0,
) -> AnalysisResult:
    """Compare two class maps of one area, and measure the area of each class transition.

    If both are a run's classification.tif, beside its composite, a difference is a change only where the imagery
    changed too. Other maps are subtracted.

    Args:
        before: The path or URL of the earlier class raster.
        after: The path or URL of the later class raster, on any grid.
        output: The directory for transitions.csv, gains.csv, change.tif, change.png and report.html.
        min_confidence: A percentage above 1 and up to 100, or 0 for no threshold. A change of class has low
            confidence where either run's confidence.tif is below it. By default 0 for reconciled maps, and else 70.
        min_mapping_unit: In hectares. Smaller patches of change are removed.

    Returns:
        A result whose `table` holds the transitions, and whose `record` holds the totals and each class's gain and
        loss. Areas are in hectares, and those of plain subtraction have the prefix `raw_`.

    Raises:
        LulcError: If an option is out of range, a raster is not a class map, the maps do not overlap, their
            legends do not match, or the outputs can't be written.
    """
    if min_confidence and not 1 < min_confidence <= 100:
        raise ProjectError(f"min_confidence: {min_confidence} is out of range. Give a percentage, such as 70.")
    if not 0 <= min_mapping_unit < math.inf:
        raise ProjectError(f"min_mapping_unit: {min_mapping_unit} is out of range. Give hectares, such as 0.1.")
    maps, output = [ComparedMap.from_path(path) for path in (before, after)], Path(output)
    first, second = (item.classes for item in maps)
    with open_output_directory(output, "change", _OUTPUT_FILES, [first.path, second.path]) as workspace:
        grid, match = compute_common_grid(first, second), match_classes(first, second)
        comparison = MapComparison(
            maps, match, grid, count_patch_pixels(min_mapping_unit, grid.pixel_metres, "min_mapping_unit")
        )
        is_reconciled = bool(comparison.evidence) or comparison.is_one_series
        if min_confidence is None:
            min_confidence = 0 if is_reconciled else _DEFAULT_MIN_CONFIDENCE
        tiles = TileStore(
            workspace.make_stage_directory("change", uuid4().hex), grid, grid.split_windows(TILE_SIZE), _LAYERS
        )
        hectares = _measure_transitions(comparison, match, min_confidence, tiles)
        if not hectares.any():
            raise make_no_overlap_error(first.band, second.band)
        joint_hectares = np.zeros((3, len(match.legend), len(match.legend)))
        np.add.at(joint_hectares, np.ix_(np.arange(3), match.before_indices, match.after_indices), hectares)
        has_confidence = any(item.confidence for item in maps)
        record = _build_record(match.legend, joint_hectares, has_confidence)
        record |= {"reconciled": is_reconciled, "min_confidence": min_confidence, "min_mapping_unit": min_mapping_unit}
        transitions = list(_iter_transition_rows(maps, hectares, has_confidence))
        warnings = [*match.warnings, *_iter_comparison_warnings(maps, record)]

        directory, (final, low_confidence, raw) = workspace.staging_directory, joint_hectares
        write_csv(directory / "transitions.csv", list(transitions[0]), transitions)
        write_csv(directory / "gains.csv", list(record["classes"][0]), record["classes"])
        if match.legend.has_groups:
            record["groups"] = build_group_gain_rows(match.legend, final)
            write_csv(directory / "group_gains.csv", list(record["groups"][0]), record["groups"])
        names = _make_captions(first.path, second.path)
        composites = [
            Path(os.path.relpath(item.imagery.path, output.resolve())).as_posix() for item in maps if item.imagery
        ]
        write_change_raster(
            tiles.write_mosaic("change"),
            directory / "change.tif",
            match.legend,
            final - low_confidence,
            names,
            composites * (len(composites) == 2),
        )
        title = f"Change: {names[0]} to {names[1]}"
        report_html = render_template(
            "change.html",
            title=title,
            change=record,
            warnings=warnings,
            legend=match.legend,
            matrix=final.tolist(),
            columns={"Low confidence": low_confidence} if record["low_confidence_hectares"] else {},
            raw_matrix=raw,
            largest=list_largest_transitions(final),
            **_render_images(
                maps,
                names,
                tiles,
                match.legend,
                directory / "change.png",
                title,
                final,
                low_confidence,
            ),
        )
        (directory / "report.html").write_text(report_html, "utf-8")
    return AnalysisResult(output, transitions, _format_summary(record), warnings, record, output / "report.html")


def _measure_transitions(
    comparison: MapComparison, match: ClassMatch, min_confidence: float, tiles: TileStore
) -> np.ndarray:
    """Write `tiles`, and return the final, the low-confidence and the raw hectares, by each map's own legend index."""
    shape = len(match.before_indices), len(match.after_indices), 2  # the last axis is the low-confidence flag
    cell_count = math.prod(shape)
    # Each layer's value for each cell. A last entry is appended for no data in either map.
    from_indices, to_indices, confidence_flags = np.indices(shape).reshape(3, -1)
    from_indices, to_indices = match.before_indices[from_indices], match.after_indices[to_indices]
    conditions = [from_indices == to_indices, confidence_flags == 1]
    layer_values = [
        np.select(conditions, [0, 1], encode_transition(from_indices, to_indices, len(match.legend))),
        from_indices,
        to_indices,
        np.select(conditions, [0, 1], len(BASE_CLASSES) + to_indices),
    ]
    lookup_tables = [
        np.append(values, layer.nodata or 0).astype(layer.dtype)
        for values, layer in zip(layer_values, _LAYERS, strict=True)
    ]

    def compare_tile(window: Window, tile: Grid) -> np.ndarray:
        raw, final, confidence = comparison.compare_window(window)
        is_unmapped, sums = (raw == NO_CLASS).any(axis=0), []
        for before, after in (raw,) if np.array_equal(raw, final) else (raw, final):
            cells = (before.astype(np.int32) * shape[1] + after) * 2 + (confidence < min_confidence)
            cells[is_unmapped] = cell_count
            sums.append(sum_class_areas(cells, tile, cell_count + 1)[1, :-1].reshape(shape))
        tiles.write_tile(window, [table.take(cells) for table in lookup_tables])
        return np.array([sums[-1].sum(axis=2), sums[-1][..., 1], sums[0].sum(axis=2)])

    hectares = np.asarray(sum(map_over_tiles(compare_tile, tiles.grid, "Comparing")))
    hectares[1] *= match.before_indices[:, None] != match.after_indices  # an unchanged class is never low confidence
    return hectares


def _build_record(legend: Legend, joint_hectares: np.ndarray, has_confidence: bool) -> dict[str, Any]:
    final, low_confidence, raw = joint_hectares
    rows = (build_gain_rows(legend, hectares) for hectares in (final, final - low_confidence, raw))
    return {
        "hectares": float(final.sum()),
        "changed_hectares": float(drop_diagonal(final).sum()),
        "low_confidence_hectares": float(low_confidence.sum()) if has_confidence else None,
        "raw_changed_hectares": float(drop_diagonal(raw).sum()),
        "classes": [
            row
            | {f"confident_{key}": confident_row[key] if has_confidence else None for key in ("gain", "loss")}
            | {f"raw_{key}": raw_row[key] for key in ("gain", "loss", "net")}
            for row, confident_row, raw_row in zip(*rows, strict=True)
        ],
    }


def _iter_transition_rows(
    maps: list[ComparedMap], hectares: np.ndarray, has_confidence: bool
) -> Iterator[dict[str, Any]]:
    from_legend, to_legend = (item.classes.area_table.legend for item in maps)
    for row, column in np.argwhere(hectares.any(axis=0)).tolist():
        from_class, to_class = from_legend[row], to_legend[column]
        final, low_confidence, raw = map(round_hectares, hectares[:, row, column])
        yield {"from": from_class.code, "to": to_class.code, "from_name": from_class.name, "to_name": to_class.name,
               "hectares": final, "low_confidence_hectares": low_confidence if has_confidence else None,
               "raw_hectares": raw}  # fmt: skip


def _iter_comparison_warnings(maps: list[ComparedMap], record: dict[str, Any]) -> Iterator[str]:
    first, second = (item.classes for item in maps)
    for class_map in (first, second):
        if (fraction := record["hectares"] / class_map.area_table.hectares.sum()) < 0.99:
            yield f"Only {fraction:.0%} of {class_map.path} is compared: the other map has no data for the rest."
    if record["reconciled"]:
        return
    bare_paths = [item.classes.path for item in maps if not (item.imagery and item.confidence)]
    cause = (
        f"no run's composite.tif and confidence.tif go with {format_list(bare_paths)}"
        if bare_paths
        else "they share too few pixels to compare their imagery"
    )
    yield (
        f"The maps were subtracted, so an error in either one counts as change, as {cause}. "
        "`gee-lulc series` checks each change against the imagery."
    )
    if second.grid.find_pixel_offset(first.grid) is None:
        yield (
            "The grids differ, and were aligned by nearest neighbour. "
            "Thin strips of change may be resampling artefacts."
        )


def _make_captions(first: Path, second: Path) -> tuple[str, str]:
    """Return the last path components that differ between `first` and `second`, or else their file names."""
    component_pairs = zip(reversed(first.absolute().parts), reversed(second.absolute().parts), strict=False)
    return next((pair for pair in component_pairs if pair[0] != pair[1]), (first.name, second.name))


def _render_images(
    maps: list[ComparedMap],
    names: tuple[str, str],
    tiles: TileStore,
    legend: Legend,
    png_path: Path,
    title: str,
    final: np.ndarray,
    low_confidence: np.ndarray,
) -> dict[str, Any]:
    """Write the change image to `png_path`, and return the template variables for it and the swipe.

    `final` and `low_confidence` are hectares by (from, to).
    """
    flip_hectares = drop_diagonal(low_confidence).sum() or None
    hectares = [np.trace(final), flip_hectares, *drop_diagonal(final - low_confidence).sum(axis=0)]
    grid = choose_image_grid(tiles.grid, len(maps))
    base_classes = BASE_CLASSES if flip_hectares else (BASE_CLASSES[0], MapClass(1, "Not mapped in both", "#ffffff"))
    new_classes = (MapClass(len(base_classes) + entry.code, f"Became {entry.name}", entry.colour) for entry in legend)
    before, after, became = (read_class_images(tiles.write_mosaic(spec.name), grid) for spec in _LAYERS[1:])
    frames = [
        {
            "name": name,
            "map": to_data_url(images.to_class_image(legend)),
            "imagery": item.imagery
            and item.composite
            and render_imagery(item.imagery, item.composite.display_bands, grid),
        }
        for name, images, item in zip(names, (before, after), maps, strict=True)
    ]
    credits = [
        item.composite.sensor.attribution for item in maps if item.composite and item.composite.sensor.attribution
    ]
    credits = list(dict.fromkeys(credits))
    return {
        "frames": frames,
        "credits": credits,
        "change_map": render_change_map(
            became, Legend((*base_classes, *new_classes)), hectares, png_path, title, credits
        ),
    }


def _format_summary(record: dict[str, Any]) -> list[str]:
    changed, raw, low_confidence = (record[f"{key}_hectares"] for key in ("changed", "raw_changed", "low_confidence"))
    summary = f"{changed:,.1f} of {record['hectares']:,.1f} ha changed class ({changed / record['hectares']:.1%})"
    if low_confidence is not None and record["min_confidence"]:
        summary += f": {changed - low_confidence:,.1f} with confidence, "
        summary += f"{low_confidence:,.1f} under {record['min_confidence']:g}%"
    lines = [*format_gain_tables(record), f"{summary}."]
    if raw != changed:
        reasons = ["shows no change in the imagery"] * record["reconciled"]
        reasons += [f"lies in patches under {record['min_mapping_unit']:g} ha"] * bool(record["min_mapping_unit"])
        lines.append(f"The maps differ on {raw:,.1f} ha. The rest of that {' or '.join(reasons)}.")
    return lines
