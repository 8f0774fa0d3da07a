"""Start each tab's kernel, and shut it down when the tab is reloaded, closed or abandoned while loading."""

import time
from typing import Any

from jupyter_client.provisioning import LocalProvisioner
from jupyter_server.base.handlers import APIHandler
from jupyter_server.services.kernels.kernelmanager import ServerKernelManager
from tornado import web

DISCONNECT_TIMEOUT_SECONDS = 3  # lets the kernel process the tab's last messages, and a websocket reconnect
CONNECT_TIMEOUT_SECONDS = 60  # a page connects only after its cell has run and its scripts have loaded


class SpareKernelManager(ServerKernelManager):
    """Uses the server's `spare_kernel` for the first tab."""

    async def _async_launch_kernel(self, kernel_cmd: list[str], **options: Any) -> None:
        arguments, provisioner = ["-f", self.connection_file], self.provisioner
        server: Any = self.parent.parent  # type: ignore[union-attr]
        process = isinstance(provisioner, LocalProvisioner) and server.spare_kernel.launch_kernel(
            arguments, options["env"], str(options.get("cwd") or ".")
        )
        if not process:
            return await super()._async_launch_kernel(kernel_cmd, **options)
        assert isinstance(provisioner, LocalProvisioner)
        provisioner.process, provisioner.pid, provisioner.pgid = process, process.pid, process.pid
        return None


class KernelCuller:
    """Jupyter's culler measures inactivity, but a digitiser's kernel is active whenever another tab saves."""

    def __init__(self, kernel_manager: Any) -> None:
        self._kernel_manager = kernel_manager
        self._deadlines: dict[str, float] = {}
        self._connected_ids: set[str] = set()

    async def cull_kernels(self) -> None:
        for kernel in self._kernel_manager.list_kernels():
            kernel_id, now = kernel["id"], time.monotonic()
            if kernel["connections"]:
                self._connected_ids.add(kernel_id)
            if kernel["connections"] or kernel["execution_state"] == "busy":
                self._deadlines.pop(kernel_id, None)
                continue
            timeout = DISCONNECT_TIMEOUT_SECONDS if kernel_id in self._connected_ids else CONNECT_TIMEOUT_SECONDS
            if now > self._deadlines.setdefault(kernel_id, now + timeout):
                await self._kernel_manager.shutdown_kernel(kernel_id)


class UnloadHandler(APIHandler):
    """Acknowledges Voilà's shutdown request and leaves the shutdown to `KernelCuller`.

    Voilà's handler would interrupt a save in progress. It also requires an XSRF cookie that its page never sets.
    """

    def check_xsrf_cookie(self) -> None:
        """Skip the XSRF check, because the request changes no state."""

    @web.authenticated
    def post(self) -> None:
        self.set_status(204)
        self.finish()
