"""Large copies between a GPU and the host's ordinary memory.

The driver would pass them through pinned memory on one thread, at a fraction of the link's speed.
"""

import ctypes
import mmap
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


def advise_one_pass(tensors: Iterable[Tensor]) -> None:
    """Tell the system that these tensors on the host will be read once, in order.

    Otherwise Linux marks each page of a new file as recently used when the file is unmapped. In
    /dev/shm that takes half as long as the copy itself.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for tensor in tensors:
        before = tensor.data_ptr() % mmap.PAGESIZE
        madvise(tensor.data_ptr() - before, before + tensor.nbytes, mmap.MADV_SEQUENTIAL)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.split(tensor.detach().view(-1).view(torch.uint8), _PIECE_BYTES)


@torch.inference_mode()
def _copy(target: Tensor, source: Tensor) -> None:
    """Copy through a pinned buffer, which torch reuses only once the device has read it."""
    pinned = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=True)[: len(source)]
    target.copy_(pinned.copy_(source), non_blocking=True)
