"""The project file: its settings, their defaults and their validation."""

import os
import re
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from .._utils.formatting import format_list
from ..core.limits import MAX_CLASSES
from ..errors import ProjectError, name_period_errors
from .deliverables import MAX_CORRECTIONS, CorrectionSettings, OutputSettings
from .fields import (
    CaseInsensitive,
    Section,
    format_validation_error,
    validate_unique_names,
)
from .imagery import MAX_PERIODS, ImagerySettings, PeriodSettings
from .labels import ClassSettings, TrainingSettings
from .layers import MAX_LAYERS, LayerSettings
from .model import ChipSettings, ModelSettings
from .objects import store_vector_object

if TYPE_CHECKING:
    from ..geo.grid import Grid


class SeriesSettings(Section):
    zones: Annotated[str | None, BeforeValidator(store_vector_object)] = None
    zone_field: str | None = None
    keep_flicker: bool = False


class EarthEngineSettings(Section):
    project: str | None = None
    service_account_key: str | None = None
    download_composite: bool = False
    cloud_score_threshold: float = Field(0.6, ge=0, le=1)
    requests: int = Field(16, ge=1, le=40)


class ComputeSettings(Section):
    workers: int | None = Field(None, ge=1, le=512)
    scheduler: str | None = None
    tile_size: int = Field(2048, ge=16, le=4096)
    max_area_km2: float = Field(100_000, gt=0)

    @property
    def thread_count(self) -> int:
        cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.workers or cpu_count or 1


