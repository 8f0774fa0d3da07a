"""The commands that analyse a class map."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gee_lulc

from .common import AsJson, Output, create_command_group, print_result

app = create_command_group()
# Rasters are strings, as Path would collapse the "//" of a URL.
ClassMap = Annotated[str, Argument(metavar="MAP", help="A class GeoTIFF, from gee-lulc or from other software.")]
ChangeClasses = Annotated[
    list[str] | None,
    Option("--class", metavar="NAME", help="For a change.tif: the class whose gain and loss to estimate. Repeatable."),
]


@app.command()
def validation(
    map: ClassMap,
    out: Annotated[Path, Argument(metavar="OUT.geojson")],
    error: Annotated[
        float | None, Option(help="The target half width of the 95% interval. Default: 0.02, or 500 points for change.")
    ] = None,
    size: Annotated[int | None, Option(help="The number of points, instead of --error.")] = None,
    min_per_class: Annotated[int, Option(help="The minimum number of points per class.")] = 50,
    expected_accuracy: Annotated[float, Option(help="An estimate of the map's accuracy, to size the sample.")] = 0.8,
    seed: int = 0,
    classes: ChangeClasses = None,
    buffer: Annotated[int, Option(help="For a change.tif: the pixels around change where omission is likely.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Draw a stratified random sample of a map, to label."""
    options: dict[str, Any] = {"error": error, "size": size, "min_per_class": min_per_class}
    options |= {"expected_accuracy": expected_accuracy, "seed": seed, "classes": classes, "buffer": buffer}
    print_result(gee_lulc.validation(map, out, **options), as_json)


@app.command()
def assess(
    map: ClassMap,
    reference: Annotated[Path, Argument(metavar="REFERENCE", help="The labelled random points.")],
    output: Output,
    class_field: Annotated[str | None, Option(help="The points' class field. Default: class.")] = None,
    strata: Annotated[str | None, Option(metavar="RASTER", help="The sample's strata, if not MAP.")] = None,
    classes: ChangeClasses = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a map's accuracy and true areas."""
    result = gee_lulc.assess(map, reference, output=output, class_field=class_field, strata=strata, classes=classes)
    print_result(result, as_json)


@app.command()
def change(
    before: Annotated[str, Argument(metavar="BEFORE", help="The earlier class map.")],
    after: Annotated[str, Argument(metavar="AFTER", help="The later class map.")],
    output: Output,
    min_confidence: Annotated[
        float | None, Option(help="In percent; changes below it are reported separately. Default: 70 if unreconciled.")
    ] = None,
    min_mapping_unit: Annotated[float, Option(help="In hectares. Smaller patches of change are removed.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Measure the change between two maps."""
    print_result(
        gee_lulc.change(before, after, output=output, min_confidence=min_confidence, min_mapping_unit=min_mapping_unit),
        as_json,
    )


@app.command()
def zonal(
    map: ClassMap,
    zones: Annotated[Path, Argument(metavar="ZONES", help="A vector file, such as of wards.")],
    out: Annotated[Path, Argument(metavar="OUT.csv")],
    values: Annotated[str | None, Option(metavar="RASTER", help="To summarise for each class and zone.")] = None,
    band: Annotated[str | None, Option(help="The number or name of the band of --values.")] = None,
    name_field: Annotated[str | None, Option(help="The field that names the zones.")] = None,
    report: Annotated[bool, Option("--report", help="Also write OUT.html, with maps and charts.")] = False,
    built: Annotated[
        list[str] | None, Option(metavar="CLASS", help="A built class, for the report. Repeatable. Default: by name.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure each class, and a raster such as heat, in each zone."""
    result = gee_lulc.zonal(
        map, zones, out, values=values, band=band, name_field=name_field, report=report, built=built
    )
    print_result(result, as_json)


@app.command()
def polygonize(
    map: ClassMap,
    out: Annotated[Path, Argument(metavar="OUT", help="A vector file, such as .gpkg, .shp or .geojson.")],
    min_area: Annotated[float, Option(help="In hectares. A smaller patch joins a neighbour.")] = 0,
    simplify: Annotated[float, Option(help="In metres; how far a boundary may move. Shared edges stay shared.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Convert a map to polygons, with a QGIS style."""
    print_result(gee_lulc.polygonize(map, out, min_area=min_area, simplify=simplify), as_json)


@app.command()
def plot(
    map: ClassMap,
    out: Annotated[Path, Argument(metavar="OUT.pdf", help="A .pdf, .svg or .png file.")],
    paper: Annotated[str, Option(metavar="A4|A3", help="The orientation suits the map.")] = "A4",
    title: Annotated[str | None, Option(help="Default: the run's title, or the map's file name.")] = None,
    zones: Annotated[Path | None, Option(metavar="FILE", help="Polygons to outline and label, such as wards.")] = None,
    name_field: Annotated[str | None, Option(help="The field that names the zones.")] = None,
    credit: Annotated[list[str] | None, Option(help="A credit to add to the run's. Repeatable.")] = None,
    as_json: AsJson = False,
) -> None:
    """Draw a map for print, with its legend, scale and credits."""
    result = gee_lulc.plot(map, out, paper=paper, title=title, zones=zones, name_field=name_field, credit=credit)
    print_result(result, as_json)
