"""Select and validate the collection, bands, masks and scenes of an Earth Engine composite."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

import ee

from ..._utils.formatting import format_count, format_list
from ..._utils.urls import redact_secrets
from ...config.imagery import ImagerySettings
from ...core.bands import REFLECTANCE_SCALE
from ...errors import ImageryError, ProjectError
from ...sensors import landsat, sentinel2
from ...sensors.registry import resolve_band_names
from ...sources.search import apply_exclusions, group_by_period, validate_scene_count
from .client import compute_value
from .encoding import select_rows
from .stacks import filter_collection

LEVEL_2A, LEVEL_1C = "COPERNICUS/S2_SR_HARMONIZED", "COPERNICUS/S2_HARMONIZED"
CLOUD_SCORES, SCORE_BAND = "GOOGLE/CLOUD_SCORE_PLUS/V1/S2_HARMONIZED", "cs_cdf"
# The local engine's names are accepted too, so that one project file runs on both engines.
_CATALOGUES = ("earth-search", "planetary-computer")
_ASSET_PATTERN = re.compile(r"(projects/[^/]+/assets|users/[^/]+)(/[\w-]+)+")
_COLLECTIONS = dict.fromkeys((None, LEVEL_2A, "sentinel-2-l2a", "sentinel-2-c1-l2a"), LEVEL_2A)
_COLLECTIONS |= dict.fromkeys((LEVEL_1C, "sentinel-2-l1c"), LEVEL_1C)
LANDSAT_COLLECTIONS = [f"LANDSAT/{name}/C02/T1_L2" for name in ("LT04", "LT05", "LE07", "LC08", "LC09")]
_LANDSAT_PROPERTIES = ("system:index", "system:time_start", "CLOUD_COVER", "SPACECRAFT_ID")
_PROPERTIES = ("system:index", "system:time_start", "CLOUDY_PIXEL_PERCENTAGE", "PROCESSING_BASELINE")


@dataclass(frozen=True)
class CollectionSource:
    """The [imagery] settings resolved for Earth Engine. `from_settings` validates them without a request."""

    collection: str
    bands: list[str]
    masks: list[str]  # names of the cloud mask layers
    asset_id: str | None = None  # an exported composite, which replaces the collection's scenes

    @property
    def is_landsat(self) -> bool:
        return self.collection == landsat.LANDSAT.collection

    @classmethod
    def from_settings(cls, imagery: ImagerySettings) -> "CollectionSource":
        if len(imagery.source) == 1 and _ASSET_PATTERN.fullmatch(asset_id := imagery.source[0]):
            source = cls.from_settings(imagery.model_copy(update={"source": []}))
            return cls(source.collection, source.bands, [], asset_id)
        if unsupported_sources := [source for source in imagery.source if source.lower() not in _CATALOGUES]:
            raise ProjectError(
                f"imagery.source: Earth Engine reads its own copy of the imagery, and can't read "
                f"{redact_secrets(format_list(unsupported_sources))}. Remove the key, give the id of one "
                'exported composite, or set engine = "local".'
            )
        for key in ("band_names", "scale", "offset"):
            if getattr(imagery, key) is not None:
                raise ProjectError(f"imagery.{key} describes a file, and Earth Engine reads none. Remove the key.")
        if imagery.sensor == "generic":
            raise ProjectError(
                'imagery.sensor: "generic" describes files, which Earth Engine can\'t read. Use engine = "local".'
            )
        if imagery.sensor == landsat.LANDSAT.name or imagery.collection == landsat.LANDSAT.collection:
            return cls._from_landsat_settings(imagery)
        if imagery.collection not in _COLLECTIONS:
            raise ProjectError(
                f"imagery.collection: {imagery.collection!r} can't be used on Earth Engine. Give {LEVEL_2A} "
                f"or {LEVEL_1C}, whose values mean the same in every year."
            )
        collection = _COLLECTIONS[imagery.collection]
        available_bands = [band for band in sentinel2.BANDS if band != "B10" or collection == LEVEL_1C]
        bands = _select_bands(imagery, collection, available_bands, sentinel2.DEFAULT_BANDS)
        if imagery.cloud_mask == "scl" and collection == LEVEL_1C:
            raise ImageryError(f'imagery.cloud_mask: {LEVEL_1C} has no SCL. Use cloud_mask = "cloud-score".')
        auto_masks = ["SCL", "QA60"] if collection == LEVEL_2A else ["QA60"]
        masks = {"auto": auto_masks, "scl": ["SCL"], "qa60": ["QA60"], "cloud-score": [SCORE_BAND], "none": []}
        return cls(collection, bands, masks[imagery.cloud_mask])

    @classmethod
    def _from_landsat_settings(cls, imagery: ImagerySettings) -> "CollectionSource":
        collection, bands = landsat.LANDSAT.collection, landsat.LANDSAT.default_bands
        if imagery.collection not in (None, collection) or imagery.sensor not in (None, landsat.LANDSAT.name):
            raise ProjectError("imagery.collection does not belong to imagery.sensor. Remove the collection.")
        if imagery.cloud_mask not in ("auto", "none"):
            raise ProjectError(f'imagery.cloud_mask: Landsat has no "{imagery.cloud_mask}" mask. Use "auto".')
        masks = ["QA_PIXEL"] if imagery.cloud_mask == "auto" else []
        return cls(collection, _select_bands(imagery, "Landsat 4 to 9", bands, bands), masks)


def _select_bands(imagery: ImagerySettings, title: str, available: Sequence[str], defaults: Sequence[str]) -> list[str]:
    bands = resolve_band_names(imagery.bands or defaults, available)
    if missing_bands := [band for band in bands if band not in available]:
        raise ProjectError(
            f"imagery.bands: {title} has no {format_list(missing_bands)}. Choose from {format_list(available, 20)}."
        )
    return bands


def find_scenes(
    source: CollectionSource, imagery: ImagerySettings, search_geometry: ee.Geometry, notes: list[str]
) -> list[dict[str, Any]]:
    """Return scene records for run.json from one request, sorted by acquisition, then by ascending baseline."""

    def load_collection(name: str) -> ee.ImageCollection:
        return filter_collection(name, search_geometry, [(period.start, period.end) for period in imagery.periods])

    needs_scores = SCORE_BAND in source.masks
    score_ids_query = load_collection(CLOUD_SCORES).aggregate_array("system:index") if needs_scores else ee.List([])
    collections, properties = (
        (LANDSAT_COLLECTIONS, _LANDSAT_PROPERTIES) if source.is_landsat else ([source.collection], _PROPERTIES)
    )
    queries = [select_rows(load_collection(collection), properties) for collection in collections]
    qa60_ids_query = ee.List([])
    if "QA60" in source.masks:  # some scenes lack the band
        has_qa60 = ee.Filter.listContains("system:band_names", "QA60")
        qa60_ids_query = load_collection(source.collection).filter(has_qa60).aggregate_array("system:index")
    *tables, scored_ids, qa60_ids = compute_value(ee.List([*queries, score_ids_query, qa60_ids_query]))
    all_rows = [row for table in tables for row in table]
    if not all_rows:
        date_ranges = format_list(f"{period.start} to {period.end}" for period in imagery.periods)
        coverage = (
            "Landsat starts in August 1982, and is patchy before 1999"
            if source.is_landsat
            else f'Level-2A starts in March 2017 and is patchy until 2019; collection "{LEVEL_1C}" starts in June 2015'
        )
        raise ImageryError(
            f"{source.collection} has no scene of the aoi from {date_ranges}. Check the aoi and the dates: {coverage}."
        )
    all_rows = apply_exclusions(
        all_rows, [_identify_row(source, imagery, *row[:2]) for row in all_rows], imagery, notes
    )
    low_cloud_rows = [row for row in all_rows if row[2] <= imagery.cloud_limit]
    selected_rows = [row for row in low_cloud_rows if not needs_scores or row[0] in scored_ids]
    filter_summary = (
        f"Of {format_count(len(all_rows), 'scene')} of the aoi and dates, the filters removed "
        f"{len(all_rows) - len(low_cloud_rows)} over {imagery.cloud_limit:g}% cloud"
    ) + (f", {len(low_cloud_rows) - len(selected_rows)} with no Cloud Score+." if needs_scores else ".")
    if not selected_rows:
        min_cloud_percent = min(row[2] for row in all_rows)
        hint = f"The clearest has {min_cloud_percent:.1f}% cloud: raise imagery.max_cloud, or widen the dates."
        raise ImageryError(
            f"No scene is left. {filter_summary} " + ('Use cloud_mask = "auto".' if low_cloud_rows else hint)
        )
    if len(selected_rows) < len(all_rows):
        notes.append(filter_summary)
    validate_scene_count(len(selected_rows))
    scenes = [_make_scene_record(source, row[0] in qa60_ids, *row) for row in selected_rows]
    _validate_scene_masks(scenes, source, imagery)
    return sorted(scenes, key=lambda scene: (scene["acquisition"], scene["processing"], scene["id"]))


def group_scenes_by_period(scenes: list[dict[str, Any]], imagery: ImagerySettings) -> list[list[dict[str, Any]]]:
    return group_by_period(scenes, [date.fromisoformat(scene["date"]) for scene in scenes], imagery)


def _identify_row(
    source: CollectionSource, imagery: ImagerySettings, system_index: str, timestamp_ms: int
) -> tuple[list[str], date]:
    """Return a scene's ids and date. A STAC id with its date and tile counts, so that both engines accept it."""
    parts = system_index.split("_")
    date_stamp, tile = (parts[2], parts[1]) if source.is_landsat else (system_index[:8], system_index[-5:])
    aliases = [entry for entry in imagery.exclude if date_stamp in entry and tile in entry.upper()]
    return [_get_asset_id(source, system_index), *aliases], datetime.fromtimestamp(timestamp_ms / 1000, UTC).date()


