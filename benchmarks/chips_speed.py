"""Benchmark chip models against plain float32 Keras with the same recipe: frozen training, prediction and mapping."""

import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from measure import time_interleaved
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from workload import REPOSITORY

import gee_lulc
from gee_lulc.models.chip.keras.backend import get_fast_precision, keras
from gee_lulc.models.chip.keras.network import Network


def make_demo_project(work_directory: Path, kind: str) -> gee_lulc.Project:
    project = gee_lulc.Project.load(REPOSITORY)
    project.output, project.training.points_per_class = str(work_directory / "demo"), 40
    project.model = {"kind": kind, "epochs": 1}
    return project


def write_jpeg_chips(work_directory: Path) -> np.ndarray:
    """Write real 64 px chips as JPEGs, in one directory per class, and return them as an array."""
    exported = gee_lulc.chips_export(make_demo_project(work_directory, "cnn"), size=64, bands=["B4", "B3", "B2"])
    chips = []
    for row in exported.rows:
        with rasterio.open(exported.output / row["file"]) as dataset:
            chips.append((dataset.read().transpose(1, 2, 0) / 11).clip(0, 255).astype("uint8"))
        (path := (work_directory / "images" / row["file"]).with_suffix(".jpg")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(chips[-1]).save(path)
    return np.array(chips)


def trim_to_even_length(items: np.ndarray) -> np.ndarray:
    """Drop the last item if the count is odd: a final batch of size 1 slows plain Keras on some processors."""
    return items[: len(items) // 2 * 2]


def measure_frozen_training(work_directory: Path, chips: np.ndarray) -> None:
    record = gee_lulc.chips_train(
        work_directory / "images", model="vgg16", output=work_directory / "vgg16", image_size=64
    ).record
    model, subset_sizes = gee_lulc.load_model(work_directory / "vgg16"), record["images"]
    start_time = time.perf_counter()
    network = Network(model.branches[0].recipe, model.preprocessing, len(model.legend), "float32", False)
    network.load_pretrained(None)
    for layer in network.stack.layers[: network.frozen]:
        layer.trainable = False
    layers = keras.layers
    augmentation_layers = [
        layers.RandomFlip(),
        layers.RandomRotation(15 / 360),
        layers.RandomZoom(0.2),
        layers.RandomTranslation(0.1, 0.1),
    ]
    baseline_model = keras.Sequential([*augmentation_layers, network.model])
    baseline_model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    images, labels = network.prepare_inputs(chips), np.arange(len(chips)) % len(model.legend)
    train, validation = (
        (trim_to_even_length(images[: subset_sizes[subset]]), trim_to_even_length(labels[: subset_sizes[subset]]))
        for subset in ("train", "validation")
    )
    baseline_model.fit(*train, validation_data=validation, epochs=15, verbose=0)
    speedup = (time.perf_counter() - start_time) / record["training_seconds"]
    print(f"vgg16, frozen: training is {speedup:.1f} times as fast")


def measure_prediction(work_directory: Path, kind: str, chips: np.ndarray) -> None:
    if not (work_directory / kind).exists():
        gee_lulc.chips_train(
            work_directory / "images",
            model=kind,
            output=work_directory / kind,
            epochs=50 if kind == "hybrid" else 10,
            image_size=128 if kind == "hybrid" else 64,
        )
    model = gee_lulc.load_model(work_directory / kind)
    network = model.get_network(0, exact=True)

    def predict_baseline() -> np.ndarray:
        return model.classes_[network.model.predict(network.prepare_inputs(chips), verbose=0).argmax(axis=1)]

    agreement, durations = (
        np.mean(predict_baseline() == model.predict(chips)),
        time_interleaved({"ours": lambda: model.predict(chips), "plain": predict_baseline}),
    )
    comparison = f"; {durations['plain'] / durations['ours']:.1f} times model.predict; {agreement:.1%} the same" * (
        kind != "hybrid"
    )
    print(f"{kind}: {1000 * durations['ours'] / len(chips):.2f} ms an image{comparison}")


def measure_mapping(work_directory: Path, kind: str) -> None:
    result = gee_lulc.run(make_demo_project(work_directory, kind))
    model = result.model
    with rasterio.open(result.composite) as dataset:
        image = dataset.read()[:, : model.tile_size, : model.tile_size]
    network, stride = model.get_network(0, exact=True), model.stride
    padded = np.pad(image.transpose(1, 2, 0), [(16, 15), (16, 15), (0, 0)], "edge")
    windows = sliding_window_view(padded, (32, 32), (0, 1))[::stride, ::stride].transpose(0, 1, 3, 4, 2)

    def predict_windows() -> None:
        for rows in np.array_split(windows, 8):
            network.model.predict(network.prepare_inputs(rows.reshape(-1, *rows.shape[2:])), batch_size=128, verbose=0)

    model.predict_image(image)
    network.model.predict(network.prepare_inputs(windows[0]), batch_size=128, verbose=0)
    durations = time_interleaved({"ours": lambda: model.predict_image(image), "plain": predict_windows}, 1)
    print(
        f"{kind}: mapping {image[0].size / 1e4:.0f} km² takes {durations['ours']:.1f} s, "
        f"{durations['plain'] / durations['ours']:.1f} times as fast as window by window"
    )


with tempfile.TemporaryDirectory() as temporary_directory:
    print(get_fast_precision())
    chips = write_jpeg_chips(Path(temporary_directory))
    measure_frozen_training(Path(temporary_directory), chips)
    for name in ("cnn", "vgg-small", "vgg16", "hybrid"):
        measure_prediction(Path(temporary_directory), name, trim_to_even_length(np.concatenate([chips] * 3)))
    for name in ("cnn", "vgg-small", "mobilenet", "vgg16"):
        measure_mapping(Path(temporary_directory), name)
