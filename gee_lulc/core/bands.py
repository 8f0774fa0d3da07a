"""Band metadata: names, roles and units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

REFLECTANCE_SCALE = 1e-4  # of one stored unit in a composite that is made from scenes
# The GeoTIFF tags by which bands are read back with the same meaning.
SENSOR_TAG = "GEE_LULC_SENSOR"
SCALE_TAG, OFFSET_TAG = "REFLECTANCE_SCALE", "REFLECTANCE_OFFSET"
RGB_ROLES = ("red", "green", "blue")
OTHER_BANDS, TEMPORAL = "other bands", "temporal"  # the layers that come from the imagery itself
# "counts" are optical values with no calibration.
Quantity = Literal[
    "reflectance", "counts", "decibel", "metre", "degree", "celsius", "embedding", "categorical", "unitless"
]


@dataclass(frozen=True)
class BandSpec:
    """One band or feature. Its physical value is the stored value × `scale` + `offset`."""

    name: str
    role: str | None = None  # a STAC common name, such as "red", or the lower-case name of an index
    quantity: Quantity = "unitless"
    scale: float = 1.0
    offset: float = 0.0
    period: str = ""  # the season, which `name` has as a suffix
    layer: str = ""  # if set, the band is optional: a gap in it is NaN, and leaves the pixel valid
    categories: tuple[int, ...] = ()  # the codes of a categorical band
    is_dropped: bool = False  # its season was mostly cloud, so all of it is filled from the others

    @property
    def is_optical(self) -> bool:
        return self.quantity in ("reflectance", "counts")

    @property
    def base_name(self) -> str:
        return self.name.removesuffix(format_period_name("", self.period))


Bands = tuple[BandSpec, ...]


def format_period_name(name: str, period: str) -> str:
    return f"{name}_{period}" if period else name


def get_band_names(bands: Bands) -> list[str]:
    return [band.name for band in bands]


def find_band(bands: Bands, role: str, period: str | None = None) -> int | None:
    """Return the index of the first band with this `role`, in `period` if that is given."""
    return next(
        (index for index, band in enumerate(bands) if band.role == role and period in (None, band.period)), None
    )


def match_bands(expected: Bands, available: Bands) -> dict[str, str]:
    """Return the name among `available` of each band of `expected` that has a counterpart.

    An optical band with a role needs the same role, quantity and period. Any other band needs the same name.
    """
    by_meaning = {(band.role, band.quantity, band.period): band.name for band in available}
    by_name = {band.name: band.name for band in available}
    names = {
        band.name: by_meaning.get((band.role, band.quantity, band.period))
        if band.role and band.is_optical
        else by_name.get(band.name)
        for band in expected
    }
    return {name: counterpart for name, counterpart in names.items() if counterpart}


def select_display_bands(bands: Bands, tagged_names: Sequence[str] = ()) -> list[int]:
    """Return the indices of red, green and blue: by role, else from `tagged_names`, else the first three reversed."""
    if len(indices := [index for role in RGB_ROLES if (index := find_band(bands, role)) is not None]) == 3:
        return indices
    if tagged_names:
        return list(map(get_band_names(bands).index, tagged_names))
    first = 1 if len(bands) in (12, 13) else 0  # a complete Sentinel-2 product starts with its coastal band
    return [min(first + index, len(bands) - 1) for index in (2, 1, 0)]


def convert_bands(values: np.ndarray, source: Bands, target: Bands) -> np.ndarray:
    """Return the `target` bands of `values`, whose first axis is `source`, in the units of `target`.

    Bands are matched by name. The result is float32 if any optical band's units differ.
    """
    indices = list(map(get_band_names(source).index, get_band_names(target)))
    values = values if indices == list(range(len(source))) else values[indices]
    pairs = [(source[index], band) for index, band in zip(indices, target, strict=True)]
    pairs = [(old, new) if old.is_optical and new.is_optical else (new, new) for old, new in pairs]
    if all(math.isclose(old.scale, new.scale) and math.isclose(old.offset, new.offset) for old, new in pairs):
        return values
    converted = [
        layer * (old.scale / new.scale) + (old.offset - new.offset) / new.scale
        for layer, (old, new) in zip(values, pairs, strict=True)
    ]
    return np.array(converted, np.float32)
