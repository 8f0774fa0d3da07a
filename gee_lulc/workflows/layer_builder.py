"""Build one layer of a project from its source, on either engine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from .._utils.hashing import get_file_state
from .._utils.urls import is_url, redact_secrets
from ..config.layers import LayerSettings
from ..config.objects import IMAGE_EXPRESSION_SUFFIX, is_stored_object
from ..config.project import Project
from ..core.bands import TEMPORAL, get_band_names
from ..errors import ImageryError, LulcError
from ..geo.aoi import Aoi
from ..io.raster_layer import RasterLayer
from ..sensors.registry import resolve_band_names
from ..sources.composite import Composite
from ..sources.discovery import find_scenes, resolve_catalogue_alias
from ..sources.file_dependencies import list_dependencies
from ..sources.layers import embeddings, radar, temperature, terrain, user_raster
from ..sources.layers.base import LayerPlan, LayerRequest
from ..sources.layers.rendering import LayerDescription, write_layer

_MIN_PERIOD = timedelta(days=90)  # around the dates of a single image or a short series
_ASSET_PATTERN = re.compile(r"(projects/[^/]+/assets|projects/[\w-]+|users/[^/]+|[A-Z][\w-]*)(/[\w-]+)+")


def open_layers(descriptions: list[LayerDescription], paths: list[Path], composite: Composite) -> list[RasterLayer]:
    """Return the layers, with a band renamed to `LAYER_BAND` if an earlier one has its name, in any spelling."""
    layers, used_names = [], set(resolve_band_names(composite.bands))
    for description, path in zip(descriptions, paths, strict=True):
        has_conflict = not used_names.isdisjoint(resolve_band_names(get_band_names(description.bands)))
        bands = tuple(
            replace(band, name=f"{band.layer}_{band.name}") if has_conflict else band for band in description.bands
        )
        used_names.update(resolve_band_names(get_band_names(bands)))
        layers.append(
            RasterLayer(
                composite.grid,
                bands,
                composite.temporal_encoding[1] if description.name == TEMPORAL else float("nan"),
                path,
            )
        )
    return layers


@dataclass(frozen=True)
class LayerBuilder:
    """Plans and writes one layer of a project."""

    project: Project
    settings: LayerSettings
    aoi: Aoi | None

    @property
    def location(self) -> str:
        settings, text = self.settings, self.settings.source
        if settings.is_named:
            default = embeddings.ROOT_URL if settings.source == "alphaearth" else "planetary-computer"
            text = resolve_catalogue_alias(settings.catalogue or default)
        path = self.project.resolve_path(text)
        return text if "://" in text or (_ASSET_PATTERN.fullmatch(text) and not path.exists()) else str(path)

    @property
    def uses_earthengine(self) -> bool:
        if self.settings.is_named:
            return self.project.engine == "earthengine" and not self.settings.catalogue
        return self.location.endswith(IMAGE_EXPRESSION_SUFFIX) or bool(_ASSET_PATTERN.fullmatch(self.location))

    def list_input_files(self) -> list[Path]:
        if is_url(self.location) or not (path := Path(self.location)).exists():
            return []
        if self.settings.is_named:  # a local catalogue
            return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
        return [path] if self.uses_earthengine else list_dependencies([self.location])

    def get_cache_inputs(self) -> Any:
        """Return what the layer reads, besides the grid and the imagery's dates. Makes no request."""
        file_states = list(map(get_file_state, self.list_input_files()))
        return self.settings.model_dump(), self.location, self.uses_earthengine, file_states

    def encode_settings(self) -> dict[str, Any]:
        """Return the settings that a saved model keeps: with no dates, so that they follow another image's."""
        settings, location = self.settings, redact_secrets(self.location) if is_url(self.location) else self.location
        record = settings.model_dump(include={"name", "source", "bands", "categorical"}, exclude_none=True)
        if settings.is_named:
            return record | ({"catalogue": location} if settings.catalogue else {})
        return record | {"source": "" if is_stored_object(location) else location}  # an object ends with the process

    def make_request(self, composite: Composite) -> LayerRequest:
        grid, settings = composite.grid, self.settings
        dates = (
            (settings.start, settings.end) if settings.start and settings.end else self._get_imagery_dates(composite)
        )
        is_timeless = settings.source == "copernicus-dem" or not (settings.is_named or self.uses_earthengine)
        return LayerRequest(
            settings, grid, self.aoi or Aoi(grid.footprint, grid.crs), None if is_timeless else dates, self.location
        )

    def plan_layer(self, composite: Composite) -> LayerPlan:
        request = self.make_request(composite)
        with self._name_errors():
            if self.uses_earthengine:
                from ..engines.earthengine.layers import plan_earthengine_layer

                return plan_earthengine_layer(request, self.project)
            if self.settings.source == "landsat-temperature":
                search = temperature.make_search_settings(request, self.project.imagery)
                sources = self.project.imagery.source if self.reads_imagery(composite) else [request.location]
                scenes = find_scenes(sources, search, request.aoi, self.project.resolve_path).scenes
                return temperature.plan_temperature(request, scenes, search)
            planners = {
                "copernicus-dem": terrain.plan_terrain,
                "sentinel-1": radar.plan_radar,
                "alphaearth": embeddings.plan_embeddings,
            }
            return planners.get(self.settings.source, user_raster.plan_raster)(request)

    def write_layer(self, plan: LayerPlan, composite: Composite, path: Path) -> LayerDescription:
        with self._name_errors():
            return write_layer(plan, self.make_request(composite), path, self.project.compute)

    def reads_imagery(self, composite: Composite) -> bool:
        """Whether the layer is the temperature of the project's own Landsat products."""
        is_temperature = self.settings.source == "landsat-temperature" and not self.settings.catalogue
        return is_temperature and composite.sensor_name == "landsat" and not composite.is_ready_made

    def _get_imagery_dates(self, composite: Composite) -> tuple[date, date] | None:
        periods = self.project.imagery.periods
        start, end = min(period.start for period in periods), max(period.end for period in periods)
        if start > date.min and end < date.max:
            return start, end
        if not (dates := sorted(date.fromisoformat(scene["date"]) for scene in composite.scenes if scene["date"])):
            return None
        margin = max(timedelta(), _MIN_PERIOD - (dates[-1] - dates[0])) / 2
        return dates[0] - margin, dates[-1] + margin

    @contextmanager
    def _name_errors(self) -> Iterator[None]:
        try:
            yield
        except LulcError as error:
            error_type = ImageryError if isinstance(error, ImageryError) else type(error)
            raise error_type(f"Layer {self.settings.name!r}: {error}") from None
