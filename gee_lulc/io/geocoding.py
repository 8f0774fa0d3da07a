"""Get boundaries by name from Nominatim, OpenStreetMap's geocoder, within its usage policy."""

import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import requests
from filelock import FileLock
from platformdirs import user_cache_path

from .. import __version__
from .._utils.files import write_json
from .._utils.formatting import format_list
from ..errors import ProjectError

DEFAULT_SERVER_URL = "https://nominatim.openstreetmap.org"
SERVER_VARIABLE = "GEE_LULC_NOMINATIM_URL"  # the policy requires that the server can be changed without a release
CREDIT = "© OpenStreetMap contributors, ODbL"
_MIN_REQUEST_INTERVAL_SECONDS = 1.0


def find_boundary(query: str) -> dict[str, Any]:
    """Return the best polygon match for `query`, as a GeoJSON feature with `name` and `credit` properties."""
    matches = _search_with_cache(" ".join(query.split()))
    for match in matches:
        if (match.get("geometry") or {}).get("type") in ("Polygon", "MultiPolygon"):
            properties = {"name": match["properties"].get("display_name", query), "credit": CREDIT}
            return {"type": "Feature", "properties": properties, "geometry": match["geometry"]}
    names = [match["properties"].get("display_name") for match in matches]
    description = f"only points with no boundary ({format_list(names, 3)})" if names else "nothing"
    raise ProjectError(
        f"--place: OpenStreetMap has {description} for {query!r}. Try the district or municipality, with its country, "
        "or give a boundary file with --aoi."
    )


def _search_with_cache(query: str) -> list[dict[str, Any]]:
    server = os.environ.get(SERVER_VARIABLE, DEFAULT_SERVER_URL).rstrip("/")
    cache_directory = user_cache_path("gee-lulc", ensure_exists=True)
    cache_path = (
        cache_directory / f"place-{hashlib.sha256(f'{server} {query.casefold()}'.encode()).hexdigest()[:24]}.json"
    )
    with FileLock(cache_directory / "nominatim.lock"):
        if not cache_path.exists():
            write_json(cache_path, _request_matches(server, query, cache_directory / "nominatim.last"))
    return json.loads(cache_path.read_bytes())


def _request_matches(server: str, query: str, timestamp_path: Path) -> list[dict[str, Any]]:
    if timestamp_path.exists():
        time.sleep(
            min(
                _MIN_REQUEST_INTERVAL_SECONDS,
                max(0, timestamp_path.stat().st_mtime + _MIN_REQUEST_INTERVAL_SECONDS - time.time()),
            )
        )
    parameters = {"q": query, "format": "geojson", "polygon_geojson": "1", "polygon_threshold": "0.00005", "limit": "5"}
    try:
        response = requests.get(
            f"{server}/search", parameters, headers={"User-Agent": f"gee-lulc/{__version__}"}, timeout=30
        )
        response.raise_for_status()
        return list(response.json()["features"])
    except (requests.RequestException, KeyError, TypeError) as error:
        raise ProjectError(
            f"--place: the geocoder at {server} gave no answer ({str(error)[:200]}). Try again later, set "
            f"{SERVER_VARIABLE} to another server, or give a boundary file with --aoi."
        ) from None
    finally:
        timestamp_path.touch()
