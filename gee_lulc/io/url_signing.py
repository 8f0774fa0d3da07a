"""Sign Planetary Computer's asset URLs with short-lived tokens."""

import re
from threading import Lock
from typing import Any

from ..errors import ImageryError
from .http import fetch_json

_UNSIGNED_URL = re.compile(
    r"https?://(\w+)\.blob\.core\.windows\.net/(sentinel2-[^/?]*|landsat-c2|sentinel1-grd-rtc|copernicus-dem)/[^?]*"
)
_MIN_TOKEN_SECONDS = 60
_lock = Lock()
_tokens: dict[str, Any] = {}


def sign_url(url: str) -> str:
    """Return `url` with a valid token if it is in Planetary Computer's storage, or else unchanged."""
    if not (match := _UNSIGNED_URL.fullmatch(url)):
        return url
    with _lock:  # so that concurrent downloads request one token
        from planetary_computer.sas import SASToken
        from planetary_computer.settings import Settings

        # The client's own request has no timeout, so only its settings and its token model are used.
        settings = Settings.get()
        token_url = f"{settings.sas_url}/{match[1]}/{match[2]}"
        if token_url not in _tokens or _tokens[token_url].ttl() < _MIN_TOKEN_SECONDS:
            try:
                reply = fetch_json(token_url, headers={"Ocp-Apim-Subscription-Key": settings.subscription_key})
                _tokens[token_url] = SASToken(**reply)
            except (ImageryError, ValueError, TypeError) as error:
                raise ImageryError(
                    f"Planetary Computer issued no token for {match[2]} ({getattr(error, 'cause', 'invalid reply')}). "
                    "Check the connection and run again. For HTTP 401 or 403, set the environment variable "
                    "PC_SDK_SUBSCRIPTION_KEY to an account's key, or use another catalogue."
                ) from None
        return _tokens[token_url].sign(url).href
