"""The calendar periods of temporal features. Their names are the same in every year, so a model carries to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CYCLES = [
    [
        f"{_MONTHS[first]}-{_MONTHS[first + length - 1]}" if length > 1 else _MONTHS[first]
        for first in range(0, 12, length)
    ]
    for length in (1, 2, 3)
]
_MIN_PERIOD_COUNT = 3
_MIN_DATES_PER_PERIOD = 1.5
_MIN_CLEAR_FRACTION = 0.5


@dataclass(frozen=True)
class PeriodSeries:
    """The periods that hold `dates` or are requested, in order from that of the earliest date."""

    names: list[str]
    positions: np.ndarray  # of each, in periods from the first
    date_indices: np.ndarray  # each date's index in `names`

    @classmethod
    def from_dates(cls, dates: Sequence[date], requested_names: Sequence[str]) -> "PeriodSeries":
        """Dates of several years share the periods of one."""
        cycle = next(cycle for cycle in _CYCLES if requested_names[0] in cycle)
        first, *indices = ((day.month - 1) * len(cycle) // 12 for day in (min(dates), *dates))
        offsets = (np.array([*indices, *map(cycle.index, requested_names)]) - first) % len(cycle)
        positions, inverse = np.unique(offsets, return_inverse=True)
        return cls([cycle[(first + position) % len(cycle)] for position in positions], positions, inverse[: len(dates)])

    @property
    def observed_names(self) -> list[str]:
        return [self.names[index] for index in np.unique(self.date_indices)]


def choose_periods(dates: Sequence[date]) -> list[str]:
    """Return the months, pairs of months or quarters that hold `dates`, or none if under three would.

    They are the shortest that average 1.5 dates over their span, or else the longest.
    """
    chosen: list[str] = []
    for cycle in _CYCLES if dates else ():
        series = PeriodSeries.from_dates(dates, [cycle[(dates[0].month - 1) * len(cycle) // 12]])
        if len(series.names) >= _MIN_PERIOD_COUNT:
            chosen = series.names
            if len(dates) >= _MIN_DATES_PER_PERIOD * (series.positions[-1] + 1):
                break
    return chosen


def find_cloudy_periods(clear_counts: dict[str, int], pixel_count: int) -> list[str]:
    """Return the periods in which under half of `pixel_count` pixels were clear, but never the clearest one."""
    threshold = min(_MIN_CLEAR_FRACTION * pixel_count, max(clear_counts.values()))
    return [name for name, count in clear_counts.items() if count < threshold]
