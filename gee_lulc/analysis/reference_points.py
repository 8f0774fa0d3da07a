"""Read labelled validation points, and match their classes to a map's."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import geopandas as gpd
import numpy as np

from .._utils.formatting import find_closest_match, format_count, format_list
from ..core.legend import Label, get_label_key, normalise_label
from ..core.limits import MAX_CLASSES, MAX_CODE
from ..errors import VectorError
from .class_raster import ClassRaster
from .sample_metadata import METADATA_MEMBER, is_same_area, read_sampled_legend, read_stratum_areas
from .vector_input import find_field, read_features

OTHER_CLASS_NAME = "None of these"  # the label of a class that the map lacks
_DECIMAL_PATTERN = re.compile(r"[-+]?\d*[.,]\d+")


@dataclass(frozen=True)
class SamplePoints:
    path: Path
    features: gpd.GeoDataFrame
    stratum_areas: np.ndarray | None  # each point's stratum in hectares, NaN where invalid; None if not recorded

    @staticmethod
    def read_points(path: Path) -> "SamplePoints":
        features = read_features(path)
        if (is_not_point := features.geometry.count_coordinates() != 1).any():
            raise VectorError(
                f"{path} has features that are not single points ({format_list(features.index[is_not_point], 5)}). "
                "Areas can be estimated only from random points: draw some with `gee-lulc validation`."
            )
        return SamplePoints(path, features, read_stratum_areas(features))


@dataclass(frozen=True)
class ReferencePoints(SamplePoints):
    codes: np.ndarray  # each point's true class, in the map's codes
    absent_names: dict[int, str]  # by spare code: classes of the sampled map that the assessed map's legend lacks

    @classmethod
    def from_path(cls, path: Path, class_field: str | None, class_map: ClassRaster) -> "ReferencePoints":
        """Read labelled points from `path`, and convert the labels in `class_field` to the codes of `class_map`."""
        points = cls.read_points(path)
        labels = read_labels(points.features, class_field or "class", path)
        codes, absent_names = _resolve_labels(labels, path, class_map, points.stratum_areas)
        return cls(path, points.features, points.stratum_areas, codes, absent_names)


def read_labels(features: gpd.GeoDataFrame, field: str, path: Path) -> list[Label]:
    """Return each point's label in `field`. Raises `VectorError` if any is empty."""
    field = find_field(features, field, path, "--class-field")
    labels = list(map(normalise_label, features[field]))
    if unlabelled_ids := [feature_id for feature_id, label in enumerate(labels, 1) if label is None]:
        raise VectorError(
            f"{path} has {format_count(len(unlabelled_ids), 'unlabelled point')} of {len(labels):,}: the field "
            f"{field!r} is empty in feature {format_list(unlabelled_ids, 8)}. Fill in a class for "
            "each. Delete a point only if you never looked at it, "
            "since omitting difficult points overestimates accuracy."
        )
    return [label for label in labels if label is not None]


