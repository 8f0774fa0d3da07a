"""A background thread that runs only the most recently submitted job."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock


class Worker:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error, self._pool, self._lock = on_error, ThreadPoolExecutor(1), Lock()
        self._latest_future: Future[None] | None = None
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return self._latest_future is not None and not self._latest_future.done()

    def submit_job(self, job: Callable[[], None]) -> None:
        """Queue `job`, and cancel the previous job if it has not started."""
        with self._lock:
            if not self._is_closed:
                previous_future, self._latest_future = self._latest_future, self._pool.submit(self._run_job, job)
                if previous_future:
                    previous_future.cancel()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _run_job(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:  # the future's result is never read, so the exception would be lost
            self._on_error(error)
