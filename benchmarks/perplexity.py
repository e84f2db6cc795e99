"""Perplexity on the fast path and in float32, on the English of Python's own language reference.

python -m benchmarks.perplexity MODEL... [--tokens 4096]
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

from core_engine import LLM, SamplingParams
from transformers import AutoTokenizer

WINDOW = 512


def prose() -> str:
    """The reference's paragraphs, without its grammar, code and tables, and without repeats."""
    paragraphs = (paragraph for _, text in sorted(topics.items()) for paragraph in text.split("\n\n"))
    kept = dict.fromkeys(" ".join(text.split()) for text in paragraphs if text[:1].isalpha() and len(text) > 200)
    return "\n\n".join(kept)


def windows_of_prose(model: str, tokens: int) -> list[list[int]]:
    ids = AutoTokenizer.from_pretrained(model).encode(prose(), add_special_tokens=False, verbose=False)
    return [ids[start : start + WINDOW] for start in range(0, min(tokens, len(ids) - WINDOW), WINDOW)]


def perplexity(llm: LLM, windows: list[list[int]]) -> float:
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    results = llm.generate([{"prompt_token_ids": window} for window in windows], params, use_tqdm=False)
    logprobs = [
        entries[token].logprob
        for window, result in zip(windows, results, strict=True)
        for token, entries in zip(window, result.prompt_logprobs or (), strict=True)
        if entries is not None
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--quantization", help="bitsandbytes quantizes a dense model while loading")
    parser.add_argument("--quantize-head", type=int, choices=(4, 8))
    parser.add_argument("--kv-cache-dtype", default="auto", help="of the fast path")
    args = parser.parse_args()
    options: dict[str, Any] = {"quantization": args.quantization, "quantize_head": args.quantize_head}
    greedy = SamplingParams(temperature=0, max_tokens=24)

    print("| model | float32 | fast path | difference | The capital of France is… |\n|---|---|---|---|---|")
    for model in args.models:
        windows = windows_of_prose(model, args.tokens)
        with LLM(model, dtype="float32", max_model_len=2 * WINDOW, **options) as llm:
            exact = perplexity(llm, windows)
        with LLM(model, max_model_len=2 * WINDOW, kv_cache_dtype=args.kv_cache_dtype, **options) as llm:
            fast = perplexity(llm, windows)
            text = llm.generate("The capital of France is", greedy, use_tqdm=False)[0].outputs[0].text
        print(f"| {model} | {exact:.3f} | {fast:.3f} | {fast / exact - 1:+.2%} | {text!r} |", flush=True)


if __name__ == "__main__":
    main()
