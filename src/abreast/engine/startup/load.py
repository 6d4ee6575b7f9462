"""Prepares a checkpoint for the engine: chooses its runner, and sizes the KV cache.

A model gets the PagedRunner, which batches, if that reproduces transformers' own forward on a
probe. Otherwise it gets the PlainRunner, which takes one request at a time.
"""

import gc
import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from abreast.engine.checkpoint import Checkpoint, load_checkpoint
from abreast.engine.inputs.image_prompts import longest_span
from abreast.engine.inputs.prompt_builder import PromptBuilder
from abreast.engine.layers.attention import NotPageable
from abreast.engine.runners.paged import PagedRunner
from abreast.engine.runners.plain import PlainRunner
from abreast.engine.scheduling.page_allocator import PAGE, pages_for
from abreast.engine.scheduling.plan import StepPlan
from abreast.engine.scheduling.scheduler import SchedulerLimits
from abreast.engine.startup import probes
from abreast.engine.startup.context import fit_context, freeze_rope, wanted_context
from abreast.engine.startup.conversion import convert_to_paged
from abreast.engine.startup.fusion import unfused_kinds
from abreast.engine.startup.memory import cache_sizes, release_host_memory
from abreast.engine.startup.warm_up import compile_cpu_sampling
from abreast.engine.startup.weight_map import WeightMap
from abreast.engine_settings import EngineSettings
from abreast.errors import UsageError

_SLOTS = {"cpu": 64, "cuda": 512}
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_DRAFTED_STEP_TOKENS = {"cpu": 128, "cuda": 1024}
_FEW_SLOTS = 8  # the user is told if memory allows fewer
_MIN_LOGIT_ROWS = 64  # so that prompt logprobs stay fast with few slots

_log = logging.getLogger(__name__)


class Runner(Protocol):
    """Computes the logits of a step. See PagedRunner for the methods."""

    latest: Tensor  # the token last drawn for each slot: the sampler writes it, decoding reads it

    def forward(self, plan: StepPlan) -> Tensor: ...

    def counters(self) -> dict[str, int]: ...


@dataclass
class LoadedModel:
    """A model that is ready to take steps. `notes` are warnings for the user."""

    checkpoint: Checkpoint
    prompts: PromptBuilder
    runner: Runner
    limits: SchedulerLimits
    context: int
    weights: WeightMap
    exact: bool = False
    notes: list[str] = field(default_factory=list)


@torch.inference_mode()
def load(settings: EngineSettings) -> LoadedModel:
    """Load, fuse and check the model. Raises UsageError if the engine cannot run it."""
    loaded = _load_paged_or_plain(settings)
    loaded.notes[:0] = loaded.checkpoint.findings.notes
    loaded.prompts.context = loaded.context
    if loaded.checkpoint.model.device.type == "cpu":
        compile_cpu_sampling()
    return loaded


def _load_paged_or_plain(settings: EngineSettings) -> LoadedModel:
    checkpoint = load_checkpoint(settings)
    modules = _module_kinds(checkpoint)
    try:
        with ExitStack() as undo:
            loaded = _load_paged(checkpoint, settings, undo)
            undo.pop_all()
            return loaded
    except NotPageable as error:
        reason = str(error)
    if _module_kinds(checkpoint) != modules:  # it passed the checks, and failed them once fused
        del checkpoint
        gc.collect()
        checkpoint = load_checkpoint(settings)
    return _load_plain(checkpoint, settings, reason)


def _module_kinds(checkpoint: Checkpoint) -> list[type]:
    return [type(module) for module in checkpoint.model.modules()]


def _load_plain(checkpoint: Checkpoint, settings: EngineSettings, reason: str) -> LoadedModel:
    context = wanted_context(checkpoint, settings)
    limits = SchedulerLimits(1, context, context, pages_for(context), prefix_cache=False)
    note = (
        f"{settings.model} cannot be batched by the builtin engine, because {reason}. "
        "It runs one request at a time, which is slow and not checked for exactness; "
        "use --engine vllm for speed."
    )
    prompts, runner = PromptBuilder(checkpoint, settings, paged=False), PlainRunner(checkpoint)
    try:
        probes.decode_once(runner, probes.text_prompt(checkpoint, 2))
    except Exception as error:  # an unknown architecture can fail in any way
        raise UsageError(
            f"the builtin engine cannot run {settings.model}: {str(error)[:300]}; try --engine vllm"
        ) from error
    return LoadedModel(
        checkpoint, prompts, runner, limits, context, WeightMap(checkpoint.model), notes=[note]
    )


