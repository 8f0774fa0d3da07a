"""Cloud Optimized GeoTIFFs, with the colours and class names that QGIS shows."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.windows import Window

from .. import __version__
from ..core.legend import Legend
from ..errors import OutputError
from .tile_store import RasterSpec

CREATOR_TAG = "GEE_LULC"
CONFIDENCE_NODATA = 255


def get_map_raster_specs(legend: Legend) -> list[RasterSpec]:
    return [
        RasterSpec("classification", ["class"], legend.dtype, legend.nodata),
        RasterSpec("confidence", ["confidence"], "uint8", CONFIDENCE_NODATA),
    ]


def write_cog(
    mosaic: Path, target: Path, threads: int, tags: Mapping[str, object] | None = None, legend: Legend | None = None
) -> None:
    tagged_vrt = mosaic.with_suffix(".described.vrt")
    shutil.copyfile(mosaic, tagged_vrt)
    try:
        with rasterio.open(tagged_vrt, "r+") as source:
            source.update_tags(**{CREATOR_TAG: __version__}, **(tags or {}))
            if legend:
                source.write_colormap(1, {map_class.code: (*map_class.rgb, 255) for map_class in legend})
                source.update_tags(1, **{f"CLASS_{map_class.code}": map_class.name for map_class in legend})
                source.update_tags(1, **{f"GROUP_{entry.code}": entry.group for entry in legend if entry.group})
        # Level 1 takes half the time of the default, for files a few percent larger.
        with rasterio.Env(GDAL_PAM_ENABLED="NO", COG_TMP_COMPRESSION="NONE"):
            rasterio.shutil.copy(
                tagged_vrt,
                target,
                driver="COG",
                compress="deflate",
                level=1,
                blocksize=256,  # half the default's padding at the edges, in every overview
                bigtiff="if_safer",
                predictor="no" if legend else "yes",
                resampling="nearest",
                num_threads=threads,
            )
        with rasterio.open(target) as dataset:  # GDAL can miss a failure in its last writes
            dataset.read(window=Window(dataset.width - 1, dataset.height - 1, 1, 1))
    except (RasterioError, CPLE_BaseError, SystemError) as error:
        raise make_write_error(target, error) from error


def make_write_error(path: Path, error: Exception) -> OutputError:
    """Return the error for a failed write by GDAL, which reports no errno."""
    return OutputError(
        f"{path.name} could not be written ({error}). Usually the disk is full, or limits the size of a file. "
        "Free some space or lift the limit, and run again: earlier outputs are unchanged."
    )


def write_class_names(legend: Legend, raster: Path) -> None:
    """Write the class names to the .aux.xml sidecar that GDAL, QGIS and ArcGIS read. GeoTIFF has no tag for them."""
    root = Element("PAMDataset")
    band = SubElement(root, "PAMRasterBand", band="1")
    names = {map_class.code: map_class.name for map_class in legend}
    categories = SubElement(band, "CategoryNames")
    for code in range(max(names) + 1):
        SubElement(categories, "Category").text = names.get(code, "")
    table = SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
    # Each column's name, GDALRATFieldType and GDALRATFieldUsage.
    columns = [("Value", 0, 5), ("Class", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8)]
    for index, column in enumerate(columns):
        definition = SubElement(table, "FieldDefn", index=str(index))
        for tag, text in zip(("Name", "Type", "Usage"), column, strict=True):
            SubElement(definition, tag).text = str(text)
    for index, map_class in enumerate(legend):
        row = SubElement(table, "Row", index=str(index))
        for value in (map_class.code, map_class.name, *map_class.rgb):
            SubElement(row, "F").text = str(value)
    ElementTree(root).write(f"{raster}.aux.xml", encoding="utf-8")
