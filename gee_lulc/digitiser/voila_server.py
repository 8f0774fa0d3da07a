"""Serve the digitiser with Voilà as a one-cell notebook, on the loopback interface with token authentication."""

import asyncio
import logging
import secrets
import socket
import sys
import threading
import webbrowser
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..config.project import Project, ProjectLike
from ..errors import ProjectError, require_extra
from .spare_kernel import SpareKernel

with require_extra("notebook", "The digitiser"):
    import nbformat
    from jupyter_client.kernelspec import KernelSpecManager
    from tornado.httpserver import HTTPServer
    from tornado.ioloop import IOLoop, PeriodicCallback
    from traitlets.config import Config
    from voila.app import Voila

    from .change_sample import ChangeSample, is_change_sample
    from .imagery_loader import ImageryLoader
    from .kernels import KernelCuller, SpareKernelManager, UnloadHandler
    from .label_snapshot import LabelSnapshot
    from .point_legend import find_point_legend
    from .project_file import ProjectFile
    from .validation_points import ValidationPoints

    if find_spec("geemap") is None:  # the import takes seconds, and only the kernel needs it
        raise ModuleNotFoundError(name="geemap")

HOST = "127.0.0.1"
_CULL_INTERVAL_MILLISECONDS = 250
_KERNEL_TRANSPORT = "ipc" if sys.platform == "linux" else "tcp"  # on other platforms a socket path may be too long
# Voilà's page links to a font on a CDN. Only a basemap that the user selects may load from another origin.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; img-src * data: blob:; frame-ancestors 'none'"
)
_EXTENSIONS = [
    "@jupyter-widgets/jupyterlab-manager",
    "@voila-dashboards/widgets-manager8",
    "jupyter-leaflet",
    "anywidget",
]
_CELL_TEMPLATE = """\
import gee_lulc
from IPython.display import display
try:
    display(gee_lulc.Digitiser({project!r}, validation={validation!r}, working_directory={working_directory!r}))
except gee_lulc.LulcError as error:
    print(error)
"""


def run_server(
    project: ProjectLike, validation: str | Path | None, port: int, browser: bool, spare_kernel: SpareKernel
) -> None:
    points_path = None if validation is None else Path(validation).absolute()
    project_file = None if points_path and is_change_sample(points_path) else ProjectFile(project)
    if project_file and project_file.path is None:
        raise ProjectError("digitise needs a project file. For a project built in Python, use gee_lulc.Digitiser.")
    with _create_listener(port) as listener, TemporaryDirectory() as notebook_directory:
        _prepare_inputs(project_file.project if project_file else None, points_path)
        # The kernel runs in `notebook_directory`, so it needs absolute paths.
        source = _CELL_TEMPLATE.format(
            project=str(project_file.path) if project_file else "",
            validation=points_path and str(points_path),
            working_directory=str(Path.cwd()),
        )
        cell = nbformat.v4.new_code_cell(source)
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
        notebook = Path(notebook_directory) / "Digitiser.ipynb"
        nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=metadata), notebook)
        server = _Server(listener, browser, notebook, spare_kernel)
        asyncio.set_event_loop(asyncio.new_event_loop())
        server.start()


def _prepare_inputs(project: Project | None, points_path: Path | None) -> None:
    """Load the inputs before serving, so that progress and errors are reported in the terminal."""
    if project is None:
        assert points_path
        ChangeSample.from_path(points_path)
    elif points_path:
        find_point_legend(ValidationPoints(points_path).path, project, Path.cwd())
        ImageryLoader().load_required_imagery(project)
    else:
        LabelSnapshot(project)
        ImageryLoader().load_initial_imagery(project)


def _create_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise ProjectError(f"port: {port} can't be used ({error.strerror}). Choose another, or leave it out.") from None
    listener.setblocking(False)
    return listener


class _CurrentInterpreterSpecManager(KernelSpecManager):
    """Searches no kernel directories, so that "python3" resolves to this interpreter, which has gee_lulc."""

    def _kernel_dirs_default(self) -> list[str]:
        return []


class _Server(Voila):
    def __init__(self, listener: socket.socket, browser: bool, notebook: Path, spare_kernel: SpareKernel) -> None:
        options = {
            "kernel_spec_manager_class": _CurrentInterpreterSpecManager,
            "extension_allowlist": _EXTENSIONS,
            "show_tracebacks": True,
        }
        super().__init__(
            config=Config(
                {
                    "VoilaConfiguration": options,
                    "KernelManager": {"transport": _KERNEL_TRANSPORT},
                    "MultiKernelManager": {
                        "kernel_manager_class": f"{SpareKernelManager.__module__}.{SpareKernelManager.__name__}"
                    },
                }
            ),
            config_file_paths=[str(notebook.parent)],
            notebook_path=str(notebook),
            token=secrets.token_urlsafe(32),
            log_level=logging.ERROR,
            open_browser=browser,
            tornado_settings={
                "headers": {"Content-Security-Policy": _CONTENT_SECURITY_POLICY},
                "allow_remote_access": False,
                "ws_ping_interval": 0,
            },
        )
        self._listener, self.spare_kernel = listener, spare_kernel
        self.initialize([])

    def init_handlers(self) -> list[Any]:
        return [(r"/voila/api/shutdown/.*", UnloadHandler), *super().init_handlers()]

    def listen(self) -> None:
        """Serve on `_listener`. Voilà's implementation cannot use a port that the operating system assigns."""
        HTTPServer(self.app).add_socket(self._listener)
        url = f"http://{HOST}:{self._listener.getsockname()[1]}/?token={self.token}"
        print(f"The digitiser is at {url}\nEach change is saved as you make it. Press Ctrl-C to stop.", flush=True)
        if self.open_browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        self.ioloop = IOLoop.current()
        PeriodicCallback(KernelCuller(self.kernel_manager).cull_kernels, _CULL_INTERVAL_MILLISECONDS).start()
        try:
            self.ioloop.start()
        except KeyboardInterrupt:
            pass
        finally:
            self.stop()
