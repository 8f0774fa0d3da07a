"""Each zone's class areas through a series, and its net change from the first period to the last."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.formatting import format_list, format_signed
from ..core.legend import Legend
from ..errors import VectorError
from ..geo.grid import Grid
from ..reporting.choropleth import classify_signed_choropleth, compute_choropleth_layout
from .class_raster import UNMAPPED_CODE, ClassRaster
from .class_selection import is_built_name
from .transitions import round_hectares
from .zone_areas import measure_zone_areas
from .zones import Zones

ZONE_COLUMNS = ("period", "feature", "zone", "code", "name", "hectares")
_MAX_LISTED_ZONES = 100


class _OverlapRaster(ClassRaster):
    """A class map, only where another has data too."""

    def __init__(self, path: Path, other_path: Path) -> None:
        super().__init__(path)
        self._other = ClassRaster(other_path)

    def read_codes(self, grid: Grid) -> np.ndarray:
        return np.where(
            self._other.read_codes(grid) == UNMAPPED_CODE, np.uint16(UNMAPPED_CODE), super().read_codes(grid)
        )


def list_zone_rows(maps: dict[str, Path], legend: Legend, zones: Zones) -> list[dict[str, Any]]:
    """Return the rows of zones.csv. `maps` holds each period's classification.tif."""
    return [
        dict(
            zip(
                ZONE_COLUMNS,
                (period, int(feature), name, entry.code, entry.name, round_hectares(hectares)),
                strict=True,
            )
        )
        for period, path in maps.items()
        for feature, name, row in zip(
            zones.features.index, zones.names, _measure_hectares(ClassRaster(path), legend, zones), strict=True
        )
        for entry, hectares in zip(legend, row, strict=True)
    ]


def describe_zone_growth(first: Path, last: Path, legend: Legend, zones: Zones, grid: Grid) -> dict[str, Any]:
    """Return the report's choropleth and table, for the built classes or else the class that grew most."""
    before, after = (_measure_hectares(_OverlapRaster(*pair), legend, zones) for pair in ((first, last), (last, first)))
    net = after - before
    indices = [index for index, entry in enumerate(legend) if is_built_name(entry.name)] or [
        int(net.sum(axis=0).argmax())
    ]
    growth = np.where(before.any(axis=1), net[:, indices].sum(axis=1), np.nan)
    if np.isnan(growth).all():
        return {}
    order = np.argsort(-growth, kind="stable")[: min(_MAX_LISTED_ZONES, np.isfinite(growth).sum())]
    return {
        "subject": format_list(legend[index].name for index in indices),
        "layout": compute_choropleth_layout(zones.shapes, grid),
        "classes": classify_signed_choropleth(growth),
        "titles": [
            f"{name}: " + ("no data" if np.isnan(value) else f"{format_signed(value)} ha")
            for name, value in zip(zones.names, growth, strict=True)
        ],
        "rows": [(zones.names[index], before[index].sum(), net[index].tolist()) for index in order],
    }


def _measure_hectares(class_map: ClassRaster, legend: Legend, zones: Zones) -> np.ndarray:
    """Return (zones, classes of `legend`)."""
    hectares = np.zeros((len(zones.names), len(legend)))
    with suppress(VectorError):  # no zone has data in this period
        areas = measure_zone_areas(class_map, zones)
        hectares[:, np.searchsorted(legend.codes, areas.legend.codes)] = areas.hectares
    return hectares
