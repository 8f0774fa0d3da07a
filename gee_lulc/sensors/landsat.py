"""Landsat 4 to 9, Collection 2 Level-2. Bands have STAC common names, as their numbers differ between satellites."""

import re
from dataclasses import replace
from functools import partial

from .base import MaskRule, Sensor

# Satellite, level, path, row, acquisition date, processing date (which STAC ids omit) and tier.
PRODUCT_ID_PATTERN = r"(L[CETO]0[4-9])_(L2S[PR])_(\d{3})(\d{3})_(\d{8})(?:_(\d{8}))?_02_(T1|T2|RT)"
SCALE, OFFSET = 2.75e-5, -0.2
TEMPERATURE_SCALING = 0.00341802, 149.0  # to kelvin
METRES = 30
TM_BANDS = {"SR_B1": "blue", "SR_B2": "green", "SR_B3": "red", "SR_B4": "nir08", "SR_B5": "swir16", "SR_B7": "swir22"}
OLI_BANDS = {
    "SR_B1": "coastal", "SR_B2": "blue", "SR_B3": "green", "SR_B4": "red", "SR_B5": "nir08", "SR_B6": "swir16",
    "SR_B7": "swir22",
}  # fmt: skip
_ROLES = {band: band for band in OLI_BANDS.values()} | {"nir08": "nir"}  # Landsat's only near-infrared band
_SPELLINGS = {band: band for band in _ROLES} | {"nir": "nir08", "swir1": "swir16", "swir2": "swir22"}


def get_numbered_bands(satellite: str) -> dict[str, str]:
    """Return the common name of each of USGS's band names, for a satellite such as `LE07`."""
    return OLI_BANDS if satellite[-1] in "89" else TM_BANDS


def _match_band_name(numbered_bands: dict[str, str], text: str) -> str | None:
    if match := re.search(r"(?<![A-Z0-9])(SR_B\d|QA_PIXEL)(?:_MEDIAN|_MEAN|\.TIF)?$", text.upper()):
        return match[1] if match[1] == "QA_PIXEL" else numbered_bands.get(match[1])
    return _SPELLINGS.get(re.sub(r"[ _]", "", text.lower())) or _SPELLINGS.get(text.lower().rpartition("_")[2])


# For an image whose satellite is unknown, so that only common names identify its bands.
LANDSAT = Sensor(
    name="landsat",
    title="Landsat",
    attribution="Landsat imagery courtesy of the U.S. Geological Survey",
    roles=_ROLES,
    has_distinct_band_names=False,
    default_bands=tuple(TM_BANDS.values()),
    mask_rules=(MaskRule("QA_PIXEL", "auto", "QA_PIXEL", bits=0b11110, snow_bits=1 << 5, fill_bits=1),),
    match_band_name=partial(_match_band_name, {}),
    label_pattern=r"SR_B\d|QA_PIXEL",
    calibration=(SCALE, OFFSET),
    collection="landsat-c2-l2",
)
LANDSAT_OLI = replace(
    LANDSAT,
    match_band_name=partial(_match_band_name, OLI_BANDS),
    scene_pattern=r"(?i)(?<![a-z\d])(L[CO]0?[89]|L[89]|landsat[-_ ]?[89])(?![a-z\d])",
    identifying_bands=({"SR_B6"}, {"ST_B10"}),
)
LANDSAT_TM = replace(  # and ETM+
    LANDSAT,
    match_band_name=partial(_match_band_name, TM_BANDS),
    scene_pattern=r"(?i)(?<![a-z\d])(L[TE]0?[457]|L[457]|landsat[-_ ]?[457])(?![a-z\d])",
    identifying_bands=(set(TM_BANDS), {"ST_B6"}),
)


def parse_acquisition_id(product_id: str) -> str | None:
    """Return the satellite, path and date, which the overlapping rows of one pass share."""
    match = re.match(PRODUCT_ID_PATTERN, product_id, re.IGNORECASE)
    return match and f"{match[1].upper()}_{match[3]}_{match[5]}"
