"""The settings of one builtin replica. The fleet imports them without importing torch."""

from datetime import date
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(gt=0)]

# The environment variable for a replica's API key. Any user could read it on a command line.
REPLICA_KEY = "ABREAST_REPLICA_KEY"
CONTROL_KEY = "ABREAST_CONTROL_KEY"  # the same for `Command.key` in `wire/control.py`


class EngineSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Fields without a flag of their own are set with `--engine-arg name=value`."""

    model: str
    served_name: str | None = None  # if `model` is only a copy of updated weights
    revision: str | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    max_context: Count | None = None  # default: the model's own
    lora: str | None = None
    trust_remote_code: bool = False
    processor_kwargs: dict[str, Any] = {}  # defaults for every request's images
    today: date | None = None  # for chat templates that print it; default: the day of loading
    ignore_weights: str | None = None  # a regex for names in the checkpoint that may go unused

    device: Literal["auto", "cpu", "cuda"] = "auto"  # cuda is the first visible GPU
    threads: Count | None = None  # default: every core that the process may use
    # The share of the device's memory for all the replicas on it together.
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] = 0.9
    replicas_on_device: int = 1

    # These affect speed and memory, but not the answers.
    slots: Count | None = None  # sequences in a batch
    step_tokens: Count | None = None  # tokens in a step, which is also the largest prefill chunk
    cache_tokens: Count | None = None  # size of the KV cache; default: from free memory
    prefix_cache: bool = True
    graphs: bool = True
    speculate: bool = True

    # Use torch's matrix products, which are not exact. This is for measuring what exactness costs.
    vendor_matmul: bool = False
