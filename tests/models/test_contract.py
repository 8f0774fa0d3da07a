"""The contract of `Classifier`, on every model kind."""

import numpy as np
import pytest
from synthetic import BANDS, make_image, make_polygons, make_project, make_square, read_values, write_raster

import gee_lulc
from gee_lulc.config.model import CHIP_KINDS, PIXEL_KINDS
from gee_lulc.core.layer import ArrayLayer
from gee_lulc.geo.grid import Grid
from gee_lulc.models.serialisation import save_model

SIZE = 90
GAP = np.s_[40:46, 2:6]
# The kinds vgg16 and mobilenet cover these kinds' networks at the default image_size, which is slower.
SHARED_BODY_KINDS = ("vgg19", "embed-rf", "embed-svm", "hybrid")


def run_model(directory, kind):
    settings = {"kind": kind, "trees": 6} | ({"epochs": 1, "augment": "none"} if kind in CHIP_KINDS else {})
    if kind in SHARED_BODY_KINDS:
        settings["image_size"] = 32
    project = make_project(
        directory, model=settings, chips={"size": 16, "stride": 16}, training={"points_per_class": 16}
    )
    return gee_lulc.run(project, fresh=True)


@pytest.fixture(scope="module", params=[*PIXEL_KINDS, *CHIP_KINDS])
def result(request, tmp_path_factory):
    directory, image = tmp_path_factory.mktemp("contract"), make_image(size=SIZE)
    image[:, *GAP] = 0
    write_raster(directory / "image.tif", image, BANDS, nodata=0)
    squares = [make_square(2 + 24 * row, 30 * stripe + 13, 2) for stripe in range(3) for row in range(4)]
    make_polygons(per_class=4).set_geometry(squares, crs=32633).to_file(directory / "polygons.gpkg")
    try:
        return run_model(directory, request.param)
    except gee_lulc.LulcError as error:
        if "could not be downloaded" in str(error):
            pytest.skip("Hugging Face can't be reached")
        raise


def test_model_meets_contract(result, tmp_path):
    image, expected, model = read_values(result.composite), read_values(result.classification)[0], result.model

    is_missing = np.zeros(expected.shape, bool)
    is_missing[GAP] = True
    assert np.array_equal(expected == model.legend.nodata, is_missing)

    save_model(model, tmp_path / "copy")
    model = gee_lulc.load_model(tmp_path / "copy")
    assert np.array_equal(model.predict_image(image, 0), expected)

    layer = ArrayLayer(Grid.from_shape(expected.shape), model.features.bands, 0, image)
    for window, (codes, _) in model.predict_windows(layer, layer.grid.split_windows(48 if model.tile_size else 17)):
        assert np.array_equal(codes, expected[window.toslices()])

    if model.kind in ("auto", "cnn"):  # a pixel and a chip model
        for window, percentages in model.predict_percentage_windows(layer, layer.grid.split_windows(48)):
            indices = np.searchsorted(model.classes_, expected[window.toslices()]).clip(0, len(percentages) - 1)
            assert np.array_equal(np.take_along_axis(percentages, indices[None], 0)[0], percentages.max(axis=0))

    confidence = read_values(result.output / "confidence.tif")
    repeated = run_model(result.output.parent, model.kind)
    assert np.array_equal(read_values(repeated.classification)[0], expected)
    assert np.array_equal(read_values(repeated.output / "confidence.tif"), confidence)
