"""The settings of the labels: `[training]` and `[[classes]]`."""

import re
from functools import partial
from typing import Annotated, Any, Literal, Self

from PIL import ImageColor
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from ..core.limits import MAX_CODE
from .fields import CaseInsensitive, Section, StringList, coerce_string_list
from .objects import store_objects, store_vector_object


def _parse_merged_labels(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        raise ValueError('give a list of labels, like ["Grass", "Shrub"]')
    return coerce_string_list(value)


def _parse_colour(text: str) -> str:
    colour_spec = f"#{text}" if re.fullmatch(r"[0-9a-fA-F]{6}", text) else text
    try:
        return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(colour_spec)[:3])
    except ValueError:
        raise ValueError(f'{text!r} is not a colour; write it like "#b2182b" or "darkgreen"') from None


_VectorSources = Annotated[StringList, BeforeValidator(partial(store_objects, store_vector_object))]


class TrainingSettings(Section):
    polygons: _VectorSources = Field([])
    test_polygons: _VectorSources = Field([])
    class_field: str | None = None
    points_per_class: int = Field(1000, ge=2, le=100_000)
    test_fraction: float = Field(0.3, ge=0.05, le=0.9)
    split: Annotated[Literal["polygon", "pixel", "block"], CaseInsensitive] = "polygon"
    block_size: float | None = Field(None, gt=0)
    period: str | None = Field(None, coerce_numbers_to_str=True)


class ClassSettings(Section):
    code: int | None = Field(None, ge=0, le=MAX_CODE)
    name: str | None = Field(None, min_length=1)
    colour: Annotated[str, AfterValidator(_parse_colour)] | None = None
    group: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    merge: Annotated[list[int | str], BeforeValidator(_parse_merged_labels)] = Field([])

    @model_validator(mode="after")
    def _require_code_or_name(self) -> Self:
        if self.code is None and self.name is None:
            raise ValueError("a class needs a code or a name")
        if self.merge and self.name is None:
            raise ValueError("a class that merges labels needs a name")
        return self
