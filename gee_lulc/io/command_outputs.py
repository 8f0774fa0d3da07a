"""Write a command's output file or directory atomically, replacing only that command's previous output."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import OutputError
from .raster import limit_gdal_cache
from .workspace import Workspace

RUN_MAP_NAMES = ("classification.tif", "groups.tif")


def get_confidence_path(map_path: Path) -> Path:
    """Return the path of the confidence raster that belongs to a class map."""
    return map_path.with_name("confidence.tif" if map_path.name in RUN_MAP_NAMES else f"{map_path.stem}_confidence.tif")


@contextmanager
def open_file_workspace(output_path: Path, suffixes: tuple[str, ...], inputs: list[Path]) -> Iterator[Workspace]:
    """Validate `output_path`, and yield the workspace that owns it."""
    if output_path.resolve() in {path.resolve() for path in inputs}:
        raise OutputError(f"{output_path} is the input, and an input is never overwritten. Choose another name.")
    if output_path.suffix.lower() not in suffixes:
        raise OutputError(f"{output_path} is the wrong kind of file. Give a name that ends in {suffixes[0]}.")
    with limit_gdal_cache(), Workspace.lock_directory(output_path.parent, output_path.name) as workspace:
        # Version 0.1.0 recorded the digest in this file.
        digest_path = workspace.work_directory.with_name(f"{output_path.name}.sha256")
        if digest_path.is_file():
            workspace.adopt_files({output_path.name: digest_path.read_text()})
        yield workspace


@contextmanager
def open_output_file(
    output_path: Path, suffixes: tuple[str, ...], inputs: list[Path], companion_suffixes: tuple[str, ...] = ()
) -> Iterator[Path]:
    """Yield a staging path that is published as `output_path`, with any files beside it that have `companion_suffixes`.

    Raises `OutputError` if one of them exists and was edited, or was not written by gee-lulc.
    """
    with open_file_workspace(output_path, suffixes, inputs) as workspace:
        companions = [output_path.with_suffix(suffix) for suffix in companion_suffixes]
        for path in [output_path, *companions]:
            if os.path.lexists(path) and not workspace.is_unedited(path.name):
                raise OutputError(
                    f"{path} exists, and has been edited or was not written by gee-lulc. "
                    "Move it, or choose another name."
                )
        yield workspace.staging_directory / output_path.name
        names = [path.name for path in companions if (workspace.staging_directory / path.name).exists()]
        workspace.publish_files({}, {"file": ("", [*names, output_path.name])}, keep=[])


@contextmanager
def open_output_directory(
    output_directory: Path, command: str, names: list[str], inputs: list[Path]
) -> Iterator[Workspace]:
    """Yield a workspace, and publish those of `names` that are staged if the block succeeds."""
    with limit_gdal_cache(), Workspace.lock_directory(output_directory) as workspace:
        if workspace.record and workspace.record.get("command") != command:
            raise OutputError(
                f"{output_directory} holds the results of another command, which `gee-lulc {command}` would "
                f"replace. Choose another output folder, such as {output_directory / command}."
            )
        workspace.validate_output_names(names, inputs)
        yield workspace
        record = {"command": command, "inputs": [str(path.absolute()) for path in inputs]}
        names = [name for name in names if (workspace.staging_directory / name).exists()]
        workspace.publish_files(record, {command: ("", names)}, keep=[], delete_outdated=True)
