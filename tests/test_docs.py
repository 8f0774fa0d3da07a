"""The manual's examples give the expected results, its links resolve, and it names every setting."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel
from synthetic import read_values
from typer.testing import CliRunner

import gee_lulc
from gee_lulc.cli import app

REPOSITORY = Path(__file__).parents[1]
PAGES = sorted((REPOSITORY / "docs").glob("*.md"))
MAP_DIRECTORY = Path("maps/eastern-shore")
INSIDE_AOI = np.s_[:, 1:-1, 1:-1]  # the demo's AOI covers its imagery but for a border of one pixel


def check_analysis(namespace, printed):
    point_count = len(gpd.read_file("points.geojson"))
    assert point_count >= 100 and f"{point_count:,}" in printed
    hectares = pd.read_csv(MAP_DIRECTORY / "areas.csv")["hectares"].sum()
    assert pd.read_csv("zones.csv")["hectares"].sum() == pytest.approx(hectares, rel=0.01)


def check_change(namespace, printed):
    before, after = (
        read_values(MAP_DIRECTORY / "classification.tif"),
        read_values("later/classification.tif")[INSIDE_AOI],
    )
    changes = pd.read_csv("change/transitions.csv").query("from_name != to_name")
    assert changes["raw_hectares"].sum() == pytest.approx((before != after)[before != 255].sum() / 100, rel=0.01)
    assert changes["hectares"].sum() == 0  # the imagery is the same


def check_chips(namespace, printed):
    predictions = pd.read_csv("predictions.csv")
    assert len(predictions) == len(list(MAP_DIRECTORY.glob("chips/Water/*.tif")))
    assert predictions["class"].mode().tolist() == ["Water"]


def check_deliverables(namespace, printed):
    expected = pd.read_csv(MAP_DIRECTORY / "areas.csv", index_col="name")["hectares"]
    exact, general = gpd.read_file("cover.gpkg"), gpd.read_file("general.shp")
    assert exact.groupby("name")["hectares"].sum().to_dict() == pytest.approx(expected.to_dict(), abs=0.01)
    assert general["hectares"].min() >= 0.5 and general.area.sum() == pytest.approx(exact.area.sum())
    poster = Path("poster.svg").read_text("utf-8")
    assert all(f">{hectares:,.1f}<" in poster for hectares in expected) and "Copernicus Sentinel data" in poster
    assert Path("cover.pdf").read_bytes().startswith(b"%PDF")


def check_downloads(namespace, printed):
    preview, full = (read_values(MAP_DIRECTORY / name / "classification.tif") for name in ("preview", "."))
    assert preview.size < full.size / 3 and "This is a preview" in printed


def check_models(namespace, printed):
    comparison = pd.read_csv(MAP_DIRECTORY / "comparison.csv")
    assert comparison["model"].tolist() == ["auto", "rf", "lda"] and comparison["f1"].min() > 0.8


def check_outputs(namespace, printed):
    expected = read_values(MAP_DIRECTORY / "classification.tif")
    assert np.mean((read_values("again.tif")[INSIDE_AOI] == expected)[expected != 255]) > 0.999


def check_polygons(namespace, printed):
    assert gpd.read_file(MAP_DIRECTORY / "suggestions.geojson")["rank"].tolist() == list(range(1, 11))


def check_python(namespace, printed):
    assert namespace["neighbours"].accuracy["overall"] > 0.8
    expected = read_values(namespace["result"].classification)[0]
    assert np.array_equal(namespace["classified"], expected) and np.array_equal(namespace["codes"], expected.ravel())


CHECKS = {
    "analysis": check_analysis,
    "change": check_change,
    "chips": check_chips,
    "deliverables": check_deliverables,
    "downloads": check_downloads,
    "models": check_models,
    "outputs": check_outputs,
    "polygons": check_polygons,
    "python": check_python,
}


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    gee_lulc.demo(directory)
    return directory


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_give_expected_results(page, demo_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo_directory, tmp_path / "demo"))
    namespace, printed = {}, ""
    for language, example in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE):
        if language == "toml":
            gee_lulc.Project(**tomllib.loads(example))
        elif language == "python":
            exec(example, namespace)
        elif language == "sh":
            for program, *arguments in (shlex.split(line, comments=True) for line in example.splitlines()):
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert (program, result.exit_code) == ("gee-lulc", 0), result.output
                printed += result.output
    if namespace or printed:
        CHECKS[page.stem](namespace, printed)


def test_relative_links_resolve():
    for page in [REPOSITORY / "README.md", *PAGES]:
        links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
        assert [link for link in links if not (page.parent / link).exists()] == [], page


def test_architecture_names_existing_modules():
    names = re.findall(r"`([\w/]+\.py)`", (REPOSITORY / "docs/architecture.md").read_text("utf-8"))
    paths = [path for root in ("gee_lulc", "tests") for path in (REPOSITORY / root).rglob("*.py")]
    assert names and [name for name in names if not any(path.match(name) for path in paths)] == []


def test_every_setting_is_described():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    fields = gee_lulc.Project.model_fields
    sections = {name: field.annotation for name, field in fields.items() if isinstance(field.default_factory, type)}
    keys = [key for section in sections.values() if issubclass(section, BaseModel) for key in section.model_fields]
    assert len(keys) > 40 and [key for key in keys if f"`{key}`" not in manual] == []
