"""The `gee-lulc` command. Each subcommand calls the Python function of the same name, and prints its result."""

import gc
import logging
import os
import sys
from typing import Annotated

import typer

import gee_lulc

from ..errors import LulcError
from . import analysis_commands, chip_commands, label_commands, mapping_commands
from .common import create_command_group, print_message

app = create_command_group(gee_lulc.__doc__)
for command_module in (mapping_commands, label_commands, analysis_commands):
    app.add_typer(command_module.app)
app.add_typer(chip_commands.app, name="chips")


@app.callback(invoke_without_command=True)
def _print_version(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    if version:
        print_message(gee_lulc.__version__)
        raise typer.Exit


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage(), is_error=True)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # work is already parallel, and idle BLAS threads spin
    gc.set_threshold(200_000)  # imports allocate many objects and free none
    sys.setswitchinterval(0.0005)  # so that an importing thread does not hold the GIL while decoding threads wait
    logging.getLogger("gee_lulc").addHandler(_TerminalHandler())
    logging.getLogger("gee_lulc").setLevel(logging.INFO)
    exit_code = 0
    try:
        app(prog_name="gee-lulc")
    except LulcError as error:
        print_message(f"Error: {error}", is_error=True)
        exit_code = 2
    except SystemExit as system_exit:
        exit_code = int(system_exit.code or 0)
    sys.stdout.flush()
    sys.stderr.flush()
    # Outputs are already complete. os._exit skips joining threads after Ctrl-C, and the slow interpreter teardown.
    os._exit(exit_code)
