"""Parse CSV files with any common separator, title rows above the header, empty rows and extra whitespace."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

_MAX_TITLE_ROWS = 50


def read_text(path: Path) -> str:
    """Decode a file that Excel or an editor saved: by its byte order mark, or else as UTF-8 or Windows-1252."""
    from bs4 import UnicodeDammit  # slow to import

    if not (content := path.read_bytes()):  # UnicodeDammit logs a decoding failure for empty input
        return ""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def parse_table(text: str, is_header: Callable[[set[str]], bool]) -> pd.DataFrame | None:
    """Return the cells as strings, or None if no row's normalised column names satisfy `is_header`.

    The first row that does is the header.
    """
    lines = text.splitlines(keepends=True)
    for line_index, line in enumerate(lines[:_MAX_TITLE_ROWS]):
        for separator in ",;\t|":
            names = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            if is_header(set(map(normalise_column_name, names))):
                return _read_normalised_table("".join(lines[line_index:]), separator)
    return None


def normalise_column_name(name: str) -> str:
    return re.sub(r"\s*[(\[].*", "", name).strip().lower()  # without a unit in brackets


def _read_normalised_table(text: str, separator: str) -> pd.DataFrame:
    table = pd.read_csv(
        io.StringIO(text), sep=separator, dtype=str, keep_default_na=False, skipinitialspace=True, index_col=False
    )
    table = table.rename(columns=str.strip).apply(lambda column: column.str.strip())
    table = table[(table != "").any(axis=1) & (table != table.columns).any(axis=1)]
    return table.loc[:, ~table.columns.str.startswith("Unnamed:")]
