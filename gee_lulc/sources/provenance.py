"""Parse the acquisition date, period, platform and tile id from a raster file's path and metadata."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from dateutil import parser as date_parser

BASELINE_PATTERN = r"_N(0\d)(\d\d)_"
_ACQUISITION_TAGS = ("ACQUISITION_DATE", "SENSING_TIME", "PRODUCT_START_TIME")
_GENERIC_DATE_TAGS = ("DATE", "DATETIME")
_YEAR, _MONTH = r"(?:19[89]\d|20\d\d)", r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY_FIRST_NOTE = (
    "Dates such as 03-04-2021 in file names were read with the day first. If that is wrong, use YYYY-MM-DD."
)
_DATE_FORMATS = [  # (pattern, day_first)
    (rf"{_YEAR}([-_./ ]?)\d\d\1\d\d", False),
    (rf"{_YEAR}([-_./])\d\d?\1\d\d?", False),
    (rf"\d\d([-_.]?)\d\d\1(?:{_YEAR})", True),
    (rf"(?:\d\d?[-_ ]?{_MONTH}|{_MONTH}[-_ ]?\d\d?)[-_, ]*{_YEAR}", True),
]
# A year with an optional month or quarter. The suffix in "2021_01" is not matched, since it is often a tile index.
_NUMERIC_PERIOD = r"(?<!\d)(19[89]\d|20\d\d)(-?(?:0[1-9]|1[0-2])(?:-?[0-3]\d)?|[-_]?q[1-4])?(?!\d)"
_NAMED_PERIOD = (
    r"(?<![a-z])(jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?|spring|summer|autumn|winter)(?![a-z])"
)
# Tile indices and coordinates can be in the range of years.
_TILE_INDEX = r"(?<![a-z])(?:tile|chip|block|cell|sheet|part|row|col(?:umn)?|[rcxy])(?:[-_ ]?\d+)+"
_COORDINATE_PAIR = r"(?<![a-z\d])([1-9]\d{2,})[-_]([1-9]\d{2,})(?![a-z\d])"
_DIRECTION = r"(?:north|south)?(?:east|west)?|[ns][ew]|left|right|top|bottom|upper|lower"
_PLATFORM = r"(?<![A-Za-z0-9])S2[A-D](?![A-Za-z0-9])"
_MGRS_TILE = r"(?<![A-Za-z0-9])T?(\d\d[C-X][A-Z]{2})(?![A-Za-z0-9])"
_MAX_OVERPASS_MINUTES = 50  # half an orbit


@dataclass(frozen=True)
class Periods:
    """The years, months and seasons in a path, apart from its full dates."""

    explicit: Counter[str]  # years, and month or season words that adjoin a year or are a whole path component
    ambiguous: Counter[str]  # other month or season words, which may belong to a place name
    context_words: tuple[str, ...]  # the path's remaining words; empty if it has no month or season word


@dataclass(frozen=True)
class Provenance:
    day: date | None
    dated_path: str | None  # the path prefix that `day` was parsed from; None if it is a download's name
    periods: Periods
    platform: str | None
    minute_of_day: int | None
    tile: str | None
    is_product_date: bool  # `day` is from a product's name or metadata, and so is not a download date

    def matches_overpass(self, other: "Provenance") -> bool:
        """Return whether the days are equal, and neither the platforms nor the times differ where both are known."""
        if self.day != other.day or len({self.platform, other.platform} - {None}) > 1:
            return False
        if self.minute_of_day is None or other.minute_of_day is None:
            return True
        return abs(self.minute_of_day - other.minute_of_day) <= _MAX_OVERPASS_MINUTES

    def confirms_date(self, other: "Provenance") -> bool:
        """Return whether `self` and `other` are dated by separate product names or metadata."""
        return self.is_product_date and other.is_product_date and self.dated_path != other.dated_path

    def matches_period(self, other: "Provenance") -> bool:
        """Return False if each path contains a year, month or season that the other does not.

        Ambiguous words are compared only if the paths' remaining words are equal.
        """
        periods, other_periods = self.periods.explicit, other.periods.explicit
        if self.periods.context_words == other.periods.context_words:
            periods, other_periods = periods + self.periods.ambiguous, other_periods + other.periods.ambiguous
        return periods <= other_periods or other_periods <= periods


def parse_provenance(name: str, tags: dict[str, str], notes: list[str]) -> Provenance:
    """Parse `name`, a path with forward slashes, and `tags`. An undated file takes its nearest directory's date."""
    tags = {key.upper(): value for key, value in tags.items()}
    components = name.split("/")
    sensing_time = " ".join(tags.get(tag, "") for tag in _ACQUISITION_TAGS)
    sensing_days = parse_dates(sensing_time, notes)
    days = parse_dates(components[-1], notes) | sensing_days
    for tag in _GENERIC_DATE_TAGS:
        days = days or parse_dates(tags.get(tag, ""), notes)
    index = len(components) - 1
    while not days and index > 0:
        index -= 1
        days = parse_dates("/".join(components[index:]), notes)  # joined, to match 2021/06/13 too
    day = min(days, default=None)  # processing and export dates follow the acquisition date
    text = "/".join(components[index:])
    platform, tile = re.search(_PLATFORM, text), re.search(_MGRS_TILE, text)
    time_match = day and re.search(rf"{day:%Y-?%m-?%d}T([0-2]\d):?([0-5]\d)", f"{sensing_time} {text}")
    has_product_name = any(
        re.search(pattern, components[index]) for pattern in (_PLATFORM, _MGRS_TILE, BASELINE_PATTERN)
    )
    is_product_date = day is not None and (day in sensing_days or has_product_name)
    may_be_download_date = not is_product_date and re.search("download|export", components[index], re.IGNORECASE)
    return Provenance(
        day,
        "/".join(components[: index + 1]) if day and not may_be_download_date else None,
        _parse_periods(text),
        platform[0] if platform and day else None,
        60 * int(time_match[1]) + int(time_match[2]) if time_match else None,
        tile[1] if tile else None,
        is_product_date,
    )


