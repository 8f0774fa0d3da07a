"""Render the values of a polygon or of one pixel: its spectrum, its time series and its class probabilities."""

import numpy as np
import shapely

from . import markup
from .label_snapshot import LabelSnapshot, Shape
from .preview_model import Assessment, PreviewMapper

_MAX_PROBABILITY_ROWS = 4


def render_shape_details(preview: PreviewMapper, assessment: Assessment | None, shape: Shape, colour: str) -> str:
    shape_values = preview.sample_spectra(shape.lonlat)
    if shape_values is None or not len(shape_values):
        location = "outside the area" if shape_values is None else "wholly under cloud, or on no data"
        problem = f"It lies {location}, so it gives no samples. It is saved all the same."
        return markup.render_paragraphs([problem], "lulc-problem")
    class_values = _select_class_values(assessment, shape.class_name, shape.key) if assessment else shape_values[:0]
    problems = [assessment.flags[shape.key]] if assessment and shape.key in assessment.flags else []
    charts = _render_charts(preview, shape_values, class_values, colour, "polygon")
    return markup.render_paragraphs(problems, "lulc-problem") + charts


def render_pixel_details(
    preview: PreviewMapper, assessment: Assessment | None, point: shapely.Point, shapes: LabelSnapshot
) -> str:
    if (pixel := preview.find_pixel(point)) is None:
        return ""
    values = preview.sample_pixels(*np.array(pixel, np.int64)[:, None])
    html, class_values, colour = markup.render_heading(f"Pixel at {point.y:.5f}, {point.x:.5f}"), values[:0], "#999"
    if not np.isfinite(values).any():
        return html + markup.render_paragraphs(["It is under cloud, or has no data."])
    if assessment:
        percentages = preview.predict_pixel(assessment.model, *pixel)
        legend = [shapes.find_class(entry.name) or entry for entry in assessment.model.legend]  # as recoloured
        order = np.argsort(-percentages.astype(int), kind="stable")[:_MAX_PROBABILITY_ROWS]
        html += markup.render_probabilities([(legend[index], percentages[index]) for index in order])
        class_values, colour = _select_class_values(assessment, legend[order[0]].name), legend[order[0]].colour
    return html + _render_charts(preview, values, class_values, colour, "pixel")


def _render_charts(preview: PreviewMapper, values: np.ndarray, class_values: np.ndarray, colour: str, noun: str) -> str:
    composite = preview.composite
    bands = [band.base_name for band in composite.band_specs if not band.layer]
    quantity = "Value" if composite.keeps_values else "Reflectance"
    spectra, class_spectra = map(composite.to_spectra, (values, class_values))
    html = markup.render_spectrum(quantity, bands, spectra, class_spectra, colour, noun)
    (periods, ndvi), (_, class_ndvi) = map(preview.features.compute_ndvi_series, (values, class_values))
    return html + (markup.render_spectrum("NDVI", periods, ndvi, class_ndvi, colour, noun) if periods[1:] else "")


def _select_class_values(assessment: Assessment, class_name: str | None, excluded_key: str = "") -> np.ndarray:
    """Return the feature values of the samples of a class, except those of the shape `excluded_key`."""
    polygons, samples = assessment.polygons, assessment.samples
    is_same_class = np.array([map_class.name == class_name for map_class in polygons.legend])
    is_other_polygon = np.array(polygons.names) != excluded_key
    return samples.values[is_same_class[samples.class_indices] & is_other_polygon[samples.polygon_indices]]
