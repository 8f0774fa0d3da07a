"""The scene data model, which is common to all source types."""

from dataclasses import dataclass, field
from datetime import date
from typing import Literal

import numpy as np
import shapely

from ..core.bands import REFLECTANCE_SCALE
from ..geo.grid import Grid
from ..geo.resampling import get_pixel_mapping
from ..io.raster_header import RasterHeader
from ..sensors import sentinel2
from ..sensors.base import Sensor
from ..sensors.registry import get_mask_rules, identify_sensor
from .packed_mask import PackedMask


@dataclass
class Asset:
    href: str
    band_number: int = 1
    cached_header: RasterHeader | None = None

    @property
    def header(self) -> RasterHeader:
        assert self.cached_header, "a scene's headers are read before its pixels"
        return self.cached_header

    @property
    def grid(self) -> Grid:
        return self.header.grid


@dataclass(frozen=True)
class Calibration:
    """Reflectance is value × scale + offset. Either is None until it is known."""

    scale: float | None = None
    offset: float | None = None
    reason: str = ""
    is_offset_unreliable: bool = False  # the offset is declared, by a source whose pixels may no longer include it
    needs_evidence: bool = False  # that source is wrong so often that the pixels must confirm the offset


@dataclass(frozen=True)
class DetectedMask:
    """The clouds and shadows that were detected in one acquisition, over the whole composite."""

    flags: PackedMask
    cloud_percent: float  # of the observed part of the AOI, without shadows


@dataclass
class Scene:
    id: str
    kind: Literal["product", "file"]  # a catalogue's or ESA's product, or a user-supplied raster
    assets: dict[str, Asset]
    acquisition_date: date | None = None
    acquisition: str = ""  # shared by the tiles and processings of one overpass
    processing: str = ""  # sorts from the oldest to the newest
    cloud_percent: float | None = None
    footprint: shapely.Geometry | None = None  # in degrees
    calibration: Calibration = Calibration()
    masks: list[str] = field(default_factory=list)  # the layers that will be applied
    detected_mask: DetectedMask | None = None  # applied instead, if `masks` is empty
    priority: tuple = ()  # among the scenes of an acquisition, the highest is read first
    fault: str = ""  # why a catalogue's item can't be used
    thermal: tuple[str, float, float] | None = None  # the href of its temperature, and the scale and offset to kelvin
    sensor_name: str | None = None  # if the band names alone do not identify it

    @property
    def bands(self) -> list[str]:
        return [name for name in self.assets if name not in get_mask_rules()]

    @property
    def sensor(self) -> Sensor:
        return identify_sensor(self.assets, self.sensor_name)

    @property
    def keeps_values(self) -> bool:
        """Whether its values must stay as they are, as they are not known to be calibrated reflectance."""
        specs = self.sensor.get_band_specs(self.bands, 1, 0)
        return self.sensor.keeps_values or not any(spec.is_optical for spec in specs)

    @property
    def finest_grid(self) -> Grid:
        return min((self.assets[band].grid for band in self.bands), key=lambda grid: grid.pixel_metres)

    def find_outside_pixels(self, grid: Grid) -> np.ndarray | np.bool_:
        """Return a mask of the pixels of `grid` beyond the scene's raster, or one value for all."""
        if (mapping := get_pixel_mapping(self.finest_grid, grid)) is None:
            return np.True_
        return np.False_ if mapping.outside_mask is None else mapping.outside_mask


def group_by_acquisition(scenes: list[Scene]) -> list[list[Scene]]:
    """Group `scenes` by acquisition, the preferred scene first. Each group counts once in a median."""
    groups: dict[str, list[Scene]] = {}
    for scene in sorted(scenes, key=lambda scene: (scene.priority, scene.processing, scene.id), reverse=True):
        groups.setdefault(scene.acquisition, []).append(scene)
    return [groups[key] for key in sorted(groups)]


def get_baseline_calibration(baseline: float, is_unreliable: bool = False) -> Calibration:
    has_offset = baseline >= sentinel2.OFFSET_BASELINE
    offset = sentinel2.OFFSET if has_offset else 0.0
    return Calibration(REFLECTANCE_SCALE, offset, f"processing baseline {baseline:05.2f}", is_unreliable and has_offset)
