"""Draw a stratified random sample of a map, for manual labelling."""

from pathlib import Path
from typing import Any

import numpy as np
from rasterio.windows import Window

from .._utils.files import write_json
from .._utils.formatting import format_count, format_percent, format_table
from ..core.limits import MAX_FEATURES
from ..errors import ProjectError
from ..evaluation.area_estimators import MIN_STRATUM_POINTS, Z95, allocate_points, compute_sample_size
from ..geo.grid import Grid
from ..geo.pixel_area import compute_pixel_hectares
from ..io.command_outputs import open_output_file
from ..reporting.results import AnalysisResult
from .change_map import OMISSION_CODE, STABLE_CODE, ChangeMap, ChangeStrata
from .class_raster import CODE_COUNT, ClassAreaTable, ClassRaster, map_over_tiles
from .class_selection import ClassLabels, list_labels
from .sample_metadata import (
    CHANGE_TARGET_KEY,
    DATE_FIELDS,
    GEOJSON_SUFFIXES,
    METADATA_MEMBER,
    STRATUM_FIELD,
    build_sample_metadata,
    encode_stratum_areas,
)

_DEFAULT_ERROR = 0.02
_DEFAULT_CHANGE_SIZE = 500
_MAX_BUFFER_PIXELS = 50
# The anticipated fraction of true change outside the mapped change. It affects the allocation, and not the estimates.
_OMISSION_RATES = {STABLE_CODE: 0.01, OMISSION_CODE: 0.1}


def draw_validation_sample(
    map: str | Path,
    out: str | Path,
    *,
    error: float | None = None,
    size: int | None = None,
    min_per_class: int = 50,
    expected_accuracy: float = 0.8,
    seed: int = 0,
    classes: ClassLabels = None,
    buffer: int = 2,
) -> AnalysisResult:
    """Write random points in each of a map's classes as GeoJSON, with an empty `class` field to fill in.

    The points are shuffled and do not carry the map's class, so that labelling is blind. For a change.tif, the strata
    are stable, gain, loss and likely omission, and the fields to fill in are `before` and `after`.

    Args:
        map: The path or URL of a single-band class raster.
        out: The .geojson or .json file to write.
        error: The target half width of the 95% interval of overall accuracy, as a fraction (the default, 0.02, is
            ±2%). It sets the number of points if `size` is None. For a change.tif it is that of the changed
            fraction of the area, and the default is 500 points.
        size: The total number of points, at least 2 per class.
        min_per_class: The minimum number of points in a class, 2 or more, where its pixel count and `size` allow.
        expected_accuracy: The anticipated overall accuracy, or that of the mapped change, between 0 and 1.
        seed: The random seed, 0 or more.
        classes: For a change.tif, the name of the class, or the names of a group, whose gain and loss to sample.
            The default is any change.
        buffer: For a change.tif, the distance in pixels from mapped change within which omission is likely.

    Returns:
        A result whose `table` has each class's area fraction and point count, and whose `record` has the total
        (`points`) and the expected half width (`error`).

    Raises:
        LulcError: If an argument is out of range, `map` is not a class map, or `out` exists and was edited or was
            not written by gee-lulc.
    """
    _validate_options(error, min_per_class, expected_accuracy, seed, buffer)
    strata, out, class_labels = ClassRaster(map), Path(out), list_labels(classes)
    if change_map := ChangeMap.from_raster(strata, class_labels):
        target = change_map.select_target(class_labels)
        strata, target_names = (
            ChangeStrata(change_map, target, buffer),
            [change_map.classes[index].name for index in target],
        )
        size = _DEFAULT_CHANGE_SIZE if size is None and error is None else size
    with open_output_file(out, GEOJSON_SUFFIXES, [strata.path]) as staging_path:
        area_table = strata.area_table
        weights = area_table.hectares / area_table.hectares.sum()
        rates = np.array(
            [(_OMISSION_RATES if change_map else {}).get(entry.code, expected_accuracy) for entry in area_table.legend]
        )
        point_counts = _count_points(area_table, rates, size, error or _DEFAULT_ERROR, min_per_class)
        metadata = build_sample_metadata(strata, out, change_map.classes if change_map else None)
        if change_map:
            metadata[CHANGE_TARGET_KEY] = target_names
        pixels = _sample_pixels(strata, point_counts, np.random.default_rng(seed))
        features = _build_features(strata, DATE_FIELDS if change_map else ("class",), *pixels)
        write_json(staging_path, {"type": "FeatureCollection", METADATA_MEMBER: metadata, "features": features})

    rows: list[dict[str, Any]] = [
        {"code": map_class.code, "name": map_class.name, "share": float(weight), "points": int(count)}
        for map_class, weight, count in zip(area_table.legend, weights, point_counts, strict=True)
    ]
    half_width = float(Z95 * np.sqrt((weights**2 * rates * (1 - rates) / point_counts).sum()))
    lines = (
        _format_change_summary(rows, area_table.hectares, half_width, target_names)
        if change_map
        else _format_summary(rows, half_width, expected_accuracy)
    )
    is_below_minimum = (point_counts < np.minimum(min_per_class, area_table.pixels)).any()
    warnings = [f"A size of {size} leaves some classes under {min_per_class} points."] if is_below_minimum else []
    warnings = strata.list_nodata_warnings(area_table.legend.codes) + warnings
    return AnalysisResult(out, rows, lines, warnings, {"points": int(point_counts.sum()), "error": half_width})


