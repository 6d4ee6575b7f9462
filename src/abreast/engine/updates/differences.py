"""What an update may not change: everything about a checkpoint but its weights."""

from abreast.config_entries import changed_entry, flat_entries
from abreast.engine.checkpoint import Checkpoint


def difference(live: Checkpoint, new: Checkpoint) -> str | None:
    """What `new` has, besides its weights, that would make it answer differently from `live`."""
    if type(new.model).__name__ != type(live.model).__name__:
        return f"the class {type(new.model).__name__}, not {type(live.model).__name__}"
    if entry := changed_entry(live.model.config.to_dict(), new.model.config.to_dict()):
        return entry
    if live.labels and new.text_config.pad_token_id != live.text_config.pad_token_id:
        return "another padding token, which decides the token that is scored"
    if new.model.dtype != live.model.dtype:
        return f"the dtype {new.model.dtype}, not {live.model.dtype}"
    if new.tokenizer is live.tokenizer:
        return None
    parts, others = _parts(live), _parts(new)
    return next((f"another {name}" for name in parts if parts[name] != others[name]), None)


def _parts(checkpoint: Checkpoint) -> dict[str, object]:
    tokenizer, processor = checkpoint.tokenizer, checkpoint.processor
    return {
        "tokenizer": (
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.bos_token,
            tokenizer.eos_token,
        ),
        "chat template": getattr(processor, "chat_template", None) or tokenizer.chat_template,
        "response template": getattr(tokenizer, "response_template", None),
        "set of end tokens": (checkpoint.eos, checkpoint.stop_texts),
        "image processor": processor and flat_entries(processor.image_processor.to_dict()),
    }
