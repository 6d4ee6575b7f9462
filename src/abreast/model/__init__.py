"""The Model interface, and the requests and replies that pass through it."""

from abreast.model.interface import Model, ModelInfo, complete
from abreast.model.reply import Chunk, FinishReason, Logprob, TokenIds, ToolCall, fold
from abreast.model.request import Message, Request, check_limits
from abreast.model.sampling import MAX_TOP_LOGPROBS, Sampling
from abreast.model.seeds import call_id, sample_seed, with_sample_seed

__all__ = [
    "MAX_TOP_LOGPROBS",
    "Chunk",
    "FinishReason",
    "Logprob",
    "Message",
    "Model",
    "ModelInfo",
    "Request",
    "Sampling",
    "TokenIds",
    "ToolCall",
    "call_id",
    "check_limits",
    "complete",
    "fold",
    "sample_seed",
    "with_sample_seed",
]
