"""The features that `gee_lulc.features` defines, as an Earth Engine image."""

from functools import reduce

import ee

from ...features.feature_set import MIN_REFLECTANCE, FeatureSet
from .encoding import sanitise_band_names


def build_feature_image(bands: ee.Image, features: FeatureSet) -> ee.Image:
    """Compute `features` from `bands`, an image of `features.bands`. The result is masked where any band is.

    A neighbourhood is measured in the pixels of the request, which in a run are those of the composite's grid.
    """
    if not features.kinds:
        return bands
    valid_mask = bands.mask().reduce(ee.Reducer.min()).gt(0).unmask(0, False)
    values = bands.toDouble()
    scales, offsets = (
        ee.Image.constant([getattr(band, key) for band in features.bands]) for key in ("scale", "offset")
    )
    reflectance = values.multiply(scales).add(offsets).max(MIN_REFLECTANCE)
    layers = [values]
    for index_terms in features.indices.values():
        positive_sum, negative_sum = (
            reduce(ee.Image.add, (reflectance.select([band_index]) for band_index in term)) for term in index_terms
        )
        layers.append(positive_sum.subtract(negative_sum).divide(positive_sum.add(negative_sum)))
    if features.radius:
        # Zero-fill masked pixels and count the valid ones: reducers' handling of masked neighbours is undocumented.
        filled = ee.Image.cat(*layers).unmask(0, False).multiply(valid_mask)
        kernel = ee.Kernel.square(features.radius)

        def compute_window_mean(image: ee.Image) -> ee.Image:
            return image.convolve(kernel).divide(valid_mask.toDouble().convolve(kernel))

        textured = filled.select(features.textured_indices)
        variance = compute_window_mean(textured.multiply(textured)).subtract(
            compute_window_mean(textured).multiply(compute_window_mean(textured))
        )
        layers += [compute_window_mean(filled.select(features.averaged_indices)), variance.max(0).sqrt()]
    return ee.Image.cat(*layers).toFloat().rename(sanitise_band_names(features.names)).updateMask(valid_mask)
