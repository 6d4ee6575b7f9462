"""Large copies between a GPU and the host's ordinary memory.

The driver would pass them through pinned memory on one thread, at a fraction of the link's speed.
"""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

_PIECE_BYTES = 8 << 20
_threads = ThreadPoolExecutor(16, "abreast-copy")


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


@contextmanager
def reading_once(tensors: Iterable[Tensor]) -> Iterator[None]:
    """For tensors on the host that the block reads once. Their values may be lost after it.

    Those that are mapped from files are unmapped afterwards by a thread, while requests go on,
    since that takes about as long as copying them.
    """
    mapped = [one for one in map(Tensor.untyped_storage, tensors) if not one.resizable()]
    _advise(mapped, mmap.MADV_SEQUENTIAL)  # or unmapping would mark each page as recently used
    try:
        yield
    finally:
        _threads.submit(_advise, mapped, mmap.MADV_DONTNEED)  # freeing them would hold the GIL


def _advise(storages: list[torch.UntypedStorage], advice: int) -> None:
    """Call `madvise` on the pages that lie wholly within each storage."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for storage in storages:
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        pages = max(0, storage.nbytes() - skipped) // mmap.PAGESIZE
        madvise(storage.data_ptr() + skipped, pages * mmap.PAGESIZE, advice)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.split(tensor.detach().view(-1).view(torch.uint8), _PIECE_BYTES)


@torch.inference_mode()
def _copy(target: Tensor, source: Tensor) -> None:
    """Copy through a pinned buffer, which torch reuses only once the device has read it."""
    pinned = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=True)[: len(source)]
    target.copy_(pinned.copy_(source), non_blocking=True)
