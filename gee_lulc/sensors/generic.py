"""Imagery that no evidence attributes to a calibrated product. It gets no title and no credit."""

import re
from dataclasses import replace

from .base import Sensor
from .landsat import LANDSAT
from .sentinel2 import SENTINEL_2

_ROLES = {name: name for name in ("coastal", "blue", "green", "red")} | {"rededge": "rededge071"}
_ROLES |= {name: name for name in ("nir", "nir08", "swir16", "swir22")}
_SPELLINGS = {name: name for name in _ROLES} | {"nearinfrared": "nir", "swir1": "swir16", "swir2": "swir22"}
_OPTICAL_ROLES = ("blue", "green", "red", "nir", "swir16", "swir22")


def _match_common_name(text: str) -> str | None:
    tokens = re.findall(r"[a-z0-9]+", text.lower())
    suffixes = ("".join(tokens[start:]) for start in range(len(tokens)))
    return next((_SPELLINGS[suffix] for suffix in suffixes if suffix in _SPELLINGS), None)


def _match_band_number(text: str) -> str | None:
    return "QA_PIXEL" if text.upper().endswith("QA_PIXEL") else SENTINEL_2.match_band_name(text)


GENERIC = Sensor(
    name="generic",
    title="",
    roles=_ROLES,
    has_distinct_band_names=False,
    match_band_name=_match_common_name,
    keeps_values=True,
)
# Common names at 10 or 20 m are probably Sentinel-2's, and so are checked for its offset, but that is no proof.
UNCONFIRMED_SENTINEL_2 = replace(SENTINEL_2, name="generic-s2", title="", attribution="", has_distinct_band_names=False)
OLI_COUNTS = replace(  # Landsat 8 and 9 at Level-1
    GENERIC,
    name="generic-oli",
    roles=dict(zip(("B1", "B2", "B3", "B4", "B5", "B6", "B7"), ("coastal", *_OPTICAL_ROLES), strict=True)),
    quantity="counts",
    mask_rules=LANDSAT.mask_rules,
    match_band_name=_match_band_number,
)
TM_COUNTS = replace(
    OLI_COUNTS, name="generic-tm", roles=dict(zip(("B1", "B2", "B3", "B4", "B5", "B7"), _OPTICAL_ROLES, strict=True))
)
