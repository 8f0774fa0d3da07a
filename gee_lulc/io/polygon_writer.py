"""Stream batches of classified polygons to a vector file."""

import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from ..core.legend import Legend
from ..errors import OutputError
from ..geo.grid import LONLAT, parse_crs
from .cog import make_write_error
from .csv_writer import write_csv
from .kml_writer import write_kml

SCHEMA = pa.schema({"code": pa.int32(), "name": pa.string(), "hectares": pa.float64(), "geometry": pa.large_binary()})


@dataclass(frozen=True)
class VectorFormat:
    driver: str
    is_lonlat: bool = False  # the format has no other CRS
    options: dict[str, str] = field(default_factory=dict)
    companion_suffixes: tuple[str, ...] = ()  # including those that other programs add, and that would be outdated
    archived_suffix: str = ""  # if set, the file is a zip of this format


_SHAPEFILE_OPTIONS = {"ENCODING": "UTF-8", "2GB_LIMIT": "YES"}
_GEOJSON = VectorFormat("GeoJSON", True, {"COORDINATE_PRECISION": "9"})
FORMATS = {
    ".gpkg": VectorFormat("GPKG", companion_suffixes=(".gpkg-wal",)),
    ".shp": VectorFormat(
        "ESRI Shapefile", False, _SHAPEFILE_OPTIONS, (".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn", ".sbx")
    ),
    ".zip": VectorFormat("ESRI Shapefile", options=_SHAPEFILE_OPTIONS, archived_suffix=".shp"),
    ".fgb": VectorFormat("FlatGeobuf"),
    ".parquet": VectorFormat("Parquet"),
    ".geoparquet": VectorFormat("Parquet"),
    ".geojson": _GEOJSON,
    ".json": _GEOJSON,
    ".kml": VectorFormat("KML", True),
    ".kmz": VectorFormat("KML", True, archived_suffix=".kml"),
    ".csv": VectorFormat("CSV", True),
}


def write_polygons(path: Path, batches: Iterator[pa.RecordBatch], crs: str, legend: Legend) -> None:
    """Write `batches`, which have `SCHEMA`, in the format of the suffix of `path`."""
    vector_format = FORMATS[path.suffix.lower()]
    rows = (row for batch in batches for row in batch.to_pylist())
    if vector_format.archived_suffix:
        directory = path.with_name(f"{path.name}.members")
        directory.mkdir()
        write_polygons(directory / path.with_suffix(vector_format.archived_suffix).name, batches, crs, legend)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for member in sorted(directory.iterdir()):
                archive.write(member, member.name)
                member.unlink()
    elif vector_format.driver == "Parquet":  # pyogrio's GDAL lacks this driver
        _write_parquet(path, batches, crs)
    elif vector_format.driver == "CSV":
        rows = (row | {"wkt": shapely.to_wkt(shapely.from_wkb(row["geometry"]), 9)} for row in rows)
        write_csv(path, ("code", "name", "hectares", "wkt"), rows)
    elif vector_format.driver == "KML":
        write_kml(path, rows, legend)
    else:
        _write_with_gdal(path, batches, LONLAT if vector_format.is_lonlat else crs, vector_format)


def _write_parquet(path: Path, batches: Iterator[pa.RecordBatch], crs: str) -> None:
    column = {"encoding": "WKB", "geometry_types": ["Polygon"], "crs": parse_crs(crs).to_json_dict()}
    metadata = {"version": "1.0.0", "primary_column": "geometry", "columns": {"geometry": column}}
    schema = SCHEMA.with_metadata({"geo": json.dumps(metadata)})
    with pq.ParquetWriter(path, schema, use_dictionary=["code", "name"]) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_with_gdal(path: Path, batches: Iterator[pa.RecordBatch], crs: str, vector_format: VectorFormat) -> None:
    if "!" in str(path):  # pyogrio takes it for the end of an archive's name, and writes elsewhere
        raise OutputError(f"GDAL can't write {path.name} to this location. Give a path without '!'.")
    errors: list[BaseException] = []

    def iter_until_error() -> Iterator[pa.RecordBatch]:
        try:
            yield from batches
        except (Exception, KeyboardInterrupt) as error:  # Arrow's C stream would lose its type
            errors.append(error)

    # GDAL writes a shapefile's suffix in lower case.
    plain_path = path.with_suffix(path.suffix.lower())
    layer = path.stem if path.stem[0].isalpha() and not path.stem.lower().startswith(("gpkg", "sqlite")) else "polygons"
    try:
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(SCHEMA, iter_until_error()),
            plain_path,
            layer,
            vector_format.driver,
            geometry_name="geometry",
            geometry_type="Polygon",
            crs=crs,
            layer_options=vector_format.options,
        )
    except (DataSourceError, DataLayerError) as error:
        errors.append(make_write_error(path, error))
    if errors:
        raise errors[0]
    plain_path.replace(path)
