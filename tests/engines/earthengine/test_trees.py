"""Parsing and serialising tree text, and recorded responses of the real service."""

import json
from contextlib import suppress
from dataclasses import replace

import ee
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gee_lulc
from gee_lulc.engines.earthengine.encoding import encode_table
from gee_lulc.engines.earthengine.tree_text import compute_importances, read_trees, write_trees
from gee_lulc.evaluation.confusion_matrix import ConfusionMatrix
from gee_lulc.features.feature_set import FeatureSet
from gee_lulc.sensors.registry import identify_bands

from . import world

RECORDINGS_DIRECTORY = world.REPOSITORY.parent / "shared" / "facts" / "ee_recorded"
requires_recordings = pytest.mark.skipif(
    not RECORDINGS_DIRECTORY.is_dir(), reason="the recordings are not beside the repository"
)
STUMP = "1) root 9 9 0\n2) B4<=10.5 9 9 0 *\n3) B4>10.5 9 9 1 *\n"


def predict_classes(text, values, classes=(0, 1)):
    return read_trees([text], ["B4"], classes, 5).predict(np.array(values, np.float32)[:, None]).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (STUMP, [0, 0, 1, 1]),
        ("1) root 9 9 0\n  2) B4 >= 11 9 9 1 *\n  3) B4 < 11 9 9 0 *", [0, 0, 0, 1]),
        ("n= 9\nnode), split, n, loss, yval, (yprob)\n* denotes terminal node\n1) root 9 4.1 0 (0.6 0.4)\n"
         " 2) B4<=1.05000e+01 5 0.0 0 (0.9 0.1) *\n 3) B4>1.05000e+01 4 0.0 1 (0.2 0.8) *", [0, 0, 1, 1]),
        ("1) root 9 0 1 (0.1 0.9) *", [1, 1, 1, 1]),
    ],
)  # fmt: skip
def test_tree_text_variants_are_parsed(text, expected):
    assert predict_classes(text, [10, 10.5, 10.9, 11]) == expected


def test_labels_map_to_legend_indices():
    assert predict_classes(STUMP, [0, 20], classes=(1, 4)) == [1, 4]


@pytest.mark.parametrize(
    "text",
    ["", "digraph Tree {}", STUMP[:-20], STUMP.replace("B4", "B5"), STUMP.replace("1 *", "7 *"),
     STUMP.replace("10.5", "ten"), STUMP + "9) B4>3 9 9 1 *", STUMP.replace(">", "<=")],
)  # fmt: skip
def test_malformed_text_raises_value_error(text):
    with pytest.raises(ValueError):
        predict_classes(text, [1])


@settings(max_examples=500)
@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 3), st.text("0123 \n<=>*().-enaif", max_size=3)), max_size=4)
)
def test_mutated_text_raises_or_parses_to_valid_tree(edits):
    text = STUMP
    for index, deleted_count, inserted_text in edits:
        text = text[: index % len(text)] + inserted_text + text[index % len(text) + deleted_count :]
    with suppress(ValueError):
        assert read_trees([text], ["B4"], (0, 1), 2).predict(np.array([[3], [30]], "uint16")).max() <= 1


def test_root_only_tree_and_small_threshold_are_written_in_supported_syntax(service):
    trees = read_trees(["1) root 9 0 1 *", STUMP.replace("10.5", "1e-7"), STUMP], ["B4"], (0, 1), 2)
    classifier = ee.Classifier.decisionTreeEnsemble(write_trees(trees, ["B4"]))
    rows = encode_table({"B4": np.array([0, 5, 20])}).classify(classifier)
    assert rows.aggregate_array("classification").getInfo() == [0, 1, 1]


@requires_recordings
def test_recorded_trees_round_trip(service):
    texts, bands = (
        json.loads((RECORDINGS_DIRECTORY / "tree_strings_input.json").read_bytes()),
        [f"B{band_number}" for band_number in range(2, 8)],
    )
    pixels = np.random.default_rng(0).uniform(0, 0.35, (500, 6)).astype(np.float32)
    b2, b5 = pixels[:, 0], pixels[:, 3]
    expected = np.select([b5 <= 0.064203, b2 <= 0.116759, b5 <= 0.291370], [2, 1, 0], 1)
    assert np.array_equal(read_trees(texts[:1], bands, range(3), 3).predict(pixels), expected)
    trees = read_trees(texts, bands, range(3), 3)
    for tree_texts in (texts, write_trees(trees, bands)):
        rows = encode_table(dict(zip(bands, pixels.T, strict=True))).classify(
            ee.Classifier.decisionTreeEnsemble(tree_texts)
        )
        assert rows.aggregate_array("classification").getInfo() == trees.predict(pixels).tolist()


@requires_recordings
@pytest.mark.parametrize("name", ["confusion_17_classes.json", "confusion_20_classes.json"])
def test_recorded_matrices_reproduce_recorded_metrics(name):
    for recording in json.loads((RECORDINGS_DIRECTORY / name).read_bytes()).values():
        matrix = ConfusionMatrix(np.array(recording.pop("matrix")))
        metrics = {"accuracy": matrix.overall, "kappa": matrix.kappa, "producersAccuracy": matrix.producers,
                "consumersAccuracy": matrix.consumers}  # fmt: skip
        for metric_name, expected in recording.items():
            assert np.nan_to_num(np.ravel(metrics[metric_name])) == pytest.approx(np.ravel(expected))


def test_importance_weights_splits_by_their_rows():
    text = "1) root 2400 1200 0\n2) B4<=1 2388 394 0 *\n3) B4>1 12 6 1\n6) B8<=1 6 0 0 *\n7) B8>1 6 0 1 *\n"
    assert compute_importances([text], ["B4", "B8", "B11"]) == pytest.approx([800 / 806, 6 / 806, 0])


def test_class_is_voted_and_confidence_is_its_mean_probability():
    texts = [
        f"1) root 9 0 {label} ({shares}) *" for label, shares in [(0, "0.6 0.4"), (0, "0.6 0.4"), (1, "0.03 0.97")]
    ]
    trees, stack = read_trees(texts, ["B4"], (0, 1), 2), np.ones((1, 1, 1), np.float32)
    assert [array.item() for array in trees.predict_top_class(stack)] == [0, 41]
    assert trees.compute_probabilities(stack).ravel() == pytest.approx([0.41, 0.59])


def test_incompatible_model_raises(site, service):
    stump = read_trees([STUMP], ["B4"], (0, 1), 2)
    model = gee_lulc.run(site.make_project()).model
    objects = gee_lulc.earthengine_objects(site.make_project(imagery={"bands": ["B4", "B8"]}))
    with pytest.raises(gee_lulc.LulcError, match="needs B2, B3, B11"):
        objects.classify(model)
    with pytest.raises(gee_lulc.LulcError, match=r"holds 10 MB.*fewer model\.trees"):
        objects.send(replace(model, estimator=replace(stump, roots=np.zeros(40_000, np.int32))), ["B" * 100])
    # With scale 1.0 and offset -0.1, the threshold 10.5 is 104,000 in composite units.
    classifier = objects.send(replace(model, estimator=stump, features=FeatureSet(identify_bands(["B4"], 1.0, -0.1))))
    rows = encode_table({"B4": np.array([103_999, 104_001])}).classify(classifier)
    assert rows.aggregate_array("classification").getInfo() == [0, 1]
