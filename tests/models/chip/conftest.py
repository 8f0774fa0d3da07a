import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

PATTERNS = ("across", "down", "plain")


def make_pattern_image(name, rng, size=32):
    """Return an RGB image of random colour, whose class `name` determines only the stripe direction."""
    wave = np.sin(np.arange(size) * 1.2 + rng.uniform(0, 6)) * 45
    stripes = {"across": wave[:, None], "down": wave[None], "plain": np.zeros((1, 1))}[name]
    return (rng.uniform(110, 140, 3) + stripes[..., None] + rng.normal(0, 4, (size, size, 3))).astype("uint8")


@pytest.fixture
def image_directory(tmp_path):
    """One directory per class, with mixed image formats and sizes, and operating system metadata files."""
    rng, directory = np.random.default_rng(0), tmp_path / "my pictures é"
    for name in PATTERNS:
        (directory / name).mkdir(parents=True)
        for index in range(20):
            image = Image.fromarray(make_pattern_image(name, rng, 30 if index == 3 else 32))
            image = image.convert({1: "RGBA", 4: "L"}.get(index, "RGB"))
            image.save(directory / name / f"{name}{index}{('.JPG', '.png', '.tif')[index % 3]}")
        for ignored_name in (".DS_Store", "Thumbs.db", f"._{name}0.jpg"):
            (directory / name / ignored_name).write_bytes(b"litter")
    (directory / "README.txt").write_text("Not an image")
    return directory


@pytest.fixture(scope="session")
def vgg19_weights(tmp_path_factory):
    """Random weights under the names and shapes of torchvision's VGG19."""
    rng, weights, channels = np.random.default_rng(0), {}, 3
    layer_indices = (0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34)
    for index, filters in zip(layer_indices, [64] * 2 + [128] * 2 + [256] * 4 + [512] * 8, strict=True):
        kernel = rng.standard_normal((filters, channels, 3, 3), "float32") * (2 / 9 / channels) ** 0.5
        weights |= {f"features.{index}.weight": kernel, f"features.{index}.bias": np.zeros(filters, "float32")}
        channels = filters
    directory = tmp_path_factory.mktemp("vgg19")
    save_file(weights, directory / "model.safetensors")
    return directory
