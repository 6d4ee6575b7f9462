"""Puts new weights into a fused model, whose tensors all keep their addresses.

The new model waits on the host. Each layer in turn goes to the device, is fused as the live one
was, and is copied into it. So an update needs the device's memory for about three layers:
the one that is fused, its fused form, and the next.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from abreast.engine.layers.overwrite import Mismatch, Overwriter
from abreast.engine.startup.weight_map import WeightMap, replace_modules, tied_names
from abreast.engine.updates.copies import reading_once, start_copies


def load_in_place(live: Any, new: Any, weights: WeightMap) -> None:
    """Copy the unfused model `new` into `live`, which removes its layers. Raises Mismatch."""
    if untied := weights.ties - tied_names(new):
        raise Mismatch(f"{' and '.join(sorted(untied.pop()))} are no longer tied")
    with reading_once(one for one in new.parameters() if one.device != live.device):
        layers = (_Layer(*found, live.device) for found in _take_layers(live, new, "", weights))
        layer = next(layers, None)
        while layer:
            following = next(layers, None)  # it goes to the device while this one is fused
            layer.load(weights)
            layer = following


def _take_layers(
    live: nn.Module, new: nn.Module, prefix: str, weights: WeightMap
) -> Iterator[tuple[nn.Module, nn.ModuleDict, str]]:
    """Each live layer, a holder of the new one, and their prefix. Other tensors are copied here."""
    if type(live) is not type(new):
        raise Mismatch(f"{prefix[:-1]} was fused together with its layers")
    _copy_kept(_named_tensors(new, prefix, recurse=False), weights, Overwriter())
    for name in [name for name, _ in new.named_children()]:
        child, target = new.get_submodule(name), live.get_submodule(name)
        holds_layers = any(isinstance(one, nn.ModuleList) for one in child.modules())
        if holds_layers and not isinstance(new, nn.ModuleList):
            yield from _take_layers(target, child, f"{prefix}{name}.", weights)
        else:
            setattr(new, name, None)  # so that its memory is freed once it is copied
            yield target, nn.ModuleDict({name: child}), prefix


class _Layer:
    """The one module in `holder`, whose tensors are being copied to the device."""

    def __init__(
        self, live: nn.Module, holder: nn.ModuleDict, prefix: str, device: torch.device
    ) -> None:
        self._live, self._holder, self._prefix = live, holder, prefix
        self._tensors = _named_tensors(holder, prefix, recurse=True)
        self._moves = [
            (torch.empty(tensor.shape, dtype=tensor.dtype, device=device), tensor)
            for tensor in self._tensors.values()
            if tensor.device != device
        ]
        self._copies = start_copies((moved, one.contiguous()) for moved, one in self._moves)

    def load(self, weights: WeightMap) -> None:
        """Fuse it, and copy it into the live layer."""
        for copy in self._copies:
            copy.result()
        for moved, tensor in self._moves:
            tensor.data = moved
        for propose in weights.passes:
            replace_modules(self._holder, propose, self._prefix)
        overwrite = Overwriter()
        overwrite(self._live, *self._holder.values())
        _copy_kept(self._tensors, weights, overwrite)


def _named_tensors(module: nn.Module, prefix: str, recurse: bool) -> dict[str, Tensor]:
    named = [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]
    return {prefix + name: tensor for name, tensor in named}


def _copy_kept(tensors: dict[str, Tensor], weights: WeightMap, copy: Overwriter) -> None:
    """Copy those of the tensors that the live model still holds as transformers loaded them."""
    for name, tensor in tensors.items():
        if (kept := weights.kept.get(name)) is not None:
            copy(kept, tensor)
