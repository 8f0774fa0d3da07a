"""Read scenes from ESA's .SAFE products, as directories or zip files, at Level-1C or 2A."""

import re
import zipfile
from datetime import date
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from ..errors import ImageryError
from ..sensors import sentinel2
from .scene import Asset, Calibration, Scene, get_baseline_calibration

MAX_UNZIPPED_BYTES = 10_000_000_000  # a product is about 1 GB
MAX_METADATA_BYTES = 10_000_000
_METADATA_PATTERN = re.compile(r"MTD_MSIL(1C|2A)\.xml|S2._OPER_MTD_SAFL1C.*\.xml")


def is_product(directory: Path) -> bool:
    return directory.suffix.upper() == ".SAFE" or any(directory.glob("MTD_MSIL[12][AC].xml"))


def read_directory(directory: Path) -> list[Scene]:
    names = [path.relative_to(directory).as_posix() for path in directory.rglob("*")]
    metadata = next((name for name in names if _METADATA_PATTERN.fullmatch(name)), None)
    if metadata is None:
        raise ImageryError(f"{directory} has no MTD_MSIL2A.xml or MTD_MSIL1C.xml. Download or unzip the product again.")
    return _read_granules(
        directory, (directory / metadata).read_bytes(), {name: str(directory / name) for name in names}
    )


def list_zip_members(path: Path) -> dict[str, str]:
    """Return the GDAL /vsizip/ path of each member of the zip file, by member name."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        raise ImageryError(f"{path} is not a complete zip file. Download it again.") from None
    if (size := sum(member.file_size for member in members)) > MAX_UNZIPPED_BYTES:
        raise ImageryError(
            f"{path} unzips to {size / 1e9:,.0f} GB, and the limit is {MAX_UNZIPPED_BYTES / 1e9:.0f} GB. "
            "Unzip it, and give the directory."
        )
    names = [member.filename for member in members if not PurePosixPath(member.filename).name.startswith(".")]
    return {name: f"/vsizip/{{{path}}}/{name}" for name in names}


def read_zip(path: Path, members: dict[str, str]) -> list[Scene]:
    """Return the scenes of the .SAFE products in a zip file, or [] if it has none."""
    scenes = []
    with zipfile.ZipFile(path) as archive:
        for metadata in (
            PurePosixPath(name) for name in members if _METADATA_PATTERN.fullmatch(PurePosixPath(name).name)
        ):
            with archive.open(str(metadata)) as file:
                text = file.read(MAX_METADATA_BYTES)
            product_files = {
                name: href for name, href in members.items() if PurePosixPath(name).is_relative_to(metadata.parent)
            }
            scenes += _read_granules(path, text, product_files)
    return scenes


def parse_product_metadata(product: Path, metadata: bytes) -> Scene:
    """Parse a product's XML `metadata` into a scene without assets."""
    try:
        root = ElementTree.fromstring(metadata)
        acquisition_date = date.fromisoformat(root.findtext(".//PRODUCT_START_TIME", "")[:10])
        baseline = float(root.findtext(".//PROCESSING_BASELINE", ""))
        offsets = {float(tag.text or "") for tag in root.iter() if tag.tag in ("BOA_ADD_OFFSET", "RADIO_ADD_OFFSET")}
        quantification = float(
            root.findtext(".//BOA_QUANTIFICATION_VALUE") or root.findtext(".//QUANTIFICATION_VALUE") or 1e4
        )
    except (ElementTree.ParseError, ValueError) as error:
        raise ImageryError(f"{product}: its metadata is damaged ({error}). Download the product again.") from None
    if len(offsets) > 1:
        raise ImageryError(f"{product} gives its bands different offsets, which is not supported. Leave it out.")
    calibration = (
        Calibration(1 / quantification, offsets.pop() / quantification, "the product's metadata")
        if offsets
        else get_baseline_calibration(baseline)
    )
    name = root.findtext(".//PRODUCT_URI", product.name).removesuffix(".SAFE")
    datatake = root.find(".//Datatake")
    acquisition_id = parse_acquisition_id(name if datatake is None else datatake.get("datatakeIdentifier", name))
    cloud_percent = root.findtext(".//Cloud_Coverage_Assessment")
    processing = f"{baseline:05.2f} {root.findtext('.//GENERATION_TIME', '')}"
    return Scene(
        name,
        "product",
        {},
        acquisition_date,
        acquisition_id or str(acquisition_date),
        processing,
        float(cloud_percent) if cloud_percent else None,
        None,
        calibration,
    )


def parse_acquisition_id(name: str) -> str | None:
    """Return the satellite and datatake start in a datatake id or product name. Reprocessing changes neither."""
    match = re.search(r"(S2[A-D])_(?:MSIL\w\w_)?(\d{8}T\d{6})", name)
    return f"{match[1]}_{match[2]}" if match else None


def _read_granules(product: Path, metadata: bytes, files: dict[str, str]) -> list[Scene]:
    granules: dict[str, dict[str, Asset]] = {}
    for name in sorted(files):  # R10m sorts first, so each band's finest resolution is used
        match = re.search(r"GRANULE/([^/]+)/(IMG_DATA|QI_DATA)/(?:R\d0m/)?([^/.][^/]*)\.(?:jp2|tif)$", name)
        if not match:
            continue
        assets = granules.setdefault(match[1], {})
        if match[2] == "IMG_DATA" and (band := sentinel2.match_band_name(match[3])):
            assets.setdefault(band, Asset(files[name]))
        elif match[3] == "MSK_CLASSI_B00":
            assets |= {
                layer: Asset(files[name], band_number) for band_number, layer in enumerate(sentinel2.CLASSI_LAYERS, 1)
            }
    if not granules:
        raise ImageryError(
            f"{product} has metadata but no images under GRANULE/*/IMG_DATA. Download the whole product."
        )
    scenes = [parse_product_metadata(product, metadata) for _ in granules]
    for scene, (granule, assets) in zip(scenes, granules.items(), strict=True):
        scene.assets = assets
        scene.id += f"/{granule}" if len(granules) > 1 else ""
    return scenes
