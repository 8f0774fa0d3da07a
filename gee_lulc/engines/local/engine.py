"""The local backend: find scenes, plan a composite from them, then download and render its tiles."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from ..._utils.parallel import import_in_background
from ...config.project import Project
from ...errors import UnreadableFileError
from ...geo.aoi import Aoi
from ...io.layer_tile_store import LayerTileStore
from ...io.planned_tasks import PlannedJob, run_planned_tasks
from ...io.remote_file import Download
from ...io.tile_store import TileStore
from ...sources.composite import Composite
from ...sources.discovery import SceneSearchResult, find_scenes, is_remote
from ...sources.file_dependencies import list_dependencies
from ...sources.scene import Scene
from ...sources.scene_selection import SceneSelection
from ...sources.search import get_search_date
from .planning import LocalComposite, plan_local_composite

_REMOTE_THREAD_COUNT = 4  # threads wait for blocks, and request those that the plan did not predict


class LocalEngine:
    def __init__(self, project: Project, aoi: Aoi | None) -> None:
        self.project, self.aoi, self.imagery = project, aoi, project.imagery
        self._remote_sources = [source for source in self.imagery.source if is_remote(source)]

    @cached_property
    def _local_search(self) -> SceneSearchResult:
        local_sources = [source for source in self.imagery.source if source not in self._remote_sources]
        return find_scenes(local_sources, self.imagery, self.aoi, self.project.resolve_path)

    @cached_property
    def _remote_search(self) -> SceneSearchResult:
        if self._remote_sources:
            import_in_background("tifffile", "numba")
        return find_scenes(self._remote_sources, self.imagery, self.aoi, self.project.resolve_path)

    def list_scenes(self) -> list[Scene]:
        return self._local_search.scenes + self._remote_search.scenes

    def list_input_files(self) -> list[Path]:
        hrefs = {asset.href for scene in self._local_search.scenes for asset in scene.assets.values()}
        return list_dependencies(hrefs)

    def get_cache_inputs(self) -> Any:
        scenes = [
            (
                scene.id,
                scene.acquisition_date,
                scene.acquisition,
                scene.processing,
                scene.cloud_percent,
                scene.footprint,
                scene.calibration,
                scene.sensor_name,
                {
                    band: (asset.href, asset.band_number, asset.cached_header and asset.grid)
                    for band, asset in scene.assets.items()
                },
            )
            for scene in self._local_search.scenes
        ]
        return scenes, get_search_date(self.imagery) if self._remote_sources else None

    def validate_scenes(self) -> None:
        SceneSelection(self.list_scenes(), self.imagery, self.aoi, []).filter_by_metadata()

    def plan_composite(self, read_errors: Sequence[UnreadableFileError] = ()) -> Composite:
        read_errors = list(read_errors)
        while True:
            notes = self._local_search.notes + self._remote_search.notes
            selection = SceneSelection(self.list_scenes(), self.imagery, self.aoi, notes, read_errors)
            try:
                return plan_local_composite(selection, self.project, self.aoi)
            except UnreadableFileError as error:
                if not selection.can_drop_file(error.href):
                    raise
                read_errors.append(error)

    def render_composite(self, composite: Composite, directory: Path) -> TileStore:
        assert isinstance(composite, LocalComposite)
        store = composite.create_tile_store(directory, composite.read_plan, self.imagery)
        compute = self.project.compute
        # A median is made one tile at a time with its dates in parallel, so that more cores need no more memory.
        task_count = min(2, compute.thread_count) if composite.is_ready_made else 1
        thread_count = 1 if compute.scheduler else compute.thread_count
        if any(composite.read_plan.values()):
            thread_count = max(thread_count, _REMOTE_THREAD_COUNT)
        task_input = replace(composite, read_plan={})  # it is sent to Dask with every task
        write_part = store.write_layer_part if isinstance(store, LayerTileStore) else None
        options = self.imagery, thread_count, None if compute.scheduler else write_part
        jobs = [
            PlannedJob(window, (task_input, window, *options), composite.read_plan[window])
            for window in store.list_missing_windows()
        ]
        with closing(run_planned_tasks(_load_renderer, jobs, task_count, compute.scheduler, "composite")) as tiles:
            for window, (arrays, parts) in tiles:
                for part in parts:
                    assert write_part
                    write_part(*part)
                store.write_tile(window, arrays)
        return store

    def create_mapper(self, composite: Composite, is_for_training: bool = True) -> None:
        return None

    def describe_download(self, composite: Composite) -> list[str]:
        return []


def estimate_download(composite: Composite) -> dict[str, int] | None:
    """Return the remote bytes that rendering needs and those not yet cached, or None if it needs none."""
    if not (isinstance(composite, LocalComposite) and any(composite.read_plan.values())):
        return None
    download = Download(chain(*composite.read_plan.values()))
    return {"needed_bytes": download.needed_bytes, "missing_bytes": download.missing_bytes}


def _load_renderer() -> Callable[..., Any]:
    from .compositing import render_tile  # Numba is slow to import

    return render_tile
