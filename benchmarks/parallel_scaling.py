"""Tokens a second with one thread for each worker: one worker, against replicas and ranks.

python -m benchmarks.parallel_scaling
"""

import argparse
import os
import random
import statistics
import time
from typing import Any

from core_engine import LLM, SamplingParams


def tokens_per_second(args: argparse.Namespace, replicas: int = 1, **options: Any) -> float:
    """Each replica is given as many requests as the single worker had."""
    params = SamplingParams(temperature=0, max_tokens=args.tokens, ignore_eos=True)
    draws, samples = random.Random(0), []
    with LLM(
        args.model, device="cpu", max_model_len=512, prompt_lookup_tokens=0, data_parallel_size=replicas, **options
    ) as llm:
        for _ in range(1 + args.rounds):
            count = args.requests * replicas
            prompts = [{"prompt_token_ids": draws.choices(range(10, 300), k=32)} for _ in range(count)]
            start = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            samples.append(count * args.tokens / (time.perf_counter() - start))
    return float(statistics.median(samples[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--executor", default="mp")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, help="also split the model among this many; it must divide its heads")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"

    alone = tokens_per_second(args, distributed_executor_backend="uni")
    print(f"one worker in this process: {alone:.1f} tokens/s", flush=True)
    layouts: dict[str, dict[str, Any]] = {"one replica": {}, "two replicas": {"replicas": 2}}
    if args.ranks:
        layouts[f"{args.ranks} ranks"] = {"tensor_parallel_size": args.ranks}
    for name, layout in layouts.items():
        speed = tokens_per_second(args, distributed_executor_backend=args.executor, **layout)
        print(f"{name} on {args.executor}: {speed:.1f} tokens/s, {speed / alone:.2f} times that", flush=True)


if __name__ == "__main__":
    main()
