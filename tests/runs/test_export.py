import json
from pathlib import Path

import datasets
import pytest

import abreast
from abreast import ReplicaError, UsageError, evaluate, export
from abreast.wire.content import read_data_url
from tests.data.reading import png
from tests.fakes.agent import agent, call
from tests.fakes.command import abreast as command
from tests.fakes.model import FakeModel

FORMATS = pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])


def exported(run, name, **selection):
    """The file as `datasets` reads it."""
    export(run, name, **selection)
    read = datasets.Dataset.from_json if name.endswith("jsonl") else datasets.Dataset.from_parquet
    return read(name, cache_dir="cache")


@pytest.fixture
def run():
    """Each reply is its score. The first row's 9 is cut, and the second has a failed sample."""
    replies = iter(["2", "9...", "9", "5", "1", None, "x", "0"])

    def reply(request):
        if text := next(replies):
            return text
        raise ReplicaError("down")

    def grader(response):
        return int(response[0]) if response != "x" else None

    rows = [{"id": 7, "prompt": "é?"}, {"id": "b", "prompt": "two"}]
    settings = {"samples": 4, "max_tokens": 2, "system": "Be brief."}
    return evaluate(FakeModel(reply), rows, grader=grader, out="run", **settings)


@FORMATS
def test_every_reply_is_a_conversation(run, name):
    lines = exported(run, name)
    assert (len(lines), lines[5]["score"]) == (7, None)
    assert lines[0] == {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "é?"},
            {"role": "assistant", "content": "2"},
        ],
        "id": "7",
        "sample": 0,
        "score": 2,
        "finish_reason": "stop",
    }


@pytest.mark.parametrize(
    ("flags", "texts"),
    [
        ("--min-score 5", ["9.", "9", "5"]),
        ("--min-score 0", ["2", "9.", "9", "5", "1", "0"]),
        ("--best 1", ["9", "1"]),
        ("--best 2 --min-score 1", ["9", "9.", "1"]),
        ("--best 2 --drop-cut", ["9", "5", "1", "0"]),
    ],
)
async def test_replies_are_chosen_by_score(run, flags, texts):
    ended = await command("export", "run", "--to", "new/out.jsonl", *flags.split())
    lines = map(json.loads, Path("new/out.jsonl").read_text().splitlines())
    assert [line["messages"][-1]["content"] for line in lines] == texts
    assert f"{len(texts)} of 8 samples" in ended.out
    assert ("cut off" in ended.err) == ("9." in texts)


@FORMATS
def test_images_and_template_arguments_are_kept(name):
    rows = [{"prompt": "text"}, {"prompt": "a<image>b", "image": png(size=(5, 3))}]
    kwargs = {"enable_thinking": False, "tools": [{"name": "f"}]}
    plain, seeing = exported(
        evaluate(FakeModel(), rows, grader=False, chat_template_kwargs=kwargs), name
    )
    assert [part["type"] for part in seeing["messages"][0]["content"]] == ["text", "image", "text"]
    assert plain["messages"][1]["content"] == [{"type": "text", "text": "text"}]
    assert (plain["images"], plain["chat_template_kwargs"]) == ([], {"enable_thinking": False})
    assert json.loads(plain["tools"]) == kwargs["tools"]
    (image,) = seeing["images"]
    assert read_data_url(image) == png(size=(5, 3)) if "jsonl" in name else image.size == (5, 3)


@FORMATS
def test_an_episode_is_exported_whole_with_its_tools(name):
    def echo(value):
        return value

    model = agent(call("echo", value=1), call("echo", value={"a": "b"}))
    rows = ["short", {"turns": ["long", "never asked"]}]
    run = evaluate(model, rows, grader=False, tools=[echo], max_turns=3)
    lines = exported(run, name)
    assert list(lines["messages"]) == [result.transcript for result in run.results()]
    assert json.loads(lines[0]["tools"]) == list(model.requests[0].tools)
    assert list(exported(run, "whole" + name, drop_cut=True)["id"]) == ["0"]


def test_what_cannot_be_exported_is_refused_and_overwrites_nothing(run):
    ungraded = evaluate(FakeModel(), ["q"], grader=False)
    no_prompts = abreast.grade([{"response": "a", "answer": "a"}])
    Path("out.jsonl").write_text("mine")
    for source, name, selection, message in [
        (run, "out.csv", {}, "must end in .jsonl or .parquet"),
        (run, "run/results.jsonl", {}, "part of a run"),
        (run, "out.jsonl", {"min_score": 10}, "none of the 8 samples"),
        (run, "out.jsonl", {"min_score": float("nan")}, "must be a number"),
        (run, "out.jsonl", {"best": -1}, "whole number from 1"),
        (".", "out.jsonl", {}, "holds runs but is not one; name one, such as run"),
        (ungraded, "out.jsonl", {"best": 1}, "no scores"),
        (no_prompts, "out.jsonl", {}, "has no prompt"),
    ]:
        with pytest.raises(UsageError, match=message):
            export(source, name, **selection)
    assert Path("out.jsonl").read_text() == "mine"


@pytest.mark.parametrize(("scored", "reply"), [("text", "no"), ("letters", "A")])
def test_a_pick_by_likelihood_is_exported_as_it_was_scored(scored, reply):
    rows = [{"prompt": "Is it?", "choices": ["no", "certainly"], "answer": "A"}]
    run = evaluate(FakeModel(), rows, scoring="likelihood", likelihood_of=scored)
    assert export(run.path, "picks.jsonl") == 1
    assert json.loads(Path("picks.jsonl").read_text())["messages"][-1]["content"] == reply
