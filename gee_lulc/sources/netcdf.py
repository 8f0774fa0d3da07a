"""Read scenes from NetCDF cubes with a variable for each band, as openEO and xarray write them."""

import re
from datetime import datetime, timedelta
from pathlib import Path

from dateutil.parser import parse as parse_timestamp

from ..config.imagery import ImagerySettings
from ..errors import ImageryError, UnreadableFileError
from ..io.raster import read_headers
from ..io.raster_header import RasterHeader, read_raster
from ..sensors.registry import match_scene
from .acquisitions import assign_acquisitions
from .provenance import parse_provenance
from .raster_files import get_declared_calibration, get_declared_sensor_name
from .scene import Asset, Scene
from .sensor_evidence import confirm_sensor

SUFFIXES = (".nc", ".nc4")
_TIME_UNITS = re.compile(r"(days|hours|minutes|seconds|milliseconds|microseconds) since (.+)")


def read_cube(path: Path, imagery: ImagerySettings, notes: list[str]) -> list[Scene]:
    """Return a scene for each time step, or one scene if the cube has no time dimension."""
    subdatasets = read_raster(str(path), lambda dataset: dataset.subdatasets)
    hrefs = {f'NETCDF:"{path}":{name}': name for name in (href.rpartition(":")[2] for href in subdatasets)}
    hrefs = hrefs or {str(path): read_raster(str(path), lambda dataset: dataset.tags(1).get("NETCDF_VARNAME", "band1"))}
    headers = read_headers(hrefs, errors=dict[str, UnreadableFileError]())  # bounds and flags have no grid
    if not headers:
        raise ImageryError(
            f"{path} is a NetCDF file with no georeferenced variable. Each needs x and y coordinates and a "
            "grid_mapping, which rioxarray's write_crs adds."
        )
    labels, pixel_metres = list(hrefs.values()), next(iter(headers.values())).grid.pixel_metres
    sensor = confirm_sensor(match_scene(path.name, labels, imagery.sensor), [path.name], labels, pixel_metres, imagery)
    bands = {sensor.match_band_name(hrefs[href]) or hrefs[href]: header for href, header in headers.items()}
    time_axes = {tuple(_parse_timestamps(path, hrefs[href], header)) for href, header in headers.items()}
    if len(time_axes) > 1 or len(bands) < len(headers):
        raise ImageryError(
            f"{path}: its variables differ in their dates, or two name the same band. "
            "Save only the bands and the cloud mask, each once."
        )
    scenes, provenances, first_header = [], [], next(iter(headers.values()))
    for band_number, timestamp in enumerate(time_axes.pop(), 1):
        scene_id = f"{path.name}/{timestamp:%Y-%m-%dT%H%M%S}" if timestamp else path.name
        provenances.append(parse_provenance(scene_id, {}, notes))
        assets = {band: Asset(header.href, band_number, header) for band, header in bands.items()}
        scene = Scene(scene_id, "file", assets, provenances[-1].day)
        band_header = assets[scene.bands[0]].header if scene.bands else first_header
        scene.calibration = get_declared_calibration(path.name, band_header, "", list(assets))
        scene.sensor_name = get_declared_sensor_name(sensor, assets)
        scenes.append(scene)
    assign_acquisitions(scenes, provenances)
    return scenes


def _parse_timestamps(path: Path, variable: str, header: RasterHeader) -> list[datetime | None]:
    """Return the time of each of the variable's bands, from the CF metadata that GDAL exposes as tags."""
    dimensions = header.tags.get("NETCDF_DIM_EXTRA", "").strip("{}").split(",")
    units = _TIME_UNITS.fullmatch(header.tags.get(f"{dimensions[0]}#units", ""))
    if len(dimensions) == 1 and units:
        offsets = header.tags[f"NETCDF_DIM_{dimensions[0]}_VALUES"].strip("{}").split(",")
        return [parse_timestamp(units[2]) + timedelta(**{units[1]: float(offset)}) for offset in offsets]
    if len(header.descriptions) > 1:
        raise ImageryError(
            f"{path}: the NetCDF variable {variable} has a dimension other than time, y and x. "
            'Save a variable for each band, as to_dataset("band") does in xarray.'
        )
    return [None]
