"""Connect to Earth Engine, and send requests with one retry policy."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar

import ee

from ..._utils.parallel import sleep_unless_cancelled
from ...config.project import Project
from ...errors import EarthEngineError
from .concurrency import ConcurrencyLimiter
from .service_errors import GraphSizeError, ResourceLimitError, get_http_status, translate_service_errors

T = TypeVar("T")

MAX_REQUEST_BYTES = 10_485_760
FIRST_DELAY_SECONDS = 2.0  # doubled for each retry, so that five retries outlast a per-minute quota
_TIMEOUT_SECONDS = 330  # the service times out after five minutes; the client has no default timeout
_PARALLEL_SCALE = 4


@dataclass
class ServiceState:
    """What earlier requests have shown of the service's limits. Like the client's connection, it is process-wide."""

    limiter: ConcurrencyLimiter = field(default_factory=ConcurrencyLimiter)
    needs_parallel_scale: bool = False


state = ServiceState()


def connect_client(project: Project) -> None:
    """Initialise `ee`, unless the caller has, with `service_account_key` if set or else the stored credentials."""
    if ee.data.is_initialized():
        return
    credentials = _load_credentials(project)
    try:
        with translate_service_errors():
            ee.Initialize(credentials, project=project.earthengine.project)
            ee.data.setDeadline(1000 * _TIMEOUT_SECONDS)
    except BaseException:
        ee.Reset()  # otherwise a partly initialised client would be mistaken for the caller's connection
        raise


def get_cloud_project() -> str | None:
    return ee.data._get_state().cloud_api_user_project


def send_request(send: Callable[[Any], T], expression: ee.ComputedObject) -> T:
    """Return `send(expression)`. After a memory error, this and all later requests reduce with `parallelScale`."""
    if not state.needs_parallel_scale:
        try:
            return _send_with_retries(send, expression)
        except ResourceLimitError as error:
            if "memory" not in error.cause.lower():
                raise
            state.needs_parallel_scale = True
    return _send_with_retries(send, add_parallel_scale(expression))


def compute_value(value: ee.ComputedObject) -> Any:
    return send_request(ee.data.computeValue, value)


def compute_with_bisection(build_query: Callable[[Sequence[T]], ee.List], items: Sequence[T]) -> list[Any]:
    """Evaluate `build_query(items)` in one request, bisecting `items` recursively if it exceeds a limit."""
    try:
        return compute_value(build_query(items))
    except (ResourceLimitError, GraphSizeError):
        if len(items) == 1:
            raise
    middle = len(items) // 2
    return compute_with_bisection(build_query, items[:middle]) + compute_with_bisection(build_query, items[middle:])


def add_parallel_scale(expression: ee.ComputedObject) -> Any:
    """Return `expression` with `parallelScale` on each `ImageCollection.reduce` that has none, to use less memory."""

    def update_node(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("functionName") == "ImageCollection.reduce":
            node["arguments"].setdefault("parallelScale", {"constantValue": _PARALLEL_SCALE})
        return node

    return ee.deserializer.decodeCloudApi(json.loads(expression.serialize(), object_hook=update_node))


def _send_with_retries(send: Callable[[Any], T], expression: ee.ComputedObject) -> T:
    """Retry HTTP 429, 5xx and lost connections. A 429 beside other active requests only lowers the concurrency."""
    limiter, retry_count = state.limiter, 0
    with translate_service_errors():
        while True:
            with limiter.acquire_slot():
                sleep_unless_cancelled(0)
                try:
                    result = send(expression)
                    limiter.record_success()
                    return result
                except (ee.EEException, ConnectionError) as error:
                    if get_http_status(error) == HTTPStatus.TOO_MANY_REQUESTS and limiter.record_rejection():
                        continue
                    if retry_count >= _get_retry_limit(error, limiter.max_retries):
                        raise
            sleep_unless_cancelled(random.uniform(1, 1.5) * FIRST_DELAY_SECONDS * 2**retry_count)
            retry_count += 1


def _get_retry_limit(error: Exception, max_retries: int) -> int:
    if not isinstance(error, ee.EEException):
        return max_retries
    if (status := get_http_status(error)) != HTTPStatus.TOO_MANY_REQUESTS and status < 500:
        return 0
    # One request can cause this error by itself, and would then cause it on every retry.
    return min(1, max_retries) if "concurrent aggregations" in str(error) else max_retries


def _load_credentials(project: Project) -> Any:
    if project.earthengine.service_account_key is None:
        return "persistent"
    path = project.resolve_path(project.earthengine.service_account_key)
    try:
        return ee.ServiceAccountCredentials(key_file=str(path))
    except (OSError, ValueError, AttributeError):  # omit the file's content, which may be a secret
        raise EarthEngineError(
            f"earthengine.service_account_key: {path} is missing, or is not a service account's JSON key. "
            "Download one at https://console.cloud.google.com/iam-admin/serviceaccounts."
        ) from None
