"""Check that an image lies within a model's training distribution, and diagnose the cause if it does not."""

import numpy as np

from ..core.bands import Bands, find_band
from ..errors import ModelError
from ..sensors.sentinel2 import OFFSET
from .classifier import Classifier

_MAX_OUTLIER_FRACTION = 0.5
_OVERCAST_FRACTION = 0.75
_WARNING_OUTLIER_FRACTION = 0.1
_RANGE_MARGIN = 0.5  # of a band's training range, added at each end
_MIN_RANGE_MARGIN = 0.02  # reflectance
_HAZE_THRESHOLD = 0.08  # of blue − red / 2: the haze-optimised transform of Fmask (Zhu and Woodcock 2012)
_OFFSET_SHIFTS = (0.07, 0.13)  # the range of reflectance shifts that the offset of 0.1 explains
_MIN_SCALE_RATIOS = np.array([2, 3])  # image values over training values, at the 2nd and 98th percentiles


def check_applicability(
    model: Classifier, pixels: np.ndarray, image_name: str, *, check_scale: bool, check_offset: bool
) -> list[str]:
    """Return notes on `pixels`, shape (band_count, pixel_count), which are in the model's units.

    Raises `ModelError` if their scale or offset is wrong, or if most are cloud or outside the training distribution.
    """
    bands = model.features.bands
    scales, offsets = np.array([(band.scale, band.offset) for band in bands], np.float32).T
    reflectance = pixels * scales[:, None] + offsets[:, None]
    expected = np.transpose(model.training_range) * scales + offsets
    # Different land cover or partial cloud shifts one percentile. An incorrect scale shifts both, in every band.
    actual = np.percentile(reflectance, [2, 98], axis=1)
    band_ratios = (actual - offsets) / (expected - offsets).clip(1e-9)
    ratios = np.median(band_ratios, axis=1)
    is_brighter = (ratios > _MIN_SCALE_RATIOS).all() and ratios[0] < 3 * ratios[1] and band_ratios[1].min() > 2
    if check_scale and (is_brighter or (ratios < 1 / _MIN_SCALE_RATIOS).all()):
        raise ModelError(
            f"The values of {image_name} are about {ratios[1]:.2g} times those that the model was trained on, so its "
            "scale was probably misjudged. Give it with --scale, as the value that means a reflectance of 1."
        )
    outlier_fraction, cloud_fraction = _measure_outliers(reflectance, expected, bands)
    shifts = actual[0] - expected[0]
    if (
        check_offset
        and max(shifts.min(), -shifts.max()) > _OFFSET_SHIFTS[0]
        and np.abs(shifts).min() < _OFFSET_SHIFTS[1]
    ):
        corrected = reflectance + np.sign(shifts[0]) * OFFSET
        if _measure_outliers(corrected, expected, bands)[0] < _MAX_OUTLIER_FRACTION / 2:
            raise ModelError(
                f"In every band, the dark pixels of {image_name} are {'brighter' if shifts[0] > 0 else 'darker'} than "
                f"those that the model was trained on, by about {abs(np.median(shifts)):.2f}, so an offset was "
                "probably misjudged. Give --offset -1000 if the image carries one, and --offset 0 if not."
            )
    if cloud_fraction > outlier_fraction / 2:
        diagnosis = f"{cloud_fraction:.0%} of {image_name} looks like cloud, haze or snow"
        hint = "Give a clear image, or scenes with an SCL cloud mask."
    else:
        diagnosis = f"{outlier_fraction:.0%} of {image_name} is outside the range of the model's training samples"
        hint = "Give an image of the same sensor, processing level and season, or train a model on this one."
    if outlier_fraction > _MAX_OUTLIER_FRACTION:
        raise ModelError(f"{diagnosis}, so its map would be wrong. {hint} To classify it regardless, give --force.")
    return (
        [f"{diagnosis}, and its classes there are unreliable."] if outlier_fraction > _WARNING_OUTLIER_FRACTION else []
    )


def measure_haze_fraction(pixels: np.ndarray, bands: Bands) -> float | None:
    """Return the fraction of (bands, pixels) that is as hazy as cloud, or None without blue and red reflectance."""
    blue, red = find_band(bands, "blue"), find_band(bands, "red")
    if blue is None or red is None or bands[blue].quantity != "reflectance" or np.isnan(pixels[blue]).all():
        return None
    haze = (pixels[blue] - pixels[red] / 2) * bands[blue].scale + bands[blue].offset / 2
    return float(np.mean(haze[np.isfinite(haze)] > _HAZE_THRESHOLD))


def _measure_outliers(reflectance: np.ndarray, expected: np.ndarray, bands: Bands) -> tuple[float, float]:
    """Return the fraction of pixels outside `expected`, shape (2, band_count), and the fraction that is cloud-like."""
    low, high = expected[..., None]
    margin = np.maximum(_RANGE_MARGIN * (high - low), _MIN_RANGE_MARGIN)
    is_outlier = ((reflectance < low - margin) | (reflectance > high + margin)).any(axis=0)
    blue, red = find_band(bands, "blue"), find_band(bands, "red")
    if blue is None or red is None or bands[blue].quantity != "reflectance":
        return float(is_outlier.mean()), 0.0
    haze, (dark_haze, bright_haze) = reflectance[blue] - reflectance[red] / 2, expected[:, blue] - expected[:, red] / 2
    is_cloud = haze > max(_HAZE_THRESHOLD, dark_haze + 0.02)
    if is_cloud.mean() < _OVERCAST_FRACTION:  # bright roofs or sand within the training range may explain it
        is_cloud &= haze > bright_haze + 0.005
    return float((is_outlier | is_cloud).mean()), float(is_cloud.mean())
