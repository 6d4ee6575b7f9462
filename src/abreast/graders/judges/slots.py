"""Shares a judge's model among the items that wait for it."""

import asyncio


class Slots:
    """Counts the calls that are running. Items get their slots in the order in which they ask."""

    def __init__(self) -> None:
        self._admitting = asyncio.Lock()
        self._slot_freed = asyncio.Event()
        self._running_calls = 0

    async def take(self, calls: int, slots: int) -> None:
        """Wait until all of an item's calls can start together, with an eighth of the slots free.

        One replica can then take them all. In a full fleet each call would go to whichever replica
        next had room, and each of those would encode the same images.
        """
        async with self._admitting:
            while self._running_calls and self._running_calls + calls > slots - slots // 8:
                self._slot_freed.clear()
                await self._slot_freed.wait()
            self._running_calls += calls

    def free_one(self, _: object) -> None:
        """The callback of a call that has ended."""
        self._running_calls -= 1
        self._slot_freed.set()
