"""Argument types and printing functions shared by the commands."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

ProjectFile = Annotated[Path, Argument(metavar="[PROJECT]", help="The project file, or its directory.")]
BandNames = Annotated[str | None, Option(help="Names for an image with unnamed bands, such as B2,B3,B4,B8.")]
AsJson = Annotated[bool, Option("--json", help="Print the results as JSON.")]
Output = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
Scale = Annotated[float | None, Option(help="The value that means a reflectance of 1, such as 10000.")]
Offset = Annotated[float | None, Option(help="The offset added to the values before scaling: -1000 or 0.")]
DEFAULT_PROJECT = Path("lulc.toml")


def create_command_group(help_text: str | None = None) -> typer.Typer:
    options: dict[str, Any] = {"rich_markup_mode": None, "pretty_exceptions_enable": False, "add_completion": False}
    return typer.Typer(help=help_text, no_args_is_help=True, **options)


def parse_name_list(text: str | None) -> list[str] | None:
    return re.split(r"\s*[,;]\s*|\s+", text.strip()) if text else None


def print_result(result: Any, as_json: bool) -> None:
    print_message(json.dumps(result.to_json(), indent=2) if as_json else result)


def print_message(message: object, is_error: bool = False) -> None:
    """Print `message` without control characters, so that text from a user's file can't inject terminal escapes."""
    stream = sys.stderr if is_error else sys.stdout
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", str(message))
    print(text.encode(stream.encoding, "replace").decode(stream.encoding), file=stream)
