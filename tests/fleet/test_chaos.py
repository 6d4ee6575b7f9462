"""2,000 requests through the gateway, while its replicas are killed, frozen and cut."""

import asyncio
import contextlib
import json
import random
import signal

import psutil
import pytest

from tests.fakes.serving import FAKE_BUILTIN, FAKE_VLLM, chat, engine_process, until

REQUESTS, CLIENTS, FAULTS = 2000, 32, 12


async def exchange(stage, gateway, number, streams):
    """The text that one client gets, and whether an error event followed it."""
    body = chat(f"10 request {number} of many 雪 words", seed=number, stream=streams)
    status, reply = await stage.call(gateway, "/v1/chat/completions", body)
    assert status == 200, reply
    if not streams:
        return reply["choices"][0]["message"]["content"], False
    *events, done = (line.removeprefix("data: ") for line in reply.split("\n\n") if line)
    events = [json.loads(event) for event in events]
    failed = "error" in events[-1]
    choices = [event["choices"][0] for event in events[: -1 if failed else None]]
    assert done == "[DONE]"
    assert failed or [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == [
        "stop"
    ]
    return "".join(choice["delta"]["content"] for choice in choices), failed


async def torment(fleet, chance, answers):
    faults = [signal.SIGKILL, signal.SIGSTOP, signal.SIGUSR1] * (FAULTS // 3)
    chance.shuffle(faults)
    for step, fault in enumerate(faults, 1):
        due = step * REQUESTS // (FAULTS + 2)
        await until(lambda due=due: len(answers) >= due, 300)
        working = [w for w in fleet.workers() if w.state == "ready" and w.running]
        with contextlib.suppress(IndexError, psutil.Error):
            engine_process(chance.choice(working)).send_signal(fault)


@pytest.mark.parametrize("launch", [FAKE_BUILTIN, FAKE_VLLM], ids=["builtin", "vllm"])
async def test_no_reply_is_lost_repeated_or_misplaced(stage, launch):
    fleet = await stage.fleet("model", replicas=4, stall_timeout=2, **launch)
    gateway = await stage.serve(fleet)
    chance = random.Random(20)
    work = iter([(number, chance.random() < 0.5) for number in range(REQUESTS)])
    answers = {}

    async def client():
        for number, streams in work:
            answers[number] = await exchange(stage, gateway, number, streams)

    await asyncio.gather(torment(fleet, chance, answers), *(client() for _ in range(CLIENTS)))

    assert len(answers) == REQUESTS
    for number, (text, failed) in answers.items():
        whole = f"10 request {number} of many 雪 words|{number}"
        assert text == whole or (failed and text and whole.startswith(text))
    failures = sum(failed for _, failed in answers.values())
    # Builtin replicas continue a stream. Others must end one that the client has begun to read.
    assert failures <= (0 if launch is FAKE_BUILTIN else FAULTS * CLIENTS)
    counters = await fleet.counters()
    assert counters["retries"] >= FAULTS
    await until(lambda: sum(worker.restarts for worker in fleet.workers()) >= 4)
