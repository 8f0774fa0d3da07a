"""`labels starter --from dynamic-world`."""

import json

import geopandas as gpd
import numpy as np
import pytest
import shapely
from typer.testing import CliRunner

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.cli import app

from . import world
from .conftest import read_raster
from .test_layers import make_image, make_raster

COLLECTION = "GOOGLE/DYNAMICWORLD/V1"
CREDIT = (
    "This dataset is produced for the Dynamic World Project by Google in partnership with National Geographic Society "
    "and the World Resources Institute"
)
WATER, TREES, CROPS, BUILT, SNOW = 0, 1, 4, 6, 8
CLOUD_SOUTH = 1500  # metres; no image has data beyond it


def compute_labels(east):
    return np.array([WATER, TREES, BUILT])[(east // 920).astype(int)]


def add_image(service, day, label=None, tile="18SVG"):
    """Add an image of the true labels, or of `label` everywhere."""

    def compute_values(east, south):
        return np.ma.masked_where(south > CLOUD_SOUTH, compute_labels(east) if label is None else 0 * east + label)

    labels = make_raster(compute_values, east=0, south=0, shape=(world.HEIGHT, world.WIDTH), dtype="uint8")
    index = "{0}T155049_{0}T160000_T{1}".format(day.replace("-", ""), tile)
    image = make_image({"water": make_raster(lambda east, south: 0 * east), "label": labels}, index, day)
    service.assets[COLLECTION].append(image)


@pytest.fixture(autouse=True)
def dynamic_world(service):
    """The true label is the mode of 2022 only if overlapping tiles count once, and is not the median."""
    service.assets[COLLECTION] = []
    for day in ("2022-01-01", "2022-06-01", "2022-12-31"):
        add_image(service, day)
    for day, label in [("2022-02-01", SNOW), ("2022-02-06", SNOW), ("2022-03-01", CROPS), ("2022-04-01", CROPS)]:
        add_image(service, day, label)
        add_image(service, day, label, "18SWG")
    for day in ("2021-12-26", "2021-12-31", "2023-01-01", "2023-01-06"):
        add_image(service, day, SNOW)
    add_image(service, "2021-12-21", CROPS)


def test_squares_have_modal_label_and_water_is_a_class(site):
    project = site.make_project(training={"polygons": site.directory / "starter.geojson"})
    result = gee_lulc.labels_starter(project, "dynamic-world", per_class=12)
    assert result.polygons == {"Water": 12, "Trees": 12, "Built": 12}
    assert result.in_project and not result.warnings and not result.left_out
    squares = gpd.read_file(result.path).to_crs(world.CRS)
    assert dict(zip(squares["class"], squares["class_name"], strict=True)) == {0: "Water", 1: "Trees", 6: "Built"}
    assert set(squares["label_source"]) == {CREDIT} and np.allclose(squares.area, 50**2, rtol=0.01)
    for edge in ("minx", "maxx"):
        assert np.array_equal(compute_labels(squares.bounds[edge].to_numpy() - world.WEST), squares["class"])
    assert (world.NORTH - squares.bounds["miny"]).max() < CLOUD_SOUTH  # masked pixels are not taken for water
    assert shapely.contains(world.make_aoi().geometry[0], squares.geometry).all()
    mapped = gee_lulc.run(project)
    assert set(np.unique(read_raster(mapped.classification))) == {WATER, TREES, BUILT, 255}
    assert json.loads((mapped.output / "accuracy.json").read_bytes())["agreement_with"] == [CREDIT]
    assert CREDIT in mapped.report.read_text("utf-8")


def test_command_reads_only_the_seasons_in_local_project(site):
    seasons = [("winter", "2021-12-01", "2021-12-22"), ("summer", "2022-06-01", "2022-12-31")]
    lines = [f'[[imagery.seasons]]\nname = "{name}"\nstart = {start}\nend = {end}' for name, start, end in seasons]
    (site.directory / "lulc.toml").write_text("\n".join(['aoi = "aoi.gpkg"', *lines]))
    arguments = ["labels", "starter", str(site.directory), "--from", "dynamic-world", "--per-class", "5", "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert json.loads(result.stdout)["polygons"] == {"Water": 5, "Trees": 5, "Built": 5}


@pytest.mark.parametrize("imagery", [{}, {"start": "2022-01-01"}])
def test_missing_dates_are_reported_before_any_request(site, service, imagery):
    project = gee_lulc.Project(aoi=site.directory / "aoi.gpkg", imagery=imagery, output=site.directory / "out")
    with pytest.raises(LulcError, match=r"imagery\.start or imagery\.end is missing: Dynamic World .* Set both"):
        gee_lulc.labels_starter(project, "dynamic-world")
    assert not service.requests


def test_dates_without_images_are_reported(site):
    path = site.directory / "starter.geojson"
    project = site.make_project(imagery={"start": "2014-01-01", "end": "2014-12-31"}, training={"polygons": path})
    with pytest.raises(LulcError, match=r"Dynamic World has no image .* 2014-01-01 to 2014-12-31\. .* Widen the dates"):
        gee_lulc.labels_starter(project, "dynamic-world")
    assert not path.exists()
