"""The commands that create a project and its map."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

import gee_lulc

from ..errors import ProjectError
from .common import (
    DEFAULT_PROJECT,
    AsJson,
    BandNames,
    Offset,
    ProjectFile,
    Scale,
    create_command_group,
    parse_name_list,
    print_message,
    print_result,
)

app = create_command_group()
Fresh = Annotated[bool, Option("--fresh", help="Ignore cached results, and repeat the catalogue search.")]


@app.command()
def demo(directory: Annotated[Path, Argument(metavar="[DIR]")] = Path("demo"), as_json: AsJson = False) -> None:
    """Write a project with real imagery and run it, offline."""
    print_result(gee_lulc.demo(directory), as_json)


@app.command()
def init(
    directory: Annotated[Path, Argument(metavar="DIR")],
    aoi: Annotated[Path | None, Option(metavar="FILE", help="A vector file of the area.")] = None,
    place: Annotated[str | None, Option(metavar="NAME", help="A place to look up in OpenStreetMap.")] = None,
) -> None:
    """Start a commented project."""
    print_message(gee_lulc.init(directory, aoi=aoi, place=place))


@app.command()
def check(
    project: ProjectFile = DEFAULT_PROJECT,
    live: Annotated[bool, Option("--live", help="Test Earth Engine's behaviour instead, on a few pixels.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check settings, imagery and polygons without training."""
    print_result(result := gee_lulc.check(project, live=live), as_json)
    if not getattr(result, "has_passed", True):
        raise Exit(1)


@app.command()
def composite(project: ProjectFile = DEFAULT_PROJECT, fresh: Fresh = False, as_json: AsJson = False) -> None:
    """Make only the cloud-masked composite."""
    print_result(gee_lulc.composite(project, fresh=fresh), as_json)


@app.command()
def run(
    project: Annotated[Path | None, Argument(metavar="[PROJECT]", help="Default: lulc.toml.")] = None,
    imagery: Annotated[list[str] | None, Option(metavar="PATH", help="With no project file: the imagery.")] = None,
    polygons: Annotated[list[str] | None, Option(metavar="FILE", help="With no project file: the polygons.")] = None,
    output: Annotated[str | None, Option(metavar="DIR", help="The output directory.")] = None,
    aoi: Annotated[str | None, Option(metavar="FILE", help="With no project file: the area.")] = None,
    class_field: Annotated[str | None, Option(help="With no project file: the polygons' class field.")] = None,
    band_names: BandNames = None,
    fresh: Fresh = False,
    preview: Annotated[bool, Option("--preview", help="Make a coarse first map in preview/, from overviews.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make the map, its accuracy and its report."""
    if not any((imagery, polygons, aoi, class_field, band_names)):
        settings = gee_lulc.Project.load(project or DEFAULT_PROJECT)
        settings.output = str(Path(output).absolute()) if output else settings.output
    elif project or not (imagery and polygons and output):
        raise ProjectError("Give a project file, or else all of --imagery, --polygons and --output.")
    else:
        settings = gee_lulc.Project(
            aoi=aoi,
            output=output,
            imagery={"source": imagery, "band_names": parse_name_list(band_names)},
            training={"polygons": polygons, "class_field": class_field},
        )
    print_result(gee_lulc.run(settings, fresh=fresh, preview=preview), as_json)


@app.command()
def series(project: ProjectFile = DEFAULT_PROJECT, fresh: Fresh = False, as_json: AsJson = False) -> None:
    """Map each period, consistently over time, and measure the change."""
    print_result(gee_lulc.series(project, fresh=fresh), as_json)


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete every cached block.")] = False, as_json: AsJson = False
) -> None:
    """Show or clear the cache of downloaded imagery."""
    print_result(gee_lulc.cache(clear=clear), as_json)


@app.command()
def classify(
    model: Annotated[Path, Argument(metavar="MODEL", help="A run's model directory.")],
    image: Annotated[str, Argument(metavar="IMAGE", help="A GeoTIFF, a directory of bands or scenes, or a .SAFE.")],
    out: Annotated[Path, Argument(metavar="OUT.tif")],
    band_names: BandNames = None,
    scale: Scale = None,
    offset: Offset = None,
    force: Annotated[bool, Option("--force", help="Classify a cloudy or out-of-distribution image too.")] = False,
    layer: Annotated[
        list[str] | None, Option(metavar="NAME=SOURCE", help="Another source for a model's layer.")
    ] = None,
    year: Annotated[
        int | None, Option(min=1972, max=2200, help="The year of the layers. Default: the image's dates.")
    ] = None,
) -> None:
    """Apply a saved model to another image."""
    if malformed := [text for text in layer or () if "=" not in text]:
        raise BadParameter(f"{malformed[0]!r} must be NAME=SOURCE", param_hint="--layer")
    layers = {name: source for name, _, source in (text.partition("=") for text in layer or ())}
    path = gee_lulc.classify(
        model,
        image,
        out,
        force=force,
        layers=layers,
        year=year,
        band_names=parse_name_list(band_names),
        scale=scale,
        offset=offset,
    )
    print_message(f"Wrote {path}, and its confidence beside it")


@app.command()
def compare(
    project: ProjectFile = DEFAULT_PROJECT,
    models: Annotated[str, Option(help="The kinds of pixel or chip model.")] = "auto,rf,cart,svm,boosting,lda",
    as_json: AsJson = False,
) -> None:
    """Score several models on one split."""
    print_result(gee_lulc.compare(project, parse_name_list(models) or ["auto"]), as_json)


@app.command()
def export(
    to: Annotated[str, Option(metavar="drive[:FOLDER]|gs://BUCKET[/PREFIX]|ASSET", help="The destination.")],
    project: ProjectFile = DEFAULT_PROJECT,
    image: Annotated[str, Option(metavar="classification|confidence|composite")] = "classification",
    wait: Annotated[bool, Option(help="Poll the task until it ends.")] = True,
) -> None:
    """Export from Earth Engine as a batch task."""
    print_message(gee_lulc.export(project, to=to, image=image, wait=wait))
