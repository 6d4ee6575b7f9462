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
    judge = EditJudge(fleet, quality_sees="both")
    server = await serve(judge)
    source, edits = square("red"), [square("blue"), square("green")] * 8
    instructions = [f"Make the square {name}." for name in ("blue", "green", "big", "round")]
    instructions = [text for text in instructions for _ in range(4)]
    body = editscore_body([[source]] * 16, edits, [{"instruction": text} for text in instructions])
    async with stage.http.post(server.url, data=body, timeout=None) as response:
        reply = pickle.loads(await response.read())
    assert not any("error" in meta for meta in reply["meta_data"])
    assert judge.counts["read"] == 32
    print(judge.counts)

    def score_on(threads):
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(judge.score, [[source, edit] for edit in edits], instructions))

    one, sixteen = [await asyncio.to_thread(score_on, threads) for threads in (1, 16)]
    assert one == sixteen and [score.value for score in one] == reply["rewards"]
    print(reply["rewards"], *{score.reason for score in one}, sep="\n")
