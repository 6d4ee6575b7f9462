"""What each outside engine is sent, and how its replies are read. SGLang's follow its source."""

import io
import json

import pytest
from aiohttp import web
from PIL import Image

from abreast import Request, RequestError, Sampling
from abreast.model import complete
from abreast.wire.content import read_data_url
from tests.fakes.engine import refusal
from tests.fakes.serving import FAKE_VLLM, ask, chat
from tests.fleet.clients.scripts import answering, captured


@pytest.mark.parametrize(
    ("owner", "neutral"),
    [
        ("vllm", {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "return_token_ids": True}),
        ("sglang", {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "return_token_ids": False}),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "reasoning_format": "none"}),
        ("someone", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("openai", {}),
    ],
)
async def test_no_sampling_field_is_left_to_the_engine(stage, owner, neutral):
    fleet, engine = await answering(stage, owner)
    await complete(fleet, ask("a", temperature=1, seed=9))
    common = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert engine.bodies[0].items() >= (common | neutral | {"seed": 9, "max_tokens": 4096}).items()
    assert ("top_k" in engine.bodies[0]) == bool(neutral)


@pytest.mark.parametrize(
    ("owner", "field"),
    [("llamacpp", "min_tokens"), ("sglang", "prompt_logprobs"), ("openai", "top_k")],
)
async def test_what_an_engine_would_ignore_is_refused(stage, owner, field):
    fleet, engine = await answering(stage, owner)
    with pytest.raises(RequestError, match=f"{owner} does not support {field}"):
        await complete(fleet, ask("a", **{field: 1}))
    assert engine.bodies == []


async def test_images_are_normalized_and_absent_ones_leave_no_trace(stage):
    file = io.BytesIO()
    Image.new("RGBA", (4, 4)).save(file, "PNG")
    fleet, engine = await answering(stage, "vllm")
    await complete(fleet, Request(**chat([{"type": "image"}]), images=(file.getvalue(),)))
    [part] = engine.bodies[0]["messages"][0]["content"]
    assert Image.open(io.BytesIO(read_data_url(part["image_url"]["url"]))).getcolors() == [
        (16, (255, 255, 255))
    ]
    await complete(fleet, ask("a"))
    assert "image" not in json.dumps(engine.bodies[1])
    with pytest.raises(RequestError, match=r"0 image parts, for 1 image$"):
        await complete(fleet, Request(**chat("a"), images=(file.getvalue(),)))


@pytest.mark.parametrize(
    ("name", "text", "token_ids"),
    [
        ("vllm_chat_stream", "2 + 3 is a", []),
        ("vllm_chat_return_token_ids", "2 + 3", [34, 1232, 216, 35]),
        ("vllm_completions_return_token_ids", " Paris. Paris is", [7042, 30, 7042, 314]),
        ("llama_chat_stream", "2 + 3 is a", []),
    ],
)
async def test_real_replies_are_read(stage, name, text, token_ids):
    fleet, _ = await answering(stage, "any", captured(name))
    reply = await complete(fleet, ask("a"))
    assert (reply.text, reply.token_ids, reply.finish_reason) == (text, token_ids, "length")
    assert reply.completion_tokens == (len(token_ids) or 6)


@pytest.mark.parametrize("name", ["vllm_chat_logprobs", "llama_chat_logprobs"])
async def test_real_logprobs_are_read(stage, name):
    fleet, _ = await answering(stage, "any", captured(name))
    first, *_ = (await complete(fleet, ask("a", logprobs=2))).logprobs
    assert (first.token, [top.token for top in first.top]) == ("2", ["2", "Two"])
    assert first.logprob == pytest.approx(-1.1, abs=0.2)


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        ("vllm", "vllm_error_over_length", "maximum context length is 2048"),
        ("llamacpp", "llama_error_over_length", r"2131 tokens.*512 tokens"),
        ("llamacpp", "llama_error_image_to_text_model", "image input is not supported"),
    ],
)
async def test_real_refusals_are_not_retried(stage, owner, name, message):
    fleet, engine = await answering(stage, owner, captured(name))
    with pytest.raises(RequestError, match=message):
        await complete(fleet, ask("a"))
    assert len(engine.bodies) == 1


