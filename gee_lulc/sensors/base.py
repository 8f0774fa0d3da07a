"""The description of a sensor: its bands, masks, calibration and attribution."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..core.bands import RGB_ROLES, Bands, BandSpec, Quantity

SCL_SNOW = 11


@dataclass(frozen=True)
class MaskRule:
    """How a quality layer flags pixels. Both engines interpret it.

    With `class_count`, a pixel is flagged if its class is in `imagery.scl_classes`; with `bits`, if any of them is set;
    and otherwise if it is not 0.
    """

    layer: str
    setting: str  # the value of `imagery.cloud_mask` that selects it, besides "auto"
    description: str
    class_count: int = 0
    bits: int = 0
    snow_bits: int = 0  # flagged unless `imagery.scl_classes` keeps snow
    fill_bits: int = 0  # mark pixels that were not observed

    @property
    def marks_gaps(self) -> bool:
        return bool(self.class_count or self.fill_bits)

    def get_flagged_bits(self, scl_classes: Sequence[int]) -> int:
        return self.bits | self.fill_bits | (self.snow_bits if SCL_SNOW in scl_classes else 0)


@dataclass(frozen=True)
class Sensor:
    name: str  # the value of `imagery.sensor`
    title: str  # for reports; empty if the sensor is unknown
    attribution: str = ""
    roles: dict[str, str] = field(default_factory=dict)  # by band name, in spectral order
    has_distinct_band_names: bool = True  # so that they identify the sensor
    default_bands: tuple[str, ...] = ()
    mask_rules: tuple[MaskRule, ...] = ()
    match_band_name: Callable[[str], str | None] = lambda text: None  # the canonical band or mask layer name
    scene_pattern: str | None = None  # matches the path of one of its files, or the id of its STAC item
    label_pattern: str = ""  # one of its upper-case band labels must match too, as `scene_pattern` may be a coincidence
    identifying_bands: tuple[set[str], ...] = ()  # each is a set of labels that only its files have
    quantity: Quantity = "reflectance"  # of the bands that have a role
    keeps_values: bool = False  # a median does not convert them to reflectance × 10000
    collection: str = ""  # its STAC collection
    calibration: tuple[float, float] | None = None  # the scale and offset, if all its products share them

    @property
    def declared_name(self) -> str | None:
        """The name that its scenes and composites must carry, as their bands do not identify it."""
        return None if self.has_distinct_band_names else self.name

    @property
    def rgb_bands(self) -> list[str]:
        return [band for role in RGB_ROLES for band in self.roles if self.roles[band] == role]

    def normalise_band_name(self, name: str) -> str:
        """Return the canonical spelling of a name that a user typed. One with punctuation, like `B2_dry`, is custom."""
        return (re.fullmatch(r"[A-Za-z0-9 ]+", name) and self.match_band_name(name)) or name

    def get_band_specs(self, names: Sequence[str], scale: float, offset: float) -> Bands:
        """Return a `BandSpec` for each of `names`, which may have a period as a suffix: `B4_dry`."""
        return tuple(self._get_band_spec(name, scale, offset) for name in names)

    def _get_band_spec(self, name: str, scale: float, offset: float) -> BandSpec:
        base_name, _, period = name.partition("_")
        is_reflectance = base_name in self.roles or re.fullmatch(r"band\d+", base_name)  # an unnamed band
        role = self.roles.get(base_name, "ndvi" if base_name == "NDVI" else None)
        return BandSpec(name, role, self.quantity if is_reflectance else "unitless", scale, offset, period)
