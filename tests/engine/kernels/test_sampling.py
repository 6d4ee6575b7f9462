"""The kernels that draw tokens and give logprobs, against plain torch."""

import numpy as np
import pytest
import torch

from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.records import DRAW, SlotTokens


@pytest.fixture
def kernels(device):
    torch.manual_seed(0)
    return kernels_for(torch.device(device))


def draws(kernels, logits, count, state=None, **settings):
    """`count` draws from one row of logits, each with its own noise and slot."""
    how = np.zeros(count, DRAW)
    for name, value in ({"temperature": 1, "top_p": 1, "repetition": 1} | settings).items():
        how[name] = value
    how["slot"] = np.arange(count)
    how["seed"] = np.random.default_rng(1).integers(0, 2**64, count, np.uint64)
    state = state or SlotTokens(logits.new_zeros(count, dtype=torch.int32))
    records = torch.from_numpy(how.view(np.int32)).to(logits.device)
    tokens = kernels.draw(logits.expand(count, -1), records, state)
    assert torch.equal(state.latest, tokens.clamp(min=0))
    return tokens.cpu()


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, 5),
        ({"temperature": 0.5}, 5),
        ({"top_p": 0.75}, 3),
        ({"top_p": 0.01}, 1),
        ({"min_p": 0.3}, 3),
        ({"top_k": 4}, 4),
        ({"top_k": 9}, 5),
        ({"top_k": 3, "top_p": 0.75}, 2),  # the nucleus is taken of what top-k leaves
    ],
)
def test_draws_follow_the_distribution(kernels, device, settings, kept):
    tokens, chances = [20, 3, 336, 0, 170], torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05])
    logits = torch.full((337,), -torch.inf)
    logits[tokens] = chances.log()
    counts = draws(kernels, logits.to(device), 20000, **settings).bincount(minlength=337)
    expected = (chances[:kept].log() / settings.get("temperature", 1)).softmax(0)
    assert counts[tokens[:kept]].sum() == 20000
    assert (counts[tokens[:kept]] / 20000 - expected).abs().max() < 0.012


def test_draws_do_not_depend_on_the_type_that_holds_the_logits(kernels, device):
    logits = torch.randn(9001, device=device).bfloat16()
    narrow, wide = (
        draws(kernels, x, 200, temperature=0.7, top_p=0.5) for x in (logits, logits.float())
    )
    assert torch.equal(narrow, wide)
    assert len(set(narrow.tolist())) > 100


@pytest.mark.parametrize("k", [1, 20, 70, 5000])
@pytest.mark.parametrize("shift", [0, -9])
def test_top_k_keeps_the_best_logits_and_their_equals(kernels, device, k, shift):
    logits = (torch.randn(9001, device=device) + shift).bfloat16().float()
    cut = logits.masked_fill(logits < logits.topk(k).values[-1], -torch.inf)
    got = draws(kernels, logits, 400, temperature=9, top_k=k)
    assert torch.equal(got, draws(kernels, cut, 400, temperature=9))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 20, "top_p": 0.9}, {}])
def test_penalties_and_masks_act_as_if_the_logits_were_changed(kernels, device, settings):
    logits, seen = 2 * torch.randn(9001), torch.randint(0, 6, (9001,), dtype=torch.int32)
    allowed = torch.rand(9024) < 0.5
    changed = torch.where(seen > 0, torch.where(logits > 0, logits / 1.25, logits * 1.25), logits)
    changed = changed - (seen >> 1) * 0.25 - (seen > 1) * 1.5
    changed[~allowed[:9001]] = -torch.inf
    words = torch.from_numpy(np.packbits(allowed.numpy(), bitorder="little").view(np.int32))
    rows = (seen[:1].repeat(64), seen.repeat(64, 1), words.repeat(64, 1))
    state, odd = SlotTokens(*(part.to(device) for part in rows)), np.arange(64) % 2
    strengths = {"repetition": 1.25, "frequency": 0.25, "presence": 1.5}
    got = draws(
        kernels,
        logits.to(device),
        64,
        state,
        penalised=odd,
        masked_until=odd,
        **strengths,
        **settings,
    )
    assert torch.equal(got[1::2], draws(kernels, changed.to(device), 64, **settings)[1::2])
    assert torch.equal(got[::2], draws(kernels, logits.to(device), 64, **settings)[::2])
    counted = seen + 2 * torch.nn.functional.one_hot(got.long(), 9001)
    assert torch.equal(state.seen.cpu()[1::2].long(), counted[1::2])


def test_a_row_of_a_draft_counts_the_drafted_tokens_before_it_and_updates_nothing(kernels, device):
    logits, draft = torch.arange(9001.0, device=device), [9000, 8999, 9000, 8998, 8999, 8997, 8996]
    how = np.zeros(8, DRAW)
    how["drafted"], how["penalised"], how["repetition"], how["frequency"] = range(8), 1, 1, 1.6
    latest, seen = (logits.new_zeros(shape, dtype=torch.int32) for shape in (1, (1, 9001)))
    state = SlotTokens(latest, seen, drafts=latest.new_tensor([draft]))
    tokens = kernels.draw(
        logits.expand(8, -1), torch.from_numpy(how.view(np.int32)).to(device), state
    )
    counts = [torch.tensor(draft[:depth], dtype=int).bincount(minlength=9001) for depth in range(8)]
    assert tokens.tolist() == [int((logits.cpu() - 1.6 * one).argmax()) for one in counts]
    assert not (latest.any() or seen.any())


def test_the_noise_of_a_seed_and_position_never_changes(kernels, device):
    tokens = draws(kernels, torch.zeros(9001, device=device), 4, position=[0, 1, 2, 30_000])
    assert tokens.tolist() == [7355, 7226, 8023, 3510]


def test_greedy_takes_the_first_of_equals_and_reports_nan(kernels, device):
    logits = torch.zeros(9001, device=device)
    logits[[8999, 4100, 4101, 5000]] = 1
    assert draws(kernels, logits, 1, temperature=0).tolist() == [4100]
    for temperature in (0, 1):
        nothing = draws(kernels, logits * torch.nan, 1, temperature=temperature, top_p=0.5)
        assert nothing.tolist() == [-1]


@pytest.mark.parametrize("top", [0, 1, 100])
def test_logprobs_rank_equal_tokens_by_id_in_any_batch(kernels, device, top):
    logits = (5 * torch.randn(40, 9001, device=device)).bfloat16()
    tokens = torch.randint(9001, (40,), dtype=torch.int32, device=device)
    ids, values = kernels.logprobs(logits, tokens, top)
    best = logits.sort(descending=True, stable=True).indices[:, :top]
    assert torch.equal(ids.long(), torch.cat([tokens[:, None], best], 1))
    assert (values - logits.double().log_softmax(1).gather(1, ids.long())).abs().max() < 1e-5
    alone = kernels.logprobs(logits[-1:].clone(), tokens[-1:].clone(), 0)[1]
    assert torch.equal(alone, values[-1:, :1])
