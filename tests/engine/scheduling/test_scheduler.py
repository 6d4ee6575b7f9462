"""The scheduler and its pages, driven by a model of the cache in place of tensors."""

import random
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.engine.scheduling.bursts import MAX_BURST, BurstLength
from abreast.engine.scheduling.page_allocator import PAGE, SCRATCH_PAGE, pages_for
from abreast.engine.scheduling.plan import Piece
from abreast.engine.scheduling.scheduler import Scheduler, SchedulerLimits
from abreast.engine.scheduling.sequence import Prompt, PromptImage, Sequence

SPAN = range(5, 12)


@st.composite
def requests(draw):
    # Few distinct tokens and images, so that prefixes are often shared and often nearly so.
    ids = [0] * draw(st.integers(0, 50)) + draw(
        st.lists(st.integers(0, 1), min_size=1, max_size=30)
    )
    key = draw(st.sampled_from([None, b"one", b"two"])) if len(ids) > SPAN.stop else None
    images = (PromptImage(key, np.array(SPAN), dict),) if key else ()
    prompt = Prompt(ids, images, spans=(SPAN,) if key else ())
    score = not key and draw(st.booleans())
    score_from = draw(st.just(1) | st.integers(1, len(ids) + 1)) if score else 0
    sequence = Sequence(prompt, len(ids) + draw(st.integers(1, 60)), score_from=score_from)
    return sequence, draw(st.integers(0, 20)), draw(st.none() | st.integers(0, 40))


class Simulation:
    """A cell of the cache holds all that its key and value would depend on, and so does a state.

    As in the engine, a step's tokens reach their sequences `delay` steps late, or never if the
    sequence has left its slot meanwhile. Every token drawn is 7, and a rejected one is 8.
    """

    def __init__(self, limits, delay):
        self.scheduler, self.delay = Scheduler(limits), delay
        self.cells, self.scored, self.live, self.in_flight = {}, {}, set(), []
        self.states, self.accepted, self.random = {}, {}, random.Random(0)

    def step(self, burst):
        scheduler, before = self.scheduler, dict(self.scheduler.running)
        limits = scheduler.limits
        plan = scheduler.plan(burst, self.random.choice([0, limits.drafted_step_tokens]))
        assert plan.tokens <= (limits.drafted_step_tokens if plan.drafted else limits.step_tokens)
        assert plan.drafted or plan.logit_rows <= limits.logit_rows
        self.check_pages()
        for gains, _ in self.in_flight:
            for slot in plan.preempted:
                gains.pop(before[slot], None)
        assert plan.steps == 1 or not (plan.pieces or plan.preempted or plan.drafts)
        for source, target in plan.copies:
            self.states[target] = self.states[source]
        self.accepted |= {one.sequence: 0 for one in plan.pieces}
        for step in range(plan.steps):
            pieces = list(self.decode(plan, step)) + plan.pieces
            self.compute([one for one in pieces if one.end > one.start])
            gains = {one.sequence: one.end - one.start for one in pieces[: len(plan.slots)]}
            gains |= {one.sequence: 1 for one in plan.pieces if one.samples}
            self.in_flight.append((gains, plan.drafted))
        while len(self.in_flight) > self.delay:
            self.read(*self.in_flight.pop(0))

    def decode(self, plan, step):
        """The tokens that each sequence keeps, as the device would choose them."""
        for index, slot in enumerate(plan.slots.tolist()):
            sequence = self.scheduler.running[slot]
            start = last = int(plan.positions[index]) + step
            if plan.drafts:
                start += self.accepted[sequence] - int(plan.drafts.counted[index])
                last = int(plan.drafts.lasts[index])
            room = min(max(-1, last - start), self.scheduler.limits.longest_draft, plan.drafted)
            if self.scheduler.limits.snapshots:
                room = min(room, max(0, PAGE - 2 - start % PAGE))
            end = start + 1 + self.random.randint(min(0, room), room)
            self.cells |= {self.cell(sequence, at): 8 for at in range(end, start + 1 + room)}
            self.accepted[sequence] += max(0, end - start - 1)
            assert end > start or start >= sequence.limit - 1
            yield Piece(sequence, start, end, True)

    def read(self, gains, drafted):
        gains = {sequence: count for sequence, count in gains.items() if sequence in self.live}
        if drafted:
            slots, counts = [one.slot for one in gains], np.array([*gains.values()], int)
            self.scheduler.accept(np.array(slots, int), np.maximum(counts - 1, 0))
        for sequence, count in gains.items():
            self.scheduler.extend(sequence, [7] * count)
            if len(sequence.ids) == sequence.limit:
                self.end(sequence)

    def compute(self, pieces):
        written = [
            self.cell(one.sequence, at) for one in pieces for at in range(one.start, one.end)
        ]
        assert len(set(written)) == len(written)
        for piece in pieces:
            assert not any(piece.end in span[1:] for span in piece.sequence.prompt.spans)
            self.scored.setdefault(piece.sequence, []).extend(piece.scores)
            for at in range(piece.start, piece.end):
                self.cells[self.cell(piece.sequence, at)] = self.content(piece.sequence, at)
        for piece in pieces:
            for at in range(piece.end):
                assert self.cells[self.cell(piece.sequence, at)] == self.content(piece.sequence, at)
        for piece in pieces if self.scheduler.limits.snapshots else ():
            self.advance_state(piece)

    def advance_state(self, piece):
        """A state serves any start from its last page boundary to its end."""
        if piece.start:
            keys, ids = self.states[piece.sequence.slot]
            assert len(ids) // PAGE * PAGE <= piece.start <= len(ids)
            assert (keys, ids[: piece.start]) == self.content(piece.sequence, piece.start - 1)
        self.states[piece.sequence.slot] = self.content(piece.sequence, piece.end - 1)

    def end(self, sequence):
        if sequence in self.live:
            self.live.remove(sequence)
            self.scheduler.remove(sequence)

    def cell(self, sequence, at):
        return sequence.pages[at // PAGE], at % PAGE

    def content(self, sequence, at):
        keys = [image.key for image in sequence.prompt.images if at >= SPAN.start]
        return keys, (sequence.ids + [7] * at)[: at + 1]

    def check_pages(self):
        scheduler, pages = self.scheduler, self.scheduler.pages
        held = Counter(page for sequence in scheduler.running.values() for page in sequence.pages)
        assert SCRATCH_PAGE not in held
        assert held == {page: count for page, count in enumerate(pages.ref_counts) if count}
        assert len(held) + pages.free == pages.count
        assert all(sequence.slot == slot for slot, sequence in scheduler.running.items())
        assert not any(sequence.pages for sequence in scheduler.waiting)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(requests(), min_size=1, max_size=8),
    st.integers(1, 6),
    st.integers(len(SPAN), 70),
    st.integers(0, 8),
    st.booleans(),
    st.integers(0, 2),
    st.integers(0, 3),
    st.sampled_from([0, 7]),
)
def test_every_request_ends_on_its_own_pages_and_state(
    work, slots, step_tokens, spare, cache, delay, snapshots, draft
):
    pages = max(pages_for(sequence.limit) for sequence, _, _ in work) + spare
    drafting = draft, step_tokens if draft else 0
    limits = SchedulerLimits(slots, step_tokens, slots + 3, pages, cache, snapshots, *drafting)
    run = Simulation(limits, delay)
    wanted = {sequence: list(sequence.unscored) for sequence, _, _ in work}
    for step in range(21 + 2 * sum(sequence.limit for sequence, _, _ in work)):
        for sequence, arrival, patience in work:
            if step == arrival:
                run.live.add(sequence)
                run.scheduler.add(sequence)
            if patience is not None and step == arrival + patience:
                run.end(sequence)
        run.step(1 + step * delay % MAX_BURST)
        if step > 20 and not run.live:
            break
    assert not run.live
    assert run.scheduler.pages.free == pages
    for sequence, _, patience in work:
        if patience is None:
            assert len(sequence.ids) == sequence.limit
            assert run.scored[sequence] == wanted[sequence]


