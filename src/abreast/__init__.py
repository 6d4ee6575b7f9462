"""Data-parallel LLM and vision-language inference for evaluation and RL rewards."""

from abreast.errors import AbreastError, ReplicaError, RequestError, UsageError
from abreast.fleet import Fleet
from abreast.model import Chunk, Model, ModelInfo, Request, Sampling

__all__ = [
    "AbreastError",
    "Chunk",
    "Fleet",
    "Model",
    "ModelInfo",
    "ReplicaError",
    "Request",
    "RequestError",
    "Sampling",
    "UsageError",
]
