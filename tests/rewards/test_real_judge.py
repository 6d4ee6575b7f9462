"""SmolVLM-256M as the judge, behind the pickle route."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from abreast import EditJudge
from tests.fakes.judge import editscore_body

pytestmark = pytest.mark.peers


def square(colour):
    image = Image.new("RGB", (96, 96), "white")
    image.paste(colour, (24, 24, 72, 72))
    return image


async def test_every_reply_is_read_and_threads_change_no_score(stage, serve):
    options = {"processor_kwargs": {"do_image_splitting": False}}
    fleet = await stage.fleet("HuggingFaceTB/SmolVLM-256M-Instruct", engine_args=options)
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
    assert len(set(reply["reasoning"])) > 1, "equal replies would hide a mix-up"
