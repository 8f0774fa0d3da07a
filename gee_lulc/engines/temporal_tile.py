"""One tile of the temporal layer, from the medians of its periods. Both engines fill their gaps here."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from rasterio.windows import Window

from .._utils.gap_filling import fill_gaps
from ..core.periods import PeriodSeries
from ..geo.resampling import PixelMapping
from ..sources.composite import Composite
from ..sources.scene import Scene

PartWriter = Callable[[int, Window, np.ndarray], None]  # as `LayerTileStore.write_layer_part`


@dataclass(frozen=True)
class TemporalTile:
    series: PeriodSeries
    indices_by_acquisition: dict[str, int]  # in `series`
    stored_indices: list[int]
    band_count: int  # of each period
    nodata: float
    window: Window
    is_outside: np.ndarray  # the pixels that get no data
    write_part: PartWriter
    clear_bits: np.ndarray

    @classmethod
    def from_composite(
        cls, composite: Composite, window: Window, write_part: PartWriter, is_outside: np.ndarray | None = None
    ) -> "TemporalTile":
        names, dates, shape = composite.temporal_periods, composite.dates, (window.height, window.width)
        series = PeriodSeries.from_dates(list(dates.values()), names)
        return cls(
            series,
            dict(zip(dates, series.date_indices.tolist(), strict=True)),
            list(map(series.names.index, names)),
            len(composite.get_temporal_bands(names[:1])),
            composite.temporal_encoding[1],
            window,
            np.zeros(shape, bool) if is_outside is None else is_outside,
            write_part,
            np.zeros(shape, np.uint16),
        )

    def sort_observations(self, observations: list[list[Scene]]) -> list[slice]:
        """Sort `observations` by period, in place, and return the slice of each period of `series`."""

        def find_period(scenes: list[Scene]) -> int:
            return self.indices_by_acquisition[scenes[0].acquisition]

        observations.sort(key=find_period)
        bounds = np.searchsorted(list(map(find_period, observations)), range(len(self.series.names) + 1))
        return [slice(start, stop) for start, stop in pairwise(bounds.tolist())]

    def write_series(
        self, band_index: int, medians: np.ndarray, part: Window, mapping: PixelMapping | None = None
    ) -> None:
        """Fill the gaps of one band's `medians`, shape (series, rows, columns), and write them to `part` of the tile.

        `mapping` resamples them from a coarser grid. The first band needs none, and also sets `clear_bits`.
        """
        slices = part.toslices()
        is_outside = self.is_outside[slices]
        for bit, index in enumerate(() if band_index else self.stored_indices):
            is_clear = ~np.isnan(medians[index]) if medians.dtype.kind == "f" else medians[index] != self.nodata
            self.clear_bits[slices] |= (is_clear > is_outside) * np.uint16(1 << bit)
        fill_gaps(medians, self.nodata, self.series.positions)
        window = Window(self.window.col_off + part.col_off, self.window.row_off + part.row_off, part.width, part.height)
        for period_index, index in enumerate(self.stored_indices):
            values = mapping.resample_array(medians[index][mapping.window.toslices()]) if mapping else medians[index]
            if is_outside.any():
                np.copyto(values, values.dtype.type(self.nodata), where=is_outside)
            self.write_part(period_index * self.band_count + band_index, window, values)
