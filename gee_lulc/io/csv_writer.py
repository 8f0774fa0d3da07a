"""Write CSV files that a spreadsheet opens safely."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_escape_formula(row[column]) for column in columns] for row in rows)


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would otherwise evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
