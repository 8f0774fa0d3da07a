"""Files that an earlier release stored still load. The files in `stored` must never be regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from synthetic import BANDS, make_image, make_true_map, read_values, write_raster

import gee_lulc

STORED = Path(__file__).parent / "stored" / "format-1"


def test_released_project_and_polygons_run(tmp_path):
    directory = shutil.copytree(STORED, tmp_path / "project")
    write_raster(directory / "image.tif", make_image(), BANDS)
    result = gee_lulc.run(directory)
    assert result.table["code"].to_dict() == {"Water": 0, "forest": 1, "Urban": 300}
    assert np.array_equal(read_values(result.classification)[0], np.array([0, 1, 300])[make_true_map() - 1])


@pytest.mark.parametrize(
    "path", sorted(STORED.parent.glob("*/*/model.json")), ids=lambda path: "/".join(path.parts[-3:-1])
)
def test_stored_model_reproduces_map(path):
    with np.load(STORED / "maps.npz") as maps:
        assert np.mean(gee_lulc.load_model(path.parent).predict_image(maps["image"]) == maps[path.parent.name]) > 0.995
