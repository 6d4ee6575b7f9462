"""Copies to and from a device that do not make the host wait."""

import time
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(host: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the device's earlier work."""
    tensor = torch.from_numpy(host)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It may be read after waiting for a later `Event`."""
    return tensor.contiguous().to("cpu", non_blocking=True, copy=True)


class Event:
    """The moment at which a device ends the work that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._made, self._on_gpu = time.perf_counter(), None
        if device.type == "cuda":
            # A thread that spun on the event would lose its core to other programs for longer.
            self._on_gpu = torch.cuda.Event(enable_timing=True, blocking=True)
            self._on_gpu.record()

    def has_gpu_reached(self) -> bool:
        return bool(self._on_gpu and self._on_gpu.query())

    def wait(self) -> None:
        if self._on_gpu:
            self._on_gpu.synchronize()

    def seconds_since(self, earlier: "Event") -> float:
        """Call it only after `wait`."""
        if self._on_gpu and earlier._on_gpu:
            return float(earlier._on_gpu.elapsed_time(self._on_gpu)) / 1000
        return self._made - earlier._made
