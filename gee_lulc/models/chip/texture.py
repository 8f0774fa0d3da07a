"""HOG and texture features, computed from greyscale chips of shape (chips, rows, columns) with values from 0 to 1."""

import numpy as np

from ...errors import require_extra
from .preprocessing import resize_image

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_HOG_CELL_COUNT = 8  # per axis


def compute_texture_features(body: str, rgb_images: np.ndarray, size: int) -> np.ndarray:
    with require_extra("deep", "A texture model"):
        return (
            _compute_hog_features(rgb_images @ _LUMA_WEIGHTS, size)
            if body == "hog"
            else _compute_glcm_haar_features(rgb_images @ _LUMA_WEIGHTS)
        ).astype(np.float32)


def _compute_hog_features(grey_images: np.ndarray, size: int) -> np.ndarray:
    from skimage.feature import hog

    cell_shape = (size // _HOG_CELL_COUNT,) * 2
    return np.array([hog(resize_image(grey[..., None], size)[..., 0], 9, cell_shape, (2, 2)) for grey in grey_images])


def _compute_glcm_haar_features(grey_images: np.ndarray) -> np.ndarray:
    """Return GLCM contrast and homogeneity at 0° and 1 px, and the Haar LH energy.

    Contrast and energy span orders of magnitude, so they are log-transformed.
    """
    import pywt

    levels = np.round(255 * grey_images)
    # Both are means over neighbouring pairs, so the 256 × 256 matrix itself is never needed.
    squared_differences = np.diff(levels, axis=2) ** 2
    energy = (pywt.dwt2(levels, "haar")[1][0] ** 2).mean(axis=(1, 2))
    return np.column_stack(
        [
            np.log1p(squared_differences.mean(axis=(1, 2))),
            (1 / (1 + squared_differences)).mean(axis=(1, 2)),
            np.log1p(energy),
        ]
    )
