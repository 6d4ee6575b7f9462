"""What steps of each size cost, measured from the steps that the engine runs anyway."""

from collections import Counter, deque
from statistics import median
from typing import NamedTuple

_SLOWEST_RATE = 0.2  # of a measurement's effect on an estimate
_PAUSE = 4  # times the last step. A step so long has waited, as for a kernel to compile.
_ALIKE = 0.1  # two steps are compared if their numbers of sequences differ by at most this share


class StepKind(NamedTuple):
    tokens: int  # one of the runner's sizes
    drafts: bool


class _Step(NamedTuple):
    kind: StepKind
    sequences: int
    seconds: float


class StepCosts:
    """A step's time is a part for its kind, and a base that all kinds share.

    The base is mostly the reading of the KV cache, and changes all the time. So a kind's part is
    learnt only from the difference between two steps in a row.
    """

    def __init__(self) -> None:
        self._parts: dict[StepKind, float] = {}
        self._comparisons = Counter[StepKind]()
        self._recent: deque[_Step] = deque(maxlen=5)
        self._base = 0.0

    def seconds(self, kind: StepKind) -> float | None:
        """What such a step would take now, or None if there has been none."""
        return max(self._base + self._parts[kind], 1e-6) if kind in self._parts else None

    def observe(self, kind: StepKind, sequences: int, seconds: float) -> None:
        step = _Step(kind, sequences, seconds)
        last = self._recent[-1] if self._recent else step
        if abs(sequences - last.sequences) > _ALIKE * sequences or last.seconds > _PAUSE * seconds:
            self._recent.clear()
        elif seconds > _PAUSE * last.seconds:
            self._recent.clear()
            return
        self._parts.setdefault(kind, self._parts.get(last.kind, 0.0))
        if self._recent and kind != last.kind:
            self._compare(step, last)
        self._recent.append(step)
        self._base = median(one.seconds - self._parts[one.kind] for one in self._recent)

    def _compare(self, step: _Step, last: _Step) -> None:
        expected = self._parts[step.kind] - self._parts[last.kind]
        # The error is limited, so that one odd step cannot mislead for long.
        most = min(step.seconds, last.seconds) / 2
        error = min(max(step.seconds - last.seconds - expected, -most), most)
        self._comparisons[step.kind] += 1
        self._parts[step.kind] += error * max(1 / self._comparisons[step.kind], _SLOWEST_RATE)
