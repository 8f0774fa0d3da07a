"""Create a project directory: from the template with `init`, or with example data with `demo`."""

import json
import re
import shutil
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

from .._utils.files import translate_disk_errors, write_atomic_file, write_json
from .._utils.formatting import format_list
from ..config.project import Project
from ..config.project_template import PROJECT_TEMPLATE
from ..errors import OutputError, ProjectError
from ..reporting.results import Result
from .mapping import run_project
from .project_inputs import read_aoi

_DEMO_FILES = (
    "lulc.toml",
    "aois/eastern-shore.geojson",
    "training_polygons/eastern-shore.geojson",
    "imagery/eastern-shore/*",
)


@dataclass(frozen=True, repr=False)
class NewProject:
    path: Path
    area: str  # a description of the AOI

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return (
            f"{self.area}\nWrote {self.path}. Check its dates. Then, in its directory, get polygons with "
            "`gee-lulc digitise` or `gee-lulc labels starter --from worldcover`, and run `gee-lulc run`."
        )


def init_project(folder: str | Path, *, aoi: str | Path | None = None, place: str | None = None) -> NewProject:
    """Create a commented project file for the previous calendar year, and the project's subdirectories.

    Args:
        folder: The project directory, which is created if necessary.
        aoi: A vector file of the area, which is copied to `aois/`.
        place: A place name whose boundary is looked up in OpenStreetMap. Mutually exclusive with `aoi`.

    Returns:
        A path-like object for the new lulc.toml.

    Raises:
        LulcError: If both `aoi` and `place` are given, the area can't be used, or `folder` already has a lulc.toml
            or can't be written.
    """
    folder = Path(folder).absolute()
    if aoi and place:
        raise ProjectError("Give --aoi or --place, not both.")
    name = place.split(",")[0].strip() if place else folder.resolve().name
    slug = re.sub(r"\W+", "-", name.lower()).strip("-") or "area"
    with translate_disk_errors(folder), TemporaryDirectory() as temporary_directory:
        aoi_files, aoi_description = _prepare_aoi_files(Path(temporary_directory) / f"{slug}.geojson", aoi, place)
        aoi_line = (
            f"aoi = {_quote_toml_string(f'aois/{aoi_files[0].name}')}" if aoi_files else '# aoi = "aois/area.geojson"'
        )
        text = PROJECT_TEMPLATE.format(
            name=_quote_toml_string(name),
            slug=slug,
            year=date.today().year - 1,
            aoi=f"{aoi_line}   # any vector file, or [west, south, east, north]",
        )
        (Path(temporary_directory) / "lulc.toml").write_text(text, "utf-8")
        if (folder / "lulc.toml").exists():
            raise OutputError(f"{folder} already has a lulc.toml. Edit it, or choose another directory.")
        _copy_missing_files(
            {f"aois/{path.name}": path for path in aoi_files} | {"lulc.toml": Path(temporary_directory) / "lulc.toml"},
            folder,
        )
        for subdirectory in ("aois", "training_polygons", "maps"):
            (folder / subdirectory).mkdir(exist_ok=True)
    return NewProject(folder / "lulc.toml", aoi_description)


def run_demo(folder: str | Path = "demo") -> Result:
    """Write an example project with real imagery, and run it. No network access is needed.

    Args:
        folder: The project directory, which is created if necessary.

    Returns:
        The result of the run.

    Raises:
        LulcError: If `folder` has a different file with the name of a demo file, or can't be written.
    """
    package = Path(__file__).parents[1]
    source = package / "demo_project" if (package / "demo_project").is_dir() else package.parent  # a checkout
    files = {path.relative_to(source).as_posix(): path for pattern in _DEMO_FILES for path in source.glob(pattern)}
    with translate_disk_errors(Path(folder)):
        _copy_missing_files(files, Path(folder))
    return run_project(Path(folder) / "lulc.toml")


def _prepare_aoi_files(download_path: Path, aoi: str | Path | None, place: str | None) -> tuple[list[Path], str]:
    """Validate the AOI, and return its file and sidecars, and a description. `place` is saved to `download_path`."""
    match_note = ""
    if place:
        from ..io.geocoding import CREDIT, find_boundary

        boundary = find_boundary(place)
        write_json(download_path, {"type": "FeatureCollection", "features": [boundary]})
        aoi, match_note = download_path, f"Matched {boundary['properties']['name']} ({CREDIT}). "
    if aoi is None:
        return [], "No area is set yet: give `aoi` a value in the project file."
    try:
        area = read_aoi(Project(aoi=aoi))
    except ProjectError as error:
        raise ProjectError(f"{match_note}{error}") from None
    assert area
    path = Path(aoi)
    sidecars = [sibling for sibling in path.parent.iterdir() if sibling.stem == path.stem and sibling != path]
    return [
        path,
        *(sidecars if path.suffix.lower() == ".shp" else []),
    ], f"{match_note}The area is {area.km2:,.1f} km²: {area}."


def _copy_missing_files(files: dict[str, Path], directory: Path) -> None:
    """Copy `files` (sources by relative path) to `directory`. Raise `OutputError` if an existing file differs."""
    existing_names = [name for name in files if (directory / name).exists()]
    if conflicting_names := [
        name for name in existing_names if (directory / name).read_bytes() != files[name].read_bytes()
    ]:
        raise OutputError(
            f"{directory} already has its own {format_list(conflicting_names)}, which would be overwritten. "
            "Choose another directory; or, to run the existing project, use `gee-lulc run`."
        )
    for name in [name for name in files if name not in existing_names]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with write_atomic_file(directory / name) as temporary_path:
            shutil.copyfile(files[name], temporary_path)


def _quote_toml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # a JSON string is a TOML string too
