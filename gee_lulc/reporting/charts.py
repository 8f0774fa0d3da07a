"""Compute the geometry of the report's charts, which the templates render as SVG."""

from itertools import count
from typing import Any

import numpy as np

from ..core.bands import BandSpec
from ..core.legend import Legend
from ..core.samples import SampleTable
from ..features.feature_set import INDICES, FeatureSet
from ..models.estimators.cascade import Cascade
from ..models.estimators.tree_arrays import LEAF
from ..models.estimators.tree_ensemble import TreeEnsemble
from ..models.pixel.classifier import PixelClassifier
from ..sources.composite import Composite
from .axes import compute_axis

_MAX_DISPLAY_DEPTH = 6
_UNITS = {
    "reflectance": "reflectance from 0 to 1", "counts": "uncalibrated sensor counts", "decibel": "decibels",
    "metre": "metres", "degree": "degrees", "celsius": "°C", "embedding": "embedding values from −1 to 1",
    "categorical": "category codes",
}  # fmt: skip


def compute_signature_chart(samples: SampleTable, composite: Composite, legend: Legend) -> dict[str, Any]:
    bands = [spec.name for spec in composite.band_specs if not spec.layer]
    quantity = "value" if composite.keeps_values else "reflectance"
    return _compute_class_chart(composite.to_spectra(samples.values), samples, legend) | {
        "bands": bands,
        "quantity": quantity,
    }


def compute_ndvi_chart(samples: SampleTable, features: FeatureSet, legend: Legend) -> dict[str, Any] | None:
    periods, ndvi = features.compute_ndvi_series(samples.values)
    return _compute_class_chart(ndvi, samples, legend) | {"bands": periods, "quantity": "NDVI"} if periods[1:] else None


def compute_area_chart(period_names: list[str], hectares: np.ndarray, legend: Legend) -> dict[str, Any]:
    """Return a chart of `hectares`, which is (periods, classes). Its lines have no spread."""
    labels, to_heights = compute_axis(0, hectares.max())
    lines = [(legend_class, [to_heights(values)] * 3) for legend_class, values in zip(legend, hectares.T, strict=True)]
    return {"ticks": labels, "lines": lines, "bands": period_names, "quantity": "hectares"}


def _compute_class_chart(values: np.ndarray, samples: SampleTable, legend: Legend) -> dict[str, Any]:
    """Return the axis ticks, and each class's quartiles of each column of `values` as heights from 0 to 1."""
    quartiles = {
        legend_class: np.percentile(values[samples.class_indices == class_index], [25, 50, 75], axis=0)
        for class_index, legend_class in enumerate(legend)
        if (samples.class_indices == class_index).any()
    }
    low, high = min(0, np.min(list(quartiles.values()))), max(np.max(list(quartiles.values())), 1e-6)
    labels, to_heights = compute_axis(low, high)
    return {"ticks": labels, "lines": [(legend_class, to_heights(lines)) for legend_class, lines in quartiles.items()]}


def compute_learning_charts(epochs: list[dict[str, float]]) -> list[dict[str, Any]]:
    """Return accuracy and loss charts, each with a training line and, if `epochs` has one, a validation line."""
    charts = []
    for metric in ("accuracy", "loss") if epochs else ():
        keys = {"training": metric, "validation": f"validation_{metric}"}
        lines = {name: np.array([row[key] for row in epochs]) for name, key in keys.items() if key in epochs[0]}
        labels, to_heights = compute_axis(0, max(np.max(list(lines.values())), 1e-6))
        charts.append(
            {
                "title": metric.capitalize(),
                "ticks": labels,
                "lines": {name: to_heights(line) for name, line in lines.items()},
            }
        )
    return charts


def compute_tree_layout(model: PixelClassifier) -> dict[str, Any]:
    """Lay out the tree from left to right, one row per leaf. Subtrees below `_MAX_DISPLAY_DEPTH` are collapsed."""
    trees, specs, rows = model.estimator, model.features.specs, count()
    if isinstance(trees, Cascade):
        with_all_layers = trees.alternatives[0]
        trees, specs = with_all_layers.estimator, tuple(specs[index] for index in with_all_layers.columns)
    assert isinstance(trees, TreeEnsemble)
    nodes: list[dict[str, Any]] = []
    units: dict[str, dict[str, None]] = {}

    def add_subtree(node: int, depth: int) -> float:
        """Append the subtree's entries to `nodes`, and return the row of its root."""
        if trees.children[node, 0] == LEAF or depth == _MAX_DISPLAY_DEPTH:
            row: float = next(rows)
            label = {"top_class": model.legend[int(trees.top_classes[node])], "leaves": _count_leaves(trees, node)}
        else:
            left_row, right_row = (add_subtree(child, depth + 1) for child in trees.children[node])
            row, spec = (left_row + right_row) / 2, specs[trees.feature_indices[node]]
            condition = f"{spec.name} ≤ {trees.thresholds[node] * spec.scale + spec.offset:.4g}"
            units.setdefault(_describe_unit(spec), {})[spec.name] = None
            label = {"condition": condition, "yes": left_row, "no": right_row}
        nodes.append({"depth": depth, "row": row, **label})
        return row

    add_subtree(0, 0)
    return {"nodes": nodes, "units": units, "rows": next(rows), "depth": max(node["depth"] for node in nodes)}


def _describe_unit(spec: BandSpec) -> str:
    if spec.quantity != "unitless":
        return _UNITS[spec.quantity]
    if " = " in spec.name:
        return "1 for that category and 0 for any other"
    return "an index with no unit" if spec.role in [name.lower() for name in INDICES] else "the file's own values"


def _count_leaves(trees: TreeEnsemble, node: int) -> int:
    level, leaf_count = np.array([node]), 0
    while level.size:
        children = trees.children[level]
        leaf_count += int((children[:, 0] == LEAF).sum())
        level = children[children != LEAF]
    return leaf_count
