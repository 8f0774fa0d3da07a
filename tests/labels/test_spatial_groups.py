"""Spatial groups and the buffer keep test samples independent of training samples."""

import geopandas as gpd
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from synthetic import (
    BANDS,
    CRS,
    NORTH,
    WEST,
    make_image,
    make_polygons,
    make_project,
    make_square,
    make_true_map,
    write_raster,
)

import gee_lulc
from gee_lulc.config.labels import TrainingSettings
from gee_lulc.core.samples import SampleTable, select_balanced_subset
from gee_lulc.labels.splitting import split_samples

PATCH_SIZE, PATCHES_PER_AXIS = 20, 8


def make_point(row, column):
    return shapely.Point(WEST + 10 * (column + 0.5), NORTH - 10 * (row + 0.5))


def make_patch_shapes(style, top, left, rng):
    corners = [(top + row, left + column) for row in (2, 10) for column in (2, 10)]
    return {
        "touching": [make_square(*corner, 8) for corner in corners],
        "multipart": [shapely.MultiPolygon([make_square(*corner, 3) for corner in corners])],
        "separate": [make_square(*corner, 3) for corner in corners],
        "lattice": [make_point(top + row, left + column) for row in (4, 10, 16) for column in (4, 10, 16)],
        "random": [make_point(top + row, left + column) for row, column in rng.integers(PATCH_SIZE, size=(10, 2))],
    }[style]


def compute_accuracy(directory, shapes, labels, kind):
    gpd.GeoDataFrame({"class": labels}, geometry=shapes, crs=CRS).to_file(directory / "polygons.gpkg")
    return gee_lulc.run(make_project(directory, model={"kind": kind}, training={"points_per_class": 400})).accuracy


@pytest.mark.parametrize("kind", ["auto", "rf"])
@pytest.mark.parametrize("style", ["touching", "multipart", "separate", "lattice", "random"])
def test_random_patch_labels_score_at_chance(tmp_path, style, kind):
    rng = np.random.default_rng(1)
    image = rng.integers(500, 4000, (4, PATCHES_PER_AXIS, PATCHES_PER_AXIS)).repeat(PATCH_SIZE, 1).repeat(PATCH_SIZE, 2)
    write_raster(tmp_path / "image.tif", (image + rng.normal(0, 20, image.shape)).astype("uint16"), BANDS)
    patches = [make_patch_shapes(style, *PATCH_SIZE * np.array(index), rng) for index in np.ndindex(8, 8)]
    labels = np.repeat(rng.permutation([1, 2] * 32), list(map(len, patches)))
    accuracy = compute_accuracy(tmp_path, [shape for patch in patches for shape in patch], labels, kind)
    assert accuracy["overall"] < 0.7 and accuracy["overall_interval"][0] < 0.55
    assert accuracy["pixel_split_overall"] > 0.85


@pytest.mark.parametrize("spacing", [3, 4, 9])
def test_evenly_scattered_points_are_tested_individually(site, spacing):
    rows, columns = np.mgrid[1:60:spacing, 1:60:spacing].reshape(2, -1)
    accuracy = compute_accuracy(site, list(map(make_point, rows, columns)), make_true_map()[rows, columns], "auto")
    assert sum(record["test_polygons"] for record in accuracy["classes"]) == len(rows)
    assert accuracy["overall"] > 0.95 and not any(record["divided"] for record in accuracy["classes"])


def test_isolated_clusters_are_groups_without_spectral_evidence(tmp_path):
    write_raster(tmp_path / "image.tif", make_image(size=180), BANDS)
    centres = np.mgrid[15:180:30, 30:180:60].reshape(2, -1).T
    rows, columns = (centres[:, None] + [(0, 0), (0, 3), (4, 0), (3, 4)]).reshape(-1, 2).T
    accuracy = compute_accuracy(tmp_path, list(map(make_point, rows, columns)), make_true_map(180)[rows, columns], "rf")
    assert [record["test_polygons"] for record in accuracy["classes"]] == [6, 6, 6]


def test_dissolved_class_parts_remain_separate_groups(site):
    make_polygons().dissolve("class").reset_index().to_file(site / "polygons.gpkg")
    assert gee_lulc.run(make_project(site)).table["test_polygons"].tolist() == [6, 6, 6]


@given(st.integers(0, 999), st.sampled_from([2, 8, 16]))
def test_training_windows_never_overlap_test_windows(seed, radius):
    rows, columns = np.divmod(np.random.default_rng(seed).choice(300**2, 120, replace=False), 300)
    indices = np.arange(120)
    samples = SampleTable(rows, columns, indices % 3, indices, indices, indices, indices[:, None])
    folds = split_samples(samples, TrainingSettings(), 10, seed, radius).folds
    assert sorted(np.concatenate([fold.test for fold in folds])) == indices.tolist()
    distances = np.maximum(np.abs(rows[:, None] - rows), np.abs(columns[:, None] - columns))
    assert min(distances[np.ix_(fold.train, fold.test)].min() for fold in folds) > 2 * radius


def test_balanced_subset_respects_max_count_with_non_uniform_priorities():
    classes = np.repeat([0, 1, 2], [5000, 5000, 100])
    priorities = np.random.default_rng(0).integers(2**20, size=len(classes)) << (20 * classes)
    samples = SampleTable(classes, classes, classes, classes, classes, priorities, classes[:, None])
    assert np.bincount(classes[select_balanced_subset(samples, 1100)]).tolist() == [500, 500, 100]


def test_partly_covered_polygon_is_reported(site):
    table = make_polygons()
    table.loc[0, "geometry"] = make_square(-2, 3)
    table.to_file(site / "polygons.gpkg")
    assert "Clipped 1 polygon lying partly outside the imagery: polygons.gpkg feature 1." in repr(
        gee_lulc.run(make_project(site))
    )


def test_class_removed_by_majority_filter_is_reported_first(site):
    image, table = make_image(), make_polygons()
    for index in range(6):
        image[:, 5 + 9 * index, 16] = 6000
        table.loc[len(table)] = ["pylon", make_point(5 + 9 * index, 16)]
    write_raster(site / "image.tif", image, BANDS)
    table.set_crs(CRS, allow_override=True).to_file(site / "polygons.gpkg")
    assert repr(gee_lulc.run(make_project(site, model={"majority": 3}))).startswith("! pylon is missing from the map")
