"""How many samples are under way: enough to keep the model busy, and no more than that."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

_BRIEF_SECONDS = 0.005  # a shorter wait leaves no slot idle, so no sample need start for it


class Window:
    """Lets a new sample start while fewer than `size` need the model, and `most` are open.

    An episode that waits for a tool does not need the model. When it comes back it goes on at
    once, ahead of new samples, which would push its prefix out of the cache. `count` is the
    number of samples to come.
    """

    def __init__(self, size: int, most: int, count: int) -> None:
        self._size, self._most, self._to_come = size, most, count
        self._open = self._waiting = 0
        self._changed = asyncio.Event()

    async def enter(self) -> None:
        while not self._has_room():
            self._changed.clear()
            await self._changed.wait()
        self._open, self._to_come = self._open + 1, self._to_come - 1

    def _has_room(self) -> bool:
        # Start a run's last samples at once. Otherwise a few would end long after all the others.
        is_last = self._to_come <= self._open
        return self._open < self._most and (is_last or self._open - self._waiting < self._size)

    def leave(self) -> None:
        self._open -= 1
        self._changed.set()

    @contextmanager
    def without_model(self) -> Iterator[None]:
        """Mark a stretch in which an open sample waits for something other than the model."""
        is_counted = False

        def count() -> None:
            nonlocal is_counted
            is_counted, self._waiting = True, self._waiting + 1
            self._changed.set()

        timer = asyncio.get_running_loop().call_later(_BRIEF_SECONDS, count)
        try:
            yield
        finally:
            timer.cancel()
            self._waiting -= is_counted
