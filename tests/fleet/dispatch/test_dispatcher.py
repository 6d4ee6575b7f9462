"""Which replica gets a request, and when."""

import asyncio
from itertools import pairwise

import pytest

from abreast import ReplicaError, Request
from abreast.model import complete
from tests.fakes.engine import refusal
from tests.fakes.model import FakeModel
from tests.fakes.serving import ask, until


def with_slots(stage, slots, **options):
    return stage.engine("llamacpp", pages={"/props": {"total_slots": slots}}, **options)


async def test_a_request_waits_in_the_queue_until_a_replica_has_room(stage):
    held, free = await with_slots(stage, 2), await with_slots(stage, 3)
    fleet = await stage.attach(held, free)
    held.wedged = True
    replies = asyncio.create_task(fleet.agenerate([f"20 {i}" for i in range(30)]))
    await until(lambda: fleet.workers()[1].done == 28)
    held.wedged = False
    await replies
    assert (len(held.bodies), held.most_running, free.most_running) == (2, 2, 3)


async def test_room_when_a_server_reports_none(stage):
    engines = [await stage.engine() for _ in range(2)]
    assert (await (await stage.attach(*engines)).info()).slots == 256
    fleet = await stage.attach(*engines, concurrency=5)
    for engine in engines:
        engine.wedged = True
    replies = asyncio.create_task(fleet.agenerate([f"p{i}" for i in range(9)]))
    await until(lambda: sum(engine.running for engine in engines) == 5)
    assert (await fleet.counters())["queued"] == 4
    for engine in engines:
        engine.wedged = False
    assert len(await replies) == 9


@pytest.mark.parametrize("status", [429, 503])
async def test_busy_means_back_off(stage, status):
    async def three_at_most(_, body):
        return refusal(status, "full") if engine.running > 3 else None

    engine = await stage.engine(script=three_at_most)
    fleet = await stage.attach(engine)
    replies = await fleet.agenerate([f"20 {i}" for i in range(60)])
    assert [reply.text.split("|")[0] for reply in replies] == [f"20 {i}" for i in range(60)]
    assert len(engine.bodies) < 180
    assert fleet.workers()[0].restarts == 0


async def test_a_server_that_is_always_busy_ends_in_an_error(stage):
    async def busy(*_):
        return refusal(429, "over quota")

    fleet = await stage.attach(await stage.engine(script=busy), stall_timeout=2)
    with pytest.raises(ReplicaError, match=r"too busy .* over quota"):
        await fleet.agenerate(["a"])


async def test_a_prefix_or_an_image_goes_back_to_its_replica(stage):
    models = [FakeModel(lambda _: "ok") for _ in range(3)]
    fleet = await stage.attach(*[await stage.serve(model) for model in models])

    def about(image, text):
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        return Request(messages=[turn], images=(image,))

    async def replicas(requests):
        return {(await complete(fleet, request)).replica for request in requests}

    homes = [await replicas(ask(letter * 600 + str(i)) for i in range(5)) for letter in "abc"]
    assert sorted(map(list, homes)) == [[0], [1], [2]]
    assert len(await replicas(about(b"picture", f"question {i}") for i in range(5))) == 1
    assert len(await replicas(about(bytes([i]), "question") for i in range(30))) == 3


async def converse(fleet, name, turns):
    """The replica of each turn."""
    messages, replicas = [], []
    for turn in range(turns):
        messages = [*messages, {"role": "user", "content": f"{name} {turn}"}]
        reply = await complete(fleet, Request(messages=messages))
        messages, replicas = [*messages, reply.message()], [*replicas, reply.replica]
    return replicas


async def test_a_conversation_stays_on_its_replica_in_a_busy_fleet(stage):
    models = [FakeModel(slots=2, chunk_tokens=99, delay=lambda _: 0.002) for _ in range(3)]
    fleet = await stage.attach(*[await stage.serve(model) for model in models])
    conversations = await asyncio.gather(*(converse(fleet, name, 8) for name in range(12)))
    moves = sum(a != b for replicas in conversations for a, b in pairwise(replicas))
    assert moves <= 12 * 7 // 4  # by chance, two turns in three would move


async def test_a_conversation_leaves_a_full_replica_for_an_idle_one(stage):
    engines = [await with_slots(stage, 1), await with_slots(stage, 1)]
    fleet = await stage.attach(*engines)
    first = await complete(fleet, request := ask("a"))
    engines[first.replica].wedged = True
    turns = [*request.messages, first.message(), {"role": "user", "content": "b"}]
    stuck = asyncio.create_task(complete(fleet, Request(messages=turns)))
    await until(lambda: engines[first.replica].running)
    assert (await complete(fleet, Request(messages=turns))).replica != first.replica
    engines[first.replica].wedged = False
    await stuck


async def test_a_shared_prefix_does_not_leave_replicas_idle(stage):
    engines = [await stage.engine() for _ in range(2)]
    fleet = await stage.attach(*engines)
    await fleet.agenerate([f"{'system ' * 100}{i}" for i in range(100)])
    assert min(len(engine.bodies) for engine in engines) >= 40
