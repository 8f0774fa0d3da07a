"""Find the scenes of `imagery.source`: detect the type of each source, and dispatch it to its reader."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from .._utils.formatting import find_closest_match, format_count, format_list
from .._utils.urls import encode_credentials, is_url, redact_secrets
from ..config.imagery import ImagerySettings
from ..errors import ImageryError
from ..geo.aoi import Aoi
from ..io.cog import CREATOR_TAG
from ..io.raster import read_headers
from ..io.workspace import SUPERSEDED_DIRECTORY_NAME
from . import landsat_products, netcdf, raster_files, safe, stac_search
from .scene import Scene
from .search import validate_scene_count, validate_search_bounds

_ARCHIVE_SUFFIXES = (".zip", *landsat_products.ARCHIVE_SUFFIXES)
_SNAP_BAND_PATTERN = re.compile(r"B\d+A?|quality_scene_classification")
_PREVIEW_PATTERN = re.compile(r"tci|pvi|aot|wvp|visual|preview|thumbnail", re.IGNORECASE)


@dataclass
class SceneSearchResult:
    scenes: list[Scene] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    catalogue_siblings: list[Path] = field(default_factory=list)  # rasters in a directory that has STAC documents


def is_remote(source: str) -> bool:
    return is_url(resolve_catalogue_alias(source))


def find_scenes(
    sources: list[str], imagery: ImagerySettings, aoi: Aoi | None, resolve_path: Callable[[str], Path]
) -> SceneSearchResult:
    result = SceneSearchResult()
    catalogue = stac_search.Catalogue(imagery, aoi, result.notes)
    rasters: list[str] = []
    roots: list[Path] = []
    for source in map(resolve_catalogue_alias, sources):
        if is_url(source) and redact_secrets(source).lower().endswith(raster_files.SUFFIXES):
            rasters.append(encode_credentials(source))
        elif is_url(source):
            if source in stac_search.CATALOGUE_URLS.values():
                validate_search_bounds(imagery, aoi)  # before any request
            result.scenes += catalogue.iter_scenes(encode_credentials(source))
        else:
            path = _resolve_existing_path(source, resolve_path)
            roots.append(path if path.is_dir() else path.parent)
            rasters += _scan_path(path, catalogue, result)
    validate_scene_count(len(rasters) // 15)
    asset_paths = {os.path.realpath(asset.href) for scene in result.scenes for asset in scene.assets.values()}
    used_paths = asset_paths | set(map(os.path.realpath, rasters))
    if unlisted := [path.name for path in result.catalogue_siblings if os.path.realpath(path) not in used_paths]:
        result.notes.append(
            f"Left out {format_count(len(unlisted), 'file')} that no STAC item in the same directory lists as a band: "
            f"{format_list(unlisted, 5)}. To use one, add it to imagery.source."
        )
    rasters = [href for href in rasters if os.path.realpath(href) not in asset_paths]
    cubes = [href for href in rasters if href.lower().endswith(netcdf.SUFFIXES) and not is_url(href)]
    result.scenes += [scene for href in cubes for scene in netcdf.read_cube(Path(href), imagery, result.notes)]
    headers = read_headers(href for href in rasters if href not in cubes)
    explicit_hrefs = {encode_credentials(source) if is_url(source) else str(resolve_path(source)) for source in sources}
    headers = {
        href: header for href, header in headers.items() if href in explicit_hrefs or CREATOR_TAG not in header.tags
    }
    if headers:
        root = PurePath(os.path.commonpath(roots) if roots else "")
        result.scenes += raster_files.read_files(headers, root, imagery, result.notes)
    return result


def resolve_catalogue_alias(source: str) -> str:
    return stac_search.CATALOGUE_URLS.get(source.lower().replace(" ", "-").replace("_", "-"), source)


def _resolve_existing_path(source: str, resolve_path: Callable[[str], Path]) -> Path:
    if "://" in source or source.startswith("/vsicurl"):
        raise ImageryError(
            f"imagery.source: {redact_secrets(source)} is not a supported URL. "
            "Give one that starts with http:// or https://, or download the files and give their directory."
        )
    path = resolve_path(source)
    if not path.exists():
        is_bare_name = PurePath(source).name == source and not PurePath(source).suffix
        hint = (
            f"If you meant a catalogue, write {find_closest_match(source, stac_search.CATALOGUE_URLS)!r}. "
            if is_bare_name
            else ""
        )
        raise ImageryError(
            f"imagery.source: {redact_secrets(str(path))}: no such file or directory. "
            f"{hint}Paths are relative to the project file."
        )
    return path


def _list_snap_images(directory: Path) -> list[str]:
    """Return the ENVI files of a SNAP product. One with optical bands also has angles and flags, which are omitted."""
    paths = sorted(directory.glob("*.img"))
    bands = [path for path in paths if _SNAP_BAND_PATTERN.fullmatch(path.stem)]
    return list(map(str, bands or paths))


def _scan_path(path: Path, catalogue: stac_search.Catalogue, result: SceneSearchResult) -> list[str]:
    """Add the products and STAC items at `path` to `result`, and return the hrefs of its standalone rasters."""
    suffix = path.suffix.lower()
    if path.is_dir():
        if safe.is_product(path):
            result.scenes += safe.read_directory(path)
            return []
        if suffix == ".data" and (images := _list_snap_images(path)):
            return images
        children = [
            child
            for child in sorted(path.iterdir())
            if child.name[0] != "." and child.name != SUPERSEDED_DIRECTORY_NAME
        ]
        product_files = landsat_products.list_product_files(children)
        result.scenes += landsat_products.read_files(product_files)
        children = sorted(set(children) - set(product_files))
        documents = [child for child in children if child.suffix.lower() == ".json" and stac_search.is_stac(child)]
        # In a directory with STAC documents, unlisted rasters are previews or other auxiliary files.
        containers = [child for child in children if child.is_dir() or child.name.lower().endswith(_ARCHIVE_SUFFIXES)]
        rasters = [child for child in children if child.suffix.lower() in (*raster_files.SUFFIXES, *netcdf.SUFFIXES)]
        if documents:
            result.catalogue_siblings += [child for child in rasters if not _PREVIEW_PATTERN.search(child.stem)]
            rasters = []
        return [href for child in documents + containers + rasters for href in _scan_path(child, catalogue, result)]
    if re.search(r"_MTL\.(txt|xml|json)$", path.name, re.IGNORECASE):
        siblings = path.parent.glob(f"{glob.escape(path.stem[:-3])}*")
        result.scenes += landsat_products.read_files(landsat_products.list_product_files(list(siblings)))
    elif path.name.lower().endswith(landsat_products.ARCHIVE_SUFFIXES):
        result.scenes += (products := landsat_products.read_archive(path))
        result.notes += [] if products else [f"Left out {path.name}, which holds no Landsat Level-2 product."]
    elif suffix == ".dim" and (images := _list_snap_images(path.with_suffix(".data"))):
        return images
    elif suffix in (".json", ".geojson"):
        result.scenes += catalogue.iter_scenes(str(path))
    elif suffix == ".zip":
        members = safe.list_zip_members(path)
        if not (products := safe.read_zip(path, members)):
            return [href for name, href in members.items() if name.lower().endswith(raster_files.SUFFIXES)]
        result.scenes += products
    elif suffix == ".xml" and safe.is_product(path.parent):
        result.scenes += safe.read_directory(path.parent)
    else:
        return [str(path)]
    return []
