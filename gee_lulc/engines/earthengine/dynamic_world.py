"""Download a class map from Dynamic World: the most frequent label of a project's dates."""

from datetime import date
from pathlib import Path

import ee

from ..._utils.formatting import format_list
from ...config.project import Project
from ...errors import ImageryError, ProjectError
from ...geo.aoi import Aoi, list_aoi_windows
from ...io.tile_store import RasterSpec, TileStore
from ...sources.grid_selection import make_aligned_grid
from ...sources.search import validate_scene_count
from .client import compute_value, connect_client
from .download import TILE_SIZE, Download, fill_store
from .encoding import to_ee_geometry
from .stacks import compute_mode, filter_collection, mosaic_acquisitions

COLLECTION = "GOOGLE/DYNAMICWORLD/V1"
CREDIT = (
    "This dataset is produced for the Dynamic World Project by Google in partnership with National Geographic Society "
    "and the World Resources Institute"
)
CLASS_NAMES = {
    0: "Water", 1: "Trees", 2: "Grass", 3: "Flooded vegetation", 4: "Crops", 5: "Shrub and scrub", 6: "Built",
    7: "Bare", 8: "Snow and ice",
}  # fmt: skip
_METRES = 10
_RASTER_SPEC = RasterSpec("dynamic-world", ["label"], "uint16", 255)  # 0 is water, and can't be the no-data value


def download_label_mode(project: Project, aoi: Aoi, directory: Path) -> Path:
    """Write the mode of `label` over `aoi` to `directory`, on a 10 m UTM grid, and return the raster's path."""
    date_ranges = [(period.start, period.end) for period in project.imagery.periods]
    if any(start == date.min or end == date.max for start, end in date_ranges):
        raise ProjectError(
            "imagery.start or imagery.end is missing: Dynamic World is read over the project's dates. "
            "Set both, as YYYY-MM-DD, or use --from worldcover."
        )
    aligned_grid = make_aligned_grid(aoi.utm_crs, _METRES, aoi)
    grid = aligned_grid.cover_bounds((aoi_geometry := aoi.to_grid_crs(aligned_grid)).bounds)
    connect_client(project)
    collection = filter_collection(COLLECTION, to_ee_geometry(grid.footprint, grid), date_ranges)
    if not (indices := sorted(compute_value(collection.aggregate_array("system:index")))):
        raise ImageryError(
            f"Dynamic World has no image of the area ({aoi}) from "
            f"{format_list(f'{start} to {end}' for start, end in date_ranges)}. It starts on 2015-06-27, and omits "
            "scenes with over 35% cloud. Widen the dates under [imagery], or use --from worldcover."
        )
    validate_scene_count(len(indices))
    # An index is that of the Sentinel-2 scene, and begins with the time that all tiles of an overpass share.
    scenes = ((index.split("_")[0], ee.Image(f"{COLLECTION}/{index}")) for index in indices)
    labels = compute_mode(*mosaic_acquisitions(scenes, lambda scene: scene.select(["label"])))
    store = TileStore(directory, grid, list_aoi_windows(grid, aoi, TILE_SIZE), [_RASTER_SPEC])
    download = Download.from_images([labels], store.specs)
    fill_store(store, download, aoi_geometry, project.earthengine.requests, "Downloading Dynamic World")
    return store.write_mosaic(_RASTER_SPEC.name)
