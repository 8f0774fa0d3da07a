"""One suite for all backends: local, the fake Earth Engine server and, with `pytest -m live`, the service."""

import json

import numpy as np
import pytest
import rasterio

import gee_lulc

from . import world
from .conftest import LIVE_BACKEND, Site, read_raster

pytestmark = pytest.mark.parametrize("backend", ["local", "standin", LIVE_BACKEND])


@pytest.fixture
def site(backend, connection, tmp_path):
    return Site.from_scenes(tmp_path, world.make_year_scenes() if backend == "local" else ()).select_backend(backend)


def test_excluded_date_is_left_out(site):
    dates = [scene["date"] for scene in gee_lulc.composite(site.make_project()).record["scenes"]]
    result = gee_lulc.composite(site.make_project("excluded", {"exclude": [dates[1]]}))
    assert [scene["date"] for scene in result.record["scenes"]] == [date for date in dates if date != dates[1]]


def test_preview_is_coarser_than_map(site):
    with rasterio.open(gee_lulc.run(site.make_project(), preview=True).classification) as preview:
        assert preview.res[0] >= 20 and "preview" in preview.name


def test_clouds_are_masked_during_qa60_gap(site):
    result = gee_lulc.composite(site.make_project())
    unmasked = gee_lulc.composite(site.make_project("unmasked", {"cloud_mask": "none"}))
    with rasterio.open(result.composite) as image:
        assert (image.descriptions, image.dtypes[0], image.nodata) == (tuple(world.BANDS), "uint16", 0)
        assert (image.crs.to_epsg(), image.res) == (32618, (10, 10))
    clear_counts, observation_counts = (
        read_raster(result.output / "clear_count.tif"),
        read_raster(unmasked.output / "clear_count.tif"),
    )
    assert (clear_counts <= observation_counts).all() and (clear_counts < observation_counts).mean() > 0.01
    assert result.record["unmapped"] < 0.01
    assert ((read_raster(result.composite) > 0).all(axis=0) == (clear_counts[0] > 0)).all()
    assert observation_counts.max() <= len({scene["acquisition"] for scene in result.record["scenes"]})


def test_qa60_only_mask_raises_during_qa60_gap(site):
    with pytest.raises(gee_lulc.LulcError, match=r'empty QA60 band.*2022-01-25.*cloud_mask = "auto"'):
        gee_lulc.composite(site.make_project(imagery={"cloud_mask": "qa60"}))


def test_seasons_are_stacked(site):
    seasons = [
        {"name": "spring", "start": "2022-03-01", "end": "2022-05-31"},
        {"name": "été-2", "start": "2022-06-01", "end": "2022-09-30"},
    ]
    imagery = {"seasons": seasons, "bands": ["B4", "B8"]}
    result = gee_lulc.run(site.make_project(imagery=imagery))
    assert result.model.bands == ["B4_spring", "B8_spring", "B4_été-2", "B8_été-2"]
    stacked = read_raster(gee_lulc.composite(site.make_project("stacked", imagery=imagery)).composite)
    for index, season in enumerate(seasons):
        dates = {"start": season["start"], "end": season["end"], "bands": ["B4", "B8"]}
        expected = read_raster(gee_lulc.composite(site.make_project(f"season{index}", imagery=dates)).composite)
        is_valid = stacked.all(axis=0)
        assert is_valid.mean() > 0.9
        assert np.array_equal(stacked[2 * index : 2 * index + 2, is_valid], expected[:, is_valid])


def test_auto_model_reports_members_and_reproduces_map(site):
    result = gee_lulc.run(site.make_project(model={"kind": "auto", "trees": 6}))
    members = result.record["model"]["members"]
    assert sum(member["weight"] for member in members) == pytest.approx(1)
    assert all(member["name"] in result.report.read_text("utf-8") for member in members)
    assert (
        np.mean(result.model.predict_image(read_raster(result.predictors), 0) == read_raster(result.classification)[0])
        >= 0.999
    )
    assert result.accuracy["overall"] > 0.7 and any("_jul" in band for band in result.model.bands)


@pytest.mark.parametrize("kind", ["rf", "cart"])
def test_run_writes_all_outputs_and_reproducible_model(site, kind):
    project = site.make_project(model={"kind": kind, "trees": 15}, earthengine={"download_composite": True})
    project.compute.tile_size = 480  # two tiles, each of which trains the model again
    result = gee_lulc.run(project)
    names = "composite.tif clear_count.tif classification.tif confidence.tif accuracy.json accuracy.csv areas.csv"
    names += " report.html map.html map.png model/model.json run.json"
    assert [name for name in names.split() if not (result.output / name).is_file()] == []

    class_map, confidence = read_raster(result.classification)[0], read_raster(result.output / "confidence.tif")[0]
    predicted_map = result.model.predict_image(read_raster(result.composite), 0)
    agreement = (predicted_map == class_map).mean()
    print(f"{agreement:.4%} of the map is the same")
    assert agreement >= 0.999
    assert ((class_map == 255) == (confidence == 255)).all() and 90 < confidence[class_map != 255].max() < 100

    assert not any("trained on this machine" in note for note in result.record["notes"])
    accuracy, model = result.accuracy, result.record["model"]
    assert accuracy["overall"] > 0.7
    assert np.sum(accuracy["matrix"], axis=1).tolist() == [
        class_metrics["test_samples"] for class_metrics in accuracy["classes"]
    ]
    assert len(model["importance"]) == len(world.BANDS) and sum(model["importance"]) == pytest.approx(1)
    assert 0 <= model["out_of_bag_error"] < 0.3 if kind == "rf" else 2 <= model["leaves"] < 100

    assert "googleapis" not in (result.output / "map.html").read_text("utf-8")
    assert json.loads((result.output / "run.json").read_bytes())["scenes"][0]["mask"].startswith("SCL")
    assert gee_lulc.run(project).reused