def _count_points(
    area_table: ClassAreaTable, rates: np.ndarray, size: int | None, error: float, min_count: int
) -> np.ndarray:
    """Return each stratum's point count by Neyman allocation, for a binary outcome of anticipated `rates`."""
    weights, deviations = area_table.hectares / area_table.hectares.sum(), np.sqrt(rates * (1 - rates))
    priorities = weights * (deviations / deviations.max())
    if size is None:  # `min_count` adds points, since reallocating them would exceed the target `error`
        point_counts = allocate_points(
            compute_sample_size(weights, rates, error / Z95), priorities, 0, area_table.pixels
        )
        point_counts = np.maximum(point_counts, np.minimum(min_count, area_table.pixels))
    elif size < MIN_STRATUM_POINTS * len(weights):
        raise ProjectError(
            f"size: {size} is too few for this map's classes. Give {MIN_STRATUM_POINTS * len(weights)} or more."
        )
    else:
        point_counts = allocate_points(size, priorities, min(min_count, size // len(weights)), area_table.pixels)
    if point_counts.sum() > MAX_FEATURES:
        raise ProjectError(
            f"{point_counts.sum():,} points are too many to label. Give a larger error or a smaller size."
        )
    return point_counts


def _format_summary(rows: list[dict[str, Any]], half_width: float, expected_accuracy: float) -> list[str]:
    cells = [[row["name"], row["code"], format_percent(row["share"]), f"{row['points']:,}"] for row in rows]
    return [
        *format_table(["Class", "Code", "Share", "Points"], cells),
        "",
        f"{format_count(sum(row['points'] for row in rows), 'point')}: overall accuracy to ±{half_width:.1%}, "
        f"if it is near {expected_accuracy:.0%}.",
        "Without looking at the map, fill in each point's `class` with a name or a code. Then run `gee-lulc assess`.",
    ]


def _format_change_summary(
    rows: list[dict[str, Any]], hectares: np.ndarray, half_width: float, target_names: list[str]
) -> list[str]:
    cells = [
        [
            row["name"],
            f"{area:,.1f}",
            format_percent(row["share"]),
            f"{row['points']:,}",
            f"{area / row['points']:,.2f}",
        ]
        for row, area in zip(rows, hectares, strict=True)
    ]
    subject = (
        f"the gain and loss of {' + '.join(target_names)}" if target_names else "any change (--class selects one class)"
    )
    return [
        *format_table(["Stratum", "Hectares", "Share", "Points", "Hectares per point"], cells),
        "",
        f"{format_count(sum(row['points'] for row in rows), 'point')} for {subject}: the changed area to about "
        f"±{half_width * hectares.sum():,.1f} ha, if {_OMISSION_RATES[STABLE_CODE]:.0%} of the stable area and "
        f"{_OMISSION_RATES[OMISSION_CODE]:.0%} of the likely omission changed.",
        "Without looking at the map, fill in each point's `before` and `after` with a class name, for example in "
        "`gee-lulc digitise --validation`. Then run `gee-lulc assess`.",
    ]


def _validate_options(
    error: float | None, min_per_class: int, expected_accuracy: float, seed: int, buffer: int
) -> None:
    for name, value, is_valid, hint in [
        ("error", error, error is None or 1e-4 <= error < 0.5, "a fraction, such as 0.02 for ±2%"),
        ("expected_accuracy", expected_accuracy, 0 < expected_accuracy < 1, "a fraction, such as 0.8"),
        ("min_per_class", min_per_class, min_per_class >= MIN_STRATUM_POINTS, f"{MIN_STRATUM_POINTS} or more"),
        ("seed", seed, seed >= 0, "0 or more"),
        ("buffer", buffer, 0 <= buffer <= _MAX_BUFFER_PIXELS, f"0 to {_MAX_BUFFER_PIXELS} pixels"),
    ]:
        if not is_valid:
            raise ProjectError(f"{name}: {value} is out of range. Give {hint}.")


def _sample_pixels(class_map: ClassRaster, point_counts: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the rows, columns and codes of `point_counts` pixels per class, shuffled and without replacement.

    Within a class, a pixel is weighted by its area: each pixel gets an exponential random key whose rate is its area,
    and the smallest keys are selected.
    """
    area_table, seed = class_map.area_table, rng.integers(2**63)
    # Only keys below a class's threshold are sorted. The probability that too few pass it is under 1e-30.
    expected_counts, thresholds = 4 * point_counts + 100, np.zeros(CODE_COUNT)
    thresholds[area_table.legend.codes] = np.where(
        4 * expected_counts < area_table.pixels, expected_counts / area_table.hectares, np.inf
    )

    def sample_tile(window: Window, tile: Grid) -> np.ndarray:
        codes = class_map.read_codes(tile)
        keys = np.random.default_rng([seed, window.row_off, window.col_off]).standard_exponential(tile.shape)
        keys /= compute_pixel_hectares(tile)
        indices = np.flatnonzero(keys < thresholds.take(codes))
        rows, columns = np.divmod(indices, tile.width)
        return np.array([keys.take(indices), codes.take(indices), rows + window.row_off, columns + window.col_off])

    candidates = np.hstack(list(map_over_tiles(sample_tile, class_map.grid, "Drawing points")))
    codes, rows, columns = candidates[1:, candidates[0].argsort()].astype(int)
    class_indices = [
        np.flatnonzero(codes == code)[:count] for code, count in zip(area_table.legend.codes, point_counts, strict=True)
    ]
    selected_indices = rng.permutation(np.concatenate(class_indices))
    return [rows[selected_indices], columns[selected_indices], codes[selected_indices]]


def _build_features(
    class_map: ClassRaster, label_fields: tuple[str, ...], rows: np.ndarray, columns: np.ndarray, codes: np.ndarray
) -> list[dict[str, Any]]:
    stratum_areas = encode_stratum_areas(class_map.area_table)[
        np.searchsorted(class_map.area_table.legend.codes, codes)
    ].tolist()
    longitudes, latitudes = class_map.grid.compute_lonlat(rows, columns)
    point_coordinates = np.column_stack([(longitudes + 180) % 360 - 180, latitudes]).round(8).tolist()
    return [
        {
            "type": "Feature",
            "properties": {"point": point_id, **dict.fromkeys(label_fields), STRATUM_FIELD: stratum_area},
            "geometry": {"type": "Point", "coordinates": coordinates},
        }
        for point_id, (coordinates, stratum_area) in enumerate(zip(point_coordinates, stratum_areas, strict=True), 1)
    ]
