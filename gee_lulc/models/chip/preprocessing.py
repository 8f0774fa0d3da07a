"""Conversion of a chip's stored values to model inputs. The parameters are saved with the model."""

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from ...core.bands import Bands, select_display_bands

EIGHT_BIT_WHITE = 0.275  # the reflectance that EuroSAT's RGB images store as 255
_MAX_SAMPLED_CHIPS = 200


class ChipPreprocessing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    size: int = Field(ge=1, le=1024)
    is_centred: bool  # labelled by the centre pixel of a window on a composite
    is_eight_bit: bool
    rgb_indices: tuple[int, int, int]  # band indices
    scale: float
    offset: float
    white: float = Field(gt=0)  # the reflectance that is full brightness in RGB
    means: list[float]
    standard_deviations: list[float]

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, bands: Bands, size: int, is_centred: bool, white: float | None
    ) -> "ChipPreprocessing":
        """Estimate the parameters from `pixels`, a sample of the training set with shape (pixel_count, band_count)."""
        is_eight_bit, rgb_indices = pixels.dtype == np.uint8, select_display_bands(bands)
        white_level = 255 if is_eight_bit else float(np.percentile(pixels[:, rgb_indices], 99))
        return cls(
            size=size,
            is_centred=is_centred,
            is_eight_bit=is_eight_bit,
            rgb_indices=(rgb_indices[0], rgb_indices[1], rgb_indices[2]),
            scale=bands[rgb_indices[0]].scale,
            offset=bands[rgb_indices[0]].offset,
            white=white or max(white_level * bands[rgb_indices[0]].scale + bands[rgb_indices[0]].offset, 1e-3),
            means=pixels.mean(axis=0, dtype=float).tolist(),
            standard_deviations=pixels.std(axis=0, dtype=float).clip(1e-9).tolist(),
        )

    def to_rgb(self, images: np.ndarray) -> np.ndarray:
        """Return RGB values from 0 to 1 for `images`, shape (..., band_count)."""
        gain, shift = np.float32(self.scale / self.white), np.float32(self.offset / self.white)
        return (images.take(self.rgb_indices, axis=-1).astype(np.float32) * gain + shift).clip(0, 1)

    def standardise_images(self, images: np.ndarray) -> np.ndarray:
        images = images.clip(0, 255) if self.is_eight_bit and images.dtype != np.uint8 else images
        # Tile to a full image row, because NumPy broadcasts slowly along the short band axis.
        means, standard_deviations = (
            np.tile(np.array(statistic, "f4"), (images.shape[-2], 1))
            for statistic in (self.means, self.standard_deviations)
        )
        return (images.astype(np.float32) - means) / standard_deviations


def sample_pixels(images: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return (pixel_count, band_count) values, sampled at regular intervals from `images[indices]`."""
    sampled_images = images[indices[:: -(-len(indices) // _MAX_SAMPLED_CHIPS)]]
    step = max(1, images.shape[1] // 32)
    return sampled_images[:, ::step, ::step].reshape(-1, images.shape[-1])


def resize_image(image: np.ndarray, size: int) -> np.ndarray:
    """Resize `image`, shape (rows, columns, bands), to `size` × `size`. The result is float32 if it was resampled."""
    if image.shape[:2] == (size, size):
        return image
    bands = (Image.fromarray(band.astype(np.float32)) for band in np.moveaxis(image, -1, 0))
    return np.dstack([np.asarray(band.resize((size, size), Image.Resampling.BILINEAR)) for band in bands])


def fill_gaps(image: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Fill the invalid pixels of `image`, shape (rows, columns, bands), with the nearest valid pixel's values.

    A chip at the edge of the data then resembles the adjacent land cover.
    """
    if valid.all() or not valid.any():
        return image
    from scipy.ndimage import distance_transform_edt

    return image[*distance_transform_edt(~valid, return_distances=False, return_indices=True)]


def filter_images(images: np.ndarray, kind: str) -> np.ndarray:
    """Apply the `kind` filter to every image. A filter that varied by class would leak the label."""
    if kind == "none":
        return images
    from scipy import ndimage

    if kind == "median":
        return ndimage.median_filter(images, (1, 3, 3, 1))
    blurred = ndimage.gaussian_filter(images.astype(np.float32), (0, 1, 1, 0))
    return blurred if kind == "gaussian" else 2 * images.astype(np.float32) - blurred
