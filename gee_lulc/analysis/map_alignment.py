"""Align two maps to a common grid and a common legend."""

from dataclasses import dataclass, replace

import numpy as np

from .._utils.formatting import format_list
from ..core.legend import Label, Legend, MapClass, get_label_key
from ..core.limits import MAX_CLASSES
from ..errors import ImageryError
from ..geo.grid import Grid
from ..labels.legend_builder import build_legend
from .class_raster import ClassRaster, make_no_overlap_error


@dataclass(frozen=True)
class ClassMatch:
    """The union of two maps' classes, coded by index, and the index in `legend` of each class of each map."""

    legend: Legend
    before_indices: np.ndarray
    after_indices: np.ndarray
    warnings: list[str]


def compute_common_grid(before: ClassRaster, after: ClassRaster) -> Grid:
    """Return the finer map's grid, cropped to the overlap. `before` is used if the pixel areas are within 10%."""
    pixel_areas = [
        class_map.area_table.hectares.sum() / class_map.area_table.pixels.sum() for class_map in (before, after)
    ]
    finer_map, coarser_map = (after, before) if pixel_areas[1] < 0.9 * pixel_areas[0] else (before, after)
    overlap = coarser_map.band.extent.to_grid_crs(finer_map.grid).intersection(finer_map.grid.footprint)
    if not overlap.area:
        raise make_no_overlap_error(before.band, after.band)
    return finer_map.grid.cover_geometry(overlap)


def match_classes(before: ClassRaster, after: ClassRaster) -> ClassMatch:
    """Match classes by name, since two runs may code them differently, or by code if either map has no names."""
    maps = (before, after)
    unnamed_paths = [class_map.path for class_map in maps if not class_map.has_names]

    def get_class_key(code: int, name: str) -> Label:
        return code if unnamed_paths else get_label_key(name)

    keys = [[get_class_key(entry.code, entry.name) for entry in class_map.area_table.legend] for class_map in maps]
    declared_keys = [
        {*map_keys, *(get_class_key(*pair) for pair in class_map.names.items())}
        for class_map, map_keys in zip(maps, keys, strict=True)
    ]
    classes_by_key: dict[Label, MapClass] = {}
    for class_map in sorted(maps, key=lambda class_map: class_map.path in unnamed_paths):
        for entry in class_map.area_table.legend:
            first = classes_by_key.setdefault(key := get_class_key(entry.code, entry.name), entry)
            classes_by_key[key] = replace(first, group=first.group or entry.group)
    if not declared_keys[0] & declared_keys[1] or len(classes_by_key) > MAX_CLASSES:
        legends = [
            f"{class_map.path} has {format_list(entry.name for entry in class_map.area_table.legend)}"
            for class_map in maps
        ]
        raise ImageryError(
            f"The legends do not match: {legends[0]}, and {legends[1]}. Give the classes the same "
            f"{'codes' if unnamed_paths else 'names'} in both maps; for a run, under [[classes]] in its project file."
        )

    warnings = [
        warning for class_map in maps for warning in class_map.list_nodata_warnings(class_map.area_table.legend.codes)
    ]
    for class_map, map_keys, opposite_keys in zip(maps, keys, reversed(declared_keys), strict=True):
        if unmatched_names := [classes_by_key[key].name for key in dict.fromkeys(map_keys) if key not in opposite_keys]:
            warnings.append(
                f"Only {class_map.path} has {format_list(unmatched_names)}, so all of that counts as change. If the "
                "legends differ only in wording, give the classes the same names."
            )
    if unnamed_paths:
        warnings.append(f"Classes are matched by code, as there are no class names in {format_list(unnamed_paths)}.")
    indices_by_key = {class_key: index for index, class_key in enumerate(classes_by_key)}
    return ClassMatch(
        _build_joint_legend(list(classes_by_key.values())),
        np.array([indices_by_key[class_key] for class_key in keys[0]]),
        np.array([indices_by_key[class_key] for class_key in keys[1]]),
        warnings,
    )


def _build_joint_legend(classes: list[MapClass]) -> Legend:
    """Return `classes` coded by index, with the maps' colours, or with default colours if any two are equal."""
    if len({entry.colour for entry in classes}) < len(classes):
        defaults = build_legend(range(len(classes)), [], dict(enumerate(entry.name for entry in classes)))[0]
        classes = [replace(entry, colour=default.colour) for entry, default in zip(classes, defaults, strict=True)]
    return Legend(tuple(replace(entry, code=index) for index, entry in enumerate(classes)))