def _get_asset_id(source: CollectionSource, system_index: str) -> str:
    collection = f"LANDSAT/{system_index[:4]}/C02/T1_L2" if source.is_landsat else source.collection
    return f"{collection}/{system_index}"


def _make_scene_record(
    source: CollectionSource, has_qa60: bool, system_index: str, timestamp_ms: int, cloud_percent: float, baseline: str
) -> dict[str, Any]:
    acquisition_date = datetime.fromtimestamp(timestamp_ms / 1000, UTC).date()
    has_qa60 = has_qa60 and not sentinel2.is_in_qa60_gap(acquisition_date)
    masks = [layer for layer in source.masks if layer != "QA60" or has_qa60]
    record = {
        "id": _get_asset_id(source, system_index),
        "date": acquisition_date.isoformat(),
        "acquisition": system_index.split("_")[0],  # the overpass start time, which is the same for all its tiles
        "processing": baseline,
        "cloud": round(cloud_percent, 2),
        "mask": "+".join(masks).replace(SCORE_BAND, "Cloud Score+") or "none",
        "scale": REFLECTANCE_SCALE,
        "offset": 0,
        "offset_reason": "Earth Engine's harmonised collection has none",
    }
    if not source.is_landsat:
        return record
    satellite, path_and_row, date_stamp = system_index.split("_")
    return record | {
        "acquisition": f"{satellite}_{path_and_row[:3]}_{date_stamp}",
        "cloud": record["cloud"] if cloud_percent >= 0 else None,  # -1 means that it was not computed
        "scale": landsat.SCALE,
        "offset": round(landsat.OFFSET / REFLECTANCE_SCALE),
        "offset_reason": "Collection 2's fixed scaling",
    }


def _validate_scene_masks(scenes: list[dict[str, Any]], source: CollectionSource, imagery: ImagerySettings) -> None:
    unmasked_ids = [scene["id"].rpartition("/")[2] for scene in scenes if scene["mask"] == "none"]
    if source.masks and unmasked_ids:
        suggested_mask = '"auto", which applies SCL too' if source.collection == LEVEL_2A else '"cloud-score"'
        gap_start, gap_end = sentinel2.QA60_GAP
        raise ImageryError(
            f'imagery.cloud_mask = "{imagery.cloud_mask}" can\'t mask {format_count(len(unmasked_ids), "scene")}: '
            f"each has no or an empty QA60 band, like all scenes from {gap_start} to {gap_end}. "
            f"Use cloud_mask = {suggested_mask}. Scenes: {format_list(unmasked_ids, 4)}."
        )
