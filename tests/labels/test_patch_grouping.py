"""Shapes that sample one patch form one group, and independent shapes stay separate."""

import geopandas as gpd
import numpy as np
import pytest
import shapely
from synthetic import BANDS, CRS, NORTH, WEST, make_project, write_raster

import gee_lulc
from gee_lulc.labels.grouping import group_clustered_shapes, group_connected_shapes

PATCHES_PER_SIDE = 8
PATCH_COUNT = PATCHES_PER_SIDE**2
PATCH_SIZES = {
    "strips": 20,
    "two_boxes": 20,
    "two_points": 20,
    "third_divided": 20,
    "fifth_divided": 20,
    "four_boxes": 50,
    "corner_boxes": 50,
    "five_points": 100,
}


def make_patch_boxes(layout: str, patch_index: int, rng: np.random.Generator) -> list[tuple[int, int, int, int]]:
    """Return (column, row, width, height) in pixels for each shape, relative to the patch's origin."""
    two_boxes, one_box = [(1, 1, 7, 7), (11, 11, 7, 7)], [(7, 7, 4, 4)]
    points = [(column, row, 1, 1) for column, row in rng.integers(PATCH_SIZES[layout], size=(5, 2))]
    return {
        "strips": [(column, 1, 4, 18) for column in (1, 8, 15)],
        "two_boxes": two_boxes,
        "two_points": points[:2],
        "third_divided": one_box if patch_index % 3 else two_boxes,
        "fifth_divided": one_box if patch_index % 5 else [(column, row, 6, 6) for column in (2, 11) for row in (2, 11)],
        "four_boxes": [(column, row, 3, 3) for column in (8, 39) for row in (8, 39)],
        "corner_boxes": [(column, row, 3, 3) for column in (2, 45) for row in (2, 45)],
        "five_points": points,
    }[layout]


def make_layout(layout: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the shapes in pixel coordinates, their patch indices, and their randomly assigned class indices."""
    shapes, patch_indices = [], []
    for patch_index in range(PATCH_COUNT):
        top, left = PATCH_SIZES[layout] * np.array(divmod(patch_index, PATCHES_PER_SIDE))
        for column, row, width, height in make_patch_boxes(layout, patch_index, rng):
            shapes.append(shapely.box(left + column, top + row, left + column + width, top + row + height))
            patch_indices.append(patch_index)
    return np.array(shapes), np.array(patch_indices), rng.permutation(np.arange(PATCH_COUNT) % 2)[patch_indices]


def group_shapes(shapes: np.ndarray, class_indices: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    group_ids = group_connected_shapes(shapes, class_indices, np.arange(len(shapes)), 1)
    return group_clustered_shapes(shapes, class_indices, group_ids, spectra, 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", PATCH_SIZES)
def test_contiguous_patches_become_groups(layout, seed):
    rng = np.random.default_rng(seed)
    shapes, patch_indices, class_indices = make_layout(layout, rng)
    spectra = rng.uniform(500, 4000, (PATCH_COUNT, 4))[patch_indices] + rng.normal(0, 20, (len(shapes), 4))
    group_ids = group_shapes(shapes, class_indices, spectra)
    divided_count = sum(len(set(group_ids[patch_indices == index])) > 1 for index in range(PATCH_COUNT))
    assert divided_count <= 0.05 * PATCH_COUNT  # random points in one patch are not always neighbours
    assert len(set(group_ids)) >= 0.85 * PATCH_COUNT


@pytest.mark.parametrize("layout", ["strips", "two_points"])
def test_random_labels_on_contiguous_patches_score_at_chance(tmp_path, layout):
    rng, patch_size = np.random.default_rng(1), PATCH_SIZES[layout]
    shapes, _, class_indices = make_layout(layout, rng)
    image = rng.integers(500, 4000, (4, PATCHES_PER_SIDE, PATCHES_PER_SIDE)).repeat(patch_size, 1).repeat(patch_size, 2)
    write_raster(tmp_path / "image.tif", (image + rng.normal(0, 20, image.shape)).astype("uint16"), BANDS)
    geometry = shapely.transform(shapes, lambda coordinates: coordinates * (10, -10) + (WEST, NORTH))
    gpd.GeoDataFrame({"class": class_indices + 1}, geometry=geometry, crs=CRS).to_file(tmp_path / "polygons.gpkg")
    accuracy = gee_lulc.run(make_project(tmp_path, model={"kind": "auto"}, training={"points_per_class": 400})).accuracy
    assert accuracy["overall"] < 0.7 and accuracy["overall_interval"][0] < 0.55


@pytest.mark.parametrize("band_count", [2, 4, 10])
@pytest.mark.parametrize("point_count", [40, 2000])
def test_independent_points_stay_separate(point_count, band_count):
    rng = np.random.default_rng(0)
    shapes = shapely.points(rng.uniform(0, 5000, (point_count, 2)))
    group_ids = group_shapes(shapes, np.arange(point_count) % 3, rng.normal(size=(point_count, band_count)))
    assert len(set(group_ids)) >= 0.95 * point_count


def test_a_spectral_gradient_is_not_one_patch():
    coordinates = np.mgrid[0:200:10, 0:200:10].reshape(2, -1).T.astype(float)
    assert len(set(group_shapes(shapely.points(coordinates), np.zeros(400, int), coordinates))) == 400


@pytest.mark.parametrize(
    ("feature_ids", "spacing", "expected_count"),
    [
        pytest.param([0] * 11 + [1], 10, 12, id="dissolved class plus one polygon"),
        pytest.param([0] * 8 + [1, 2, 3, 4], 10, 12, id="dissolved class plus four polygons"),
        pytest.param([0] * 6 + [1] * 6, 100, 12, id="class dissolved by region"),
        pytest.param([0] * 6 + [1] * 6, 10, 2, id="two multipart patches"),
    ],
)
def test_only_nearby_parts_of_an_undissolved_feature_are_joined(feature_ids, spacing, expected_count):
    shapes = np.array([shapely.box(spacing * index, 0, spacing * index + 4, 4) for index in range(12)])
    assert len(set(group_connected_shapes(shapes, np.zeros(12, int), np.array(feature_ids), 1))) == expected_count
