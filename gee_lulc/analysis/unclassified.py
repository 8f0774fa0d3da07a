"""Decide which codes of a class raster mean that a pixel has no class."""

import re

_UNCLASSIFIED_NAME = re.compile(
    r"(?i)un(classified|label+ed|mapped|assigned)|not[ _-]?(classified|mapped)|no[ _-]?(data|class)|masked( pixels)?"
)


def is_unclassified_name(name: str) -> bool:
    return _UNCLASSIFIED_NAME.fullmatch(name) is not None


def find_unclassified_codes(names: dict[int, str], has_complete_legend: bool) -> list[int]:
    """Return the codes that `names` calls unclassified, and 0 if `names` is a legend that omits it.

    `has_complete_legend` is True for a map that gee-lulc wrote, in which every listed code is a class.
    """
    if has_complete_legend:
        return [0] if names and 0 not in names else []
    codes = [code for code, name in names.items() if is_unclassified_name(name)]
    named_codes = [code for code, name in names.items() if name != str(code)]
    # With one name only, the raster is a binary map and 0 is its other class.
    return [0, *codes] if len(named_codes) > 1 and 0 not in named_codes else codes
