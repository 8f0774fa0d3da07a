"""Read the names of a class raster's codes from its tags and sidecar files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from .._utils.urls import is_url
from ..core.legend import normalise_label
from ..io.raster_header import read_raster

Entries = Iterator[tuple[object, object]]  # unparsed (code, name) pairs

# Attribute table columns that hold the class name, most specific first.
_NAME_COLUMN_PATTERNS = (r"class.?names?$", r"name|label", r"class|cover|land|lulc|categ|legend|desc|type", "")
_COLOUR_COLUMNS = re.compile(r"red|green|blue|alpha|opacity|rgb|hex|colou?r")


def read_class_names(href: str | Path) -> dict[int, str]:
    """Return the names of a raster's codes. The first source whose name is not just the code takes precedence.

    The order is CLASS_n tags, .aux.xml, .vat.dbf, ENVI header and .qml. A damaged sidecar is ignored, as in GDAL.
    """
    sources = [_read_tags(str(href))]
    if not is_url(str(href)):
        readers = {".aux.xml": _read_pam, ".vat.dbf": _read_vat, ".hdr": _read_envi_header, ".qml": _read_qml}
        sources += [read(path) for suffix, read in readers.items() for path in _find_sidecars(Path(href), suffix)]
    names: dict[int, str] = {}
    for source in sources:
        with suppress(ElementTree.ParseError):
            for value, text in source:
                code, name = normalise_label(value), normalise_label(text)
                if isinstance(code, int) and name is not None and names.get(code, str(code)) == str(code):
                    names[code] = str(name)
    return dict(sorted(names.items()))


def _find_sidecars(raster_path: Path, suffix: str) -> list[Path]:
    # GDAL and ArcGIS append to the whole file name. QGIS and ENVI may also replace its extension.
    stems = [raster_path.name, *([raster_path.stem] if suffix in (".hdr", ".qml") else [])]
    paths = [raster_path.parent / (stem + variant) for stem in stems for variant in (suffix, suffix.upper())]
    return [path for path in paths if path.is_file()][:1]


def _read_tags(href: str) -> Entries:
    tags = read_raster(href, lambda dataset: dataset.tags() | dataset.tags(1))
    return ((match[1], name) for key, name in tags.items() if (match := re.fullmatch(r"CLASS_(\d+)", key)))


def _read_pam(path: Path) -> Entries:
    """Yield the entries of GDAL's attribute table, then its category names."""
    band = ElementTree.parse(path).find("PAMRasterBand")
    if band is None:
        return
    # A column's usage is 5 for the value and 2 for the name, but ArcGIS leaves both at 0. Type 2 is text.
    fields = [{child.tag: (child.text or "").lower() for child in field} for field in band.findall("*/FieldDefn")]
    value_index, name_index = (
        next((index for tag, text in criteria for index, field in enumerate(fields) if field.get(tag) == text), None)
        for criteria in ([("Usage", "5"), ("Name", "value")], [("Usage", "2"), ("Type", "2")])
    )
    for row in band.findall("*/Row"):
        cells: dict[int | None, str | None] = {index: cell.text for index, cell in enumerate(row)}
        yield row.get("index") if value_index is None else cells.get(value_index), cells.get(name_index)
    yield from enumerate(category.text for category in band.findall("*/Category"))


def _read_vat(path: Path) -> Entries:
    """Yield the entries of an ArcGIS value attribute table."""
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        table = pyogrio.read_dataframe(path, read_geometry=False).rename(columns=str.lower)
    except (DataLayerError, DataSourceError, UnicodeError):
        return
    text_columns = [
        column
        for column in table.columns
        if not _COLOUR_COLUMNS.fullmatch(column) and table[column].dtype.kind == "O" and table[column].notna().any()
    ]
    candidates = [column for pattern in _NAME_COLUMN_PATTERNS for column in text_columns if re.search(pattern, column)]
    if "value" in table and candidates:
        yield from zip(table["value"], table[candidates[0]], strict=True)


def _read_envi_header(path: Path) -> Entries:
    content = path.read_bytes()
    try:
        text = content.decode("utf-8")
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    if match := re.search(r"(?im)^\s*class names\s*=\s*\{([^}]*)\}", text):
        yield from enumerate(match[1].split(","))


def _read_qml(path: Path) -> Entries:
    """Yield the labels of a QGIS style's paletted or pseudocolour renderer."""
    root = ElementTree.parse(path)
    for entry in [*root.findall(".//colorPalette/paletteEntry"), *root.findall(".//colorrampshader/item")]:
        value, label = entry.get("value"), entry.get("label", "")
        if re.search(r"[^\W\d_]", label.replace("inf", "")):  # QGIS's default labels are values or ranges
            yield value, re.sub(rf"^{re.escape(str(normalise_label(value)))}\s*[-–:=.]?\s+", "", label)
