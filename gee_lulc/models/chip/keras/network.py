"""A recipe's Keras network, applied to chips or to sliding windows of an image."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ....errors import ModelError
from ..preprocessing import ChipPreprocessing
from ..recipes import Recipe
from .architectures import ARCHITECTURES
from .backend import is_single_image_batch_slow, keras, tf
from .layers import LayerStack, apply_inference_layers
from .weights import read_weights

_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_BATCH_PIXELS = 1 << 18  # input pixels per batch, so that a layer's output stays in the CPU cache
_BATCH_EXECUTOR = ThreadPoolExecutor(2)  # two concurrent batches use the CPU time that is idle between layers


class Network:
    """Outputs class logits if the recipe's head is dense, and otherwise features for a separate estimator."""

    def __init__(
        self,
        recipe: Recipe,
        preprocessing: ChipPreprocessing,
        class_count: int,
        precision: str,
        mirror: bool,
        weights: Sequence[np.ndarray] = (),
    ) -> None:
        """Without `weights`, layers are random, but a pretrained body is zero until `load_pretrained`."""
        self.recipe, self.preprocessing = recipe, preprocessing
        self.stack = LayerStack(recipe.image_size, precision, mirror, recipe.is_pretrained or bool(weights))
        stack, layers = self.stack, keras.layers
        ARCHITECTURES[recipe.body].build(stack)
        stack.add_layer(layers.Flatten if recipe.flatten or recipe.body == "dinov2" else layers.GlobalAveragePooling2D)
        self.body_layer_count, stack.is_preloaded = len(stack.layers), bool(weights)
        self.frozen = (
            0 if not recipe.is_pretrained else stack.last_block_index if recipe.fine_tune else self.body_layer_count
        )
        if recipe.head == "dense":
            for units in recipe.dense:
                stack.add_layer(layers.Dense, units, activation="relu")
                stack.add_layer(layers.Dropout, recipe.dropout)
            stack.add_layer(layers.Dense, class_count, dtype="float32")
        shape = (recipe.image_size, recipe.image_size, 3 if recipe.is_pretrained else len(preprocessing.means))
        self.model = keras.Sequential([keras.Input(shape), *stack.layers])
        if weights:
            self.model.set_weights(weights)
        self.batch_size = max(4, _BATCH_PIXELS // recipe.image_size**2)
        self.get_layer_function = cache(self._compile_layers)

    def load_pretrained(self, source: str | None) -> None:
        architecture = ARCHITECTURES[self.recipe.body]
        assert architecture.repository and architecture.convert_weights
        source = source or architecture.repository
        variables = [variable for layer in self.stack.layers[: self.body_layer_count] for variable in layer.weights]
        try:
            for variable, array in zip(
                variables, architecture.convert_weights(read_weights(source), self.recipe.image_size), strict=True
            ):
                variable.assign(array)
        except (KeyError, ValueError):
            raise ModelError(
                f"weights: {source} is not {self.recipe.body} in the layout of {architecture.repository}. "
                "Give those weights, or ones with the same names and shapes."
            ) from None

    def normalise_images(self, images: np.ndarray) -> np.ndarray:
        if self.recipe.is_pretrained:
            return (self.preprocessing.to_rgb(images) - _IMAGENET_MEAN) / _IMAGENET_STD
        return self.preprocessing.standardise_images(images)

    def prepare_inputs(self, images: np.ndarray) -> Any:
        """Return `images` normalised and resized for the first layer."""
        return _resize_images(self.normalise_images(images), self.recipe.image_size / images.shape[1])

    def compute_outputs(self, images: np.ndarray) -> np.ndarray:
        apply_network = self.get_layer_function(0, None)
        batch_outputs = _BATCH_EXECUTOR.map(
            lambda batch: apply_network(self.prepare_inputs(batch)), iter_batches(images, self.batch_size)
        )
        return np.concatenate(list(batch_outputs))

    @property
    def zoom_factor(self) -> int:
        """The upsampling factor for `compute_window_outputs`, or 0 if each window needs a separate forward pass."""
        zoom_factor, remainder = divmod(self.recipe.image_size, self.preprocessing.size)
        # A network trained with zero padding is invalid in the interior of an image, which has no padding.
        return (
            zoom_factor
            if self.stack.sliding_layer_count
            and not remainder
            and (self.preprocessing.is_centred or not self.stack.padding_pixels)
            else 0
        )

    def compute_window_outputs(self, image: np.ndarray, tops: np.ndarray, lefts: np.ndarray) -> np.ndarray:
        """Return the outputs for the windows with corners at `tops` and `lefts`, sharing their convolutions.

        Each distinct offset modulo the network's stride needs one pass over `image` (shift-and-stitch).
        """
        stride, sliding_layer_count = self.stack.stride, self.stack.sliding_layer_count
        window_size = self.model.layers[sliding_layer_count - 1].output.shape[1]
        upsampled = np.asarray(_resize_images(self.normalise_images(image[None]), self.zoom_factor))[0]
        (rows, row_shifts), (columns, column_shifts) = (
            np.divmod(tops * self.zoom_factor, stride),
            np.divmod(lefts * self.zoom_factor, stride),
        )
        outputs = np.empty((len(tops), self.model.output_shape[1]), np.float32)
        for row_shift, column_shift in set(zip(row_shifts.tolist(), column_shifts.tolist(), strict=True)):
            window_indices = np.flatnonzero((row_shifts == row_shift) & (column_shifts == column_shift))
            feature_maps, strip_indices, strip_rows, strip_columns = self._compute_feature_strips(
                upsampled[row_shift:, column_shift:], rows[window_indices], columns[window_indices]
            )
            windows = sliding_window_view(feature_maps, (window_size,) * 2, (1, 2)).transpose(0, 1, 2, 4, 5, 3)
            batch_size = max(16, 8 * _BATCH_PIXELS // windows[0, 0, 0].size)
            for batch in iter_batches(np.arange(len(window_indices)), batch_size):
                outputs[window_indices[batch]] = self.get_layer_function(sliding_layer_count, None)(
                    windows[strip_indices[batch], strip_rows[batch], strip_columns[batch]]
                )
        return outputs

    def _compute_feature_strips(
        self, image: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Apply the sliding layers to the receptive field of the windows at `rows` and `columns`, in feature cells.

        Where a batch of one image is slow, the batch is two overlapping horizontal strips of equal height.

        Returns:
            Feature maps of shape (strip_count, rows, columns, channels), and each window's strip index, row and column.
        """
        stride, padding_pixels = self.stack.stride, self.stack.padding_pixels
        margin_cells, extent_pixels = -(-padding_pixels // stride), self.recipe.image_size + padding_pixels
        top, left = max(0, rows.min() - margin_cells), max(0, columns.min() - margin_cells)
        rows, columns = rows - top, columns - left
        image = image[top * stride :, left * stride :]
        image = image[: rows.max() * stride + extent_pixels, : columns.max() * stride + extent_pixels]
        # The first strip can omit `bottom_slack` cells below a window, and the second `top_slack` cells above it.
        top_slack, bottom_slack = rows - margin_cells, (len(image) - extent_pixels) // stride - rows
        offset = max(0, np.maximum(top_slack, bottom_slack).min()) if is_single_image_batch_slow() else 0
        strips = np.stack([image[: -offset * stride], image[offset * stride :]]) if offset else image[None]
        strip_indices = (bottom_slack < offset) * (len(strips) - 1)
        feature_maps = self.get_layer_function(0, self.stack.sliding_layer_count, any_size=True)(strips)
        return feature_maps, strip_indices, rows - strip_indices * offset, columns

    def _compile_layers(self, start: int, stop: int | None, any_size: bool = False) -> Callable[[Any], np.ndarray]:
        """Return `stack.layers[start:stop]` as one compiled function. `any_size` accepts any image height and width."""
        layers = self.stack.layers[start:stop]
        shape = layers[0].input.shape
        signature = [tf.TensorSpec((None, None, None, shape[-1]) if any_size else shape)]
        graph = tf.function(
            lambda values: tf.cast(apply_inference_layers(layers, values), tf.float32), signature, autograph=False
        )

        def apply_graph(values: Any) -> np.ndarray:
            needs_duplicate = len(values) == 1 and is_single_image_batch_slow()
            return graph(tf.concat([values, values], 0) if needs_duplicate else values).numpy()[: len(values)]

        return apply_graph


def iter_batches(items: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    return (items[start : start + batch_size] for start in range(0, len(items), batch_size))


def _resize_images(images: Any, factor: float) -> Any:
    if factor == 1:
        return images
    return tf.image.resize(images, [round(factor * size) for size in images.shape[1:3]], antialias=factor < 1)
