"""URLs: distinguish them from paths, and keep their passwords, tokens and signatures out of all output."""

import re
from urllib.parse import quote, unquote

from ..errors import ImageryError, UnreadableFileError

_HOST = r"(?:[\w.-]+|\[[\w:.]+\])(?::\d*)?"
_QUALIFIED_HOST = r"(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\w:.]+\])(?::\d*)?"
_SCHEME = r"\b[a-z][a-z0-9+]+:[/\\]{1,2}+"  # one slash, if the URL was handled as a path
_PLAIN_HOST = rf"(?:[\w.-]+|{_QUALIFIED_HOST})(?:[/\\?#\s]|$)"
# An unescaped password may contain any delimiter, so the user info extends to the last "@" that precedes a host,
# short of the next URL or of this one's query.
_USER_INFO = re.compile(
    rf"({_SCHEME})(?!{_PLAIN_HOST})((?:(?!\s\S*://|@{_QUALIFIED_HOST}[^\s?@]*\?).)*)@(?={_HOST})", re.IGNORECASE
)
_PARAMETERS = r"(?:[?#]|[;&][\w-]+=)"
# Libraries quote a URL in full, from its path on, or by its file name.
_QUERY_IN_TEXT = re.compile(
    rf"""((?:{_SCHEME}|\.tiff?|\.jp2|\.json)\S*?(?={_PARAMETERS})|\S(?=\?[\w-]+=))\S+?(?=[.,:'")]*(?:\s|$))""",
    re.IGNORECASE,
)
_MIN_SECRET_LENGTH = 6  # shorter query values, such as "r" and "https", also occur in ordinary text


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def redact_secrets(text: str) -> str:
    """Remove the user info, query and fragment from `text` if it is a URL, or else from each URL in it."""
    text = _USER_INFO.sub(r"\1", text)
    return re.split(_PARAMETERS, text)[0] if is_url(text) else _QUERY_IN_TEXT.sub(r"\1", text)


def redact_error(error: BaseException, url: str) -> str:
    """Return the message of an `error` about `url`, without any of its secrets, even if quoted out of context."""
    message = str(error)
    if not is_url(url):
        return redact_secrets(message)
    user_info = match[2] if (match := _USER_INFO.match(url)) else ""
    public_url, query = redact_secrets(url), url.partition("?")[2]
    if "/" in query:  # GDAL takes the text after the last slash for the file name
        message = re.sub(rf"(?<![^\s'\"]){re.escape(query.rpartition('/')[2])}(?=[#,:])", "", message)
    values = [*user_info.split(":", 1), *(parameter.split("=", 1)[-1] for parameter in query.split("&"))]
    secrets = {spelling for value in values for spelling in (value, unquote(value), quote(unquote(value), safe=""))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH and secret not in public_url:
            message = message.replace(secret, "***")
    return redact_secrets(f" {message}").strip()


def make_unreadable_error(href: str, cause: str) -> UnreadableFileError:
    hint = "Check the URL." if is_url(href) else "Check that it exists and is complete, or download it again."
    return UnreadableFileError(f"{redact_secrets(href)} can't be read ({cause}). {hint}", href, cause)


def encode_credentials(url: str) -> str:
    """Percent-encode the user info of `url`. Raises `ImageryError` if it is ambiguous where the host starts."""
    if not (match := _USER_INFO.match(url)):
        return url
    authority = re.split(r"[/?#]", url[match.end(1) :])[0]
    user_info, _, host = authority.rpartition("@")
    if user_info != match[2] and not (user_info and re.fullmatch(_QUALIFIED_HOST, host)):
        raise ImageryError(
            f"The user name or password in the URL {redact_secrets(url)} contains '/', '?' or '#'. "
            "Write these as %2F, %3F and %23."
        )
    return match[1] + quote(user_info, safe=":%") + url[match.end(1) + len(user_info) :]
