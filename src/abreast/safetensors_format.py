"""The parts of a safetensors checkpoint besides its tensors, for code that writes those itself."""

import json
from typing import Any

INDEX = "model.safetensors.index.json"

Entries = dict[str, dict[str, Any]]  # each tensor's dtype, shape and offsets, by its name


def header_bytes(entries: Entries) -> bytes:
    """The start of a file, padded so that the tensors after it are aligned."""
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def index_bytes(file_of: dict[str, str]) -> bytes:
    """The contents of INDEX, from the name of each tensor's file."""
    return json.dumps({"metadata": {}, "weight_map": file_of}).encode()
