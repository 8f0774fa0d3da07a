"""The stability of the samples and folds, and the changes in the scores."""

from dataclasses import replace

import geopandas as gpd
import numpy as np
import pytest
import synthetic
from sklearn.metrics import f1_score

import gee_lulc
from gee_lulc.core.samples import SampleTable
from gee_lulc.digitiser import markup
from gee_lulc.digitiser.stable_blend import BlendWeightCache
from gee_lulc.digitiser.stable_split import get_pixel_ids
from gee_lulc.models.estimators.base import Blend, BlendMember

from .conftest import make_lonlat_square
from .test_app import read_panel_text, simulate_drawing


def add_noise(site):
    noise = np.random.default_rng(0).normal(0, 900, (4, 60, 60))
    image = (synthetic.make_image() + noise).clip(1).astype("uint16")
    synthetic.write_raster(site / "image.tif", image, synthetic.BANDS)


def get_assessment(digitiser):
    digitiser.wait()
    digitiser.mode.preview_controller.score_full_model()
    return digitiser.mode.preview_controller.assessment


def list_fold_pixels(assessment):
    pixel_ids = get_pixel_ids(assessment.samples)
    return [(set(pixel_ids[fold.train]), set(pixel_ids[fold.test])) for fold in assessment.split.folds]


@pytest.mark.parametrize("split", ["polygon", "block", "pixel"])
def test_added_polygons_keep_other_samples_and_folds_and_undo_restores_scores(
    digitiser_factory, project_factory, site, split
):
    add_noise(site)
    path = project_factory()
    settings = f'[training]\npoints_per_class = 60\nsplit = "{split}"'
    path.write_text(path.read_text("utf-8").replace("[training]", settings))
    digitiser = digitiser_factory(path)
    before = get_assessment(digitiser)
    for row in (10, 30, 50):
        simulate_drawing(digitiser, "water", make_lonlat_square(row, 16, 3))
    after, old_ids = get_assessment(digitiser), set(get_pixel_ids(before.samples))
    assert old_ids < set(get_pixel_ids(after.samples))
    old_folds = [(train & old_ids, test & old_ids) for train, test in list_fold_pixels(after)]
    assert old_folds[: len(before.split.folds)] == list_fold_pixels(before)
    assert sorted(np.concatenate([fold.test for fold in after.split.folds])) == list(range(len(after.samples)))
    for _ in range(3):
        digitiser.mode.undo_edit()
    assert get_assessment(digitiser).accuracy["matrix"] == before.accuracy["matrix"]


def test_no_fold_divides_a_group_or_lacks_a_class_when_drawing_from_scratch(digitiser_factory, project_factory):
    digitiser = digitiser_factory(project_factory("new.geojson"))
    simulate_drawing(digitiser, "water", make_lonlat_square(2, 3))
    squares = [("forest", 2, 23), ("forest", 10, 23), ("water", 20, 3), ("forest", 30, 23), ("forest", 6, 23)]
    for name, row, column in squares:  # the last one joins two groups
        simulate_drawing(digitiser, name, make_lonlat_square(row, column))
        digitiser.wait()
        assessment = digitiser.mode.preview_controller.assessment
        for fold in assessment.split.folds:
            assert not set(assessment.split.unit_ids[fold.train]) & set(assessment.split.unit_ids[fold.test])
            assert set(assessment.samples.class_indices[fold.train]) == {0, 1}
    assert not assessment.split.divided_classes


def test_changes_equal_f1_differences_and_only_a_large_one_is_marked(digitiser_factory, project_factory, site):
    def compute_f1(assessment):
        return f1_score(assessment.samples.class_indices, assessment.predictions, average=None)

    add_noise(site)
    digitiser = digitiser_factory(project_factory())
    opening, history = get_assessment(digitiser), digitiser.mode.preview_controller.history
    simulate_drawing(digitiser, "water", make_lonlat_square(55, 12))
    previous = get_assessment(digitiser)
    assert not any(change.is_significant for change in history.changes[0].values())
    for row in (8, 24, 40, 56):
        digitiser.mode.store.save_drawing(make_lonlat_square(row, 35), "urban")  # on forest
    digitiser.mode.cancel_selection()
    current = get_assessment(digitiser)
    for changes, earlier in zip(history.changes, (previous, opening), strict=True):
        differences = [changes[name].difference for name in synthetic.SPECTRA]
        np.testing.assert_allclose(differences, compute_f1(current) - compute_f1(earlier), atol=1e-5)
        assert changes["urban"].is_significant and changes["urban"].low < differences[2] < changes["urban"].high < 0
    assert not replace(changes["urban"], polygon_count=4).is_significant
    digitiser.mode.panel.colour_picker.value = "#123456"
    digitiser.wait()
    assert digitiser.mode.preview_controller.assessment is current


def test_blend_weights_are_reused_only_for_similar_samples_and_an_unseen_test_set():
    def apply_weights(weight, training_rows, test_rows):
        training, test = (SampleTable(*[np.array(rows)] * 7) for rows in (training_rows, test_rows))
        blend = Blend((BlendMember("a", weight, 1, None), BlendMember("b", 1 - weight, 1, None)))
        return cache.apply_weights(blend, training, test).members[0].weight

    cache = BlendWeightCache()
    assert apply_weights(0.1, range(10), [50]) == 0.1
    assert apply_weights(0.2, range(12), [50]) == 0.1
    assert apply_weights(0.3, range(1, 10), [0]) == 0.3
    assert apply_weights(0.4, range(20), [50]) == 0.4


@pytest.mark.parametrize(("upper_limit", "is_marked"), [(0.69, True), (0.8, False)])
def test_class_is_marked_as_failing_only_beyond_its_interval(upper_limit, is_marked):
    scores = {"test_polygons": 9, "test_samples": 99, "consumers": 0.9, "consumers_interval": [0.8, 1]}
    scores |= {"producers": 0.6, "producers_interval": [0.4, upper_limit]}
    assert ("lulc-failing" in markup.render_class_metrics(9, scores, [None, None])) == is_marked


def test_smaller_area_flags_no_outside_polygon_and_reports_the_moved_map(digitiser_factory, project_factory, site):
    gee_lulc.run(path := project_factory())
    digitiser, area = digitiser_factory(path), make_lonlat_square(0, 0, 39)
    digitiser.mode.set_area(area)
    outside_count = gpd.read_file(site / "polygons.gpkg").to_crs(4326).disjoint(area).sum()
    panel_text = read_panel_text(digitiser)
    assert "Flagged (0)" in panel_text and f"outside the area: {outside_count} polygons" in panel_text
    assert "superseded/" in panel_text and list(site.glob("out/superseded/*/classification.tif"))
