"""Loads a model's weights, and refuses a checkpoint that would run as something it is not."""

import re
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from abreast.checkpoint_files import Source
from abreast.engine.checkpoint.config import hub_options
from abreast.engine.checkpoint.findings import Findings
from abreast.engine.checkpoint.quantized import Quantization, expanded_weights, take_quantization
from abreast.engine.checkpoint.reward_head import is_reward_model, score_each_row
from abreast.engine.device import choose_device, choose_dtype
from abreast.engine_settings import EngineSettings
from abreast.errors import UsageError

_SCORING_ARCHITECTURE = re.compile(r"Classification|Reward|ForScore|ForQuestionAnswering")
_SCORING_HEAD = re.compile(r"(^|\.)(score|classifier|value_head|reward_head)\.")
_QUANTIZATION = re.compile(r"scale|zero|qweight|packed|quant|amax|\.biases$")
# Masks and constants that old versions of transformers saved with the weights.
_OLD_BUFFER = re.compile(r"((attn|attention)\.(masked_)?bias|causal_mask|inv_freq)$")
# Layers that draft tokens for speculative decoding, and the critic that PPO keeps with its policy.
_NOT_FOR_GENERATING = r"(^|\.)(mtp\w*|v_head)\."


def reads_images(config: Any) -> bool:
    has_tower = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return has_tower and not is_reward_model(config)


def load_model(
    source: Source, config: Any, settings: EngineSettings, findings: Findings, on_host: bool = False
) -> Any:
    """The model, on its device. Raises UsageError if a weight is missing, misshapen or left over.

    With `on_host`, the model has the dtypes that it would have on its device, and is not moved.
    """
    _check_architecture(source.name, config)
    device = choose_device(settings)
    options = hub_options(source, settings.trust_remote_code)
    options |= {"dtype": choose_dtype(settings, device, config.dtype), "config": config}
    if device.type != "cpu" and not on_host:
        options["device_map"] = device
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default, SDPA, ignores the soft cap
    auto = transformers.AutoModelForCausalLM
    if reads_images(config):
        auto = transformers.AutoModelForImageTextToText
    elif is_reward_model(config):
        auto = transformers.AutoModelForSequenceClassification
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # refused below
    # A model that comes with its own code can only be loaded by its name.
    if type(config) in auto._model_mapping and (quantization := take_quantization(config)):
        model, report = _load_expanded(auto, source, quantization, options, findings)
    else:
        model, report = auto.from_pretrained(source.name, **options)
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise UsageError(f"{key} of {source.name} has the shape {[*found]}, not {[*wanted]}")
    unused, missing = sorted(report["unexpected_keys"]), sorted(report["missing_keys"])
    for name in (name for name in unused if missing and name.endswith(f".{missing[0]}")):
        raise UsageError(
            f"{source.name} has {name} in place of {missing[0]}: "
            "it was saved from a wrapper, and not from the model inside it"
        )
    _check_unused(source.name, unused, config, settings, findings)
    if missing:
        raise UsageError(
            f"{source.name} lacks {len(missing)} of the model's weights, such as {missing[0]}; "
            "they would be random"
        )
    if is_reward_model(config):
        score_each_row(model, source.name)
    return model


def _load_expanded(
    auto: Any, source: Source, found: Quantization, options: dict[str, Any], findings: Findings
) -> Any:
    """What `from_pretrained` gives, with quantized weights expanded."""
    dtype, kind = options["dtype"], auto._model_mapping[type(options["config"])]
    weights = expanded_weights(source, found, dtype, options.get("device_map", torch.device("cpu")))
    # A trainer may save expanded weights with the config of the quantized ones.
    if not all(isinstance(weight, torch.Tensor) for weight in weights.values()):
        findings.notes.append(
            f"The {found.name} weights are expanded to {str(dtype).removeprefix('torch.')}, so "
            "they save neither memory nor time. Activations are not quantized."
        )
    generation = None
    with suppress(OSError):  # the file is optional
        generation = transformers.GenerationConfig.from_pretrained(
            source.name, revision=source.commit
        )
    return kind.from_pretrained(None, state_dict=weights, generation_config=generation, **options)


def check_not_diverged(model: Any, name: str) -> None:
    """Raise UsageError if training has left the weights NaN.

    Only each tensor's first row is read, since an update has no time for a pass over all of them.
    """
    for key, weight in model.named_parameters():
        if weight.numel() and weight[(0,) * (weight.dim() - 1)].isnan().any():
            raise UsageError(f"{key} of {name} holds NaN: has the training diverged?")


def copy_mapped_weights(model: Any) -> None:
    """Copy the weights that are memory-mapped, which would change with their file."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def _check_architecture(name: str, config: Any) -> None:
    if config.is_encoder_decoder:
        raise UsageError(f"{name} is an encoder-decoder model, and only decoders can be run")
    if is_reward_model(config):
        return
    for architecture in filter(_SCORING_ARCHITECTURE.search, config.architectures or ()):
        raise UsageError(
            f"{name} is a reward model or classifier ({architecture}), so it cannot generate text. "
            "Only those whose architecture ends in ForSequenceClassification can give scores"
        )


def _check_unused(
    name: str, unused: list[str], config: Any, settings: EngineSettings, findings: Findings
) -> None:
    text, unused = config.get_text_config(), [key for key in unused if not _OLD_BUFFER.search(key)]
    draft_layers = range(getattr(text, "num_nextn_predict_layers", None) or 0)
    harmless = [_NOT_FOR_GENERATING, *filter(None, [settings.ignore_weights])]
    harmless += [rf"layers\.{text.num_hidden_layers + index}\." for index in draft_layers]
    needed = [key for key in unused if not any(re.search(pattern, key) for pattern in harmless)]
    if head := next(filter(_SCORING_HEAD.search, needed), None):
        raise UsageError(
            f"{name} is a reward model or classifier (it has {head}), so it cannot generate text"
        )
    if scale := next(filter(_QUANTIZATION.search, needed), None):
        raise UsageError(
            f"{name} is quantized in a format that the builtin engine cannot read "
            f"(it has {scale}); use --engine vllm, or the weights from before quantization"
        )
    if needed:
        raise UsageError(
            f"{name} has {len(needed)} weights that its config.json has no place for, such as "
            f"{needed[0]}. If they are not needed, give --engine-arg ignore_weights=REGEX"
        )
    if unused:
        findings.notes.append(f"Some weights of {name} are not used, such as {unused[0]}.")
