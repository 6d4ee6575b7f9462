"""The steps of a reward model, whose requests end with their prefill."""

from collections import deque
from typing import NamedTuple

from torch import Tensor

from abreast.engine.kernels.transfer import Event, download
from abreast.engine.outputs.reply import ReplyBuilder
from abreast.engine.scheduling.scheduler import Scheduler
from abreast.engine.scheduling.sequence import Sequence
from abreast.engine.startup.load import LoadedModel
from abreast.engine.step_counters import StepCounters
from abreast.engine.stepper import Output, Send


class _LaunchedStep(NamedTuple):
    finished: list[Sequence]
    scores: Tensor  # [finished, labels], on its way to the host
    done: Event


class RewardStepper:
    """Stands in for a Stepper. A step is launched before the last one's scores are read."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._runner, self._labels = loaded.runner, len(loaded.checkpoint.labels)
        self._scheduler = Scheduler(loaded.limits)
        self._replies: dict[Sequence, ReplyBuilder] = {}
        self._scheduled: set[Sequence] = set()
        self._launched: deque[_LaunchedStep] = deque()
        self.counters = StepCounters(loaded, self._scheduler)

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    def add(self, reply: ReplyBuilder) -> None:
        self._replies[reply.sequence] = reply
        self._scheduled.add(reply.sequence)
        self._scheduler.add(reply.sequence)

    def remove(self, reply: ReplyBuilder) -> None:
        self._replies.pop(reply.sequence, None)
        self._unschedule(reply.sequence)

    def step(self, send: Send) -> None:
        if self._scheduled:
            self._launch()
        while len(self._launched) > bool(self._scheduled):
            send(self._read(self._launched.popleft()))

    def drop_caches(self) -> None:
        self._scheduler.drop_caches()

    def _launch(self) -> None:
        plan = self._scheduler.plan()
        self.counters.count_plan(plan)
        finished = [piece.sequence for piece in plan.pieces if piece.samples]
        scores = self._runner.forward(plan)[: len(finished), : self._labels].float()
        self._launched.append(_LaunchedStep(finished, download(scores), Event(scores.device)))
        for sequence in finished:
            self._unschedule(sequence)

    def _unschedule(self, sequence: Sequence) -> None:
        if sequence in self._scheduled:
            self._scheduled.remove(sequence)
            self._scheduler.remove(sequence)

    def _read(self, step: _LaunchedStep) -> list[tuple[ReplyBuilder, Output]]:
        step.done.wait()
        outputs: list[tuple[ReplyBuilder, Output]] = []
        for sequence, scores in zip(step.finished, step.scores.tolist(), strict=True):
            if reply := self._replies.pop(sequence, None):
                reply.finish_reason = "stop"
                chunk = reply.next_chunk(0)
                chunk.scores = scores
                outputs.append((reply, chunk))
        return outputs