def _load_paged(checkpoint: Checkpoint, settings: EngineSettings, undo: ExitStack) -> LoadedModel:
    """Raises NotPageable if the model cannot be batched. `undo` then restores its settings."""
    device = checkpoint.model.device.type
    notes: list[str] = []
    context = freeze_rope(checkpoint, settings, notes, undo)
    slots = settings.slots or _SLOTS[device]
    step_tokens = max(settings.step_tokens or _STEP_TOKENS[device], longest_span(checkpoint))
    logit_rows = max(slots, _MIN_LOGIT_ROWS)
    prompts, weights = PromptBuilder(checkpoint, settings, paged=True), WeightMap(checkpoint.model)
    undo.callback(prompts.close)
    config = checkpoint.text_config
    undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
    try:
        runner = convert_to_paged(
            checkpoint, settings, prompts, weights, slots, step_tokens, context
        )
    except (NotPageable, torch.OutOfMemoryError):
        raise
    except Exception as error:  # an unknown architecture can fail in any way
        _log.exception("the paged path failed")
        raise NotPageable(f"the paged path raised {type(error).__name__} (see the log)") from error

    release_host_memory()
    speculates = settings.speculate and not checkpoint.labels
    drafted = _largest_drafted_step(runner, slots, step_tokens) if speculates else 0
    rows = max(logit_rows, drafted)
    slots, snapshots, pages = cache_sizes(runner, settings, slots, step_tokens, rows)
    if slots < _FEW_SLOTS and not settings.slots:
        notes.append(f"The free memory allows this model a batch of only {slots}, which is slow.")
    context = fit_context(context, pages, settings, notes)
    runner.cache.resize(max(pages, probes.PAGES))
    if runner.states:
        runner.states.resize(max(slots + snapshots, probes.SLOTS))
    limits = SchedulerLimits(
        slots,
        step_tokens,
        logit_rows,
        pages,
        settings.prefix_cache,
        snapshots,
        longest_draft=runner.longest_draft if speculates else 0,
        drafted_step_tokens=drafted,
        state_layers=bool(runner.states),
    )
    if device == "cuda" and settings.graphs and not runner.capture_graphs(limits):
        notes.append("This model waits for the GPU within a step, so it runs without CUDA graphs.")
    reason = _why_inexact(checkpoint, runner, settings, context)
    if reason:
        notes.append(f"Results may vary with the batch in their last bits, because {reason}.")
        limits = replace(limits, longest_draft=0)  # or they would vary with timing too
    return LoadedModel(checkpoint, prompts, runner, limits, context, weights, not reason, notes)


def _largest_drafted_step(runner: PagedRunner, slots: int, step_tokens: int) -> int:
    most = min(step_tokens, _DRAFTED_STEP_TOKENS[runner.latest.device.type])
    sizes, needed = runner.step_sizes(most), slots * (1 + runner.longest_draft)
    return next((size for size in sizes if size >= needed), sizes[-1])


def _why_inexact(
    checkpoint: Checkpoint, runner: PagedRunner, settings: EngineSettings, context: int
) -> str | None:
    """Why results may depend on the batch, or None if they do not."""
    length = min(context, probes.INVARIANCE_TOKENS[checkpoint.model.device.type])
    if length % PAGE == 0:
        length -= 1  # the probe computes its last token twice, and a state cannot leave a full page
    same_bits = probes.is_batch_invariant(runner, probes.text_prompt(checkpoint, length))
    if settings.vendor_matmul:
        return "vendor_matmul is set"
    if kinds := sorted(set(unfused_kinds(checkpoint.model.get_decoder()))):
        return f"there is no exact kernel for {', '.join(kinds)}"
    return None if same_bits else "a check at load saw them do so, with this model and processor"
