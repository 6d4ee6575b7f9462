"""One queue for all replicas. A request is assigned to a replica only when that one has room."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from abreast.errors import ReplicaError
from abreast.fleet.dispatch.history import History
from abreast.fleet.dispatch.homes import Homes
from abreast.fleet.dispatch.queue import RequestQueue
from abreast.fleet.state.request import Moved, ReplicaLost, RequestState
from abreast.fleet.supervision.replica import Replica
from abreast.wire.failures import Busy

T = TypeVar("T")


class Dispatcher:
    def __init__(self, replicas: list[Replica], concurrency: int | None, patience: float) -> None:
        self._replicas = replicas
        self._free = concurrency or float("inf")
        self._patience = patience  # seconds for which a request may get only 429 or 503
        self._loop = asyncio.get_running_loop()
        self._queue = RequestQueue()
        self._history = History(replicas)
        self._homes = Homes(self._history)
        self._retrying: deque[RequestState] = deque()  # these go before the queue
        self._awake = False
        self._last_success = 0.0
        self.queued = self.retries = self.moves = 0
        for replica in replicas:
            replica.on_change = self.wake

    async def run(self, request: RequestState, attempt: Callable[[Replica], Awaitable[T]]) -> T:
        """Call `attempt` on one replica after another, never two at once, until one succeeds."""
        group = self._queue.push(request)
        while True:
            try:
                replica = await self._wait_for_replica(request)
                watchdog = replica.watchdog
                result = await request.run(partial(attempt, replica))
                self._last_success = self._loop.time()
                self._queue.note_duration(group, self._last_success - request.started)
                replica.load.note_success()
                watchdog.note_success()
                return result
            except ReplicaError as error:
                if request.replica is None:  # no replica is left
                    raise
                problem = error
            finally:
                self._release(request)
            if not isinstance(problem, Busy | Moved | ReplicaLost):
                survived = watchdog.check_after_failure()
                survived.add_done_callback(lambda _: self.wake())
                if not await asyncio.shield(survived):
                    problem = ReplicaLost(f"{replica} went down: {problem}")
            request.note_failure(replica.index, problem, watchdog.last_batch)
            if isinstance(problem, Busy):
                self._back_off(request, replica, problem)
            self.moves += isinstance(problem, Moved)
            self.retries += not isinstance(problem, Moved)
            self._retrying.append(request)

    def wake(self) -> None:
        """Assign requests at the end of this turn of the event loop, when a burst is all here."""
        if not self._awake:
            self._awake = True
            self._loop.call_soon(self._assign_all)

    async def _wait_for_replica(self, request: RequestState) -> Replica:
        self.queued += 1
        self.wake()
        try:
            return self._replicas[await request.wait_for_replica()]
        finally:
            self.queued -= 1

    def _assign_all(self) -> None:
        self._awake = False
        now, retrying = self._loop.time(), self._retrying
        # Most replicas of a busy fleet are full, and the first test spares a call for each.
        usable = [r for r in self._replicas if r.load.used < r.load.limit and r.takes_work()]
        if not usable and all(one.state in ("failed", "closed") for one in self._replicas):
            first = self._replicas[0]
            cause = "no replica is left. " * (first.state == "failed") + str(first.reason)
            while request := retrying.popleft() if retrying else self._next(usable, now):
                request.reject(ReplicaError(cause))
        for _ in range(len(retrying) if usable else 0):
            request = retrying.popleft()
            if suitable := self._suitable(request, usable) if self._free > 0 else []:
                self._assign(request, suitable, usable, now)
            elif request.is_waiting:
                retrying.append(request)
        while usable and self._free > 0 and (request := self._next(usable, now)):
            self._assign(request, usable, usable, now)

    def _next(self, usable: list[Replica], now: float) -> RequestState | None:
        """The request to assign next. A later turn whose home is full lets others go first."""
        if request := self._homes.pop_due(usable):
            return request
        while request := self._queue.pop(now):
            if not self._homes.hold(request, usable):
                return request
        return self._homes.pop_any()

    def _suitable(self, request: RequestState, usable: list[Replica]) -> list[Replica]:
        """The usable replicas that suit a request's second or later attempt."""
        others = usable
        if any(one.state == "ready" and one.index != request.avoid for one in self._replicas):
            others = [replica for replica in usable if replica.index != request.avoid]
        if request.batch_limit is None:
            return others
        quiet = [one for one in others if len(one.load.requests) < request.batch_limit]
        if others and not quiet:  # give one of them no new work, so that it empties
            usable.remove(min(others, key=lambda replica: len(replica.load.requests)))
        return quiet

    def _assign(
        self, request: RequestState, suitable: list[Replica], usable: list[Replica], now: float
    ) -> None:
        """Give the request one of `suitable`, and take that one out of `usable` if it is full."""
        if not request.is_waiting:
            return
        replica = self._choose(request, suitable)
        request.assign(replica.index, now)
        replica.load.add(request)
        self._free -= 1
        if not replica.takes_work():
            usable.remove(replica)
        if len(self._replicas) > 1:
            self._history.add(request, replica)

    def _choose(self, request: RequestState, suitable: list[Replica]) -> Replica:
        if request.prefer is not None and self._replicas[request.prefer] in suitable:
            return self._replicas[request.prefer]
        if len(suitable) == 1:
            return suitable[0]
        if (home := self._homes.of(request)) in suitable:
            return home
        emptiest = min(suitable, key=lambda one: (one.load.used / one.load.slots, one.load.done))
        for key in request.cache_keys:
            one = self._history.get(key)
            # Its lead is limited, or one shared system prompt would fill a replica while the
            # others stood idle.
            if one in suitable and one.load.used - emptiest.load.used < max(4, one.load.slots // 8):
                return one
        return emptiest

    def _release(self, request: RequestState) -> None:
        if request.replica is not None:
            self._replicas[request.replica].load.remove(request)
            request.unassign()
            self._free += 1
            if self.queued:
                self.wake()

    def _back_off(self, request: RequestState, replica: Replica, refusal: Busy) -> None:
        """After a 429 or 503, send the replica less. Pause if it asks for that, or is empty."""
        now, load = self._loop.time(), replica.load
        if now - max(request.refused_since(now), self._last_success) > self._patience:
            raise Busy(f"{replica} has been too busy for {self._patience:g} s: {refusal}")
        load.limit = max(1, load.used)
        if not load.paused and (refusal.retry_after or not load.used):
            pause = refusal.retry_after or 0.05 * 2 ** min(load.refusals, 6)
            load.paused, load.refusals = True, load.refusals + 1
            self._loop.call_later(min(pause, self._patience), self._resume, replica)

    def _resume(self, replica: Replica) -> None:
        replica.load.paused = False
        self.wake()
