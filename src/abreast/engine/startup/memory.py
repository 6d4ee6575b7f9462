"""Sizes the caches from free memory, and releases the memory that loading used."""

import ctypes
import gc
import platform
from typing import NamedTuple

import torch

from abreast.engine.runners.image_embeddings import FEATURE_BYTES
from abreast.engine.runners.paged import PagedRunner
from abreast.engine.scheduling.page_allocator import PAGE, pages_for
from abreast.engine_settings import EngineSettings
from abreast.errors import UsageError
from abreast.memory import available_memory

_GIB = 2**30
_DRIVER_BYTES = _GIB  # the CUDA context, and loaded kernels
_VISION_TOWER_BYTES = 3 * _GIB  # its activations, for an image of a few megapixels
_SAMPLER_COPIES = 4  # float32 arrays as large as the logits, for penalties, biases and temperatures
# Of a host's free memory. Other programs need it too, and the prefix cache would fill it all.
_CPU_SHARE = 0.25
# KV cache to leave for each slot of a hybrid. With less, sequences would run out of pages while
# most of the slots, and their states, stayed unused.
_TOKENS_PER_SLOT = 1024
_SLOTS_PER_SNAPSHOT = 8


class CacheSizes(NamedTuple):
    slots: int
    snapshots: int  # see `SchedulerLimits`
    pages: int


def cache_sizes(
    runner: PagedRunner, settings: EngineSettings, slots: int, step_tokens: int, logit_rows: int
) -> CacheSizes:
    """Divide the memory between KV pages and, with state layers, up to `slots` states."""
    pages, context = pages_for(settings.cache_tokens or 0), pages_for(runner.context)
    if pages and not runner.states:
        return CacheSizes(slots, 0, pages)
    spare, snapshots = _spare_bytes(runner, settings, step_tokens, logit_rows), 0
    if runner.states:
        slots = _affordable_slots(runner.states.slot_bytes, runner, settings, slots, spare)
        snapshots = _snapshots(slots, settings)
        spare -= (slots + snapshots) * runner.states.slot_bytes
    affordable = min(max(0, spare // runner.cache.page_bytes), (slots + 1) * (context + 1))
    return CacheSizes(slots, snapshots, pages or affordable)


def _snapshots(slots: int, settings: EngineSettings) -> int:
    return 2 + slots // _SLOTS_PER_SNAPSHOT if settings.prefix_cache else 0


def _affordable_slots(
    slot_bytes: int, runner: PagedRunner, settings: EngineSettings, most: int, spare: int
) -> int:
    """The most slots that leave the KV cache one whole context, and some tokens for each slot."""

    def needed(slots: int, tokens: int) -> int:
        pages = pages_for(settings.cache_tokens or tokens)
        return (slots + _snapshots(slots, settings)) * slot_bytes + pages * runner.cache.page_bytes

    if settings.slots and needed(most, 0) > spare:
        raise UsageError(
            f"{most} slots need {needed(most, 0) / _GIB:.1f} GiB for this model's caches, and "
            f"{max(0, spare) / _GIB:.1f} GiB is free for them; set fewer slots"
        )
    each = min(_TOKENS_PER_SLOT, runner.context)
    whole = runner.context
    if not settings.max_context:  # the default context may be reduced, so it gets at most half
        whole = min(whole, spare // 2 // runner.cache.page_bytes * PAGE)
    fitting = (n for n in range(most, 0, -1) if needed(n, max(n * each, whole)) <= spare)
    return settings.slots or next(fitting, 1)


def _spare_bytes(
    runner: PagedRunner, settings: EngineSettings, step_tokens: int, logit_rows: int
) -> int:
    """What this replica's share of memory has left for caches, beside its largest step."""
    share = settings.memory_fraction / settings.replicas_on_device
    device = next(iter(runner.cache.layers.values())).keys.device
    if device.type == "cpu":
        spare = available_memory() * share * _CPU_SHARE
    else:
        work = _step_bytes(runner, step_tokens, logit_rows)
        free, total = torch.cuda.mem_get_info()
        # The share is of the total, so it does not depend on which replica starts first.
        spare = min(free, total * share - torch.cuda.memory_reserved() - _DRIVER_BYTES) - work
    return int(spare)


def release_host_memory() -> None:
    """Return freed memory to the system. glibc would keep that of the weights before packing."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _step_bytes(runner: PagedRunner, step_tokens: int, logit_rows: int) -> int:
    """The GPU memory that the largest step needs, besides the weights and the KV cache."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    logits = runner.dummy_step(step_tokens, logit_rows).numel()
    peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()
    vision = _VISION_TOWER_BYTES + FEATURE_BYTES["cuda"] if runner.vision else 0
    return 2 * peak + _SAMPLER_COPIES * 4 * logits + vision  # 2: CUDA graphs hold a copy
