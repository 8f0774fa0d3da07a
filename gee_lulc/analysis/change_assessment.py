"""Estimate a change map's accuracy, and the true areas of gain, loss and net change."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.formatting import format_list, format_table
from ..core.legend import Label, Legend
from ..core.limits import MAX_CLASSES
from ..errors import VectorError
from ..evaluation.area_estimators import StratifiedSample
from ..io.csv_writer import write_csv
from .accuracy_record import (
    Assessment,
    compute_accuracy,
    format_area_interval,
    get_interval,
    iter_class_warnings,
    split_intervals,
)
from .change_labels import has_date_labels, read_date_labels, read_transition_labels
from .change_map import (
    ANY_CHANGE_OUTCOMES,
    GAIN_CODE,
    LOSS_CODE,
    NO_CHANGE_CLASS,
    TARGET_OUTCOMES,
    ChangeMap,
    classify_transitions,
)
from .change_raster import TRANSITION_SEPARATOR
from .class_raster import ClassAreaTable, ClassRaster
from .reference_points import OTHER_CLASS_NAME, SamplePoints
from .sample_metadata import read_change_target
from .strata import find_strata, iter_design_warnings
from .training_overlap import validate_sample_independence

QUANTITIES = ("gain", "loss", "net")


def assess_change(
    change_map: ChangeMap, path: Path, class_field: str | None, class_labels: list[Label], strata_map: ClassRaster
) -> Assessment:
    """Assess `change_map` with the points in `path`, for `class_labels` or else the classes that `path` records."""
    raster, points = change_map.raster, SamplePoints.read_points(path)
    target = change_map.select_target(class_labels or read_change_target(path) or [])
    if is_labelled_by_date := class_field is None and has_date_labels(points.features):
        reference, warnings = read_date_labels(points.features, path, change_map), list[str]()
    else:
        reference, warnings = read_transition_labels(points.features, class_field or "class", path, change_map)
    mapped_codes = raster.read_point_codes(points.features)
    strata = find_strata(points, mapped_codes, raster, strata_map)
    validate_sample_independence(points, raster, strata)

    reference, mapped = reference[strata.is_used], change_map.transitions_by_code[mapped_codes[strata.is_used]]
    map_table, map_transitions = raster.area_table, change_map.transitions_by_code[raster.area_table.legend.codes]
    transitions = np.concatenate([reference, mapped, map_transitions])
    if target or is_labelled_by_date:
        legend = Legend(TARGET_OUTCOMES if target else ANY_CHANGE_OUTCOMES)
        indices = classify_transitions(transitions, target)
    else:
        legend, indices = _index_transitions(transitions, change_map, path)
    reference_indices, mapped_indices, map_indices = np.split(indices, [len(reference), 2 * len(reference)])
    pixels, hectares = (
        np.bincount(map_indices, weights, len(legend)) for weights in (map_table.pixels, map_table.hectares)
    )
    sample = strata.build_sample(reference_indices, mapped_indices, len(legend))
    sample = replace(sample, is_stratified_by_map=strata.is_nested_in(mapped_indices, hectares))

    accuracy = compute_accuracy(sample, legend, ClassAreaTable(legend, pixels, hectares))
    names = [map_class.name for map_class in change_map.classes]
    groups = [target] if target else [[index] for index in range(len(names))]
    accuracy["changes"] = [
        {"name": _name_target(change_map.classes, group)}
        | _estimate_gain_and_loss(sample, reference, group)
        | _measure_gain_and_loss(map_transitions, map_table.hectares, group)
        for group in groups
    ]
    accuracy["transitions"] = _estimate_transitions(sample, reference, map_transitions, map_table.hectares, change_map)
    if absent_names := [row["name"] for row in accuracy["transitions"] if not row["mapped_hectares"]]:
        warnings.append(
            f"The labels have transitions that the map lacks, which count too: {format_list(absent_names, 5)}."
        )
    accuracy["warnings"] = [
        *warnings,
        *iter_design_warnings(raster, points, strata),
        *iter_class_warnings(accuracy["classes"]),
    ]
    is_recorded = strata.source and strata_map is raster
    return Assessment(accuracy, legend, "mapped change, as the points record it" if is_recorded else strata.source)


def write_change_csv(path: Path, changes: list[dict[str, Any]]) -> None:
    interval_keys = [f"{quantity}_interval" for quantity in QUANTITIES]
    columns = [
        column
        for quantity in QUANTITIES
        for column in (quantity, f"{quantity}_interval_low", f"{quantity}_interval_high", f"mapped_{quantity}")
    ]
    write_csv(path, ["name", *columns], [row | split_intervals(row, interval_keys) for row in changes])


def format_change_summary(changes: list[dict[str, Any]]) -> list[str]:
    rows = [
        [
            f"{row['name']}: {quantity}",
            *(format_change_area(row[key], quantity) for key in (f"mapped_{quantity}", quantity)),
            format_area_interval(row[f"{quantity}_interval"], is_signed=quantity == "net"),
        ]
        for row in changes
        for quantity in QUANTITIES
    ]
    return [*format_table(["Change", "Mapped ha", "Adjusted ha", "95% interval"], rows), ""]


def format_change_area(hectares: float, quantity: str) -> str:
    return f"{round(hectares, 1) + 0:{'+' * (quantity == 'net')},.1f}"


def _estimate_gain_and_loss(sample: StratifiedSample, reference: np.ndarray, group: list[int]) -> dict[str, Any]:
    outcomes, total = classify_transitions(reference, group), sample.areas.sum()
    estimate, row = sample.estimate_difference(outcomes == GAIN_CODE, outcomes == LOSS_CODE), dict[str, Any]()
    for index, quantity in enumerate(QUANTITIES):
        row[quantity] = float(estimate.value[index] * total)
        row[f"{quantity}_interval"] = get_interval(estimate, index, total)
    return row


def _measure_gain_and_loss(transitions: np.ndarray, hectares: np.ndarray, group: list[int]) -> dict[str, float]:
    gain, loss = np.bincount(classify_transitions(transitions, group), hectares, 3)[[GAIN_CODE, LOSS_CODE]].tolist()
    return {"mapped_gain": gain, "mapped_loss": loss, "mapped_net": gain - loss}


def _estimate_transitions(
    sample: StratifiedSample,
    reference: np.ndarray,
    map_transitions: np.ndarray,
    hectares: np.ndarray,
    change_map: ChangeMap,
) -> list[dict[str, Any]]:
    """Return the adjusted area of each transition in the labels, largest first."""
    transitions, total = np.unique(reference[reference[:, 0] != reference[:, 1]], axis=0), sample.areas.sum()
    if not len(transitions):
        return []
    is_transition = (reference[:, None] == transitions).all(axis=2)
    estimate = sample.estimate_fractions(is_transition)
    return [
        {
            "name": _get_transition_name(transitions[index], change_map),
            "points": int(is_transition[:, index].sum()),
            "hectares": float(estimate.value[index] * total),
            "hectares_interval": get_interval(estimate, index, total),
            "mapped_hectares": float(hectares @ (map_transitions == transitions[index]).all(axis=1)),
        }
        for index in np.argsort(-estimate.value, kind="stable")
    ]


def _get_transition_name(transition: np.ndarray, change_map: ChangeMap) -> str:
    names = [*(map_class.name for map_class in change_map.classes), OTHER_CLASS_NAME]
    if transition[0] == transition[1]:
        return NO_CHANGE_CLASS.name
    return (
        TRANSITION_SEPARATOR.join(names[index] for index in transition)
        if max(transition) < len(names)
        else "Other change"
    )


def _index_transitions(transitions: np.ndarray, change_map: ChangeMap, path: Path) -> tuple[Legend, np.ndarray]:
    """Return a legend of `transitions`, with the map's codes or else spare ones, and the index of each in it."""
    raster, names = change_map.raster, [_get_transition_name(transition, change_map) for transition in transitions]
    codes, spare_codes = {name: code for code, name in raster.names.items()}, count(max(raster.names) + 1)
    names_by_code = {codes[name] if name in codes else next(spare_codes): name for name in dict.fromkeys(names)}
    if len(names_by_code) > MAX_CLASSES:
        raise VectorError(
            f"{path} and {raster.path} have over {MAX_CLASSES} transitions. Select one class with --class."
        )
    legend = raster.build_legend(sorted(names_by_code), names_by_code)
    indices = {name: index for index, (_, name) in enumerate(sorted(names_by_code.items()))}
    return legend, np.array([indices[name] for name in names])


def _name_target(classes: Legend, indices: list[int]) -> str:
    """Return the name of the group that `indices` make up, or else their names."""
    groups, group_indices = classes.merge_groups()
    is_group = len(indices) > 1 and np.flatnonzero(group_indices == group_indices[indices[0]]).tolist() == list(indices)
    return groups[group_indices[indices[0]]].name if is_group else " + ".join(classes[index].name for index in indices)