def parse_dates(text: str, notes: list[str]) -> set[date]:
    """Return the dates in `text`, in the first format that matches any."""
    days = set()
    for pattern, day_first in _DATE_FORMATS:
        for match in re.finditer(rf"(?<!\d){pattern}(?!\d)", text, re.IGNORECASE):
            digits = re.sub(r"^(\d\d)(\d\d)(\d{4})$", r"\1-\2-\3", match[0]) if day_first else match[0]
            with suppress(ValueError):
                days.add(day := date_parser.parse(digits.replace("_", "-"), dayfirst=day_first).date())
                if day != date_parser.parse(digits.replace("_", "-")).date() and _DAY_FIRST_NOTE not in notes:
                    notes.append(_DAY_FIRST_NOTE)
        if days:
            break
    return days


def _parse_periods(path: str) -> Periods:
    for pattern, _ in _DATE_FORMATS:
        path = re.sub(rf"(?<!\d){pattern}(?:T\d+)?(?!\d)", " ", path, flags=re.IGNORECASE)
    path = re.sub(r"\.[a-z][a-z\d]*$", "", path.lower())
    path = re.sub(_COORDINATE_PAIR, _remove_coordinates, re.sub(_TILE_INDEX, " ", path))
    explicit = Counter(
        year + suffix.replace("-", "").replace("_", "")
        for year, suffix in re.findall(_NUMERIC_PERIOD, path)
        if int(year) <= date.today().year  # 2048 is a pixel offset
    )
    ambiguous: Counter[str] = Counter()
    matches = list(re.finditer(_NAMED_PERIOD, path))
    for match in matches:
        prefix, suffix = path[: match.start()], path[match.end() :]
        adjoins_year = re.search(rf"(?<!\d){_YEAR}[-_ ]?$", prefix) or re.match(rf"[-_ ]?{_YEAR}(?!\d)", suffix)
        is_component = prefix[-1:] in ("", "/") and suffix[:1] in ("", "/")
        (explicit if adjoins_year or is_component else ambiguous)[match[0][:3]] += 1
    words = re.findall(r"[a-z]{2,}", re.sub(_NAMED_PERIOD, " ", path)) if matches else []
    return Periods(explicit, ambiguous, tuple(word for word in words if not re.fullmatch(_DIRECTION, word)))


def _remove_coordinates(match: re.Match[str]) -> str:
    """Return the replacement for a `_COORDINATE_PAIR` match. Two years or months, as in 2018_2019, are kept."""
    return match[0] if all(re.fullmatch(_NUMERIC_PERIOD, number) for number in match.groups()) else " "
