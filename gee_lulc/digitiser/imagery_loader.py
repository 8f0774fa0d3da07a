"""Keep the open imagery consistent with the project and with `composite.tif`, which other processes replace."""

from contextlib import suppress
from pathlib import Path

from .._utils.hashing import compute_cache_key
from ..config.project import Project
from ..engines import open_engine
from ..errors import ImageryError, LulcError, OutputError, ProjectError
from ..io.workspace import Workspace
from ..workflows import mapping
from ..workflows.project_inputs import read_aoi
from .composite_view import Imagery, needs_aoi
from .file_editors import get_file_state


class ImageryLoader:
    def __init__(self) -> None:
        self.error: LulcError | None = None  # why the composite of the project's settings could not be made
        self._settings_key = ""
        self._file_state: object = None
        self.awaits_lock = False

    def load_initial_imagery(self, project: Project) -> Imagery | None:
        """Call `load_imagery`, and raise `error` unless there is imagery to display or a new AOI could resolve it."""
        imagery = self.load_imagery(project)
        if self.has_area_error(project):
            # Raises for a missing source, which no AOI resolves.
            open_engine(project, read_aoi(project)).list_input_files()
        elif self.error and not (imagery and isinstance(self.error, OutputError)):
            raise self.error
        return imagery

    def load_required_imagery(self, project: Project) -> Imagery:
        if imagery := self.load_initial_imagery(project):
            return imagery
        raise self.error or ProjectError("aoi is not set, so there is no imagery. Set it in the project file.")

    def load_imagery(self, project: Project) -> Imagery | None:
        """Build the composite if `needs_composite`, then open the one in the output directory, if any.

        A composite that another process replaced is not rebuilt: two digitisers would overwrite each other's
        indefinitely.
        """
        if self.needs_composite(project):
            self._settings_key, self.error, self.awaits_lock = _compute_settings_key(project), None, False
            try:
                if not needs_aoi(project):
                    mapping.build_composite(project)
            except LulcError as error:
                self.error = error
                self.awaits_lock = isinstance(error, OutputError) and not _can_lock(project.output_directory)
        return self.open_imagery(project)

    def open_imagery(self, project: Project) -> Imagery | None:
        self._file_state = _get_composite_state(project)
        if not needs_aoi(project):
            try:
                return Imagery(project.output_directory, read_aoi(project))
            except LulcError as error:
                self.error = self.error or error
        return None

    def has_area_error(self, project: Project) -> bool:
        return isinstance(self.error, ImageryError) and project.aoi is not None

    def needs_composite(self, project: Project) -> bool:
        if _compute_settings_key(project) != self._settings_key:
            return True
        return self.awaits_lock and _can_lock(project.output_directory)

    def is_file_changed(self, project: Project) -> bool:
        return _get_composite_state(project) != self._file_state

    def is_outdated(self, project: Project) -> bool:
        return self.is_file_changed(project) or self.needs_composite(project)


def _compute_settings_key(project: Project) -> str:
    return compute_cache_key(project.model_dump(include={"aoi", "engine", "imagery", "layers", "output"}))


def _get_composite_state(project: Project) -> object:
    """Return the state of the rasters and of the run record, which are not replaced at the same instant."""
    output_directory = project.output_directory
    paths = [output_directory / "composite.tif", *sorted(output_directory.glob("layers/*.tif"))]
    record = Workspace(output_directory).record
    return list(map(get_file_state, paths)), record.get("composite_key"), record.get("layers")


def _can_lock(output_directory: Path) -> bool:
    with suppress(OutputError), Workspace.lock_directory(output_directory):
        return True
    return False
