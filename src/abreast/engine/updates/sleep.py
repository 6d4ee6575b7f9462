"""Gives a device's memory back, and takes it again."""

import gc

import torch
from torch import Tensor

from abreast.engine.runners.paged import PagedRunner
from abreast.engine.startup.load import LoadedModel
from abreast.engine.startup.memory import release_host_memory
from abreast.engine.updates.copies import copy_all


class Sleep:
    """A model without its caches and CUDA graphs, whose tensors on a GPU wait on the host.

    Each tensor stays the object that it was, over an empty storage. That goes for every
    tensor of the process, because any small one can keep a large segment from being freed.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._limits, self._device = loaded.limits, loaded.checkpoint.model.device
        self._runner = runner = loaded.runner if isinstance(loaded.runner, PagedRunner) else None
        self._pages = runner.cache.pages if runner else 0
        self._states = runner.states if runner else None
        self._state_slots = self._states.slots if self._states else 0
        self._had_graphs = bool(runner and runner.has_graphs)
        self._saved: list[tuple[torch.UntypedStorage, Tensor]] = []
        self._release()

    def wake(self) -> None:
        """Raises torch.OutOfMemoryError, and then sleeps on, if another program has the memory."""
        try:
            for storage, saved in self._saved:
                storage.resize_(len(saved))
        except torch.OutOfMemoryError:
            self._free_storages()
            raise
        copy_all((_as_bytes(storage), saved) for storage, saved in self._saved)
        self._saved = []
        try:
            if self._runner:
                self._runner.cache.resize(self._pages)
            if self._states:
                self._states.resize(self._state_slots)
            if self._runner and self._had_graphs:
                self._runner.capture_graphs(self._limits)
        except torch.OutOfMemoryError:
            self._release()
            raise
        release_host_memory()

    def _release(self) -> None:
        if self._runner:
            self._runner.drop_graphs()
            self._runner.cache.resize(0)
        if self._states:
            self._states.resize(0)
        if self._device.type == "cpu":
            release_host_memory()
            return
        saved = [(one, torch.empty(one.nbytes(), dtype=torch.uint8)) for one in _gpu_storages()]
        copy_all((copy, _as_bytes(storage)) for storage, copy in saved)
        self._saved = saved
        self._free_storages()

    def _free_storages(self) -> None:
        for storage, _ in self._saved:
            storage.resize_(0)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def _gpu_storages() -> list[torch.UntypedStorage]:
    gc.unfreeze()  # the engine hides its objects from the collector, and garbage among them
    gc.collect()
    tensors = [one for one in gc.get_objects() if type(one) in (Tensor, torch.nn.Parameter)]
    gc.freeze()
    found = (tensor.untyped_storage() for tensor in tensors if tensor.is_cuda)
    return [*{one.data_ptr(): one for one in found if one.resizable() and one.nbytes()}.values()]


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
