"""Find STAC items by searching an API or by traversing a static catalogue."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from .._utils.formatting import format_count, format_list
from .._utils.parallel import open_thread_pool
from .._utils.urls import is_url, redact_error, redact_secrets
from ..config.imagery import ImagerySettings
from ..errors import ImageryError, OutageError, ReadError
from ..geo.aoi import Aoi
from ..io import http
from ..sensors import landsat
from ..sensors.registry import DEFAULT_SENSOR, get_sensor
from .scene import Scene
from .search import validate_scene_count, validate_search_bounds
from .stac_items import read_item, resolve_href

CATALOGUE_URLS = {
    "earth-search": "https://earth-search.aws.element84.com/v1",
    "planetary-computer": "https://planetarycomputer.microsoft.com/api/stac/v1",
}
PAGE_SIZE, SMALL_PAGE_SIZE = 100, 20  # Earth Search returns HTTP 500 if a page is too large
LARGE_PAGE_RETRY_SECONDS = 5
MAX_DOCUMENTS = 50_000


def is_stac(path: Path) -> bool:
    """Return whether the JSON file at `path` is a STAC document, as opposed to another kind of sidecar."""
    with path.open("rb") as file:
        return b'"stac_version"' in file.read(1_000_000)


class FoundItem(NamedTuple):
    content: dict[str, Any]
    base: str  # the location that its links are relative to
    fault: str = ""  # why its document can't be read


class Catalogue:
    """A reader of STAC documents, which visits each location once."""

    def __init__(self, imagery: ImagerySettings, aoi: Aoi | None, notes: list[str]) -> None:
        self.imagery, self.aoi, self.notes = imagery, aoi, notes
        self.visited: set[str] = set()

    def iter_scenes(self, root: str) -> Iterator[Scene]:
        sensor_name = "generic" if self.imagery.sensor == "generic" else None  # an item identifies the others
        for item, base, fault in self.iter_items(root):
            yield Scene(item["id"], "product", {}, fault=fault) if fault else read_item(item, base, sensor_name)

    def iter_items(self, root: str) -> Iterator[FoundItem]:
        """Traverse the catalogue at `root` breadth first, reading the documents of each level concurrently."""
        relations = {root: "root"}  # by location
        with open_thread_pool(http.MAX_CONNECTIONS if is_url(root) else 1) as pool:
            while relations := self._mark_visited(relations):
                results, relations = pool.map(self._read_location, relations, relations.values()), {}
                for items, links in results:
                    yield from items
                    relations |= links

    def _mark_visited(self, relations: dict[str, str]) -> dict[str, str]:
        """Return those of `relations` whose location is new."""
        relations = {href if is_url(href) else str(Path(href).resolve()): rel for href, rel in relations.items()}
        relations = {location: rel for location, rel in relations.items() if location not in self.visited}
        self.visited |= set(relations)
        if len(self.visited) > MAX_DOCUMENTS:
            raise ImageryError(
                f"The catalogue has more than {MAX_DOCUMENTS:,} files, which is the limit. Give a "
                "part of it as the source."
            )
        return relations

    def _read_location(self, location: str, relation: str) -> tuple[list[FoundItem], dict[str, str]]:
        """Return the items of a document, and the relation of each document that it links to, by location."""
        try:
            document = _read_document(location)
        except ImageryError as error:
            if relation != "item" or isinstance(error, OutageError):
                raise
            return [FoundItem({"id": Path(redact_secrets(location)).stem}, location, str(error))], {}
        links = [link for link in document.get("links", []) if isinstance(link, dict) and "href" in link]
        search_links = [link for link in links if link.get("rel") == "search"]
        if is_url(location) and document.get("type") == "Catalog" and search_links:
            return self._search_items(location, search_links), {}
        if document.get("type") == "Feature":
            return [FoundItem(document, location)], {}
        return [FoundItem(item, location) for item in document.get("features", [])], {
            resolve_href(link["href"], location): link["rel"]
            for link in links
            if link.get("rel") in ("child", "item", "items", "next")
        }

    def _search_items(self, url: str, search_links: list[dict[str, Any]]) -> list[FoundItem]:
        aoi, items = validate_search_bounds(self.imagery, self.aoi), dict[str, dict[str, Any]]()
        collection = self.imagery.collection or (get_sensor(self.imagery.sensor) or DEFAULT_SENSOR).collection
        search = _ItemSearch(url, search_links, collection)
        for period in self.imagery.periods:
            for box in aoi.bounding_boxes:
                items |= search.find_items(box, period.start, period.end)
                validate_scene_count(len(items))
        if tier_2_ids := [
            key for key in items if re.fullmatch(landsat.PRODUCT_ID_PATTERN, str(key)) and key.endswith("T2")
        ]:
            self.notes.append(
                f"Left out {format_count(len(tier_2_ids), 'Tier 2 scene')}, whose registration may be off by several "
                f"pixels: {format_list(tier_2_ids, 3)}."
            )
        items = {key: item for key, item in items.items() if key not in tier_2_ids}
        return [FoundItem(item, _get_item_base_url(item, url)) for item in items.values()]


class _ItemSearch:
    """The item search of a STAC API. Cloud cover is filtered later, so that messages can count the removed scenes."""

    def __init__(self, url: str, search_links: list[dict[str, Any]], collection: str) -> None:
        link = max(search_links, key=lambda link: link.get("method") == "POST")
        self.url, self.search_url, self.collection = url, resolve_href(link["href"], url), collection
        # POST is optional in the specification, and an API need not advertise it.
        self.attempts = [("POST", PAGE_SIZE), ("POST", SMALL_PAGE_SIZE)]
        if link.get("method") != "POST":
            self.attempts[1:] = [("GET", PAGE_SIZE), ("GET", SMALL_PAGE_SIZE)]

    def find_items(self, box: tuple[float, ...], start: date, end: date) -> dict[str, dict[str, Any]]:
        """Return the items by id. If fewer arrive than the API reports, each half of the dates is searched again."""
        received, matched_count = self._request_with_fallback(box, start, end)
        items = {item.get("id"): item for item in received}
        if len(items) < matched_count and start < end:
            middle = start + (end - start) // 2
            items |= self.find_items(box, start, middle) | self.find_items(box, middle + timedelta(days=1), end)
        if max(len(items), len(received)) < matched_count:  # a catalogue may list, and count, an item twice
            raise ImageryError(
                f"The catalogue at {redact_secrets(self.url)} matched {matched_count} items from {start} to {end}, but "
                f"returned only {len(items)}. Run again, or use another imagery.source."
            )
        return items

    def _request_with_fallback(self, box: tuple[float, ...], start: date, end: date) -> tuple[list[Any], int]:
        while len(self.attempts) > 1:
            with suppress(ReadError, ValueError):
                return self._request_pages(box, start, end, LARGE_PAGE_RETRY_SECONDS)
            self.attempts.pop(0)
        try:
            return self._request_pages(box, start, end, None)
        except (ReadError, ValueError) as error:
            raise _make_request_error(self.url, error) from None

    def _request_pages(
        self, box: tuple[float, ...], start: date, end: date, retry_seconds: float | None
    ) -> tuple[list[Any], int]:
        """Return the items of all pages, and the number that the API reports to match, or 0."""
        from pystac_client import ItemSearch
        from pystac_client.stac_api_io import StacApiIO

        class RetryingIo(StacApiIO):
            def request(self, href: str, method: Any = None, headers: Any = None, parameters: Any = None) -> str:
                payload = {"json" if method == "POST" else "params": parameters}
                return json.dumps(http.fetch_json(href, method or "GET", retry_seconds, headers=headers, **payload))

            def read_text(self, source: Any, *arguments: Any, **options: Any) -> str:
                if not is_url(getattr(source, "href", source)):  # the base class would open a local file
                    raise ValueError("a page links to something that is not a web address")
                return super().read_text(source, *arguments, **options)

        method, page_size = self.attempts[0]
        search = ItemSearch(
            self.search_url,
            method=method,
            stac_io=RetryingIo(),
            collections=[self.collection],
            bbox=list(box),
            datetime=f"{start}T00:00:00Z/{end}T23:59:59.999999Z",
            limit=page_size,
        )
        items, counts = list[Any](), []
        for page in search.pages_as_dicts():
            items += page["features"]
            counts.append(page.get("numberMatched") or page.get("context", {}).get("matched") or 0)
            validate_scene_count(max(counts[0], len(items)))
        return items, counts[0] if counts else 0


def _read_document(location: str) -> dict[str, Any]:
    try:
        document = http.fetch_json(location) if is_url(location) else json.loads(Path(location).read_bytes())
    except FileNotFoundError:
        raise ImageryError(
            f"{redact_secrets(location)}: no such file, though the catalogue links to it. Restore it."
        ) from None
    except ReadError as error:
        raise _make_request_error(location, error) from None
    except ValueError:
        document = None
    if isinstance(document, list):
        return {"features": document}
    if not isinstance(document, dict):
        raise ImageryError(f"{redact_secrets(location)} is not a STAC catalogue, as it is not JSON. Check the source.")
    return document


def _get_item_base_url(item: dict[str, Any], api_url: str) -> str:
    """Return the base URL for the item's relative links: its self link, or else `api_url`."""
    self_href = next((link.get("href", "") for link in item.get("links", []) if link.get("rel") == "self"), "")
    return self_href if is_url(self_href) else api_url


def _make_request_error(url: str, error: Exception) -> ImageryError:
    cause = error.cause if isinstance(error, ReadError) else redact_error(error, url)[:300]
    return (OutageError if isinstance(error, OutageError) else ImageryError)(
        f"The catalogue at {redact_secrets(url)} did not answer properly: {cause}. "
        "Check the URL, imagery.collection and the connection, then run again."
    )
