"""Network bodies, and the conversion of published pretrained weights to their layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from . import dinov2
from .backend import keras
from .layers import LayerStack

NamedWeights = dict[str, np.ndarray]
_VGG_WIDTHS = (64, 128, 256, 512, 512)
# For each stage: expansion, channels, blocks, and the first block's stride (Sandler and others, 2018, table 2).
_MOBILENET_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


@dataclass(frozen=True)
class Architecture:
    build: Callable[[LayerStack], None]
    repository: str | None = None  # on Hugging Face, if it is pretrained
    convert_weights: Callable[[NamedWeights, int], list[np.ndarray]] | None = None  # returns them in layer order


def _build_cnn(stack: LayerStack) -> None:
    for filters in (32, 64):
        stack.add_convolution(filters, padded=False, activation="relu")
    stack.add_pooling()
    stack.mark_sliding_end()
    stack.add_layer(keras.layers.Dropout, 0.25)


def _build_small_vgg(stack: LayerStack, blocks: tuple[tuple[int, ...], ...], pool_first: bool) -> None:
    """Add a small VGG. `pool_first` pools before each block's last batch norm, which cuts its input to a quarter."""
    for block in blocks:
        for index, filters in enumerate(block, 1):
            stack.add_convolution(filters, use_bias=False)
            if block is blocks[-1] and index == len(block):
                stack.mark_sliding_end()
            add_pooling = (
                stack.add_pooling
                if not stack.sliding_layer_count
                else partial(stack.add_layer, keras.layers.MaxPooling2D)
            )
            if index == len(block) and pool_first:
                add_pooling()
            stack.add_layer(keras.layers.BatchNormalization, momentum=0.9)
            stack.add_layer(keras.layers.ReLU)
        if not pool_first:
            add_pooling()


def _build_vgg(stack: LayerStack, depths: tuple[int, ...]) -> None:
    for index, (filters, depth) in enumerate(zip(_VGG_WIDTHS, depths, strict=True)):
        if index:
            stack.add_pooling()
        stack.last_block_index = len(stack.layers)
        for _ in range(depth):
            stack.add_convolution(filters, activation="relu")
    stack.mark_sliding_end()
    stack.add_layer(keras.layers.MaxPooling2D)


def _convert_vgg_weights(named_weights: NamedWeights, image_size: int) -> list[np.ndarray]:
    layer_indices = sorted({int(name.split(".")[1]) for name in named_weights if name.startswith("features.")})
    return [
        array
        for index in layer_indices
        for array in (
            named_weights[f"features.{index}.weight"].transpose(2, 3, 1, 0),
            named_weights[f"features.{index}.bias"],
        )
    ]


def _build_mobilenet(stack: LayerStack) -> None:
    """Add MobileNetV2 up to its 320-channel output. Batch norm is folded into the convolutions."""
    stack.add_convolution(channels := 32, stride=2, activation="relu6")
    for expansion, filters, block_count, stride in _MOBILENET_STAGES:
        for index in range(block_count):
            stack.last_block_index = len(stack.layers)
            if expansion > 1:
                stack.add_layer(keras.layers.Conv2D, channels * expansion, 1, activation="relu6")
            stack.add_convolution(None, stride=1 if index else stride, activation="relu6")
            stack.add_layer(keras.layers.Conv2D, channels := filters, 1)
            if index:
                stack.add_skip_connection(stack.last_block_index)
    stack.mark_sliding_end()


def _convert_mobilenet_weights(named_weights: NamedWeights, image_size: int) -> list[np.ndarray]:
    pairs = [("conv_stem", "bn1")]
    for stage, (expansion, _, block_count, _) in enumerate(_MOBILENET_STAGES):
        names = ("conv_pw", "conv_dw", "conv_pwl") if expansion > 1 else ("conv_dw", "conv_pw")
        for block in (f"blocks.{stage}.{index}" for index in range(block_count)):
            pairs += [(f"{block}.{name}", f"{block}.bn{norm_index}") for norm_index, name in enumerate(names, 1)]
    arrays = []
    for convolution, norm in pairs:
        gain = named_weights[f"{norm}.weight"] / np.sqrt(named_weights[f"{norm}.running_var"] + 1e-5)
        kernel = named_weights[f"{convolution}.weight"] * gain[:, None, None, None]
        arrays += [
            kernel.transpose((2, 3, 0, 1) if convolution.endswith("dw") else (2, 3, 1, 0)),
            named_weights[f"{norm}.bias"] - named_weights[f"{norm}.running_mean"] * gain,
        ]
    return arrays


ARCHITECTURES = {
    "cnn": Architecture(_build_cnn),
    "vgg-small": Architecture(partial(_build_small_vgg, blocks=((32,), (64,), (128,), (256,)), pool_first=False)),
    "vgg-small-tuned": Architecture(
        partial(_build_small_vgg, blocks=((32,), (64,), (128, 128), (256, 256)), pool_first=True)
    ),
    "vgg16": Architecture(partial(_build_vgg, depths=(2, 2, 3, 3, 3)), "timm/vgg16.tv_in1k", _convert_vgg_weights),
    "vgg19": Architecture(partial(_build_vgg, depths=(2, 2, 4, 4, 4)), "timm/vgg19.tv_in1k", _convert_vgg_weights),
    "mobilenet": Architecture(_build_mobilenet, "timm/mobilenetv2_100.ra_in1k", _convert_mobilenet_weights),
    "dinov2": Architecture(
        lambda stack: stack.add_layer(dinov2.Dinov2), "facebook/dinov2-small", dinov2.convert_weights
    ),
}
