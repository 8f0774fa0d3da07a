"""The known sensors, and how imagery is matched to one."""

import re
from collections.abc import Collection, Iterable, Sequence

from ..core.bands import Bands
from .base import MaskRule, Sensor
from .generic import GENERIC, OLI_COUNTS, TM_COUNTS, UNCONFIRMED_SENTINEL_2
from .landsat import LANDSAT, LANDSAT_OLI, LANDSAT_TM
from .sentinel2 import SENTINEL_2

# Sensors with one name are variants, which differ only in how files spell the bands.
SENSORS = [SENTINEL_2, LANDSAT, LANDSAT_OLI, LANDSAT_TM, GENERIC, UNCONFIRMED_SENTINEL_2, OLI_COUNTS, TM_COUNTS]
DEFAULT_SENSOR = SENTINEL_2  # whose band spellings apply where nothing identifies the sensor
UNKNOWN_SENSOR = Sensor(name="", title="")


def get_sensor(name: str | None) -> Sensor | None:
    return next((sensor for sensor in SENSORS if sensor.name == name), None)


def match_scene(path: str, labels: Sequence[str], sensor_name: str | None = None) -> Sensor:
    """Return the sensor whose band spellings apply to a file or a STAC item.

    `labels` are its band descriptions, file name or asset keys, and `sensor_name` is what a setting or a tag declares.
    A name such as `L8` in `path` counts only together with a label of that sensor, or if the sensor is declared.
    """
    upper_labels = {label.upper() for label in labels}
    variants = [sensor for sensor in SENSORS if sensor_name in (None, sensor.name)]
    for component in reversed(path.split("/")):
        for sensor in variants:
            if sensor.scene_pattern and re.search(sensor.scene_pattern, component):
                has_own_label = any(re.search(sensor.label_pattern, label) for label in upper_labels)
                if sensor_name or has_own_label:
                    return sensor
    matches = (sensor for sensor in variants if any(bands <= upper_labels for bands in sensor.identifying_bands))
    return next(matches, get_sensor(sensor_name) or DEFAULT_SENSOR)


def identify_sensor(band_names: Iterable[str], sensor_name: str | None = None) -> Sensor:
    """Return the sensor `sensor_name`, or else the one that these bands identify, or else `UNKNOWN_SENSOR`."""
    base_names = {name.partition("_")[0] for name in band_names}
    matches = (sensor for sensor in SENSORS if sensor.has_distinct_band_names and base_names & sensor.roles.keys())
    return get_sensor(sensor_name) or next(matches, UNKNOWN_SENSOR)


def identify_bands(names: Sequence[str], scale: float, offset: float) -> Bands:
    return identify_sensor(names).get_band_specs(names, scale, offset)


def resolve_band_names(names: Iterable[str], available: Collection[str] = ()) -> list[str]:
    """Return each name that a user typed as it is spelled in `available`, or else as the default sensor spells it."""

    def resolve_name(name: str) -> str:
        spellings = [name, *(sensor.normalise_band_name(name) for sensor in SENSORS)]
        return next((item for item in spellings if item in available), DEFAULT_SENSOR.normalise_band_name(name))

    return list(map(resolve_name, names))


def get_mask_rules() -> dict[str, MaskRule]:
    """Return every sensor's rules, by layer name."""
    return {rule.layer: rule for sensor in SENSORS for rule in sensor.mask_rules}
