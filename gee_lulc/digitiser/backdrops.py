"""Backdrops that are not in the output directory: single dates, and the other periods of a series."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import cache, partial

from ..config.project import Project
from ..errors import LulcError
from ..io.workspace import WORK_DIRECTORY_NAME
from ..workflows import mapping
from .composite_view import Imagery


def list_backdrops(project: Project, series: Project, imagery: Imagery) -> dict[str, Callable[[], Imagery]]:
    """Return a function that opens each backdrop, and builds it first if necessary, by label.

    `imagery` is the composite of `project`, which is the training period of `series` if that has periods.
    """
    backdrops = {
        f"Period {period.name}": partial(_open_period, series.select_period(period, imagery.grid), imagery)
        for period in series.periods
        if period.name != series.training_period.name
    }
    dates = sorted(set(imagery.composite.dates.values()))
    backdrops |= {day.isoformat(): partial(_build_date, project, day, imagery) for day in dates if len(dates) > 1}
    return {label: cache(open_backdrop) for label, open_backdrop in backdrops.items()}


def _open_period(project: Project, imagery: Imagery) -> Imagery:
    with suppress(LulcError):
        return Imagery(project.output_directory)  # made by `series`
    return _build_backdrop(project, project.output_directory.name, imagery)


def _build_date(project: Project, day: date, imagery: Imagery) -> Imagery:
    settings = project.imagery.model_copy(update={"start": day, "end": day, "seasons": []})
    return _build_backdrop(project.model_copy(update={"imagery": settings}), day.isoformat(), imagery)


def _build_backdrop(project: Project, name: str, imagery: Imagery) -> Imagery:
    """Build the composite of `project`, with no layers, in a hidden directory beside `imagery`."""
    output_directory = imagery.path.parent / WORK_DIRECTORY_NAME / "backdrops" / name
    settings = {"output": str(output_directory), "layers": [], "model": type(project.model)()}
    mapping.build_composite(project.model_copy(update=settings))
    return Imagery(output_directory)
