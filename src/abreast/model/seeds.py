"""Seeds and call ids. They are hashes, so every replica and every rerun gets the same ones."""

import copy
import hashlib

from msgspec.structs import force_setattr, replace

from abreast.model.request import Request


def sample_seed(seed: int, row: str | int, sample: int) -> int:
    """The seed of one sample of one row. It has 31 bits, which every engine accepts."""
    digest = hashlib.blake2b(f"{seed}/{row}/{sample}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def with_sample_seed(request: Request, row: str | int, sample: int) -> Request:
    """The request with its base seed replaced by the seed of one sample."""
    sampling = copy.copy(request.sampling)  # `replace` would check every field again
    force_setattr(sampling, "seed", sample_seed(sampling.seed, row, sample))
    return replace(request, sampling=sampling)


def call_id(request: Request, index: int) -> str:
    """An id for a reply's call, the same on every replica. Mistral needs nine letters or digits."""
    asked = ascii((request.sampling.seed, request.messages, index))
    return hashlib.blake2b(asked.encode(), digest_size=5).hexdigest()[:9]
