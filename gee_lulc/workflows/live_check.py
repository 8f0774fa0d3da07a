"""The command `check --live`: test the engine's assumptions on the Earth Engine service."""

import platform
import re
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from importlib.metadata import version

from .. import __version__
from .._utils.parallel import open_thread_pool
from .._utils.urls import redact_secrets
from ..config.project import Project
from ..engines.earthengine import client
from ..engines.earthengine.assumptions import list_checks
from ..errors import LulcError, RemoteComputationError
from ..reporting.results import CommandResult
from .project_inputs import read_aoi

TIMEOUT_SECONDS = 50
# Account names, Cloud projects and access tokens, as the service's messages quote them.
_IDENTIFIER = re.compile(
    r"[\w.+-]+@[\w.-]+|(?:(?<=projects/)|(?<=users/))[\w.:-]+|(?<=[Pp]roject )['\"]?[\w.:-]{5,}\w['\"]?"
    r"|\b\d{10,13}\b(?!\.\d)|ya29\.\S+"
)


@dataclass(frozen=True, repr=False)
class LiveCheckResult(CommandResult):
    """The result of `check --live`. It names no account, Cloud project or credential."""

    versions: dict[str, str]
    checks: list[dict[str, str]]  # assumption, status ("passed", "failed" or "timed out") and detail
    concurrency_limit: int | None  # if the service refused more concurrent requests

    @property
    def has_passed(self) -> bool:
        return all(check["status"] == "passed" for check in self.checks)

    def __repr__(self) -> str:
        lines = [", ".join(f"{name} {number}" for name, number in self.versions.items())]
        for check in self.checks:
            lines.append(f"{check['status']:9}  {check['assumption']}")
            lines += [f"{'':9}  {check['detail']}"] if check["detail"] else []
        if self.concurrency_limit:
            lines.append(f"HTTP 429 limited the concurrent requests to {self.concurrency_limit}.")
        passed_count = sum(check["status"] == "passed" for check in self.checks)
        return "\n".join([*lines, f"{passed_count} of {len(self.checks)} checks passed."])


def check_live_service(project: Project) -> LiveCheckResult:
    """Connect and read the AOI within the checks, so that their errors are redacted and their time is limited too."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with open_thread_pool(project.earthengine.requests) as pool:
        futures = {"The account can use Earth Engine": (connection := pool.submit(client.connect_client, project))}
        if wait([connection], TIMEOUT_SECONDS).done and not connection.exception():
            futures |= {assumption: pool.submit(check) for assumption, check in list_checks(project, read_aoi).items()}
            wait(futures.values(), deadline - time.monotonic())
        records = [{"assumption": name} | _describe_outcome(future, project) for name, future in futures.items()]
    versions = {"gee-lulc": __version__, "earthengine-api": version("earthengine-api")}
    limiter = client.state.limiter
    return LiveCheckResult(
        versions | {"Python": platform.python_version()}, records, int(limiter.limit) if limiter.is_throttled else None
    )


def _describe_outcome(future: Future[None], project: Project) -> dict[str, str]:
    if not future.done():
        return {"status": "timed out", "detail": ""}
    if (error := future.exception()) is None:
        return {"status": "passed", "detail": ""}
    # A response of an unexpected shape can raise any exception.
    detail = error.cause if isinstance(error, RemoteComputationError) else str(error)
    detail = detail if isinstance(error, LulcError) else f"{type(error).__name__}: {detail}"
    key_file = project.earthengine.service_account_key  # Google names the file after its Cloud project
    key_path = key_file and str(project.resolve_path(key_file))
    for name in filter(None, [key_path, project.earthengine.project, client.get_cloud_project()]):
        detail = detail.replace(name, "***")
    return {"status": "failed", "detail": _IDENTIFIER.sub("***", redact_secrets(detail))}
