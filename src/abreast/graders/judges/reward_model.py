"""`reward-model`: a sequence classifier's score for a conversation that ends in the response."""

import math
import re

from abreast.errors import RequestError, UsageError
from abreast.graders.grader import GraderCapabilities, Score
from abreast.graders.judges.base import model_names
from abreast.model import Message, Model, Request, Sampling, complete
from abreast.reasoning import SPECIAL_TOKEN, strip_end_tokens, strip_reasoning
from abreast.row import Response, Row

_ONLY_READ = Sampling(max_tokens=0)
_USUAL_RANGE = -10, 10  # for the axes of plots and histograms; scores have no bounds
# How ChatML, Llama 3, Gemma, Phi and DeepSeek begin a turn.
_TURN = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|turn>|<[|｜])"  # noqa: RUF001
    r"(system|user|assistant|model)"
    r"(?:<\|end_header_id\|>\n\n|<\|im_sep\|>|[|｜]>\n?|\n)",  # noqa: RUF001
    re.IGNORECASE,
)


class RewardModel:
    """A Grader whose score is a reward model's output, not rescaled (docs/rl.md).

    The model reads the row's turns, or an episode's, and then the response without its reasoning.
    If they do not fit its context, the response is left unscored. Nothing is cut.

    Args:
        model: A Fleet of a `*ForSequenceClassification` checkpoint. The caller closes it.

    Raises:
        UsageError: At the first use, the model is not a reward model with one output.

    Example:
        >>> with abreast.Fleet("Skywork/Skywork-Reward-V2-Qwen3-8B") as fleet:
        ...     run = abreast.grade("responses.jsonl", grader=abreast.RewardModel(fleet))
    """

    name = "reward-model"
    slots = 1024

    def __init__(self, model: Model) -> None:
        self.model = model
        self.fingerprint = "/".join([self.name, "2", *model_names(model)])
        self.capabilities = GraderCapabilities(self.start, _USUAL_RANGE, model, needs_label=False)
        self._started = False

    async def start(self) -> None:
        """Wait for the model. The first `grade` does so too."""
        info = await self.model.info()
        if not info.labels:
            raise UsageError(
                f"{info.name} is not a reward model: reward-model needs a checkpoint whose "
                "architecture ends in ForSequenceClassification, on the builtin engine"
            )
        if len(info.labels) > 1:
            raise UsageError(f"{info.name} has {len(info.labels)} outputs, and a reward is one")
        self._started = True

    async def grade(self, row: Row, response: Response) -> Score:
        if not self._started:
            await self.start()
        try:
            reply = await complete(self.model, _request(row, response))
        except RequestError as error:
            return Score(None, reason=str(error))
        [score] = reply.scores or [math.nan]
        if not math.isfinite(score):
            return Score(None, reason=f"the reward model gave {score}: try another dtype")
        return Score(score)

    async def aclose(self) -> None:
        pass


def _request(row: Row, response: Response) -> Request:
    if row.request.images or response.image:
        raise RequestError("a reward model reads only text, and this row has images")
    answer = {"role": "assistant", "content": strip_reasoning(response.text, response.cut)}
    turns = response.transcript[:-1] or row.request.messages or _turns(row.request.prompt)
    return Request(messages=[*turns, answer], sampling=_ONLY_READ)


def _turns(prompt: str | list[int] | None) -> list[Message]:
    """The turns of a raw prompt. slime and OpenRLHF send one in the policy's own chat template."""
    if not (isinstance(prompt, str) and prompt):
        raise RequestError("a reward model needs the prompt, as text or as messages")
    if not re.search(SPECIAL_TOKEN, prompt):
        return [{"role": "user", "content": prompt}]
    before, *parts = _TURN.split(prompt)
    roles = [role.lower().replace("model", "assistant") for role in parts[::2]]
    if roles[-1:] != ["assistant"]:
        raise RequestError("the prompt is in a chat template that is not known: send its messages")
    pairs = [("system", re.sub(SPECIAL_TOKEN, "", before)), *zip(roles, parts[1::2], strict=True)]
    turns = [{"role": role, "content": strip_end_tokens(text)} for role, text in pairs[:-1]]
    return turns if turns[0]["content"].strip() else turns[1:]
