"""`series`, and `change` between runs, on imagery whose true maps are known."""

import json
import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
from synthetic import (
    BANDS,
    CRS,
    SPECTRA,
    WEST,
    make_lonlat_box,
    make_polygons,
    make_project,
    make_square,
    make_true_map,
    read_output_files,
    read_values,
    write_item,
    write_raster,
)

import gee_lulc
from gee_lulc import LulcError, Project
from gee_lulc.analysis.class_names import read_class_names
from gee_lulc.analysis.map_comparison import ComparedMap
from gee_lulc.engines.local.engine import LocalEngine
from gee_lulc.engines.local.mapper import LocalMapper
from gee_lulc.workflows.series_mapping import SeriesMapper
from gee_lulc.workflows.series_period import SeriesPeriod

WATER, FOREST, URBAN = 1, 2, 3
CLASSES = [{"code": code, "name": name} for code, name in enumerate(SPECTRA, 1)]
PIXEL_HECTARES = 0.01 / 0.9996**2
GROWTH, FLICKER, CLOUD = np.s_[0:8, 20:40], np.s_[40:46, 32:38], np.s_[54:60, :]  # a forest polygon lies in GROWTH
TEXTURE = np.random.default_rng(0).normal(0, 0.06, (4, 60, 60))


def make_true_maps():
    maps = {name: make_true_map().copy() for name in ("2020", "2021", "2022", "2023")}
    maps["2022"][GROWTH] = maps["2023"][GROWTH] = URBAN
    return maps


def render_image(codes, seed, texture=TEXTURE):
    """Return an image whose gain, offset and noise differ with `seed`, over ground of the same texture."""
    rng, spectra = np.random.default_rng(seed), np.array(list(SPECTRA.values()))[codes - 1].transpose(2, 0, 1)
    values = spectra * np.exp(texture + rng.normal(0, 0.02, spectra.shape))
    return (values * rng.uniform(0.8, 1.2, (4, 1, 1)) + rng.uniform(0, 80, (4, 1, 1))).astype("uint16")


def write_series(directory):
    for seed, (name, codes) in enumerate(make_true_maps().items()):
        if name == "2021":
            codes[FLICKER] = WATER
        values = render_image(codes, seed)
        if name == "2022":
            values[:, *CLOUD] = 0
        write_raster(directory / f"{name}.tif", values, BANDS, nodata=0)
    make_polygons().to_file(directory / "polygons.gpkg")
    halves = [make_square(-30, 0, 60), make_square(30, 0, 60)]
    gpd.GeoDataFrame({"Bezirk": ["<b>North", "=South"]}, geometry=halves, crs=CRS).to_file(directory / "wards.gpkg")
    return directory


def make_series(directory, names=("2020", "2021", "2022", "2023"), period="2020", **settings):
    return Project(
        **{
            "output": directory / "out",
            "periods": [{"name": name, "source": directory / f"{name}.tif"} for name in names],
            "training": {"polygons": directory / "polygons.gpkg", "period": period},
            "model": {"kind": "rf", "trees": 10},
            "classes": CLASSES,
        }
        | settings
    )


def read_maps(output_directory, names):
    return np.array([read_values(output_directory / name / "classification.tif")[0] for name in names])


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, *values: calls.append(self) or method(self, *values))
    return calls


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = write_series(tmp_path_factory.mktemp("series"))
    return gee_lulc.series(make_series(directory, series={"zones": directory / "wards.gpkg"}))


def test_flicker_is_removed_and_lasting_change_stays(result):
    expected = make_true_maps()
    expected["2022"][CLOUD] = 255
    assert (read_maps(result.output, expected) == list(expected.values())).all()
    first_change = np.zeros((60, 60))
    first_change[GROWTH] = 2
    assert (read_values(result.output / "first_change.tif")[0] == first_change).all()
    assert read_class_names(result.output / "first_change.tif")[2] == "2022"
    change = read_values(result.output / "change.tif")[0]
    assert ((change > 0) == (first_change > 0)).all()
    assert read_class_names(result.output / "change.tif")[change.max()] == "forest → urban"