def _resolve_labels(
    labels: list[Label], path: Path, class_map: ClassRaster, stratum_areas: np.ndarray | None
) -> tuple[np.ndarray, dict[int, str]]:
    """Return each label's code on `class_map`, and the names of the spare codes given to classes that it lacks."""
    map_names = {entry.code: entry.name for entry in class_map.area_table.legend} | class_map.names
    sampled_names = {entry.code: entry.name for entry in read_sampled_legend(path) or ()}
    codes_by_name = _group_codes_by_name(map_names)
    sampled_codes_by_name = _group_codes_by_name(sampled_names)
    distinct_labels = list(dict.fromkeys(labels))
    reserved_codes = {*map_names, *sampled_names, *distinct_labels, class_map.band.header.nodata}
    spare_codes = (code for code in count(1) if code not in reserved_codes)
    absent_codes: dict[str, int] = defaultdict(lambda: next(spare_codes))

    def find_named_code(name: str) -> int:
        if len(codes := codes_by_name[get_label_key(name)]) > 1:
            raise VectorError(
                f"{path} has the label {name!r}, which {class_map.path} gives to the codes {format_list(codes)}. "
                "Label the points by code, or give the map's classes distinct names."
            )
        return codes[0]

    def translate_sampled_code(code: int) -> int:
        name, current_name = sampled_names[code], map_names.get(code)
        if name == str(code) or not class_map.has_names or get_label_key(name) == get_label_key(current_name or ""):
            return code
        if get_label_key(name) in codes_by_name:
            return find_named_code(name)
        if current_name is None or get_label_key(current_name) in sampled_codes_by_name:
            return absent_codes[name]
        if current_name == str(code) or _is_sampled_stratum(class_map, code, stratum_areas):  # renamed only
            return code
        raise VectorError(
            f"{path} was drawn from a map in which code {code} is {name!r}, but {class_map.path} has no such class, "
            f"and its code {code} is {current_name!r}. If they are one class, use the new name in the labels and in "
            f"{METADATA_MEMBER}.classes in the points file. If not, label those points with a spare code."
        )

    def resolve_label(label: Label) -> int | None:
        if isinstance(label, str):
            if get_label_key(label) in codes_by_name:
                return find_named_code(label)
            sampled_codes = sampled_codes_by_name.get(get_label_key(label))
            if not sampled_codes and get_label_key(label) == get_label_key(OTHER_CLASS_NAME):
                return absent_codes[OTHER_CLASS_NAME if "other" in codes_by_name else "Other"]
            return translate_sampled_code(sampled_codes[0]) if sampled_codes else None
        if label in sampled_names:
            return translate_sampled_code(label)
        # `label` was a spare code in the sample, but `class_map` assigns it to one of the sampled classes.
        if get_label_key(map_names.get(label, "")) in sampled_codes_by_name:
            return absent_codes[f"{label} (a spare code in the sample)"]
        # A spare code may be a class that the map misses. An unknown name is more often a typing error.
        return label if 0 <= label <= MAX_CODE else None

    resolved = {label: resolve_label(label) for label in distinct_labels}
    unknown = [label for label, code in resolved.items() if code is None]
    absent = [label for label, code in resolved.items() if code not in map_names]
    if unknown or len(absent) == len(resolved) or len(absent) + len(class_map.area_table.legend) > MAX_CLASSES:
        raise _make_unknown_label_error(unknown or absent, labels, path, class_map, map_names)
    return np.array([resolved[label] for label in labels], int), {code: name for name, code in absent_codes.items()}


def _group_codes_by_name(names: dict[int, str]) -> dict[Label, list[int]]:
    codes_by_name: dict[Label, list[int]] = {}
    for code, name in names.items():
        codes_by_name.setdefault(get_label_key(name), []).append(code)
    return codes_by_name


def _is_sampled_stratum(class_map: ClassRaster, code: int, stratum_areas: np.ndarray | None) -> bool:
    """Return whether `code` covers the same area as one of the sample's strata."""
    area_table = class_map.area_table
    hectares = area_table.hectares[area_table.legend.codes == code]
    return stratum_areas is not None and bool(is_same_area(stratum_areas[:, None], hectares).any())


def _make_unknown_label_error(
    unknown: list[Label], labels: list[Label], path: Path, class_map: ClassRaster, map_names: dict[int, str]
) -> VectorError:
    unknown_set = set(unknown)
    features = format_list((feature_id for feature_id, label in enumerate(labels, 1) if label in unknown_set), 8)
    legend = format_list((f"{code} {name}" if class_map.has_names else code for code, name in map_names.items()), 30)
    hint = "Use the map's names or codes" if class_map.has_names else "Use the map's codes"
    if _DECIMAL_PATTERN.fullmatch(str(unknown[0])):
        hint = f"A class code is a whole number, and {unknown[0]} is not. {hint}"
    elif isinstance(unknown[0], str) and class_map.has_names:
        hint = f"Did you mean {find_closest_match(unknown[0], map_names.values())!r}? {hint}"
    return VectorError(
        f"{path} has classes that are not in the legend of {class_map.path}: {format_list(map(repr, unknown))}, in "
        f"feature {features}. The map has {legend}. {hint}, and a spare code for a class that the map lacks."
    )
