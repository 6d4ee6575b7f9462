"""CUDA graphs, which replay a whole forward pass for the price of one launch."""

import warnings
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# Tokens in a step. Larger steps keep the GPU busy for longer than Python needs to launch them.
BUCKETS = (
    *(1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512),
    *(640, 768, 1024, 1280, 1536, 2048),
)


def capture(run: Callable[[], Tensor], pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """A graph of `run`, and its output, which lasts until a graph of the pool is next replayed."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()  # compiles kernels and sets libraries up, which a capture forbids
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output = run().contiguous()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, _borrowed(output)


def waits_for_device(run: Callable[[], Tensor]) -> bool:
    """Whether `run` reads a result on the host, which no graph can do."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


@cache
def _capture_stream() -> torch.cuda.Stream:
    """Graphs share a pool's memory only if they were captured on one stream."""
    return torch.cuda.Stream()


def _borrowed(tensor: Tensor) -> Tensor:
    """A view that does not own its memory, so all graphs of a pool can put their logits there."""
    memory = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,), "typestr": "|u1"}
    holder = SimpleNamespace(__cuda_array_interface__=memory | {"version": 2})
    return torch.as_tensor(holder, device=tensor.device).view(tensor.dtype).view(tensor.shape)
