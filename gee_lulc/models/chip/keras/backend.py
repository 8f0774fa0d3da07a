"""The slow imports of TensorFlow and Keras, and the selection of a floating-point precision for the host."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from ....errors import require_extra

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow leaves oneDNN off on processors without VNNI, though it speeds up convolutions there too.
if platform.machine() == "x86_64":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ["KERAS_BACKEND"] = "tensorflow"


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2 to the null device. TensorFlow writes to it on import, whatever its log level."""
    stderr_copy = os.dup(2)
    with open(os.devnull, "wb") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr_copy, 2)
        os.close(stderr_copy)


with require_extra("deep", "A network"), _suppress_stderr():
    import keras
    import tensorflow as tf

tf.get_logger().setLevel("ERROR")
__all__ = ["get_fast_precision", "is_single_image_batch_slow", "keras", "tf"]


@cache
def get_fast_precision() -> str:
    """Return "mixed_bfloat16" on a CPU with native bfloat16, else "float32".

    bfloat16 is slower on other CPUs, and a GPU is fast enough in float32.
    """
    return "mixed_bfloat16" if _has_onednn_cpu_feature("avx512bf16") else "float32"


@cache
def is_single_image_batch_slow() -> bool:
    """Return whether oneDNN uses its reference convolution for a batch of one image.

    It does with AVX2 but no AVX-512, and is then hundreds of times slower than for a batch of two.
    """
    return _has_onednn_cpu_feature("avx2") and not _has_onednn_cpu_feature("avx512f")


def _has_onednn_cpu_feature(feature: str) -> bool:
    from llvmlite.binding import get_host_cpu_features

    is_onednn_enabled = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0" and not tf.config.list_physical_devices("GPU")
    return is_onednn_enabled and bool(get_host_cpu_features().get(feature))
