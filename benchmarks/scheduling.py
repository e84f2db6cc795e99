"""What the prefix cache, beams, a long queue and prompt logprobs cost or save."""

import argparse
import random
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

from core_engine import LLM, SamplingParams

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
rng = random.Random(0)


def fresh(llm: LLM, length: int) -> list[int]:
    return rng.choices(range(100, llm.engine.model.vocab_size), k=length)


def seconds(llm: LLM, prompts: list[list[int]], **options: Any) -> float:
    params = SamplingParams(temperature=0, ignore_eos=True, **options)
    start = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return time.perf_counter() - start


def median(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(5))


def prompt_logprobs(model: str) -> str:
    with LLM(model) as llm:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        seconds(llm, [fresh(llm, 8000)], max_tokens=1, prompt_logprobs=1)
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3
        logits = 8000 * llm.engine.model.vocab_size * 4 / 1e6
    return f"8,000 tokens raise the peak by {grown:.0f} MB, cache included; their logits would take {logits:.0f} MB"


def prefix(model: str) -> str:
    with LLM(model) as llm:
        shared = fresh(llm, 1024)
        seconds(llm, [shared], max_tokens=1)
        cold = median(lambda: seconds(llm, [fresh(llm, 1024 + 16)], max_tokens=1))
        warm = median(lambda: seconds(llm, [shared + fresh(llm, 16)], max_tokens=1))
    return (
        f"first token after {1000 * cold:.0f} ms, or {1000 * warm:.1f} ms when cached: {cold / warm:.0f} times sooner"
    )


def beams(model: str) -> str:
    with LLM(model, prompt_lookup_tokens=0) as llm:
        greedy = median(lambda: seconds(llm, [fresh(llm, 32)], max_tokens=64))
        four = median(lambda: seconds(llm, [fresh(llm, 32)], max_tokens=64, use_beam_search=True, n=4))
    return f"four beams cost {four / greedy:.2f} times one greedy sequence"


def queue(model: str) -> str:
    with LLM(model) as llm:
        each = {n: seconds(llm, [fresh(llm, 2) for _ in range(n)], max_tokens=2) / n for n in (100, 1000, 10_000)}
    return f"{1000 * each[1000]:.2f} ms a request among 1,000, and {1000 * each[10_000]:.2f} ms among 10,000"


def main() -> None:
    # Peak memory only ever rises, so its measurement comes first.
    benchmarks = {function.__name__: function for function in (prompt_logprobs, prefix, beams, queue)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--only", nargs="+", choices=list(benchmarks), default=list(benchmarks))
    args = parser.parse_args()
    for name in args.only:
        print(f"{name}: {benchmarks[name](args.model)}", flush=True)


if __name__ == "__main__":
    main()
