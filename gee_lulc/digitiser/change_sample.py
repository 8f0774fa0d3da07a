"""Open the validation points of a change map, with its classes and the composites of its two dates."""

from dataclasses import dataclass
from pathlib import Path

from ..analysis.change_map import ChangeMap
from ..analysis.class_raster import ClassRaster
from ..analysis.sample_metadata import DATE_FIELDS, METADATA_MEMBER, read_change_target, read_sample_metadata
from ..errors import VectorError
from .composite_view import Imagery
from .validation_points import ValidationPoints


def is_change_sample(points_path: str | Path) -> bool:
    return Path(points_path).is_file() and read_change_target(Path(points_path)) is not None


@dataclass(frozen=True)
class ChangeSample:
    points: ValidationPoints
    change_map: ChangeMap
    date_names: list[str]
    imagery: list[Imagery]

    @classmethod
    def from_path(cls, path: Path) -> "ChangeSample":
        points = ValidationPoints(path, DATE_FIELDS)
        map_path = (path.resolve().parent / str(read_sample_metadata(path).get("map"))).resolve()
        if not map_path.is_file():
            raise VectorError(
                f"{path} was sampled from {map_path}, which was not found, so the imagery of its dates is unknown. "
                f"Set {METADATA_MEMBER}.map in that file to the path of change.tif, relative to the file."
            )
        change_map, imagery = ChangeMap(ClassRaster(map_path)), []
        dates = change_map.list_dates()
        for date in dates:
            if date.composite_path is None:
                raise VectorError(
                    f"{map_path} has no composite of the date {date.name!r} to display. Run `gee-lulc change` on two "
                    f"runs' classification.tif, each beside its composite.tif, or fill in the fields "
                    f"{' and '.join(DATE_FIELDS)} of {path.name} in QGIS."
                )
            imagery.append(Imagery(date.composite_path.parent))
        return cls(points, change_map, [date.name for date in dates], imagery)
