"""Writes a trainer's model as safetensors files, with any PEFT adapter merged.

The trainer's own tensors are never changed: merging into them, and out again, would round them.
"""

import copy
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from abreast.config_entries import changed_entry
from abreast.errors import UsageError
from abreast.safetensors_format import INDEX, Entries, header_bytes, index_bytes

Named = tuple[str, Tensor]

_SHARD_BYTES = 128 << 20  # small, so that many threads write at once
_PIECE_BYTES = 8 << 20
_THREADS = 16
_WRAPPERS = re.compile(r"^module\.|(_orig_mod|_checkpoint_wrapped_module)\.(module\.)?")
_PEFT_PREFIX = "base_model.model."
_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
    torch.float8_e4m3fn: "F8_E4M3",
}  # fmt: skip


def save_weights(source: Any, folder: Path, create: Callable[[Path, int], None]) -> None:
    """Save a model, a dict of tensors by name, or (name, tensor) pairs. Raises UsageError.

    `create` makes each file, given its path and size.
    """
    if isinstance(source, nn.Module):
        tensors = _model_tensors(source)
    elif isinstance(source, Mapping):
        tensors = _distinct(source.items())
    elif isinstance(source, Iterable):  # a generator may use a tensor's memory again for the next
        tensors = ((name, one.detach().clone()) for name, one in map(_checked, source))
    else:
        raise UsageError(f"new weights are a folder, a model or named tensors, not {source!r:.80}")
    files: dict[str, str] = {}
    with ThreadPoolExecutor(_THREADS) as threads:
        writing: deque[Future[None]] = deque()
        for number, shard in enumerate(_shards(tensors)):
            files |= dict.fromkeys(shard, name := f"model-{number:05}.safetensors")
            writing.append(threads.submit(_write, shard, folder / name, create))
            if len(writing) > _THREADS:  # merged tensors take memory until they are written
                writing.popleft().result()
        for written in writing:
            written.result()
    if not files:
        raise UsageError("the update holds no tensors")
    (folder / INDEX).write_bytes(index_bytes(files))


def weights_size(source: Any) -> int | None:
    """The bytes of a model's or a dict's tensors. None for pairs, which may be read only once."""
    if not isinstance(source, nn.Module | Mapping):
        return None
    tensors = source.values() if isinstance(source, Mapping) else source.parameters()
    return sum(one.numel() * one.itemsize for one in tensors if isinstance(one, Tensor))


def config_change(source: Any, folder: Path) -> str | None:
    """If the source is a model, an entry of its config that differs from the folder's, in words."""
    if not (isinstance(source, nn.Module) and (folder / "config.json").exists()):
        return None
    config = _unwrapped(source).config
    return changed_entry(type(config).from_pretrained(folder).to_dict(), config.to_dict())


def _model_tensors(model: Any) -> Iterator[Named]:
    """The tensors that `save_pretrained` would write, under its names, a layer at a time."""
    from transformers.core_model_loading import revert_weight_conversion

    model = _unwrapped(model)
    for _, layer in groupby(_distinct(_merged_tensors(model, "")), _layer_of):
        yield from revert_weight_conversion(model, dict(layer)).items()


def _unwrapped(model: Any) -> Any:
    from transformers import PreTrainedModel

    while not isinstance(model, PreTrainedModel):  # DDP, torch.compile and PEFT wrap it
        peft = getattr(model, "active_peft_config", None)
        if peft and (peft.is_prompt_learning or getattr(peft, "alora_invocation_tokens", None)):
            raise UsageError(
                "this adapter works on the prompt, so it cannot be merged into weights"
            )
        if len(children := list(model.children())) != 1:
            raise UsageError(
                f"a {type(model).__name__} is not a transformers model: give the one inside it"
            )
        [model] = children
    return model


def _merged_tensors(module: Any, prefix: str) -> Iterator[Named]:
    if _is_peft(module):
        module = _merged(module)
    elif any(map(_is_peft, module.modules())):
        own: dict[str, Tensor] = {}
        module._save_to_state_dict(own, prefix, keep_vars=True)
        yield from own.items()
        for name, child in module.named_children():
            yield from _merged_tensors(child, f"{prefix}{name}.")
        return
    yield from module.state_dict(prefix=prefix, keep_vars=True).items()


def _is_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


@torch.no_grad()
def _merged(layer: Any) -> Any:
    """A plain copy of one of PEFT's layers, with its active adapters merged."""
    layer = copy.deepcopy(layer)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(True, False, None)
    layer.merge()
    return layer.get_base_layer()


def _layer_of(named: Named) -> str:
    return match[0] if (match := re.match(r".*?\.\d+\.", named[0])) else ""


def _distinct(pairs: Iterable[Any]) -> Iterator[Named]:
    """The checked pairs, with only the first name of a tensor that is tied."""
    seen = WeakValueDictionary[tuple[object, ...], Tensor]()
    for pair in pairs:
        name, tensor = _checked(pair)
        if (place := (tensor.device, tensor.data_ptr(), tensor.shape)) not in seen:
            seen[place] = tensor
            yield name, tensor


def _checked(pair: Any) -> Named:
    match pair:
        case (str(name), Tensor() as tensor):
            if tensor.is_meta or hasattr(tensor, "full_tensor") or hasattr(tensor, "ds_id"):
                raise UsageError(
                    f"{name} is sharded or offloaded, as by FSDP or DeepSpeed ZeRO-3: "
                    "give the full state dict, or a saved checkpoint"
                )
            if tensor.dtype not in _DTYPES:
                raise UsageError(f"{name} has the dtype {tensor.dtype}, which cannot be saved")
            if (name := _WRAPPERS.sub("", name)).startswith(_PEFT_PREFIX):
                raise UsageError(
                    f"{name} is a PEFT model's name for a tensor: give that model itself, "
                    "or its adapter's folder"
                )
            return name, tensor
    raise UsageError(f"new weights must be pairs of a name and a tensor, not {pair!r:.80}")


def _shards(tensors: Iterable[Named]) -> Iterator[dict[str, Tensor]]:
    shard, size = {}, 0
    for name, tensor in tensors:
        shard[name], size = tensor, size + tensor.nbytes
        if size >= _SHARD_BYTES:
            yield _ready(shard)
            shard, size = {}, 0
    if shard:
        yield _ready(shard)


def _ready(shard: dict[str, Tensor]) -> dict[str, Tensor]:
    """Wait for this thread's work on the tensors, which another thread's stream would not."""
    for device in {tensor.device for tensor in shard.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return shard


def _write(shard: dict[str, Tensor], path: Path, create: Callable[[Path, int], None]) -> None:
    """Write a safetensors file. The library would copy from a GPU without pinned memory."""
    entries: Entries = {}
    ordered, end = sorted(shard.items(), key=lambda pair: -pair[1].itemsize), 0  # for alignment
    for name, tensor in ordered:
        if _has_nan(tensor):
            raise UsageError(f"{name} holds NaN: has the training diverged?")
        entries[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    header = header_bytes(entries)
    create(path, len(header) + end)
    with path.open("r+b") as file:
        file.write(header)
        for _, tensor in ordered:
            for piece in (
                tensor.detach().contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES)
            ):
                file.write(_on_host(piece).numpy().data)


def _has_nan(tensor: Tensor) -> bool:
    """The maximum is NaN if any value is, and it needs no temporary tensor."""
    can_check = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()
    return bool(can_check and tensor.detach().max().isnan())


def _on_host(piece: Tensor) -> Tensor:
    if not piece.is_cuda:
        return piece.cpu()
    return torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=True)[: len(piece)].copy_(piece)
