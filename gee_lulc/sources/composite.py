"""The description of a composite, without its pixels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.windows import Window

from .._utils.formatting import format_count, format_list
from ..config.imagery import ImagerySettings
from ..core.bands import (
    OFFSET_TAG,
    OTHER_BANDS,
    REFLECTANCE_SCALE,
    SCALE_TAG,
    SENSOR_TAG,
    TEMPORAL,
    Bands,
    format_period_name,
    get_band_names,
    select_display_bands,
)
from ..core.periods import find_cloudy_periods
from ..errors import ImageryError
from ..geo.grid import Grid
from ..io.layer_tile_store import LayerTileStore
from ..io.raster_layer import RasterLayer
from ..io.tile_store import RasterSpec, TileStore
from ..sensors.base import Sensor
from ..sensors.registry import identify_sensor

# The key of each attribute in run.json, besides "grid" and "nodata". The keys stay fixed if an attribute is renamed.
_JSON_KEYS = {
    "bands": "bands", "scenes": "scenes", "is_ready_made": "ready_made", "dtype": "dtype", "scale": "scale",
    "offset": "offset", "notes": "notes", "rgb_bands": "rgb_bands", "extent_pixels": "extent_pixels",
    "sensor_name": "sensor", "dropped_seasons": "dropped_seasons", "source_metres": "source_metres",
    "is_regridded": "regridded",
}  # fmt: skip


@dataclass(frozen=True)
class Composite:
    """The composite's metadata. Reflectance is value × scale + offset."""

    grid: Grid
    bands: list[str]
    scenes: list[dict[str, Any]]  # for run.json: id, date, acquisition, cloud, mask, offset, offset_reason
    is_ready_made: bool = False  # a single image with no mask, which keeps its values
    dtype: str = "uint16"
    nodata: float = 0
    scale: float = REFLECTANCE_SCALE
    offset: float = 0.0
    notes: list[str] = field(default_factory=list)
    rgb_bands: list[str] = field(default_factory=list)  # the bands that the source tags as red, green and blue
    extent_pixels: int | None = None  # without an AOI, the number of grid pixels within the imagery's extent
    sensor_name: str | None = None  # if the band names alone do not identify it
    dropped_seasons: list[str] = field(default_factory=list)  # mostly cloud
    source_metres: float = 0  # the pixel size of the scenes, or 0 if unknown
    is_regridded: bool = False  # a series gave it another grid than its own
    temporal_periods: list[str] = field(default_factory=list)  # to render in the same pass

    def to_json(self) -> dict[str, Any]:
        record = {key: getattr(self, attribute) for attribute, key in _JSON_KEYS.items()}
        return record | {"grid": self.grid.to_json(), "nodata": None if math.isnan(self.nodata) else self.nodata}

    @classmethod
    def from_run_record(cls, run_record: dict[str, Any]) -> "Composite":
        """Return the composite that the content of run.json describes."""
        record = run_record["composite"] | {"scenes": run_record["scenes"]}
        values = {attribute: record[key] for attribute, key in _JSON_KEYS.items() if key in record}
        return cls(
            Grid.from_json(record["grid"]), nodata=math.nan if record["nodata"] is None else record["nodata"], **values
        )

    def has_grid(self, series_grid: Grid | None) -> bool:
        """Return whether it is on `series_grid` or, if that is None, on its own grid."""
        return self.grid == series_grid if series_grid else not self.is_regridded

    @property
    def sensor(self) -> Sensor:
        return identify_sensor(self.bands, self.sensor_name)

    @property
    def band_specs(self) -> Bands:
        """Beside optical bands with known roles, all other bands form the layer `OTHER_BANDS`, in their own units."""
        specs = self.sensor.get_band_specs(self.bands, self.scale, self.offset)
        specs = tuple(replace(spec, is_dropped=spec.period in self.dropped_seasons) for spec in specs)
        if not any(spec.role and spec.is_optical for spec in specs):
            return specs
        return tuple(spec if spec.is_optical else replace(spec, scale=1, offset=0, layer=OTHER_BANDS) for spec in specs)

    @property
    def dates(self) -> dict[str, date]:
        """The date of each acquisition, or none if a scene has no date."""
        dates = {scene["acquisition"]: scene["date"] for scene in self.scenes}
        return {key: date.fromisoformat(text) for key, text in dates.items()} if all(dates.values()) else {}

    @property
    def temporal_encoding(self) -> tuple[str, float]:
        """The dtype and no-data value of the temporal layer."""
        return ("float32", math.nan) if self.keeps_values else ("uint16", 0)

    def get_temporal_bands(self, periods: Sequence[str]) -> Bands:
        """Return the temporal layer's bands: for each of `periods`, those of the composite that are in no layer."""
        return tuple(
            replace(spec, name=format_period_name(spec.name, period), period=period, layer=TEMPORAL)
            for period in periods
            for spec in self.band_specs
            if not spec.layer
        )

    @property
    def keeps_values(self) -> bool:
        """Whether its values are the source's, in units that are not known."""
        return self.sensor.keeps_values or not any(spec.is_optical for spec in self.band_specs)

    @property
    def display_bands(self) -> list[int]:
        return select_display_bands(self.band_specs, self.rgb_bands)

    @property
    def tags(self) -> dict[str, object]:
        """The tags by which its GeoTIFF is read back with the same meaning."""
        sensor_tags = {SENSOR_TAG: self.sensor_name} if self.sensor_name else {}
        return {SCALE_TAG: self.scale, OFFSET_TAG: self.offset, **sensor_tags}

    def drop_cloudy_seasons(self, clear_counts: dict[str, int], pixel_count: int) -> "Composite":
        """Return a copy that marks the seasons in which most of `pixel_count` pixels had no clear date."""
        if not (dropped := find_cloudy_periods(clear_counts, pixel_count)):
            return self
        note = f"Dropped the seasons {format_list(dropped, 12)}, in which most of the area had no clear date."
        return replace(self, dropped_seasons=dropped, notes=[*self.notes, note])

    def to_spectra(self, values: np.ndarray) -> np.ndarray:
        """Return the bands of (pixels, features) that are in no layer: as reflectance, unless `keeps_values`."""
        spectra = values[:, [index for index, spec in enumerate(self.band_specs) if not spec.layer]]
        return spectra if self.keeps_values else spectra * self.scale + self.offset

    def open_layer(self, path: Path) -> RasterLayer:
        """Return the layer of the composite's pixels, which `path` holds."""
        return RasterLayer(self.grid, self.band_specs, self.nodata, path)

    def get_raster_specs(self, imagery: ImagerySettings) -> list[RasterSpec]:
        """Return the layout of the composite, and of its clear observation counts, with a band for each season.

        With `temporal_periods`, a bit follows for each in which a pixel was clear.
        """
        count_bands = [format_period_name("clear_count", period.name) for period in imagery.periods]
        specs = [
            RasterSpec("composite", self.bands, self.dtype, self.nodata),
            RasterSpec("clear_count", count_bands, "uint16", None),
        ]
        return specs + [RasterSpec("clear_periods", ["bits"], "uint16", None)] * bool(self.temporal_periods)

    def get_temporal_spec(self, periods: Sequence[str]) -> RasterSpec:
        names = get_band_names(self.get_temporal_bands(periods))
        return RasterSpec(TEMPORAL, names, *self.temporal_encoding, 1 if self.keeps_values else self.scale)

    def create_tile_store(self, directory: Path, windows: Iterable[Window], imagery: ImagerySettings) -> TileStore:
        """Return the store to render to. With `temporal_periods`, its layer holds their gap-filled medians."""
        arguments = directory, self.grid, windows, self.get_raster_specs(imagery)
        if self.temporal_periods:
            return LayerTileStore(*arguments, self.get_temporal_spec(self.temporal_periods))
        return TileStore(*arguments)


def make_no_valid_pixels_error(composite: Composite) -> ImageryError:
    if composite.is_ready_made:
        return ImageryError(
            "No pixel of the area has data in every band of the image. Check the aoi and the image's no-data value, "
            "and leave an empty band out of imagery.bands."
        )
    return ImageryError(
        "Every pixel of the area is under cloud, or has no data, in all of "
        f"{format_count(len(composite.scenes), 'scene')}. "
        "Widen imagery.start and imagery.end, or raise imagery.max_cloud to include more scenes."
    )
