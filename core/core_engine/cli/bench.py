"""Measure decode, prefill and batch throughput and latency, or put load on a server."""

import json
import random
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import fields

from core_engine import LLM, RequestOutput, SamplingParams
from core_engine.cli import load_test
from core_engine.cli.engine_flags import add_engine_arguments, engine_options, spellings

_BATCH = 32


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_arguments(parser, model_required=False)
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="the median is reported (default: 3)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    load_test.add_arguments(parser)


def run(args: Namespace) -> int:
    options = engine_options(args)
    if args.url:
        if engine_flags := sorted(options.keys() - {"model"}):
            args.usage_error(f"{spellings(engine_flags[0])[0]} is for a local engine, not for --url")
        args.model = options["model"]
        return load_test.run(args)
    for option in fields(load_test.Load):
        if option.name not in ("url", "model", "seed") and getattr(args, option.name) != option.default:
            args.usage_error(f"{spellings(option.name)[0]} needs --url")
    if not options["model"] or args.rounds < 1:
        args.usage_error("give a MODEL and at least one round, or --url")
    if "speculative_config" not in options:  # random prompts make models repeat themselves, which would flatter it
        options.setdefault("prompt_lookup_tokens", 0)
    with LLM(**options) as llm:
        generate = _random_prompts(llm)
        generate(_BATCH, 8, 4)  # warms up
        rounds = [_measure(generate, llm.max_model_len) for _ in range(args.rounds)]
    medians = {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}
    if args.json:
        print(json.dumps(medians, indent=2))
    else:
        print("\n".join(f"{name:<62}{value:>10.1f}" for name, value in medians.items()))
    return 0


Generate = Callable[[int, int, int], tuple[list[RequestOutput], float]]


def _random_prompts(llm: LLM) -> Generate:
    """Fresh prompts every time, so that the prefix cache has seen none."""
    rng, vocabulary = random.Random(0), range(llm.engine.model.vocab_size)

    def generate(count: int, length: int, new_tokens: int) -> tuple[list[RequestOutput], float]:
        length = min(length, llm.max_model_len - 1)
        prompts = [{"prompt_token_ids": rng.choices(vocabulary, k=length)} for _ in range(count)]
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        start = time.perf_counter()
        return llm.generate(prompts, params, use_tqdm=False), time.perf_counter() - start

    return generate


def _measure(generate: Generate, max_model_len: int) -> dict[str, float]:
    half, long = min(128, max_model_len // 2), min(512, max_model_len - 1)
    [single], _ = generate(1, min(8, half), half)
    first, last = single.metrics.first_token_time or 0, single.metrics.last_token_time or 0
    between_tokens = (last - first) / max(1, half - 1)
    _, prefill = generate(1, long, 1)
    _, batch = generate(_BATCH, half, half)
    return {
        "decode, one sequence (tokens/s)": 1 / between_tokens if between_tokens else 0.0,
        f"prefill, {long} tokens (tokens/s)": long / prefill,
        f"batch, {_BATCH} prompts of {half} tokens and {half} new ones (tokens/s)": _BATCH * half / batch,
        "latency to the first token, short prompt (ms)": 1000 * (first - single.metrics.arrival_time),
        f"latency to the first token, {long}-token prompt (ms)": 1000 * prefill,
        "latency between tokens (ms)": 1000 * between_tokens,
    }
