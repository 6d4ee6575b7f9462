"""Keeps a conversation on its home: the replica that had its last turn, and so has its prefix.

In a busy fleet, the replica that has room is seldom the home of the next request in the queue.
That request is then held for its home, but only while the others have something else to do.
"""

from collections import deque

from abreast.fleet.dispatch.history import History
from abreast.fleet.state.request import RequestState
from abreast.fleet.supervision.replica import Replica


class Homes:
    def __init__(self, history: History) -> None:
        self._history = history
        self._held: dict[Replica, deque[RequestState]] = {}  # none of them is empty

    def of(self, request: RequestState) -> Replica | None:
        last = request.last_turn_hash
        return None if last is None else self._history.get(last)

    def hold(self, request: RequestState, usable: list[Replica]) -> bool:
        """Hold a request if its home is full, and does not have a whole batch waiting already."""
        home = self.of(request)
        if home is None or home in usable or not _is_working(home):
            return False
        if len(self._held.get(home, ())) >= home.load.slots:
            return False
        self._held.setdefault(home, deque()).append(request)
        return True

    def pop_due(self, usable: list[Replica]) -> RequestState | None:
        """A request whose home now has room, or has stopped working."""
        for home in self._held:
            if home in usable or not _is_working(home):
                return self._pop(home)
        return None

    def pop_any(self) -> RequestState | None:
        """A request for a replica that would otherwise stand idle, from the longest line."""
        held = self._held
        return self._pop(max(held, key=lambda home: len(held[home]))) if held else None

    def _pop(self, home: Replica) -> RequestState:
        request = self._held[home].popleft()
        if not self._held[home]:
            del self._held[home]
        return request


def _is_working(replica: Replica) -> bool:
    return replica.state == "ready" and not replica.load.paused
