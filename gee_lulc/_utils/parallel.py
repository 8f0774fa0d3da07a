"""Run independent tasks on threads or on a Dask cluster. Tasks take values and return values."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from typing import Any, TypeVar

from ..errors import ProjectError, require_extra

K = TypeVar("K")
T = TypeVar("T")
CONNECT_TIMEOUT_SECONDS = 15
_IMPORT_DELAY_SECONDS = 0.3
_thread_state = threading.local()  # `exit_events` of the pool of this thread, and of the pools that enclose it


@contextmanager
def open_thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool that cancels its queued tasks on exit, so that an error or Ctrl-C does not wait for them."""
    exit_events = [*getattr(_thread_state, "exit_events", []), threading.Event()]
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread_state, "exit_events", exit_events))
    try:
        yield pool
    finally:
        exit_events[-1].set()
        pool.shutdown(wait=False, cancel_futures=True)


def sleep_unless_cancelled(seconds: float) -> None:
    """Sleep, or raise `CancelledError` as soon as the `open_thread_pool` block of the calling task has ended."""
    deadline = time.monotonic() + seconds
    while not any(event.is_set() for event in getattr(_thread_state, "exit_events", [])):
        if (remaining := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(remaining, 0.1))
    raise CancelledError


def import_in_background(*module_names: str) -> None:
    """Import modules in order on another thread, while this one waits for the network or for compiled code."""
    # An import holds the GIL, so the delay lets the caller start its work first.
    threading.Timer(_IMPORT_DELAY_SECONDS, lambda: list(map(import_module, module_names))).start()


def run_tasks(
    function: Callable[..., T], jobs: Iterable[tuple[K, tuple[Any, ...]]], threads: int, scheduler: str | None = None
) -> Iterator[tuple[K, T]]:
    """Call `function(*arguments)` for each `(key, arguments)`, and yield `(key, result)` in order of completion.

    `jobs` is consumed only as workers become idle, so memory does not grow with the job count.
    """
    jobs = iter(jobs)
    running: dict[Future[T], K] = {}
    with _open_dask_executor(scheduler) if scheduler else _open_thread_executor(threads) as (executor, worker_count):
        while True:
            for key, arguments in islice(jobs, worker_count + 1 - len(running)):
                running[executor.submit(function, *arguments)] = key
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()


@contextmanager
def _open_thread_executor(threads: int) -> Iterator[tuple[Executor, int]]:
    with open_thread_pool(threads) as pool:
        yield pool, threads


@contextmanager
def _open_dask_executor(scheduler: str) -> Iterator[tuple[Executor, int]]:
    with require_extra("cluster", "compute.scheduler"):
        from distributed import Client
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise ProjectError(
            f"compute.scheduler: no Dask scheduler answers at {scheduler}. Start one with `dask scheduler`, "
            "or remove the key to work on this machine."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=4 * CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ProjectError(
                f"compute.scheduler: {scheduler} has no workers. Start one with `dask worker {scheduler}`."
            ) from None
        yield client.get_executor(pure=False), sum(client.nthreads().values())
