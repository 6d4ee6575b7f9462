"""The builtin engine: continuous batching over transformers' own models, with exact results."""

from abreast.engine.engine import Engine

__all__ = ["Engine"]
