"""Load output rasters as an xarray dataset."""

from pathlib import Path
from typing import Any

import numpy as np
import rasterio

from ..core.bands import OFFSET_TAG, SCALE_TAG, SENSOR_TAG
from ..errors import require_extra

_COORDINATE_NAMES = ("x", "y", "band", "spatial_ref")
_COMPOSITE_TAGS = (SENSOR_TAG, SCALE_TAG, OFFSET_TAG)


def read_rasters(paths: dict[str, Path]) -> Any:
    """Return a dataset with a variable for each of `paths`, which share a grid."""
    with require_extra("xarray", "to_xarray"):
        import xarray

    variables, coordinates = dict[str, Any](), dict[str, Any]()
    for name, path in paths.items():
        name = f"layer_{name}" if name in _COORDINATE_NAMES or name in {f"{other}_band" for other in paths} else name
        with rasterio.open(path) as dataset:
            attributes = {"nodata": dataset.nodata, "grid_mapping": "spatial_ref"} | dataset.tags(1)
            attributes |= {key: value for key, value in dataset.tags().items() if key in _COMPOSITE_TAGS}
            if name in ("classification", "confidence", "groups"):
                variables[name] = ("y", "x"), dataset.read(1), attributes
            else:
                dimension = "band" if name == "composite" else f"{name}_band"
                variables[name], coordinates[dimension] = (
                    ((dimension, "y", "x"), dataset.read(), attributes),
                    list(dataset.descriptions),
                )
            transform, wkt, (height, width) = dataset.transform, dataset.crs.to_wkt(), dataset.shape
    georeferencing = {"crs_wkt": wkt, "spatial_ref": wkt, "GeoTransform": " ".join(map(str, transform.to_gdal()))}
    coordinates["spatial_ref"] = (), 0, georeferencing
    if transform.b == transform.d == 0:  # a rotated grid has only its transform
        coordinates["x"] = transform.c + transform.a * (np.arange(width) + 0.5)
        coordinates["y"] = transform.f + transform.e * (np.arange(height) + 0.5)
    return xarray.Dataset(variables, coordinates)
