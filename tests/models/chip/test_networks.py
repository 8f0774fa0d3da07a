"""Training small networks, and pretrained networks compared with their reference implementations."""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.models.chip.keras import training_loop
from gee_lulc.models.chip.keras.network import Network
from gee_lulc.models.chip.preprocessing import ChipPreprocessing
from gee_lulc.models.chip.recipes import Recipe

from .conftest import PATTERNS, make_pattern_image

SMALL_SETTINGS = {"image_size": 32, "batch_size": 8}


def make_test_images():
    rng = np.random.default_rng(1)
    return np.stack([make_pattern_image(name, rng) for name in PATTERNS for _ in range(10)]), np.repeat([1, 2, 3], 10)


@pytest.mark.parametrize("kind", ["cnn", "vgg-small", "vgg-small-tuned"])
def test_network_learns_from_random_initialisation(image_directory, tmp_path, kind):
    result = gee_lulc.chips_train(
        image_directory, model=kind, output=tmp_path / "out", epochs=8, augment="none", **SMALL_SETTINGS
    )
    curves, (images, codes) = result.record["curves"], make_test_images()
    assert len(curves) == 8 and curves[-1]["loss"] < curves[0]["loss"] and curves[-1]["validation_accuracy"] > 0.8
    assert "Learning curves" in result.report.read_text("utf-8")
    model = gee_lulc.load_model(tmp_path / "out")
    assert np.mean(model.predict(images) == codes) > 0.9
    network = model.get_network(0, exact=True)
    logits = network.model.predict(network.prepare_inputs(images), verbose=0)
    np.testing.assert_allclose(network.compute_outputs(images), logits, atol=1e-3)
    assert np.array_equal(logits.argmax(axis=1) + 1, model.predict(images))


def test_resumed_training_gives_identical_weights(image_directory, tmp_path, monkeypatch):
    def train_weights(name, seed=0):
        gee_lulc.chips_train(
            image_directory,
            model="cnn",
            output=tmp_path / name,
            epochs=3,
            augment="affine",
            seed=seed,
            **SMALL_SETTINGS,
        )
        return np.concatenate([array.ravel() for array in gee_lulc.load_model(tmp_path / name).branches[0].arrays])

    def interrupt_third_epoch(steps, description, total):
        epochs.append(description)
        if len(epochs) == 3:
            raise KeyboardInterrupt
        return steps

    uninterrupted, reseeded, epochs = train_weights("uninterrupted"), train_weights("reseeded", 1), []
    monkeypatch.setattr(training_loop, "track_progress", interrupt_third_epoch)
    with pytest.raises(KeyboardInterrupt):
        train_weights("resumed")
    assert np.array_equal(train_weights("resumed"), uninterrupted) and not np.array_equal(reseeded, uninterrupted)
    assert epochs[2:] == ["Epoch 3 of 3"] * 2


@pytest.mark.parametrize("fine_tune", [False, True])
def test_vgg19_trains_from_local_weight_file(image_directory, tmp_path, vgg19_weights, fine_tune):
    settings = {
        "weights": vgg19_weights,
        "fine_tune": fine_tune,
        "epochs": 8,
        "views": 2,
        "dropout": 0,
        **SMALL_SETTINGS,
    }
    settings |= {} if fine_tune else {"learning_rate": 1e-3, "epochs": 30}  # random features train slowly
    record = gee_lulc.chips_train(image_directory, model="vgg19", output=tmp_path / "out", **settings).record
    assert record["curves"][-1]["accuracy"] > 0.7
    pretrained_weights, trained_weights = (
        load_file(vgg19_weights / "model.safetensors"),
        gee_lulc.load_model(tmp_path / "out").branches[0].arrays,
    )
    assert np.array_equal(trained_weights[22], pretrained_weights["features.25.weight"].transpose(2, 3, 1, 0))
    assert (
        np.array_equal(trained_weights[24], pretrained_weights["features.28.weight"].transpose(2, 3, 1, 0)) != fine_tune
    )


def test_incompatible_or_missing_weights_raise_error(image_directory, tmp_path, vgg19_weights):
    for weights, message in [
        (vgg19_weights, "is not vgg16"),
        (image_directory, "can't be read"),
        (tmp_path / "absent", "can't be read"),
    ]:
        with pytest.raises(LulcError, match=message):
            gee_lulc.chips_train(
                image_directory, model="vgg16", output=tmp_path / "out", weights=weights, **SMALL_SETTINGS
            )


def load_pretrained_network(body):
    preprocessing = ChipPreprocessing(
        size=56,
        is_centred=False,
        is_eight_bit=True,
        rgb_indices=(0, 1, 2),
        scale=1,
        offset=0,
        white=255,
        means=[0] * 3,
        standard_deviations=[1] * 3,
    )
    network = Network(
        Recipe(body=body, head="svm", image_size=56 if body == "dinov2" else 64), preprocessing, 2, "float32", False
    )
    try:
        network.load_pretrained(None)
    except LulcError as error:
        if "could not be downloaded" in str(error):
            pytest.skip("Hugging Face can't be reached")
        raise
    return network


