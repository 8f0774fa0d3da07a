"""Run tasks that read remote blocks, while those blocks are downloaded ahead of them."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from .._utils.formatting import format_download_size
from .._utils.parallel import run_tasks
from .._utils.progress import track_download, track_progress
from .block_cache import get_block_cache
from .remote_file import Download, FileRange, download_pinned_ranges

logger = logging.getLogger(__name__)


class PlannedJob(NamedTuple):
    key: Any
    arguments: tuple[Any, ...]
    ranges: list[FileRange]


def measure_download(jobs: list[PlannedJob]) -> Download:
    return Download(_join_ranges(jobs))


def run_planned_tasks(
    load_function: Callable[[], Callable[..., Any]],
    jobs: list[PlannedJob],
    thread_count: int,
    scheduler: str | None,
    subject: str,
) -> Generator[tuple[Any, Any], None, None]:
    """Yield each job's key and result, as `run_tasks` does, and report progress on `subject`, such as "composite".

    `load_function` returns the task function. It is called once the download has started, as it may import Numba.
    """
    download, received_sizes = measure_download(jobs), list[int]()
    if download.needed_bytes:
        logger.info(format_download_size(download.needed_bytes, download.missing_bytes, subject))
    if scheduler or not download.needed_bytes:  # a Dask worker downloads for itself
        calls = ((job.key, (load_function(), job.arguments, job.ranges)) for job in jobs)
        results = run_tasks(_call_with_download, calls, thread_count, scheduler)
        yield from track_progress(results, f"Making the {subject}", len(jobs))
        return
    with track_download(download.missing_bytes, lambda: sum(received_sizes)):
        for batch in _split_jobs(jobs, get_block_cache().limit_bytes // 4):
            with download_pinned_ranges(_join_ranges(batch), received_sizes.append):
                yield from run_tasks(load_function(), ((job.key, job.arguments) for job in batch), thread_count)


def _call_with_download(function: Callable[..., Any], arguments: tuple[Any, ...], ranges: list[FileRange]) -> Any:
    with download_pinned_ranges(ranges):
        return function(*arguments)


def _join_ranges(jobs: Iterable[PlannedJob]) -> list[FileRange]:
    return [file_range for job in jobs for file_range in job.ranges]


def _split_jobs(jobs: list[PlannedJob], max_bytes: int) -> Iterator[list[PlannedJob]]:
    """Yield consecutive jobs in batches of about `max_bytes`, so that the cache evicts no block before its use."""
    batch, batch_bytes = [], 0
    for job in jobs:
        batch.append(job)
        if (batch_bytes := batch_bytes + sum(stop - start for _, (start, stop) in job.ranges)) > max_bytes:
            yield batch
            batch, batch_bytes = [], 0
    yield batch
