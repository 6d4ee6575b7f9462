"""The interface of whatever guesses a sequence's next tokens."""

from typing import Protocol

from torch import Tensor

from abreast.engine.kernels.draft_records import Drafts
from abreast.engine.scheduling.sequence import Sequence


class Drafter(Protocol):
    """Its guesses affect speed alone. Neither method may wait for the device."""

    def start(self, sequences: list[Sequence]) -> None:
        """Take on sequences whose prefill ends in this step, in place of their slots' last ones."""

    def propose(self, slots: Tensor, tokens: Tensor, counts: Tensor, drafts: Drafts) -> None:
        """Note the tokens that some slots have gained, and write those slots' rows of `drafts`.

        `tokens` is [depth, len(slots)], and a slot has gained the first `counts` of its column.
        """
