"""A limit on how much image data the decoding threads hold at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class MemoryBudget:
    """Lets jobs run side by side while their sizes add up to `limit`. A larger job runs alone."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._changed = threading.Condition()

    @contextmanager
    def job(self) -> Iterator[Callable[[int], None]]:
        """Yield `reserve(size)`, which waits for room, and release that room at the end.

        Only a job's first call counts: two jobs that wait while holding room could wait for ever.
        """
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            if not held:
                with self._changed:
                    self._changed.wait_for(
                        lambda: not self._used or self._used + size <= self._limit
                    )
                    self._used += size
                    held = size

        try:
            yield reserve
        finally:
            with self._changed:
                self._used -= held
                self._changed.notify_all()
