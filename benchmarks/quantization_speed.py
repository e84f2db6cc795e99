"""Decode and prefill of quantized checkpoints against the dense one, taking turns in one run.

python -m benchmarks.quantization_speed DENSE QUANTIZED...
"""

import argparse
import random
import statistics
import time
from contextlib import ExitStack

from core_engine import LLM, SamplingParams

PREFILL, DECODE = 512, 128


def measure(llm: LLM, rng: random.Random) -> tuple[float, float]:
    """Tokens a second in decode and in prefill."""

    def seconds(prompt_tokens: int, new_tokens: int) -> float:
        prompt = {"prompt_token_ids": rng.choices(range(llm.engine.model.vocab_size), k=prompt_tokens)}
        start = time.perf_counter()
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - start

    return DECODE / (seconds(8, 1 + DECODE) - seconds(8, 1)), PREFILL / seconds(PREFILL, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dense")
    parser.add_argument("quantized", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    models, rng = [args.dense, *args.quantized], random.Random(0)
    with ExitStack() as stack:
        engines = [
            stack.enter_context(LLM(model, max_model_len=2 * PREFILL, max_num_seqs=8, prompt_lookup_tokens=0))
            for model in models
        ]
        _warm_up, *rounds = [[measure(llm, rng) for llm in engines] for _ in range(1 + args.rounds)]
    medians = [[statistics.median(rates) for rates in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]
    dense_decode, dense_prefill = medians[0]
    print("| model | decode, tokens/s | of dense | prefill, tokens/s | of dense |\n|---|---|---|---|---|")
    for model, (decode, prefill) in zip(models, medians, strict=True):
        print(
            f"| {model} | {decode:.1f} | {decode / dense_decode:.2f} | {prefill:.0f} | {prefill / dense_prefill:.2f} |"
        )


if __name__ == "__main__":
    main()
