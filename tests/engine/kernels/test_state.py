"""The state layers' kernels against their definition, and against themselves cut into steps."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

from abreast.engine.kernels import kernels_for
from abreast.engine.kernels.state_records import Convolution, GatedNorm, Recurrence
from abreast.engine.layers.state import StateCache, StateShape
from abreast.engine.runners.batch import BatchShape, pack, pack_parts, unpack_parts
from abreast.engine.runners.page_table import PageTable
from abreast.engine.scheduling.page_allocator import PAGE
from abreast.engine.scheduling.plan import Piece, StepPlan
from abreast.engine.scheduling.sequence import Prompt, Sequence
from abreast.engine.startup.agreement import distance

LENGTH, TAPS = 100, 4
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


class Layer:
    """Random weights of one kind, with decays from a few tokens to hundreds, and three slots."""

    def __init__(self, kind, device, dtype, heads=4, key_heads=2, key_size=128, value_size=80):
        torch.manual_seed(0)
        keys, values = key_heads * key_size, heads * value_size
        mixed = 2 * keys + values
        weight, bias = torch.randn(TAPS, mixed + 16) / 2, torch.randn(mixed + 16) / 4
        self.convolution = Convolution(weight.to(device), bias.to(device), mixed * (kind != "conv"))
        weights = -torch.logspace(-2, 0, heads), torch.randn(heads), torch.randn(heads)
        self.recurrence = Recurrence(
            *(heads, key_heads, key_size, value_size, (0, keys, 2 * keys, mixed)),
            *(kind == "delta", (0.05, 2.0)),
            *(one.to(device) for one in (*weights[:2], weights[2] * (kind == "mamba"))),
        )
        self.kind, self.kernels = kind, kernels_for(torch.device(device))
        self.x = torch.randn(2, LENGTH, mixed + 16).to(device, dtype)
        self.x[0, 40:70] = self.x[0, 40]  # equal keys are the worst case for the delta rule
        self.cache = StateCache(3)
        shape = StateShape(PAGE + TAPS - 1, mixed + 16, values * key_size)
        self.state = self.cache.layer(0, shape, self.x)
        for part in self.state:
            part.fill_(torch.nan)  # what a sequence has not written must never be used

    def step(self, *parts):
        """Each part is a slot, its sequence's inputs, a start and an end. Two rows are padding."""
        plan = StepPlan([Piece(in_slot(slot), start, end, False) for slot, _, start, end in parts])
        packed = pack(plan, plan.tokens + 2, 1, PageTable(3, LENGTH, "cpu"), np.zeros(3, np.int32))
        pack_parts(plan, packed)
        pages = sum(piece.pages for piece in plan.pieces)
        shape = BatchShape(
            plan.tokens + 2, 1, 1, 0, False, len(parts) + 2, pages + 2, pages == len(parts)
        )
        where = unpack_parts(torch.from_numpy(packed[0]).to(self.x.device), shape)
        x = torch.cat([*(x[start:end] for _, x, start, end in parts), self.x[0, :2]])
        if self.kind == "conv":
            return self.kernels.convolve(x, self.convolution, self.state, where)[:-2]
        return self.kernels.recur(x, self.convolution, self.recurrence, self.state, where)[:-2]

    def by_definition(self, x):
        weight, bias, activated = self.convolution
        rows = functional.pad(x.double(), (0, 0, TAPS - 1, 0)).unfold(0, TAPS, 1)
        rows = (rows * weight.T).sum(2) + bias
        rows[:, :activated] = functional.silu(rows[:, :activated])
        return rows if self.kind == "conv" else recur(rows, *self.recurrence)


def in_slot(slot):
    sequence = Sequence(Prompt([0] * LENGTH), LENGTH + 1)
    sequence.slot = slot
    return sequence


def recur(rows, heads, key_heads, key_size, value_size, starts, delta, limits, rate, bias, skip):
    state, outputs = rows.new_zeros(heads, key_size, value_size), []
    for row in rows:
        _, query, key, value, gates = row.tensor_split(starts)
        query, key = (
            x.view(key_heads, 1, -1).repeat_interleave(heads // key_heads, 0) for x in (query, key)
        )
        value, step = value.view(heads, 1, -1), functional.softplus(gates[:heads] + bias)
        step = step.clamp(*limits)
        state = state * (rate * step).exp()[:, None, None]
        if delta:
            query, key = (functional.normalize(x, dim=2) for x in (query, key))
            query, gate = query * key_size**-0.5, gates[heads : 2 * heads].sigmoid()
            state = state + gate[:, None, None] * key.mT * (value - key @ state)
        else:
            state = state + step[:, None, None] * key.mT * value
        outputs.append((query @ state + skip[:, None, None] * value).flatten())
    return torch.stack(outputs)


@pytest.fixture(params=["conv", "mamba", "delta"])
def layer(request, device, dtype):
    return Layer(request.param, device, dtype)


@both_dtypes
def test_follows_its_definition(layer, dtype):
    got = layer.step((1, layer.x[0], 0, LENGTH))
    error = distance(got, layer.by_definition(layer.x[0]))
    assert error < (1e-5 if dtype == torch.float32 else 0.015)


@both_dtypes
@pytest.mark.parametrize("cuts", [range(1, 20), (15, 16, 17, 50, 51, 96), (31, 65)], ids=str)
def test_steps_beside_another_sequence_give_the_same_bits(layer, cuts):
    ours, theirs = layer.x
    whole = layer.step((0, ours, 0, LENGTH))
    for turn, (start, end) in enumerate(pairwise((0, *cuts, LENGTH))):
        got = layer.step((0, theirs, 2 * turn, 2 * turn + 2), (2, ours, start, end))
        assert torch.equal(got[2:], whole[start:end]), start


@both_dtypes
def test_steps_of_decoding_alone_give_the_same_bits(layer):
    x = layer.x[0]
    whole = layer.step((0, x, 0, LENGTH))
    assert torch.equal(torch.cat([layer.step((1, x, at, at + 1)) for at in range(50)]), whole[:50])


@both_dtypes
def test_an_open_page_can_be_taken_back_or_copied(layer):
    ours, theirs = layer.x
    whole = layer.step((0, ours, 0, LENGTH))
    layer.step((1, torch.cat([ours[:35], theirs[35:]]), 0, 3 * PAGE - 1))
    layer.cache.copy([(1, 2)])
    assert torch.equal(layer.step((1, ours, 35, LENGTH)), whole[35:])
    assert torch.equal(layer.step((2, ours, 2 * PAGE, LENGTH)), whole[2 * PAGE :])


@both_dtypes
@pytest.mark.parametrize(("group", "gate_first"), [(128, False), (80, True), (1280, True)])
def test_gates(device, dtype, group, gate_first):
    kernels = kernels_for(torch.device(device))
    x, wide = (torch.randn(37, size).to(device, dtype) for size in (1280, 1296))
    gate, norm = wide[:, :1280], GatedNorm(torch.randn(1280).to(device), 1e-5, group, gate_first)
    gated = x.float() * functional.silu(gate.float())
    squares = (gated if gate_first else x.float()).view(37, -1, group).square().mean(2)
    expected = gated * norm.weight * (squares + 1e-5).rsqrt().repeat_interleave(group, 1)
    tolerance = 1e-5 if dtype == torch.float32 else 0.01
    assert distance(kernels.gated_norm(x, gate, norm), expected) < tolerance
    got = kernels.sigmoid_gate(x, gate.contiguous())
    assert distance(got, x.float() * gate.float().sigmoid()) < tolerance
