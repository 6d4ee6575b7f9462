"""The order in which waiting requests start.

A run ends when its longest reply does, so long replies should start first. Samples of one prompt
have similar lengths: each prompt's first sample goes ahead, and the rest follow, starting with
the prompt whose first sample ran longest.

Requests are reordered only within a round, which holds those that arrive until soon after the
previous round emptied. So no request starves, and different prompts keep their order of arrival.
"""

import heapq
import itertools
import weakref
from collections import OrderedDict, deque

from abreast.fleet.state.request import RequestState

_ROUND_SECONDS = 2.0  # that a round stays open: a burst from many connections takes a moment


class PromptGroup:
    """The samples of one prompt."""

    __slots__ = ("__weakref__", "seconds", "started", "waiting")

    def __init__(self) -> None:
        self.waiting: list[RequestState] = []  # in this round; a deque would take 760 bytes
        self.started: float | None = None  # when its first sample started
        self.seconds: float | None = None  # how long the first sample to finish ran


class RequestQueue:
    def __init__(self) -> None:
        self._groups = weakref.WeakValueDictionary[int, PromptGroup]()
        self._arrivals: list[tuple[PromptGroup, RequestState]] = []
        self._open_until = 0.0
        # A group with samples waiting is in one of these three.
        self._unstarted: deque[PromptGroup] = deque()
        self._running: OrderedDict[PromptGroup, float] = OrderedDict()  # by start, oldest first
        self._timed: list[tuple[float, int, PromptGroup]] = []  # a heap, longest first
        self._order = itertools.count()

    def push(self, request: RequestState) -> PromptGroup:
        """Add a request. Keep its group until the request ends: the queue then forgets it."""
        group = self._groups.setdefault(request.prompt_hash, PromptGroup())
        self._arrivals.append((group, request))
        return group

    def pop(self, now: float) -> RequestState | None:
        if not (self._unstarted or self._running or self._timed):
            self._open_until = now + _ROUND_SECONDS
        if self._arrivals and now <= self._open_until:
            self._add_arrivals()
        if self._unstarted:
            group = self._unstarted.popleft()
            group.started = now
            if len(group.waiting) > 1:
                self._running[group] = now
            return group.waiting.pop(0)
        oldest = next(iter(self._running.items()), None)
        if oldest and (not self._timed or now - oldest[1] >= -self._timed[0][0]):
            group = oldest[0]
            if len(group.waiting) == 1:
                del self._running[group]
        elif self._timed:
            group = self._timed[0][2]
            if len(group.waiting) == 1:
                heapq.heappop(self._timed)
        else:
            return None
        return group.waiting.pop(0)

    def note_duration(self, group: PromptGroup, seconds: float) -> None:
        """Note how long one of the group's samples ran."""
        if group.seconds is None:
            group.seconds = seconds
            if self._running.pop(group, None) is not None:
                self._add_group(group)

    def _add_arrivals(self) -> None:
        for group, request in self._arrivals:
            if not group.waiting:
                self._add_group(group)
            group.waiting.append(request)
        self._arrivals.clear()

    def _add_group(self, group: PromptGroup) -> None:
        if group.seconds is not None:
            heapq.heappush(self._timed, (-group.seconds, next(self._order), group))
        elif group.started is not None:
            self._running[group] = group.started
        else:
            self._unstarted.append(group)
