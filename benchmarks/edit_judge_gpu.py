"""The edit judge on one GPU: four passes, beside one pass and beside one call at a time.

Run from the repository's root: python -m benchmarks.edit_judge_gpu [MODEL]
Without MODEL, the judge has random weights in the shape of Qwen3-VL-2B.
"""

import asyncio
import copy
import io
import sys
import time

import numpy as np
import PIL.Image
from msgspec.structs import replace

from abreast import EditJudge, Fleet, Request, Response, Row, blocking
from abreast.model import complete

PAIRS, LOOP_PAIRS, SIDE = 96, 2, 448
REPLY_TOKENS = 100
# A real reply is nearly all one JSON string. This grammar costs as much, and never ends.
STRINGS = {"type": "array", "items": {"type": "string"}, "minItems": REPLY_TOKENS}
READABLE = '{"reasoning": "", "score": [1, 2]}'

rng = np.random.default_rng(0)


class RealisticTokenCounts:
    """Gives a model with random weights the token counts of a real judge, and counts them.

    Its tokenizer takes a token for each byte of a prompt, where a real one takes about four
    bytes, and its replies would end at any length. They are noise, which is replaced once it
    has been generated.
    """

    def __init__(self, fleet, one_at_a_time=False):
        self.info, self._fleet = fleet.info, fleet
        self._turn = asyncio.Semaphore(1 if one_at_a_time else 1 << 20)
        self.calls = self.prompt_tokens = self.cached_tokens = self.reply_tokens = 0

    async def stream(self, request):
        messages, sampling = copy.deepcopy(request.messages), request.sampling
        messages[0]["content"][-1]["text"] = messages[0]["content"][-1]["text"][::4]
        unending = {"json_schema": STRINGS} if sampling.json_schema else {"ignore_eos": True}
        sampling = replace(sampling, max_tokens=REPLY_TOKENS, **unending)
        request = replace(request, messages=messages, sampling=sampling)
        async with self._turn:
            reply = await complete(self._fleet, request)
        self.calls += 1
        self.prompt_tokens += reply.prompt_tokens
        self.cached_tokens += reply.cached_tokens or 0
        self.reply_tokens += len(reply.token_ids)
        yield replace(reply, text=READABLE)


def picture():
    """A random image. It is smooth, so that its file is about the size of a photograph's."""
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (56, 56, 3), dtype=np.uint8))
    file = io.BytesIO()
    coarse.resize((SIDE, SIDE)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def new_pairs(count):
    """Rows with their edits. Every image is new, so that no cache helps."""
    rows = [
        Row(id=n, request=Request(prompt=f"Turn car number {n} red.", images=(picture(),)))
        for n in range(count)
    ]
    return [(row, Response(image=picture())) for row in rows]


async def score_all(judge, pairs):
    return await asyncio.gather(*(judge.grade(*pair) for pair in pairs))


def rate(label, fleet, count, passes, one_at_a_time=False, constrain=True):
    """Pairs scored per second."""
    model, pairs = RealisticTokenCounts(fleet, one_at_a_time), new_pairs(count)
    judge = EditJudge(model, passes=passes, quality_sees="both", constrain=constrain)
    start = time.perf_counter()
    scores = blocking.run(score_all(judge, pairs))
    seconds = time.perf_counter() - start
    assert all(score.value is not None for score in scores), scores
    print(
        f"{label}: {count / seconds:.2f} pairs/s ({count} in {seconds:.1f} s; {model.calls} calls "
        f"of {model.prompt_tokens / model.calls:.0f} + {model.reply_tokens / model.calls:.0f} "
        f"tokens, {model.cached_tokens / model.prompt_tokens:.0%} of prompt tokens cached)",
        flush=True,
    )
    return count / seconds


def main(folder, pairs=PAIRS):
    with Fleet(
        folder, replicas=1, engine_args={"memory_fraction": 0.7, "speculate": False}
    ) as fleet:
        info = blocking.run(fleet.info())
        print(f"{info.device}, {info.slots} slots, {info.versions}")
        rate("warm-up", fleet, max(1, pairs // 8), 4)
        one = rate("1 pass", fleet, pairs, 1)
        four = rate("4 passes", fleet, pairs, 4)
        loop = rate("4 passes, one call at a time", fleet, LOOP_PAIRS, 4, one_at_a_time=True)
        print(f"4 passes: {four / loop:.1f}x the loop, and {one / four:.2f}x the cost of 1 pass")
        one = rate("1 pass, free decoding", fleet, pairs, 1, constrain=False)
        four = rate("4 passes, free decoding", fleet, pairs, 4, constrain=False)
        print(f"4 passes, free decoding: {one / four:.2f}x the cost of 1 pass")


if __name__ == "__main__":
    from benchmarks.gpu import shapes

    main(sys.argv[1] if sys.argv[1:] else shapes.saved("qwen3-vl-2b"))
