"""Read the training polygons, each with its class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely

from .._utils.formatting import format_count, format_list
from ..config.labels import ClassSettings, TrainingSettings
from ..core.legend import Label, Legend, get_label_key, normalise_label
from ..core.limits import MAX_CODE
from ..errors import VectorError
from .class_field import SOURCE_FIELD, LayerLabels, read_labels
from .code_registry import build_project_legend, read_registry

if TYPE_CHECKING:
    import geopandas as gpd

_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e[-+]\d+|inf)")
_HIERARCHICAL_CODE = re.compile(r"\d+\.\d")
_MAX_LISTED_REPAIRS = 100


@dataclass(frozen=True)
class LabelledShapes:
    """The content of vector files, before a legend is built. `TrainingPolygons` describes the attributes."""

    shapes: np.ndarray
    crs: str
    labels: list[Label]
    code_names: dict[int, str]
    names: list[str]
    unused: list[dict[str, str]]
    sources: list[str]
    notes: list[str]
    feature_ids: np.ndarray


@dataclass(frozen=True)
class TrainingPolygons:
    """Labelled shapes, one for each part of a feature. Points and lines count as polygons too."""

    shapes: np.ndarray
    crs: str
    class_indices: np.ndarray  # indices into the legend
    names: list[str]  # the file, layer and feature number of each shape, for messages
    legend: Legend
    unused: list[dict[str, str]]  # features that are not among the shapes: polygon, class, reason
    sources: list[str]  # existing maps that labels were taken from
    notes: list[str]
    feature_ids: np.ndarray  # equal for the parts of one feature
    labels: list[Label] = field(default_factory=list)  # as in the files, for matching the classes of a test set
    code_names: dict[int, str] = field(default_factory=dict)
    reserved_colours: frozenset[str] = frozenset()  # those in [[classes]] or in the registry

    def get_sampling_inputs(self) -> object:
        """Return what sampling and training read: geometry and class indices, but no name, code or colour."""
        arrays = shapely.to_wkb(self.shapes, hex=True), self.class_indices, self.feature_ids
        return [array.tolist() for array in arrays], self.crs, len(self.legend)

    def get_report_inputs(self) -> object:
        """Return what only the outputs read. Colours are omitted, as only `[[classes]]` changes a registered one."""
        classes = [(map_class.code, map_class.name) for map_class in self.legend]
        return self.names, classes, self.unused, self.sources, self.notes


def build_training_polygons(
    files: dict[Path, dict[str, "gpd.GeoDataFrame"]],
    training: TrainingSettings,
    class_settings: Sequence[ClassSettings],
    output_directory: Path,
    correction_classes: Sequence[str] = (),
) -> TrainingPolygons:
    """Return the labelled shapes of `files`, which holds each file's layers by name.

    Class codes follow the registry in `output_directory`. Raises `VectorError` for fewer than two classes.
    """
    file_names = format_list(training.polygons)
    if not any(files.values()):
        raise VectorError(f"{file_names} has no features. Draw polygons for two or more classes.")
    labelled = read_labelled_shapes(files, training.class_field, class_settings, {})
    labels, code_names, notes = labelled.labels, labelled.code_names, labelled.notes
    try:
        legend, classes = build_project_legend(class_settings, output_directory, labels, code_names, notes)
    except VectorError as error:
        raise VectorError(f"{file_names}: {error}") from None
    if len(legend) < 2:
        description = f"only one class, {labels[0]!r}" if labels else "no labelled shapes"
        raise VectorError(
            f"{file_names} has {description}, and a map needs two or more classes. "
            "Draw polygons of another class, or check training.class_field."
        )
    legend_keys = {get_label_key(entry.name) for entry in legend}
    drawn_keys = legend_keys | {
        get_label_key(label) for label in [*labels, *correction_classes, *code_names, *code_names.values()]
    }
    declared_names = [str(name) for entry in class_settings for name in (entry.name, *entry.merge) if name is not None]
    if missing_names := [
        name
        for name in declared_names
        if not {get_label_key(name), get_label_key(normalise_label(name) or 0)} & drawn_keys
    ]:
        notes.append(
            f"[[classes]] has {format_list(missing_names)}, which no polygon has. Draw some, or check the spelling."
        )
    if [map_class.code for map_class in legend if map_class.name == str(map_class.code)] == [0]:
        notes.append(
            f"Code 0 in {file_names} is the only class without a name, and is mapped as a class. If 0 means "
            "unlabelled, clear those labels; otherwise name it in [[classes]]."
        )
    colours = [entry.colour for entry in class_settings] + [entry.colour for entry in read_registry(output_directory)]
    return TrainingPolygons(
        labelled.shapes, labelled.crs, classes, labelled.names, legend, labelled.unused, labelled.sources, notes,
        labelled.feature_ids, labels, code_names, frozenset(filter(None, colours)),
    )  # fmt: skip


def read_labelled_shapes(
    files: dict[Path, dict[str, "gpd.GeoDataFrame"]],
    class_field: str | None,
    class_settings: Sequence[ClassSettings],
    known_code_names: dict[int, str],
) -> LabelledShapes:
    """Return the shapes and labels of `files`, which has at least one layer. `known_code_names` take precedence."""
    from ..io.vector import WORKBOOK_SUFFIXES, split_parts, split_valid_parts  # pandas is slow to import

    layers = [(path, name, layer) for path, file_layers in files.items() for name, layer in file_layers.items()]
    crs = layers[0][2].crs.to_wkt()
    shapes, labels, names, unused, repaired = [], [], [], [], []
    feature_ids: list[int] = []
    notes = [
        f"{path.name} has no sheet with coordinates, and is not used."
        for path, file_layers in files.items()
        if not file_layers and path.suffix.lower() in WORKBOOK_SUFFIXES
    ]
    code_names = dict(known_code_names)
    for (path, name, layer), layer_labels in zip(
        layers, read_labels(layers, class_field, code_names, notes), strict=True
    ):
        prefix = path.name if len(files[path]) == 1 else f"{path.name}, layer {name},"
        _validate_labels(layer_labels, layer, prefix, class_settings)
        raw_parts = split_parts(layer.geometry)
        defects = raw_parts[~raw_parts.is_valid].is_valid_reason().to_dict()
        parts = split_valid_parts(raw_parts).to_crs(crs)
        part_indices_by_row = parts.groupby(level=0).indices if len(parts) else {}
        for row, label in enumerate(layer_labels.labels, 1):
            feature, indices = f"{prefix} feature {row}", part_indices_by_row.get(row, [])
            if label is None or not len(indices):
                reason = "it has no class" if label is None else "it has no geometry"
                unused.append({"polygon": feature, "class": "" if label is None else str(label), "reason": reason})
                continue
            if row in defects:  # GEOS appends the location in brackets
                repaired.append(f"{feature} ({defects[row].partition('[')[0].lower()})")
            shapes += list(parts.array[indices])
            feature_ids += [feature_ids[-1] + 1 if feature_ids else 0] * len(indices)
            labels += [label] * len(indices)
            names += [
                f"{feature} part {part_index + 1}" if len(indices) > 1 else feature
                for part_index in range(len(indices))
            ]
    if repaired:
        notes.append(
            f"Repaired {format_count(len(repaired), 'invalid shape')}: {format_list(repaired, _MAX_LISTED_REPAIRS)}."
        )
    source_columns = [layer[key] for _, _, layer in layers for key in layer if str(key).lower() == SOURCE_FIELD]
    sources = sorted({str(text) for column in source_columns for text in column.dropna()} - {""})
    return LabelledShapes(
        np.array(shapes, object), crs, labels, code_names, names, unused, sources, notes, np.array(feature_ids)
    )


def _validate_labels(
    layer_labels: LayerLabels, layer: "gpd.GeoDataFrame", prefix: str, class_settings: Sequence[ClassSettings]
) -> None:
    """Raise `VectorError` for numeric labels that are not class codes. `prefix` names the layer in the message."""
    if layer_labels.field is None:
        return
    labels = set(layer_labels.labels) - {None}
    fractions = {label for label in labels if isinstance(label, str) and _FRACTION.fullmatch(label)}
    if layer[layer_labels.field].dtype.kind != "f" and all(_HIERARCHICAL_CODE.match(str(label)) for label in labels):
        fractions = set()  # text such as "1.1", "1.2" and "2.1" is a hierarchical nomenclature
    invalid = fractions - {entry.name for entry in class_settings}
    invalid_codes = {label for label in labels if isinstance(label, int) and not 0 <= label <= MAX_CODE}
    if features := [
        f"feature {row} has {label}"
        for row, label in enumerate(layer_labels.labels, 1)
        if label in invalid or label in invalid_codes
    ]:
        hint = f', or add a [[classes]] entry with name = "{min(invalid)}" if that is a class' if invalid else ""
        raise VectorError(
            f"{prefix} {format_list(features, 8)} in the field {layer_labels.field!r}. "
            f"Class codes are whole numbers that run from 0 to {MAX_CODE}. Correct the label{hint}."
        )
