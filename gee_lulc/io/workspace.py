"""The output directory: locking, reuse of stages, and replacement of previous outputs.

Files are staged in a hidden subdirectory, and only complete sets are published. `run.json` records the digest of each
published file, which distinguishes outputs from the user's files, and current outputs from stale ones.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .. import __version__
from .._utils.files import translate_disk_errors, write_json
from .._utils.formatting import format_list
from .._utils.hashing import compute_file_digest
from ..errors import OutputError

RECORD_NAME = "run.json"
WORK_DIRECTORY_NAME = ".gee-lulc"
SUPERSEDED_DIRECTORY_NAME = "superseded"
_CACHE_SUFFIX = ".cache"
_SIDECAR_SUFFIX = ".aux.xml"  # QGIS rewrites these whenever it opens a raster
# GDAL's statistics and overviews, which would describe the replaced raster.
_DERIVED_SUFFIXES = (_SIDECAR_SUFFIX, ".ovr")

logger = logging.getLogger(__name__)


class Workspace:
    def __init__(self, output_directory: Path, file_name: str | None = None) -> None:
        """With `file_name`, the workspace owns that file and its companions in a directory of the user's."""
        self.directory = output_directory
        self.work_directory = _get_work_directory(output_directory, file_name)
        self.staging_directory = self.work_directory / "staged"
        self._record_name = (
            (self.work_directory / RECORD_NAME).relative_to(output_directory).as_posix() if file_name else RECORD_NAME
        )
        self._inputs: set[Path] = set()
        self._digest_tasks: dict[str, Future[str]] = {}
        self.record = self._read_record()

    @classmethod
    @contextmanager
    def lock_directory(cls, output_directory: Path, file_name: str | None = None) -> Iterator["Workspace"]:
        """Lock `output_directory`, clear its staging directory and yield the workspace.

        Raises `OutputError` if another process holds the lock.
        """
        with translate_disk_errors(output_directory):
            work_directory = _get_work_directory(output_directory, file_name)
            work_directory.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(work_directory / "lock").acquire(blocking=False)
            except Timeout:
                raise OutputError(
                    f"Another run is writing to {output_directory / (file_name or '')}. "
                    "Wait for it to end, or choose another output folder."
                ) from None
            with lock:
                workspace = cls(output_directory, file_name)
                shutil.rmtree(workspace.staging_directory, ignore_errors=True)
                workspace.staging_directory.mkdir()
                yield workspace

    def make_stage_directory(self, stage: str, key: str, is_persistent: bool = False) -> Path:
        """Create and return the work directory of `stage`, and delete those that it has for other keys.

        Unless `is_persistent`, the directory is deleted when files are next published.
        """
        directory = self.work_directory / f"{stage}-{key}{_CACHE_SUFFIX * is_persistent}"
        for stale in set(directory.parent.glob(f"{stage}-*")) - {directory}:
            shutil.rmtree(stale)
        directory.mkdir(exist_ok=True)
        return directory

    def delete_stage_directories(self, include_persistent: bool = False) -> None:
        for directory in self.work_directory.glob("*-*"):
            if include_persistent or directory.suffix != _CACHE_SUFFIX:
                shutil.rmtree(directory, ignore_errors=True)

    def is_stage_current(self, stage: str, key: str) -> bool:
        """Return whether `stage` was published with this `key`, and all of its files exist and are unedited."""
        entry = self._stages.get(stage, {})
        return entry.get("key") == key and all(
            (self.directory / name).is_file() if name.endswith(_SIDECAR_SUFFIX) else self.is_unedited(name)
            for name in entry["files"]
        )

    def validate_output_names(self, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        targets = {name: self.directory / name for name in [*names, self._record_name]}
        self._inputs |= {path.resolve() for path in inputs}
        if conflicts := [path for path in targets.values() if path.resolve() in self._inputs]:
            raise OutputError(
                f"{format_list(conflicts)} is an input, and would be overwritten. Choose another output folder."
            )
        owned_names = {*self._published_names, *([self._record_name] if self.record else [])}
        if unowned_names := [
            name for name, path in targets.items() if os.path.lexists(path) and name not in owned_names
        ]:
            raise OutputError(
                f"{self.directory} already has {format_list(unowned_names)}, which gee-lulc did not write there. "
                "Move that away, or choose another output folder."
            )

    def adopt_files(self, digests: dict[str, str]) -> None:
        """Record these files as previous outputs, unless already recorded. A mismatched digest marks one as edited."""
        if files := {name: digest for name, digest in digests.items() if name not in self._published_names}:
            self.record = self.record | {"stages": self._stages | {"adopted": {"key": "", "files": files}}}

    def list_stages(self, key: str) -> list[str]:
        """Return the names of the published stages that have this key."""
        return [stage for stage, entry in self._stages.items() if entry["key"] == key]

    def is_unedited(self, name: str) -> bool:
        path = self.directory / name
        return path.is_file() and any(
            name in entry["files"] and entry["files"][name] == compute_file_digest(path)
            for entry in self._stages.values()
        )

    def start_digest(self, name: str) -> None:
        """Hash a large staged file in the background. It must not change again before it is published."""
        executor = ThreadPoolExecutor(1)
        self._digest_tasks[name] = executor.submit(compute_file_digest, self.staging_directory / name)
        executor.shutdown(wait=False)

    def _get_staged_digest(self, name: str) -> str:
        task = self._digest_tasks.pop(name, None)
        return task.result() if task else compute_file_digest(self.staging_directory / name)

    def publish_files(
        self,
        record: dict[str, Any],
        stages: dict[str, tuple[str, list[str]]],
        keep: list[str],
        delete_outdated: bool = False,
    ) -> None:
        """Publish the staged files. `stages` gives each new stage's key and files; `keep` names the reused stages.

        Old files are moved out before any new file is moved in, so the directory never mixes two runs, even if the
        process is killed. If a move fails, all moves are rolled back. Old files that are edited or not regenerated
        remain in `superseded/`; with `delete_outdated`, only the edited ones do.
        """
        new_names = [name for _, names in stages.values() for name in names]
        self.validate_output_names(new_names)
        entries = {
            stage: entry
            for stage, entry in self._stages.items()
            if stage in keep or any((self.directory / name).resolve() in self._inputs for name in entry["files"])
        }
        old_names = [name for stage, entry in self._stages.items() if stage not in entries for name in entry["files"]]
        for stage, (key, names) in stages.items():
            entries[stage] = {
                "key": key,
                "files": {name: self._get_staged_digest(name) for name in names},
            }
        record = {"gee_lulc": __version__, **record, "stages": entries}
        write_json(self.staging_directory / RECORD_NAME, record)

        derived_names = [
            name + suffix for name in old_names if name.lower().endswith(".tif") for suffix in _DERIVED_SUFFIXES
        ]
        old_names = [
            name
            for name in dict.fromkeys([*reversed(old_names), *derived_names])
            if os.path.lexists(self.directory / name)
        ]
        disposable = {name for name in old_names if (delete_outdated or name in new_names) and self.is_unedited(name)}
        superseded_directory = self.directory / SUPERSEDED_DIRECTORY_NAME / f"{datetime.now():%Y-%m-%d-%H%M%S-%f}"
        try:
            self._swap_files(old_names, new_names, superseded_directory)
            for name in disposable:
                (superseded_directory / name).unlink()
        finally:
            _remove_empty_directories(superseded_directory)
        if superseded_names := sorted(set(old_names) - disposable):
            logger.warning(
                "Moved edited or outdated outputs to %s: %s.", superseded_directory, format_list(superseded_names)
            )
        self.record = record
        self.delete_stage_directories()

    def publish_extra_files(self, key: str, name: str, *companion_names: str) -> Path:
        """Publish staged files, keeping all other outputs. They remain until `key` changes or they are regenerated."""
        self.publish_files(
            self.record, {name: (key, [name, *companion_names])}, [stage for stage in self._stages if stage != name]
        )
        return self.directory / name

    def _swap_files(self, old_names: list[str], new_names: list[str], backup_directory: Path) -> None:
        record_path, record_backup = (
            self.directory / self._record_name,
            self.staging_directory / f"previous-{RECORD_NAME}",
        )
        with ExitStack() as rollback:

            def move_file(source: Path, target: Path) -> None:
                _move_file(source, target)
                rollback.callback(target.replace, source)

            for name in old_names:
                move_file(self.directory / name, backup_directory / name)
            # The record is copied, not moved: without one, the files that are kept would count as the user's.
            had_record = record_path.exists() and shutil.copyfile(record_path, record_backup)
            _move_file(self.staging_directory / RECORD_NAME, record_path)
            rollback.callback(lambda: record_backup.replace(record_path) if had_record else record_path.unlink())
            for name in new_names:
                move_file(self.staging_directory / name, self.directory / name)
            rollback.pop_all()

    @property
    def _stages(self) -> dict[str, Any]:
        return self.record.get("stages", {})

    @property
    def _published_names(self) -> set[str]:
        return {name for stage in self._stages.values() for name in stage["files"]}

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.directory / self._record_name).read_bytes())
            names = [Path(name) for stage in record["stages"].values() for name in stage["files"]]
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return {}
        has_safe_paths = not any(name.is_absolute() or ".." in name.parts for name in names)
        return record if "gee_lulc" in record and has_safe_paths else {}


def _get_work_directory(output_directory: Path, file_name: str | None) -> Path:
    return (
        output_directory / WORK_DIRECTORY_NAME / "written" / file_name
        if file_name
        else output_directory / WORK_DIRECTORY_NAME
    )


def _remove_empty_directories(root: Path) -> None:
    for directory in [*sorted(root.rglob("*/"), reverse=True), root, root.parent]:
        with suppress(OSError):
            directory.rmdir()


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
