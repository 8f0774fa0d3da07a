"""Adapt the number of concurrent requests to the Cloud project's quota, which the service does not report."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

import ee

_INITIAL_LIMIT = 4
_MAX_LIMIT = 40  # a project's default quota
_GROWTH_PER_ROUND = 0.25  # after the first HTTP 429; a round is `limit` successful requests


class ConcurrencyLimiter:
    """The limit doubles in each round until an HTTP 429, drops to the number of accepted requests, and grows slowly."""

    def __init__(self) -> None:
        self.limit: float = _INITIAL_LIMIT
        self.is_throttled = False
        self.max_retries = 0  # the client's setting, once a slot has been acquired
        self._active_count, self._condition = 0, Condition()

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Wait for a slot. While any is held the client's retries are off, as they would hide each 429 for a minute."""
        with self._condition:
            self._condition.wait_for(lambda: self._active_count + 1 <= self.limit)
            if not self._active_count:
                self.max_retries = ee.data._get_state().max_retries  # it has no public getter
                ee.data.setMaxRetries(0)
            self._active_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._active_count -= 1
                if not self._active_count:
                    ee.data.setMaxRetries(self.max_retries)
                self._condition.notify_all()

    def record_success(self) -> None:
        with self._condition:
            self.limit = min(self.limit + (_GROWTH_PER_ROUND / self.limit if self.is_throttled else 1), _MAX_LIMIT)

    def record_rejection(self) -> bool:
        """Lower the limit after a 429 in a slot, and return whether other requests are active, which may explain it."""
        with self._condition:
            self.limit, self.is_throttled = max(1, min(self.limit, self._active_count - 1)), True
            return self._active_count > 1
