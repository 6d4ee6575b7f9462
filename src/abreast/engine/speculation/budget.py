"""Chooses how many drafted tokens a step computes, from their chances and their cost."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from abreast.engine.speculation.step_costs import StepCosts, StepKind

_LEAST_GAIN = 0.03  # tokens a sequence, below which drafts are not even tried
_TRIAL_EVERY = 8  # steps. A trial takes a size near the best one, to measure it again.
_TRIALS = (1, -1, 2, -2)  # how near, in turn
_MEMORY = 0.99  # what a step leaves of the counts of right guesses
_PRIOR = 4  # right guesses that a drafter is credited with at the start


class DraftBudget:
    """Takes the size of step that promises the most tokens a second.

    Args:
        sizes: The steps that may be chosen, in tokens, ascending.
        longest: The most tokens of one draft.
        fresh: Whether the last chances noted are those of the next step's drafts. If not, they
            only suggest them, and several steps' are averaged.
    """

    def __init__(self, sizes: Sequence[int], longest: int, fresh: bool) -> None:
        self._sizes, self._longest, self._weight = sizes, longest, 1.0 if fresh else 0.2
        self._costs = StepCosts()
        self._gains = np.zeros(sizes[-1])  # the accepted tokens to expect from 1, 2, ... drafted
        self._right = self._promised = 0.0
        self._steps = 0

    def note_chances(self, chances: NDArray[np.float32]) -> None:
        """Take the chances of all the tokens that a step could draft."""
        best = np.zeros_like(self._gains)
        best[: chances.size] = np.sort(chances, axis=None)[: -len(best) - 1 : -1]
        self._gains += self._weight * (best.cumsum() - self._gains)

    def note_guesses(self, right: int, promised: float) -> None:
        """Take how many drafts began with the right token, and the sum of their chances to.

        That is known even for drafts that no step computed, so a bad drafter costs no trials.
        """
        self._right = _MEMORY * self._right + right
        self._promised = _MEMORY * self._promised + promised

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        """Take the time of a step in which sequences only decoded."""
        if sequences + drafted <= self._sizes[-1]:
            kind = StepKind(self._size_for(sequences + drafted), drafted > 0)
            self._costs.observe(kind, sequences, seconds)

    def step_tokens(self, sequences: int) -> int:
        """The tokens to fill the next step to, if so many sequences decode. 0 for no drafts."""
        rates = self._rates(sequences) or {0: 0.0}
        sizes, best = list(rates), int(np.argmax(list(rates.values())))
        self._steps += 1
        trial, since = divmod(self._steps, _TRIAL_EVERY)
        chosen = best if since else best + _TRIALS[trial % len(_TRIALS)]
        return sizes[chosen if 0 <= chosen < len(sizes) else best]

    def _rates(self, sequences: int) -> dict[int, float]:
        """Tokens a second, by size of step. The first size that is new is taken to cost no more."""
        if not 0 < sequences < self._sizes[-1]:
            return {}
        if not (seconds := self._costs.seconds(StepKind(self._size_for(sequences), False))):
            return {}
        rates, trust = {0: sequences / seconds}, (self._right + _PRIOR) / (self._promised + _PRIOR)
        most = bisect_left(self._sizes, sequences * (1 + self._longest))
        for size in self._sizes[bisect_right(self._sizes, sequences) : most + 1]:
            gain = trust * float(self._gains[size - sequences - 1])
            if gain >= _LEAST_GAIN * sequences:
                measured = self._costs.seconds(StepKind(size, True))
                seconds = measured or seconds
                rates[size] = (sequences + gain) / seconds
                if not measured:
                    break
        return rates

    def _size_for(self, tokens: int) -> int:
        return self._sizes[bisect_left(self._sizes, tokens)]
