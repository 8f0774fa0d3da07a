"""Translate the client's exceptions into errors with hints."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import ee
from google.auth.exceptions import GoogleAuthError, TransportError
from googleapiclient.errors import HttpError

from ..._utils.urls import redact_secrets
from ...errors import EarthEngineError, RemoteComputationError

TIERS_URL = "https://developers.google.com/earth-engine/guides/noncommercial_tiers"
_AUTHENTICATION_HINT = "Run `earthengine authenticate`, or set service_account_key under [earthengine]."
_REGISTRATION_HINT = "Register the Cloud project at https://console.cloud.google.com/earth-engine, then run again."
_RATE_LIMIT_HINT = "Stop other work in this Cloud project, or wait a while, and run again: finished tiles are kept."
_DEFAULT_HINT = "If the error is temporary, run again. Otherwise report it with the output of `gee-lulc check --live`."
# Keys are substrings of the lower-case error message. The first match is used.
_HINTS_BY_FRAGMENT = {
    "authorize access": _AUTHENTICATION_HINT,
    "invalid authentication credentials": _AUTHENTICATION_HINT,
    "no project found": 'Name your Google Cloud project: under [earthengine], set project = "my-cloud-project".',
    "has not been used in project": (
        "Enable the API for the project at https://console.cloud.google.com/apis/library/earthengine.googleapis.com."
    ),
    "not registered": _REGISTRATION_HINT,
    "not signed up": _REGISTRATION_HINT,
    "permission to use project": (
        "Check `project` under [earthengine], or ask its owner for the role roles/serviceusage.serviceUsageConsumer."
    ),
    "permission 'earthengine": "Ask the Cloud project's owner for the role roles/earthengine.writer.",
    "cannot overwrite": "Give another asset id, or delete that asset with `earthengine rm`.",
    "not found": "Check the id, and that it is shared with your account.",
    "to be an imagecollection": "Give the id of an image or of an image collection.",
    "did not match any bands": "Check that every image has the bands that are selected.",
    "too many tasks": "Wait for your tasks to end, or cancel some with `earthengine task cancel`.",
    "restricted mode": (
        "The Cloud project has used its compute quota for this month. Stop its other work and run again: finished "
        f'tiles are kept. For more quota, choose a higher tier ({TIERS_URL}); engine = "local" needs none.'
    ),
    "concurrency limit": _RATE_LIMIT_HINT,
    "too many": _RATE_LIMIT_HINT,
    "quota": _RATE_LIMIT_HINT,
}


class ResourceLimitError(RemoteComputationError):
    """A request exceeded a memory, time or pixel limit. One for fewer pixels may succeed."""

    fragments = ("memory", "timed out", "total request size", "computation is too large")
    hint = (
        "Shorten the dates, or lower imagery.max_cloud. Or run `gee-lulc export --image composite --to ASSET`, a batch "
        "task with higher limits, and then set imagery.source to that asset."
    )


class GraphSizeError(RemoteComputationError):
    """A request holds too much data or too many aggregations, however few pixels it asks for."""

    fragments = ("value is too large", "payload size", "concurrent aggregations")
    hint = "Lower training.points_per_class or model.trees, or shorten the dates."


@contextmanager
def translate_service_errors() -> Iterator[None]:
    """Convert client exceptions to `EarthEngineError`."""
    try:
        yield
    except ee.EEException as error:
        raise make_service_error(str(error), get_http_status(error)) from None
    except HttpError as error:  # raised while connecting; str(error) would include the URL
        raise make_service_error(error.reason) from None
    except TimeoutError:
        raise make_service_error("The request timed out.") from None
    except (ConnectionError, TransportError):
        raise EarthEngineError(
            "Earth Engine can't be reached. Check the network and any proxy, and run again: finished tiles are kept."
        ) from None
    except GoogleAuthError:
        raise EarthEngineError(
            f"Google refused your credentials, which may have expired. {_AUTHENTICATION_HINT}"
        ) from None


def get_http_status(error: Exception) -> int:
    """Return the status of the response that caused `error`, or 0. The client keeps it only in the context."""
    return error.__context__.resp.status if isinstance(error.__context__, HttpError) else 0


def make_service_error(message: str, status: int = 0) -> EarthEngineError:
    cause, message = f'Earth Engine said: "{" ".join(redact_secrets(message).split())}"', message.lower()
    for error_type in (GraphSizeError, ResourceLimitError):
        if any(fragment in message for fragment in error_type.fragments):
            return error_type(cause, error_type.hint)
    hint = next((hint for fragment, hint in _HINTS_BY_FRAGMENT.items() if fragment in message), _DEFAULT_HINT)
    is_invalid_request = status == HTTPStatus.BAD_REQUEST
    return RemoteComputationError(cause, hint) if is_invalid_request else EarthEngineError(f"{cause} {hint}")
