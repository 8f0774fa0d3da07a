"""The settings of the delivered map: `[[corrections]]` and `[outputs]`."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator

from .fields import Section
from .objects import store_vector_object

MAX_CORRECTIONS = 100
OPEN_STREET_MAP = "https://tile.openstreetmap.org/{z}/{x}/{y}.png"


class CorrectionSettings(Section):
    source: Annotated[str, BeforeValidator(store_vector_object)] = Field(min_length=1)
    class_name: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    class_field: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _rename_class_key(cls, values: Any) -> Any:
        """The key is `class`, which is a keyword in Python."""
        if not isinstance(values, dict):
            return values
        return {"class_name" if str(key).lower() == "class" else key: value for key, value in values.items()}


class OutputSettings(Section):
    probabilities: bool = False
    base_map: str = OPEN_STREET_MAP
    base_map_credit: str = ""

    @field_validator("base_map")
    @classmethod
    def _validate_tile_url(cls, url: str) -> str:
        placeholders = set(re.findall(r"\{(.*?)\}", url.replace("{-y}", "{y}"))) - {"s", "r"}
        if url and not (re.match("https?://", url) and placeholders == set("xyz")):
            raise ValueError(f'give a tile URL like "{OPEN_STREET_MAP}", or "" for no base map')
        return url
