"""List the local files that GDAL reads for a raster, so that a change to any of them invalidates the composite."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import rasterio
from rasterio.errors import RasterioError

from .raster_files import SUFFIXES

_REMOTE = re.compile(r"://|/vsi(?!zip/|gzip/|tar/|7z/|rar/)")
_ARCHIVE_PREFIX = re.compile(r"^(?:/vsi\w+/\{?)+")


def list_dependencies(hrefs: Iterable[str]) -> list[Path]:
    """Return the files of `hrefs`, their sidecars and, recursively, the sources of any VRT. Makes no request."""
    pending, visited, count_stems = list(hrefs), set(), cache(_count_stems)
    while pending:
        href = pending.pop()
        if href not in visited and not _REMOTE.search(href):
            visited.add(href)
            pending += [] if _is_self_contained(href, count_stems) else _list_dataset_files(href)
    return sorted({path for href in visited if (path := _find_local_file(href))})


def _is_self_contained(href: str, count_stems: Callable[[Path], Counter[str]]) -> bool:
    """Return whether `href` is a GeoTIFF or JPEG 2000 that can have no sidecar. This saves opening most scenes."""
    path = Path(href)
    return path.suffix.lower() in SUFFIXES and count_stems(path.parent)[_get_stem(path)] <= 1


def _count_stems(directory: Path) -> Counter[str]:
    return Counter(map(_get_stem, directory.glob("*")))


def _get_stem(path: Path) -> str:
    return path.name.partition(".")[0].lower()


def _list_dataset_files(href: str) -> list[str]:
    """Return [] for a file that is not a readable raster: the read that needs it reports the error."""
    with suppress(RasterioError), rasterio.open(href) as dataset:
        sources = _list_vrt_sources(href) if dataset.driver == "VRT" else []
        # Normalised, so that VRTs that refer to each other by relative paths are visited once.
        return [os.path.normpath(name) if Path(name).is_file() else name for name in [*dataset.files, *sources]]
    return []


def _list_vrt_sources(href: str) -> list[str]:
    """GDAL's own file list omits the sources of mask bands, and subdatasets such as `NETCDF:"file.nc":name`."""
    try:
        elements = [element for element in ElementTree.parse(href).iter() if element.tag == "SourceFilename"]
    except (OSError, ElementTree.ParseError):
        return []
    sources = []
    for element in elements:
        name = quoted[1] if (quoted := re.search(r'"(.+)"', element.text or "")) else element.text or ""
        is_relative = element.get("relativeToVRT") == "1" and not _REMOTE.search(name)
        sources.append(str(Path(href).parent / name) if is_relative else name)
    return sources


def _find_local_file(href: str) -> Path | None:
    """Return the file that `href` names, or the archive that contains it, if it exists."""
    path = Path(_ARCHIVE_PREFIX.sub("", href).split("}/")[0] if href.startswith("/vsi") else href)
    return next((candidate for candidate in (path, *path.parents) if candidate.is_file()), None)
