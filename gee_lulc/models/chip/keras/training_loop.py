"""Train a network deterministically, with a checkpoint after each epoch. A resumed run gives the same weights."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...._utils.files import is_cache_file_intact, write_cache_file
from ...._utils.progress import track_progress
from ....errors import ProjectError
from ..dataset import ChipDataset, cache_array, split_even_batches
from ..preprocessing import ChipPreprocessing, filter_images
from ..recipes import Recipe
from .backend import get_fast_precision, keras, tf
from .network import Network, iter_batches

Curves = list[dict[str, float]]
_MAX_ROTATION, _MAX_ZOOM, _MAX_SHIFT = math.radians(15), 0.2, 0.1


def build_network(
    recipe: Recipe, preprocessing: ChipPreprocessing, class_count: int, weights: str | None, seed: int
) -> Network:
    keras.utils.set_random_seed(seed)
    network = Network(recipe, preprocessing, class_count, get_fast_precision(), preprocessing.is_centred)
    if recipe.is_pretrained:
        network.load_pretrained(weights)
    return network


def train_network(
    network: Network, chips: ChipDataset, train: np.ndarray, validation: np.ndarray, seed: int, work_directory: Path
) -> Curves:
    """Train `network` in place, and return each epoch's loss and accuracy.

    The network keeps its final weights, or those of the best epoch if the recipe uses early stopping.
    """
    recipe, labels = network.recipe, np.eye(len(chips.legend), dtype=np.float32)[chips.class_indices]
    load_training_batch = _make_batch_loader(network, chips, train, recipe.augment, seed, work_directory / "train.npy")
    load_validation_batch = _make_batch_loader(
        network, chips, validation, "none", seed, work_directory / "validation.npy"
    )
    steps_per_epoch = -(-len(train) // recipe.batch_size)
    trainer = _Trainer(network, steps_per_epoch)
    state = [*trainer.model.variables, *trainer.optimizer.variables]
    curves, best_weights = _restore_checkpoint(work_directory / "checkpoint.npz", state)
    uses_early_stopping = recipe.patience and len(validation)
    for epoch in range(len(curves), recipe.epochs):
        if uses_early_stopping and curves and len(curves) - _find_best_epoch(curves) > recipe.patience:
            break
        rng = np.random.default_rng([seed, epoch])
        batches = track_progress(
            split_even_batches(rng.permutation(len(train)), recipe.batch_size),
            f"Epoch {epoch + 1} of {recipe.epochs}",
            steps_per_epoch,
        )
        totals = sum(
            trainer.train_batch(load_training_batch(batch, epoch, rng), labels[train[batch]]).numpy()
            for batch in batches
        )
        metrics = dict(zip(("loss", "accuracy"), np.divide(totals, len(train)).tolist(), strict=True))
        if not math.isfinite(metrics["loss"]):
            raise ProjectError(
                f"Training loss is {metrics['loss']} in epoch {epoch + 1}. "
                f"Reduce learning_rate (currently {recipe.learning_rate:g})."
            )
        if len(validation):
            batches = split_even_batches(np.arange(len(validation)), recipe.batch_size)
            totals = sum(
                trainer.evaluate_batch(load_validation_batch(batch, 0, rng), labels[validation[batch]]).numpy()
                for batch in batches
            )
            metrics |= zip(
                ("validation_loss", "validation_accuracy"), np.divide(totals, len(validation)).tolist(), strict=True
            )
        curves.append(metrics)
        if uses_early_stopping and _find_best_epoch(curves) == epoch:
            best_weights = trainer.model.get_weights()
        with write_cache_file(work_directory / "checkpoint.npz") as temporary_path:
            np.savez(
                temporary_path, *(variable.numpy() for variable in state), *best_weights, curves=json.dumps(curves)
            )
    if best_weights:
        trainer.model.set_weights(best_weights)
    return curves


class _Trainer:
    """The trainable layers as a separate model. Each step returns a batch's summed loss and correct count."""

    def __init__(self, network: Network, steps_per_epoch: int) -> None:
        recipe, layers = network.recipe, network.stack.layers[network.frozen :]
        self.model = keras.Sequential([keras.Input(layers[0].input.shape[1:]), *layers])
        self.label_smoothing, self.optimizer = 0.1 * recipe.one_cycle, keras.optimizers.Adam(recipe.learning_rate)
        if recipe.one_cycle:
            warmup_steps = max(1, steps_per_epoch * recipe.epochs // 5)
            schedule = keras.optimizers.schedules.CosineDecay(
                0.0,
                max(1, steps_per_epoch * recipe.epochs - warmup_steps),
                warmup_target=recipe.learning_rate,
                warmup_steps=warmup_steps,
            )
            self.optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.05)
        self.optimizer.build(self.model.trainable_variables)
        signature = [tf.TensorSpec(self.model.input_shape), tf.TensorSpec(self.model.output_shape)]
        self.train_batch, self.evaluate_batch = (
            tf.function(step, signature, autograph=False) for step in (self._train_batch, self._evaluate_batch)
        )

    def _train_batch(self, values: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            totals = self._evaluate_batch(values, labels, training=True)
            loss = totals[0] / tf.cast(tf.shape(labels)[0], tf.float32)
        self.optimizer.apply(tape.gradient(loss, self.model.trainable_variables), self.model.trainable_variables)
        return totals

    def _evaluate_batch(self, values: Any, labels: Any, training: bool = False) -> Any:
        logits = self.model(values, training=training)
        losses = keras.losses.categorical_crossentropy(
            labels, logits, from_logits=True, label_smoothing=self.label_smoothing
        )
        return tf.reduce_sum(tf.stack([losses, keras.metrics.categorical_accuracy(labels, logits)]), 1)


def _make_batch_loader(
    network: Network, chips: ChipDataset, indices: np.ndarray, augment: str, seed: int, cache_path: Path
) -> Callable[[np.ndarray, int, np.random.Generator], Any]:
    """Return a function of (offsets into `indices`, epoch, rng) that gives the first trainable layer's input.

    A frozen base is applied once to a fixed set of augmented views of each chip. Epochs cycle through the views.
    """

    def load_images(batch: np.ndarray, kind: str, rng: np.random.Generator) -> Any:
        return _augment_images(network, filter_images(chips.images[indices[batch]], network.recipe.filter), kind, rng)

    if not network.frozen or not len(indices):
        return lambda batch, epoch, rng: load_images(batch, augment, rng)
    view_count = 1 if augment == "none" else min(network.recipe.views, network.recipe.epochs)

    def iter_base_features() -> Iterator[np.ndarray]:
        apply_base, rng = network.get_layer_function(0, network.frozen), np.random.default_rng(seed)
        batches = list(iter_batches(np.arange(len(indices)), network.batch_size))
        for view in range(view_count):
            for batch in track_progress(batches, f"Features, view {view + 1} of {view_count}", len(batches)):
                yield apply_base(load_images(batch, augment if view else "none", rng)).astype(np.float16)

    cached_features = cache_array(cache_path, view_count * len(indices), iter_base_features)
    return lambda batch, epoch, rng: cached_features[(batch + epoch) % view_count * len(indices) + batch].astype(
        np.float32
    )


def _augment_images(network: Network, images: np.ndarray, kind: str, rng: np.random.Generator) -> Any:
    if kind == "none":
        return network.prepare_inputs(images)
    flipped = [image[:: rng.choice([1, -1]), :: rng.choice([1, -1])] for image in images]
    if kind == "turns":
        return network.prepare_inputs(
            np.stack([image.swapaxes(0, 1) if rng.random() < 0.5 else image for image in flipped])
        )
    size, image_count = network.recipe.image_size, len(images)
    angles, zoom_factors = (
        rng.uniform(-_MAX_ROTATION, _MAX_ROTATION, image_count),
        rng.uniform(1 - _MAX_ZOOM, 1 + _MAX_ZOOM, image_count),
    )
    # A chip that is labelled by its centre pixel must not be translated.
    centre, (column_shifts, row_shifts) = (
        (size - 1) / 2,
        rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, (2, image_count)) * size * (not network.preprocessing.is_centred),
    )
    cos, sin, zero = zoom_factors * np.cos(angles), zoom_factors * np.sin(angles), np.zeros(image_count)
    coefficients = [
        cos,
        -sin,
        centre * (1 - cos + sin) + column_shifts,
        sin,
        cos,
        centre * (1 - sin - cos) + row_shifts,
        zero,
        zero,
    ]
    matrices = tf.constant(np.transpose(coefficients), tf.float32)
    return keras.ops.image.affine_transform(network.prepare_inputs(np.stack(flipped)), matrices, fill_mode="reflect")


def _find_best_epoch(curves: Curves) -> int:
    return int(np.argmin([row["validation_loss"] for row in curves]))


def _restore_checkpoint(checkpoint_path: Path, state: list[Any]) -> tuple[Curves, list[np.ndarray]]:
    """Restore the model and optimiser variables in `state`. Return the metrics so far, and the best weights."""
    if not is_cache_file_intact(checkpoint_path):
        return [], []
    with np.load(checkpoint_path) as archive:
        arrays = [archive[f"arr_{index}"] for index in range(len(archive) - 1)]
        for variable, array in zip(state, arrays, strict=False):
            variable.assign(array)
        return json.loads(str(archive["curves"])), arrays[len(state) :]
