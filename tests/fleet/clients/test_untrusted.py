"""Whatever a server sends fails at most its own sample, and never passes for an answer."""

import asyncio
import json

import msgspec
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast import AbreastError, Chunk, ReplicaError, RequestError, UsageError
from abreast.model import complete, fold
from abreast.wire import native
from abreast.wire.openai_client import ReplyReader
from tests.fakes.command import abreast
from tests.fakes.engine import event, piece, prompt_of, refusal, send_stream
from tests.fakes.model import FakeModel
from tests.fakes.serving import ask, chat
from tests.fleet.clients.scripts import answering


def whole(usage=None, **choice):
    choice = {"message": {"content": "4"}, "finish_reason": "stop"} | choice
    return {"choices": [choice], "usage": usage}


async def engine_with(stage, respond, **options):
    """An engine that answers the prompt "bad" with `respond(http)`, and others properly."""

    async def script(http, body):
        return await respond(http) if prompt_of(body) == "bad" else None

    return await stage.engine(script=script, **options)


async def failure_of_one(fleet, **sampling):
    with pytest.raises(AbreastError) as caught:
        await fleet.agenerate(["bad", "good"], **sampling)
    assert caught.value.replies[1].text.startswith("good")
    return str(caught.value)


@pytest.mark.parametrize("count", [9, 9.0, "9"])
async def test_a_count_in_another_spelling_is_read(stage, count):
    fleet, _ = await answering(stage, "any", web.json_response(whole({"prompt_tokens": count})))
    tokens = (await complete(fleet, ask("a"))).prompt_tokens
    assert (tokens, type(tokens)) == (9, int)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (whole({"prompt_tokens": "many"}), "usage.prompt_tokens"),
        (whole({"completion_tokens": -1}), "usage.completion_tokens"),
        (whole(message={"content": 4}), "message.content"),
        (whole(token_ids=["a"]), "token_ids"),
        (whole(logprobs={"content": [{"token": "4", "logprob": None}]}), "logprob"),
        (whole(logprobs={"content": [{"token": "4", "logprob": "nan"}]}), "logprob"),
        ({"choices": [whole()["choices"][0]] * 2}, "choices"),
        ({"choices": [{"finish_reason": "stop"}]}, "no message"),
        ({"choices": []}, "without a finish reason"),
        ([], "not in OpenAI's format"),
        (whole({"completion_tokens": 30}, message={"content": None}), "no content"),
        (whole(finish_reason="tool_calls"), "holds no call"),
        (whole(message={"content": None, "refusal": "Not that."}), "declined to answer: Not that"),
    ],
)
async def test_a_malformed_reply_fails_its_sample(stage, body, message):
    async def respond(_):
        return web.json_response(body)

    assert message in await failure_of_one(await stage.attach(await engine_with(stage, respond)))


@pytest.mark.parametrize(
    ("second", "third", "message"),
    [
        (piece(finish="stop"), piece("6"), "goes on after its finish reason"),
        ({"choices": [{"index": 1, "text": "7"}]}, piece(finish="stop"), "two choices"),
    ],
)
async def test_a_stream_that_is_not_one_reply_fails_its_sample(stage, second, third, message):
    async def respond(http):
        return await send_stream(http, map(event, (piece("5"), second, third)))

    assert message in await failure_of_one(await stage.attach(await engine_with(stage, respond)))


@pytest.mark.parametrize(
    "body",
    [
        whole(message={"content": ""}),
        whole({"completion_tokens": 1}, message={"content": None}),
        whole(message={"content": None}, finish_reason="length"),
    ],
)
async def test_an_empty_answer_is_still_an_answer(stage, body):
    fleet, _ = await answering(stage, "any", web.json_response(body))
    assert (await complete(fleet, ask("a"))).text == ""


