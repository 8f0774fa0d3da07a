"""The report of `zonal`: choropleths, the value by class, and the regression of value on built share."""

from dataclasses import asdict
from typing import Any

import numpy as np
import shapely

from .._utils.formatting import format_count, format_list, format_percent
from ..core.legend import Label
from ..evaluation.confusion_matrix import divide_or_nan, to_json_number
from ..evaluation.spatial_regression import MIN_UNIT_COUNT, LineFit, fit_spatial_line
from ..reporting.axes import compute_axis
from ..reporting.choropleth import HEAT_COLOURS, SHARE_COLOURS, classify_choropleth, compute_choropleth_layout
from ..reporting.templating import render_template
from .class_raster import ClassRaster
from .class_selection import is_built_name, select_class_codes
from .value_raster import ValueRaster
from .zone_areas import ZoneAreas
from .zone_values import ZoneValues
from .zones import Zones

_MIN_FITTED_SHARE = 0.5  # of a zone that must be mapped and have values, for the zone to be in the regression
_MAX_LISTED_ZONES = 100


class ZonalReport:
    def __init__(
        self,
        class_map: ClassRaster,
        zones: Zones,
        areas: ZoneAreas,
        raster: ValueRaster | None,
        statistics: ZoneValues | None,
        built_labels: list[Label],
    ) -> None:
        self._class_map, self._zones, self._areas, self._raster, self._statistics = (
            class_map, zones, areas, raster, statistics
        )  # fmt: skip
        names = class_map.names | {map_class.code: map_class.name for map_class in areas.legend}
        self._is_built_inferred = not built_labels
        built_codes = select_class_codes(built_labels, names, class_map.groups, "--built", class_map.path) or [
            code
            for code, name in names.items()
            if is_built_name(class_map.groups.get(code, name)) or is_built_name(name)
        ]
        self._built_names = [names[code] for code in built_codes]
        self._is_built = np.isin(areas.legend.codes, built_codes)
        self._is_fitted, self._fit = np.zeros(len(zones.names), bool), None
        self.warnings = []
        if not built_codes:
            self.warnings.append(
                f"No class of {class_map.path} is named like built-up land, so the report has no built share. "
                f"Give --built with one or more of {format_list(names.values(), 30)}."
            )
        elif statistics:
            self._fit = self._fit_line(statistics)
        self.record = {"built_classes": self._built_names, "classes": self._build_class_rows()}
        if statistics:
            self.record["regression"] = self._fit and asdict(self._fit) | {"zones": int(self._is_fitted.sum())}

    def format_summary(self) -> list[str]:
        lines = [self._describe_built_classes()] if self._built_names else []
        if fit := self._fit:
            lines.append(
                f"Across {format_count(self._is_fitted.sum(), 'zone')}, the mean differs by {fit.slope / 10:+.3g} per "
                f"10 percentage points of built share (95% interval {_format_slope_interval(fit.slope_interval)})."
            )
        return lines

    def render_html(self, warnings: list[str], csv_name: str) -> str:
        raster, statistics, zone_rows = self._raster, self._statistics, self._build_zone_rows()
        value_name = raster and (raster.name or "value")
        maps = []
        if statistics:
            titles = [f"{row['name']}: {self._format_value(row['mean'])}" for row in zone_rows]
            is_partial = [0 < (row["valid_share"] or 0) < _MIN_FITTED_SHARE for row in zone_rows]
            classes = classify_choropleth(statistics.by_zone.mean, HEAT_COLOURS)
            maps.append((classes, titles, f"Mean {value_name}", is_partial))
        if self._built_names:
            titles = [f"{row['name']}: {format_percent(row['built_share'])}" for row in zone_rows]
            classes = classify_choropleth(100 * self._compute_built_shares(), SHARE_COLOURS, "%")
            maps.append((classes, titles, "Built share", []))
        sort_key = "mean" if statistics else "built_share"
        zone_rows.sort(key=lambda row: np.inf if row[sort_key] is None else -row[sort_key])
        return render_template(
            "zonal.html",
            title=f"{raster.name[:1].upper() + raster.name[1:] or 'Values'} by zone and land cover"
            if raster
            else "Land cover by zone",
            map_name=self._class_map.path.name,
            zones_name=self._zones.path.name,
            values_name=raster and raster.band.path.name,
            value_name=value_name,
            is_finer=raster and raster.is_finer,
            csv_name=csv_name,
            warnings=warnings,
            record=self.record,
            legend=self._areas.legend,
            built_description=self._describe_built_classes() if self._built_names else None,
            layout=compute_choropleth_layout(self._zones.shapes, self._class_map.grid),
            maps=maps,
            class_chart=statistics and _compute_class_chart(statistics),
            scatter=statistics and self._fit and self._compute_scatter(statistics, self._fit),
            zones=zone_rows,
            max_listed_zones=_MAX_LISTED_ZONES,
            format_value=self._format_value,
            format_slope_interval=_format_slope_interval,
        )

    def _fit_line(self, statistics: ZoneValues) -> LineFit | None:
        areas, shapes = self._areas, self._zones.shapes
        valid_shares = divide_or_nan(statistics.by_zone.valid_hectares, areas.hectares.sum(axis=1))
        self._is_fitted = is_fitted = valid_shares * areas.pixels.sum(axis=1) >= _MIN_FITTED_SHARE * shapely.area(
            shapes
        )
        centres = shapely.get_coordinates(shapely.centroid(shapes[is_fitted]))
        fit = fit_spatial_line(
            self._compute_built_shares(statistics)[is_fitted], statistics.by_zone.mean[is_fitted], centres
        )
        if fit is None:
            self.warnings.append(
                f"There is no slope: it needs {MIN_UNIT_COUNT} zones that differ in built share and are at least "
                f"{_MIN_FITTED_SHARE:.0%} covered by both rasters. Give more zones, such as the cells of a grid."
            )
        elif fit.slope_interval is None:
            self.warnings.append("The slope has no interval, as the built share varies in only one block of zones.")
        return fit

    def _compute_built_shares(self, statistics: ZoneValues | None = None) -> np.ndarray:
        """Return each zone's built share: with `statistics`, of the part that has values, as its mean is."""
        hectares = statistics.by_zone_and_class.valid_hectares if statistics else self._areas.hectares
        return divide_or_nan(hectares @ self._is_built, hectares.sum(axis=1))

    def _describe_built_classes(self) -> str:
        source = ", inferred from the class names. Give --built for others" if self._is_built_inferred else ""
        return f"Built classes: {format_list(self._built_names)}{source}."

    def _format_value(self, value: float | None) -> str:
        """Format a statistic with the decimals that give the raster's largest standard deviation 2 digits."""
        if value is None or self._statistics is None:
            return "–"
        by_class = self._statistics.by_class
        spread = max(np.nanmax(by_class.std), 1e-3 * np.nanmax(abs(by_class.mean))) or 1
        decimals = max(0, 1 - int(np.floor(np.log10(spread))))
        return f"{round(value, decimals) + 0:,.{decimals}f}"

    def _build_class_rows(self) -> list[dict[str, Any]]:
        hectares = self._areas.hectares.sum(axis=0)
        columns = {"hectares": hectares, "share": hectares / hectares.sum()}
        if self._statistics:
            by_class = self._statistics.by_class
            valid_shares = (by_class.valid_hectares / hectares).clip(0, 1)
            columns |= {"mean": by_class.mean, "std": by_class.std, "valid_share": valid_shares}
        return [
            {"code": map_class.code, "name": map_class.name} | _select_row(columns, index)
            for index, map_class in enumerate(self._areas.legend)
        ]

    def _build_zone_rows(self) -> list[dict[str, Any]]:
        hectares = self._areas.hectares.sum(axis=1)
        columns = {"hectares": hectares, "built_share": self._compute_built_shares()}
        if self._statistics:
            columns |= vars(self._statistics.by_zone)
            columns["valid_share"] = divide_or_nan(columns["valid_hectares"], hectares).clip(0, 1)
        return [
            {"name": name or str(index + 1), "class_hectares": self._areas.hectares[index]}
            | _select_row(columns, index)
            for index, name in enumerate(self._zones.names)
        ]

    def _compute_scatter(self, statistics: ZoneValues, fit: LineFit) -> dict[str, Any]:
        """Return the axes, the zones' points and the ends of the fitted line, in coordinates from 0 to 1."""
        indices = np.flatnonzero(~np.isnan(statistics.by_zone.mean))
        shares, means, is_fitted = (
            self._compute_built_shares(statistics)[indices],
            statistics.by_zone.mean[indices],
            self._is_fitted[indices],
        )
        line_x = np.array([shares[is_fitted].min(), shares[is_fitted].max()])
        line_y = fit.intercept + fit.slope * line_x
        x_ticks, to_x = compute_axis(0, round(100 * shares.max(), 6))
        y_ticks, to_y = compute_axis(*_get_value_range(np.append(means, line_y)))
        names = [self._zones.names[index] for index in indices]
        return {
            "x_ticks": x_ticks,
            "y_ticks": y_ticks,
            "points": list(zip(to_x(100 * shares), to_y(means), is_fitted, names, strict=True)),
            "line": list(zip(to_x(100 * line_x), to_y(line_y), strict=True)),
            "excluded_count": int((~is_fitted).sum()),
        }


def _select_row(columns: dict[str, np.ndarray], index: int) -> dict[str, Any]:
    return {name: to_json_number(column[index]) for name, column in columns.items()}


def _compute_class_chart(statistics: ZoneValues) -> dict[str, Any]:
    """Return the ticks, and each class's mean − SD, mean and mean + SD in coordinates from 0 to 1."""
    limits = statistics.by_class.mean[:, None] + statistics.by_class.std[:, None] * [-1, 0, 1]
    ticks, to_x = compute_axis(*_get_value_range(limits))
    return {"ticks": ticks, "ranges": to_x(limits)}


def _get_value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the limits of `values`, widened if they are equal."""
    low, high = np.nanmin(values), np.nanmax(values)
    return (low, high) if high - low > 1e-6 * abs(high) else (low - (abs(low) or 1) / 10, high + (abs(low) or 1) / 10)


def _format_slope_interval(interval: list[float] | None) -> str:
    """Format limits of a slope per unit share, as per 10 percentage points."""
    return "unknown" if interval is None else f"{interval[0] / 10:+.3g} to {interval[1] / 10:+.3g}"
