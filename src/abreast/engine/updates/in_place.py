"""Puts new weights into a fused model, whose tensors all keep their addresses.

The new model waits on the host. One layer at a time goes to the device, is fused as the live one
was, and is copied into it. So an update needs little of the device's memory.
"""

from typing import Any

import torch
from torch import Tensor, nn

from abreast.engine.layers.overwrite import Mismatch, Overwriter
from abreast.engine.startup.weight_map import WeightMap, replace_modules, tied_names
from abreast.engine.updates.copies import copy_all


def load_in_place(live: Any, new: Any, weights: WeightMap) -> None:
    """Copy the unfused model `new` into `live`, which removes its layers. Raises Mismatch."""
    if untied := weights.ties - tied_names(new):
        raise Mismatch(f"{' and '.join(sorted(untied.pop()))} are no longer tied")
    _load_children(live, new, "", weights, live.device)


def _load_children(
    live: nn.Module, new: nn.Module, prefix: str, weights: WeightMap, device: torch.device
) -> None:
    if type(live) is not type(new):
        raise Mismatch(f"{prefix[:-1]} was fused together with its layers")
    _copy_kept(_named_tensors(new, prefix, recurse=False), weights, Overwriter())
    for name in [name for name, _ in new.named_children()]:
        child, target = new.get_submodule(name), live.get_submodule(name)
        holds_layers = any(isinstance(one, nn.ModuleList) for one in child.modules())
        if holds_layers and not isinstance(new, nn.ModuleList):
            _load_children(target, child, f"{prefix}{name}.", weights, device)
        else:
            setattr(new, name, None)  # so that its memory is freed once it is copied
            _load_layer(target, nn.ModuleDict({name: child}), prefix, weights, device)


def _load_layer(
    live: nn.Module, holder: nn.ModuleDict, prefix: str, weights: WeightMap, device: torch.device
) -> None:
    """Fuse the one module in `holder`, and copy it into `live`."""
    tensors = _named_tensors(holder, prefix, recurse=True)
    _move([tensor for tensor in tensors.values() if tensor.device != device], device)
    for propose in weights.passes:
        replace_modules(holder, propose, prefix)
    copy = Overwriter()
    copy(live, *holder.values())
    _copy_kept(tensors, weights, copy)


def _named_tensors(module: nn.Module, prefix: str, recurse: bool) -> dict[str, Tensor]:
    named = [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]
    return {prefix + name: tensor for name, tensor in named}


def _move(tensors: list[Tensor], device: torch.device) -> None:
    pairs = [(torch.empty(t.shape, dtype=t.dtype, device=device), t.contiguous()) for t in tensors]
    copy_all(pairs)
    for tensor, (moved, _) in zip(tensors, pairs, strict=True):
        tensor.data = moved


def _copy_kept(tensors: dict[str, Tensor], weights: WeightMap, copy: Overwriter) -> None:
    """Copy those of the tensors that the live model still holds as transformers loaded them."""
    for name, tensor in tensors.items():
        if (kept := weights.kept.get(name)) is not None:
            copy(kept, tensor)
