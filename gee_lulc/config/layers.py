"""The settings of one `[[layers]]` entry."""

import os
import re
import unicodedata
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ..core.bands import TEMPORAL
from .fields import DateSetting, Section, StringList
from .objects import store_layer_object

NAMED_SOURCES = ("copernicus-dem", "sentinel-1", "alphaearth", "landsat-temperature")
MAX_LAYERS = 16


def _parse_source(value: Any) -> Any:
    """Return a named source in its canonical spelling, and a path for a Python object."""
    value = store_layer_object(value)
    names = {name.replace("-", ""): name for name in NAMED_SOURCES}
    return names.get(re.sub(r"[-_ ]", "", value.lower()), value) if isinstance(value, str) else value


def _coerce_band_numbers(value: Any) -> Any:
    return [
        str(item) if type(item) is int else item for item in (value if isinstance(value, list | tuple) else [value])
    ]


class LayerSettings(Section):
    name: str
    source: Annotated[str, BeforeValidator(_parse_source), Field(min_length=1)]
    bands: Annotated[StringList, BeforeValidator(_coerce_band_numbers), Field(min_length=1)] | None = None
    categorical: bool = False
    start: DateSetting | None = None
    end: DateSetting | None = None
    catalogue: Annotated[str, BeforeValidator(str)] | None = None

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        # `\w` excludes combining marks, which are the vowels of Devanagari and Thai, and decomposed accents.
        base_text = "".join("_" if unicodedata.category(character)[0] == "M" else character for character in name)
        if not re.fullmatch(r"\w[\w .-]{0,63}", base_text) or name.casefold() == "other bands":
            raise ValueError(f"{name!r} can't name a layer's file; use up to 64 letters, digits, spaces, - and _")
        if name.casefold() == TEMPORAL:
            raise ValueError(f"{name!r} is the layer of temporal features; choose another name")
        try:
            os.fsencode(name)
        except UnicodeEncodeError as error:
            raise ValueError(f"{name!a} can't name a file in {error.encoding}; use a UTF-8 locale") from None
        return name

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if bool(self.start) != bool(self.end) or (self.start and self.end and self.start > self.end):
            raise ValueError(f"layer {self.name!r} needs both start and end, in that order, or neither")
        if self.categorical and self.is_named:
            raise ValueError(f"{self.source} is not categorical; remove that key")
        if self.catalogue and not self.is_named:
            raise ValueError(f"layer {self.name!r} has a catalogue, which only a named source takes; remove it")
        return self

    @property
    def is_named(self) -> bool:
        return self.source in NAMED_SOURCES
