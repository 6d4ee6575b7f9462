"""Merges a LoRA adapter into a model's weights."""

import re
import warnings
from typing import Any

import torch
from torch import nn

from abreast.checkpoint_files import ADAPTER_CONFIG, Source
from abreast.engine.checkpoint.findings import Findings

# What an adapter may train besides the LoRA updates of linear layers.
_OTHER_WEIGHTS = re.compile("modules_to_save|trainable_tokens|lora_embedding")
# peft saves the parts of a resized embedding a second time, under names that it does not read.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module|token_adapter)\.")


def merge_lora(model: Any, source: Source, device: torch.device, findings: Findings) -> Any:
    """The model with the adapter merged. Raises ValueError if it does not fit.

    The products are computed on `device`, because each kind of device rounds in its own way.
    """
    import peft  # slow to import

    adapter = str(source.folder)
    config = peft.PeftConfig.from_pretrained(adapter)
    _check_kind(config)
    _check_scale(config)
    if getattr(config, "init_lora_weights", True) is False:
        config.init_lora_weights = True  # otherwise an update that the file lacks would be random
    if not (weights := peft.load_peft_weights(adapter, device="cpu")):
        raise ValueError("its file holds no weights")
    size = _vocabulary_size(model, config, weights)
    known = _resize_embeddings(model, size)
    head = model.get_output_embeddings()
    tied = head is not None and head.weight is model.get_input_embeddings().weight
    adapted = peft.PeftModel.from_pretrained(model, adapter, config=config)
    _check_all_used(adapted, adapter)
    if _is_untrained(adapted):
        findings.notes.append(
            f"The LoRA adapter {source.name} is all zeros, so it changes nothing."
        )
    layers = _embeddings(model)
    if any(hasattr(getattr(layer, "base_layer", None), "token_adapter") for layer in layers):
        raise ValueError("peft cannot merge LoRA on a layer that also has trainable tokens")
    if tied and any(hasattr(layer, "lora_A") for layer in layers):
        # An update to one of two tied layers would otherwise be merged into both.
        head.weight = nn.Parameter(head.weight.detach().clone())
    if device != model.device:
        _merge_on(device, adapted)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Already following|All) adapters")
        model = adapted.merge_and_unload()
    if any(layer.weight[known:].isnan().any() for layer in _embeddings(model)):
        raise ValueError(
            f"it adds {size - known} tokens, but lacks their embeddings; "
            "save it with save_embedding_layers=True"
        )
    return model


def _merge_on(device: torch.device, adapted: Any) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    for layer in adapted.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.to(device).merge()
            layer.cpu()


def _check_kind(config: Any) -> None:
    if config.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise ValueError("it makes a reward model or classifier, which cannot generate text")
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError("it works on the prompt, so it cannot be merged into the weights")


def _check_scale(config: Any) -> None:
    """verl's model_merger writes an alpha of 0 if it does not know the real one."""
    if getattr(config, "lora_alpha", None) == 0 and not getattr(config, "alpha_pattern", None):
        raise ValueError(
            "its lora_alpha is 0, which cancels its updates; "
            f"put the value that it was trained with in {ADAPTER_CONFIG}"
        )


def _check_all_used(adapted: Any, adapter: str) -> None:
    # Load it again, because only this call reports the weights that match no module.
    report = adapted.load_adapter(adapter, adapted.active_adapter)
    if unused := [key for key in report.unexpected_keys if not _SPARE_COPY.search(key)]:
        raise ValueError(
            f"this model has no place for {len(unused)} of its weights, such as {unused[0]}; "
            "was it trained on another?"
        )


def _is_untrained(adapted: Any) -> bool:
    updates = [weight for name, weight in adapted.named_parameters() if "lora_B" in name]
    others = [name for name, _ in adapted.named_parameters() if _OTHER_WEIGHTS.search(name)]
    return bool(updates) and not others and not any(weight.any() for weight in updates)


def _embeddings(model: Any) -> list[Any]:
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return [layer for layer in layers if layer is not None]


def _vocabulary_size(model: Any, config: Any, weights: dict[str, Any]) -> int:
    """How many tokens the model had when the adapter was trained."""
    layers = _embeddings(model)
    names = "|".join(name.split(".")[-1] for name, one in model.named_modules() if one in layers)
    for key, weight in weights.items():
        if re.search(rf"\.({names})\.((\w+\.)?base_layer\.|lora_B\.)?weight$", key):
            return len(weight)
        if re.search(rf"\.({names})\.lora_embedding_A$", key):
            return int(weight.shape[1])
    trained = getattr(config, "trainable_token_indices", None) or []
    lists = trained.values() if isinstance(trained, dict) else [trained]
    return max([len(layers[0].weight), *(token + 1 for tokens in lists for token in tokens)])


@torch.no_grad()
def _resize_embeddings(model: Any, size: int) -> int:
    """Resize, and return the old size. New rows are NaN, to show if the adapter fills them."""
    known = len(model.get_input_embeddings().weight)
    if size != known:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in _embeddings(model):
            layer.weight[known:] = torch.nan
    return known
