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
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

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


def timed(llm: LLM, task: Task) -> tuple[float, list[list[int]]]:
    llm.reset_prefix_cache()
    start = time.perf_counter()
    results = llm.chat(task.conversations, task.params, use_tqdm=False)
    return time.perf_counter() - start, [list(result.outputs[0].token_ids) for result in results]


def row(engines: dict[str, LLM], task: Task, rounds: int) -> list[str]:
    before = {name: llm.engine.stats() for name, llm in engines.items()}
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    outputs = []
    for number in range(rounds):
        for name in list(engines)[:: -1 if number % 2 else 1]:
            taken, output = timed(engines[name], task)
            seconds[name].append(taken)
            outputs.append(output)
    if any(output != outputs[0] for output in outputs):
        raise SystemExit("speculation changed the output")
    plain = seconds.pop("plain")
    cells = [f"{sum(map(len, outputs[0])) / statistics.median(plain):.0f}"]
    for name, own in seconds.items():
        stats, ratios = engines[name].engine.stats(), [slow / fast for slow, fast in zip(plain, own, strict=True)]
        guessed = stats.guessed_tokens - before[name].guessed_tokens
        accepted = stats.accepted_tokens - before[name].accepted_tokens
        cells.append(f"{statistics.median(ratios):.2f} ({accepted // rounds} of {guessed // rounds})")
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
        engines = {name: stack.enter_context(LLM(args.model, **own, **options)) for name, own in methods.items()}
        for llm in engines.values():  # the first grammar indexes the vocabulary
            llm.generate("Hello", SamplingParams(max_tokens=4, structured_outputs={"regex": ".*"}), use_tqdm=False)
        print("Times as fast as plain decoding (guesses accepted of those made)\n")
        print("| task | plain, tokens/s | " + " | ".join(list(methods)[1:]) + " |\n|---|" + "---|" * len(methods))
        for name in args.only:
            print(f"| {name} | {' | '.join(row(engines, tasks(args.tokens)[name], args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
