"""DINOv2's small vision transformer (Oquab and others, 2023), frozen, as one layer."""

from typing import Any

import numpy as np

from .backend import keras, tf

PATCH_SIZE, EMBEDDING_SIZE, HEAD_COUNT, BLOCK_COUNT = 14, 384, 6, 12


class Dinov2(keras.Layer):
    """Outputs every second block's class token and the mean and standard deviation of its patch tokens.

    The output shape is (image_count, 6, 3, EMBEDDING_SIZE).
    """

    def build(self, shape: Any) -> None:
        def add_dense_weights(input_size: int, output_size: int) -> list[Any]:
            return [
                self.add_weight(size, "zeros", trainable=False) for size in ((input_size, output_size), (output_size,))
            ]

        self.positional_embeddings = self.add_weight(
            (1 + (shape[1] // PATCH_SIZE) ** 2, EMBEDDING_SIZE), "zeros", trainable=False
        )
        self.patch_kernel = self.add_weight((PATCH_SIZE, PATCH_SIZE, 3, EMBEDDING_SIZE), "zeros", trainable=False)
        sizes = [
            (EMBEDDING_SIZE, 3 * EMBEDDING_SIZE),
            (EMBEDDING_SIZE, EMBEDDING_SIZE),
            (EMBEDDING_SIZE, 4 * EMBEDDING_SIZE),
            (4 * EMBEDDING_SIZE, EMBEDDING_SIZE),
        ]
        self.blocks = [[add_dense_weights(*size) for size in sizes] for _ in range(BLOCK_COUNT)]

    def call(self, images: Any) -> Any:
        token_count = self.positional_embeddings.shape[0]
        patches = tf.reshape(
            tf.nn.conv2d(images, self.patch_kernel, PATCH_SIZE, "VALID"), (-1, token_count - 1, EMBEDDING_SIZE)
        )
        tokens = tf.reshape(
            tf.pad(patches, [[0, 0], [1, 0], [0, 0]]) + self.positional_embeddings, (-1, EMBEDDING_SIZE)
        )
        normalised, summaries = _normalise_tokens(tokens), []
        for index, (qkv_weights, output_weights, fc1_weights, fc2_weights) in enumerate(self.blocks):
            qkv = tf.reshape(
                _apply_dense(normalised, qkv_weights), (-1, token_count, 3, HEAD_COUNT, EMBEDDING_SIZE // HEAD_COUNT)
            )
            queries, keys, values = tf.unstack(tf.transpose(qkv, (2, 0, 3, 1, 4)))
            attention = tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True)) @ values
            tokens += _apply_dense(
                tf.reshape(tf.transpose(attention, (0, 2, 1, 3)), (-1, EMBEDDING_SIZE)), output_weights
            )
            tokens += _apply_dense(tf.nn.gelu(_apply_dense(_normalise_tokens(tokens), fc1_weights)), fc2_weights)
            normalised = _normalise_tokens(tokens)
            if index % 2:
                image_tokens = tf.cast(tf.reshape(normalised, (-1, token_count, EMBEDDING_SIZE)), tf.float32)
                mean, variance = tf.nn.moments(image_tokens[:, 1:], 1)
                summaries.append(tf.stack([image_tokens[:, 0], mean, tf.sqrt(variance)], 1))
        return tf.stack(summaries, 1)


def _apply_dense(values: Any, weights: list[Any]) -> Any:
    return tf.nn.bias_add(values @ weights[0], weights[1])


def _normalise_tokens(tokens: Any) -> Any:
    """Apply layer normalisation without its gain and shift, which `convert_weights` folds into the next layer."""
    float_tokens = tf.cast(tokens, tf.float32)
    centred = float_tokens - tf.reduce_mean(float_tokens, -1, keepdims=True)
    return tf.cast(centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + 1e-6), tokens.dtype)


def convert_weights(named_weights: dict[str, np.ndarray], image_size: int) -> list[np.ndarray]:
    """Return the layer's weights for `image_size`, from `named_weights` in the transformers library's layout."""
    embeddings = named_weights["embeddings.position_embeddings"][0]
    grid_size = round((len(embeddings) - 1) ** 0.5)
    resize_matrix = _make_bicubic_matrix(grid_size, image_size // PATCH_SIZE)
    patch_embeddings = np.einsum(
        "ya,xb,abc->yxc",
        resize_matrix,
        resize_matrix,
        embeddings[1:].reshape(grid_size, grid_size, EMBEDDING_SIZE),
        optimize=True,
    )
    class_token = embeddings[0] + named_weights["embeddings.cls_token"].ravel()
    arrays = [
        np.vstack(
            [
                class_token,
                patch_embeddings.reshape(-1, EMBEDDING_SIZE)
                + named_weights["embeddings.patch_embeddings.projection.bias"],
            ]
        ),
        named_weights["embeddings.patch_embeddings.projection.weight"].transpose(2, 3, 1, 0),
    ]

    def fold_weights(block: str, name: str, norm: str | None = None, gain: Any = 1) -> list[np.ndarray]:
        weights, biases = named_weights[f"{block}{name}.weight"].T, named_weights[f"{block}{name}.bias"]
        if norm:
            biases = biases + named_weights[f"{block}{norm}.bias"] @ weights
            weights = weights * named_weights[f"{block}{norm}.weight"][:, None]
        return [weights * gain, biases * gain]

    for block in (f"encoder.layer.{index}." for index in range(BLOCK_COUNT)):
        gains = {"query": (EMBEDDING_SIZE // HEAD_COUNT) ** -0.5, "key": 1, "value": 1}
        qkv_weights = [
            fold_weights(block, f"attention.attention.{name}", "norm1", gain) for name, gain in gains.items()
        ]
        arrays += [np.concatenate(qkv_arrays, axis=-1) for qkv_arrays in zip(*qkv_weights, strict=True)]
        arrays += fold_weights(block, "attention.output.dense", gain=named_weights[f"{block}layer_scale1.lambda1"])
        arrays += fold_weights(block, "mlp.fc1", "norm2")
        arrays += fold_weights(block, "mlp.fc2", gain=named_weights[f"{block}layer_scale2.lambda1"])
    return arrays


def _make_bicubic_matrix(source_size: int, target_size: int) -> np.ndarray:
    """Return PyTorch's bicubic resize as a (target_size, source_size) matrix.

    Its kernel, with a = −0.75, differs from TensorFlow's and Pillow's.
    """
    centres = (np.arange(target_size) + 0.5) * source_size / target_size - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    distances = np.abs(taps - centres[:, None])
    weights = np.where(
        distances <= 1,
        (1.25 * distances - 2.25) * distances**2 + 1,
        -0.75 * (((distances - 5) * distances + 8) * distances - 4),
    )
    matrix = np.zeros((target_size, source_size))
    np.add.at(matrix, (np.arange(target_size)[:, None], taps.clip(0, source_size - 1)), weights)
    return matrix
