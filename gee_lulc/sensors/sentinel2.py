"""Constants for Sentinel-2's bands, masks and offset, which both engines use."""

import re
from datetime import date
from typing import Any

from .base import MaskRule, Sensor

_ROLES = {
    "B1": "coastal", "B2": "blue", "B3": "green", "B4": "red", "B5": "rededge071", "B6": "rededge075",
    "B7": "rededge078", "B8": "nir", "B8A": "nir08", "B9": "nir09", "B10": "cirrus", "B11": "swir16", "B12": "swir22",
}  # fmt: skip
BANDS = tuple(_ROLES)
DEFAULT_BANDS = ("B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12")
METRES = dict.fromkeys(BANDS, 20) | dict.fromkeys(("B2", "B3", "B4", "B8"), 10) | dict.fromkeys(("B1", "B9", "B10"), 60)

OFFSET = -0.1  # reflectance to add to products of this baseline or later
OFFSET_BASELINE = 4.0
OFFSET_SINCE = date(2022, 1, 25)
LAUNCH_DATE = date(2015, 6, 23)
SATURATED = 65535

SCL_MASKED = (0, 1, 3, 8, 9, 10, 11)  # no data, defective, cloud shadow, cloud (two classes), cirrus, snow
QA60_GAP = (date(2022, 1, 25), date(2024, 2, 28))  # both days included
CLASSI_LAYERS = ("MSK_CLASSI_OPAQUE", "MSK_CLASSI_CIRRUS")  # QA60's successors

# A bright roof is flagged on nearly every date, but unlike cloud its reflectance is stable.
ROOF_MIN_DATES = 8
ROOF_FLAGGED_FRACTION = 0.8
ROOF_STABLE_FRACTION = 0.75  # of dates, on which the composite's first band must lie...
ROOF_TOLERANCE = 0.15  # ...within this fraction of its median, as must the median of any clear dates

EDGE_FILL = 1  # in every band, this stored value is fill at a scene's edge; in only some bands, it is a dark surface

_COMMON_NAMES = {
    "coastal": "B1", "blue": "B2", "green": "B3", "red": "B4", "rededge1": "B5", "rededge2": "B6", "rededge3": "B7",
    "re1": "B5", "re2": "B6", "re3": "B7", "nir": "B8", "nir08": "B8A", "nirnarrow": "B8A", "narrownir": "B8A",
    "rededge4": "B8A", "nir09": "B9", "cirrus": "B10", "swir16": "B11", "swir1": "B11", "swir22": "B12",
    "swir2": "B12", "scl": "SCL", "qa60": "QA60", "sceneclassification": "SCL",
}  # fmt: skip
_QUALITY_LAYER_PATTERN = re.compile(r"(msk|tci|qa[12]0|aot|wvp|datamask|alpha)", re.IGNORECASE)


def match_band_name(text: str) -> str | None:
    """Return the band or mask layer named in `text`, such as `B02`, `b2`, `blue` or `T33_B02_10m`, or None."""
    if text.upper() in CLASSI_LAYERS:
        return text.upper()
    if is_quality_layer(text):
        return None
    tokens = re.findall(r"[a-z0-9]+", text.lower())
    numbered_bands = {
        f"B{match[1].upper()}" for token in tokens if (match := re.fullmatch(r"b0?([1-9]|1[0-2]|8a)", token))
    }
    if numbered_bands:
        return numbered_bands.pop() if len(numbered_bands) == 1 else None
    tokens = [token for token in tokens if not re.fullmatch(r"[126]0m|raw|median|mean", token)]
    suffixes = ("".join(tokens[start:]) for start in range(len(tokens)))
    return next((_COMMON_NAMES[suffix] for suffix in suffixes if suffix in _COMMON_NAMES), None)


def is_quality_layer(name: str) -> bool:
    """Return whether `name` is an auxiliary layer of a product or export, such as `TCI_R`."""
    return _QUALITY_LAYER_PATTERN.match(name) is not None


def is_nearly_always_flagged(observed_count: Any, flagged_count: Any) -> Any:
    """Return a mask of the pixels whose counts of dates make them candidates for a roof."""
    return (observed_count >= ROOF_MIN_DATES) & (flagged_count >= ROOF_FLAGGED_FRACTION * observed_count - 1e-9)


def is_in_qa60_gap(acquisition_date: date) -> bool:
    return QA60_GAP[0] <= acquisition_date <= QA60_GAP[1]


SENTINEL_2 = Sensor(
    name="sentinel-2",
    title="Sentinel-2",
    attribution="Contains modified Copernicus Sentinel data",
    roles=_ROLES,
    default_bands=DEFAULT_BANDS,
    mask_rules=(
        MaskRule("SCL", "scl", "the scene classification layer (SCL)", class_count=12),
        MaskRule("QA60", "qa60", "QA60 bits 10 and 11", bits=1 << 10 | 1 << 11),  # opaque cloud and cirrus
        *(MaskRule(layer, "qa60", "MSK_CLASSI") for layer in CLASSI_LAYERS),
    ),
    match_band_name=match_band_name,
    collection="sentinel-2-l2a",
)
