"""Progress bars for a terminal or a notebook. When output is piped, only a long download is reported, as log lines."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from threading import Event, Thread
from typing import TypeVar

T = TypeVar("T")
BAR_INTERVAL_SECONDS, LOG_INTERVAL_SECONDS = 0.25, 5

logger = logging.getLogger(__name__)


def track_progress(steps: Iterable[T], description: str, total: int) -> Iterable[T]:
    if not _is_interactive():
        return steps
    from rich import progress
    from rich.console import Console

    return progress.track(steps, description, total, console=Console(stderr=True), transient=True)


@contextmanager
def track_download(total_bytes: int, get_received_bytes: Callable[[], int]) -> Iterator[None]:
    """Show the bytes received, the mean rate and the time left while the block runs."""
    start_time, has_ended = time.monotonic(), Event()

    def describe_progress() -> tuple[int, str]:
        received = get_received_bytes()
        rate = received / (time.monotonic() - start_time)
        time_left = timedelta(seconds=round((total_bytes - received) / rate)) if rate else "?"
        amount = f"{received / 1e6:,.1f} of {total_bytes / 1e6:,.1f} MB"
        text = f"Downloaded {amount}, {rate / 1e6:.1f} MB/s, {time_left} left"
        return received, text if received < total_bytes else "Processing"

    def log_progress() -> None:
        while not has_ended.wait(LOG_INTERVAL_SECONDS) and get_received_bytes() < total_bytes:
            logger.info(describe_progress()[1])

    def draw_progress() -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        with Progress(BarColumn(20), "{task.description}", console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=total_bytes)
            while not has_ended.wait(BAR_INTERVAL_SECONDS):
                received, text = describe_progress()
                bar.update(task, completed=received, description=text)

    (thread := Thread(target=draw_progress if _is_interactive() else log_progress, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _is_interactive() -> bool:
    return (sys.stderr.isatty() and sys.stdout.isatty()) or type(sys.stderr).__module__.startswith("ipykernel")