@pytest.mark.parametrize("body", ["vgg16", "mobilenet", "dinov2"])
def test_converted_weights_reproduce_reference_features(body):
    network = load_pretrained_network(body)
    size, reference = network.recipe.image_size, json.loads(Path(__file__).with_name("reference.json").read_bytes())
    image = np.sin(np.arange(size * size * 3, dtype="float64") ** 1.1).astype("float32").reshape(1, size, size, 3)
    features = network.get_layer_function(0, None)(image)[0]
    np.testing.assert_allclose(features[:: len(features) // 16][:16], reference[body], atol=2e-3)


@pytest.mark.parametrize("kind", ["hybrid", "best"])
def test_reloaded_pretrained_model_classifies_images(image_directory, tmp_path, kind):
    load_pretrained_network("mobilenet" if kind == "hybrid" else "dinov2")
    gee_lulc.chips_train(image_directory, model=kind, output=tmp_path / "out", image_size=64, augment="none", epochs=12)
    (images, codes), model = make_test_images(), gee_lulc.load_model(tmp_path / "out")
    assert np.mean(model.predict(images) == codes) > 0.9
    np.testing.assert_allclose(model.predict_proba(images).sum(axis=1), 1, atol=1e-4)


@pytest.mark.parametrize(("body", "image_size"), [("cnn", 16), ("vgg-small", 16), ("vgg16", 32), ("mobilenet", 32)])
def test_feature_strips_match_features_of_complete_image(body, image_size, monkeypatch):
    recipe, rng = Recipe(body=body, head="svm", image_size=image_size), np.random.default_rng(0)
    network = Network(recipe, SimpleNamespace(means=[0] * 3), 2, "float32", False)
    for kernel in (variable for variable in network.model.weights if len(variable.shape) == 4):  # pretrained ones are 0
        kernel.assign(rng.standard_normal(kernel.shape, "float32") / np.sqrt(np.prod(kernel.shape[:3])))
    stride, layer_count = network.stack.stride, network.stack.sliding_layer_count
    window_size, margin_cells = (
        network.model.layers[layer_count - 1].output.shape[1],
        network.stack.padding_pixels // stride,
    )
    last_row = 2 * margin_cells + 8
    image = rng.standard_normal((last_row * stride + image_size + 1, stride + image_size, 3), "float32")
    apply_layers = network.get_layer_function(0, layer_count, any_size=True)
    expected = apply_layers(image[None])[0]
    assert expected.std(axis=(0, 1)).max() > 0

    def apply_layers_to_copies(strips):  # the host may be slow for one image, whatever `is_split` is
        return apply_layers(np.concatenate([strips, strips]))[: len(strips)]

    network.get_layer_function = lambda *_, **__: apply_layers_to_copies
    # The first windows are in the interior of the image. The others include its edges.
    for rows, is_split in product([margin_cells + np.array([2, 3, 5, 6]), np.array([0, 3, last_row])], [False, True]):
        monkeypatch.setattr("gee_lulc.models.chip.keras.network.is_single_image_batch_slow", partial(bool, is_split))
        strips, *corners = network._compute_feature_strips(image, rows, np.ones_like(rows))
        assert rows[0] == 0 or len(strips) == 1 + is_split
        for row, strip_index, top, left in zip(rows, *corners, strict=True):
            np.testing.assert_allclose(
                strips[strip_index, top : top + window_size, left : left + window_size],
                expected[row : row + window_size, 1 : 1 + window_size],
                rtol=0,
                atol=1e-5 * np.abs(expected).max(),
            )


def test_single_image_batch_and_small_feature_map_avoid_onednn_reference_convolution():
    script = (
        "import numpy, types; from gee_lulc.models.chip import recipes; from gee_lulc.models.chip.keras import network;"
        "cnn = recipes.RECIPES['cnn'][0].model_copy(update={'image_size': 16});"
        "cnn_network = network.Network(cnn, types.SimpleNamespace(means=[0] * 3), 2, 'float32', False);"
        "print(cnn_network.get_layer_function(0, None)(numpy.ones((1, 16, 16, 3), 'float32')).shape);"
        "from gee_lulc.models.chip.keras import training_loop;"
        "vgg = recipes.RECIPES['vgg-small'][0].model_copy(update={'image_size': 16});"  # its last map is 2 × 2
        "vgg_network = network.Network(vgg, types.SimpleNamespace(means=[0] * 3), 2, 'float32', False);"
        "training_loop._Trainer(vgg_network, 1).train_batch(numpy.ones((2, 16, 16, 3), 'f'), numpy.eye(2, dtype='f'))"
    )
    environment = os.environ | {"ONEDNN_VERBOSE": "1"}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert "(1, 2)" in process.stdout and "convolution,ref" not in process.stdout
