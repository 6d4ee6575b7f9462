"""SmolVLM-256M as the judge, behind the pickle route."""

import asyncio
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from PIL import Image

from abreast import EditJudge
from abreast.model import fold
from tests.fakes.judge import editscore_body

pytestmark = pytest.mark.peers


def square(colour):
    image = Image.new("RGB", (96, 96), "white")
    image.paste(colour, (24, 24, 72, 72))
    return image


def signing(stream):
    """Writes each reply's log-probability into its reasoning.

    So small a judge gives every edit 0, often in the same words, which would hide a mix-up.
    """

    async def signed(request):
        request = replace(request, sampling=replace(request.sampling, logprobs=0))
        reply = fold([chunk async for chunk in stream(request)])
        total = sum(token.logprob for token in reply.logprobs)
        text = re.sub(r'"reasoning"\s*:\s*"', rf"\g<0>{total} ", reply.text, count=1)
        yield replace(reply, text=text)

    return signed


async def test_every_reply_is_read_and_threads_change_no_score(stage, serve):
    options = {"processor_kwargs": {"do_image_splitting": False}}
    fleet = await stage.fleet("HuggingFaceTB/SmolVLM-256M-Instruct", engine_args=options)
    fleet.stream = signing(fleet.stream)
    judge = EditJudge(fleet, quality_sees="both", max_tokens=96)
    server = await serve(judge)
    source, edits = square("red"), [square("blue"), square("green")] * 2
    instructions = ["Make the square blue."] * 2 + ["Turn the red box into a green one."] * 2
    body = editscore_body([[source]] * 4, edits, [{"instruction": text} for text in instructions])
    async with stage.http.post(server.url, data=body, timeout=None) as response:
        reply = pickle.loads(await response.read())
    print(judge.counts, reply["rewards"], *reply["reasoning"], sep="\n", flush=True)
    assert not any("error" in meta for meta in reply["meta_data"])

    def score_on(threads, copies):
        pairs = [[source, edit] for edit in edits]
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(judge.score, pairs * copies, instructions * copies))

    one, sixteen = await asyncio.to_thread(score_on, 1, 1), await asyncio.to_thread(score_on, 16, 4)
    assert sixteen == one * 4 and [score.value for score in one] == reply["rewards"]
    assert len({score.details["editing_reasoning"] for score in one}) == 4
    for score, reasoning in zip(one, reply["reasoning"], strict=True):
        assert all(
            score.details[f"{call}_reasoning"] in reasoning for call in ("editing", "quality")
        )
