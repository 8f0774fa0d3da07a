"""Read a project's AOI, training polygons and test polygons."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import shapely

from .._utils.urls import redact_secrets
from ..config.model import ModelSettings
from ..config.project import Project
from ..core.samples import SampleTable
from ..errors import ProjectError, VectorError
from ..features.feature_set import FeatureSet
from ..geo.aoi import Aoi, make_aoi_from_box, unwrap_longitudes, validate_aoi_size
from ..geo.grid import LONLAT, Grid, parse_crs
from ..labels.independent_set import IndependentSampler, build_test_polygons
from ..labels.sampling import Sampler
from ..labels.splitting import Split, split_samples
from ..labels.training_polygons import TrainingPolygons, build_training_polygons

if TYPE_CHECKING:
    import geopandas as gpd


def read_aoi(project: Project) -> Aoi | None:
    if project.aoi is None:
        return None
    aoi = _read_aoi_file(project, project.aoi) if isinstance(project.aoi, str) else make_aoi_from_box(*project.aoi)
    validate_aoi_size(aoi, project.compute.max_area_km2)
    return aoi


def read_polygons(project: Project) -> TrainingPolygons:
    files = {Path(source): read_source(project, source) for source in list_polygon_sources(project)}
    correction_classes = [entry.class_name for entry in project.corrections if entry.class_name]
    return build_training_polygons(
        files, project.training, project.classes, project.output_directory, correction_classes
    )


def read_test_polygons(project: Project, polygons: TrainingPolygons) -> TrainingPolygons | None:
    """Return `training.test_polygons` with the legend of `polygons`, or None if the key is not set."""
    if not project.training.test_polygons:
        return None
    sources = _expand_sources(project, "test_polygons", "Correct the path, or remove the key.")
    files = {Path(source): read_source(project, source) for source in sources}
    return build_test_polygons(files, project.training, project.classes, polygons)


def make_test_sampler(
    project: Project, test_polygons: TrainingPolygons | None, sampler: Sampler, aoi: Aoi | None
) -> IndependentSampler | None:
    return IndependentSampler(test_polygons, sampler, aoi, project.seed) if test_polygons else None


def make_sampler(project: Project, polygons: TrainingPolygons, grid: Grid, aoi: Aoi | None) -> Sampler:
    return Sampler(polygons, grid, aoi, project.training.points_per_class, project.seed)


def get_sampling_inputs(project: Project, polygons: TrainingPolygons) -> object:
    """Return what determines the samples and their split, besides the composite."""
    return (
        project.seed,
        project.training.model_dump(exclude={"polygons", "test_polygons", "class_field", "period"}),
        polygons.get_sampling_inputs(),
    )


def make_split(project: Project, samples: SampleTable, grid: Grid, models: Sequence[ModelSettings]) -> Split:
    """Return one split that is valid for all of `models`. Chip models are costly, and use the first rotation alone."""
    radii = (
        project.chips.size // 2 if model.is_chip_model else FeatureSet((), model.feature_kinds).radius
        for model in models
    )
    rotations = 1 if any(model.is_chip_model for model in models) else None
    return split_samples(samples, project.training, grid.pixel_metres, project.seed, max(radii), rotations)


def _read_aoi_file(project: Project, name: str) -> Aoi:
    from ..io.vector import split_valid_parts  # pandas is slow to import, and a box does not need it

    layers = list(read_source(project, name).values())
    crs = layers[0].crs.to_wkt() if layers else LONLAT
    geometry_series = [layer.geometry.to_crs(crs) for layer in layers]
    if parse_crs(crs).is_geographic:
        geometry_series = [series.apply(lambda shape: shape and unwrap_longitudes(shape)) for series in geometry_series]
    polygons = [polygon for series in geometry_series for polygon in split_valid_parts(series) if polygon.area > 0]
    if not polygons:
        raise VectorError(f"{project.resolve_path(name)} has no polygon to use as the aoi. Draw the area as a polygon.")
    shape = shapely.union_all(polygons)
    return Aoi(
        shapely.union_all(shapely.get_parts(unwrap_longitudes(shape))) if parse_crs(crs).is_geographic else shape, crs
    )


def read_source(project: Project, name: str) -> dict[str, "gpd.GeoDataFrame"]:
    """Return the layers of the vector file or Earth Engine asset `name`, by layer name."""
    from ..io.vector import WORKBOOK_SUFFIXES, MissingCoordinatesError, read_layers, validate_layer_crs

    if not project.is_asset(name):
        try:
            return read_layers(project.resolve_path(name))
        except MissingCoordinatesError:
            # A directory of polygons may also hold an unrelated workbook, such as a list of classes.
            configured_names = project.aoi, *project.training.polygons, *project.training.test_polygons
            if name in configured_names or not name.lower().endswith(WORKBOOK_SUFFIXES):
                raise
            return {}
    from ..engines.earthengine.table_assets import read_asset

    table = read_asset(project, name)
    return {Path(name).name: validate_layer_crs(table, Path(name))} if len(table) else {}


def list_polygon_sources(project: Project) -> list[str]:
    """Return the files and assets in `training.polygons`, with each directory expanded to its vector files."""
    if not project.training.polygons:
        raise ProjectError(
            "training.polygons is missing. Give a file of labelled polygons, "
            "or make one with `gee-lulc labels starter`."
        )
    hint = "Draw polygons with `gee-lulc digitise`, or make some with `gee-lulc labels starter`."
    return _expand_sources(project, "polygons", hint)


def _expand_sources(project: Project, key: str, missing_file_hint: str) -> list[str]:
    """Return the files and assets in the setting `training.<key>`."""
    from ..io.vector import SUFFIXES

    sources = []
    for name in getattr(project.training, key):
        path = project.resolve_path(name)
        if not path.exists() and not project.is_asset(name):
            raise VectorError(
                f"training.{key}: {redact_secrets(str(path))}: no such file. Paths are relative to the project "
                f"file. {missing_file_hint}"
            )
        children = [child for child in sorted(path.glob("[!.]*")) if not child.name.startswith("~$")]  # Excel lock file
        sources += [str(child) for child in children if child.suffix.lower() in SUFFIXES] or [name]
    return list(dict.fromkeys(sources))
