"""The `abreast` model and `local-completions`, against lm-eval's own `hf` model in float32."""

import json
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import jinja2
import lm_eval
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from abreast import RequestError, UsageError
from abreast.integrations.lm_eval import AbreastLM
from tests.hub_models import hub_folder
from tests.peers.harnesses.tools import MODEL, free_port, running

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("offline")]

ROWS = [
    {"text": "The capital of France is", "choices": ["Paris", "a long way off"], "gold": 0},
    {"text": "One, two, three,", "choices": ["seven", "four, five"], "gold": 1},
    {"text": "In the café, 雪 means ", "choices": ["snow", "rain 🦉"], "gold": 0},
    {"text": "Water freezes at", "choices": ["0 degrees", "noon"], "gold": 0},
]
STORY = "{{text}} {{choices[gold]}}. The owl read this twice, and then flew home to tell the rest. "
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": [".", "\n\n"], "max_gen_toks": 12, "do_sample": False},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": STORY * 5},
}
METRICS = {"pick": "acc", "write": "exact_match", "read": "word_perplexity"}
CHAT = {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "Be brief."}
WINDOW = 90  # longer than every prompt, and shorter than every story


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    for name, fields in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
            "test_split": "test",
            "doc_to_text": "{{text}}",
            "metric_list": [{"metric": METRICS[name]}],
        }
        (folder / f"{name}.yaml").write_text(yaml.dump(task | fields))
    return folder


@pytest.fixture(scope="module")
def answers(folder):
    def evaluate(model, tasks=tuple(TASKS), **options):
        manager = TaskManager(include_path=str(folder), include_defaults=False)
        results = lm_eval.simple_evaluate(
            model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options
        )
        return {task: [row["resps"] for row in rows] for task, rows in results["samples"].items()}

    return evaluate


@pytest.fixture(scope="module")
def reference(offline):
    folder = hub_folder(MODEL)
    return get_model("hf")(pretrained=folder, dtype="float32", device="cpu", max_length=WINDOW)


@pytest.fixture(scope="module")
def wanted(answers, reference):
    return answers(reference)


@pytest.fixture(scope="module")
def ours(offline):
    text = f"pretrained={MODEL},dtype=float32,data_parallel_size=2,max_model_len=256"
    usual = {"batch_size": 1, "device": "cuda:0"}
    model = get_model("abreast").create_from_arg_string(f"{text},max_length={WINDOW}", usual)
    with model.fleet:
        yield model


@pytest.fixture(scope="module")
def server(offline):
    port = free_port()
    command = [Path(sys.executable).with_name("abreast"), "serve", "--port", port]
    with running([*command, f"model_name={MODEL},dtype=float32"], port):
        yield f"http://127.0.0.1:{port}"


def assert_same(found, wanted):
    def flat(value):
        return (
            [x for item in value for x in flat(item)] if type(value) in (list, tuple) else [value]
        )

    assert found
    for task in found:
        values = flat(wanted[task])
        near = [pytest.approx(x, rel=1e-4, abs=1e-4) if type(x) is float else x for x in values]
        assert flat(found[task]) == near, task


def ask(prompt, **settings):
    return Instance("generate_until", {}, (prompt, settings), 0)


def test_scores_and_generations_match_hf(answers, ours, wanted):
    assert {greedy for row in wanted["pick"] for ((_, greedy),) in row} == {True, False}
    assert wanted["write"][0] == [[" Paris"]]
    assert len(ours.tok_encode(jinja2.Template(STORY * 5).render(ROWS[0]))) > WINDOW
    assert_same(answers(ours), wanted)


def test_with_the_chat_template(answers, ours, reference, wanted):
    found = answers(ours, ["pick", "write"], **CHAT)
    assert_same(found, answers(reference, ["pick", "write"], **CHAT))
    assert found["write"] != wanted["write"]


def test_empty_contexts_and_texts(ours, reference):
    pairs = [Instance("loglikelihood", {}, ("", "Hello there"), 0)]
    assert_same({"": ours.loglikelihood(pairs)}, {"": reference.loglikelihood(pairs)})
    assert ours.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, ("",), 0)]) == [0]


def test_local_completions_match_hf(answers, server, wanted):
    text = f"model={MODEL},base_url={server}/v1/completions,num_concurrent=4"
    text += f",tokenizer={hub_folder(MODEL)}"
    assert_same(answers("local-completions", ["pick", "write"], model_args=text), wanted)
    # This client takes 1 from max_length, and 1 more for a window.
    found = answers("local-completions", ["read"], model_args=f"{text},max_length={WINDOW + 2}")
    assert_same(found, wanted)


def test_repeats_differ_and_a_rerun_does_not(ours):
    requests = [ask("My favourite word is", do_sample=True, max_gen_toks=6, top_k=50)] * 4
    texts = ours.generate_until(requests)
    assert len(set(texts)) == 4
    assert ours.generate_until(requests) == texts


def test_a_special_token_can_stop_a_reply(ours):
    request = ours._request("a", {"until": ["<|im_start|>", "Q:"]}, seed=0)
    assert (request.sampling.stop, request.sampling.stop_token_ids) == (("Q:",), (1,))


def test_stops_apply_only_after_the_reasoning(server):
    model = AbreastLM(pretrained=MODEL, url=server, think_end_token="six")
    with model.fleet:
        request = ask("one, two, three, four,", until=["e,"], max_gen_toks=12)
        assert model.generate_until([request]) == [", seven, eight, nin"]


def test_a_long_budget_is_reduced_and_a_long_prompt_is_refused(ours, caplog):
    short = ask("The capital of France is", until=["."], max_gen_toks=5000)
    assert ours.generate_until([short]) == [" Paris"]
    assert "1 of 1 replies had only the room left" in caplog.text
    with pytest.raises(RequestError, match="1 of 2 prompts do not fit the context of 256"):
        ours.generate_until([short, ask("a " * 300)])
    with pytest.raises(RequestError, match="do not fit"):
        ours.loglikelihood([Instance("loglikelihood", {}, ("a " * 300, " b"), 0)])


def test_a_failure_is_no_answer_and_the_rest_is_cached(ours, tmp_path, monkeypatch):
    monkeypatch.setattr(ours, "cache_hook", ours.cache_hook)
    cached = CachingLM(ours, str(tmp_path / "cache.db"))
    with pytest.raises(RequestError, match="1 of 2 requests failed: the prompt is empty"):
        cached.generate_until([ask(""), ask("The capital of France is", until=["."])])
    assert list(cached.dbdict.values()) == [" Paris"]


def test_unknown_settings_fail_by_name(ours):
    with pytest.raises(UsageError, match="num_beams"):
        ours.generate_until([ask("a", num_beams=2)])
    with pytest.raises(UsageError, match="'dtyp'; did you mean dtype"):
        AbreastLM(pretrained=MODEL, dtyp="float32")


def test_the_entry_point():
    assert entry_points(group="lm_eval.models")["abreast"].load() is AbreastLM


def test_the_command_line(folder, server, wanted, tmp_path):
    command = [sys.executable, "-m", "abreast.integrations.lm_eval", "--model", "abreast"]
    command += ["--model_args", f"pretrained={MODEL},url={server}", "--include_path", folder]
    subprocess.run(
        [*command, "--tasks", "write", "--output_path", tmp_path, "--log_samples"], check=True
    )
    (samples,) = tmp_path.rglob("samples_write*")
    assert [json.loads(row)["resps"] for row in samples.read_text().splitlines()] == wanted["write"]
    (results,) = tmp_path.rglob("results*")
    assert json.loads(results.read_text())["config"]["abreast"]["dtype"] == "float32"
