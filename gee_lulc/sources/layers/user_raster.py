"""A layer from any raster, on disk or at a URL."""

from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from ..._utils.formatting import find_closest_match
from ..._utils.urls import encode_credentials, is_url, redact_secrets
from ...config.layers import NAMED_SOURCES
from ...errors import ImageryError
from ...io.raster import read_decimated, read_headers
from ...io.raster_header import RasterHeader, read_raster
from ..cloud_masks import find_source_window
from ..netcdf import SUFFIXES as NETCDF_SUFFIXES
from ..scene_selection import describe_private_link, is_public
from .base import LayerPart, LayerPlan, LayerRequest
from .embeddings import is_embedding_file, make_embedding_plan
from .raster_part import BANDS_PER_PART, Interpolation, RasterPart, RasterPiece

_ALPHA_SAMPLE_SIZE = 256
_MIN_OPAQUE_VALUE = 255


def plan_raster(request: LayerRequest) -> LayerPlan:
    href, settings = request.location, request.settings
    if not is_public(href):
        raise ImageryError(describe_private_link(href))
    if not is_url(href) and not Path(href).exists():
        hint = f" If you meant a named source, the nearest is {find_closest_match(Path(href).name, NAMED_SOURCES)!r}."
        raise ImageryError(
            f"{redact_secrets(href)}: no such file. Paths are relative to the project file."
            + ("" if Path(href).suffix else hint)
        )
    headers = [_resolve_alpha_band(header, request) for header in _read_variables(request)]
    if not any(find_source_window(request.grid, header.grid) for header in headers):
        raise request.make_no_data_error(redact_secrets(href))
    if is_embedding_file(headers[0]):
        return make_embedding_plan(request, headers, [])
    bands = [(header, number) for header in headers for number in range(1, len(header.descriptions) + 1)]
    names = _name_bands([text for header in headers for text in header.descriptions], settings.name)
    indices = [index for index in request.select_bands(names) if bands[index][1] != bands[index][0].alpha_band]
    interpolation: Interpolation = "categorical" if settings.categorical else "continuous"
    parts: list[LayerPart] = []
    for header, group in groupby((bands[index] for index in indices), itemgetter(0)):
        numbers = [number for _, number in group]
        step = len(numbers) if header.is_interleaved else BANDS_PER_PART
        parts += [
            RasterPart([[RasterPiece(header, numbers[start : start + step])]], interpolation)
            for start in range(0, len(numbers), step)
        ]
    return LayerPlan(request.make_bands([names[index] for index in indices]), parts)


def _read_variables(request: LayerRequest) -> list[RasterHeader]:
    """Return the raster's header, or one for each georeferenced variable of a local NetCDF file that has several."""
    href = request.location
    if not is_url(href) and Path(href).suffix.lower() in NETCDF_SUFFIXES:
        names = [name.rpartition(":")[2] for name in read_raster(href, lambda dataset: dataset.subdatasets)]
        hrefs = {f'NETCDF:"{href}":{name}': name for name in names}
        if headers := read_headers(hrefs, errors={}):  # bounds and flags have no grid
            return [
                replace(header, descriptions=tuple(_name_bands([None] * len(header.descriptions), hrefs[key])))
                for key, header in headers.items()
            ]
    # An overview may have averaged a categorical raster's codes.
    max_pixel_metres = 0 if request.settings.categorical else request.grid.pixel_metres / 2
    return list(read_headers([encode_credentials(href)], max_pixel_metres).values())


def _name_bands(descriptions: list[str | None], prefix: str) -> list[str]:
    """Return a unique name for each band: its description, or else `prefix` and its number."""
    default_names = [f"{prefix}_{number}" for number in range(1, len(descriptions) + 1)]
    return [
        text if text and descriptions.count(text) == 1 and text not in default_names else default_name
        for text, default_name in zip(descriptions, default_names if len(descriptions) > 1 else [prefix], strict=True)
    ]


def _resolve_alpha_band(header: RasterHeader, request: LayerRequest) -> RasterHeader:
    """Return `header` with no alpha band if that band holds data, as GDAL tags the fourth of any 8-bit file."""
    if not header.alpha_band:
        return header
    description = (header.descriptions[header.alpha_band - 1] or "").casefold()
    aliases = {str(header.alpha_band), description, f"{request.settings.name}_{header.alpha_band}".casefold()}
    if aliases.intersection(map(str.casefold, request.settings.bands or ())):
        is_alpha = False
    elif description:
        is_alpha = description in ("alpha", "datamask", "data_mask")
    else:
        is_alpha = read_decimated(header, header.alpha_band, _ALPHA_SAMPLE_SIZE).data.max() >= _MIN_OPAQUE_VALUE
    return header if is_alpha else replace(header, alpha_band=0)
