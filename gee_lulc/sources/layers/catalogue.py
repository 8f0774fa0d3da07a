"""Find a layer's STAC items, and read the headers of their files."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any

from shapely.geometry import shape

from ...config.imagery import ImagerySettings
from ...errors import ImageryError, UnreadableFileError
from ...io.raster import read_headers
from ...io.raster_header import RasterHeader
from ..scene_selection import MAX_FAULT_FRACTION, describe_private_link, is_public
from ..stac_items import parse_item_date, resolve_href
from ..stac_search import Catalogue
from .base import LayerRequest


def find_items(
    request: LayerRequest, collection: str, asset_keys: Sequence[str], dates: tuple[date, date]
) -> list[tuple[dict[str, Any], list[str]]]:
    """Return each item of the area and `dates` that has the assets `asset_keys`, and their hrefs."""
    search = ImagerySettings(collection=collection, start=dates[0], end=dates[1])
    items = []
    for item, base, fault in Catalogue(search, request.aoi, []).iter_items(request.location):
        if fault:
            raise ImageryError(fault)
        try:
            is_selected = (
                item["assets"].keys() >= set(asset_keys)
                and dates[0] <= parse_item_date(item) <= dates[1]
                and request.aoi.intersects_footprint(shape(item["geometry"]))
            )
            if is_selected:
                items.append((item, [resolve_href(item["assets"][key]["href"], base) for key in asset_keys]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ImageryError(
                f"item {item.get('id')!r} is not valid STAC ({error!r}). Correct or remove it."
            ) from None
    return items


def read_item_headers(items: Iterable[Sequence[str]], grid_metres: float, notes: list[str]) -> list[list[RasterHeader]]:
    """Return the headers of each item's hrefs. Up to a tenth of the items may be unreadable, and then have none."""
    items, errors = list(items), dict[str, UnreadableFileError]()
    hrefs = [href for item in items for href in item]
    errors |= {href: UnreadableFileError(describe_private_link(href)) for href in hrefs if not is_public(href)}
    headers = read_headers([href for href in hrefs if href not in errors], grid_metres / 2, errors)
    faults = [next(errors[href] for href in item if href in errors) for item in items if errors.keys() & item]
    if len(faults) > MAX_FAULT_FRACTION * len(items):
        raise ImageryError(str(faults[0]))
    notes += [f"Left out one scene. {fault}" for fault in faults]
    return [[] if errors.keys() & item else [headers[href] for href in item] for item in items]
