"""Build scenes from standalone rasters: band stacks, one file per band, and the shards of an export.

Files form one scene unless their names, directories or metadata give different dates.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from pathlib import PurePath
from urllib.parse import unquote

from .._utils.formatting import format_count, format_list
from .._utils.urls import is_url, redact_secrets
from ..config.imagery import ImagerySettings
from ..core.bands import OFFSET_TAG, SCALE_TAG
from ..errors import ImageryError
from ..geo.grid import Grid, is_same_crs
from ..io.raster_header import RasterHeader
from ..sensors import registry, sentinel2
from ..sensors.base import Sensor
from ..sensors.registry import get_mask_rules
from .acquisitions import assign_acquisitions
from .provenance import BASELINE_PATTERN, Provenance, parse_dates, parse_provenance
from .scene import Asset, Calibration, Scene, get_baseline_calibration
from .sensor_evidence import match_file_sensors

SUFFIXES = (".tif", ".tiff", ".jp2")


def read_files(
    headers: dict[str, RasterHeader], root: PurePath, imagery: ImagerySettings, notes: list[str]
) -> list[Scene]:
    """Group the rasters in `headers` into scenes. Dates are parsed from each path, starting at `root`."""
    file_names = {href: _get_relative_name(root, href) for href in headers}
    sensors = dict(
        zip(headers, match_file_sensors([(file_names[href], headers[href]) for href in headers], imagery), strict=True)
    )
    first_sensor = next(iter(sensors.values()))
    band_names = imagery.band_names and list(map(first_sensor.normalise_band_name, imagery.band_names))
    names_by_href = {
        href: _resolve_band_names(file_names[href], header, sensors[href], band_names)
        for href, header in headers.items()
    }
    selected_files = {href: names for href, names in names_by_href.items() if any(map(_is_sensor_band, names))}
    if not selected_files:
        selected_files = _select_unrecognised_files(headers, names_by_href, band_names, notes)
    selected_files |= {href: names for href, names in names_by_href.items() if set(names) & set(imagery.bands or ())}
    if ignored_names := [PurePath(file_names[href]).name for href in headers if href not in selected_files]:
        notes.append(
            f"Left out {format_count(len(ignored_names), 'file')} with no known band: {format_list(ignored_names, 5)}."
        )
    scenes: list[Scene] = []
    provenances: dict[int, Provenance] = {}  # by id(scene)
    for href in sorted(selected_files, key=lambda href: (headers[href].grid.pixel_metres, href)):
        header, name = headers[href], file_names[href]
        if header.alpha_band and _is_sensor_band(selected_files[href][header.alpha_band - 1]):
            header = replace(header, alpha_band=0)  # imagery.band_names overrides the file's tag
        assets = {
            band: Asset(href, band_number, header) for band_number, band in enumerate(selected_files[href], 1) if band
        }
        provenance = parse_provenance(name, header.tags, notes)
        acquisition_date = provenance.day
        colocated_scenes = [
            scene
            for scene in scenes
            if provenance.matches_overpass(provenances[id(scene)])
            and provenance.matches_period(provenances[id(scene)])
            and _has_same_footprint(scene, header.grid)
        ]
        if target_scene := next((scene for scene in colocated_scenes if _can_merge_assets(assets, scene)), None):
            target_scene.assets = assets | target_scene.assets
            continue
        for scene in colocated_scenes:
            duplicate_href = next(scene.assets[band].href for band in assets if band in scene.assets)
            _validate_duplicate_files(name, file_names[duplicate_href], acquisition_date, list(assets))
        baseline = re.search(BASELINE_PATTERN, name)
        processing = f"{baseline[1]}.{baseline[2]}" if baseline else header.tags.get("PROCESSING_BASELINE", "")
        calibration = get_declared_calibration(name, header, processing, list(assets))
        scenes.append(
            Scene(
                name,
                "file",
                assets,
                acquisition_date,
                str(acquisition_date or ""),
                processing,
                calibration=calibration,
                sensor_name=get_declared_sensor_name(sensors[href], assets),
            )
        )
        provenances[id(scenes[-1])] = provenance
    if not any(scene.bands for scene in scenes):
        raise ImageryError(f"{root} has a cloud mask but no bands. Put the band files in the same directory.")
    scenes = [scene for scene in scenes if scene.bands]
    assign_acquisitions(scenes, [provenances[id(scene)] for scene in scenes])
    used_hrefs = {asset.href for scene in scenes for asset in scene.assets.values()}
    if unused_names := [file_names[href] for href in selected_files if href not in used_hrefs]:
        notes.append(
            f"Left out {format_count(len(unused_names), 'file')} with only a cloud mask that matches no scene, "
            f"or bands that another file has at a finer resolution: {format_list(unused_names, 5)}."
        )
    return scenes


def _validate_duplicate_files(name: str, duplicate_name: str, acquisition_date: date | None, bands: list[str]) -> None:
    """Raise `ImageryError` unless two files with the same bands and footprint are unambiguously one acquisition."""
    if bands == ["band1"]:
        raise ImageryError(
            f"{name} and {duplicate_name} hold a band each, and their names don't say which. "
            "Name them like B02.tif and B8A.tif."
        )
    if acquisition_date is None:
        raise ImageryError(
            f"{name} and {duplicate_name} have the same bands and footprint, and neither has a date. "
            "Give only one, or put each one's date in its file or directory name, as YYYY-MM-DD."
        )
    if not re.search(BASELINE_PATTERN, name) and parse_dates(name, []) != parse_dates(duplicate_name, []):
        raise ImageryError(
            f"{name} and {duplicate_name} have more than one date in their names, "
            f"and both would count as {acquisition_date}. Leave only the date of acquisition in each name."
        )


def get_declared_sensor_name(sensor: Sensor, names: Iterable[str]) -> str | None:
    """Return the name that a scene with these layers must carry, if one of them belongs to `sensor`."""
    mask_layers = [rule.layer for rule in sensor.mask_rules]
    has_layer = any(name in mask_layers or name.partition("_")[0] in sensor.roles for name in names)
    return sensor.declared_name if has_layer or sensor.keeps_values else None


def _is_sensor_band(name: str | None) -> bool:
    return any(name in sensor.roles for sensor in registry.SENSORS) or name in get_mask_rules()


def _resolve_band_names(
    name: str, header: RasterHeader, sensor: Sensor, configured_names: list[str] | None
) -> list[str | None]:
    """Return a name per band: the configured name, the sensor's name or the description; None for an ignored band."""
    descriptions = [text or "" for text in header.descriptions]
    if configured_names and len(configured_names) == len(descriptions):
        return list(configured_names)
    if configured_names and header.alpha_band and len(configured_names) == len(descriptions) - 1:
        return [*configured_names[: header.alpha_band - 1], None, *configured_names[header.alpha_band - 1 :]]
    path_band = sensor.match_band_name(PurePath(name).stem)
    if descriptions == [""] and not path_band and not sentinel2.is_quality_layer(PurePath(name).stem):
        directory_name = PurePath(name).parent.name  # one directory per band, with one file per date
        path_band = (
            sensor.match_band_name(directory_name)
            if directory_name.isalnum() and parse_dates(PurePath(name).stem, [])
            else None
        )
    if path_band and (
        len(descriptions) == 1 or (len(descriptions) == 2 and not sensor.match_band_name(descriptions[0]))
    ):
        return [path_band, None][: len(descriptions)]  # a browser download may add its data mask as a second band
    # b1, b2, ... is how Earth Engine numbers bands that have no names.
    if all(
        re.fullmatch(rf"|b{band_number}|(?i:band|layer)[ _]?0*{band_number}", text)
        for band_number, text in enumerate(descriptions, 1)
    ):
        return [f"band{band_number}" for band_number in range(1, len(descriptions) + 1)]
    matched_bands = [sensor.match_band_name(text) for text in descriptions]
    names: list[str | None] = []
    for band_number, (text, band) in enumerate(zip(descriptions, matched_bands, strict=True), 1):
        if band and matched_bands.count(band) == 1:
            names.append(band)
        elif not sentinel2.is_quality_layer(text):
            names.append(text if text and descriptions.count(text) == 1 else f"band{band_number}")
        else:
            names.append(None)
    return names


