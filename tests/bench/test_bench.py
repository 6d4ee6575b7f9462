import asyncio
import io
import json
import math
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from abreast import Chunk
from abreast.bench.figures import FigureOptions, figures
from abreast.bench.load_generator import Schedule, TimedRequest
from abreast.wire.content import split_images
from tests.data.reading import png
from tests.fakes.command import abreast
from tests.fakes.engine import event, piece, prompt_of, refusal, send_stream
from tests.fakes.model import FakeModel
from tests.fakes.serving import FAKE_BUILTIN

SMALL = ("--num-prompts", 10, "--input-len", 20, "--output-len", 8)


def words(count=None, **usage):
    """A script that streams a word for each token. None in `usage` leaves it out altogether."""

    async def script(http, body):
        tokens = body["max_tokens"] if count is None else count
        counts = {"prompt_tokens": len(prompt_of(body).split()), "completion_tokens": tokens}
        events = [piece(), *[piece("word ")] * tokens, piece(finish="length")]
        events += [] if None in usage.values() else [{"choices": [], "usage": counts | usage}]
        return await send_stream(http, map(event, [*events, "[DONE]"]))

    return script


async def bench(server, *flags):
    return await abreast("bench", "--url", server.url, "--json", *SMALL, *flags)


def test_figures_follow_their_definitions():
    reply = Chunk(prompt_tokens=10, completion_tokens=5, cached_tokens=4)
    quick = TimedRequest(0, 0, [0.1, 0.2, 0.5], 0.5, reply)
    slow = TimedRequest(0, 1, [1.3, 2.1], 2.1, reply)
    broken = TimedRequest(0, 0, [0.001], 0.001, reply, "it broke")
    result = figures([quick, slow, broken], 4, {}, FigureOptions(goodput={"ttft": 200}))
    expected = {
        "completed": 2,
        "failed": 1,
        "request_throughput": 0.5,
        "request_goodput": 0.25,
        "output_throughput": 2.5,
        "input_throughput": 5,
        "uncached_input_throughput": 3,
        "tokens_per_second": 7.5,
        "total_num_tokens": 30,
        "mean_ttft_ms": 200,
        "p90_ttft_ms": 280,
        "mean_tpot_ms": 150,
        "median_itl_ms": 300,
        "mean_e2el_ms": 800,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("burstiness", [0.2, 1, math.inf])
def test_arrivals_keep_the_rate(burstiness):
    times = Schedule(rate=50, burstiness=burstiness).arrivals(100, random.Random(0))
    assert times == sorted(times)
    assert times[-1] == pytest.approx(2)


async def test_the_warm_up_is_left_out_and_tokens_are_those_that_came(stage):
    server = await stage.engine(script=words(3))
    ended = await bench(server, "--num-warmups", 4)
    result = ended.json
    assert (ended.status, result["completed"], len(set(server.prompts()))) == (0, 10, 14)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (200, 30)
    assert "30 output tokens came, of 80 asked for." in result["notes"]
    assert all(body["ignore_eos"] and body["stream"] for body in server.bodies)


@pytest.mark.parametrize("ending", [[{"error": {"message": "out of memory"}}, "[DONE]"], []])
async def test_broken_streams_are_failures_and_are_not_retried(stage, ending):
    async def script(http, body):
        if server.bodies.index(body) < 3:
            return await send_stream(http, map(event, [piece("a"), piece("b"), *ending]))
        return await words()(http, body)

    server = await stage.engine(script=script)
    ended = await bench(server, "--num-warmups", 0)
    counts = [ended.json[key] for key in ("completed", "failed", "total_output_tokens")]
    assert (ended.status, counts, len(server.bodies)) == (1, [7, 3, 56], 10)


async def refuses(http, body):
    return refusal(500, "no\x1b[2J")


async def hangs(http, body):
    await asyncio.sleep(600)


@pytest.mark.parametrize("script", [refuses, hangs, words(0, completion_tokens=8)])
async def test_a_run_that_generated_nothing_has_no_rate(stage, script):
    server = await stage.engine(script=script)
    flags = ("--stall-timeout", 0.2, "--num-warmups", 0, "--output-json", "out.json")
    ended = await abreast("bench", "--url", server.url, *SMALL, *flags)
    assert ended.status == 1
    assert "Nothing was generated" in ended.out
    assert "/s" not in ended.out and "\x1b" not in ended.out
    result = json.loads(Path("out.json").read_text())
    assert result["failed"] == 10
    assert not [key for key in result if "throughput" in key or "per_second" in key]


async def test_a_stalled_server_is_waited_for_once(stage):
    server = await stage.engine(script=hangs)
    flags = ("--stall-timeout", 0.2, "--max-concurrency", "1,2")
    assert [run["failed"] for run in (await bench(server, *flags)).json["runs"]] == [10, 10]
    assert len(server.bodies) <= 1


async def test_a_server_without_counts_or_with_false_ones_is_named(stage):
    silent = (await bench(await stage.engine(script=words(usage=None)))).json
    assert (silent["total_output_tokens"], silent["total_token_throughput"]) == (80, None)
    assert any("does not count output tokens" in note for note in silent["notes"])
    boastful = (await bench(await stage.engine(script=words(completion_tokens=999)))).json
    assert any("claims more output tokens" in note for note in boastful["notes"])


async def test_cache_hits_are_shown_and_a_rerun_has_new_prompts(stage):
    server = await stage.engine(script=words(prompt_tokens_details={"cached_tokens": 15}))
    result = (await bench(server)).json
    assert result["uncached_input_throughput"] == pytest.approx(result["input_throughput"] / 4)
    assert any(note.startswith("75% of the input") for note in result["notes"])
    await bench(server)
    assert len(set(server.prompts())) == 22
    await bench(server, "--seed", result["seed"])
    assert len(set(server.prompts())) == 22


async def test_vllms_cache_hits_come_from_its_metrics(stage):
    def metrics():
        return f'vllm:prefix_cache_hits_total{{engine="0"}} {16.0 * len(server.bodies)}\n'

    server = await stage.engine("vllm", script=words(), pages={"/metrics": metrics})
    assert (await bench(server)).json["cached_input_tokens"] == 160


async def test_tokens_from_a_servers_drafts_are_named(stage):
    def metrics():
        return f"vllm:spec_decode_num_accepted_tokens_total {2.0 * len(server.bodies)}\n"

    server = await stage.engine("vllm", script=words(), pages={"/metrics": metrics})
    result = (await bench(server)).json
    assert result["accepted_draft_tokens"] == 20
    assert any(note.startswith("25% of the output tokens came from") for note in result["notes"])


async def test_random_images_really_go_out(stage):
    server = await stage.engine(script=words())
    result = (await bench(server, "--dataset-name", "random-mm", "--image-size", "40x24")).json
    images = [image for body in server.bodies[2:] for image in split_images(body["messages"])[1]]
    assert (result["total_images"], len(set(images))) == (10, 10)
    assert {Image.open(io.BytesIO(image)).size for image in images} == {(40, 24)}
    assert any("ignoring images" in note for note in result["notes"])  # it counts only words


async def test_sharegpt_and_data_files(stage):
    def talk(question, answer, **rest):
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        return {"conversations": turns, **rest}

    model = FakeModel(lambda request: "x" * 100)
    server = await stage.serve(model)
    Path("cat.png").write_bytes(png())
    talks = [talk("Hello there", "Hi, you"), talk("<image>What?", "A cat", image="cat.png")]
    talks += [talk("a" * 2000, "Too long"), {"conversations": []}]
    Path("talks.json").write_text(json.dumps(talks))
    flags = ("bench", "--url", server.url, "--json", "--num-prompts")
    shared = await abreast(*flags, 2, "--dataset-name", "sharegpt", "--dataset-path", "talks.json")
    assert (shared.json["total_output_tokens"], shared.json["total_images"]) == (12, 1)
    Path("rows.csv").write_text("question\nOne?\nTwo?\n")
    repeated = (await abreast(*flags, 5, "--data", "rows.csv")).json
    assert (repeated["completed"], repeated["repeated_prompts"]) == (5, 3)


async def test_a_sweep_holds_each_concurrency_and_draws_a_plot(stage):
    server = await stage.engine(name="<b>&", script=words())
    runs = (await bench(server, "--max-concurrency", "1,3")).json["runs"]
    assert [(run["max_concurrency"], run["repeated_prompts"]) for run in runs] == [(1, 0), (3, 0)]
    assert server.most_running <= 3
    plot = ElementTree.parse("sweep.svg")
    assert len(plot.findall(".//{*}circle")) == 10
    assert plot.find("{*}text").text == "<b>& on random"


async def test_a_sweeps_table_has_the_figures_that_were_asked_for(stage):
    server = await stage.engine(script=words())
    flags = ("--sweep", "1,3", "--goodput", "ttft:200", "--percentile-metrics", "e2el")
    table = (await abreast("bench", "--url", server.url, *SMALL, *flags)).out
    assert "good requests/s" in table and "latency" in table and "TTFT" not in table


async def test_vllms_serve_command_line(stage):
    server = await stage.engine(script=words())
    line = (
        f"bench serve --backend openai-chat --model fake --host 127.0.0.1 --port {server.port} "
        "--endpoint /v1/chat/completions --dataset-name random --random-input-len 9 "
        "--random-output-len 4 --num-prompts 6 --request-rate 30 --burstiness 2 --ignore-eos "
        "--goodput ttft:60000 tpot:60000 --metric-percentiles 50,99.9 --save-result "
        "--result-dir out --result-filename r.json --seed 0"
    )
    ended = await abreast(*line.split())
    result = json.loads(Path("out/r.json").read_text())
    assert (ended.status, ended.err, result["total_output_tokens"]) == (0, "", 24)
    assert result["request_goodput"] == result["request_throughput"] <= 30.5
    assert result["p50_itl_ms"] == pytest.approx(result["median_itl_ms"])
    assert "p99.9" in ended.out


async def test_vllms_throughput_command_line_on_a_launched_fleet():
    launch = ("--engine-command", FAKE_BUILTIN["engine_command"], "--replicas", 1)
    flags = ("--model", "fake", "--n", 2, "--async-engine", "--output-json", "r.json")
    assert (await abreast("bench", "throughput", *launch, *SMALL, *flags)).status == 0
    result = json.loads(Path("r.json").read_text())
    assert (result["num_requests"], result["total_output_tokens"]) == (20, 160)
    assert result["tokens_per_second"] == result["total_num_tokens"] / result["elapsed_time"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--dataset-name sonnet", "choose from"),
        ("--data ./missing.jsonl", "no such file"),
        ("--max-concurrency 1,0", "above 0"),
        ("--request-rate 0", "above 0"),
        ("--images 1 --image-size 0x3", "640x480"),
        ("--goodput speed:3", "no time 'speed'"),
        ("--output-json .", "cannot write"),
    ],
)
async def test_bad_usage_is_found_before_a_model_loads(flags, said):
    ended = await abreast("bench", "./no-model", *flags.split())
    assert (ended.status, ended.out) == (2, "")
    assert said in ended.err
