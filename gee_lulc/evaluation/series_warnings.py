"""The warnings of a series: failing or unsampled classes, unequal coverage, and doubtful dates."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from .._utils.formatting import format_list
from .class_warnings import MIN_CLASS_ACCURACY, MIN_POLYGON_COUNT

_MIN_COMMON_FRACTION = 0.99
_MAX_CLOUD_FRACTION = 0.01
_MIN_USED_FRACTION = 0.25  # of a class's samples


def list_series_warnings(series: dict[str, Any], previous: dict[str, Any]) -> list[str]:
    """`series` is the record of a series, and `previous` that of its last run if training.period has its default."""
    return [*_iter_date_warnings(series, previous), *_iter_class_warnings(series), *_iter_coverage_warnings(series)]


def list_series_notes(series: dict[str, Any], previous: dict[str, Any]) -> list[str]:
    """Return each note on the imagery once, with its periods, and name the periods that `previous` alone had."""
    names_by_note: dict[str, list[str]] = {}
    for period in series["periods"]:
        corrections = [
            f"The correction {entry['source']} changed {entry['changed_hectares']:,.1f} ha."
            for entry in period["corrections"]
        ]
        for note in period["notes"] + corrections:
            names_by_note.setdefault(note, []).append(period["name"])
    notes = [f"{format_list(names, 6)}: {note}" for note, names in names_by_note.items()]
    names = {period["name"] for period in series["periods"]}
    if removed := [period["name"] for period in previous.get("periods", []) if period["name"] not in names]:
        notes.append(
            f"The directories of {format_list(removed)} are left as they were, and are no longer in the series."
        )
    return notes


def _iter_date_warnings(series: dict[str, Any], previous: dict[str, Any]) -> Iterator[str]:
    if (name := previous.get("training_period")) not in (None, series["training_period"]):
        yield (
            f"The polygons are now taken as drawn on {series['training_period']}, the last period, and were on {name}. "
            f'If they show the ground of {name}, set period = "{name}" under [training].'
        )
    for earlier, later in pairwise(period for period in series["periods"] if period["dates"]):
        if earlier["dates"][0] > later["dates"][-1]:
            yield (
                f"{earlier['name']} is listed before {later['name']} but has later imagery, so gains and losses are "
                "reversed. List the periods from the earliest to the latest."
            )


def _iter_class_warnings(series: dict[str, Any]) -> Iterator[str]:
    names = [period["name"] for period in series["periods"]]
    if series["agreement_with"]:
        yield "Labels were taken from an existing map, so the accuracy is agreement with that map."
    for rows in zip(*(period["classes"] for period in series["periods"]), strict=True):
        if rows[0]["samples"] is None:  # only a correction has it
            continue
        subject = f"Class {rows[0]['name']}" if rows[0]["name"].isdigit() else rows[0]["name"]
        pairs = list(zip(names, rows, strict=True))
        scores = {
            name: min(row["producers"], row["consumers"] or 0) for name, row in pairs if row["producers"] is not None
        }
        if failing := [f"{name} ({score:.1%})" for name, score in scores.items() if score < MIN_CLASS_ACCURACY]:
            yield (
                f"{subject} has a producer or consumer accuracy under {MIN_CLASS_ACCURACY:.0%} in "
                f"{format_list(failing, 6)}, so its change is unreliable. That period's report gives the cause."
            )
        if not any(row["samples"]["used"] for row in rows):
            yield f"{subject} gave no samples, and is missing from the maps. Draw it on clear ground in the area."
        elif depleted := [
            f"{name} ({row['samples']['used']:,} left)"
            for name, row in pairs
            if row["samples"]["used"] < _MIN_USED_FRACTION * sum(row["samples"].values())
        ]:
            yield (
                f"Most samples of {subject} were dropped in {format_list(depleted, 6)}, as the ground changed or had "
                "no data. It carries over on stable ground, but may be missed where the ground changed. If the class "
                "existed then, draw polygons where it is the same in every period."
            )
        elif max(row["test_polygons"] for row in rows) < MIN_POLYGON_COUNT:
            yield f"{subject} has under {MIN_POLYGON_COUNT} separate polygons, so its accuracy is uncertain. Draw more."


def _iter_coverage_warnings(series: dict[str, Any]) -> Iterator[str]:
    for period in series["periods"]:
        if period["cloud_fraction"] > _MAX_CLOUD_FRACTION:
            yield (
                f"{period['cloud_fraction']:.0%} of {period['name']} looks like cloud, haze or snow, and it has no "
                "cloud mask, so that counts as change. Give a clear image, or several scenes."
            )
    mapped = {period["name"]: sum(row["hectares"] for row in period["classes"]) for period in series["periods"]}
    if (fraction := series["common_hectares"] / max(mapped.values())) < _MIN_COMMON_FRACTION:
        smallest = min(mapped, key=lambda name: mapped[name])
        yield (
            f"Only {fraction:.0%} of the area is mapped in every period; {smallest} has the least, under cloud or "
            "outside its imagery. series.csv counts each whole map, so compare periods with common_areas.csv."
        )
