"""Find the legend for labelling validation points: that of the map from which they were sampled."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._utils.formatting import format_list
from ..analysis.class_raster import ClassRaster, read_class_names
from ..analysis.sample_metadata import (
    METADATA_MEMBER,
    is_same_area,
    read_sample_metadata,
    read_sampled_legend,
    read_stratum_areas,
)
from ..analysis.vector_input import read_features
from ..config.project import Project
from ..core.legend import Legend
from ..errors import LulcError, VectorError
from .label_snapshot import LabelSnapshot


@dataclass(frozen=True)
class PointLegend:
    legend: Legend
    source: str  # the origin of `legend`, displayed in the panel
    map_path: Path | None = None
    is_inferred: bool = False  # the points file does not confirm `legend`

    def find_unused_code(self) -> int:
        """Return a code that `assess` counts as a class that the map lacks. A map can name codes that have no pixel."""
        codes = [map_class.code for map_class in self.legend]
        if self.map_path:
            with suppress(LulcError):  # a recorded legend does not need a readable map
                codes += read_class_names(self.map_path)
        return max(codes, default=0) + 1


def find_point_legend(points_path: Path, project: Project, working_directory: Path) -> PointLegend:
    """Use the project's classes only if `points_path` records neither a legend nor a map."""
    map_name = str(read_sample_metadata(points_path).get("map") or "")
    project_map = project.output_directory.resolve() / "classification.tif"
    directories = [*points_path.resolve().parents, project.resolve_path("."), working_directory]
    paths = [(directory / map_name).resolve() for directory in directories] if map_name else []
    candidates = [path for path in dict.fromkeys(paths) if path.is_file()]
    if legend := read_sampled_legend(points_path):
        return PointLegend(legend, f"the sampled map, as {points_path.name} records them", next(iter(candidates), None))
    if not map_name:
        source = f"the project, because {points_path.name} names no map"
        if project_map.is_file():
            return PointLegend(ClassRaster(project_map).area_table.legend, source, project_map, is_inferred=True)
        return PointLegend(LabelSnapshot(project).legend, source, is_inferred=True)

    # Relative paths are ambiguous and projects move, so the stratum areas identify the map. `project_map` is last.
    stratum_areas = read_stratum_areas(read_features(points_path))
    for path in [*(path for path in candidates if path != project_map), project_map]:
        if stratum_areas is not None and path.is_file():
            area_table = ClassRaster(path).area_table
            if is_same_area(stratum_areas[:, None], area_table.hectares).any(axis=1).all():
                if path in candidates:
                    return PointLegend(area_table.legend, str(path), path)
                source = f"{path}, which has the class areas that {points_path.name} records for {map_name}"
                return PointLegend(area_table.legend, source, path, is_inferred=True)
    if len(candidates) == 1:
        source = f"{candidates[0]}, whose class areas differ from those that {points_path.name} records"
        return PointLegend(ClassRaster(candidates[0]).area_table.legend, source, candidates[0], is_inferred=True)
    cause = f"could be any of {format_list(candidates)}" if candidates else "was not found"
    raise VectorError(
        f"{points_path} was sampled from the map {map_name}, which {cause}, so its classes are unknown. Run from the "
        f"directory in which `gee-lulc validation` ran, or set {METADATA_MEMBER}.map in that file to the map's path."
    )
