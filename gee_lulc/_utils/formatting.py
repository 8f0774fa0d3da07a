"""Format lists, counts, percentages and tables for messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


def format_list(items: Iterable[object], limit: int = 12) -> str:
    """Join the first `limit` items with commas, and append the count of the remaining items."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s")


def find_closest_match(word: str, candidates: Iterable[str]) -> str:
    return get_close_matches(word, list(candidates), n=1, cutoff=0)[0]


def format_percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.1%}"


def format_signed(value: float) -> str:
    return f"{value:+,.1f}" if round(value, 1) else "0.0"


def format_interval(interval: list[float] | None) -> str:
    return "" if interval is None else f"{100 * interval[0]:.1f}–{interval[1]:.1%}"


def format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.{0 if byte_count >= 1e8 else 1}f} MB"


def format_download_size(needed_bytes: int, missing_bytes: int, subject: str) -> str:
    remainder = f"{format_megabytes(missing_bytes)} is left to download" if missing_bytes else "all of it is cached"
    return f"The {subject} needs {format_megabytes(needed_bytes)} of remote imagery; {remainder}."


def format_warnings(warnings: list[str]) -> list[str]:
    return [*(f"! {warning}" for warning in warnings), ""] if warnings else []


def format_table(header: list[str], rows: list[list[Any]]) -> list[str]:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
