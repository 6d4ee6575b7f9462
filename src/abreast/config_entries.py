"""Compares two transformers configs, as dicts, in the entries that can change a model's replies."""

from typing import Any

# Entries that trainers rewrite. They change no reply, or are compared in another way.
_IGNORED = {
    *("_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "processor_class", "initializer_range"),
    *("output_router_logits", "router_aux_loss_coef"),
}


def changed_entry(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """The first entry that both configs have with different values, in words."""
    old, new = flat_entries(old), flat_entries(new)
    for name in sorted(old.keys() & new.keys()):
        if old[name] != new[name]:
            return f"{name} {new[name]!r:.60} in its config, not {old[name]!r:.60}"
    return None


def flat_entries(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The entries that count, with those of inner configs under dotted names."""
    entries: dict[str, Any] = {}
    for name, value in config.items():
        if name.endswith("_config") and isinstance(value, dict):
            entries |= flat_entries(value, f"{prefix}{name}.")
        elif name not in _IGNORED and not name.endswith(("dropout", "_pdrop")):
            entries[prefix + name] = value
    return entries
