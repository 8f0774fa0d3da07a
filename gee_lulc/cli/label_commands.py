"""The commands that create and suggest training polygons."""

from pathlib import Path
from typing import Annotated

from typer import Option

import gee_lulc

from .common import DEFAULT_PROJECT, AsJson, ProjectFile, create_command_group, print_result

app, labels_app = create_command_group(), create_command_group("Create starter polygons, and suggest patches to label.")
app.add_typer(labels_app, name="labels")


@app.command()
def digitise(
    project: ProjectFile = DEFAULT_PROJECT,
    validation: Annotated[Path | None, Option(metavar="FILE", help="Label these validation points instead.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="Default: any free port.")] = 0,
    browser: Annotated[bool, Option(help="Open the digitiser in a browser.")] = True,
) -> None:
    """Draw training polygons, with a live preview of the map."""
    gee_lulc.digitise(project, validation=validation, port=port, browser=browser)


@labels_app.command()
def starter(
    source: Annotated[
        str, Option("--from", metavar="MAP", help="A class raster, worldcover, or dynamic-world (on Earth Engine).")
    ],
    project: ProjectFile = DEFAULT_PROJECT,
    per_class: Annotated[int, Option(min=3, max=1000, help="Polygons for each class.")] = 40,
    as_json: AsJson = False,
) -> None:
    """Make starter polygons from an existing land-cover map."""
    print_result(gee_lulc.labels_starter(project, source, per_class=per_class), as_json)


@labels_app.command()
def suggest(
    project: ProjectFile = DEFAULT_PROJECT,
    count: Annotated[int, Option(min=1, max=1000, help="The number of patches.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Rank patches to label next."""
    print_result(gee_lulc.labels_suggest(project, count=count), as_json)
