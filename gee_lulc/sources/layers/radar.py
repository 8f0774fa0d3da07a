"""`sentinel-1`: the median backscatter of each orbit direction, in decibels."""

import numpy as np
import shapely
from shapely.geometry import shape

from ...geo.aoi import Aoi, unwrap_longitudes
from ...geo.grid import LONLAT
from .base import LayerPart, LayerPlan, LayerRequest
from .catalogue import find_items, read_item_headers
from .raster_part import RasterPart, RasterPiece

POLARISATIONS = ("VV", "VH")
CREDIT = "Contains modified Copernicus Sentinel data {year}"
_RTC_CREDIT = "Sentinel-1 RTC by Catalyst for Microsoft, CC BY 4.0"
_MIN_RELATIVE_COVERAGE = 0.95  # of the other direction's, since a gap in one band disables the whole layer there


def select_polarisations(request: LayerRequest) -> list[str]:
    return [POLARISATIONS[index] for index in request.select_bands(POLARISATIONS)]


def select_directions(
    request: LayerRequest, footprints: dict[str, list[shapely.Geometry]], notes: list[str]
) -> list[str]:
    """Return the orbit directions whose `footprints`, in degrees, cover about as much of the AOI as any one's do."""
    areas, grid = {}, request.grid
    for direction in sorted(footprints):
        parts = (Aoi(unwrap_longitudes(part), LONLAT) for part in shapely.get_parts(footprints[direction]))
        extent = shapely.union_all([shapely.make_valid(part.to_grid_crs(grid)) for part in parts])
        areas[direction] = extent.intersection(request.aoi.to_grid_crs(grid)).area
    partial = [name for name, area in areas.items() if area < _MIN_RELATIVE_COVERAGE * max(areas.values())]
    notes += [f"Left out the {name.lower()} passes, which cover only part of the area." for name in partial]
    return [name for name in areas if name not in partial]


def plan_radar(request: LayerRequest) -> LayerPlan:
    polarisations, notes, grid = select_polarisations(request), list[str](), request.grid
    items = find_items(request, "sentinel-1-rtc", [name.lower() for name in polarisations], request.get_dates())
    passes: dict[str, dict[str, list[list[RasterPiece]]]] = {}  # the slices of each pass, by direction
    footprints: dict[str, list[shapely.Geometry]] = {}
    all_headers = read_item_headers((hrefs for _, hrefs in items), grid.pixel_metres, notes)
    for (item, _), headers in zip(items, all_headers, strict=True):
        if headers:
            properties = item["properties"]
            pass_id = f"{properties.get('platform')} {properties.get('s1:datatake_id') or properties.get('datetime')}"
            direction = str(properties.get("sat:orbit_state", "any")).lower()
            pieces = [RasterPiece(header, [1], _mask_invalid_power) for header in headers]
            passes.setdefault(direction, {}).setdefault(pass_id, []).append(pieces)
            footprints.setdefault(direction, []).append(shape(item["geometry"]))
    if not passes:
        raise request.make_no_data_error("Sentinel-1, from {} to {},".format(*request.get_dates()))
    names, parts = [], list[LayerPart]()
    for direction in select_directions(request, footprints, notes):
        for index, polarisation in enumerate(polarisations):
            names.append(f"{polarisation}_{direction}")
            observations = [[pieces[index] for pieces in slices] for slices in passes[direction].values()]
            parts.append(RasterPart(observations, convert=_to_decibels))
    return LayerPlan(
        request.make_bands(names, "decibel"), parts, f"{CREDIT.format(year=request.year)}; {_RTC_CREDIT}", notes
    )


def _mask_invalid_power(power: np.ndarray) -> np.ndarray:
    return np.where(power > 0, power, np.nan).astype(np.float32)


def _to_decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(power)
