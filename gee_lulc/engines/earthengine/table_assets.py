"""Read a table asset, as an area of interest or as training polygons."""

from typing import Any

import ee
import geopandas as gpd
import shapely
from shapely.geometry import shape

from ...config.project import Project
from ...core.limits import MAX_FEATURES, MAX_VERTICES
from ...errors import VectorError
from ...geo.grid import LONLAT
from .client import connect_client, send_request


def read_asset(project: Project, asset_id: str) -> gpd.GeoDataFrame:
    connect_client(project)
    table, paging = ee.FeatureCollection(asset_id), dict[str, Any]()
    properties, geometries, vertex_count = [], [], 0
    while True:
        page = send_request(lambda expression: ee.data.computeFeatures({"expression": expression} | paging), table)
        for feature in page.get("features", []):
            properties.append(feature.get("properties") or {})
            geometries.append(shape(feature["geometry"]) if feature.get("geometry") else None)
            vertex_count += shapely.get_num_coordinates(geometries[-1])
        if len(geometries) > MAX_FEATURES or vertex_count > MAX_VERTICES:
            raise VectorError(
                f"{asset_id} has more than {MAX_FEATURES:,} features or {MAX_VERTICES:,} vertices, which are the "
                "limits. Export the part that you need as a new asset, or simplify its shapes."
            )
        if not page.get("nextPageToken"):
            return gpd.GeoDataFrame(properties, geometry=geometries, crs=LONLAT)
        paging["pageToken"] = page["nextPageToken"]
