"""The step of `abreast check` that has a reward server score a real sample."""

import io
import time
from typing import Any

import msgspec

from abreast.errors import AbreastError, ReplicaError
from abreast.fleet.clients.errors import NoResponse
from abreast.fleet.clients.http import HttpClient
from abreast.wire.content import data_url
from abreast.wire.rewards import REWARD_PATH, Reward

_HALF = "What is half of one, as a fraction?"
_QUESTION = {"prompt": _HALF, "response": r"The answer is \boxed{1/2}.", "label": "1/2"}
_CALL = {"name": "add", "arguments": {"a": 1, "b": 2}}
# A right answer for each grader that cannot score `_QUESTION`.
_SAMPLES: dict[str, dict[str, Any]] = {
    "choice": {"prompt": f"{_HALF}\nA. 1/3\nB. 1/2", "response": "The answer is B.", "label": "B"},
    "code": {"response": "def half(x):\n    return x / 2", "tests": "assert half(1) == 0.5"},
    "ifeval": {
        "response": "Hello there.",
        "instruction_id_list": ["punctuation:no_comma"],
        "kwargs": [{}],
    },
    "tool-calls": {"response": "", "response_tool_calls": [_CALL], "label": [_CALL]},
}


async def score_sample(http: HttpClient, grader: str, seconds: float) -> str:
    """Have one sample scored, and return a line to print. Raises ReplicaError without a score."""
    right_answer = "a right answer", _SAMPLES.get(grader, _QUESTION)
    described, sample = _edit_sample() if grader == "edit" else right_answer
    started = time.perf_counter()
    try:
        reply = await http.read(REWARD_PATH, msgspec.json.encode(sample), seconds=seconds)
        result = msgspec.json.decode(reply, type=Reward)
    except NoResponse:
        raise ReplicaError(
            f"it gave no score in {seconds:g} s: it is busy or slow, so try a longer --timeout"
        ) from None
    except (AbreastError, msgspec.DecodeError) as error:
        raise ReplicaError(f"it failed to score {described}: {error}") from None
    if result.score is None:
        raise ReplicaError(
            f"it gave no score for {described} (with {', '.join(sample)}): {result.reason}"
        )
    took = time.perf_counter() - started
    return f"the {grader} grader gave a score of {result.score:.4g} in {took:.2f} s to {described}"


def _edit_sample() -> tuple[str, dict[str, Any]]:
    from PIL import Image

    def square(colour: str) -> str:
        image, file = Image.new("RGB", (224, 224), "white"), io.BytesIO()
        image.paste(colour, (56, 56, 168, 168))
        image.save(file, "PNG")
        return data_url(file.getvalue())

    images = {"images": [square("red")], "edited_image": square("blue")}
    return "a red square made blue", {"prompt": "Make the red square blue.", **images}
