"""Generate the panel's HTML. User-supplied text is escaped here."""

from html import escape
from typing import Any

import numpy as np

from .._utils.formatting import format_count, format_interval, format_percent, format_signed
from ..core.legend import MapClass
from ..evaluation.class_warnings import MIN_CLASS_ACCURACY, MIN_POLYGON_COUNT, MIN_SAMPLE_COUNT
from .score_changes import ScoreChange

CLASS_METRICS = ("producers", "consumers")
CLASS_HEADER = (
    '<div class="lulc-cells lulc-head"><span>Poly&shy;gons</span><span>Producer accuracy</span>'
    "<span>Consumer accuracy</span><span>F1 since<br>last edit</span><span>F1 since opening</span></div>"
)
_WIDTH, _HEIGHT, _LEFT_MARGIN, _BOTTOM_MARGIN = 370, 125, 34, 18


def render_paragraphs(lines: list[str], css_class: str = "") -> str:
    return "".join(f'<p class="{css_class}">{escape(line)}</p>' for line in lines)


def render_small_text(text: str) -> str:
    return f"<p><small>{escape(text)}</small></p>"


def render_heading(text: str, level: int = 4) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def is_failing(scores: dict[str, Any], metric: str) -> bool:
    """Return whether the whole interval of `metric`, "producers" or "consumers", is below the minimum."""
    interval = scores[f"{metric}_interval"]
    return interval is not None and interval[1] < MIN_CLASS_ACCURACY


def render_class_metrics(polygon_count: int, scores: dict[str, Any] | None, changes: list[ScoreChange | None]) -> str:
    """Return the metrics row of a class. `scores` is its entry in accuracy.json."""
    below_minimum = [scores is not None and is_failing(scores, metric) for metric in CLASS_METRICS]
    cells = ""
    for metric, is_low in zip(CLASS_METRICS, below_minimum, strict=True):
        value, interval = (scores[metric], scores[f"{metric}_interval"]) if scores else (None, None)
        interval_text = f"{100 * interval[0]:.0f}–{100 * interval[1]:.0f}" if interval else ""
        cells += _render_cell(format_percent(value), interval_text, "lulc-failing" * is_low)
    cells += "".join(map(_render_change, changes))
    usable_count = scores["test_polygons"] if scores else polygon_count
    hint = ""
    if usable_count < MIN_POLYGON_COUNT:
        hint = f"needs {format_count(MIN_POLYGON_COUNT - usable_count, 'more polygon')}"
    elif scores and scores["test_samples"] < MIN_SAMPLE_COUNT:
        hint = f"needs {format_count(MIN_SAMPLE_COUNT - scores['test_samples'], 'more pixel')}"
    elif any(below_minimum):
        hint = "needs purer or more varied polygons"
    return f'<div class="lulc-cells"><span>{polygon_count:,}</span>{cells}{hint and f"<em>{hint}</em>"}</div>'


def render_probabilities(rows: list[tuple[MapClass, int]]) -> str:
    """Return a bar for each class whose percentage is not 0. `rows` are in descending order."""
    return "".join(
        f'<div class="lulc-probability"><span>{escape(map_class.name)}</span><span>{percentage}%</span>'
        f'<i style="width:{percentage}%;background:{map_class.colour}"></i></div>'
        for map_class, percentage in rows
        if percentage
    )


def _render_cell(text: str, interval_text: str, css_class: str) -> str:
    return f'<span class="{css_class}">{text}<small title="95% interval">{interval_text}</small></span>'


def _render_change(change: ScoreChange | None) -> str:
    if change is None:
        return "<span></span>"
    css_class = ("lulc-gain" if change.difference > 0 else "lulc-failing") if change.is_significant else "lulc-noise"
    low, high = (f"{round(100 * limit):+}".replace("+0", "0") for limit in (change.low, change.high))
    return _render_cell(format_signed(100 * change.difference), f"{low} to {high}", css_class)


def render_overall_accuracy(accuracy: dict[str, Any], split: str, is_agreement: bool) -> str:
    metric_name = "agreement with the labels' source map" if is_agreement else "accuracy"
    return (
        f"<p><b>{format_percent(accuracy['overall'])}</b> {metric_name} on held-out {split}s "
        f"<small><nobr>({format_interval(accuracy['overall_interval'])})</nobr></small></p>"
    )


def render_spectrum(
    quantity: str, bands: list[str], shape_spectra: np.ndarray, class_spectra: np.ndarray, colour: str, noun: str
) -> str:
    """Return an SVG chart of the median of `shape_spectra` over the 10th to 90th percentiles of `class_spectra`.

    Both have the shape (pixels, bands).
    """
    shape_spectra, class_spectra = (
        values[np.isfinite(values).all(axis=1)] for values in (shape_spectra, class_spectra)
    )
    if not len(shape_spectra):
        return ""
    median = np.median(shape_spectra, axis=0)
    percentiles = np.percentile(class_spectra, [10, 90], axis=0) if len(class_spectra) else np.empty((0, len(bands)))
    y_max = 1.05 * max(median.max(), percentiles.max(initial=0), 1e-6)
    y_min = 1.05 * min(median.min(), percentiles.min(initial=0))
    x_coordinates = np.linspace(_LEFT_MARGIN + 10, _WIDTH - 14, len(bands))

    def format_points(values: np.ndarray) -> list[str]:
        y_coordinates = (_HEIGHT - _BOTTOM_MARGIN) * (y_max - values) / (y_max - y_min)
        return [f"{x:.0f},{y:.1f}" for x, y in zip(x_coordinates, y_coordinates, strict=True)]

    range_points = (
        " ".join(format_points(percentiles[0]) + format_points(percentiles[1])[::-1]) if len(class_spectra) else ""
    )
    label_step = -(-len(bands) // (12 if max(map(len, bands)) < 5 else 7))
    axis_labels = "".join(
        f'<text x="{x:.0f}" y="{_HEIGHT - 4}" text-anchor="middle">{escape(name[:7])}</text>'
        for x, name in zip(x_coordinates[::label_step], bands[::label_step], strict=True)
    )
    return (
        f'<svg class="lulc-spectrum" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-size="10" fill="currentColor" role="img">'
        f'<path d="M{_LEFT_MARGIN},0V{_HEIGHT - _BOTTOM_MARGIN}H{_WIDTH}" fill="none" stroke="#999"/>'
        f'<polygon points="{range_points}" fill="{colour}" fill-opacity="0.45" stroke="{colour}"/>'
        f'<polyline points="{" ".join(format_points(median))}" fill="none" stroke="currentColor" stroke-width="2"/>'
        f'<g text-anchor="end"><text x="{_LEFT_MARGIN - 4}" y="9">{y_max:.2f}</text>'
        f'<text x="{_LEFT_MARGIN - 4}" y="{_HEIGHT - _BOTTOM_MARGIN}">{y_min:.2g}</text></g>{axis_labels}</svg>'
    ) + render_small_text(
        f"{quantity}. Line: this {noun}." + " Band: the middle 80% of the rest of its class." * bool(range_points)
    )
