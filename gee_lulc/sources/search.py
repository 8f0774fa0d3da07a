"""Rules that every scene search follows, on either engine."""

from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import PurePath
from typing import TypeVar

from .._utils.formatting import format_count, format_list
from ..config.imagery import ImagerySettings
from ..errors import ImageryError, ProjectError
from ..geo.aoi import Aoi

T = TypeVar("T")
MAX_SCENES = 5000
CATALOGUE_INGEST_DELAY = timedelta(days=7)  # the time until a catalogue lists all scenes of a date


def get_search_date(imagery: ImagerySettings) -> date | None:
    """Return today's date if a catalogue may still ingest scenes for the periods, so that a search expires daily."""
    return (
        date.today() if max(period.end for period in imagery.periods) > date.today() - CATALOGUE_INGEST_DELAY else None
    )


def group_by_period(scenes: Sequence[T], dates: Sequence[date | None], imagery: ImagerySettings) -> list[list[T]]:
    groups = []
    for period in imagery.periods:
        groups.append(
            [
                scene
                for scene, scene_date in zip(scenes, dates, strict=True)
                if not scene_date or period.start <= scene_date <= period.end
            ]
        )
        if not groups[-1]:
            raise ImageryError(
                f"imagery.seasons: no scene is left in {period.name!r} ({period.start} to {period.end}). "
                "Widen it, or raise imagery.max_cloud."
            )
    return groups


def apply_exclusions(
    scenes: Sequence[T], identities: Sequence[tuple[list[str], date | None]], imagery: ImagerySettings, notes: list[str]
) -> list[T]:
    """Return the `scenes` that `imagery.exclude` does not list. `identities` holds each one's ids and date."""
    entries, matched_entries, kept = {entry.lower() for entry in imagery.exclude}, set(), []
    for scene, (ids, scene_date) in zip(scenes, identities, strict=True):
        names = [name for scene_id in ids for name in (scene_id, PurePath(scene_id).name, PurePath(scene_id).stem)]
        matched_entries |= (matches := entries & {name.lower() for name in [*names, str(scene_date)]})
        kept += [] if matches else [scene]
    if not kept:
        raise ImageryError("No scene is left, as imagery.exclude lists them all. Shorten it, or widen the dates.")
    if len(kept) < len(scenes):
        notes.append(f"imagery.exclude removed {format_count(len(scenes) - len(kept), 'scene')}.")
    if unmatched := [entry for entry in imagery.exclude if entry.lower() not in matched_entries]:
        notes.append(f"imagery.exclude: no scene has the id or date {format_list(unmatched)}. run.json lists them.")
    return kept


def validate_scene_count(count: int) -> None:
    if count > MAX_SCENES:
        raise ImageryError(f"More than {MAX_SCENES:,} scenes match, which is the limit. Shorten the dates or the aoi.")


def validate_search_bounds(imagery: ImagerySettings, aoi: Aoi | None) -> Aoi:
    """Return `aoi`. Raises `ProjectError` if it or the dates are missing, as a global catalogue needs both."""
    if aoi is None:
        raise ProjectError(
            "aoi is missing: a catalogue search needs an area. Give a file or [west, south, east, north]."
        )
    if not imagery.seasons and not (imagery.start and imagery.end):
        raise ProjectError("imagery.start or imagery.end is missing: a catalogue search needs both, as YYYY-MM-DD.")
    return aoi
