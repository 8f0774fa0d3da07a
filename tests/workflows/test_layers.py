"""Layers from a user's rasters: their values, their gaps, their stages, and models that were trained with them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from scipy.ndimage import map_coordinates
from synthetic import (
    BANDS,
    NORTH,
    WEST,
    make_image,
    make_polygons,
    make_project,
    make_true_map,
    read_values,
    write_raster,
    write_stack,
)
from typer.testing import CliRunner

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.cli import app
from gee_lulc.core.layer import StackedLayer
from gee_lulc.geo.grid import Grid
from gee_lulc.io.raster_layer import RasterLayer

TRUE_MAP = make_true_map()


def make_height(seed=0):
    """Return a layer that separates forest from urban, with negative, fractional and zero values."""
    height = np.array([0, -12.5, 30.25])[TRUE_MAP - 1] + np.random.default_rng(seed).normal(0, 1, TRUE_MAP.shape)
    return np.where(TRUE_MAP == 1, 0, height).astype("float32")


def make_ambiguous_image(seed=0):
    """Return an image in which urban has the spectrum of forest."""
    image = make_image(seed)
    image[:, :, 40:] = make_image(seed + 100)[:, :, 20:40]
    return image


@pytest.fixture
def layered_site(site):
    write_raster(site / "image.tif", make_ambiguous_image(), BANDS)
    write_raster(site / "height.tif", make_height())
    return site


def make_layered_project(directory, *layers, **settings):
    layers = layers or [{"name": "height", "source": "height.tif"}]
    return make_project(
        directory, layers=[layer | {"source": directory / layer["source"]} for layer in layers], **settings
    )


def read_names(result):
    names = {map_class.code: map_class.name for map_class in result.model.legend}
    return np.vectorize(lambda code: names.get(code, ""))(read_values(result.classification)[0])


EXPECTED_NAMES = np.array(["water", "forest", "urban"])[TRUE_MAP - 1]


def build_layer(directory, values, layer=None, **georeferencing):
    write_raster(directory / "source.tif", values, **georeferencing)
    result = gee_lulc.composite(make_layered_project(directory, {"name": "a", "source": "source.tif"} | (layer or {})))
    return read_values(result.output / "layers/a.tif")


@pytest.mark.parametrize("kind", ["auto", "rf", "cart", "svm", "lda", "boosting"])
def test_layer_separates_what_the_composite_cannot(layered_site, kind):
    result = gee_lulc.run(make_layered_project(layered_site, model={"kind": kind}))
    assert np.mean(read_names(result) == EXPECTED_NAMES) > 0.97 and result.record["layer_gains"]["height"] > 0.1
    assert "Layer height: It changed the held-out macro-F1 by +" in result.report.read_text("utf-8")
    with rasterio.open(result.predictors) as dataset:
        assert list(dataset.descriptions) == [*BANDS, "height"] == list(result.model.bands)
        assert np.array_equal(dataset.read(), [*make_ambiguous_image(), make_height()])
        assert np.array_equal(result.model.predict_image(dataset.read()), read_values(result.classification)[0])


def test_auto_neither_uses_nor_reads_a_layer_of_noise(layered_site):
    write_raster(layered_site / "noise.tif", np.random.default_rng(1).normal(size=(40, 60, 60)).astype("float32"))
    layers = [{"name": "noise", "source": "noise.tif"}, {"name": "height", "source": "height.tif"}]
    result = gee_lulc.run(make_layered_project(layered_site, *layers, model={"kind": "auto"}))
    assert result.record["model"]["layers"] == ["height"] and "Layer noise: The model does not use it" in repr(result)
    grid, bands = Grid.from_shape((60, 60)), result.model.features.bands
    paths = {"": result.composite, "noise": layered_site / "absent.tif", "height": result.output / "layers/height.tif"}
    stack = StackedLayer.from_layers(
        [RasterLayer(grid, tuple(b for b in bands if b.layer == name), np.nan, path) for name, path in paths.items()]
    )
    ((_, (codes, _)),) = result.model.predict_windows(stack, grid.split_windows(60))
    assert np.array_equal(codes, read_values(result.classification)[0])


@pytest.mark.parametrize("kind", ["auto", "rf"])
@pytest.mark.parametrize("nodata", [np.nan, -9999, 7777])
def test_gap_in_a_layer_is_classified_without_it(layered_site, kind, nodata):
    height = make_height()
    height[:15] = nodata
    write_raster(layered_site / "height.tif", height, nodata=None if nodata == -9999 else nodata)
    result = gee_lulc.run(make_layered_project(layered_site, model={"kind": kind}))
    is_correct = read_names(result) == EXPECTED_NAMES
    assert result.record["unmapped"] == 0 and is_correct[15:].mean() > 0.97 and is_correct[:15, :19].all()
    assert "It has no data in 25.0% of the area" in repr(result)


def test_coarser_layer_is_interpolated_bilinearly(site):
    values = np.random.default_rng(0).normal(0, 50, (24, 24)).astype("float32")
    (layer,) = build_layer(site, values, metres=30, west=WEST - 60, north=NORTH + 60)
    centres = (np.indices((60, 60)) * 10 + 65) / 30 - 0.5
    assert np.allclose(layer, map_coordinates(values, centres, order=1), atol=1e-3)


def test_finer_layer_is_averaged(site):
    values = np.random.default_rng(0).normal(0, 50, (300, 300)).astype("float32")
    assert np.allclose(build_layer(site, values, metres=2)[0], values.reshape(60, 5, 60, 5).mean((1, 3)), atol=1e-3)


def test_categorical_layer_keeps_its_codes(site):
    codes = np.random.default_rng(0).choice([0, 10, 200], (60, 60)).astype("uint8")
    fine = codes.repeat(5, 0).repeat(5, 1)
    fine[2::5, 2::5] = 77  # the centre pixel is not the most frequent one
    assert np.array_equal(build_layer(site, fine, {"categorical": True}, metres=2)[0], codes)
    coarse = build_layer(site, codes[:20, :20], {"categorical": True}, metres=30)
    assert np.array_equal(coarse[0], codes[:20, :20].repeat(3, 0).repeat(3, 1))


def test_categorical_codes_have_no_order_for_a_linear_model(layered_site):
    write_raster(layered_site / "zones.tif", np.array([5, 1, 9, 5], "uint8")[[0, 0, 1, 2]][TRUE_MAP] * (TRUE_MAP > 1))
    layer = {"name": "zones", "source": "zones.tif", "categorical": True}
    result = gee_lulc.run(make_layered_project(layered_site, layer, model={"kind": "auto"}))
    assert {"zones = 0", "zones = 1", "zones = 9"} <= set(result.model.features.names)
    assert np.mean(read_names(result) == EXPECTED_NAMES) > 0.97


def test_layer_is_scaled_and_its_bands_are_selected(site):
    stored = np.random.default_rng(0).integers(-100, 100, (3, 60, 60)).astype("int16")
    write_raster(site / "source.tif", stored, ["a", "b", "c"])
    with rasterio.open(site / "source.tif", "r+") as dataset:
        dataset.scales, dataset.offsets = (1, 1, 0.5), (0, 0, -3)
    project = make_layered_project(site, {"name": "x", "source": "source.tif", "bands": ["C", 1]})
    with rasterio.open(gee_lulc.composite(project).output / "layers/x.tif") as dataset:
        assert dataset.descriptions == ("c", "a") and np.array_equal(dataset.read(), [stored[2] * 0.5 - 3, stored[0]])


def test_layer_at_a_url_is_read_once(site, server):
    values = np.random.default_rng(0).normal(size=(2, 60, 60)).astype("float32")
    write_raster(server.directory / "a.tif", np.tile(values, (1, 10, 10)), driver="COG", blocksize=128)
    project = make_project(site, layers=[{"name": "a", "source": f"{server.url}/a.tif?key=SECRET"}])
    assert "The layer a needs" in repr(gee_lulc.check(project))
    result = gee_lulc.run(project)
    assert np.array_equal(read_values(result.output / "layers/a.tif"), values)
    assert server.bytes_sent < (server.directory / "a.tif").stat().st_size / 3
    assert not any(b"SECRET" in path.read_bytes() for path in result.output.rglob("*") if path.is_file())


def test_each_layer_is_its_own_stage(layered_site):
    def run_project(*layers):
        result = gee_lulc.run(make_layered_project(layered_site, *layers))
        paths = [result.composite, *result.output.glob("layers/*")]
        return result, {path.name: path.stat().st_mtime_ns for path in paths}

    write_raster(layered_site / "other.tif", make_height(1))
    height, other = ({"name": name, "source": f"{name}.tif"} for name in ("height", "other"))
    _, first_times = run_project(height)
    assert run_project(height)[0].reused
    _, second_times = run_project(height, other)
    assert first_times.items() < second_times.items()
    write_raster(layered_site / "other.tif", make_height(2))
    result, third_times = run_project(height, other)
    assert first_times.items() < third_times.items()
    assert np.array_equal(read_values(result.output / "layers/other.tif")[0], make_height(2))
    result = gee_lulc.run(make_project(layered_site))
    assert list(result.model.bands) == BANDS and result.predictors == result.composite
    assert not (result.output / "predictors.vrt").exists() and not list(result.output.glob("layers/*"))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"source": "distant.tif"}, "Layer 'a': .*distant.tif has no data in the area"),
        ({"source": "empty.tif"}, "Layer 'a': it has no data in the area"),
        ({"source": "copernicus-dme"}, "Layer 'a': .*no such file.* 'copernicus-dem'"),
        ({"source": "height.tif", "bands": ["x"]}, "Layer 'a': it has no band x"),
        ({"source": "height.tif", "categorical": True}, "Layer 'a': it is categorical, but has fractional values"),
    ],
)
def test_unusable_layer_is_named_and_changes_no_output(layered_site, layer, message):
    write_raster(layered_site / "distant.tif", make_height(), west=WEST + 9000)
    write_raster(layered_site / "empty.tif", make_height() * np.nan)
    with pytest.raises(LulcError, match=message):
        gee_lulc.run(make_layered_project(layered_site, {"name": "a"} | layer))
    assert not list((layered_site / "out").glob("*.tif"))


def test_classify_builds_the_layers_of_another_place(layered_site, caplog):
    result = gee_lulc.run(make_layered_project(layered_site, model={"kind": "auto"}))
    model, expected, out = result.output / "model", read_values(result.classification), layered_site / "map.tif"
    for image in (layered_site / "image.tif", result.composite):
        assert np.array_equal(read_values(gee_lulc.classify(model, image, out)), expected)
    assert "Layer 'height' was built from" in caplog.text
    gee_lulc.classify(
        model, write_raster(layered_site / "half.tif", make_ambiguous_image(), BANDS, west=WEST + 300), out
    )
    assert "no data in 50.0% of the area" in caplog.text

    image = write_raster(layered_site / "east.tif", make_ambiguous_image(), BANDS, west=WEST + 9000)
    source = write_raster(layered_site / "east height.tif", make_height(), west=WEST + 9000)
    arguments = ["classify", model, image, out, "--layer", f"height={source}"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    assert np.array_equal(read_values(out), expected)
    with pytest.raises(LulcError, match=r"Layer 'height': .* has no data in the area"):
        gee_lulc.classify(model, image, out, layers={"height": layered_site / "height.tif"})
    with pytest.raises(LulcError, match=r"no layer hieght\. Its layers: height"):
        gee_lulc.classify(model, image, out, layers={"hieght": source})


def test_classify_reads_layers_from_the_image_or_uses_the_reduced_model(layered_site, caplog):
    result = gee_lulc.run(make_layered_project(layered_site, model={"kind": "auto"}))
    (layered_site / "height.tif").unlink()
    expected, out = read_values(result.classification), layered_site / "map.tif"
    assert np.array_equal(read_values(gee_lulc.classify(result.model, result.predictors, out)), expected)
    assert "reduced" not in caplog.text
    reduced = read_values(gee_lulc.classify(result.model, result.composite, out))
    assert "The reduced model was used, without the layers height" in caplog.text
    assert np.array_equal(reduced[..., :19], expected[..., :19]) and np.mean(reduced == expected) < 0.9
    assert np.array_equal(result.model.predict_image(make_ambiguous_image()), reduced[0])


def test_band_in_a_stack_is_a_layer_in_medians_and_in_classify(tmp_path):
    make_polygons().to_file(tmp_path / "polygons.gpkg")
    heights = np.array([make_height(seed) for seed in range(3)])
    heights[:, :6] = np.nan
    for day, height in enumerate(heights, 1):
        values = np.array([*make_ambiguous_image(day), height, np.full((60, 60), 4)], "float32")
        write_raster(tmp_path / f"scenes/2021060{day}.tif", values, [*BANDS, "height", "SCL"])
    result = gee_lulc.run(make_project(tmp_path, "scenes", imagery={"bands": [*BANDS, "height"]}))
    assert np.array_equal(read_values(result.composite)[4], np.median(heights, axis=0), equal_nan=True)
    assert result.record["unmapped"] == 0 and np.mean((read_names(result) == EXPECTED_NAMES)[6:]) > 0.97
    assert "no data in 10.0% of the area" in repr(result)
    again = gee_lulc.classify(result.model, tmp_path / "scenes", tmp_path / "map.tif")
    assert np.array_equal(read_values(again), read_values(result.classification))
    bare = gee_lulc.classify(result.model, write_stack(tmp_path / "bare.tif", make_image()), tmp_path / "map.tif")
    assert np.array_equal(read_values(bare)[..., :20], read_values(result.classification)[..., :20])


def test_layer_with_the_band_names_of_the_composite_is_kept_apart(layered_site):
    write_raster(layered_site / "drone.tif", np.array([make_height(), make_height(1)]), ["red", "green"])
    result = gee_lulc.run(make_layered_project(layered_site, {"name": "drone", "source": "drone.tif"}))
    assert list(result.model.bands) == [*BANDS, "drone_red", "drone_green"]
    for image in (result.composite, result.predictors):
        again = gee_lulc.classify(result.output / "model", image, layered_site / "map.tif")
        assert np.array_equal(read_values(again), read_values(result.classification))
    assert json.loads((result.output / "model/model.json").read_text("utf-8"))["layers"][0]["name"] == "drone"


@pytest.mark.parametrize(
    ("opaque_value", "names", "layer", "band_count"),
    [(1, None, {}, 4), (255, list("abcd"), {}, 4), (255, None, {"bands": [4]}, 1), (255, None, {}, 3)],
)
def test_fourth_byte_band_is_alpha_only_in_a_picture(site, opaque_value, names, layer, band_count):
    stack = np.array([TRUE_MAP, TRUE_MAP, TRUE_MAP, opaque_value * (TRUE_MAP == 2)], "uint8")
    expected = np.where(stack[3], stack[:3], np.nan) if band_count == 3 else stack[-band_count:]
    assert np.array_equal(build_layer(site, stack, layer, names=names), expected, equal_nan=True)


def test_description_that_equals_a_default_band_name_is_replaced(site):
    build_layer(site, np.array([make_height()] * 2), names=["a_2", ""])
    with rasterio.open(site / "out/layers/a.tif") as file:
        assert file.descriptions == ("a_1", "a_2")


def test_codes_that_float32_would_merge_are_refused(site):
    with pytest.raises(LulcError, match=r"Layer 'a': .*float32 would merge"):
        build_layer(site, (TRUE_MAP + 20_230_000).astype("int32"), {"categorical": True})


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_float64_nodata_is_a_gap_without_a_warning(site):
    values = np.where(TRUE_MAP == 1, np.finfo("float64").min, 1.5)
    assert np.array_equal(np.isnan(build_layer(site, values)[0]), TRUE_MAP == 1)


@pytest.mark.parametrize(("bands", "indices"), [(None, [0, 1]), (["Band2"], [1])])
def test_netcdf_variables_are_bands(site, bands, indices):
    stack = np.array([make_height(0), make_height(1)])
    rasterio.shutil.copy(write_raster(site / "climate.tif", stack), site / "climate.nc", driver="netCDF")
    result = gee_lulc.composite(make_layered_project(site, {"name": "a", "source": "climate.nc", "bands": bands}))
    assert np.array_equal(read_values(result.output / "layers/a.tif"), stack[indices])


@pytest.mark.parametrize("name", ["ऊंचाई", "e\u0301le\u0301vation"])
def test_layer_name_may_have_combining_marks(layered_site, name):
    result = gee_lulc.composite(make_layered_project(layered_site, {"name": name, "source": "height.tif"}))
    assert np.array_equal(read_values(result.output / f"layers/{name}.tif")[0], make_height())


def test_layer_name_that_the_file_system_cannot_encode_is_refused(site, monkeypatch):
    monkeypatch.setattr("gee_lulc.config.layers.os", SimpleNamespace(fsencode=lambda name: name.encode("ascii")))
    with pytest.raises(LulcError, match="use a UTF-8 locale"):
        make_layered_project(site, {"name": "élévation", "source": "height.tif"})
