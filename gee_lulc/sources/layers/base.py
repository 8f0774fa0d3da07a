"""What every layer source receives and returns, on either engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Protocol

import numpy as np
from rasterio.windows import Window

from ..._utils.formatting import format_list
from ...config.layers import LayerSettings
from ...core.bands import Bands, BandSpec, Quantity
from ...errors import ImageryError, ProjectError
from ...geo.aoi import Aoi
from ...geo.grid import Grid
from ...io.remote_file import FileRange

MAX_BANDS = 1024


@dataclass(frozen=True)
class LayerRequest:
    settings: LayerSettings
    grid: Grid
    aoi: Aoi  # the project's, or else the grid's extent
    dates: tuple[date, date] | None  # inclusive
    location: str  # of the raster or the catalogue, with any path resolved

    def get_dates(self) -> tuple[date, date]:
        if self.dates is None:
            raise ProjectError("it needs dates, and the imagery has none. Give the layer a start and an end.")
        return self.dates

    @property
    def year(self) -> int:
        """The year of the middle of the dates."""
        start, end = self.get_dates()
        return (start + (end - start) / 2).year

    def select_bands(self, names: Sequence[str]) -> list[int]:
        """Return the indices among `names` of `settings.bands`, which are names or numbers, or else of all."""
        indices = {str(index + 1): index for index in range(len(names))}
        indices |= {name.casefold(): index for index, name in enumerate(names)}
        if missing := [name for name in self.settings.bands or () if name.casefold() not in indices]:
            raise ProjectError(f"it has no band {format_list(missing)}. Choose from {format_list(names, 20)}.")
        selected = [indices[name.casefold()] for name in self.settings.bands or ()] or list(range(len(names)))
        if len(selected) > MAX_BANDS:
            raise ProjectError(f"it has {len(selected):,} bands, and the limit is {MAX_BANDS:,}. List some in `bands`.")
        return list(dict.fromkeys(selected))

    def make_bands(self, names: Sequence[str], quantity: Quantity = "unitless") -> Bands:
        quantity = "categorical" if self.settings.categorical else quantity
        return tuple(BandSpec(name, quantity=quantity, layer=self.settings.name) for name in names)

    def make_no_data_error(self, subject: str) -> ImageryError:
        return ImageryError(
            f"{subject} has no data in the area ({self.aoi}). Check the layer's source, its CRS and its dates, or "
            "remove the layer."
        )


class LayerPart(Protocol):
    """Consecutive bands of a layer. It is sent to Dask workers, unless it reads from Earth Engine."""

    @property
    def band_count(self) -> int: ...

    def split_windows(self, grid: Grid) -> list[Window]:
        """Return the tiles in which `grid` is best read."""

    def list_ranges(self, tile: Grid) -> list[FileRange]:
        """Return the remote blocks that `read_tile` needs."""

    def read_tile(self, tile: Grid) -> np.ndarray:
        """Return float32 (bands, rows, columns) in physical units, with NaN for no data."""


@dataclass(frozen=True)
class LayerPlan:
    bands: Bands
    parts: list[LayerPart]
    credit: str = ""  # as the licence requires it
    notes: list[str] = field(default_factory=list)
    request_count: int = 0  # concurrent requests, if its tiles come from a service and not from workers
