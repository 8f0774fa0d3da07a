"""Assumptions that need a whole map, and so are not in `check --live`. `pytest -m live` uses the service."""

import numpy as np
import pytest

import gee_lulc
from gee_lulc.engines.earthengine.download import Download
from gee_lulc.io.tile_store import RasterSpec

from .conftest import LIVE_BACKEND, Site, read_raster

pytestmark = [pytest.mark.parametrize("backend", ["standin", LIVE_BACKEND]), pytest.mark.usefixtures("connection")]


def fetch_pixels(image, grid):
    spec = RasterSpec("", [""], "uint16", 255)
    return Download.from_images([image], [spec]).fetch_clipped_pixels(grid.footprint, grid)


def test_uploaded_forest_reproduces_local_map(backend, tmp_path):
    site = Site.from_scenes(tmp_path).select_backend(backend)
    composite = gee_lulc.composite(site.make_project()).composite
    training = site.make_project().training
    local_result = gee_lulc.run(
        gee_lulc.Project(
            imagery={"source": composite},
            training=training,
            model={"kind": "rf", "trees": 16},
            output=tmp_path / "local",
        )
    )
    objects, expected = gee_lulc.earthengine_objects(site.make_project()), read_raster(local_result.classification)
    agreement = np.mean(
        (fetch_pixels(objects.classify(local_result.output), objects.grid) == expected)[expected != 255]
    )
    print(f"{agreement:.4%} of the map is the same")  # an even tree count, so that ties occur
    assert agreement >= 0.999


def test_cloud_score_masks_clouds(backend, tmp_path):
    site = Site.from_scenes(tmp_path).select_backend(backend)
    scored, unmasked = (
        read_raster(gee_lulc.composite(site.make_project(mask, {"cloud_mask": mask})).output / "clear_count.tif")
        for mask in ("cloud-score", "none")
    )
    assert (scored <= unmasked).all() and (scored < unmasked).mean() > 0.01 and scored.mean() > unmasked.mean() / 2
