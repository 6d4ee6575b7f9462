"""Reward functions in the shapes that TRL and verl call. verl loads this file by its path."""

import logging
from collections.abc import Callable
from typing import Any

from abreast.data.cells import as_json
from abreast.data.responses import is_cut
from abreast.errors import UsageError
from abreast.reasoning import with_opening
from abreast.rewards.client import RewardClient
from abreast.rewards.trl import Completions

log = logging.getLogger("abreast.rewards")

_LABELS = ("label", "ground_truth", "answer", "solution")


def trl_reward(
    url: str,
    *,
    label: str | None = None,
    send_images: bool = False,
    max_tokens: int | None = None,
    **client: Any,
) -> Callable[..., list[float | None]]:
    """Make a reward function for TRL that asks a reward server.

    The data set's other columns are passed on to the grader. A completion that gets no score has
    the reward None, which TRL leaves out.

    Args:
        url: The address of `abreast serve --reward`.
        label: The column of right answers. By default, the first of `label`, `ground_truth`,
            `answer` and `solution` that exists.
        send_images: Whether to send the rows' images, which only a vision judge needs.
        max_tokens: The length at which a completion counts as cut off. By default, the trainer's
            `max_completion_length`.
        **client: `RewardClient`'s `api_key`, `wait`, `timeout` and `retries`.

    Returns:
        A function for `reward_funcs`. It raises UsageError if the column `label` is missing, and
        otherwise what `RewardClient.grade` raises.

    Example:
        >>> reward = abreast.trl_reward("http://127.0.0.1:8000", label="answer")
        >>> trainer = trl.GRPOTrainer(model=model, reward_funcs=reward, train_dataset=rows)
    """
    return _TrlReward(RewardClient(url, **client), label, send_images, max_tokens)


class _TrlReward:
    def __init__(
        self, client: RewardClient, label: str | None, send_images: bool, max_tokens: int | None
    ) -> None:
        self.__name__ = "abreast_reward"  # TRL logs rewards under it
        self._client, self._label, self._send_images = client, label, send_images
        self._max_tokens = max_tokens

    def __call__(
        self, prompts: list[Any], completions: list[Any], completion_ids: Any = None, **rest: Any
    ) -> list[float | None]:
        columns = {
            name: cells
            for name, cells in rest.items()
            if isinstance(cells, list) and len(cells) == len(completions)
        }
        images = columns.pop("images", None) or columns.pop("image", None)
        if self._label and self._label not in columns:
            raise UsageError(f"the data has no column {self._label!r}; it has {', '.join(columns)}")
        label = self._label or next((name for name in _LABELS if name in columns), None)
        columns |= {"label": columns[label]} if label else {}
        columns |= {"images": images} if images and self._send_images else {}
        reader = Completions(rest, self._max_tokens)
        ids = [None] * len(completions) if completion_ids is None else completion_ids
        columns |= {"prompt": prompts, "response": list(map(reader.text, completions, ids))}
        columns |= {"finish_reason": list(map(reader.finish_reason, ids))}
        if any(calls := list(map(reader.tool_calls, completions))):
            columns |= {"response_tool_calls": calls}
        rows = zip(*columns.values(), strict=True)
        scores = self._client.grade([dict(zip(columns, row, strict=True)) for row in rows])
        if reasons := [score.reason for score in scores if score.value is None]:
            log.warning("%d of %d are unscored: %s", len(reasons), len(scores), reasons[0])
        return [score.value for score in scores]


def verl_reward(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any] | None = None,
    *,
    url: str = "http://127.0.0.1:8000",
    unscored_reward: float = 0.0,
    opens_reasoning: bool = False,
    **rest: Any,
) -> dict[str, float]:
    """The function for verl's `reward.custom_reward_function`.

    Its `reward_kwargs` sets the keyword arguments, and RewardClient's options. verl passes no
    prompt, so `opens_reasoning` says that the chat template ends in a marker such as `<think>`.
    Nor does it say that a response was cut off, unless `extra_info` has a `finish_reason`.
    """
    options = {name: rest[name] for name in rest.keys() & {"api_key", "wait", "timeout", "retries"}}
    extra = as_json(extra_info or {})
    item = {
        "prompt": extra.get("question") or extra.get("prompt"),
        "response": with_opening(solution_str) if opens_reasoning else solution_str,
        "finish_reason": "length" if is_cut(extra) else "stop",
        "label": ground_truth,
        "data_source": data_source,
        "extra_info": extra,
    }
    (score,) = RewardClient(url, **options).grade([item])
    if score.value is None:
        log.warning("a response is unscored: %s", score.reason)
        return {"score": float(unscored_reward), "unscored": 1.0}
    return {"score": score.value, "unscored": 0.0}