def test_tables_equal_pixel_counts(result):
    names = list(make_true_maps())
    maps = read_maps(result.output, names)
    for file_name, is_counted in (("series.csv", True), ("common_areas.csv", (maps != 255).all(axis=0))):
        table = pd.read_csv(result.output / file_name)
        assert list(table) == ["period", "code", "name", "hectares"]
        expected = [((codes == code) & is_counted).sum() * PIXEL_HECTARES for codes in maps for code in (1, 2, 3)]
        np.testing.assert_allclose(table.hectares, expected, rtol=1e-4)
    changes = pd.read_csv(result.output / "transitions.csv").query("from_name != to_name").to_numpy().tolist()
    assert changes == [[2021, 2022, FOREST, URBAN, "forest", "urban", pytest.approx(160 * PIXEL_HECTARES, 1e-4)]]
    zones = pd.read_csv(result.output / "zones.csv").query("name == 'urban'")
    assert zones.zone[:2].tolist() == ["<b>North", "'=South"]
    np.testing.assert_allclose(zones.hectares / PIXEL_HECTARES, [600, 600, 600, 600, 760, 480, 760, 600], rtol=1e-4)
    assert "Only 90% of the area is mapped in every period; 2022" in repr(result)
    assert "<b>North" not in (page := result.report.read_text("utf-8")) and "Growth by zone" in page


def test_samples_on_changed_ground_are_dropped_and_counted(result):
    periods = result.record["periods"]
    assert [period["classes"][FOREST - 1]["samples"]["changed"] for period in periods] == [0, 0, 16, 16]
    accuracy = json.loads((result.output / "2023/accuracy.json").read_bytes())
    assert accuracy["overall"] == 1 and accuracy["classes"][FOREST - 1]["test_polygons"] == 5


def test_other_commands_use_the_training_period(result):
    project, files = make_series(result.output.parent), read_output_files(result.output)
    assert gee_lulc.composite(project).composite == result.output / "2020/composite.tif"
    with pytest.raises(LulcError, match="gee-lulc series"):
        gee_lulc.run(project)
    assert read_output_files(result.output) == files


def test_change_between_periods_of_one_series_is_their_difference(result, tmp_path):
    change = gee_lulc.change(
        *(result.output / name / "classification.tif" for name in ("2020", "2023")), output=tmp_path
    )
    assert change.record["changed_hectares"] == pytest.approx(result.record["change"]["changed_hectares"])
    assert not change.warnings
    assert len({ComparedMap.from_path(path).series_key for path in result.output.glob("*/classification.tif")}) == 1


