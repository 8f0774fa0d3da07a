"""Custom Keras layers, and a layer sequence that tracks its stride and padding."""

from dataclasses import dataclass, field
from typing import Any

from .backend import keras, tf


@dataclass
class LayerStack:
    """A layer sequence. The first `sliding_layer_count` layers are fully convolutional, so they accept any image size.

    With `mirror`, convolutions pad with edge values. Zero padding would let a network learn the chip's border, which is
    absent when the layers are applied to a complete image.
    """

    image_size: int  # of the training input, in pixels
    precision: str = "float32"
    mirror: bool = False
    is_preloaded: bool = False  # the next layers' weights will be loaded, so drawing random ones wastes time
    layers: list[Any] = field(default_factory=list)
    sliding_layer_count: int = 0
    stride: int = 1  # of the sliding layers' output, in input pixels
    padding_pixels: int = 0  # the extent of their padding beyond a window's edge, in input pixels
    last_block_index: int = 0  # the first layer that fine-tuning trains

    def add_layer(self, layer_type: Any, *arguments: Any, **options: Any) -> None:
        self.layers.append(layer := layer_type(*arguments, **{"dtype": self.precision} | options))
        if self.is_preloaded and hasattr(layer, "kernel_initializer"):
            layer.kernel_initializer = keras.initializers.Zeros()

    def add_convolution(self, filters: int | None, stride: int = 1, padded: bool = True, **options: Any) -> None:
        """Add a 3 × 3 convolution, which is depthwise if `filters` is None."""
        # With AVX2, oneDNN computes the kernel's gradient by its slow reference code if the unpadded input is smaller
        # than the kernel.
        is_smaller_than_kernel = self.image_size // self.stride < 3
        uses_same_padding = padded and stride == 1 and not self.mirror and not is_smaller_than_kernel
        # PyTorch's weights expect equal padding on both sides. Keras's "same" is asymmetric if stride > 1.
        if padded and not uses_same_padding:
            self.add_layer(Pad, "symmetric" if self.mirror else "constant")
        layer_type, shape = (keras.layers.Conv2D, (filters, 3)) if filters else (keras.layers.DepthwiseConv2D, (3,))
        self.add_layer(layer_type, *shape, strides=stride, padding="same" if uses_same_padding else "valid", **options)
        self.padding_pixels += padded * self.stride
        self.stride *= stride

    def add_pooling(self) -> None:
        self.add_layer(keras.layers.MaxPooling2D)
        self.stride *= 2

    def mark_sliding_end(self) -> None:
        self.sliding_layer_count = len(self.layers)

    def add_skip_connection(self, start: int) -> None:
        """Wrap `layers[start:]` in a residual block, which adds their input to their output."""
        self.layers[start:] = [Residual(self.layers[start:], dtype=self.precision)]


class Pad(keras.Layer):
    def __init__(self, mode: str, **options: Any) -> None:
        super().__init__(**options)
        self.mode = mode

    def compute_output_shape(self, shape: Any) -> Any:  # without it, Keras traces `call` to find the shape
        return shape[0], *(length and length + 2 for length in shape[1:3]), shape[3]

    def call(self, images: Any) -> Any:
        if self.mode == "constant":
            return tf.pad(images, [[0, 0], [1, 1], [1, 1], [0, 0]])
        images = tf.concat([images[:, :1], images, images[:, -1:]], 1)  # much faster than tf.pad's symmetric mode
        return tf.concat([images[:, :, :1], images, images[:, :, -1:]], 2)


class Residual(keras.Layer):
    def __init__(self, sublayers: list[Any], **options: Any) -> None:
        super().__init__(**options)
        self.sublayers = sublayers

    def build(self, shape: Any) -> None:
        apply_layers(self.sublayers, keras.Input(shape[1:]))

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, images: Any) -> Any:
        return images + apply_layers(self.sublayers, images)


def apply_layers(layers: list[Any], values: Any, **options: Any) -> Any:
    for layer in layers:
        values = layer(values, **options)
    return values


def apply_inference_layers(layers: list[Any], values: Any) -> Any:
    """Apply `layers` in inference mode, folding each batch norm into the convolution that precedes it."""
    remaining = list(layers)
    while remaining:
        layer = remaining.pop(0)
        if (
            isinstance(layer, keras.layers.Conv2D)
            and remaining
            and type(remaining[0]) is keras.layers.BatchNormalization
        ):
            norm, dtype = remaining.pop(0), layer.compute_dtype
            gain = norm.gamma * tf.math.rsqrt(norm.moving_variance + norm.epsilon)
            values = layer.convolution_op(tf.cast(values, dtype), tf.cast(layer.kernel * gain, dtype))
            values = tf.nn.bias_add(values, tf.cast(norm.beta - norm.moving_mean * gain, dtype))
        else:
            values = layer(values)
    return values
