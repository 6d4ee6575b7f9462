"""Logprobs after temperature, for the requests that ask for them (`Request.tempered_logprobs`)."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from abreast.engine.kernels.transfer import upload
from abreast.model import Request

_COLDEST = 1e-5  # a lower temperature is greedy, and its logprobs are the model's own


def logprob_temperature(request: Request) -> float:
    temperature = request.sampling.temperature
    return temperature if request.tempered_logprobs and temperature >= _COLDEST else 1.0


def tempered(logits: Tensor, temperatures: NDArray[np.float32], owners: Tensor | None) -> Tensor:
    """Logits over their sequence's temperature, in float32. `owners` has each row's sequence.

    A division by 1 changes no bit, so a row's logprobs do not depend on which rows share its step.
    """
    if (temperatures == 1).all():
        return logits
    divisors = upload(temperatures, logits.device)
    return logits / (divisors if owners is None else divisors[owners])[:, None]