def test_samples_of_one_prompt_share_its_prefill_within_a_step():
    scheduler = Scheduler(SchedulerLimits(4, 1000, 4, 100, True))
    for _ in range(4):
        scheduler.add(Sequence(Prompt(list(range(100))), 110))
    assert [piece.end - piece.start for piece in scheduler.plan().pieces] == [100, 4, 4, 4]


def prefills(prompts, steps, snapshots=2):
    """The sizes of each step's pieces, for a model with state layers."""
    scheduler = Scheduler(SchedulerLimits(16, 1000, 16, 200, True, snapshots))
    for prompt in prompts:
        scheduler.add(Sequence(Prompt(prompt), len(prompt) + 10))
    return [[one.end - one.start for one in scheduler.plan().pieces] for _ in range(steps)]


def test_samples_share_a_prefill_through_a_snapshot_and_hold_no_other_prompt_up():
    prompts = [[word] * 100 for word in range(3) for _ in range(3)]
    assert prefills(prompts, 2, snapshots=1) == [[100] * 3, [4] * 6]


def test_a_prompt_of_whole_pages_leaves_its_last_token_for_the_next_step():
    assert prefills([[0] * 64, [0] * 64, [1] * 64], 2) == [[63, 63], [1, 16, 1]]


def test_a_prefix_that_two_prompts_share_gets_a_snapshot_for_the_third():
    prompts = [[0] * 64 + [word] * 40 for word in (1, 2, 3)]
    assert prefills(prompts, 2, snapshots=4) == [[104, 79], [25, 40]]


def test_bursts_grow_while_the_gpu_waits_and_shrink_when_it_does_not():
    bursts, seen = BurstLength(), []
    for waited in [True] * 4 + [False] * 4:
        bursts.observe(1000, waited)
        seen.append(bursts.limit(256))
        assert bursts.limit(8) == 1
    assert seen == [2, 4, 8, 8, 4, 2, 1, 1]
