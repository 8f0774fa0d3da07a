"""Read a project's `[[corrections]]`, and match their labels to its classes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely

from .._utils.formatting import find_closest_match, format_list
from .._utils.hashing import get_file_state
from .._utils.urls import is_url
from ..config.deliverables import CorrectionSettings
from ..config.project import Project
from ..core.legend import Label, Legend, get_label_key, get_name_key, normalise_label
from ..errors import ProjectError, VectorError
from ..geo.aoi import Aoi
from ..geo.grid import Grid
from ..labels.code_registry import build_project_legend
from ..labels.training_polygons import TrainingPolygons, read_labelled_shapes
from .project_inputs import read_source

if TYPE_CHECKING:
    from ..analysis.corrections import Correction, Corrections

_NO_DATA_LABELS = ("nodata", "no data")
_CLASS_COLUMN = "class"


@dataclass(frozen=True)
class _CorrectionSource:
    name: str
    labels: list[Label]  # of each shape, or of each class of a raster
    cache_inputs: object
    create: Callable[[np.ndarray, Grid], "Correction"]  # from the legend index of each label
    notes: list[str] = field(default_factory=list)


class CorrectionInputs:
    def __init__(self, project: Project, polygons: TrainingPolygons) -> None:
        self._sources = [_read_correction(project, settings, polygons) for settings in project.corrections]
        self.notes = [f"Correction {source.name}: {note}" for source in self._sources for note in source.notes]
        self.legend, self._model_legend = polygons.legend, polygons.legend
        self._indices: dict[Label, int] = {}
        labels = dict.fromkeys(label for source in self._sources for label in source.labels)
        if labels := {label: None for label in labels if get_label_key(label) not in _NO_DATA_LABELS}:
            self._match_labels(project, polygons, list(labels))

    def get_cache_inputs(self) -> object:
        classes = [(entry.code, entry.name) for entry in self.legend]  # a first run may still change the colours
        return classes, self.notes, [(source.name, source.labels, source.cache_inputs) for source in self._sources]

    def list_class_names(self) -> list[list[str]]:
        """Return the classes that each correction assigns."""
        names = {label: self.legend[index].name for label, index in self._indices.items()}
        return [list(dict.fromkeys(names.get(label, "no data") for label in source.labels)) for source in self._sources]

    def reproject_to_grid(self, grid: Grid, aoi: Aoi | None) -> "Corrections | None":
        if not self._sources:
            return None
        from ..analysis.corrections import NO_DATA, Corrections

        items = [
            source.create(np.array([self._indices.get(label, NO_DATA) for label in source.labels], np.uint8), grid)
            for source in self._sources
        ]
        return Corrections(self.legend, np.searchsorted(self.legend.codes, self._model_legend.codes), items, aoi)

    def _match_labels(self, project: Project, polygons: TrainingPolygons, labels: list[Label]) -> None:
        """Extend `legend` by the labels that are in `[[classes]]` but not among the polygons."""
        known = _index_classes(polygons.legend)
        new_labels = [label for label in labels if get_label_key(label) not in known]
        declared = {
            str(item) for entry in project.classes if entry.name for item in (entry.name, entry.code, *entry.merge)
        }
        for label in new_labels:
            if get_name_key(str(label)) not in map(get_name_key, declared):
                source = next(item for item in self._sources if label in item.labels)
                names = [entry.name for entry in polygons.legend]
                raise ProjectError(
                    f"corrections: {source.name} has the class {label!r}, which the map lacks. Did you mean "
                    f"{find_closest_match(str(label), names)!r}? Give the correction a class ({format_list(names)} "
                    'or "nodata") or a class_field, or add a new class to [[classes]].'
                )
        # The polygons' labels come first, so that their classes keep the codes and the colours of the model.
        self.legend, indices = build_project_legend(
            project.classes, project.output_directory, [*polygons.labels, *new_labels], polygons.code_names
        )
        self._indices = dict(zip(new_labels, indices[len(polygons.labels) :].tolist(), strict=True))
        for label in labels:
            if label not in self._indices:
                self._indices[label] = int(np.searchsorted(self.legend.codes, known[get_label_key(label)]))


def _index_classes(legend: Legend) -> dict[Label, int]:
    """Return the code of each class of the map, by its code and by its name."""
    return {key: entry.code for entry in legend for key in (entry.code, get_name_key(entry.name))}


def _read_correction(project: Project, settings: CorrectionSettings, polygons: TrainingPolygons) -> _CorrectionSource:
    from ..io.vector import SUFFIXES  # pandas is slow to import

    path, label = project.resolve_path(settings.source), normalise_label(settings.class_name)
    if is_url(settings.source) or not (path.exists() or project.is_asset(settings.source)):
        raise VectorError(
            f"corrections: {path.name}: no such file in {path.parent}. Correct the path, or remove the correction."
        )
    is_raster = path.is_file() and path.suffix.lower() not in SUFFIXES
    return _read_raster(path, label) if is_raster else _read_vector(project, settings, label, polygons)


def _read_vector(
    project: Project, settings: CorrectionSettings, label: Label | None, polygons: TrainingPolygons
) -> _CorrectionSource:
    from ..analysis.corrections import VectorCorrection

    path, layers = Path(settings.source), read_source(project, settings.source)
    if not layers:  # nothing has been drawn yet
        return _CorrectionSource(
            path.name, [], None, lambda indices, _: VectorCorrection(path.name, shapely.STRtree([]), indices)
        )
    class_field = settings.class_field
    if label is not None:
        class_field = _CLASS_COLUMN
        layers = {
            name: layer[[layer.geometry.name]].assign(**{class_field: str(label)}) for name, layer in layers.items()
        }
    content = read_labelled_shapes({path: layers}, class_field, project.classes, polygons.code_names)
    # A file's own codes may differ from the map's, so names decide.
    labels = [
        content.code_names.get(item, item) if isinstance(item, int) and label is None else item
        for item in content.labels
    ]
    notes = content.notes + [f"{entry['polygon']} is not used, as {entry['reason']}." for entry in content.unused[:10]]

    def create_correction(indices: np.ndarray, grid: Grid) -> "Correction":
        shapes = grid.reproject_geometry(content.shapes, content.crs)
        is_finite = np.isfinite(shapely.bounds(shapes)).all(axis=1)
        return VectorCorrection(path.name, shapely.STRtree(shapes[is_finite]), indices[is_finite])

    cache_inputs = shapely.to_wkb(content.shapes, hex=True).tolist(), content.crs
    return _CorrectionSource(path.name, labels, cache_inputs, create_correction, notes)


def _read_raster(path: Path, label: Label | None) -> _CorrectionSource:
    from ..analysis.class_raster import ClassRaster, RasterBand
    from ..analysis.corrections import ClassRasterCorrection, MaskCorrection

    if label is not None:
        band = RasterBand.from_path(path)
        return _CorrectionSource(
            path.name,
            [label],
            get_file_state(path),
            lambda indices, _: MaskCorrection(path.name, band, int(indices[0])),
        )
    raster = ClassRaster(path)
    if not raster.has_names and raster.area_table.legend.codes.max() <= 1:
        raise ProjectError(f'corrections: {path.name} is a mask. Give the correction a class, or class = "nodata".')
    labels = [normalise_label(entry.name) or entry.code for entry in raster.area_table.legend]
    return _CorrectionSource(
        path.name, labels, get_file_state(path), lambda indices, _: ClassRasterCorrection(path.name, raster, indices)
    )
