"""Two tasks for lighteval's `--custom-tasks`, on the questions in the folder that QUESTIONS names."""

import os

from lighteval.metrics.metrics import Metrics
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc


def document(line, task_name):
    choices = [f" {choice}" for choice in line["choices"]]
    return Doc(task_name=task_name, query=line["question"], choices=choices, gold_index=line["answer"])


TASKS_TABLE = [
    LightevalTaskConfig(
        name=name,
        prompt_function=document,
        hf_repo=os.environ["QUESTIONS"],
        hf_subset="default",
        hf_avail_splits=["test"],
        evaluation_splits=["test"],
        metrics=[metric],
        generation_size=1,
        stop_sequence=["\n"],
    )
    for name, metric in (("choose", Metrics.loglikelihood_acc), ("complete", Metrics.exact_match))
]