def _select_unrecognised_files(
    headers: dict[str, RasterHeader],
    names_by_href: dict[str, list[str | None]],
    configured_names: list[str] | None,
    notes: list[str],
) -> dict[str, list[str | None]]:
    """Select the imagery if no file has a sensor band: the files that match `configured_names`, or have most bands."""
    band_counts = {href: len(names) - bool(headers[href].alpha_band) for href, names in names_by_href.items()}
    max_band_count = max(band_counts.values())
    matching_files = {
        href: names for href, names in names_by_href.items() if list(filter(None, names)) == configured_names
    }
    if configured_names and not matching_files:
        raise ImageryError(
            f"imagery.band_names has {format_count(len(configured_names), 'name')}, "
            f"but {redact_secrets(next(iter(headers)))} has "
            f"{format_count(len(next(iter(names_by_href.values()))), 'band')}. Give one name for each band, in order."
        )
    if not configured_names and any("band1" in names for names in names_by_href.values()):
        notes.append(
            "The image's bands have no names, so they are called band1, band2 and so on. "
            "For true colour and cloud masks, name them with band_names under [imagery]."
        )
    return matching_files or {
        href: names for href, names in names_by_href.items() if band_counts[href] == max_band_count
    }


def _get_relative_name(root: PurePath, href: str) -> str:
    if is_url(href):  # the query may hold secrets, and the dates in a signature are not acquisition dates
        return unquote(redact_secrets(href))
    path = PurePath(re.sub(r"^/vsizip/\{(.*)\}", r"\1", href))
    return (path.relative_to(root.parent) if path.is_relative_to(root.parent) else path).as_posix()