async def test_a_budget_that_does_not_fit_is_reduced_once_and_recorded(stage):
    def sglang_refusal():
        message = (
            "Requested token count exceeds the model's maximum context length of 64 tokens. You "
            "requested a total of 5020 tokens: 20 tokens from the input messages and 5000 tokens "
            "for the completion."
        )
        return web.json_response({"object": "error", "message": message, "code": 400}, status=400)

    tokens = {"/tokenize": {"tokens": [1] * 20}}
    for response, pages, room in [
        (captured("vllm_max_tokens_over_context"), tokens, 2028),
        (sglang_refusal(), {}, 44),
    ]:
        fleet, engine = await answering(stage, "any", response, pages=pages)
        assert (await complete(fleet, ask("a", max_tokens=5000))).reduced_max_tokens == room
        assert [body["max_tokens"] for body in engine.bodies] == [5000, room]

    fleet, engine = await answering(stage, "any", sglang_refusal(), refusal(400, "still no"))
    with pytest.raises(RequestError, match="still no"):
        await complete(fleet, ask("a", max_tokens=5000))


async def test_a_budget_that_is_left_to_the_server_is_recorded(stage):
    too_large = refusal(400, "max_tokens is too large: the maximum context length is 64 tokens")
    choice = {"message": {"content": "4"}, "finish_reason": "stop"}
    reply = web.json_response({"choices": [choice], "usage": {"prompt_tokens": 20}})
    fleet, engine = await answering(stage, "any", too_large, reply)
    assert (await complete(fleet, ask("a"))).reduced_max_tokens == 44
    assert engine.bodies[1]["max_tokens"] is None


@pytest.mark.parametrize(("content", "text"), [("12", "<think>hm</think>12"), (None, "<think>hm")])
async def test_sglang_replies(stage, content, text):
    message = {"content": content, "reasoning_content": "hm"}
    choice = {"message": message, "finish_reason": "length", "response_token_ids": [5, 6]}
    pages = {
        "/get_server_info": {"max_running_requests": 48, "version": "1.0.1"},
        "/metrics": lambda: 'sglang:realtime_tokens_total{mode="decode"} 12.0',
    }
    response = web.json_response({"choices": [choice]})
    fleet, engine = await answering(stage, "sglang", response, pages=pages, max_model_len=64)
    reply = await complete(fleet, Request(**chat("a"), sampling=Sampling(choice=("a.", "b"))))
    assert (reply.text, reply.token_ids) == (text, [5, 6])
    [body] = engine.bodies
    assert (body["return_token_ids"], body.get("stream"), body["regex"]) == (True, None, r"a\.|b")
    assert body["chat_template_kwargs"] == {"spaces_between_special_tokens": False}
    info = await fleet.info()
    assert (info.slots, info.context, info.versions) == (48, 64, {"sglang": "1.0.1"})


async def test_sglang_requests_name_the_adapter(stage):
    settings = FAKE_VLLM | {"engine": "sglang", "lora": "folder"}
    fleet = await stage.fleet("m", **settings)
    await fleet.agenerate(["run"])
    await stage.call(await stage.serve(fleet), "/v1/chat/completions", chat("client"))
    _, bodies = await stage.call(fleet.workers()[0], "/bodies")
    assert [body["lora_path"] for body in bodies] == ["adapter"] * 2


@pytest.mark.parametrize(
    ("version", "model", "warns"),
    [
        ("0.20.0", "Qwen/Qwen3-VL-2B-Instruct", True),
        ("0.22.1+cu130", "Qwen/Qwen3-VL-2B-Instruct", True),
        ("0.19.1", "Qwen/Qwen3-VL-2B-Instruct", False),
        ("0.23.0", "Qwen/Qwen3-VL-2B-Instruct", False),
        ("0.21.0", "Qwen/Qwen3-8B", False),
    ],
)
async def test_vllm_versions_that_lose_image_features_get_a_warning(stage, version, model, warns):
    fleet, _ = await answering(stage, "vllm", name=model, pages={"/version": {"version": version}})
    info = await fleet.info()
    assert (any("eager" in note for note in info.notes), info.versions) == (
        warns,
        {"vllm": version},
    )
