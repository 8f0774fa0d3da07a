"""Start Earth Engine batch exports to Drive, Cloud Storage or an asset."""

import re
import time
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ee

from .._utils.formatting import format_list
from .._utils.progress import track_progress
from ..config.project import ProjectLike, as_project
from ..engines.earthengine.client import add_parallel_scale
from ..engines.earthengine.encoding import encode_crs
from ..engines.earthengine.service_errors import make_service_error, translate_service_errors
from ..errors import EarthEngineError, ProjectError
from ..io.cog import get_map_raster_specs
from .earthengine_objects import EarthEngineObjects

IMAGES = ("classification", "confidence", "composite")
POLL_SECONDS = 10.0
_TASKS_URL = "https://code.earthengine.google.com/tasks"


@dataclass(repr=False)
class Export:
    """A started export. `task` is the underlying `ee.batch.Task`."""

    task: ee.batch.Task
    image: str
    destination: str
    done: bool = False

    def wait(self) -> "Export":
        """Poll the task until it ends. Ctrl-C stops polling, but does not cancel the task.

        Returns:
            This export, with `done` set.

        Raises:
            EarthEngineError: If the task fails or is cancelled, or a status request fails.
        """
        for _ in track_progress(self._poll_progress(), "Exporting", 100):
            pass
        self.done = True
        return self

    def _poll_progress(self) -> Iterator[int]:
        reported_percent = 0
        while True:
            with translate_service_errors():
                operation = ee.data.getOperation(str(self.task.name))
            metadata = operation.get("metadata", {})
            if metadata.get("state") == "CANCELLED":
                raise EarthEngineError(f"The export to {self.destination} was cancelled. See {_TASKS_URL}.")
            if "error" in operation:  # the client does not raise for a failed task
                raise make_service_error(
                    f"The export to {self.destination} failed: {operation['error'].get('message')}"
                )
            if operation.get("done"):
                return
            percent = max(reported_percent, int(100 * metadata.get("progress", 0)))
            yield from range(reported_percent, percent)
            reported_percent = percent
            time.sleep(POLL_SECONDS)

    def __repr__(self) -> str:
        if self.done:
            return f"Exported the {self.image} to {self.destination}."
        return f"Task {self.task.id} is exporting the {self.image} to {self.destination}. Follow it at {_TASKS_URL}."


def export_image(
    project: ProjectLike = "lulc.toml", *, to: str, image: str = "classification", wait: bool = True
) -> Export:
    """Export an image on the project's grid as an Earth Engine batch task.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        to: `drive[:FOLDER]`, `gs://BUCKET[/PREFIX]` or an asset id.
        image: "classification", "confidence" or "composite".
        wait: Block until the task ends.

    Returns:
        The export, which has finished if `wait` is true.

    Raises:
        ProjectError: If `to` or `image` is invalid, or Earth Engine does not support the model settings.
        EarthEngineError: If a request or the task fails.
        LulcError: If the imagery or the polygons can't be used.
    """
    project = as_project(project)
    if image not in IMAGES:
        raise ProjectError(f"There is no image {image!r} to export. Choose one of {format_list(IMAGES)}.")
    ascii_title = unicodedata.normalize("NFKD", project.title).encode("ascii", "ignore").decode()
    name = "-".join([*re.findall(r"[A-Za-z0-9]+", ascii_title[:80]), image])  # task descriptions allow few characters
    create_task, export_options, destination = _parse_destination(to, name)
    objects = EarthEngineObjects(project, is_zoomable=False)
    # A failed task is not retried, so it uses less memory from the start.
    ee_image, grid = ee.Image(add_parallel_scale(getattr(objects, image))), objects.grid
    if "assetId" in export_options:  # assets store a mask, so they need no nodata value
        export_options["pyramidingPolicy"] = {".default": "mode" if image == "classification" else "mean"}
    else:
        nodata = (
            0
            if image == "composite"
            else get_map_raster_specs(objects.training_polygons.legend)[IMAGES.index(image)].nodata
        )
        ee_image = ee_image.unmask(nodata, False)
        ee_image = ee_image.toUint8() if nodata == 255 else ee_image.toUint16()
        export_options["formatOptions"] = {"cloudOptimized": True, "noData": nodata}
    with translate_service_errors():
        task = create_task(ee_image, description=name, crs=encode_crs(grid.crs), crsTransform=list(grid.transform)[:6],
                     dimensions=f"{grid.width}x{grid.height}", maxPixels=10**13, **export_options)  # fmt: skip
        task.start()
    export = Export(task, image, destination)
    return export.wait() if wait else export


def _parse_destination(to: str, name: str) -> tuple[Callable[..., ee.batch.Task], dict[str, Any], str]:
    """Return the client's export function, its destination arguments, and a description of the destination."""
    exports = ee.batch.Export.image
    if drive_match := re.fullmatch(r"(?i:drive)(?::(.+))?", to):
        drive_path = f"{drive_match[1]}/{name}.tif" if drive_match[1] else f"{name}.tif"
        return exports.toDrive, {"folder": drive_match[1], "fileNamePrefix": name}, f"{drive_path} on Google Drive"
    if bucket_match := re.fullmatch(r"gs://([^/]+)/?(.*)", to):
        prefix = bucket_match[2].removesuffix(".tif") + (name if bucket_match[2][-1:] in ("", "/") else "")
        return (
            exports.toCloudStorage,
            {"bucket": bucket_match[1], "fileNamePrefix": prefix},
            f"gs://{bucket_match[1]}/{prefix}.tif",
        )
    if re.fullmatch(r"(projects|users)(/[^/\s]+){2,}", to):
        return exports.toAsset, {"assetId": to}, to
    raise ProjectError(
        f"Can't export to {to!r}. Give drive, drive:FOLDER, gs://BUCKET/PREFIX, or an asset id such as "
        "projects/my-cloud-project/assets/map. For a file on this machine, use `gee-lulc run`."
    )
