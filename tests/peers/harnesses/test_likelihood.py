"""`--scoring likelihood` against lm-eval's `hf` model in float32. Each builds its own prompts."""

import json

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import abreast
from tests.hub_models import hub_folder
from tests.peers.harnesses.tools import MODEL

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("offline")]

ROWS = [
    {"question": question, "choices": choices.split("|"), "answer": answer}
    for question, choices, answer in [
        ("What is the capital of France?", "Paris|a long way off|Rome", 0),
        ("What comes after three?", "seven|the number four, of course|two", 1),
        ("What does 雪 mean?", "rain 🦉|snow|café", 1),
        ("When does water freeze?", "noon|(never)|at 0 degrees Celsius", 2),
        ("Which animal barks?", "a cat|an extraordinarily loud dog|it", 1),
        ("What do bees make?", "honey|milk|electricity and light", 0),
    ]
]
EXAMPLES = [
    {"question": "What colour is grass?", "choices": ["red", "green", "blue"], "answer": 1},
    {"question": "How many legs has a dog?", "choices": ["four", "six", "two"], "answer": 0},
]
LISTED = "A. {{choices[0]}}\nB. {{choices[1]}}\nC. {{choices[2]}}"
CASES = {
    "text": ({"prompt_template": "Q: {prompt}\nA:"}, {"doc_to_text": "Q: {{question}}\nA:"}),
    "trailing space": ({"prompt_template": "{prompt} \n"}, {"doc_to_text": "{{question}} \n"}),
    "examples": (
        {"examples": EXAMPLES, "system": "A quiz."},
        {"num_fewshot": 2, "description": "A quiz.\n\n"},
    ),
    "letters": (
        {"likelihood_of": "letters", "examples": EXAMPLES},
        {
            "doc_to_text": "{{question}}\n" + LISTED + "\nAnswer:",
            "doc_to_choice": ["A", "B", "C"],
            "num_fewshot": 2,
        },
    ),
    "chat": ({"chat_template": True}, {}),
}


@pytest.fixture(scope="module")
def models(offline):
    with abreast.Fleet(MODEL, replicas=1, dtype="float32") as fleet:
        yield fleet, HFLM(hub_folder(MODEL), dtype="float32", device="cpu", batch_size=8)


@pytest.mark.parametrize("case", CASES)
def test_the_same_logprobs_and_metrics(models, case, tmp_path):
    (fleet, peer), (ours, theirs) = models, CASES[case]
    files = {}
    for split, rows in (("test", ROWS), ("train", EXAMPLES)):
        files[split] = str(path := tmp_path / f"{split}.jsonl")
        path.write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "pick",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    expected = lm_eval.simple_evaluate(
        peer,
        tasks=[task | theirs],
        task_manager=TaskManager(include_defaults=False),
        apply_chat_template=case == "chat",
        bootstrap_iters=0,
    )["samples"]["pick"]
    run = abreast.evaluate(fleet, ROWS, scoring="likelihood", out=tmp_path / "run", **ours)
    for result, sample in zip(run.results(), expected, strict=True):
        logprobs = [logprob for logprob, _ in sample["filtered_resps"]]
        assert result.option_logprobs == pytest.approx(logprobs, abs=2e-3)
        assert result.metrics == {"acc": sample["acc"], "acc_norm": sample["acc_norm"]}
