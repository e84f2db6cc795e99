"""What speculation gains or loses on real text: editing, an agent's calls, chat, and a batch of chats.

Each figure is the time of plain decoding over that of the method, for whole calls with their prompts. The engines
take turns on the same prompts with empty prefix caches, and the outputs must be the same.
"""

import argparse
import inspect
import json
import statistics
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing import get_context
from typing import Any, NamedTuple

from core_engine import LLM, SamplingParams

QUESTIONS = (
    "Why is the sky blue, and why are sunsets red?",
    "Give me advice on planning a week in Portugal with two children.",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "What is the difference between a process and a thread?",
    "How do vaccines teach the immune system?",
    "Write an email that asks my landlord to repair the heating.",
    "What caused the fall of the Western Roman Empire?",
    "How do I bake bread without a machine?",
)


@dataclass(frozen=True)
class Task:
    conversations: list[list[dict[str, str]]]
    params: SamplingParams


def asked(*questions: str) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": question}] for question in questions]


def tasks(tokens: int) -> dict[str, Task]:
    greedy = SamplingParams(temperature=0, max_tokens=tokens)
    sampled = replace(greedy, temperature=0.7, seed=0)
    code = inspect.getsource(textwrap.indent) + "\n" + inspect.getsource(textwrap.shorten)
    edit = f"```python\n{code}```\nRewrite this code with the parameter `text` renamed to `source`. Keep all the rest."
    calls = [
        {"name": "copy_file", "arguments": {"source": f"src/app/{name}.py", "target": f"backup/app/{name}.py"}}
        for name in ("models", "views", "forms", "urls", "admin", "tasks", "signals", "utils")
    ]
    agent = (
        f"You have made these calls:\n{json.dumps(calls[:2])}\nWrite the JSON list of the same calls for the files "
        f"{', '.join(call['arguments']['source'] for call in calls[2:])}."  # type: ignore[index]
    )
    return {
        "editing": Task(asked(edit), greedy),
        "agent": Task(asked(agent), greedy),
        "agent, JSON schema": Task(asked(agent), replace(greedy, structured_outputs={"json": {"type": "array"}})),
        "chat": Task(asked(QUESTIONS[0]), greedy),
        "chat at 0.7": Task(asked(QUESTIONS[1]), sampled),
        "batch of 8 at 0.7": Task(asked(*QUESTIONS), replace(sampled, max_tokens=tokens // 2)),
    }


class Run(NamedTuple):
    seconds: float
    output: list[list[int]]
    guessed: int
    accepted: int


@cache
def loaded(model: str, options: str) -> LLM:
    llm = LLM(model, **json.loads(options))
    # The first grammar indexes the vocabulary.
    llm.generate("Hello", SamplingParams(max_tokens=4, structured_outputs={"regex": ".*"}), use_tqdm=False)
    return llm


def timed(model: str, options: str, task: Task) -> Run:
    llm = loaded(model, options)
    llm.reset_prefix_cache()
    before, start = llm.engine.stats(), time.perf_counter()
    results = llm.chat(task.conversations, task.params, use_tqdm=False)
    seconds, after = time.perf_counter() - start, llm.engine.stats()
    output = [list(result.outputs[0].token_ids) for result in results]
    guessed, accepted = after.guessed_tokens - before.guessed_tokens, after.accepted_tokens - before.accepted_tokens
    return Run(seconds, output, guessed, accepted)


def timed_in(process: ProcessPoolExecutor, model: str, options: str, task: Task) -> Run:
    return process.submit(timed, model, options, task).result()


def row(engines: dict[str, Callable[[Task], Run]], task: Task, rounds: int) -> list[str]:
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    for number in range(rounds):
        for name in list(engines)[:: -1 if number % 2 else 1]:
            runs[name].append(engines[name](task))
    if any(run.output != runs["plain"][0].output for own in runs.values() for run in own):
        raise SystemExit("speculation changed the output")
    plain = runs.pop("plain")
    cells = [f"{sum(map(len, plain[0].output)) / statistics.median(run.seconds for run in plain):.0f}"]
    for own in runs.values():
        ratio = statistics.median(slow.seconds / fast.seconds for slow, fast in zip(plain, own, strict=True))
        guessed, accepted = sum(run.guessed for run in own), sum(run.accepted for run in own)
        cells.append(f"{ratio:.2f} ({accepted // rounds} of {guessed // rounds})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model, mtp or none")
    parser.add_argument("--tokens", type=int, default=160, help="the most in a reply")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(tasks(2)), default=list(tasks(2)))
    parser.add_argument("--options", type=json.loads, default={}, help="more engine arguments, as JSON")
    args = parser.parse_args()

    methods: dict[str, dict[str, Any]] = {"plain": {"prompt_lookup_tokens": 0}, "prompt lookup (the default)": {}}
    if args.draft != "none":
        methods["draft alone"] = {"speculative_config": {"model": args.draft}, "prompt_lookup_tokens": 0}
    with ExitStack() as stack:
        options = {"max_model_len": 2048, "kv_cache_memory_bytes": 2**29} | args.options
        engines: dict[str, Callable[[Task], Run]] = {}
        for name, own in methods.items():  # in one process, their threads would outnumber the cores and sleep sooner
            process = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            engines[name] = partial(timed_in, process, args.model, json.dumps(own | options))
        print("Times as fast as plain decoding (guesses accepted of those made)\n")
        print("| task | plain, tokens/s | " + " | ".join(list(methods)[1:]) + " |\n|---|" + "---|" * len(methods))
        for name in args.only:
            print(f"| {name} | {' | '.join(row(engines, tasks(args.tokens)[name], args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
