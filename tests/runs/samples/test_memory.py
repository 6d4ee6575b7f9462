"""What a run holds in memory for the samples that are under way."""

import asyncio
import tracemalloc

import pytest

from abreast import Chunk, aevaluate
from abreast.fleet.dispatch.history import History
from abreast.fleet.state.request import RequestState
from tests.fakes.model import FakeModel
from tests.fakes.serving import stage  # noqa: F401


class Streamer(FakeModel):
    def __init__(self, pieces, before_end=lambda: None):
        super().__init__(context=1 << 20)
        self.pieces, self.before_end = pieces, before_end

    async def stream(self, request):
        for piece in self.pieces:
            yield Chunk(text="x", token_ids=list(piece))
        await asyncio.sleep(0.2)
        self.before_end()
        yield Chunk(token_ids=[7], finish_reason="stop")


async def test_a_token_of_an_unfinished_reply_takes_a_few_bytes(stage, tmp_path):  # noqa: F811
    held, pieces = [], [range(start, start + 1000) for start in range(1000, 101_000, 1000)]
    model = Streamer(pieces, lambda: held.append(tracemalloc.get_traced_memory()[0]))
    fleet = await stage.attach(await stage.serve(model))
    tracemalloc.start()
    try:
        run = await aevaluate(
            fleet, [{"prompt": "q"}], grader=False, out=tmp_path, max_tokens=10**6
        )
    finally:
        tracemalloc.stop()
    assert next(run.results()).token_ids == [*range(1000, 101_000), 7]
    assert held[0] < 25 * 100_000  # as lists, they take 48 bytes


@pytest.mark.parametrize("token", [-1, 2**40])
async def test_an_impossible_token_id_fails_its_sample(tmp_path, token):
    run = await aevaluate(Streamer([[token]]), [{"prompt": "q"}], grader=False, out=tmp_path)
    assert "token id" in next(run.results()).error


async def test_few_single_samples_wait_for_a_large_fleets_slots(tmp_path):
    model = FakeModel(slots=400, delay=lambda _: 0.3, chunk_tokens=100)
    await aevaluate(model, [{"prompt": "q"}] * 900, grader=False, out=tmp_path)
    assert 400 < model.largest_batch < 600


async def test_the_template_is_asked_about_before_the_model_is_busy(tmp_path):
    class Watched(FakeModel):
        async def tokenize(self, request):
            if "Hello" in str(request.messages):
                running.append(self.running)
            return await super().tokenize(request)

    running = []
    await aevaluate(Watched(token_seconds=0.01), [{"prompt": "q" * n} for n in range(1, 9)],
                    grader=False, out=tmp_path)  # fmt: skip
    assert running == [0]


def test_the_history_of_prompts_keeps_the_recent_and_does_not_grow():
    history, replica = History([]), object()
    for key in range(100_000):
        history.add(RequestState(key), replica)
    kept = [key for key in range(100_000) if history.get(key) is replica]
    assert 2**14 <= len(kept) <= 2**15 and kept == list(range(kept[0], 100_000))
