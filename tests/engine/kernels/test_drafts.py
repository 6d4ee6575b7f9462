"""The kernels that place and accept drafts, against the host's packing of the same tokens."""

import numpy as np
import pytest
import torch

from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.draft_records import LONGEST_DRAFT, DraftRules, Drafts, Placement
from abreast.engine.kernels.records import Field, SlotTokens
from abreast.engine.runners.batch import by_field, pack, pack_placement
from abreast.engine.runners.page_table import PageTable
from abreast.engine.scheduling.page_allocator import PAGE
from abreast.engine.scheduling.plan import DraftPlan, Piece, StepPlan
from abreast.engine.scheduling.sequence import Prompt, Sequence

SLOTS, CONTEXT, WORDS = 40, 160, 9


class Step:
    """30 decoding sequences, some of which unread drafts have taken to their limit."""

    def __init__(self, device, budget, within_page=False):
        rng, self.device = np.random.default_rng(budget), torch.device(device)
        self.slots = np.sort(rng.permutation(SLOTS)[:30])
        known, counted = rng.integers(1, 100, (2, 30))
        self.starts = known + rng.integers(0, 15, 30)
        self.lasts = self.starts + rng.integers(-1, 12, 30)
        self.before = np.zeros(SLOTS, np.int32)
        self.before[self.slots] = counted + self.starts - known
        self.tokens = rng.integers(0, WORDS, (SLOTS, LONGEST_DRAFT), np.int32)
        self.chances = rng.choice([0, 0.5, 0.8, 0.9, 1], self.tokens.shape).cumprod(1, np.float32)
        self.table = PageTable(SLOTS, CONTEXT, "cpu")
        self.table.on_host[:] = 1 + rng.permutation(len(self.table.on_host))
        self.shifts = rng.integers(-9, 9, SLOTS, np.int32)

        drafts = DraftPlan(budget, counted, self.lasts)
        plan = StepPlan([], self.slots, known, drafts)
        self.batch = by_field(self.put(pack(plan, plan.tokens, 8, self.table, self.shifts)[0]))
        self.placement = self.put(pack_placement(plan, drafts, self.shifts))
        self.drafts = Drafts(self.put(self.tokens), self.put(self.chances))
        self.accepted, table = self.put(self.before), self.put(self.table.on_host).view(SLOTS, -1)
        rules = DraftRules(30, budget, 6, within_page)
        kernels_for(self.device).place_drafts(
            self.batch, self.placement, self.drafts, self.accepted, table, rules
        )
        self.firsts, self.sizes = self.placement[Placement.FIRSTS : Placement.OWNERS, :30].tolist()
        self.known = known

    def put(self, array):
        return torch.from_numpy(array.copy()).to(self.device)


@pytest.mark.parametrize("within_page", [False, True])
@pytest.mark.parametrize("budget", [0, 1, 17, 40, 200])
def test_the_budget_goes_to_the_likeliest_tokens_that_fit(device, budget, within_page):
    step = Step(device, budget, within_page)
    candidates = []
    for owner, (slot, start, last) in enumerate(
        zip(step.slots, step.starts, step.lasts, strict=True)
    ):
        for depth in range(1, 7):
            fills_page = within_page and (start + depth + 1) // PAGE > start // PAGE
            if (
                start + depth <= last
                and not fills_page
                and (chance := step.chances[slot, depth - 1])
            ):
                candidates.append((-round(float(chance), 5), depth, owner))
    lengths = np.bincount([owner for *_, owner in sorted(candidates)[:budget]], minlength=30)
    assert step.sizes == ((step.starts <= step.lasts) + lengths).tolist()


def test_a_draft_is_packed_as_a_prefill_of_its_tokens_would_be(device):
    step, pieces = Step(device, 200), []
    for slot, start, size in zip(
        step.slots.tolist(), step.starts.tolist(), step.sizes, strict=True
    ):
        sequence = Sequence(Prompt([-1] * (start + 1) + step.tokens[slot].tolist()), CONTEXT)
        sequence.slot = slot
        pieces += [Piece(sequence, start, start + size, False)] * (size > 0)
    expected = pack(StepPlan(pieces), 230, 8, step.table, step.shifts)[0]
    expected, batch = by_field(torch.from_numpy(expected)), step.batch.cpu()
    for field in (*range(Field.POSITIONS, Field.TILE_STARTS), Field.IDS, Field.SLOTS, -3, -2, -1):
        assert torch.equal(batch[field], expected[field]), field
    assert batch[Field.TILE_STARTS, :30].tolist() == step.firsts
    assert batch[Field.TILE_SIZES, :30].tolist() == step.sizes
    owners, offsets, depths = step.placement[Placement.OWNERS :, : sum(step.sizes)].cpu().numpy()
    assert (step.known[owners] + offsets).tolist() == batch[Field.POSITIONS, : len(owners)].tolist()
    assert depths.tolist() == [depth for size in step.sizes for depth in range(size)]


def test_a_draft_is_accepted_up_to_its_first_miss(device):
    step, rng = Step(device, 200), np.random.default_rng(0)
    drawn, latest = np.zeros(230, np.int32), np.full(SLOTS, 99, np.int32)
    state = SlotTokens(step.put(latest), step.put(np.zeros((SLOTS, WORDS + 1), np.int32)))
    seen, accepted, expected = np.zeros((SLOTS, WORDS + 1), int), step.before.copy(), []
    for slot, first, size in zip(step.slots, step.firsts, step.sizes, strict=True):
        tokens, kept = [*step.tokens[slot], 0][:size], size and rng.integers(1, size + 1)
        if size:
            tokens[kept - 1] = latest[slot] = WORDS
            accepted[slot] += kept - 1
        drawn[first : first + size] = tokens
        np.add.at(seen[slot], tokens[:kept], 2)
        expected.append(tokens[:kept])
    state.drafts = step.drafts.tokens
    rows, (kept, computed) = kernels_for(step.device).accept_drafts(
        step.put(drawn), step.placement, 30, state, step.accepted
    )
    gained = drawn[rows.cpu().numpy()].T
    assert [row[:n].tolist() for row, n in zip(gained, kept.tolist(), strict=True)] == expected
    assert computed.tolist() == step.sizes
    assert state.latest.tolist() == latest.tolist()
    assert state.seen.tolist() == seen.tolist()
    assert step.accepted.tolist() == accepted.tolist()
