"""HTTP requests to catalogues and object storage, with one retry policy."""

import logging
import os
import random
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from .. import __version__
from .._utils.parallel import sleep_unless_cancelled
from .._utils.urls import make_unreadable_error, redact_error, redact_secrets
from ..errors import OutageError

if TYPE_CHECKING:
    import requests

T = TypeVar("T")
MAX_CONNECTIONS = 64
TIMEOUT_SECONDS = 30  # for a connection, and between two packets
RETRY_SECONDS = 180  # without any successful request to the host
UNREACHABLE_SECONDS = 30  # instead, for a host that has never accepted a connection, as after a typing error
FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.5, 15
_WARNING_INTERVAL_SECONDS = 30
_TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501, 505}

logger = logging.getLogger(__name__)
_success_times: dict[str, float] = {}  # by host
_warning_times: dict[str, float] = {}


class TransientError(Exception):
    """A failure that a later attempt may not have."""

    def __init__(self, cause: str, retry_after_seconds: float = 0, is_unreachable: bool = False) -> None:
        super().__init__(cause)
        self.retry_after_seconds, self.is_unreachable = retry_after_seconds, is_unreachable


def fetch_json(url: str, method: str = "GET", retry_seconds: float | None = None, **options: Any) -> Any:
    """Return the parsed response. `options` are those of `requests.Request`. Raises `ValueError` if it is not JSON."""
    return retry_request(url, lambda: send_request(url, method, **options), retry_seconds).json()


def send_request(url: str, method: str = "GET", stream: bool = False, **options: Any) -> "requests.Response":
    """Make one attempt, inside `retry_request`. Raises `UnreadableFileError` for a status that a retry can't change."""
    from requests import Request

    request = _get_session().prepare_request(Request(method, url, **options))
    settings: dict[str, Any] = _get_transport_settings(*urlsplit(request.url or "")[:2]) | {"stream": stream}
    response = _get_session().send(request, timeout=TIMEOUT_SECONDS, **settings)
    if response.ok:
        return response
    response.close()
    cause, retry_after = f"HTTP {response.status_code}", response.headers.get("Retry-After", "")
    if response.status_code in _TRANSIENT_STATUSES:
        raise TransientError(cause, int(retry_after) if retry_after.isdecimal() else 0)
    raise make_unreadable_error(url, cause)


def retry_request(url: str, attempt: Callable[[], T], retry_seconds: float | None = None) -> T:
    """Return `attempt()`, retried with exponential backoff and jitter.

    Raises `OutageError` once no request to the host has succeeded for `retry_seconds`. A server that limits concurrent
    requests therefore slows a download, but does not end it.
    """
    host, start_time, delay = _get_host(url), time.monotonic(), FIRST_DELAY_SECONDS
    while True:
        try:
            result = _classify_errors(url, attempt)
            record_success(url)
            return result
        except TransientError as error:
            now, limit = time.monotonic(), RETRY_SECONDS if retry_seconds is None else retry_seconds
            if error.is_unreachable and host not in _success_times:
                limit = min(limit, UNREACHABLE_SECONDS)
            elapsed = now - max(start_time, _success_times.get(host, start_time))
            if elapsed >= limit:
                raise OutageError(
                    f"{redact_secrets(url)} can't be read ({error}, for {now - start_time:.0f} s). "
                    "Check the URL and the connection, and run again: what was downloaded is kept. "
                    "If only one scene fails, add its id to imagery.exclude.",
                    url,
                    str(error),
                ) from None
            if elapsed > 2 and now > _warning_times.get(host, 0):
                _warning_times[host] = now + _WARNING_INTERVAL_SECONDS
                logger.warning("%s is failing (%s). Retrying for up to %.0f s.", host, error, limit - elapsed)
            pause = max(delay * random.uniform(0.5, 1), min(error.retry_after_seconds, limit))
        sleep_unless_cancelled(pause)
        delay = min(2 * delay, MAX_DELAY_SECONDS)


def record_success(url: str) -> None:
    """Record that the host of `url` has delivered something, which extends the retries of its other requests."""
    _success_times[_get_host(url)] = time.monotonic()


def _get_host(url: str) -> str:
    return urlsplit(redact_secrets(url)).netloc


def _classify_errors(url: str, attempt: Callable[[], T]) -> T:
    """Return `attempt()`. The transport's errors are replaced, as their messages can hold the secrets of `url`."""
    from requests import exceptions
    from urllib3.exceptions import HTTPError, NewConnectionError

    try:
        return attempt()
    except (exceptions.RequestException, HTTPError) as error:
        reason = getattr(error.args[0], "reason", None) if error.args else None
        is_untrusted = isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error)
        if is_untrusted or isinstance(error, ValueError | exceptions.TooManyRedirects):  # such as an invalid URL
            raise make_unreadable_error(url, redact_error(reason or error, url)) from None
        if isinstance(reason, NewConnectionError) or isinstance(error, exceptions.ProxyError):
            raise TransientError("no connection", is_unreachable=True) from None
        raise TransientError("timeout" if "timed out" in str(error) else "broken connection") from None


@cache
def _get_transport_settings(scheme: str, host: str) -> dict[str, Any]:
    """Return the environment's proxies and certificates. Looking them up costs as much as a request."""
    return dict(_get_session().merge_environment_settings(f"{scheme}://{host}", {}, None, None, None))


@cache
def _get_session() -> "requests.Session":
    import requests  # local imagery does not need it

    session, adapter = requests.Session(), requests.adapters.HTTPAdapter(pool_maxsize=2 * MAX_CONNECTIONS)
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    session.headers["User-Agent"] = f"gee-lulc/{__version__}"
    return session


if hasattr(os, "register_at_fork"):  # processes that shared a connection would read each other's responses
    os.register_at_fork(after_in_child=_get_session.cache_clear)
