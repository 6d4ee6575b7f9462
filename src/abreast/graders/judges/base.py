"""What all judges share: passes, constrained replies and retries."""

import asyncio
import hashlib
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from abreast import blocking
from abreast.capabilities import capabilities
from abreast.errors import RequestError, UsageError
from abreast.graders.grader import GraderCapabilities, Score
from abreast.graders.judges.settings import TEMPERATURE, JudgeSettings, judge_sampling
from abreast.graders.judges.slots import Slots
from abreast.graders.judges.verdicts import Verdict, VerdictFormat
from abreast.model import Chunk, Model, ModelInfo, Request, complete, sample_seed
from abreast.row import Response, Row

log = logging.getLogger(__name__)

_RULES_VERSION = 1  # raise it when a verdict can change, so that runs are graded again
_JSON_TOKENS = 40  # at most, for the JSON around the reasoning
_MAX_PREPARED = 16  # items whose images are being decoded, or are decoded and wait for slots


class BaseJudge(ABC):
    """A Grader that asks a Model, which the caller must close.

    Each pass asks all of an item's questions once, and each reply holds `scores` numbers.
    `prompts` is whatever fixed text a subclass sends, and goes into the fingerprint.
    """

    name: ClassVar[str]
    ends = (0, 1)  # the lowest and highest value of its Scores
    notes: tuple[str, ...] = ()  # warnings about its settings, for a run's summary
    slots = 1024  # many, because a waiting item holds only its files' bytes

    def __init__(self, model: Model, settings: JudgeSettings, scores: int, prompts: Any) -> None:
        self.model, self.settings = model, settings
        self.counts = Counter(read=0, unreadable=0)  # of replies
        self._format = VerdictFormat(*settings.ends, scores)
        self._sampling = judge_sampling(settings)
        self._constrain, self._sends_top_k = settings.constrain, True
        basis = msgspec.json.encode([_RULES_VERSION, settings, prompts, model_names(model)])
        self.fingerprint = f"{self.name}/{hashlib.sha256(basis).hexdigest()[:16]}"
        self._info: ModelInfo | None = None
        self._preparing = asyncio.Semaphore(_MAX_PREPARED)
        self._slots = Slots()

    @property
    def capabilities(self) -> GraderCapabilities:
        return GraderCapabilities(
            self.start, self.ends, self.model, self.settings, self.counts, notes=self.notes
        )

    @abstractmethod
    def questions(self, row: Row, response: Response) -> list[Request]:
        """The requests of one pass. Runs in a thread, and raises RequestError for a bad item."""

    @abstractmethod
    def conclude(self, passes: Sequence[Sequence[Verdict]]) -> Score:
        """The Score for one or more passes, each with a verdict for every question."""

    async def start(self) -> ModelInfo:
        """Wait for the model. The first `grade` does so too."""
        self._info = self._info or await self.model.info()
        if self._info.labels:
            raise UsageError(
                f"{self._info.name} is a reward model, which writes no verdicts: "
                f"use the reward-model grader, not {self.name}"
            )
        return self._info

    async def grade(self, row: Row, response: Response) -> Score:
        return await blocking.call(self._grade(row, response))

    async def aclose(self) -> None:  # noqa: B027
        pass

    async def _grade(self, row: Row, response: Response) -> Score:
        unreadable: list[str] = []
        try:
            passes = await self._ask_all(row, response, unreadable)
        except RequestError as error:
            return Score(None, reason=str(error))
        complete_passes = [[v for v in verdicts if v] for verdicts in passes if all(verdicts)]
        if not unreadable:
            return self.conclude(complete_passes)
        problem = f"the judge's reply could not be read: {min(unreadable)!r:.200}"
        if len(complete_passes) < len(passes):
            lost = f"{len(passes) - len(complete_passes)} of {len(passes)}"
            log.warning("row %s: %s passes are unscored, as %s", row.id, lost, problem)
        score = self.conclude(complete_passes) if complete_passes else Score(None, reason=problem)
        return replace(score, details=score.details | {"unreadable_replies": sorted(unreadable)})

    async def _ask_all(
        self, row: Row, response: Response, unreadable: list[str]
    ) -> list[list[Verdict | None]]:
        slots, passes = (await self.start()).slots, self.settings.passes
        async with self._preparing:
            questions = await asyncio.to_thread(self.questions, row, response)
            await self._slots.take(len(questions) * passes, slots)
        calls = [
            asyncio.create_task(self._ask(question, number, unreadable))
            for question in questions
            for number in range(passes)
        ]
        for call in calls:
            call.add_done_callback(self._slots.free_one)
        try:
            verdicts = await asyncio.gather(*calls)
        finally:
            for call in calls:
                blocking.abandon(call)
        return [verdicts[number::passes] for number in range(passes)]

    async def _ask(self, question: Request, number: int, unreadable: list[str]) -> Verdict | None:
        sampling = replace(self._sampling, seed=self.settings.seed + number)
        # The reasoning's length is limited only after a reply was cut off, because a limit makes
        # each token's grammar mask several times slower.
        characters = None
        for attempt in range(1 + self.settings.retries):
            reply = await self._complete(replace(question, sampling=sampling), characters)
            verdict = self._format.read(Response(reply.text, cut=reply.finish_reason == "length"))
            self.counts["read" if verdict else "unreadable"] += 1
            if verdict:
                return verdict
            unreadable.append(reply.text)
            if reply.finish_reason == "length":
                room = (reply.reduced_max_tokens or sampling.max_tokens) - _JSON_TOKENS
                characters = max(0, room) // 4  # a character may take four tokens
            seed = sample_seed(self.settings.seed, number, attempt)
            sampling = replace(sampling, seed=seed, temperature=sampling.temperature or TEMPERATURE)
        return None

    async def _complete(self, request: Request, characters: int | None) -> Chunk:
        if not self._constrain:
            return await self._generate(request)
        sampling = replace(request.sampling, json_schema=self._format.schema(characters))
        try:
            return await self._generate(replace(request, sampling=sampling))
        except RequestError as refusal:
            if capabilities((await self.start()).engine).enforces_schemas:
                raise
            reply = await self._generate(request)  # raises if the schema was not the cause
            if self._constrain:
                log.warning("the judge's server takes no schema, so replies are free: %s", refusal)
            self._constrain = False
            return reply

    async def _generate(self, request: Request) -> Chunk:
        """The whole reply. `top_k` is sent only where it matters, and where it is taken."""
        sampling = request.sampling
        if not sampling.temperature:
            return await complete(self.model, _with_sampling(request, top_k=0, top_p=1.0))
        if self._sends_top_k:
            try:
                return await complete(self.model, request)
            except RequestError as refusal:
                if "top_k" not in str(refusal):
                    raise
                if self._sends_top_k:
                    log.warning("the judge's server takes no top_k, so none is sent: %s", refusal)
                self._sends_top_k = False
        return await complete(self.model, _with_sampling(request, top_k=0))


def _with_sampling(request: Request, **settings: Any) -> Request:
    return replace(request, sampling=replace(request.sampling, **settings))


def model_names(model: Model) -> list[str]:
    """The names of a Fleet's model and adapter, which are known before it starts.

    Raises UsageError if `model` is itself only a name.
    """
    if isinstance(model, str):
        raise UsageError(f"a judge's model must be a Fleet, such as abreast.Fleet({model!r})")
    settings = getattr(model, "settings", None)
    return [name for key in ("model", "lora") if (name := getattr(settings, key, None))]


def user_turn(text: str, images: Sequence[bytes], labelled: bool = False) -> Request:
    """A request of one user turn. Its images go first, so that calls share a cached prefix."""
    parts: list[dict[str, str]] = []
    for number in range(1, len(images) + 1):
        parts += [{"type": "text", "text": f"<img{number}>: "}] if labelled else []
        parts.append({"type": "image"})
    content = [*parts, {"type": "text", "text": text}] if images else text
    return Request(messages=[{"role": "user", "content": content}], images=tuple(images))
