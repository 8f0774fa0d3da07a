"""Edit single features of a GeoJSON or GeoPackage file atomically, preserving the rest of the file."""

import errno
import json
import os
import shutil
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import shapely
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from .._utils.files import write_atomic_file
from ..analysis.sample_metadata import GEOJSON_SUFFIXES
from ..config.objects import is_stored_object
from ..errors import OutputError

GEOPACKAGE_SUFFIX = ".gpkg"
LOCK_TIMEOUT_SECONDS = 3

FeatureRecord = dict[str, Any]  # a feature in its file's representation


class ConcurrentModificationError(OutputError):
    """A file changed after it was read."""


def get_file_state(path: Path) -> object:
    """Return a value that changes when `path` does. It covers the .dbf, and the write-ahead log that QGIS uses."""
    files = [path, path.with_name(f"{path.name}-wal"), path.with_suffix(".dbf")]
    stat_results = [file.stat() for file in files if file.is_file()]
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in stat_results if status.st_size]


def can_edit(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in GEOJSON_SUFFIXES:
        return not get_file_state(path) or b'"FeatureCollection"' in path.read_bytes()
    return suffix == GEOPACKAGE_SUFFIX and not is_stored_object(path)  # edits to a temporary file would be lost


@contextmanager
def acquire_edit_lock() -> Iterator[None]:
    """Serialise the read-modify-write cycles of all digitisers. The lock file is in the cache, not in the project."""
    try:
        with FileLock(user_cache_path("gee-lulc", ensure_exists=True) / "digitiser.lock", timeout=LOCK_TIMEOUT_SECONDS):
            yield
    except Timeout:
        raise OutputError("Another digitiser is still saving. Try again in a moment.") from None
    except OSError as error:
        raise _make_write_error(error.filename, error) from None


@contextmanager
def guard_file_write(path: Path) -> Iterator[None]:
    """Check that `path` is writable, create its parent directory, and convert write errors to `OutputError`."""
    try:
        # An atomic rename would replace even a read-only file.
        if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
            raise PermissionError(errno.EACCES, "it is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, sqlite3.Error, json.JSONDecodeError, UnicodeError) as error:
        raise _make_write_error(path, error) from None


def replace_text(path: Path, text: str, expected_state: object) -> None:
    """Write `text` to `path` atomically. Raise `ConcurrentModificationError` unless it is in `expected_state`."""
    with guard_file_write(path), write_atomic_file(path.resolve()) as temporary_path:
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        _validate_file_state(path, expected_state)


@contextmanager
def open_editor(path: Path, layer_name: str, expected_state: object) -> Iterator["GeoJsonEditor | GeoPackageEditor"]:
    """Yield an editor for a layer. Rows are numbered from 1, in the order of `read_layers` at `expected_state`."""
    with guard_file_write(path):
        if path.suffix.lower() in GEOJSON_SUFFIXES:
            content = path.read_bytes() if expected_state else b'{"type": "FeatureCollection"}'
            _validate_file_state(path, expected_state)
            editor = GeoJsonEditor(json.loads(content))
            yield editor
            replace_text(path, editor.to_json(), expected_state)
            return
        # Use a transaction, because a QGIS process that has the file open would not see a replacement file.
        with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            _validate_file_state(path, expected_state)
            yield GeoPackageEditor(database, layer_name)


class GeoJsonEditor:
    def __init__(self, collection: dict[str, Any]) -> None:
        self._features: list[FeatureRecord] = collection.pop("features", [])
        self._members = {name: value for name, value in collection.items() if name != "bbox"}

    def append_feature(self, geometry: shapely.Geometry, fields: dict[str, Any]) -> None:
        self._features.append({"type": "Feature", "properties": fields, "geometry": geometry.__geo_interface__})

    def update_feature(self, row: int, fields: dict[str, Any], geometry: shapely.Geometry | None = None) -> None:
        feature = self._features[row - 1]
        feature["properties"] = (feature.get("properties") or {}) | fields
        if geometry is not None:
            feature["geometry"] = geometry.__geo_interface__
            feature.pop("bbox", None)

    def remove_feature(self, row: int) -> FeatureRecord:
        return self._features.pop(row - 1)

    def restore_feature(self, row: int, record: FeatureRecord) -> None:
        self._features.insert(row - 1, record)

    def to_json(self) -> str:
        """Serialise the collection with one feature per line, which keeps diffs short."""
        dump = partial(json.dumps, ensure_ascii=False)
        return f'{dump(self._members)[:-1]}, "features": [\n' + ",\n".join(map(dump, self._features)) + "\n]}\n"


class GeoPackageEditor:
    """Edits with SQL, because pyogrio can only append to a layer or replace it."""

    def __init__(self, database: sqlite3.Connection, layer_name: str) -> None:
        self._execute_sql, self._table = database.execute, _quote_identifier(layer_name)
        self._geometry_column, self._geometry_type, self._srs_id, self._z_flag = self._execute_sql(
            "SELECT column_name, geometry_type_name, srs_id, z FROM gpkg_geometry_columns WHERE table_name = ?",
            [layer_name],
        ).fetchone()
        (self._id_column,) = self._execute_sql(
            "SELECT name FROM pragma_table_info(?) WHERE pk", [layer_name]
        ).fetchone()
        # The spatial index's triggers call these.
        database.create_function("ST_IsEmpty", 1, lambda blob: blob and _decode_geometry(blob).is_empty)
        for bound_index, name in enumerate(("ST_MinX", "ST_MinY", "ST_MaxX", "ST_MaxY")):
            database.create_function(name, 1, partial(_compute_bound, bound_index))
        self._execute_sql(
            "UPDATE gpkg_contents SET min_x = NULL, min_y = NULL, max_x = NULL, max_y = NULL, "
            "last_change = strftime('%Y-%m-%dT%H:%M:%fZ', 'now') WHERE table_name = ?",
            [layer_name],
        )

    def append_feature(self, geometry: shapely.Geometry, fields: dict[str, Any]) -> None:
        self._insert_record(fields | {self._geometry_column: self._encode_geometry(geometry)})

    def update_feature(self, row: int, fields: dict[str, Any], geometry: shapely.Geometry | None = None) -> None:
        values = fields if geometry is None else fields | {self._geometry_column: self._encode_geometry(geometry)}
        assignments = ", ".join(f"{_quote_identifier(name)} = ?" for name in values)
        self._execute_sql(
            f"UPDATE {self._table} SET {assignments} WHERE rowid = ?", [*values.values(), self._get_rowid(row)]
        )

    def remove_feature(self, row: int) -> FeatureRecord:
        cursor = self._execute_sql(f"SELECT * FROM {self._table} WHERE rowid = ?", [self._get_rowid(row)])
        record = dict(zip((column[0] for column in cursor.description), cursor.fetchone(), strict=True))
        self._execute_sql(f"DELETE FROM {self._table} WHERE rowid = ?", [record[self._id_column]])
        return record

    def restore_feature(self, row: int, record: FeatureRecord) -> None:
        conflicting_row = self._execute_sql(
            f"SELECT 1 FROM {self._table} WHERE rowid = ?", [record[self._id_column]]
        ).fetchone()
        self._insert_record(record | {self._id_column: None} if conflicting_row else record)

    def _insert_record(self, values: FeatureRecord) -> None:
        names, placeholders = ", ".join(map(_quote_identifier, values)), ", ".join("?" * len(values))
        self._execute_sql(f"INSERT INTO {self._table} ({names}) VALUES ({placeholders})", list(values.values()))

    def _get_rowid(self, row: int) -> int:
        return self._execute_sql(
            f"SELECT rowid FROM {self._table} ORDER BY rowid LIMIT 1 OFFSET ?", [row - 1]
        ).fetchone()[0]

    def _encode_geometry(self, geometry: shapely.Geometry) -> bytes:
        if self._geometry_type.upper() == "MULTIPOLYGON" and geometry.geom_type == "Polygon":
            geometry = shapely.MultiPolygon([geometry])
        geometry = shapely.force_3d(geometry) if self._z_flag == 1 else geometry
        # Version 0, little-endian, no envelope.
        return struct.pack("<2sBBi", b"GP", 0, 1, self._srs_id) + shapely.to_wkb(geometry, flavor="iso")


def _validate_file_state(path: Path, expected_state: object) -> None:
    if get_file_state(path) != expected_state:
        raise ConcurrentModificationError(
            f"{path} is being changed by another program. Try again when it has finished."
        )


def _decode_geometry(blob: bytes) -> shapely.Geometry:
    envelope_size = (0, 32, 48, 48, 64)[blob[3] >> 1 & 7]
    return shapely.from_wkb(blob[8 + envelope_size :], on_invalid="fix")


def _compute_bound(bound_index: int, blob: bytes) -> float:
    return _decode_geometry(blob).bounds[bound_index]


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _make_write_error(path: object, error: Exception) -> OutputError:
    return OutputError(
        f"{path} can't be written: {getattr(error, 'strerror', None) or error}. Check its permissions and the free "
        "space, and finish any edit of it in another program."
    )
