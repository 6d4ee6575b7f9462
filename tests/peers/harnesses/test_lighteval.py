"""The custom model, through lighteval's own loader, request classes and command line."""

import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet
import pytest
import torch
from lighteval.models.custom.custom_model import CustomModelConfig
from lighteval.models.model_loader import load_model
from lighteval.tasks.requests import Doc
from PIL import Image
from transformers import AutoModelForCausalLM

from abreast import RequestError, UsageError
from abreast.integrations import lighteval as adapter
from tests.fakes.serving import alive
from tests.hub_models import hub_folder
from tests.peers.harnesses.tools import MODEL

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("offline")]

RECIPE = (
    f"pretrained={MODEL},dtype=bfloat16,data_parallel_size=2,max_model_length=32768,"
    "max_num_batched_tokens=32768,gpu_memory_utilization=0.8,"
    "generation_parameters={max_new_tokens:32768,temperature:0.6,top_p:0.95}"
)
CITIES = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
# lighteval imports all its own tasks, and some download files as they are imported.
WITHOUT_ITS_TASKS = """
import runpy
from lighteval.tasks.registry import Registry
Registry._load_from_files = Registry._load_from_subdirs = staticmethod(lambda *_: {})
runpy.run_module("abreast.integrations.lighteval", run_name="__main__", alter_sys=True)
"""


def load(text):
    path = adapter.__file__
    return load_model(CustomModelConfig(model_name=text, model_definition_file_path=path))


def doc(query, choices=("",), **fields):
    return Doc(query=query, choices=list(choices), gold_index=0, **fields)


@pytest.fixture(scope="module")
def model(offline):
    model = load(f"model_name={MODEL},dtype=float32,data_parallel_size=2,max_model_length=128")
    keepers = [psutil.Process(worker.pid) for worker in model.fleet.workers()]
    yield model
    assert [worker.pid for worker in model.fleet.workers()] == [keeper.pid for keeper in keepers]
    family = [child for keeper in keepers for child in keeper.children(recursive=True)]
    model.cleanup()
    assert alive(family) == []


@pytest.fixture(scope="module")
def plain(offline):
    model = AutoModelForCausalLM.from_pretrained(hub_folder(MODEL), dtype=torch.float32)
    return model.requires_grad_(False)


def plain_score(plain, context, continuation):
    logits = plain(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
    chosen = logits.log_softmax(-1)[range(len(continuation)), continuation]
    return pytest.approx(chosen.sum().item(), abs=1e-3), logits.argmax(-1).tolist() == continuation


def test_replies_are_in_order_and_equal_transformers(model, plain):
    sizes = (16, 9, 12, 10)
    questions = [f"What is the capital of {country}?" for country in CITIES]
    docs = [doc(text, generation_size=size) for text, size in zip(questions, sizes, strict=True)]
    responses = model.greedy_until(docs)
    for response, question, size in zip(responses, questions, sizes, strict=True):
        ids = model.tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        )["input_ids"]
        wanted = plain.generate(torch.tensor([ids]), max_new_tokens=size, do_sample=False)
        assert response.input_tokens + response.output_tokens[0] == wanted[0].tolist()
    assert all(city in r.text[0] for city, r in zip(CITIES.values(), responses, strict=True))
    assert all(worker.done for worker in model.fleet.workers())


def test_log_likelihoods_equal_the_plain_forward(model, plain):
    docs = [doc("What is the capital of France?", ["The capital of France", "Rome", "No idea"])]
    docs.append(doc("Say yes.", ["Yes", "No"]))
    responses = model.loglikelihood(docs)
    for one, response in zip(docs, responses, strict=True):
        pairs = list(zip(response.input_tokens, response.output_tokens, strict=True))
        texts = [model.tokenizer.decode(context + rest) for context, rest in pairs]
        assert texts == [response.input + choice for choice in one.choices]
        found = list(zip(response.logprobs, response.argmax_logits_eq_gold, strict=True))
        assert found == [plain_score(plain, *pair) for pair in pairs]
    (response,) = model.loglikelihood_rolling([doc("The owl flew home.")])
    assert response.logprobs == [plain_score(plain, [1], response.input_tokens)[0]]


def test_what_cannot_be_answered_is_refused(model):
    with pytest.raises(RequestError, match="do not fit the context of 128"):
        model.greedy_until([doc("a " * 200)])
    with pytest.raises(UsageError, match="would all be the same"):
        model.greedy_until([doc("a", num_samples=2)])
    with pytest.raises(RequestError, match="reads only text"):
        model.greedy_until([doc("a", images=[Image.new("RGB", (8, 8))])])


def test_the_recipe_keeps_the_prompt_whole(caplog):
    model = load(RECIPE.replace("}", ',stop_tokens:[".","\\n"]}'))
    docs = [doc("Name an animal.", num_samples=4), doc("What is the capital of France?")]
    with model.fleet:
        first, second = model.greedy_until(docs)
        assert [response.text for response in model.greedy_until(docs[::-1])] == [
            second.text,
            first.text,
        ]
    assert (len(first.text), len(second.text), model.max_length) == (4, 1, 8192)
    assert len(set(first.text)) > 1
    assert model.tokenizer.decode(first.input_tokens) == first.input
    assert "5 of 5 replies had only the room left" in caplog.text
    assert (model.config.model_name, model.config.generation_parameters.top_p) == (MODEL, 0.95)


def test_images_reach_the_model():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    hub_folder(name)
    model = load(f"model_name={name},engine_args={{processor_kwargs:{{do_image_splitting:false}}}}")
    colours = ["red", "blue"]
    question = "What colour is this image?"
    images = [Image.new("RGB", (64, 64), colour) for colour in colours]
    docs = [doc(question, images=[image], generation_size=12) for image in images]
    with model.fleet:
        responses = model.greedy_until(docs)
    for colour, response in zip(colours, responses, strict=True):
        assert colour in response.text[0].lower()


def test_the_command_line(tmp_path, model, plain):
    rows = [
        {"text": f"The capital of {country} is", "choices": [f" {city}", " cheese"]}
        for country, city in list(CITIES.items())[:2]
    ]
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    text = f"model_name={MODEL},dtype=float32,override_chat_template=False"
    tasks = [
        "pick|0,write|0,read|0",
        "--custom-tasks",
        Path(__file__).with_name("lighteval_tasks.py"),
    ]
    command = [sys.executable, "-c", WITHOUT_ITS_TASKS, text, *tasks, "--save-details"]
    subprocess.run(command, check=True, cwd=tmp_path)
    (path,) = (tmp_path / "results/results" / MODEL).glob("*.json")
    saved = json.loads(path.read_text())
    assert saved["config_general"]["model_config"]["abreast"]["dtype"] == "float32"
    results = saved["results"]
    assert results["pick|0"]["acc"] == 1
    assert results["read|0"]["word_perplexity"] > 1
    (path,) = tmp_path.rglob("details_write*.parquet")
    details = pyarrow.parquet.read_table(path).to_pylist()
    assert len(details) == 2
    for detail in details:
        ids = model.tokenizer.encode(detail["doc"]["query"])
        wanted = plain.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0]
        text = model.tokenizer.decode(wanted[len(ids) :])
        assert detail["model_response"]["text"] == [re.split("[.,]", text)[0]]
