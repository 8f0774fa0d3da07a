"""The entry point of `gee-lulc digitise`. It starts a kernel before the server's imports, so that both overlap."""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ProjectError
from .spare_kernel import SpareKernel

if TYPE_CHECKING:
    from ..config.project import ProjectLike


def serve_digitiser(
    project: "ProjectLike" = "lulc.toml", *, validation: str | Path | None = None, port: int = 0, browser: bool = True
) -> None:
    """Print the digitiser's URL and serve it until Ctrl-C. In a notebook, use `Digitiser` instead.

    Args:
        project: The path of a project file or of its directory, or an unmodified `Project` loaded from one.
        validation: A GeoJSON or GeoPackage file of points to label. If None, polygons are drawn instead. The
            points of a change map need no `project`.
        port: The TCP port on 127.0.0.1. With 0, the operating system assigns one.
        browser: Whether to open the URL in the default browser.

    Raises:
        ProjectError: `project` has no file, `port` is unavailable, or an event loop is already running.
        LulcError: The imagery, the polygons or the `validation` file is invalid or unreadable.
    """
    _check_no_running_loop()
    with closing(SpareKernel()) as spare_kernel:
        from .voila_server import run_server

        run_server(project, validation, port, browser, spare_kernel)


def _check_no_running_loop() -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise ProjectError("digitise is for a terminal. In a notebook, end a cell with gee_lulc.Digitiser(project).")
