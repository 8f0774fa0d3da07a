"""The queue of unsaved drawings. It is persisted in the user's cache directory, so it survives a kernel restart."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import shapely
from platformdirs import user_cache_path

from .._utils.files import write_json
from .geometry import is_degenerate


@dataclass(frozen=True)
class Drawing:
    wkt: str  # in degrees
    class_name: str
    replaces: str | None = None  # the key of the shape whose geometry it replaces

    @property
    def lonlat(self) -> shapely.Geometry:
        return shapely.from_wkt(self.wkt)


class PendingDrawings:
    def __init__(self, output_directory: Path) -> None:
        self._cache_directory = user_cache_path("gee-lulc") / "unsaved" / _hash_text(str(output_directory))
        self.drawings: list[Drawing] = []
        with suppress(OSError):
            for path in sorted(self._cache_directory.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime_ns):
                with suppress(ValueError):  # a power failure can truncate a file
                    self.drawings.append(Drawing(**json.loads(path.read_bytes())))
        self._persisted = set(self.drawings)
        for drawing in list(self.drawings):
            if is_degenerate(drawing.lonlat):  # previous releases queued these
                self.remove_drawing(drawing)

    def refresh_drawings(self) -> None:
        """Remove the drawings that another digitiser has saved or undone. Remove none if the directory is missing."""
        with suppress(OSError):
            names = {path.name for path in self._cache_directory.iterdir()}
            for drawing in [pending for pending in self._persisted if self._get_cache_path(pending).name not in names]:
                self.remove_drawing(drawing)

    def add_drawing(self, drawing: Drawing) -> None:
        for superseded in [
            pending for pending in self.drawings if drawing.replaces and pending.replaces == drawing.replaces
        ]:
            self.remove_drawing(superseded)
        self.drawings.append(drawing)
        with suppress(OSError):  # if the disk is full, the drawing is queued in memory only
            self._cache_directory.mkdir(parents=True, exist_ok=True)
            write_json(self._get_cache_path(drawing), asdict(drawing))
            self._persisted.add(drawing)

    def remove_drawing(self, drawing: Drawing) -> None:
        self.drawings = [pending for pending in self.drawings if pending != drawing]
        self._persisted.discard(drawing)
        with suppress(OSError):
            self._get_cache_path(drawing).unlink()

    def _get_cache_path(self, drawing: Drawing) -> Path:
        return self._cache_directory / f"{_hash_text(repr(drawing))}.json"


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