def test_added_period_alone_is_recomputed(tmp_path, monkeypatch, result):
    gee_lulc.series(make_series(write_series(tmp_path), ("2020", "2021", "2022")))
    calls = [
        record_calls(monkeypatch, *target)
        for target in (
            (LocalEngine, "render_composite"),
            (LocalMapper, "train_models"),
            (SeriesPeriod, "predict_probabilities"),
        )
    ]
    gee_lulc.series(make_series(tmp_path))
    assert list(map(len, calls)) == [1, 1, 1]
    files, expected = read_output_files(tmp_path / "out"), read_output_files(result.output)
    assert all(files[name] == expected[name] for name in files if name.endswith((".csv", "accuracy.json", "ce.tif")))
    gee_lulc.series(make_series(tmp_path))
    assert read_output_files(tmp_path / "out") == files

    (tmp_path / "2023.tif").write_bytes((tmp_path / "2021.tif").read_bytes())
    monkeypatch.setattr("gee_lulc.workflows.series.stage_series_files", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gee_lulc.series(make_series(tmp_path))
    assert read_output_files(tmp_path / "out") == files


def test_default_training_period_is_the_last_and_its_move_is_reported(tmp_path, monkeypatch):
    gee_lulc.series(make_series(write_series(tmp_path), ("2020", "2021"), None))
    renders = record_calls(monkeypatch, LocalEngine, "render_composite")
    result = gee_lulc.series(make_series(tmp_path, ("2020", "2021", "2023"), None, series={"keep_flicker": True}))
    assert "now taken as drawn on 2023" in result.warnings[0] and len(renders) == 1
    assert (read_maps(result.output, ["2021"])[0][FLICKER] == WATER).all()


@pytest.mark.parametrize("is_new", [False, True])
def test_class_without_samples_in_a_period_stays_on_stable_ground_only(tmp_path, is_new):
    polygons, before = make_polygons(), make_true_map().copy()
    polygons.loc[12:, "geometry"] = [make_square(row, column, 2) for row in (2, 7) for column in (44, 49, 54)]
    polygons.to_file(tmp_path / "polygons.gpkg")
    before[:12, 42:] = FOREST if is_new else URBAN  # the urban polygons were forest, or are under cloud
    values = render_image(before, 0)
    values[:, :12, 42:] *= is_new
    write_raster(tmp_path / "2020.tif", values, BANDS, nodata=0)
    write_raster(tmp_path / "2023.tif", render_image(make_true_map(), 1), BANDS)
    result = gee_lulc.series(make_series(tmp_path, ("2020", "2023"), None))
    assert (read_maps(result.output, ("2020", "2023")) == [np.where(values[0] > 0, before, 255), make_true_map()]).all()
    assert "Most samples of urban were dropped in 2020 (0 left)" in repr(result)


def test_unmasked_cloud_is_reported_or_refused(tmp_path):
    values = render_image(make_true_map(), 0)
    for name, row_count in (("some", 6), ("most", 50)):
        values[:, :row_count] = 5000
        write_raster(write_series(tmp_path) / f"{name}.tif", values, BANDS)
    project = make_series(tmp_path, ("2020", "some"), imagery={"offset": 0})
    assert (
        "10% of some looks like cloud" in (text := repr(gee_lulc.series(project))) and "No clouds were masked" in text
    )
    with pytest.raises(LulcError, match="Period most: 83% of it looks like cloud"):
        gee_lulc.series(make_series(tmp_path, ("2020", "most"), imagery={"offset": 0}))


def write_noisy_pair(directory):
    """Write two dates whose classes overlap so much that the maps of stable ground disagree."""
    patches, maps = np.random.default_rng(1).normal(0, 0.8, (4, 12, 12)).clip(-2, 2), make_true_maps()
    texture = TEXTURE + patches.repeat(5, axis=1).repeat(5, axis=2)
    for seed, name in enumerate(("2020", "2023")):
        write_raster(directory / f"{name}.tif", render_image(maps[name], seed, texture), BANDS, nodata=0)
    make_polygons().to_file(directory / "polygons.gpkg")
    return maps["2020"] != maps["2023"]


@pytest.mark.parametrize("model", [{"kind": "auto"}, {"kind": "rf", "majority": 3, "min_mapping_unit": 0.04}])
def test_accuracy_is_that_of_the_held_out_reconciled_maps(tmp_path, monkeypatch, model):
    write_noisy_pair(tmp_path)
    mappers = record_calls(monkeypatch, SeriesMapper, "stage_maps")
    result = gee_lulc.series(make_series(tmp_path, ("2020", "2023"), model=model | {"trees": 6}))
    (mapper,), correct_counts = mappers, np.zeros(2)
    (window,), samples = mapper.grid.split_windows(60), mapper.samples
    for index, fold in enumerate(mapper.split.folds):
        for period in mapper.periods:
            period.mapper.layer = period.stage.composite.open_layer(result.output / period.name / "composite.tif")
            assert not set(period.samples.group_ids[period.split.folds[index].train]) & set(
                samples.group_ids[fold.test]
            )
            period.predict_probabilities(period.load_models().fold_models[index], [window], tmp_path / period.name)
        mapper.evidence.layers = [period.mapper.layer for period in mapper.periods]
        layers = [period.open_probabilities(tmp_path / period.name) for period in mapper.periods]
        classes, test = mapper.reconciler.predict_window(window, layers)[0], samples[fold.test]
        is_used = [period.is_used[fold.test] for period in mapper.periods]
        correct_counts += ((classes[:, test.rows, test.columns] == test.class_indices) & is_used).sum(axis=1)
    expected = correct_counts / [len(period.samples) for period in mapper.periods]
    assert [period["overall"] for period in result.record["periods"]] == pytest.approx(expected)
    assert (expected < 1).all()


def test_change_between_runs_needs_evidence_in_the_imagery(tmp_path):
    is_changed = write_noisy_pair(tmp_path)
    make_polygons().drop(index=6).to_file(tmp_path / "polygons.gpkg")
    paths = [
        gee_lulc.run(make_project(tmp_path, f"{name}.tif", output=tmp_path / name, seed=int(name))).classification
        for name in ("2020", "2023")
    ]
    is_different = read_values(paths[0])[0] != read_values(paths[1])[0]
    result = gee_lulc.change(*paths, output=tmp_path / "change")
    is_found = read_values(tmp_path / "change/change.tif")[0] > 0
    assert is_different[~is_changed].mean() > 0.03 and not is_found[~is_changed].any()
    assert is_found[is_changed & is_different].mean() > 0.95
    for column, mask in (("hectares", is_found), ("raw_hectares", is_different)):
        assert result.table.query("from_name != to_name")[column].sum() == pytest.approx(
            mask.sum() * PIXEL_HECTARES, 1e-4
        )
        assert result.table[column].sum() == pytest.approx(3600 * PIXEL_HECTARES, 1e-4)
    assert [row["before"] for row in result.record["classes"]] == pytest.approx(
        pd.read_csv(tmp_path / "2020/areas.csv").hectares, 1e-4
    )
    with rasterio.open(tmp_path / "change/change.tif") as file:
        assert file.tags()["LULC_BEFORE_COMPOSITE"] == "../2020/composite.tif"

    bare = gee_lulc.change(shutil.copy(paths[0], tmp_path / "bare.tif"), paths[1], output=tmp_path / "change")
    assert bare.record["changed_hectares"] == result.record["raw_changed_hectares"] and "subtracted" in repr(bare)


def test_landsat_period_takes_the_grid_of_the_training_period(tmp_path):
    maps = make_true_maps()
    coarse = render_image(maps["2020"], 0).reshape(4, 20, 3, 20, 3).mean(axis=(2, 4)).astype("uint16")
    write_raster(tmp_path / "1995.tif", coarse, ["blue", "green", "red", "nir08"], 30)
    write_raster(tmp_path / "2023.tif", render_image(maps["2023"], 1), BANDS)
    make_polygons().drop(index=6).to_file(tmp_path / "polygons.gpkg")
    project = make_series(tmp_path, ("1995", "2023"), None)
    project.periods[0].sensor = "landsat"
    before, after = read_maps(gee_lulc.series(project).output, ("1995", "2023"))
    is_changed = maps["2020"] != maps["2023"]
    assert (before != after)[~is_changed].mean() < 0.008  # a tenth of the coarse pixels straddle two stripes
    assert (before != after)[is_changed].mean() > 0.7


def test_period_of_another_sensor_inherits_only_general_settings():
    periods = [{"name": 2024, "start": "2024-01-01"}, {"name": 1995, "start": "1995-01-01", "sensor": "Landsat"}]
    project = Project(imagery={"source": "earth-search", "bands": BANDS, "max_cloud": 5}, periods=periods)
    old, new = (project.select_period(period).imagery for period in project.ordered_periods)
    assert (old.source, old.bands, old.max_cloud) == (["planetary-computer"], None, 5)
    assert (new.source, new.bands, project.training_period.name) == (["earth-search"], BANDS, "2024")


def test_bad_periods_are_refused_by_name_before_any_download(tmp_path, server):
    write_series(tmp_path)
    values = render_image(make_true_map(), 0)
    write_item(server.directory, "S2A_33TWL_20200601_0_L2A", "2020-06-01", values)
    imagery = {"source": f"{server.url}/S2A_33TWL_20200601_0_L2A/item.json"}
    periods = [{"name": year, "start": f"{year}-01-01", "end": f"{year}-12-31"} for year in (2020, 2019)]
    with pytest.raises(LulcError, match="Period 2019: No scene is left"):
        gee_lulc.series(make_series(tmp_path, periods=periods, imagery=imagery, aoi=make_lonlat_box()))
    assert server.requests and not [request for request in server.requests if ".tif" in str(request)]
    undated = {"source": write_raster(tmp_path / "image.tif", values, BANDS)}
    with pytest.raises(LulcError, match="2019, 2020 would have the same imagery"):
        gee_lulc.series(make_series(tmp_path, periods=periods, imagery=undated))
    write_raster(tmp_path / "far.tif", values, BANDS, west=WEST + 5000)
    with pytest.raises(LulcError, match=r"Period far: .* does not overlap"):
        gee_lulc.series(make_series(tmp_path, ("2020", "far")))
    with pytest.raises(LulcError, match="Period far"):
        gee_lulc.check(make_series(tmp_path, ("2020", "far")))
    assert not read_output_files(tmp_path / "out") and not list(tmp_path.glob("out/*/.gee-lulc/composite-*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"names": ["2020"]}, "needs two or more"),
        ({"names": [str(year) for year in range(2000, 2041)]}, "at most 40"),
        ({"names": ["2020", "../2021"]}, "can't name the period's directory"),
        ({"names": ["2020", "a", "A"]}, "given twice"),
        ({"period": 1999}, "no period is named '1999'"),
        ({"periods": [{"name": 2020}, {"name": 2021}]}, "the same imagery"),
        ({"model": {"kind": "cnn"}}, "needs a pixel model"),
    ],
)
def test_bad_settings_are_explained(tmp_path, settings, message):
    with pytest.raises(LulcError, match=message):
        gee_lulc.series(make_series(tmp_path, **settings))
