"""A process that imports the digitiser while the server starts, and then becomes the first tab's kernel."""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module


class SpareKernel:
    def __init__(self) -> None:
        # On Windows, a kernel must inherit handles from Jupyter's own launcher.
        self._process = (
            subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, start_new_session=True)
            if os.name == "posix"
            else None
        )

    def launch_kernel(self, arguments: list[str], environment: dict[str, str], cwd: str) -> subprocess.Popen | None:
        """Start ipykernel with `arguments`, and return its process. Return None if it is used up or has exited."""
        process, self._process = self._process, None
        if process is None or process.poll() is not None:
            return None
        assert process.stdin
        with process.stdin:
            environment = environment | {"JPY_PARENT_PID": str(os.getpid())}  # so that it exits with the server
            process.stdin.write(json.dumps([arguments, environment, cwd]).encode())
        return process

    def close(self) -> None:
        if process := self._process:
            process.kill()
            process.communicate()


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Skip collections during imports, which make many objects and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_kernel() -> None:
    with suspend_garbage_collection(), suppress(Exception):  # the page's own import reports an error
        import_module("ipykernel.kernelapp")
        import_module(".app", __package__)
    if not (request := sys.stdin.read()):  # the server has exited
        return
    from ipykernel.kernelapp import IPKernelApp
    from ipywidgets import register_comm_target

    arguments, environment, cwd = json.loads(request)
    os.environ.update(environment)
    os.chdir(cwd)
    app = IPKernelApp.instance(parent_handle=int(environment["JPY_PARENT_PID"]))
    app.initialize(arguments)
    register_comm_target()  # ipywidgets does this on import only if a kernel is running
    app.start()


if __name__ == "__main__":
    run_kernel()
