"""Chooses the tokens of each step. It works on integers, never on tensors."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from abreast.engine.scheduling.page_allocator import PAGE, PageAllocator, pages_for
from abreast.engine.scheduling.plan import DraftPlan, Integers, Piece, StepPlan
from abreast.engine.scheduling.sequence import Sequence
from abreast.engine.scheduling.snapshots import Snapshots


@dataclass(frozen=True)
class SchedulerLimits:
    slots: int  # sequences that run at once
    step_tokens: int
    logit_rows: int  # rows of logits in a step; at least `slots`
    pages: int
    prefix_cache: bool
    snapshots: int = 0  # slots for copies of states; with state layers, the prefix cache needs one
    longest_draft: int = 0
    drafted_step_tokens: int = 0  # the largest step with drafts; all its tokens can have logits
    state_layers: bool = False


class Scheduler:
    """Admits sequences in order of arrival. When pages run out, it preempts the newest.

    An admitted sequence has a slot. It is prefilled in pieces, and then decodes a token a step,
    or more with drafts. `is_ready` can hold a prefill back, and those after it, as when an image
    is still being processed.
    """

    def __init__(
        self, limits: SchedulerLimits, is_ready: Callable[[Sequence], bool] = lambda _: True
    ) -> None:
        self.limits = limits
        self.drop_caches()
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # by slot, oldest first
        self.preemptions = 0
        self.cached_tokens = 0
        self._is_ready = is_ready
        self.prefilling: list[Sequence] = []
        self._free_slots = list(reversed(range(limits.slots)))
        # For each slot that decodes: the next position, and the one at which it stops. Drafts of
        # steps that are still unread may have taken it further than this position.
        self._position = np.zeros(limits.slots, np.intp)
        self._stop = np.zeros(limits.slots, np.intp)
        self._paged = np.zeros(limits.slots, np.intp)  # the positions that its pages hold
        self._accepted = np.zeros(limits.slots, np.intp)  # the drafted tokens in its position
        self._longest_draft = np.zeros(limits.slots, np.intp)
        self._unread_draft_steps = 0

    @property
    def decoding(self) -> int:
        """How many sequences decode."""
        return int(np.count_nonzero(self._position < self._stop))

    def drop_caches(self) -> None:
        """Empty the prefix cache. No sequence may be running."""
        limits = self.limits
        self.pages = PageAllocator(limits.pages)
        self._snapshots = Snapshots(range(limits.slots, limits.slots + limits.snapshots))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
        else:
            self._evict(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Take a running sequence's pages and states out of the prefix cache."""
        self.pages.withdraw(sequence.pages)
        for index in range(sequence.published):
            self._snapshots.withdraw(sequence.page_key(index))

    def extend(self, sequence: Sequence, tokens: Iterable[int]) -> None:
        """Add tokens that were drawn. A preempted sequence needs them before the next plan."""
        sequence.ids.extend(tokens)
        if sequence.slot >= 0:
            computed = min(int(self._position[sequence.slot]), sequence.limit - 1)
            self._publish(sequence, min(computed, len(sequence.ids)))

    def accept(self, slots: Integers, tokens: Integers) -> None:
        """Take the result of the oldest unread step with drafts: the tokens that slots accepted."""
        self._unread_draft_steps -= 1
        self._position[slots] += tokens
        self._accepted[slots] += tokens

    def takes_drafts(self, slots: Integers) -> bool:
        return bool(self._longest_draft[slots].any())

    def draft_room(self, slots: Integers) -> Integers:
        """How long these slots' drafts can be, if no unread step has moved them on."""
        positions = self._position[slots]
        room: Integers = np.minimum(self._longest_draft[slots], self._stop[slots] - 1 - positions)
        if self.limits.state_layers:
            room = np.minimum(room, PAGE - 2 - positions % PAGE)
        return room

    def plan(self, burst: int = 1, fill: int = 0) -> StepPlan:
        """Choose the next step's tokens. The caller must run it: they now count as computed.

        If nothing but decoding can happen in them, the plan covers up to `burst` steps. Drafts
        fill a smaller step up to `fill` tokens, and the caller must then report with `accept`.
        """
        drafting = self._unread_draft_steps + bool(fill)
        plan = StepPlan(steps=self._steady_steps(1 if drafting else burst))
        self._plan_decode(plan, plan.steps + drafting * self._longest_draft)
        self._plan_prefill(plan)
        if drafting and len(plan.slots):
            self._plan_drafts(plan, fill - plan.tokens)
        if plan.tokens:
            plan.copies = self._snapshots.take_copies()
        return plan

    def _steady_steps(self, most: int) -> int:
        """How many steps can pass with no prefill, no preemption and no sequence at its limit."""
        may_prefill = self.prefilling or (self.waiting and self._free_slots)
        if most == 1 or may_prefill or self.pages.free < len(self.running):
            return 1
        left = self._stop - self._position
        return int(left.min(where=left > 0, initial=most))

    def _plan_decode(self, plan: StepPlan, advance: Integers) -> None:
        """Give one more page to each sequence that may `advance` beyond those that it has."""
        needs_page = np.minimum(self._position + advance, self._stop) > self._paged
        for slot in np.flatnonzero(needs_page & (self._position < self._stop)).tolist():
            while slot in self.running and not self.pages.free:
                plan.preempted.append(self._preempt_newest())
            if sequence := self.running.get(slot):
                sequence.pages.append(self.pages.allocate())
                self._paged[slot] += PAGE
                plan.new_pages.append((slot, len(sequence.pages) - 1, sequence.pages[-1]))
        plan.slots = np.flatnonzero(self._position < self._stop)
        plan.positions = self._position[plan.slots]
        self._position[plan.slots] += plan.steps

    def _plan_drafts(self, plan: StepPlan, spare: int) -> None:
        longest = self._longest_draft[plan.slots]
        tokens = min(max(0, spare), int(longest.sum()))
        if tokens or self._unread_draft_steps:
            ends = np.minimum(self._stop, self._paged)[plan.slots]
            lasts = np.where(longest > 0, ends - 1, plan.positions)
            plan.drafts = DraftPlan(tokens, self._accepted[plan.slots], lasts)
            self._unread_draft_steps += bool(tokens)

    def _plan_prefill(self, plan: StepPlan) -> None:
        tokens = self.limits.step_tokens - len(plan.slots)
        rows = self.limits.logit_rows - len(plan.slots)
        prefills = self._prefills(admit=not plan.preempted)
        while tokens and rows and (sequence := next(prefills, None)):
            if not self._snapshots.is_written(sequence.slot):
                continue  # it resumes from a state that this step has yet to compute
            if (piece := self._next_piece(sequence, tokens, rows)) is None:
                break
            plan.pieces.append(piece)
            tokens -= piece.end - piece.start
            rows -= len(piece.scores) + piece.samples

    def _prefills(self, admit: bool) -> Iterator[Sequence]:
        """The prefills that have begun, and then new ones, each admitted when it is asked for."""
        yield from list(self.prefilling)
        while admit and self._admit():
            yield self.prefilling[-1]

    def _next_piece(self, sequence: Sequence, tokens: int, rows: int) -> Piece | None:
        start, end = sequence.prefilled, _piece_end(sequence, tokens, rows)
        if end <= start or not self._is_ready(sequence):
            return None
        scores = sequence.unscored[: max(0, end - sequence.unscored.start)]
        sequence.unscored = sequence.unscored[len(scores) :]
        sequence.prefilled = end
        # Full pages enter the prefix cache before they are computed, so that n samples share one
        # prefill. That is safe within a step, since a layer stores all its keys before it attends.
        self._publish(sequence, end)
        if sequence.snapshots_at and sequence.snapshots_at[0] == end // PAGE:
            self._snapshots.save(sequence.page_key(sequence.snapshots_at.pop(0) - 1), sequence.slot)
        if finished := end == len(sequence.ids):
            self._start_decoding(sequence)
        return Piece(sequence, start, end, finished, scores)

    def _start_decoding(self, sequence: Sequence) -> None:
        self.prefilling.remove(sequence)
        slot = sequence.slot
        self._position[slot], self._stop[slot] = len(sequence.ids), sequence.limit - 1
        self._paged[slot], self._accepted[slot] = len(sequence.pages) * PAGE, 0
        self._longest_draft[slot] = self.limits.longest_draft * sequence.takes_drafts

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        while self.limits.prefix_cache and sequence.published < tokens // PAGE:
            index = sequence.published
            self.pages.publish(sequence.pages[index], sequence.page_key(index))
            sequence.published += 1

    def _admit(self) -> bool:
        if not (self.waiting and self._free_slots):
            return False
        sequence = self.waiting[0]
        cached = self._cached_pages(sequence)
        found = cached[: self._resumable(sequence, len(cached))]
        missing = pages_for(len(sequence.ids)) - len(found)
        revived = sum(self.pages.ref_counts[page] == 0 for page in found)  # now counted as free
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        if missing + revived + len(self.running) > self.pages.free:
            return False
        if self._is_about_to_be_cached(sequence, len(found)):
            return False
        for page in found:
            self.pages.share(page)
        sequence.pages.extend(found + [self.pages.allocate() for _ in range(missing)])
        sequence.published = len(found)
        sequence.prefilled = len(found) * PAGE
        if sequence.cached is None:
            sequence.cached = min(sequence.prefilled, len(sequence.prompt.ids))
            self.cached_tokens += sequence.cached
        sequence.slot = self._free_slots.pop()
        self.running[sequence.slot] = sequence
        self.prefilling.append(self.waiting.popleft())
        if self.limits.snapshots and self.limits.prefix_cache:
            self._plan_snapshots(sequence, len(cached))
        return True

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        found = []
        for index in range(sequence.skippable_pages if self.limits.prefix_cache else 0):
            if (page := self.pages.find(sequence.page_key(index))) is None:
                break
            found.append(page)
        return found

    def _resumable(self, sequence: Sequence, cached: int) -> int:
        """How many of its cached pages a sequence can skip: with state layers, up to a snapshot."""
        while self.limits.snapshots and cached:
            if sequence.page_key(cached - 1) in self._snapshots:
                break
            cached -= 1
        return cached

    def _is_about_to_be_cached(self, sequence: Sequence, index: int) -> bool:
        """Whether a prefill that has begun will compute this page, and so is worth waiting for."""
        if not self.limits.prefix_cache or index >= sequence.skippable_pages:
            return False
        return any(
            other.prefilled // PAGE <= index < len(other.ids) // PAGE
            and other.page_key(index) == sequence.page_key(index)
            for other in self.prefilling
        )

    def _plan_snapshots(self, sequence: Sequence, cached: int) -> None:
        """Restore a new sequence's state, and choose where it will leave copies.

        Those are the end of its prompt, for its other samples and its next turn, and the end of a
        prefix that it shares with an earlier prompt.
        """
        if skipped := sequence.published:
            self._snapshots.restore(sequence.page_key(skipped - 1), sequence.slot)
        last = min(sequence.skippable_pages, (len(sequence.prompt.ids) - 1) // PAGE)
        sequence.snapshots_at = sorted({at for at in (min(cached, last), last) if at > skipped})

    def _preempt_newest(self) -> int:
        slot, sequence = next(reversed(self.running.items()))
        self._evict(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        return slot

    def _evict(self, sequence: Sequence) -> None:
        if sequence in self.prefilling:
            self.prefilling.remove(sequence)
        del self.running[sequence.slot]
        self.pages.release(reversed(sequence.pages))  # so that its first pages stay cached longest
        del sequence.pages[:]
        self._free_slots.append(sequence.slot)
        self._position[sequence.slot] = self._stop[sequence.slot] = 0
        sequence.slot, sequence.prefilled, sequence.published = -1, 0, 0


def _piece_end(sequence: Sequence, tokens: int, rows: int) -> int:
    """How far a prefill can go in a step with so many tokens and rows of logits left."""
    end = min(len(sequence.ids), sequence.prefilled + tokens)
    if sequence.unscored:
        end = min(end, sequence.unscored.start + rows)
    if sequence.snapshots_at:
        # Stop before the page after the snapshot is full, which would overwrite the state to copy.
        end = min(end, (sequence.snapshots_at[0] + 1) * PAGE - 1)
    # Never stop inside a span, whose tokens must share a step.
    return next((span.start for span in sequence.prompt.spans if end in span), end)
