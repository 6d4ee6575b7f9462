"""Large copies between a GPU and the host's ordinary memory.

The driver would pass them through pinned memory on one thread, at a fraction of the link's speed.
"""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

_PIECE_BYTES = 8 << 20
_threads = ThreadPoolExecutor(8, "abreast-copy")


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each (target, source) pair of contiguous tensors, on the device's default stream."""
    for copy in start_copies(pairs):
        copy.result()


def start_copies(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Future[None]]:
    """Begin `copy_all`, which is done when all of the futures are."""
    pieces = (
        piece
        for target, source in pairs
        if source.numel()
        for piece in zip(_pieces(target), _pieces(source), strict=True)
    )
    return [_threads.submit(_copy, *piece) for piece in pieces]


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.split(tensor.detach().view(-1).view(torch.uint8), _PIECE_BYTES)


@torch.inference_mode()
def _copy(target: Tensor, source: Tensor) -> None:
    """Copy through a pinned buffer, which torch reuses only once the device has read it."""
    pinned = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=True)[: len(source)]
    target.copy_(pinned.copy_(source), non_blocking=True)