class Project(Section):
    """The settings of one map. `Project.load(path)` reads them from a project file.

    Args:
        **settings: The keys of the project file (docs/project-file.md), with a dict for each section.
            Relative paths are resolved against the working directory at the time of construction.

    Raises:
        ProjectError: If a key is unknown or a value is invalid.
    """

    name: str | None = None
    aoi: str | tuple[float, float, float, float] | None = None
    output: str = Field("output", min_length=1)
    engine: Annotated[Literal["local", "earthengine"], CaseInsensitive] = "local"
    seed: int = Field(0, ge=0, lt=2**31)
    imagery: ImagerySettings = Field(default_factory=ImagerySettings)
    layers: list[LayerSettings] = Field([], max_length=MAX_LAYERS)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    chips: ChipSettings = Field(default_factory=ChipSettings)
    classes: list[ClassSettings] = Field([], max_length=MAX_CLASSES)
    corrections: list[CorrectionSettings] = Field([], max_length=MAX_CORRECTIONS)
    outputs: OutputSettings = Field(default_factory=OutputSettings)
    periods: list[PeriodSettings] = Field([], max_length=MAX_PERIODS)
    series: SeriesSettings = Field(default_factory=SeriesSettings)
    earthengine: EarthEngineSettings = Field(default_factory=EarthEngineSettings)
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    _base_directory: Path = PrivateAttr(default_factory=Path.cwd)
    _is_preview: bool = PrivateAttr(False)
    _grid: "Grid | None" = PrivateAttr(None)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ProjectError(
                "\n".join(
                    format_validation_error(detail)
                    for detail in error.errors()
                    if detail["type"] != "default_factory_not_called"
                )
            ) from None

    @field_validator("aoi", "output", mode="before")
    @classmethod
    def _validate_path_or_bounds(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and (len(value) != 4 or any(isinstance(item, str) for item in value)):
            raise ValueError("give one path, or for aoi four numbers: [west, south, east, north]")
        return store_vector_object(value)

    @field_validator("layers")
    @classmethod
    def _validate_layer_names(cls, layers: list[LayerSettings]) -> list[LayerSettings]:
        validate_unique_names([layer.name.casefold() for layer in layers], "layer")
        return layers

    @model_validator(mode="after")
    def _validate_periods(self) -> Self:
        names = [period.name for period in self.periods]
        validate_unique_names([name.casefold() for name in names], "period")
        if names and self.training.period not in (None, *names):
            raise ValueError(
                f"training.period: no period is named {self.training.period!r}; give one of {format_list(names, 40)}"
            )
        undefined = [
            period.name
            for period in self.periods
            if not period.overrides.keys() & {"source", "start", "end", "seasons"}
        ]
        if len(undefined) > 1:
            raise ValueError(
                f"periods: {format_list(undefined)} have the same imagery; give each its dates or its source"
            )
        for period in self.periods:
            if self.imagery.seasons and (period.start or period.end) and "seasons" not in period.overrides:
                raise ValueError(
                    f"periods: imagery.seasons would replace the dates of {period.name}; give it its own seasons"
                )
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str] = "lulc.toml") -> "Project":
        """Read and validate a project file.

        Args:
            path: A TOML file, or the directory that holds lulc.toml.

        Returns:
            The project, whose relative paths are resolved against the file's directory.

        Raises:
            ProjectError: If the file is missing, is not UTF-8 TOML, or has an unknown key or an invalid value.
        """
        path = Path(path) / "lulc.toml" if Path(path).is_dir() else Path(path)
        try:
            project = cls(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except FileNotFoundError:
            raise ProjectError(f"{path}: no such project file. Start one with `gee-lulc init DIR`.") from None
        except UnicodeDecodeError:
            raise ProjectError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise ProjectError(
                f"{path} is not valid TOML: {error}. Put text in straight quotes, write dates as YYYY-MM-DD, "
                "and use / in paths."
            ) from None
        except ProjectError as error:
            raise ProjectError(f"{path}: {error}") from None
        project._base_directory = path.absolute().parent
        return project

    @property
    def output_directory(self) -> Path:
        return self.resolve_path(self.output)

    @property
    def is_preview(self) -> bool:
        return self._is_preview

    def make_preview(self) -> "Project":
        """Return the settings of a coarse first map, in the subdirectory `preview` of the output directory."""
        preview = self.model_copy(deep=True)
        preview._is_preview = True
        preview.name, preview.output = f"{self.title} (preview)", str(self.output_directory / "preview")
        preview.layers = []
        if self.model.is_chip_model:  # a chip of coarse pixels would cover several classes
            preview.model = ModelSettings(kind="rf")
        if self.engine == "earthengine":  # the local engine derives it from the scenes
            preview.imagery.resolution = 4 * (
                self.imagery.resolution or (30 if self.imagery.sensor == "landsat" else 10)
            )
        return preview

    @property
    def ordered_periods(self) -> list[PeriodSettings]:
        """`periods` by start date, or as listed if one has none."""
        is_dated = all(period.start or period.seasons for period in self.periods)
        return sorted(self.periods, key=lambda period: period.periods[0].start) if is_dated else self.periods

    @property
    def training_period(self) -> PeriodSettings:
        """The period on whose imagery the polygons were drawn."""
        return next(
            (period for period in self.periods if period.name == self.training.period), self.ordered_periods[-1]
        )

    @property
    def grid(self) -> "Grid | None":
        """The grid of the series that this is a period of, or None if its own imagery determines the grid."""
        return self._grid

    def replace_model_kind(self, kind: str) -> ModelSettings:
        return Project(model=self.model.model_dump(exclude_unset=True, exclude_none=True) | {"kind": kind}).model

    def select_period(self, period: PeriodSettings, grid: "Grid | None" = None) -> "Project":
        """Return the settings of the map of `period`, in its subdirectory of the output directory."""
        with name_period_errors(period.name):
            imagery = Project(imagery=period.inherit_settings(self.imagery)).imagery
        selected = self.model_copy(
            update={
                "name": f"{self.title}, {period.name}",
                "output": str(self.output_directory / period.name),
                "imagery": imagery,
                "periods": [],
                "earthengine": self.earthengine.model_copy(update={"download_composite": True}),
            }
        )
        selected._grid = grid
        return selected

    @property
    def weights_source(self) -> str | None:
        """`model.weights` as a resolved path if it exists locally, or else as a Hugging Face repository name."""
        source = self.model.weights
        return str(self.resolve_path(source)) if source and self.resolve_path(source).exists() else source

    @property
    def title(self) -> str:
        """The map's title: `name`, or else the name of the output directory (of its parent, if `out` or `output`)."""
        output = self.output_directory
        return self.name or (output.parent.name if output.name in ("out", "output") else output.name)

    def is_asset(self, name: str) -> bool:
        """Return whether `name`, the source of an AOI or of polygons, is an Earth Engine asset id, not a path."""
        public_pattern = r"|[A-Z][\w-]*(/[\w-]+)+" if self.engine == "earthengine" else ""
        pattern = rf"(projects/[^/]+/assets|users/[^/]+)(/[\w-]+)+{public_pattern}"
        return re.fullmatch(pattern, name) is not None and not self.resolve_path(name).exists()

    def resolve_path(self, name: str) -> Path:
        """Return the normalised path for `name`, which may be relative to the project file's directory."""
        return Path(os.path.normpath(self._base_directory / Path(name.replace("\\", "/")).expanduser()))


ProjectLike = Project | str | os.PathLike[str]


def load_project(project: ProjectLike) -> Project:
    return project if isinstance(project, Project) else Project.load(project)


def as_project(project: ProjectLike) -> Project:
    """Return the settings of one map: for a series, those of its training period."""
    project = load_project(project)
    return project.select_period(project.training_period) if project.periods else project
