"""Joins the drafter, the budget and the scheduler. It is all that the stepper knows of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels.draft_records import LONGEST_DRAFT, Drafts, Placement
from abreast.engine.kernels.transfer import Event, download, upload
from abreast.engine.runners.paged import PagedRunner
from abreast.engine.scheduling.page_allocator import PAGE
from abreast.engine.scheduling.plan import Integers, StepPlan
from abreast.engine.scheduling.scheduler import Scheduler
from abreast.engine.scheduling.sequence import Sequence
from abreast.engine.speculation.budget import DraftBudget
from abreast.engine.speculation.drafter import Drafter
from abreast.engine.speculation.ngrams import NgramDrafter


class Guesses(NamedTuple):
    """The first token of each slot's draft, and its chance."""

    tokens: NDArray[np.int32]
    chances: NDArray[np.float32]


class Speculator:
    """Drafts are made, placed and accepted on the device. The host only sets their budget."""

    def __init__(
        self, runner: PagedRunner, scheduler: Scheduler, vocabulary: int, overlaps: bool
    ) -> None:
        limits, self._device = scheduler.limits, runner.latest.device
        slots, sizes = len(runner.latest), runner.step_sizes(limits.drafted_step_tokens)
        self.drafter: Drafter = NgramDrafter(slots, limits.pages * PAGE, vocabulary, self._device)
        self.budget = DraftBudget(sizes, limits.longest_draft, fresh=not overlaps)
        self._runner, self._scheduler = runner, scheduler
        self._guesses = Guesses(np.zeros(slots, np.int32), np.zeros(slots, np.float32))
        self._last_done = Event(self._device)

    def step_tokens(self) -> int:
        """The tokens to fill the next step to with drafts."""
        return self.budget.step_tokens(self._scheduler.decoding)

    def start(self, sequences: list[Sequence]) -> None:
        """Take on sequences whose prefill ends in this step."""
        slots = np.array([sequence.slot for sequence in sequences])
        self._runner.accepted.index_fill_(0, upload(slots, self._device), 0)
        self._guesses.chances[slots] = 0
        self.drafter.start(sequences)

    def propose(self, slots: Integers, ids: Tensor, sizes: Tensor | None) -> Drafts | None:
        """Draft after a step's tokens, and start to copy the drafts to the host.

        `ids` and `sizes` are from its `StepTokens`. Gives None if no sequence takes drafts.
        """
        if not self._scheduler.takes_drafts(slots):
            return None
        if sizes is None:
            columns = np.stack([slots, np.full_like(slots, len(ids))], dtype=np.int32)
            where, counts = upload(columns, self._device)
        else:
            where, counts = self._runner.placement[Placement.SLOTS, : len(slots)], sizes[0]
        self.drafter.propose(where, ids[..., 0], counts, self._runner.drafts)
        return Drafts(*map(download, self._runner.drafts))

    def note_drafts(self, slots: Integers, first_tokens: NDArray[np.int32], new: Drafts) -> None:
        """Score these slots' last drafts by the tokens that came next, and take their new ones."""
        guessed, promised = (part[slots] for part in self._guesses)
        right = np.count_nonzero((guessed == first_tokens) & (promised > 0))
        self.budget.note_guesses(int(right), float(promised.sum()))
        usable = self._scheduler.draft_room(slots)[:, None] > np.arange(LONGEST_DRAFT)
        chances = new.chances.numpy()[slots] * usable
        self.budget.note_chances(chances)
        self._guesses.tokens[slots] = new.tokens.numpy()[slots, 0]
        self._guesses.chances[slots] = chances[:, 0]

    def note_step(self, plan: StepPlan, done: Event) -> None:
        """Measure a step from the end of the one before, so that waits for the host count too."""
        if not plan.pieces:
            seconds = done.seconds_since(self._last_done) / plan.steps
            self.budget.note_step(len(plan.slots), plan.drafted, seconds)
        self._last_done = done
