"""`assess` rejects training data, and accepts a random sample that overlaps it by chance."""

import shutil

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from synthetic import CRS, NORTH, SPECTRA, WEST, make_polygons, make_project, make_square, make_true_map, write_raster

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.geo.grid import LONLAT, Grid, reproject_geometry
from gee_lulc.io.training_footprint import (
    MAX_TAG_LENGTH,
    TRAINING_TAG,
    decode_training_footprint,
    encode_training_footprint,
)

GRID = Grid(CRS, Affine(10, 0, WEST, 0, -10, NORTH), 60, 60)


def write_labelled_points(path, points, labels=(1, 2, 3), **fields):
    """Write `points`, labelled by the stripe of `make_true_map` that each is in."""
    stripes = ((shapely.get_x(points) - WEST) // 200).astype(int)
    gpd.GeoDataFrame({"class": np.array(labels)[stripes], **fields}, geometry=points, crs=CRS).to_file(path)
    return path


def draw_sample(map_path, seed=0, size=300):
    path = map_path.with_name(f"sample-{seed}.geojson")
    gee_lulc.validation(map_path, path, size=size, seed=seed)
    return gpd.read_file(path).to_crs(CRS)


def write_trained_map(path, shapes, codes=None):
    tags = {TRAINING_TAG: encode_training_footprint(np.array(shapes), CRS, GRID)}
    return write_raster(path, (make_true_map() if codes is None else codes).astype("uint8"), tags=tags)


@pytest.mark.parametrize("has_tag", [True, False])
def test_points_inside_training_polygons_are_rejected(site, has_tag):
    map_path = gee_lulc.run(make_project(site)).classification
    if has_tag:
        map_path = shutil.copy(map_path, site / "moved.tif")
    else:  # an earlier version's output directory, in which only map.html has the shapes
        with rasterio.open(map_path) as dataset:
            codes, tags = dataset.read(1), dataset.tags() | dataset.tags(1)
        del tags[TRAINING_TAG]
        write_raster(map_path, codes, tags=tags, nodata=255)
    training_points = write_labelled_points(site / "picked.gpkg", make_polygons().centroid.to_numpy(), list(SPECTRA))
    with pytest.raises(LulcError, match=r"18 of its 18 points lie inside the polygons.*gee-lulc validation"):
        gee_lulc.assess(map_path, training_points, output=site / "assessment")
    sample = write_labelled_points(site / "random.gpkg", draw_sample(map_path).geometry.to_numpy(), list(SPECTRA))
    assert gee_lulc.assess(map_path, sample, output=site / "assessment").record["points"] == 300


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_sampled_map", [True, False])
def test_random_sample_is_accepted_when_polygons_cover_rare_class(tmp_path, seed, is_sampled_map):
    codes = make_true_map().copy()
    codes[:8, :8] = 4
    sample = draw_sample(write_raster(tmp_path / "sampled.tif", codes.astype("uint8")), seed)
    map_path = write_trained_map(
        tmp_path / "map.tif", [make_square(0, 0, 8), *make_polygons().geometry], codes if is_sampled_map else None
    )
    points = write_labelled_points(tmp_path / "points.gpkg", sample.geometry.to_numpy(), stratum_ha=sample.stratum_ha)
    assert sample.within(make_square(0, 0, 8)).sum() == 50
    assert gee_lulc.assess(map_path, points, output=tmp_path / "out").record["points"] == 300


def test_sample_partly_reused_for_training_is_rejected(tmp_path):
    points = draw_sample(write_raster(tmp_path / "sampled.tif", make_true_map().astype("uint8"))).geometry.to_numpy()
    map_path = write_trained_map(tmp_path / "map.tif", [*points[:12], make_square(0, 0, 30)])
    with pytest.raises(LulcError, match=r"12 of its 300 points lie on the points.*feature 1, 2, 3"):
        gee_lulc.assess(map_path, write_labelled_points(tmp_path / "points.gpkg", points), output=tmp_path / "out")


@pytest.mark.parametrize(("shape_count", "radius", "segment_count"), [(20_000, 30, 1), (3, 5000, 20_000)])
def test_footprint_tag_is_bounded(shape_count, radius, segment_count):
    centres = shapely.points(np.random.default_rng(0).uniform(0, 50_000, (shape_count, 2)) + np.array([WEST, NORTH]))
    tag = encode_training_footprint(shapely.buffer(centres, radius, quad_segs=segment_count), CRS, GRID)
    shapes = reproject_geometry(decode_training_footprint(tag), LONLAT, CRS)
    assert len(tag) <= MAX_TAG_LENGTH and len(shapes) >= min(shape_count, 400)
    assert len(set(shapely.STRtree(centres).query(shapely.centroid(shapes), "dwithin", 5)[0])) == len(shapes)


def test_damaged_footprint_tag_decodes_to_no_shapes():
    assert decode_training_footprint("not base64").size == 0
