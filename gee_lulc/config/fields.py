"""The field types and the base class that all sections of the project file share."""

import os
import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import Annotated, Any

from dateutil import parser as date_parser
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from .._utils.formatting import find_closest_match, format_list


def parse_date(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.date()
    if not isinstance(value, str | int):
        return value
    text = str(value).strip()
    dayfirst_options = [False] if re.match(r"\d{4}", text) else [False, True]
    defaults = [datetime(2000, 1, 1), datetime(2004, 3, 3)]  # a missing month or day yields two candidates
    try:
        candidates = {
            date_parser.parse(text, default=default, dayfirst=dayfirst).date()
            for dayfirst in dayfirst_options
            for default in defaults
        }
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a date; write it as YYYY-MM-DD") from None
    if len(candidates) > 1:
        raise ValueError(f"{text!r} could be more than one day; write it as YYYY-MM-DD")
    return candidates.pop()


def coerce_string_list(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    return [str(item) if isinstance(item, os.PathLike) else item for item in values]


DateSetting = Annotated[date, BeforeValidator(parse_date)]
StringList = Annotated[list[str], BeforeValidator(coerce_string_list)]
BandNames = Annotated[StringList, Field(min_length=1)]
CaseInsensitive = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, validate_assignment=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        normalised = {
            str(key).lower().replace("-", "_").replace("color", "colour"): value for key, value in values.items()
        }
        if len(normalised) < len(values):
            raise ValueError("a key is given twice, in two spellings; keep one")
        for key in normalised:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {cls._suggest_key(key)}")
        return normalised

    @classmethod
    def _suggest_key(cls, key: str) -> str:
        """Return a hint that names the section of `key`, or else the closest key of this one."""
        (root,) = [section for section in Section.__subclasses__() if section.__name__ == "Project"]
        if key in root.model_fields and key != "name":
            return "it belongs at the top of the file, above the first [section]"
        for name, field in root.model_fields.items():
            if key in getattr(field.annotation, "model_fields", {}):
                return f"it belongs under [{name}]"
        return f"did you mean {find_closest_match(key, cls.model_fields)!r}?"


def validate_unique_names(names: Sequence[str], item_kind: str) -> None:
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"{item_kind} {format_list(duplicates)} is given twice; give each once")


def format_validation_error(error: Any) -> str:
    key = ".".join(str(component) for component in error["loc"] if str(component).isidentifier())
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        cause = "this key is required"
    else:
        cause = f"{error['msg'].replace('Input', 'it')}, not {error['input']!r}"
    return f"{key}: {cause}" if key else cause
