"""Builds the requests of a benchmark: random, from ShareGPT or from a data file."""

import io
import random
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from msgspec.structs import replace
from PIL import Image

from abreast.data import Rows, resolve_task
from abreast.data.cells import as_list
from abreast.data.image_cells import read_image
from abreast.data.messages import MARKER
from abreast.data.source import Source
from abreast.errors import UsageError
from abreast.images import normalize_image
from abreast.model import Request, Sampling
from abreast.runs.folder.rows import normalized_request

# After a space, each is one token in the usual vocabularies, so no tokenizer is needed.
_WORDS = """
    air all and any arm art back bad bank bed best big black blue board body book box boy bring
    call can car care case child city class close cold come cost cut dark day deep dog door down
    draw dry each early earth east eat end eye face fact fall far fast father field find fine fire
    first fish five floor food foot form four free friend front full game girl give gold good great
    green ground group grow half hand hard head hear heart heat help high hold home hope horse hot
    hour house idea just keep kind king know land large last late law lead learn left letter life
    light line list little live long look love low main make man map mark mind money month moon
    morning mother move music name near need new next night north note number old open order page
    paper part people place plan plant play point power press rain read real red rest right river
    road rock room round run school sea second see set ship short show side sleep small snow song
    sound south space stand star start state step stone stop story street strong sun table take
    talk test thing think three time top town tree true turn two voice walk wall warm watch water
    way week west white wide wind window wood word work world write year young
""".split()  # noqa: SIM905
_SHAREGPT_PROMPT, _SHAREGPT_TOTAL, _SHAREGPT_LEAST = 1024, 2048, 4  # as in vLLM, in tokens

TokenCounter = Callable[[str], Awaitable[int]]


@dataclass
class RandomPrompts:
    """An endless series of distinct prompts, which share only a prefix of `prefix_len` words."""

    rng: random.Random
    sampling: Sampling
    input_len: int
    prefix_len: int = 0
    range_ratio: float = 0.0
    images: int = 0
    # Each width and height, with its weight.
    image_sizes: dict[tuple[int, int], float] = field(default_factory=lambda: {(512, 512): 1})

    def mean_bytes(self) -> float:
        """About how large a prompt is: 5 bytes a word, and 0.6 a pixel for a JPEG of noise."""
        pixels = fmean([w * h for w, h in self.image_sizes], list(self.image_sizes.values()))
        return 5 * (self.prefix_len + self.input_len) + 0.6 * self.images * pixels

    def __iter__(self) -> Iterator[Request]:
        prefix = self.rng.choices(_WORDS, k=self.prefix_len)
        while True:
            words = prefix + self.rng.choices(_WORDS, k=self._random_length(self.input_len))
            budget = self._random_length(self.sampling.max_tokens)
            images = tuple(self._image() for _ in range(self.images))
            yield chat(" ".join(words), images, replace(self.sampling, max_tokens=budget))

    def _random_length(self, length: int) -> int:
        spread = int(length * self.range_ratio)
        return max(1, self.rng.randint(length - spread, length + spread))

    def _image(self) -> bytes:
        [size] = self.rng.choices(list(self.image_sizes), list(self.image_sizes.values()))
        file = io.BytesIO()
        Image.frombytes("RGB", size, self.rng.randbytes(3 * size[0] * size[1])).save(file, "JPEG")
        return file.getvalue()


def chat(text: str, images: tuple[bytes, ...], sampling: Sampling) -> Request:
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    messages = [{"role": "user", "content": parts if images else text}]
    return Request(messages=messages, images=images, sampling=sampling)


def data_requests(data: str, settings: dict[str, Any], limit: int) -> list[Request]:
    task = resolve_task(data, settings)
    if task.tools or task.environment or task.pairwise or task.scoring == "likelihood":
        raise UsageError(
            f"bench measures single generated replies, and {data} needs tools, a judge or scoring "
            "by likelihood: time it with `abreast eval`"
        )
    return [normalized_request(row) for row in Rows(task, limit=limit)]


class ShareGPT:
    """Each conversation's first question, with a budget as long as its first answer."""

    def __init__(
        self, path: str, rng: random.Random, sampling: Sampling, output_len: int | None
    ) -> None:
        self._sampling, self._output_len = sampling, output_len
        source = Source(resolve_task(path, {}), None, "conversations".__eq__)
        self._folder = source.folder
        self._conversations: list[tuple[str, str, Any]] = []
        for _, cells in source:
            turns = cells.get("conversations") if isinstance(cells, dict) else None
            match turns:
                case [{"from": "system"}, *rest]:
                    turns = rest
            match turns:
                case [{"value": str(question)}, {"value": str(answer)}, *_]:
                    self._conversations.append((question, answer, cells.get("image")))
        if not self._conversations:
            raise UsageError(f"{path} has no `conversations` of two turns, so it is not ShareGPT")
        rng.shuffle(self._conversations)

    async def requests(self, limit: int, count_tokens: TokenCounter) -> list[Request]:
        """Up to `limit` requests. Like vLLM, it skips very short and very long conversations."""
        requests: list[Request] = []
        for question, answer, image in self._conversations:
            prompt_len = await count_tokens(question)
            budget = self._output_len or await count_tokens(answer)
            is_long = prompt_len > _SHAREGPT_PROMPT or prompt_len + budget > _SHAREGPT_TOTAL
            shortest = prompt_len if self._output_len else min(prompt_len, budget)
            if is_long or shortest < _SHAREGPT_LEAST:
                continue
            images = tuple(normalize_image(read_image(one, self._folder)) for one in as_list(image))
            text = question.replace(MARKER, "") if images else question
            requests.append(chat(text, images, replace(self._sampling, max_tokens=budget)))
            if len(requests) == limit:
                break
        if not requests:
            raise UsageError("every conversation is shorter than 4 tokens, or longer than 1,024")
        return requests
