"""Run every notebook in an empty directory, as it would run with a pip-installed package.

A notebook that needs a service has a cell tagged `settings`. The test inserts a cell after it that substitutes a fake
server or local files.
"""

import shutil
import tomllib
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import rasterio
from nbclient import NotebookClient

from gee_lulc import Project

REPOSITORY = Path(__file__).parents[1]
NOTEBOOKS = sorted((REPOSITORY / "notebooks").glob("*.ipynb"))

LOOPBACK_ONLY_CELL = """
import gc, socket

gc.set_threshold(200_000)  # as in conftest.py

def resolve_loopback_only(host, *arguments, getaddrinfo=socket.getaddrinfo, **keywords):
    assert host == "127.0.0.1", f"a notebook tried to reach {host}"
    return getaddrinfo(host, *arguments, **keywords)

socket.getaddrinfo = resolve_loopback_only
"""
# The synthetic AOI and polygons replace the city and the polygons that the user would draw.
FAKE_SERVER_CELL = f"""
import contextlib, re, sys
sys.path.insert(0, {str(REPOSITORY / "tests")!r})
from engines.earthengine import standin, world

exit_stack = contextlib.ExitStack()
service = exit_stack.enter_context(standin.FakeServer(world.build_catalogue(world.make_year_scenes()[:3])))
exit_stack.enter_context(service.connect_client())
world.make_aoi().to_file(project.with_name("aoi.gpkg"))
text = re.sub("aoi = .*", 'aoi = "aoi.gpkg"', SETTINGS).replace("[imagery]", f"[imagery]\\nbands = {{world.BANDS}}")
project.write_text(text.replace("trees = 100", "trees = 10"))
class_renames = {{"Built-up": "High-density urban", "Crop or grass": "Grass", "Sand": "Bare earth"}}
synthetic_polygons = world.make_polygons().replace(class_renames)
project.with_name("training_polygons").mkdir()
synthetic_polygons.to_file(project.with_name("training_polygons") / "ahmedabad.geojson")
"""


def write_two_year_scenes(directory):
    """Write the demo scene for two dates, with 1 km² of land flooded in the second. Return the settings code."""
    for acquisition_date in ("2019-07-01", "2023-07-01"):
        shutil.copytree(
            REPOSITORY / "imagery" / "eastern-shore",
            directory / acquisition_date,
            ignore=shutil.ignore_patterns("*.md"),
        )
    for path in (directory / "2023-07-01").iterdir():
        with rasterio.open(path) as image:
            values, profile, pixels_per_km = image.read(1), image.profile, round(1000 / image.res[0])
        values[2 * pixels_per_km : 3 * pixels_per_km, pixels_per_km : 2 * pixels_per_km] = np.median(
            values[2 * pixels_per_km : 3 * pixels_per_km, -2 * pixels_per_km : -pixels_per_km]
        )
        with rasterio.open(path, "w", **profile) as image:
            image.write(values, 1)
    # A band stands in for temperature.
    return f"SOURCE, YEARS, TEMPERATURE = {str(directory)!r}, (2019, 2023), {str(path.with_name('B11.tif'))!r}"


def test_notebooks_are_stored_without_outputs():
    assert {"first-map", "digitising", "ahmedabad", "change"} <= {path.stem for path in NOTEBOOKS}
    for path in NOTEBOOKS:
        assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells), path.name


def test_ahmedabad_notebook_settings_match_recipe():
    source = nbformat.read(REPOSITORY / "notebooks" / "ahmedabad.ipynb", 4).cells[1].source
    notebook_settings = tomllib.loads(source.split('"""')[1].lstrip("\\"))
    recipe = tomllib.loads((REPOSITORY / "recipes" / "ahmedabad" / "lulc.toml").read_text("utf-8"))
    for key in ("aoi", "engine", "imagery", "model", "classes"):
        assert notebook_settings[key] == recipe[key]


def test_ahmedabad_recipes_share_area_and_classes():
    single, series, heat = (
        Project.load(REPOSITORY / f"recipes/ahmedabad/{name}.toml") for name in ("lulc", "series", "heat")
    )
    assert single.aoi == series.aoi == heat.aoi and single.classes == series.classes
    sensors = [series.select_period(period).imagery.sensor for period in series.ordered_periods]
    assert sensors == ["landsat"] * 4 + [None]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    notebook = nbformat.read(path, 4)
    setup_cells = {"ahmedabad": lambda: FAKE_SERVER_CELL, "change": lambda: write_two_year_scenes(tmp_path / "scenes")}
    if path.stem in setup_cells:
        settings_index = next(
            index for index, cell in enumerate(notebook.cells) if "settings" in cell.metadata.get("tags", [])
        )
        notebook.cells.insert(settings_index + 1, nbformat.v4.new_code_cell(setup_cells[path.stem]()))
    notebook.cells.insert(0, nbformat.v4.new_code_cell(LOOPBACK_ONLY_CELL))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    assert [cell for cell in notebook.cells if cell.cell_type == "code"][-1].outputs
    if path.stem in ("digitising", "ahmedabad"):
        assert "on held-out polygons" in str(notebook.metadata.widgets)
    if path.stem == "change":
        transitions = pd.read_csv(tmp_path / "years" / "maps" / "series" / "transitions.csv")
        flooded = transitions.query("to_name == 'Water' and from_name != 'Water'")
        assert flooded["hectares"].sum() == pytest.approx(100, rel=0.25)
        means = pd.read_csv(tmp_path / "years" / "heat.csv").groupby("name")["mean"].median()
        assert means["Water"] < means["Forest"] < means["Sand"]
