"""Decide which sensor made a set of standalone rasters. A sensor is named only on evidence."""

import re
from itertools import chain
from pathlib import PurePath

from .._utils.formatting import format_list
from ..config.imagery import ImagerySettings
from ..core.bands import SENSOR_TAG
from ..errors import ImageryError
from ..io.raster_header import RasterHeader
from ..sensors import generic
from ..sensors.base import Sensor
from ..sensors.registry import match_scene
from ..sensors.sentinel2 import SENTINEL_2

_LANDSAT_FILE = re.compile(r"(?:L[CETO]?0?|landsat[-_ ]?)([45789])(?=[-_ .]|\d{13})", re.IGNORECASE)
_SENTINEL_2_PATH = re.compile(r"(?<![a-z])(s2[a-d]?|sentinel[-_ ]?2|msil[12][ac])(?![a-z\d])", re.IGNORECASE)
_NUMBERED_LABEL = re.compile(r"(?<![a-z\d])b\d\d?a?(?![a-z\d])", re.IGNORECASE)
_SENTINEL_2_LABEL = re.compile(r"(?<![a-z\d])(b8a|b12|scl|qa60|red.?edge.?[1-4])(?![a-z\d])", re.IGNORECASE)
_SENTINEL_2_METRES = (10, 20)


def match_file_sensors(files: list[tuple[str, RasterHeader]], imagery: ImagerySettings) -> list[Sensor]:
    """Return the sensor of each of `files`, which are relative paths and headers."""
    labels = [[PurePath(name).stem, *filter(None, header.descriptions)] for name, header in files]
    sensors = [_match_file(name, names, header, imagery) for (name, header), names in zip(files, labels, strict=True)]
    all_labels = [*chain(*labels), *(PurePath(name).parent.name for name, _ in files)]
    pixel_metres = min(header.grid.pixel_metres for _, header in files)
    confirmed = confirm_sensor(SENTINEL_2, [name for name, _ in files], all_labels, pixel_metres, imagery)
    return [confirmed if sensor is SENTINEL_2 else sensor for sensor in sensors]


def confirm_sensor(
    sensor: Sensor, paths: list[str], labels: list[str], pixel_metres: float, imagery: ImagerySettings
) -> Sensor:
    """Return `sensor`, or a generic one if only common names, such as "red", suggest that it is Sentinel-2."""
    labels = [*labels, *(imagery.band_names or ())]
    has_label = any(_NUMBERED_LABEL.search(label) or _SENTINEL_2_LABEL.search(label) for label in labels)
    has_evidence = imagery.sensor or has_label or any(map(_SENTINEL_2_PATH.search, paths))
    if sensor is not SENTINEL_2 or has_evidence or not any(map(generic.GENERIC.match_band_name, labels)):
        return sensor
    return generic.UNCONFIRMED_SENTINEL_2 if round(pixel_metres) in _SENTINEL_2_METRES else generic.GENERIC


def _match_file(name: str, labels: list[str], header: RasterHeader, imagery: ImagerySettings) -> Sensor:
    sensor = match_scene(name, labels, header.tags.get(SENSOR_TAG) or imagery.sensor)
    level_2_labels = [label for label in labels if re.search(r"(?<![A-Z\d])SR_B\d(?!\d)", label, re.IGNORECASE)]
    if level_2_labels and sensor.title and not sensor.scene_pattern and not imagery.band_names:
        raise ImageryError(
            f"{name} has Landsat's band names ({format_list(level_2_labels, 3)}), whose meaning differs between "
            "satellites. Put the satellite in its name, such as L5 or L8, or give imagery.band_names."
        )
    is_numbered = any(map(_NUMBERED_LABEL.search, labels)) or labels[0].upper().endswith("QA_PIXEL")
    may_be_level_1 = sensor.name in (SENTINEL_2.name, generic.GENERIC.name) and imagery.sensor != SENTINEL_2.name
    satellite = _LANDSAT_FILE.match(PurePath(name).name)
    if satellite and may_be_level_1 and is_numbered and not any(map(_SENTINEL_2_LABEL.search, labels)):
        return generic.OLI_COUNTS if satellite[1] in "89" else generic.TM_COUNTS
    return sensor
