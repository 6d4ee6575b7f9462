"""One sample's conversation: the model replies, tools and users answer, and all is journalled.

A resumed episode goes through the same loop, and takes each step that the journal has from there.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from abreast.data.tool_calls import calls_in
from abreast.errors import RequestError
from abreast.model import Chunk, Message, Model, Request, ToolCall, call_id, sample_seed
from abreast.reasoning import strip_reasoning
from abreast.row import turn_text
from abreast.runs.folder.journal import Journal
from abreast.runs.folder.schema import ReplyEntry, StepEntry, Turn
from abreast.runs.folder.turns import packed, unpacked
from abreast.runs.samples.sample import Sample
from abreast.tools import EnvironmentFailed, Session, reset_arguments

_USUAL_MAX_TURNS = 10

T = TypeVar("T")


class StateDiffers(Exception):
    """Repeated on a new environment or interpreter, a journalled step gave another result."""


class Episode:
    """Plays one sample from its first request. `recorded` are the steps that the journal has."""

    def __init__(
        self,
        sample: Sample,
        model: Model,
        session: Session,
        journal: Journal,
        recorded: list[StepEntry],
    ) -> None:
        self._sample, self._model, self._session, self._journal = sample, model, session, journal
        self._recorded = deque(recorded)
        self._later_turns = deque(sample.row.stored.later_turns)
        self._steps: list[StepEntry] = []
        self._transcript: list[Message] = []
        self._turns: list[Turn] = []
        self._last_ids: list[int] = []  # the last turn's prompt and reply
        self._is_out_of_turns = False
        self._reward: float | None = None
        self.has_rebuilt_state = session.has_environment

    async def play(self, request: Request, max_turns: int | None) -> None:
        """Go on until the model has the last word, or has replied `max_turns` times.

        Raises:
            RequestError, ReplicaError, EnvironmentFailed: The sample fails. Its steps are kept.
            StateDiffers: The recorded steps cannot be continued.
        """
        limit = max_turns or max(_USUAL_MAX_TURNS, 1 + len(self._later_turns))
        await self._begin(request)
        while True:
            reply = await self._reply(request)
            # If no tool can run and no user turn follows, a reply's calls end the episode.
            is_answered = self._session.answers_calls or self._later_turns
            calls = calls_in([reply.message]) if is_answered else ()
            text = None if calls else await self._user_text(reply)
            goes_on = bool(calls) or text is not None
            if not goes_on or len(self._turns) == limit:
                break
            for call in calls:
                await self._add_result(call)
            if text is not None:
                self._transcript.append(self._record({"role": "user", "content": text}).message)
        self._is_out_of_turns = goes_on
        if self._recorded:
            raise StateDiffers
        self._reward = await self._wait_for(self._session.reward)

    def entry(self, error: Exception | None = None) -> ReplyEntry:
        """The sample's journal entry. Its text is the last reply, and its counts are sums."""
        if error or not self._turns:
            where = f"after turn {len(self._turns)}: " if self._turns else ""
            entry = self._sample.entry(error=f"{where}{error}")
        else:
            entry = self._sample.entry(self._whole_reply())
            entry.replica = self._sample.replica
            entry.out_of_turns, entry.reward = self._is_out_of_turns, self._reward
        if self._turns:
            entry.transcript, entry.turns = self._transcript, self._turns
        return entry

    def _whole_reply(self) -> Chunk:
        steps, turns = [step for step in self._steps if step.turn], self._turns
        budgets = [turn.reduced_max_tokens for turn in turns if turn.reduced_max_tokens is not None]
        return Chunk(
            text=_text_of(steps[-1]),
            reasoning=steps[-1].message.get("reasoning_content", ""),
            tool_calls=list(calls_in([step.message for step in steps])),
            token_ids=turns[-1].token_ids,
            finish_reason=turns[-1].finish_reason,
            prompt_tokens=_total([turn.prompt_tokens for turn in turns]),
            completion_tokens=_total([turn.completion_tokens for turn in turns]),
            reduced_max_tokens=min(budgets, default=None),
        )

    async def _begin(self, request: Request) -> None:
        """Reset the environment. As in TRL, its observation is appended to the last message."""
        *before, last = request.messages or []
        if self._session.has_environment:
            arguments = reset_arguments(self._sample.row.loaded, request)
            observation = await self._wait_for(partial(self._session.reset, arguments))
            self._record({"role": "user", "content": observation})
            last = _extended(last, observation)
            if not (before or request.images or turn_text(last).strip()):
                raise EnvironmentFailed("the row has no prompt, and reset returned none")
        self._transcript = [*before, last]

    async def _reply(self, first: Request) -> StepEntry:
        if self._recorded:
            if (step := self._recorded.popleft()).turn is None:
                raise StateDiffers
            self._steps.append(step)
        else:
            step = await self._generate(self._next_request(first))
        assert step.turn
        self._turns.append(step.turn)
        self._last_ids = unpacked(step.turn, self._last_ids).prompt_token_ids + step.turn.token_ids
        self._transcript.append(step.message)
        return step

    def _next_request(self, first: Request) -> Request:
        """The request for the next turn, with the transcript so far and a seed of its own.

        A `tool_choice` that forces a call is lifted after a tool's result, so the episode can end.
        """
        request = replace(first, messages=list(self._transcript), return_prompt_token_ids=True)
        if not self._turns:
            return request
        seed = sample_seed(first.sampling.seed, "turn", len(self._turns))
        is_free = self._transcript[-1]["role"] == "tool" and first.tool_choice != "none"
        if first.chat_template_kwargs.get("continue_final_message"):
            raise RequestError("continue_final_message cannot be used with more than one turn")
        choice = "auto" if is_free else first.tool_choice
        return replace(request, sampling=replace(first.sampling, seed=seed), tool_choice=choice)

    async def _generate(self, request: Request) -> StepEntry:
        reply = await self._sample.complete(self._model, request)
        assert reply.finish_reason
        reply.tool_calls = [  # a server's own ids are random
            replace(call, id=call_id(request, index)) for index, call in enumerate(reply.tool_calls)
        ]
        turn = Turn(
            prompt_token_ids=reply.prompt_token_ids or [],
            token_ids=reply.token_ids,
            finish_reason=reply.finish_reason,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            seed=request.sampling.seed,
            reduced_max_tokens=reply.reduced_max_tokens,
        )
        text = None if reply.text == reply.content else reply.text
        return self._record(reply.message(), packed(turn, self._last_ids), text)

    async def _add_result(self, call: ToolCall) -> None:
        """Add a call's result. A journalled call is repeated only to rebuild a tool's state."""
        if self._recorded and not self._session.has_state(call):
            result = self._recorded[0].message.get("content", "")
        else:
            self.has_rebuilt_state |= bool(self._recorded)
            result = await self._wait_for(partial(self._session.result, call))
        self._transcript.append(self._record(call.result(result)).message)

    async def _user_text(self, reply: StepEntry) -> str | None:
        """The row's next turn, or after those the environment's."""
        if self._later_turns:
            return self._later_turns.popleft()
        is_cut = self._turns[-1].finish_reason == "length"
        answer = strip_reasoning(turn_text(reply.message), is_cut)
        return await self._wait_for(partial(self._session.next_turn, answer, self._transcript))

    def _record(
        self, message: Message, turn: Turn | None = None, text: str | None = None
    ) -> StepEntry:
        """Journal a step, or check it against the one that is journalled in its place."""
        row, sample, number = self._sample.row.position, self._sample.number, len(self._steps)
        step = StepEntry(row=row, sample=sample, step=number, message=message, turn=turn, text=text)
        if not self._recorded:
            self._journal.append(step)
        elif self._recorded.popleft() != step:
            raise StateDiffers
        self._steps.append(step)
        return step

    async def _wait_for(self, call: Callable[[], Awaitable[T]]) -> T:
        with self._sample.window.without_model():
            return await call()


def _text_of(step: StepEntry) -> str:
    return turn_text(step.message) if step.text is None else step.text


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _extended(message: Message, text: str) -> Message:
    content = message["content"]
    added = text if isinstance(content, str) else [{"type": "text", "text": text}]
    return message | {"content": content + added} if text else message
