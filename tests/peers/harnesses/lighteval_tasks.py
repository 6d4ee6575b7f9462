"""Custom lighteval tasks on the folder `rows`, under the working one."""

from lighteval.metrics.metrics import Metrics
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc


def prompt(line, task_name=None):
    return Doc(task_name=task_name, query=line["text"], choices=line["choices"], gold_index=0)


TASKS_TABLE = [
    LightevalTaskConfig(
        name=name,
        prompt_function=prompt,
        hf_repo="rows",
        hf_subset="default",
        hf_avail_splits=["test"],
        evaluation_splits=["test"],
        metrics=[metric],
        generation_size=8,
        stop_sequence=[".", ","],
    )
    for name, metric in {
        "pick": Metrics.loglikelihood_acc,
        "write": Metrics.exact_match,
        "read": Metrics.word_perplexity,
    }.items()
]
