"""Read scenes from the STAC items of Earth Search, Planetary Computer and the Copernicus Data Space."""

import re
from dataclasses import replace
from datetime import UTC, date
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import url2pathname

import shapely
from dateutil.parser import isoparse
from shapely.geometry import shape

from .._utils.urls import is_url, redact_secrets
from ..core.bands import REFLECTANCE_SCALE
from ..errors import ImageryError
from ..sensors import landsat
from ..sensors.base import Sensor
from ..sensors.registry import match_scene
from .safe import parse_acquisition_id
from .scene import Asset, Calibration, Scene, get_baseline_calibration

_OBJECT_STORE_SCHEMES = ("s3://", "gs://", "az://", "abfs://", "abfss://", "ftp://")  # never opened


def resolve_href(href: str, base: str) -> str:
    """Resolve `href` against the document location `base`. A remote document may link only to the network."""
    if is_url(base):
        url = urljoin(base, href)
        if not is_url(url) and not url.startswith(_OBJECT_STORE_SCHEMES):
            raise ImageryError(
                f"{redact_secrets(base)} links to {redact_secrets(href)}, which is not a web address. "
                "A remote catalogue may not refer to local files; use another source."
            )
        return url
    if href.startswith("file:"):
        return url2pathname(urlsplit(href).path)
    if "://" in href:
        return href
    path = Path(base).parent / href
    return str(path if path.exists() else Path(base).parent / unquote(href))


def parse_item_date(item: dict[str, Any]) -> date:
    timestamp = isoparse(item["properties"].get("datetime") or item["properties"]["start_datetime"])
    return (timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp).date()


def read_item(item: dict[str, Any], base: str, sensor_name: str | None = None) -> Scene:
    acquisition_date = None
    try:
        properties = item["properties"]
        acquisition_date = parse_item_date(item)
        band_assets = _find_band_assets(
            item["assets"], sensor := match_scene(str(item["id"]), list(item["assets"]), sensor_name)
        )
        assets = {
            band: Asset(resolve_href(asset["href"], base), band_number)
            for band, (asset, band_number) in band_assets.items()
        }
        product = properties.get("s2:product_uri") or item["id"]
        baseline = _parse_baseline(properties, product)
        first_asset = next((asset for band, (asset, _) in band_assets.items() if band in sensor.roles), {})
        datatake = properties.get("s2:datatake_id") or properties.get("eopf:datatake_id") or product
        cloud_percent = properties.get("eo:cloud_cover")
        return Scene(
            id=str(item["id"]),
            kind="product",
            assets=assets,
            acquisition_date=acquisition_date,
            acquisition=parse_acquisition_id(datatake)
            or landsat.parse_acquisition_id(product)
            or f"{properties.get('platform', '')} {acquisition_date}".strip().lower(),
            processing=f"{baseline or 0:05.2f} {properties.get('s2:generation_time', '')}",
            cloud_percent=None if cloud_percent is None or float(cloud_percent) < 0 else float(cloud_percent),
            footprint=shape(item["geometry"]).buffer(0) if item.get("geometry") else None,
            thermal=_find_thermal_band(item["assets"], base),
            calibration=Calibration(*sensor.calibration, "the sensor's fixed calibration")
            if sensor.calibration
            else _parse_calibration(item, first_asset, baseline),
            sensor_name=sensor.declared_name,
        )
    except (KeyError, TypeError, ValueError, AttributeError, shapely.errors.ShapelyError) as error:
        fault = f"{redact_secrets(base)}: item {item.get('id')!r} is not valid STAC ({error!r}). Correct or remove it."
        return Scene(str(item.get("id")), "product", {}, acquisition_date, fault=fault)


def _find_band_assets(assets: dict[str, Any], sensor: Sensor) -> dict[str, tuple[dict[str, Any], int]]:
    """Return the asset and band number of each band. Keys are sorted, so `B04_10m` precedes `B04_20m`."""
    band_assets: dict[str, tuple[dict[str, Any], int]] = {}
    for key, asset in sorted(assets.items()):
        if not key.endswith("-jp2") and (band := sensor.match_band_name(key)):
            band_assets.setdefault(band, (asset, 1))
    if not set(band_assets) & set(sensor.roles):  # a multi-band asset may hold all bands
        for asset in sorted(assets.values(), key=lambda asset: -len(_get_band_entries(asset))):
            for band_number, entry in enumerate(_get_band_entries(asset), 1):
                if band := sensor.match_band_name(entry.get("name") or entry.get("common_name", "")):
                    band_assets.setdefault(band, (asset, band_number))
    return band_assets


def _find_thermal_band(assets: dict[str, Any], base: str) -> tuple[str, float, float] | None:
    asset = assets.get("lwir11") or assets.get("lwir")
    return (resolve_href(asset["href"], base), *landsat.TEMPERATURE_SCALING) if asset else None


def _get_band_entries(asset: dict[str, Any]) -> list[dict[str, Any]]:
    return [] if "visual" in asset.get("roles", []) else asset.get("eo:bands") or asset.get("bands") or []


def _parse_baseline(properties: dict[str, Any], product: str) -> float | None:
    version = str(properties.get("s2:processing_baseline") or properties.get("processing:version") or "")
    if re.fullmatch(r"\d\d?\.\d\d?", version):
        return float(version)
    match = re.search(r"_N(\d{4})_", product)
    return int(match[1]) / 100 if match else None


def _parse_calibration(item: dict[str, Any], asset: dict[str, Any], baseline: float | None) -> Calibration:
    declared = (asset.get("raster:bands") or [{}])[0]
    scale = declared.get("scale", asset.get("raster:scale"))
    offset = declared.get("offset", asset.get("raster:offset"))
    href, is_offset_applied = asset.get("href", ""), item["properties"].get("earthsearch:boa_offset_applied")
    is_original_file = href.endswith(".jp2")
    if is_offset_applied and not is_original_file:
        return Calibration(scale or REFLECTANCE_SCALE, 0.0, "the catalogue has already removed it")
    # These serve ESA's values unchanged. Other sources may have removed the offset, regardless of the metadata.
    is_trusted = item.get("collection") == "sentinel-2-c1-l2a" or "blob.core.windows.net" in href
    if baseline is not None and scale in (None, REFLECTANCE_SCALE):
        calibration = get_baseline_calibration(baseline, is_unreliable=not is_trusted)
    elif scale is not None:
        calibration = Calibration(
            scale, offset or 0.0, "the catalogue's scale and offset", is_offset_unreliable=not is_trusted
        )
    else:
        return Calibration()
    # Earth Search has removed the offset from many COGs whose flag is false or absent.
    is_earth_search_cog = not is_original_file and (is_offset_applied is not None or "//sentinel-cogs." in href)
    return replace(calibration, needs_evidence=calibration.is_offset_unreliable and is_earth_search_cog)
