"""`copernicus-dem`: elevation and slope from Copernicus DEM GLO-30."""

from dataclasses import dataclass, replace
from datetime import date

import numpy as np
from rasterio.windows import Window

from ...core.bands import Quantity
from ...geo.aoi import Aoi
from ...geo.grid import GEOD, Grid
from ...io.remote_file import FileRange
from .base import LayerPart, LayerPlan, LayerRequest
from .catalogue import find_items, read_item_headers
from .raster_part import RasterPart, RasterPiece

CREDIT = (
    "Produced using Copernicus WorldDEM-30 © DLR e.V. 2010-2014 and © Airbus Defence and Space GmbH 2014-2018 provided "
    "under COPERNICUS by the European Union and ESA; all rights reserved"
)
_QUANTITIES: dict[str, Quantity] = {"elevation": "metre", "slope": "degree"}
_ANY_DATE = date(2010, 1, 1), date(2099, 12, 31)  # items are dated by their publication
# Earth Search links to this bucket, which is open over HTTPS.
_OPEN_BUCKET = "s3://copernicus-dem-30m/", "https://copernicus-dem-30m.s3.amazonaws.com/"


def plan_terrain(request: LayerRequest) -> LayerPlan:
    padded_extent = Aoi(request.grid.add_margin(4).footprint, request.grid.crs)
    items = find_items(replace(request, aoi=padded_extent), "cop-dem-glo-30", ["data"], _ANY_DATE)
    notes: list[str] = []
    hrefs = ([href.replace(*_OPEN_BUCKET)] for _, (href,) in items)
    pieces = [
        RasterPiece(header, [1])
        for item in read_item_headers(hrefs, request.grid.pixel_metres, notes)
        for header in item
    ]
    if not pieces:
        raise request.make_no_data_error("Copernicus DEM")
    return make_terrain_plan(request, RasterPart([pieces]), notes)


def make_terrain_plan(request: LayerRequest, elevation: LayerPart, notes: list[str]) -> LayerPlan:
    indices = request.select_bands(list(_QUANTITIES))
    all_bands = [request.make_bands([name], quantity)[0] for name, quantity in _QUANTITIES.items()]
    bands = tuple(all_bands[index] for index in indices)
    return LayerPlan(bands, [TerrainPart(elevation, indices)], CREDIT, notes)


@dataclass(frozen=True)
class TerrainPart:
    """Adds slope, by central differences on the target grid."""

    elevation: LayerPart
    band_indices: list[int]

    @property
    def band_count(self) -> int:
        return len(self.band_indices)

    def split_windows(self, grid: Grid) -> list[Window]:
        return self.elevation.split_windows(grid)

    def list_ranges(self, tile: Grid) -> list[FileRange]:
        return self.elevation.list_ranges(tile.add_margin(1))

    def read_tile(self, tile: Grid) -> np.ndarray:
        (elevation,) = self.elevation.read_tile(tile.add_margin(1))
        row, column = tile.height // 2, tile.width // 2
        lon, lat = tile.compute_lonlat(np.array([row + 1, row, row]), np.array([column, column, column + 1]))
        rises = np.gradient(elevation, *GEOD.line_lengths(lon, lat))
        slope = np.degrees(np.arctan(np.hypot(*rises)))
        return np.array([elevation, slope], np.float32)[self.band_indices, 1:-1, 1:-1]
