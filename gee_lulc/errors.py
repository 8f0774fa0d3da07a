"""Errors that the user can correct. Each message names the file or key, the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class LulcError(Exception):
    """Base class of all errors that the user can correct. The CLI prints the message and exits with code 2."""


class ProjectError(LulcError):
    """A setting is unknown, missing or out of range."""


class ImageryError(LulcError):
    """Imagery can't be found, read or used as requested."""


class ReadError(ImageryError):
    """A file or URL can't be read. `href` is its location, which may hold secrets, and `cause` is the reason."""

    def __init__(self, message: str, href: str = "", cause: str = "") -> None:
        super().__init__(message)
        self.href, self.cause = href, cause


class UnreadableFileError(ReadError):
    """A file is missing, forbidden or corrupt, so that a retry would not help."""


class OutageError(ReadError):
    """A server has kept failing for minutes."""


class VectorError(LulcError):
    """An area of interest or a training polygon file can't be read or used."""


class ModelError(LulcError):
    """A saved model is corrupt, or is incompatible with the image."""


class EarthEngineError(LulcError):
    """Earth Engine rejected a request, for a reason that the user can correct."""


class RemoteComputationError(EarthEngineError):
    """Earth Engine could not compute a request, or its result failed a check. `cause` is the message without `hint`."""

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(f"{cause} {hint}".strip())
        self.cause = cause


class OutputError(LulcError):
    """An output can't be written safely."""


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to a `ProjectError` that names the optional `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ProjectError(
            f"{purpose} needs {error.name}, which comes with the extra {extra!r}. "
            f'In the folder of the gee-lulc source, run: pip install ".[{extra}]"'
        ) from None


@contextmanager
def name_period_errors(name: str) -> Iterator[None]:
    """Prefix the message of a `LulcError` in the block with the period `name`."""
    try:
        yield
    except LulcError as error:
        error.args = (f"Period {name}: {error}",)
        raise
