"""Converts a model to paged attention and fused layers, and checks that its logits stay right."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from abreast.engine.checkpoint import Checkpoint
from abreast.engine.inputs.prompt_builder import PromptBuilder
from abreast.engine.kernels import kernels_for
from abreast.engine.layers.attention import KVCache, NotPageable, use_paged_attention
from abreast.engine.layers.fused import VendorWeight
from abreast.engine.layers.state import StateCache, StateLayer
from abreast.engine.runners.cuda_graphs import padded_tokens
from abreast.engine.runners.image_embeddings import ImageEmbeddings
from abreast.engine.runners.paged import PagedRunner
from abreast.engine.runners.plain import PlainRunner
from abreast.engine.scheduling.page_allocator import pages_for
from abreast.engine.scheduling.sequence import Prompt
from abreast.engine.startup import layer_inputs, probes
from abreast.engine.startup.fusion import can_fuse, fuse, record_calls
from abreast.engine.startup.state_patterns import is_state_layer
from abreast.engine.startup.weight_map import WeightMap
from abreast.engine_settings import EngineSettings

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_STATE_LAYERS = {"linear_attention", "conv", "mamba"}
_STATELESS_LAYERS = {"mlp", "moe"}
# The test suite compares these with the plain forward. Others get an image probe at load.
_TESTED_VISION = {
    "idefics3",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "gemma4_unified",
}


class _Case(NamedTuple):
    """A probe's prompt, with the unmodified model's last logits and inputs of its layers."""

    prompt: Prompt
    logits: Tensor
    inputs: layer_inputs.LayerInputs


@contextmanager
def _without_kernel_advice() -> Iterator[None]:
    """Hide transformers' warnings that its own state layers are slow. Only the probes run those."""
    log = logging.getLogger("transformers.integrations.hub_kernels")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@_without_kernel_advice()
def convert_to_paged(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    prompts: PromptBuilder,
    weights: WeightMap,
    slots: int,
    step_tokens: int,
    context: int,
) -> PagedRunner:
    """Switch the model to paged attention and fused layers, and check that it still agrees.

    Raises NotPageable if it does not. Fusing cannot be undone, so the checks run before it too.
    """
    model, config = checkpoint.model, checkpoint.text_config
    attention_layers, state_layers = _count_layers(checkpoint)
    cases = _probe_cases(checkpoint, settings, prompts, context)
    longest = max(len(case.prompt.ids) for case in cases)
    vision = None
    if checkpoint.processor:
        vision = ImageEmbeddings(
            model, max(padded_tokens(step_tokens), longest, *probes.INVARIANCE_TOKENS.values())
        )
    cache = KVCache(max(probes.PAGES, pages_for(longest)))
    states = StateCache(probes.SLOTS) if state_layers else None
    runner = PagedRunner(checkpoint, cache, vision, slots, max(context, longest), states)

    use_paged_attention(config)
    probes.last_logits(runner, cases[0].prompt)  # each attention layer adds itself to the cache
    if len(cache.layers) + len(cache.sources) != attention_layers:
        raise NotPageable("not all of its layers use transformers' attention interface")
    runner.set_tile()
    _check_unfused(runner, model.get_decoder(), cases)
    # No step may run between this one and fusing: replacements of state layers read its layout.
    calls = record_calls(model, lambda: probes.last_logits(runner, cases[0].prompt))
    make = VendorWeight if settings.vendor_matmul else kernels_for(model.device).Weight
    if not all(can_fuse(one, calls, make) for one in model.modules() if is_state_layer(one)):
        raise NotPageable("its state layers compute something other than our kernels do")

    weights.passes = fuse(model, calls, make)
    if sum(isinstance(module, StateLayer) for module in model.modules()) != state_layers:
        raise NotPageable("not all of its state layers could be replaced")
    if vision:
        vision.attach(model.get_decoder())
    for case in cases:
        _check(runner, model.get_decoder(), case)
    return runner


def _check_unfused(runner: PagedRunner, decoder: Any, cases: list[_Case]) -> None:
    """Check paged attention and the placing of images, and leave the model as it was."""
    text, *with_images = cases
    # Two steps reveal a layer with a state that we do not know of. Known state layers would fail
    # this too, since they are not replaced yet.
    middle = len(text.prompt.ids) // 2
    _check(runner, decoder, text, cuts=(middle,) if middle and not runner.states else ())
    if runner.vision:
        with ExitStack() as hooks:
            for hook in runner.vision.attach(decoder):
                hooks.enter_context(hook)
            for case in with_images:
                _check(runner, decoder, case)
        runner.vision.drop_features()  # the fused tower must encode the image again


def _check(runner: PagedRunner, decoder: Any, case: _Case, cuts: tuple[int, ...] = ()) -> None:
    """Raises NotPageable if the logits differ, unless every layer agrees when checked alone."""
    error = probes.logit_error(probes.last_logits(runner, case.prompt, cuts), case.logits)
    if probes.is_rounding(error, runner.dtype):
        return
    with layer_inputs.replacing(decoder, case.inputs) as inputs:
        logits = probes.last_logits(runner, case.prompt, cuts)
    how = "on the paged path differ from the plain forward's"
    if wrong := layer_inputs.first_wrong(inputs, case.inputs, runner.dtype):
        raise probes.wrong_logits(f"{how}, through a fault before {wrong}", error)
    if not probes.is_rounding(probes.logit_error(logits, case.logits), runner.dtype):
        raise probes.wrong_logits(how, error)


def _count_layers(checkpoint: Checkpoint) -> tuple[int, int]:
    """How many layers have attention, and how many a state. Raises NotPageable for other kinds."""
    config = checkpoint.text_config
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    states = sum(map(is_state_layer, checkpoint.model.modules()))
    known = _ATTENTION_LAYERS | _STATELESS_LAYERS
    if states == sum(kind in _STATE_LAYERS for kind in kinds):
        known |= _STATE_LAYERS
    if others := set(kinds) - known:
        raise NotPageable(f"it has {' and '.join(sorted(others))} layers")
    if _ATTENTION_LAYERS.isdisjoint(kinds):
        raise NotPageable("it has no attention layer")
    return sum(kind in _ATTENTION_LAYERS for kind in kinds), states


def _probe_cases(
    checkpoint: Checkpoint, settings: EngineSettings, prompts: PromptBuilder, context: int
) -> list[_Case]:
    """A text and, for a vision model that is not tested, a prompt with an image."""
    text = probes.text_prompt(checkpoint, min(context, probes.POSITIONS))
    cases = [_Case(text, *_plain_forward(checkpoint, text))]
    if checkpoint.processor and checkpoint.model.config.model_type not in _TESTED_VISION:
        request = probes.image_request()
        whole = PromptBuilder(checkpoint, settings, paged=False).prepare(request)
        cases.append(_Case(prompts.prepare(request), *_plain_forward(checkpoint, whole)))
    return cases


def _plain_forward(
    checkpoint: Checkpoint, prompt: Prompt
) -> tuple[Tensor, layer_inputs.LayerInputs]:
    with layer_inputs.recording(checkpoint.model.get_decoder()) as inputs:
        return PlainRunner(checkpoint).prefill(prompt, probes.POSITIONS), inputs
