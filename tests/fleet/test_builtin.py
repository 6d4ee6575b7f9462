"""Real builtin replicas, with a tiny random model."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from abreast import Fleet, UsageError, blocking
from abreast.model import complete, fold
from abreast.wire.content import data_url
from tests.engine.tiny import picture, save_model
from tests.fakes.serving import ask, chat, engine_process


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = save_model("smolvlm", tmp_path_factory.mktemp("model"))
    with Fleet(folder, replicas=2, engine_args={"cache_tokens": 1 << 16}) as fleet:
        yield fleet


def varied(number, tokens=24):
    """Requests that differ in prompt and in sampling."""
    return ask(
        f"question {number}",
        chunk_seconds=0,
        temperature=number % 4 / 2,
        top_p=1 - number % 3 / 10,
        top_k=number % 5 * 10,
        repetition_penalty=1 + number % 2 / 5,
        seed=number,
        max_tokens=tokens + number,
        ignore_eos=True,
        logprobs=1,
    )


def essence(reply):
    return reply.text, reply.token_ids, reply.logprobs, reply.completion_tokens


@pytest.fixture(scope="module")
def alone(fleet):
    return [essence(*fleet.generate([varied(number)])) for number in range(32)]


@pytest.mark.parametrize("callers", ["threads", "streams"])
async def test_32_callers_get_their_own_answers_from_shared_batches(fleet, alone, callers):
    together = threading.Barrier(32)

    def call(number):
        together.wait()
        return fleet.generate([varied(number)])[0]

    before = await fleet.counters()
    if callers == "threads":
        with ThreadPoolExecutor(32) as threads:
            replies = list(threads.map(call, range(32)))
    else:
        replies = await asyncio.gather(*(complete(fleet, varied(number)) for number in range(32)))
    after = await fleet.counters()
    assert list(map(essence, replies)) == alone
    assert len({text for text, *_ in alone}) == 32
    # One at a time, every token would take a step.
    assert after["steps"] - before["steps"] < sum(reply.completion_tokens for reply in replies) / 3
    assert after["largest_batch"] >= 8


async def test_the_gateway_serves_images_and_echoes_token_ids(stage, fleet):
    gateway = await stage.serve(fleet)
    parts = [{"type": "image_url", "image_url": {"url": data_url(picture(1))}}]
    body = chat(parts, temperature=0, max_tokens=5, ignore_eos=True, return_token_ids=True)
    _, reply = await stage.call(gateway, "/v1/chat/completions", body)
    [direct] = await fleet.agenerate([body["messages"]], max_tokens=5, ignore_eos=True)
    assert reply["choices"][0]["token_ids"] == direct.token_ids
    _, tokenized = await stage.call(gateway, "/tokenize", {"prompt": "a b"})
    body = {"prompt": tokenized["tokens"], "max_tokens": 0, "echo": True, "logprobs": 0}
    [choice] = (await stage.call(gateway, "/v1/completions", body))[1]["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("a b", ["a", " ", "b"])


async def test_killing_a_replica_changes_no_token(fleet):
    requests = [varied(number, 300) for number in range(8)]
    undisturbed = await fleet.agenerate(requests)
    victim = engine_process(fleet.workers()[1])
    killed = []

    async def read(request):
        chunks = []
        async for chunk in fleet.stream(request):
            chunks.append(chunk)
            if len(chunks) >= 10 and chunk.replica == 1 and not killed:
                killed.append(victim.kill())
        return chunks

    streams = await asyncio.gather(*map(read, requests))
    assert [essence(fold(chunks)) for chunks in streams] == list(map(essence, undisturbed))
    assert any((chunks[0].replica, chunks[-1].replica) == (1, 0) for chunks in streams)
    assert (await fleet.counters())["retries"] >= 1


def test_a_model_that_cannot_be_loaded_is_reported_with_the_log(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UsageError, match=f"(?s)did not start.*end of its log.*{tmp_path}"):
        blocking.run(Fleet(str(tmp_path), replicas=1).info())
