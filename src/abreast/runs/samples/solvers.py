"""How a sample gets its reply.

To add a way beside plain generation, write a Solver and return it from `solver_for`.
"""

from contextlib import aclosing
from typing import Protocol

from abreast.errors import ReplicaError, RequestError, UsageError
from abreast.model import Model, Request
from abreast.runs.folder.journal import Journal
from abreast.runs.folder.schema import ReplyEntry, RunRecord, StepEntry
from abreast.runs.samples.episode import Episode, StateDiffers
from abreast.runs.samples.likelihood import Likelihood
from abreast.runs.samples.reasoning import ReasoningProbe
from abreast.runs.samples.sample import Sample
from abreast.tool_schemas import IGNORES_TOOLS
from abreast.tools import EnvironmentFailed, Session, Toolkit


class Solver(Protocol):
    async def solve(self, sample: Sample) -> ReplyEntry:
        """Make any number of requests with `sample.complete`, and return `sample.entry(reply)`.

        A RequestError or ReplicaError fails this sample alone. Any other error ends the run.
        """


def solver_for(record: RunRecord, model: Model, toolkit: Toolkit, journal: Journal) -> Solver:
    """The solver that a run's task asks for. Tools come from the command, never from `record`."""
    if record.task.get("scoring") == "likelihood":
        return Likelihood(model, of_letters=record.task.get("likelihood_of") == "letters")
    return Generation(model, toolkit, journal, record.task.get("max_turns"))


class Generation:
    """Takes what the model writes as the reply: at once, or at the end of an episode."""

    def __init__(
        self, model: Model, toolkit: Toolkit, journal: Journal, max_turns: int | None
    ) -> None:
        self._model, self._probe = model, ReasoningProbe(model)
        self._toolkit, self._journal, self._max_turns = toolkit, journal, max_turns

    async def solve(self, sample: Sample) -> ReplyEntry:
        request = await sample.request()
        await self._probe.begin(request)
        if request.tools or sample.row.stored.later_turns or self._toolkit.environment:
            entry = await self._episode(sample, request)
        else:
            entry = sample.entry(await sample.complete(self._model, request))
        if entry.error is None:
            entry.seed = request.sampling.seed
            entry.began_in_reasoning = await self._probe.began_in_reasoning(request, entry)
        return entry

    async def _episode(self, sample: Sample, request: Request) -> ReplyEntry:
        """Continue from the journal, or begin again if the episode's state cannot be rebuilt."""
        steps = self._journal.steps(sample.row.position, sample.number)
        if any(step.turn for step in steps):
            try:
                return await self._play(sample, request, steps)
            except StateDiffers:
                sample.progress.restarted += 1
        return await self._play(sample, request, [])

    async def _play(self, sample: Sample, request: Request, steps: list[StepEntry]) -> ReplyEntry:
        async with aclosing(Session(self._toolkit)) as session:
            episode = Episode(sample, self._model, session, self._journal, steps)
            try:
                await episode.play(request, self._max_turns)
                entry = episode.entry()
            except (RequestError, ReplicaError, EnvironmentFailed) as error:
                if IGNORES_TOOLS in str(error):  # every row would fail, so end the run
                    raise UsageError(str(error)) from None
                entry = episode.entry(error)
        sample.progress.continued += bool(steps)
        sample.progress.rebuilt += bool(steps and episode.has_rebuilt_state)
        return entry