def endless(data, content_type="text/event-stream", status=200):
    async def respond(http):
        response = web.StreamResponse(status=status, headers={"Content-Type": content_type})
        await response.prepare(http)
        while True:
            await response.write(data * (1 + 4096 // len(data)))
            await asyncio.sleep(0)

    return respond


@pytest.mark.parametrize(
    "respond",
    [
        endless(event(piece("x"))),
        endless(event(piece(""))),
        endless(b": ping\n\n"),
        endless(b"data: no line ends"),
        endless(b"[", "application/json"),
    ],
    ids=["deltas", "empty deltas", "comments", "one line", "one body"],
)
async def test_a_reply_without_end_fails_once_directly_and_relayed(stage, respond):
    engine = await engine_with(stage, respond)
    fleet = await stage.attach(engine)
    assert "does not end" in await failure_of_one(fleet, max_tokens=4)
    assert engine.prompts().count("bad") == 1
    body = chat("bad", max_tokens=4, stream=True)
    _, relayed = await stage.call(await stage.serve(fleet), "/v1/chat/completions", body)
    assert "does not end" in str(relayed)


async def test_an_error_without_end_is_cut(stage):
    engine = await engine_with(stage, endless(b"no ", "text/plain", 400))
    assert "no no no" in await failure_of_one(await stage.attach(engine))


@pytest.mark.parametrize("chunk", [Chunk(), Chunk(text="x", token_ids=[1]), Chunk(text=5)])
async def test_a_builtin_server_is_not_trusted_either(stage, chunk):
    class Faulty(FakeModel):
        async def stream(self, request):
            while request.messages[0]["content"] == "bad":
                yield chunk
                await asyncio.sleep(0)
            async for one in super().stream(request):
                yield one

    fleet = await stage.attach(await stage.serve(Faulty(token_seconds=0.01)))
    message = await failure_of_one(fleet, max_tokens=4)
    assert ("malformed chunk" if chunk.text == 5 else "does not end") in message


def test_a_malformed_frame_spares_the_others_in_its_message():
    message = msgspec.msgpack.encode([[1, {"text": 5}], [2, {"text": "fine"}]])
    bad, good = native.read_replies(message)
    assert (bad.stream, bad.chunk, good.chunk.text) == (1, None, "fine")


async def test_what_a_server_says_of_itself_is_typed(stage):
    async def attach(slots):
        pages = {"/props": {"total_slots": slots}, "/tokenize": {"tokens": ["a"]}}
        return await stage.attach(await stage.engine("llamacpp", pages=pages))

    assert (await (await attach("4")).info()).slots == 4
    with pytest.raises(UsageError, match="describes itself in an unknown way"):
        await attach([4])
    fleet = await attach(-1)
    assert (await complete(fleet, ask("a"))).text == "a|0"
    with pytest.raises(RequestError, match="cannot tokenize"):
        await fleet.tokenize(ask("a"))


FIELDS = """choices message delta content reasoning text finish_reason usage prompt_tokens error
    token_ids logprobs tokens token_logprobs top_logprobs prompt_logprobs prompt_token_ids"""
LEAVES = st.sampled_from([None, True, -1, 7, 0.5, 1e30, "", "stop", "9", [], {}])
KEYS = st.sampled_from(FIELDS.split())
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=6
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(KEYS, VALUES)
def test_any_value_gives_a_well_typed_chunk_or_one_of_our_errors(field, value):
    for body in (whole(**{field: value}), whole() | {field: value}, whole(logprobs={field: value})):
        try:
            reply = fold([ReplyReader().read(json.dumps(body).encode())])
        except (ReplicaError, RequestError):
            continue
        assert msgspec.json.decode(msgspec.json.encode(reply), type=Chunk) == reply


@pytest.mark.parametrize("key", ["sesame", 'sk-a/long"key+0123456789'])
async def test_a_key_that_a_server_echoes_is_written_nowhere(stage, tmp_path, caplog, key):
    async def echo(http, body):
        sent = http.headers["Authorization"]
        split = [piece(sent[:15]), piece(sent[15:], "stop")]
        match prompt_of(body):
            case "401":
                return refusal(401, f"{'.' * 580} wrong key {sent}")
            case "500":
                return web.Response(status=500, reason=sent)
            case "malformed":
                return web.json_response({"choices": sent})
            case "event":
                return await send_stream(http, [event({"error": {"message": sent}})])
            case "text" if len(key) > 12:
                return await send_stream(http, map(event, split))

    engine = await stage.engine(script=echo, key=key)
    data, out = tmp_path / "rows.jsonl", tmp_path / "run"
    prompts = ["401", "500", "malformed", "event", "text"]
    data.write_text("\n".join(json.dumps({"prompt": prompt, "answer": "4"}) for prompt in prompts))
    ended = await abreast(
        "eval",
        "fake",
        data,
        "--url",
        engine.url,
        "--url-key",
        key,
        "--out",
        out,
        "--grader",
        "exact",
    )
    files = [path.read_text() for path in out.iterdir() if path.is_file()]
    written = "".join([*files, ended.out, ended.err, caplog.text])
    assert "wrong key Bearer *" in written
    assert key[:6] not in written
    assert key[-6:] not in written