def _has_same_footprint(scene: Scene, grid: Grid) -> bool:
    scene_grid = next(iter(scene.assets.values())).grid
    if not is_same_crs(scene_grid.crs, grid.crs):
        return False
    return (
        scene_grid.footprint.intersection(grid.footprint).area > 0.8 * scene_grid.footprint.union(grid.footprint).area
    )


def _can_merge_assets(assets: dict[str, Asset], scene: Scene) -> bool:
    """Return whether each of `assets` is new to `scene`, or duplicates one of its bands at a coarser resolution."""
    return all(
        band not in scene.assets or scene.assets[band].grid.pixel_metres < 0.9 * asset.grid.pixel_metres
        for band, asset in assets.items()
    )


def get_declared_calibration(name: str, header: RasterHeader, baseline: str, layers: list[str]) -> Calibration:
    if SCALE_TAG in header.tags:
        return Calibration(float(header.tags[SCALE_TAG]), float(header.tags[OFFSET_TAG]), "the file's reflectance tags")
    if header.scales[0] != 1:
        return Calibration(
            header.scales[0], header.offsets[0], "the file's own scale and offset", is_offset_unreliable=True
        )
    if re.search(r"\d\d[_:]\d\d_Sentinel-2_L(1C|2A)_", name):
        full_scale = {"uint8": 255, "uint16": 65535}.get(header.dtype, 1)
        return Calibration(1 / full_scale, 0.0, "a browser download, which has no offset")
    if "QA60" in layers or "harmonized" in name.lower():
        return Calibration(None, 0.0, "an Earth Engine export, which has no offset")
    if re.fullmatch(r"\d\d\.\d\d", baseline) and header.dtype in ("uint16", "int16"):
        return get_baseline_calibration(float(baseline), is_unreliable=True)
    return Calibration()
