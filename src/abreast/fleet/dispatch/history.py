"""Remembers which replica last ran each prompt and prefix, since it may still have them cached."""

from abreast.fleet.state.request import RequestState
from abreast.fleet.supervision.replica import Replica

_LEAST_KEYS, _KEYS_FOR_A_SLOT = 1 << 14, 8


class History:
    """Replicas by the hashes of `affinity.py`, in a fixed amount of memory.

    When the newer of two dicts is full, the older is dropped. That takes less time and memory
    than dropping the oldest key each time.
    """

    def __init__(self, replicas: list[Replica]) -> None:
        self._replicas = replicas
        self._newer: dict[int, Replica] = {}
        self._older: dict[int, Replica] = {}
        self._size = _LEAST_KEYS

    def add(self, request: RequestState, replica: Replica) -> None:
        if len(self._newer) >= self._size:
            self._make_room()
        self._newer[request.prompt_hash] = replica
        for key in request.cache_keys:
            self._newer[key] = replica

    def get(self, key: int) -> Replica | None:
        return self._newer.get(key) or self._older.get(key)

    def _make_room(self) -> None:
        """Grow with the fleet's slots, which are known only after its start, or else forget."""
        self._size = max(_LEAST_KEYS, _KEYS_FOR_A_SLOT * sum(r.load.slots for r in self._replicas))
        if len(self._newer) >= self._size:
            self._older, self._newer = self._newer, {}
