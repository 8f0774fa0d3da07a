"""Summarise a transition matrix, in hectares from each class of a legend to each other."""

from typing import Any

import numpy as np

from .._utils.formatting import format_signed, format_table
from ..core.legend import Legend


def round_hectares(hectares: float) -> float:
    return round(float(hectares), 6) + 0.0  # the sum removes a negative zero


def drop_diagonal(hectares: np.ndarray) -> np.ndarray:
    return hectares * ~np.eye(len(hectares), dtype=bool)


def build_gain_rows(legend: Legend, hectares: np.ndarray) -> list[dict[str, Any]]:
    gains, losses = (drop_diagonal(hectares).sum(axis=axis) for axis in (0, 1))
    columns = {
        "before": hectares.sum(axis=1),
        "after": hectares.sum(axis=0),
        "gain": gains,
        "loss": losses,
        "net": gains - losses,
    }
    return [
        {"name": map_class.name} | {key: round_hectares(values[index]) for key, values in columns.items()}
        for index, map_class in enumerate(legend)
    ]


def build_group_gain_rows(legend: Legend, hectares: np.ndarray) -> list[dict[str, Any]]:
    groups, indices = legend.merge_groups()
    membership = np.eye(len(groups))[indices]
    return build_gain_rows(groups, membership.T @ hectares @ membership)


def list_largest_transitions(hectares: np.ndarray, count: int = 10) -> list[tuple[int, int]]:
    """Return the (from, to) indices of the largest changes of class, largest first."""
    changed = drop_diagonal(hectares)
    return sorted(((row, column) for row, column in np.argwhere(changed).tolist()), key=lambda cell: -changed[cell])[
        :count
    ]


def format_gain_tables(change: dict[str, Any], before_name: str = "Before", after_name: str = "After") -> list[str]:
    """Return the gain rows `change["classes"]`, and any `change["groups"]`, each followed by an empty line."""
    lines = []
    for level, heading in (("classes", "Hectares"), ("groups", "By group")):
        cells = [
            [
                row["name"],
                *(f"{row[key]:,.1f}" for key in ("before", "after", "gain", "loss")),
                format_signed(row["net"]),
            ]
            for row in change.get(level, [])
        ]
        lines += [*format_table([heading, before_name, after_name, "Gain", "Loss", "Net"], cells), ""] if cells else []
    return lines
