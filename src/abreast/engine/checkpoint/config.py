"""Reads a model's config for inference, with any RoPE scaling that a user added by hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from abreast.checkpoint_files import CheckpointFiles, Source
from abreast.engine.checkpoint.findings import Findings
from abreast.rope_scaling import context_limits, saved_rope

_DEFAULT_CONTEXT = 8192  # for models without position embeddings, whose configs give no limit


def hub_options(source: Source, trust_remote_code: bool) -> dict[str, Any]:
    """Options for `from_pretrained`."""
    # trust_remote_code is False, not None, so that transformers does not ask on the terminal.
    return {"revision": source.commit, "trust_remote_code": trust_remote_code}


def load_config(files: CheckpointFiles, trust_remote_code: bool, findings: Findings) -> Any:
    """The base model's config, with the RoPE scaling of the last config.json that has one."""
    options = hub_options(files.base, trust_remote_code)
    try:
        config = transformers.AutoConfig.from_pretrained(files.base.name, **options)
    except (AttributeError, KeyError):
        if not {"rope_scaling", "text_config"} <= files.base.read_json("config.json").keys():
            raise
        raise ValueError("in its config.json, rope_scaling belongs inside text_config") from None
    # Training a mixture of experts turns this on, and the model then computes a loss in every step.
    for part in (config, config.get_text_config()):
        if getattr(part, "output_router_logits", False):
            part.output_router_logits = False
    ropes = [saved_rope(one.read_json("config.json")) for one in (files.base, *files.adapters)]
    if scaled := [rope for rope in ropes if "rope_type" in rope]:
        _restore_rope(config.get_text_config(), scaled[-1], findings)
    return config


def _restore_rope(config: Any, saved: dict[str, Any], findings: Findings) -> None:
    """Put back the RoPE parameters that transformers did not take from config.json.

    Model cards tell users to add `rope_scaling`. If the config also has `rope_parameters`,
    transformers then drops those, and with them the model's `rope_theta`.
    """
    loaded = getattr(config, "rope_parameters", None) or {}
    # Parameters for each type of layer, and Phi-3's LongRoPE, follow their config class's rules.
    if loaded.get("rope_type", "longrope") == "longrope":
        return
    if lost := {name: value for name, value in saved.items() if loaded.get(name) != value}:
        config.rope_parameters = loaded | lost
        config.standardize_rope_params()
        config.validate_rope()
        listed = ", ".join(f"{name} {value}" for name, value in sorted(lost.items()))
        note = f"RoPE has {listed}, which config.json gives but transformers alone would ignore."
        findings.correct("rope", listed, note)


@contextmanager
def naming_unknown_rope(config: Any) -> Iterator[None]:
    """Explain the KeyError of a model that is built with a type of RoPE that it does not know."""
    try:
        yield
    except KeyError as error:
        rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
        parts = [rope, *(part for part in rope.values() if isinstance(part, dict))]  # by layer type
        if not any(error.args == (part["rope_type"],) for part in parts if "rope_type" in part):
            raise
        raise ValueError(
            f"its config.json asks for RoPE scaling of the type {error}, which transformers does "
            f"not have. Choose one of {', '.join(sorted(ROPE_INIT_FUNCTIONS))}"
        ) from None


def context_of(config: Any) -> tuple[int, int]:
    """A text config's default context, and the longest that its RoPE scaling allows."""
    stated = getattr(config, "max_position_embeddings", 0) or getattr(config, "max_seq_len", 0)
    return context_limits(
        stated or _DEFAULT_CONTEXT, getattr(config, "rope_parameters", None) or {}
    )


def reset_dynamic_rope(model: Any) -> None:
    """Make dynamic RoPE depend only on the current sequence's length, as in a fresh `generate`.

    transformers keeps the frequencies of the longest sequence so far, until it sees a short one.
    """

    def reset(module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if module.rope_type != "default":  # the paged runner may have frozen it since
            positions = args[1] if len(args) > 1 else options["position_ids"]
            rest = {name: value for name, value in options.items() if name != "position_ids"}
            module.forward(args[0], torch.zeros_like(positions[..., :1]), *args[2:], **rest)

    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(reset, with_kwargs=True)
