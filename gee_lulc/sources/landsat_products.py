"""Read scenes from USGS's Landsat Collection 2 Level-2 products: loose files, directories and tar files."""

import re
import tarfile
from collections.abc import Callable
from datetime import date
from pathlib import Path, PurePosixPath

from ..errors import ImageryError
from ..sensors import landsat
from .scene import Asset, Calibration, Scene

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_MAX_METADATA_BYTES = 1_000_000
_MAX_MEMBERS = 10_000
_FILE_PATTERN = re.compile(rf"(?P<id>{landsat.PRODUCT_ID_PATTERN})_(?P<layer>\w+)\.(?P<suffix>\w+)", re.IGNORECASE)


def list_product_files(paths: list[Path]) -> list[Path]:
    """Return those of `paths` that belong to a product with a reflectance band among them."""
    matches = {path: match for path in paths if (match := _FILE_PATTERN.fullmatch(path.name))}
    product_ids = {match["id"] for match in matches.values() if match["layer"].upper().startswith("SR_B")}
    return [path for path, match in matches.items() if match["id"] in product_ids]


def read_files(paths: list[Path]) -> list[Scene]:
    return _read_products({path.name: str(path) for path in paths}, lambda href: Path(href).read_bytes())


def read_archive(path: Path) -> list[Scene]:
    """Return the products in a tar file, which GDAL reads in place."""
    try:
        with tarfile.open(path) as archive:
            members = [member for _, member in zip(range(_MAX_MEMBERS), archive, strict=False) if member.isfile()]
            by_href = {f"/vsitar/{{{path}}}/{PurePosixPath(member.name)}": member for member in members}

            def read_member(href: str) -> bytes:
                file = archive.extractfile(by_href[href])
                return file.read(_MAX_METADATA_BYTES) if file else b""

            return _read_products({PurePosixPath(href).name: href for href in by_href}, read_member)
    except (tarfile.TarError, EOFError):
        raise ImageryError(f"{path} is not a complete tar file. Download it again.") from None


def _read_products(hrefs: dict[str, str], read_bytes: Callable[[str], bytes]) -> list[Scene]:
    """Group files, given as hrefs by file name, into scenes."""
    products: dict[str, dict[str, str]] = {}
    for name, href in sorted(hrefs.items()):
        if match := _FILE_PATTERN.fullmatch(name):
            products.setdefault(match["id"].upper(), {})[f"{match['layer']}.{match['suffix']}".upper()] = href
    scenes = []
    for product_id, files in products.items():
        names = landsat.get_numbered_bands(product_id[:4]) | {"QA_PIXEL": "QA_PIXEL"}
        assets = {band: Asset(files[f"{layer}.TIF"]) for layer, band in names.items() if f"{layer}.TIF" in files}
        metadata = read_bytes(files["MTL.TXT"]).decode("ascii", "replace") if "MTL.TXT" in files else ""
        cloud_match = re.search(r"\bCLOUD_COVER = (\d+\.?\d*)", metadata)  # -1 means that it was not computed
        scene = Scene(
            product_id,
            "product",
            assets,
            date.fromisoformat(product_id.split("_")[3]),
            landsat.parse_acquisition_id(product_id) or product_id,
            processing=f"02.00 {product_id.split('_')[4]}",
            cloud_percent=float(cloud_match[1]) if cloud_match else None,
            calibration=_parse_calibration(product_id, metadata),
            thermal=_find_thermal_band(files, metadata),
            sensor_name=landsat.LANDSAT.name,
        )
        scenes.append(scene)
    return [scene for scene in scenes if scene.bands]


def _find_thermal_band(files: dict[str, str], metadata: str) -> tuple[str, float, float] | None:
    if not (href := files.get("ST_B10.TIF") or files.get("ST_B6.TIF")):
        return None
    scale, offset = (re.search(rf"TEMPERATURE_{key}_BAND_ST_B\d+ = (\d+\.?\d*)", metadata) for key in ("MULT", "ADD"))
    return (href, float(scale[1]), float(offset[1])) if scale and offset else (href, *landsat.TEMPERATURE_SCALING)


def _parse_calibration(product_id: str, metadata: str) -> Calibration:
    # The Level-1 group repeats the same keys with other values.
    group = re.search(r"GROUP = (LEVEL2_SURFACE_REFLECTANCE_PARAMETERS)(.*?)END_GROUP", metadata, re.DOTALL)
    if not group:
        return Calibration(landsat.SCALE, landsat.OFFSET, "Collection 2's fixed scaling")
    scales, offsets = (
        set(re.findall(rf"REFLECTANCE_{key}_BAND_\d = ([-+.\deE]+)", group[2])) for key in ("MULT", "ADD")
    )
    if (len(scales), len(offsets)) != (1, 1):
        raise ImageryError(
            f"{product_id}_MTL.txt gives no single reflectance scaling. Download it again, or delete it."
        )
    return Calibration(float(scales.pop()), float(offsets.pop()), "the product's MTL file")
