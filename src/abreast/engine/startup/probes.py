"""Probes: short forward passes at load that check a runner for correctness and exactness."""

import io
from array import array
from itertools import cycle, islice, pairwise

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from abreast.engine.checkpoint import Checkpoint
from abreast.engine.layers.attention import NotPageable
from abreast.engine.runners.paged import PagedRunner
from abreast.engine.runners.plain import PlainRunner
from abreast.engine.scheduling.page_allocator import pages_for
from abreast.engine.scheduling.plan import Piece, StepPlan
from abreast.engine.scheduling.sequence import Prompt, Sequence
from abreast.model import Request

POSITIONS = 24  # at the end of a prompt, whose logits a probe compares
INVARIANCE_TOKENS = {"cpu": 160, "cuda": 1100}  # on a GPU, more than one segment of attention
PAGES = 2 * pages_for(max(INVARIANCE_TOKENS.values()))  # the KV cache that probes need
SLOTS = 2

_TEXT = (
    "The ferry leaves the harbour at nine each morning, and the crossing to the island takes "
    "about forty minutes when the sea is calm. In winter it runs only twice a week."
)


def text_prompt(checkpoint: Checkpoint, length: int) -> Prompt:
    return Prompt(list(islice(cycle(checkpoint.tokenizer.encode(_TEXT) or [0]), length)))


def image_request() -> Request:
    file, pixels = io.BytesIO(), np.arange(96 * 128 * 3).reshape(96, 128, 3) * 7 % 251
    PIL.Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    content = [{"type": "image"}, {"type": "text", "text": _TEXT}]
    return Request(messages=[{"role": "user", "content": content}], images=(file.getvalue(),))


def last_logits(
    runner: PagedRunner, prompt: Prompt, cuts: tuple[int, ...] = (), eager: bool = False
) -> Tensor:
    """The logits at a prompt's last positions, computed in steps that end at `cuts`."""
    sequence, length = _sequence(prompt, 0), len(prompt.ids)
    parts = []
    for start, end in pairwise((0, *cuts, length)):
        rows = range(max(start, length - POSITIONS), end)
        logits = runner.forward(StepPlan([Piece(sequence, start, end, False, rows)]), eager)
        parts.append(logits[: len(rows)].clone())
    return torch.cat(parts)


def decode_once(runner: PlainRunner, prompt: Prompt) -> None:
    sequence = Sequence(prompt, len(prompt.ids) + 2, generated=(prompt.ids[-1],))
    runner.forward(StepPlan([Piece(sequence, 0, len(sequence.ids), True)]))


def logit_error(got: Tensor, expected: Tensor) -> float:
    """The positions' median relative error, since rounding can send a token to another expert."""
    got, expected = (x.float() - x.float().mean(1, keepdim=True) for x in (got, expected))
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).median())


def is_rounding(error: float, dtype: torch.dtype) -> bool:
    """Whether rounding in the model's `dtype` explains a relative error.

    The logits' own dtype does not tell, since some models convert them to float32.
    """
    return error < (1e-3 if dtype == torch.float32 else 0.15)


def wrong_logits(how: str, error: float) -> NotPageable:
    return NotPageable(f"its logits {how} (relative error {error:.2g})")


def is_batch_invariant(runner: PagedRunner, prompt: Prompt) -> bool:
    """Whether a prompt gives the same bits whole, in chunks, and batched with another one."""
    length = len(prompt.ids)
    whole = last_logits(runner, prompt, eager=True)
    cuts = sorted({cut for cut in (length // 3, length - 12, length - 2, length - 1) if cut > 0})
    chunked = last_logits(runner, prompt, tuple(cuts))
    if not is_rounding(error := logit_error(chunked, whole), runner.dtype):
        raise wrong_logits("depend on how the prompt is split", error)
    other = Piece(_sequence(Prompt(prompt.ids[::-1]), 1), 0, min(37, length), False)
    last = Piece(_sequence(prompt, 0), length - 1, length, True)
    batched = runner.forward(StepPlan([other, last]))
    return torch.equal(chunked, whole) and torch.equal(batched[0], whole[-1])


def _sequence(prompt: Prompt, half: int) -> Sequence:
    """A sequence whose pages are the first (0) or second (1) half of the probes' cache."""
    sequence, pages = Sequence(prompt, len(prompt.ids) + 1), pages_for(len(prompt.ids))
    sequence.slot = half
    sequence.pages = array("i", range(1 + half * pages, 1 + (half + 1) * pages))
    return sequence
