"""Natural colours, from their spectra, for the classes that have a code but no name."""

from dataclasses import replace

import numpy as np

from ..core.bands import RGB_ROLES, Bands
from ..core.colours import choose_distinct_colour
from ..core.legend import Legend
from ..core.samples import SampleTable
from .training_polygons import TrainingPolygons

_WATER, _FOREST, _GRASS = (43, 108, 184), (27, 107, 53), (166, 209, 96)
_BUILT, _SOIL, _SAND, _SNOW = (140, 136, 142), (190, 148, 100), (240, 226, 178), (228, 241, 247)
_HAZE_WEIGHTS = {"blue": 1, "green": 0.6, "red": 0.35}
Spectrum = dict[str, float]  # by band role


def apply_spectral_colours(polygons: TrainingPolygons, samples: SampleTable, bands: Bands) -> TrainingPolygons:
    """Recolour each class that has no name, and no colour in `[[classes]]` or the registry.

    `bands` describes the first columns of `samples.values`. Without a red and a green band, nothing changes.
    """
    classes = list(polygons.legend)
    sampled = np.unique(samples.class_indices).tolist()
    indices = [
        index
        for index in sampled
        if classes[index].name == str(classes[index].code) and classes[index].colour not in polygons.reserved_colours
    ]
    if not indices:
        return polygons
    spectra = [_compute_spectrum(samples.values[samples.class_indices == index], bands) for index in sampled]
    if not all({"red", "green"} <= spectrum.keys() for spectrum in spectra):
        return polygons
    colours = _estimate_colours(spectra, any(band.quantity == "reflectance" for band in bands))
    used = {*polygons.reserved_colours, *(entry.colour for index, entry in enumerate(classes) if index not in indices)}
    for index in indices:
        classes[index] = replace(classes[index], colour=choose_distinct_colour(colours[sampled.index(index)], used))
        used.add(classes[index].colour)
    return replace(polygons, legend=Legend(tuple(classes)))


def _estimate_colours(spectra: list[Spectrum], is_reflectance: bool) -> list[np.ndarray]:
    brightest = max(spectrum[role] for spectrum in spectra for role in RGB_ROLES if role in spectrum)
    if not all("nir" in spectrum for spectrum in spectra):
        rgb = np.array([[spectrum.get(role, spectrum["green"]) for role in RGB_ROLES] for spectrum in spectra])
        return list(230 * (rgb / brightest) ** 0.7)
    # Counts have no absolute brightness, so the brightest class is taken as built-up.
    gain = 1 if is_reflectance else 0.2 / brightest
    # At the top of the atmosphere, haze makes the darkest class brighter in blue than in green.
    darkest = min(spectra, key=lambda spectrum: spectrum["green"])
    haze = np.clip(darkest["blue"] * gain - 0.025, 0, 0.08) if darkest.get("blue", 0) > darkest["green"] else 0
    spectra = [
        {role: max(value * gain - haze * _HAZE_WEIGHTS.get(role, 0), 1e-4) for role, value in spectrum.items()}
        for spectrum in spectra
    ]
    # A canopy's shadows make it darker than grass. The contrast between classes is more reliable than a threshold.
    greens = [spectrum["green"] for spectrum in spectra if spectrum["nir"] > max(3 * spectrum["red"], 0.1)]
    limits = (min(greens), max(greens)) if greens and max(greens) > 1.15 * min(greens) else (0.045, 0.07)
    return [_estimate_cover_colour(spectrum, limits) for spectrum in spectra]


def _compute_spectrum(values: np.ndarray, bands: Bands) -> Spectrum:
    """Return the median physical value of each role, over all samples and seasons. Each is positive."""
    spectrum = {}
    for role in (*RGB_ROLES, "nir", "swir16"):
        columns = [
            values[:, index] * band.scale + band.offset
            for index, band in enumerate(bands)
            if band.role == role and band.is_optical
        ]
        if columns and np.isfinite(columns).any():
            spectrum[role] = max(float(np.nanmedian(columns)), 1e-4)
    return spectrum


def _estimate_cover_colour(reflectance: Spectrum, green_limits: tuple[float, float]) -> np.ndarray:
    """Return the RGB colour of the cover that `reflectance` suggests. Mixed covers get an intermediate colour.

    `green_limits` are the green reflectances of forest and of grass.
    """

    def blend_colours(value: float, limits: tuple[float, float], low: object, high: object) -> np.ndarray:
        weight = np.interp(value, limits, (0, 1))
        return (1 - weight) * np.array(low) + weight * np.array(high)

    red, green, nir = reflectance["red"], reflectance["green"], reflectance["nir"]
    ndvi, infrared = (nir - red) / (nir + red), reflectance.get("swir16", nir)
    if green > 0.4 and green > infrared:
        return np.array(_SNOW)
    if (nir < 0.08 and ndvi < 0.4) or (ndvi < 0 and infrared < min(0.08, green) + 0.02):
        return np.array(_WATER)
    # Roofs and pavement are spectrally flat, and soil is redder.
    soil = blend_colours(red, (0.2, 0.35), _SOIL, _SAND)
    unvegetated = blend_colours(red / reflectance.get("blue", green), (1.3, 1.7), _BUILT, soil)
    return blend_colours(ndvi, (0.3, 0.55), unvegetated, blend_colours(green, green_limits, _FOREST, _GRASS))
