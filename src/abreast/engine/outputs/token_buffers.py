"""Holds each slot's newest tokens in arrays, until its reply has to see them."""

import numpy as np
from numpy.typing import NDArray

from abreast.engine.kernels.draft_records import LONGEST_DRAFT
from abreast.engine.outputs.reply import ReplyBuilder
from abreast.engine.outputs.tempered import logprob_temperature
from abreast.engine.scheduling.bursts import MAX_BURST
from abreast.engine.scheduling.plan import Integers

_CAPACITY = 64  # tokens for each slot
_WIDTH = _CAPACITY + max(MAX_BURST, 1 + LONGEST_DRAFT)  # a full slot is emptied after its step
# Stop strings are looked for this often. Tokens drawn after one are dropped, so the interval
# decides only how much work is wasted.
_STOP_STRING_SECONDS = 0.01


class TokenBuffers:
    """Stores a step's tokens with a few array operations, and tells which slots need Python.

    Those are the slots whose reply may have ended, whose next chunk is due, or which are full.
    """

    def __init__(self, slots: int, vocabulary: int) -> None:
        self.replies: dict[int, ReplyBuilder] = {}  # by slot
        self.tops = np.full(slots, -1)  # the `logprobs` setting, or -1 for None
        self.temperatures = np.ones(slots, np.float32)  # that logprobs are taken at
        # A number that is new for each use of a slot, or 0 while it has none. With it, a step that
        # is read late cannot give its token to the slot's next sequence.
        self.uses = np.zeros(slots, np.int64)
        self._last_use = 0
        # Column 0 is the token that was drawn, and the likeliest tokens follow it.
        self._ids = np.zeros((slots, _WIDTH, 1), np.int32)
        self._logprobs = np.zeros((slots, _WIDTH, 1), np.float32)
        self._drafted = np.zeros((slots, _WIDTH), bool)  # whether a token took no step of its own
        self._counts = np.zeros(slots, np.intp)
        self._room = np.zeros(slots, np.intp)
        self._due = np.zeros(slots)
        self._may_stop = np.zeros(vocabulary + 1, bool)  # any reply's stop ids, and index -1
        self._may_stop[-1] = True

    def attach(self, reply: ReplyBuilder) -> None:
        slot, top = reply.sequence.slot, reply.sampling.logprobs
        if not self.replies:
            self._may_stop[:-1] = False
        self._may_stop[[token for token in reply.stop_ids if token < len(self._may_stop)]] = True
        self._last_use += 1
        self.replies[slot], self.uses[slot] = reply, self._last_use
        self.tops[slot] = -1 if top is None else top
        self.temperatures[slot] = logprob_temperature(reply.request)
        self._counts[slot] = 0
        self.schedule(slot, 0.0)

    def detach(self, slot: int) -> None:
        self.replies.pop(slot, None)
        self.uses[slot], self.tops[slot] = 0, -1

    def store(
        self,
        slots: Integers,
        now: float,
        kept: NDArray[np.int32] | None,
        ids: NDArray[np.int32],
        logprobs: NDArray[np.float32] | None = None,
    ) -> list[int]:
        """Add [depth, slots, columns] tokens. Returns the slots that the caller must now `take`.

        The depth counts the steps of a burst. Or it counts one step's rows with drafts, of which
        each slot has `kept` the first few.
        """
        (depth, _, width), counts = ids.shape, self._counts[slots]
        if width > self._ids.shape[2]:
            wider = (0, 0), (0, 0), (0, width - self._ids.shape[2])
            self._ids, self._logprobs = np.pad(self._ids, wider), np.pad(self._logprobs, wider)
        places = counts + np.arange(depth)[:, None]
        self._drafted[slots, places] = False if kept is None else places > counts
        self._ids[slots, places, :width] = ids
        if logprobs is not None:
            self._logprobs[slots, places, :width] = logprobs
        self._counts[slots] = counts = counts + (depth if kept is None else kept)
        full, due = counts >= self._room[slots], self._due[slots] <= now
        wanted: list[int] = slots[full | due | self._may_stop[ids[..., 0]].any(0)].tolist()
        return wanted

    def take(self, slot: int) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.bool_]]:
        """Empty a slot, for `ReplyBuilder.add_drawn`. The arrays last until the next `store`."""
        count, self._counts[slot] = self._counts[slot], 0
        return self._ids[slot, :count], self._logprobs[slot, :count], self._drafted[slot, :count]

    def schedule(self, slot: int, now: float) -> None:
        """Note when the slot's reply must next see its tokens."""
        reply = self.replies[slot]
        self._room[slot] = min(_CAPACITY, reply.budget - reply.count)
        watching = now + _STOP_STRING_SECONDS if reply.sampling.stop else reply.due
        self._due[slot] = min(reply.due, watching)
