"""The settings of the imagery: `[imagery]`, its seasons, and the `[[periods]]` that override it."""

import re
from datetime import date
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from .._utils.formatting import format_list
from ..sensors import sentinel2
from ..sensors.registry import resolve_band_names
from .fields import (
    BandNames,
    CaseInsensitive,
    DateSetting,
    Section,
    StringList,
    coerce_string_list,
    parse_date,
    validate_unique_names,
)
from .objects import store_imagery_object, store_objects

MAX_PERIODS = 40


_RESERVED_PERIOD_NAMES = ("layers", "model", "preview", "superseded")


_SENSOR_KEYS = {"bands", "band_names", "cloud_mask", "collection", "offset", "scale", "scl_classes"}


_DATE_TEXT = re.compile(r"\d{8}|\d{1,4}[-/. ]\w+[-/. ]\d{1,4}|[A-Za-z]+ \d+,? \d{4}")


def _parse_exclusion(value: Any) -> Any:
    """Return a date as YYYY-MM-DD, and a scene id unchanged."""
    is_date_text = isinstance(value, str) and _DATE_TEXT.fullmatch(value.strip())
    return parse_date(value).isoformat() if is_date_text or isinstance(value, date | int) else value


def _parse_sensor(value: Any) -> Any:
    return re.sub(r"sentinel[ _]?2", "sentinel-2", value.strip().lower()) if isinstance(value, str) else value


def _get_default_source(settings: dict[str, Any]) -> list[str]:
    # Earth Search links to a requester-pays copy of Landsat.
    return ["planetary-computer" if settings.get("sensor") == "landsat" else "earth-search"]


class Season(Section):
    name: str = Field(pattern=r"^[\w-]+$")
    start: DateSetting
    end: DateSetting


class ImagerySettings(Section):
    sensor: Annotated[Literal["sentinel-2", "landsat", "generic"] | None, BeforeValidator(_parse_sensor)] = None
    source: Annotated[StringList, BeforeValidator(partial(store_objects, store_imagery_object))] = Field(
        default_factory=_get_default_source, min_length=1
    )
    start: DateSetting | None = None
    end: DateSetting | None = None
    seasons: list[Season] = Field([], max_length=12)
    exclude: Annotated[list[Annotated[str, BeforeValidator(_parse_exclusion)]], BeforeValidator(coerce_string_list)] = (
        Field([])
    )
    max_cloud: float | None = Field(None, ge=0, le=100)
    cloud_mask: Annotated[Literal["auto", "qa60", "scl", "cloud-score", "none"], CaseInsensitive] = "auto"
    cloud_buffer: float = Field(0, ge=0, le=2000)
    scl_classes: list[Annotated[int, Field(ge=0, le=11)]] = Field(list(sentinel2.SCL_MASKED))
    bands: BandNames | None = None
    band_names: BandNames | None = None
    scale: float | None = Field(None, gt=0)
    offset: float | None = Field(None, le=0)
    collection: str | None = None
    crs: str | None = Field(None, coerce_numbers_to_str=True)
    resolution: float | None = Field(None, gt=0)

    @field_validator("bands", "band_names")
    @classmethod
    def _validate_band_names(cls, names: list[str] | None) -> list[str] | None:
        validate_unique_names(resolve_band_names(names or []), "band")
        return names

    @model_validator(mode="after")
    def _validate_periods(self) -> Self:
        validate_unique_names([season.name for season in self.seasons], "season")
        for period in self.periods:
            if period.start > period.end:
                raise ValueError(f"start ({period.start}) is after end ({period.end}); swap them")
        return self

    @property
    def cloud_limit(self) -> float:
        return 20 if self.max_cloud is None else self.max_cloud

    @property
    def periods(self) -> list[Season]:
        """The periods to composite: `seasons`, or else one unnamed period from `start` to `end`."""
        full_range = Season.model_construct(name="", start=self.start or date.min, end=self.end or date.max)
        return self.seasons or [full_range]


class PeriodSettings(ImagerySettings):
    """One map of a series: its name, and the keys of `[imagery]` that differ for it."""

    name: str = Field(coerce_numbers_to_str=True)

    @field_validator("name")
    @classmethod
    def _validate_directory_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w –-]{0,39}", name) or name.casefold() in _RESERVED_PERIOD_NAMES:
            raise ValueError(
                f"{name!r} can't name the period's directory; use up to 40 letters, digits, spaces and hyphens, "
                f"and none of {format_list(_RESERVED_PERIOD_NAMES)}"
            )
        return name

    @property
    def overrides(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude={"name"})

    def inherit_settings(self, imagery: ImagerySettings) -> dict[str, Any]:
        """Return the period's complete `[imagery]` table. Another sensor's own settings do not apply to it."""
        inherited = imagery.model_dump(exclude_unset=True)
        if self.sensor and self.sensor != (imagery.sensor or "sentinel-2"):
            omitted = _SENSOR_KEYS | ({"source"} if imagery.source == _get_default_source(inherited) else set())
            inherited = {key: value for key, value in inherited.items() if key not in omitted}
        return inherited | self.overrides
