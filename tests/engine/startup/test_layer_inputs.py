"""The check at load in bfloat16, where a model's logits alone do not show whether it is right."""

import pytest
import torch

from abreast.engine.layers import attention
from abreast.engine.runners.image_embeddings import ImageEmbeddings
from abreast.engine.startup import layer_inputs, probes
from tests.engine.driving import Reference, chat, running


async def info_in_bfloat16(folder, device="cpu"):
    async with running(folder, dtype="bfloat16", device=device) as engine:
        return await engine.info()


async def test_a_model_that_enlarges_rounding_is_batched(folder_of, device):
    reference, request = Reference(folder_of("deep_gemma4")), chat("A text of some length. " * 2)
    in_float32 = reference.logprobs(request, [])
    reference.model.bfloat16()
    assert probes.logit_error(reference.logprobs(request, []), in_float32) > 0.3

    info = await info_in_bfloat16(folder_of("deep_gemma4"), device)
    assert info.slots > 1
    assert info.exact
    assert not info.notes


@pytest.mark.parametrize(
    ("wrong", "before"), [(0, "layers.1"), (5, "layers.6"), (11, "the output")]
)
async def test_one_wrong_layer_of_such_a_model_is_named(folder_of, monkeypatch, wrong, before):
    right = attention._window
    monkeypatch.setattr(
        attention,
        "_window",
        lambda module, *rest: 2 if module.layer_idx == wrong else right(module, *rest),
    )
    info = await info_in_bfloat16(folder_of("deep_gemma4"))
    assert info.slots == 1
    assert f"a fault before {before} " in info.notes[0]


async def test_a_slightly_wrong_scale_of_attention_is_caught(folder_of, monkeypatch):
    right = attention.AttentionSpec
    monkeypatch.setattr(
        attention, "AttentionSpec", lambda scale, **rest: right(scale=0.7 * scale, **rest)
    )
    assert "a fault before" in (await info_in_bfloat16(folder_of("deep_gemma4"))).notes[0]


async def test_wrong_embeddings_are_caught_although_they_are_replaced(folder_of, monkeypatch):
    monkeypatch.setattr(ImageEmbeddings, "_with_images", lambda _, words, batch: words)
    info = await info_in_bfloat16(folder_of("llava"))
    assert info.slots == 1
    assert "differ from the plain forward" in info.notes[0]


def test_the_rounding_of_a_state_does_not_count_against_a_layer_that_keeps_it():
    state = torch.randn(1, 24, 64, generator=torch.Generator().manual_seed(0))
    expected = {"layers.0": state, "layers.1": state}
    rounded = {name: state.bfloat16() for name in expected}
    assert layer_inputs.first_wrong(rounded, expected, torch.bfloat16) is None
