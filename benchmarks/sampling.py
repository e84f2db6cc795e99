"""Decoding with the sampling settings that checkpoints ask for, as a share of greedy decoding's rate.

python -m benchmarks.sampling [MODEL ...]

SmolLM2's distributions are peaked. "flat" is Gemma 3 270M's shape with random weights: a small model with 262,144
tokens of nearly equal probability, which is the hardest case.
"""

import argparse
import random
import statistics
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from core_engine import LLM, SamplingParams
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top_p": {"top_p": 0.9},
    "top_k, top_p": {"top_k": 64, "top_p": 0.95},
    "min_p": {"min_p": 0.05},
    "top_k, top_p, penalties": {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "presence_penalty": 1.5},
}


def write_flat(folder: str) -> str:
    sizes = {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18, "vocab_size": 262144}
    config = AutoConfig.for_model("gemma3_text", num_attention_heads=4, num_key_value_heads=1, head_dim=256, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return folder


def step_seconds(llm: LLM, prompts: list[Any], settings: Mapping[str, Any], steps: int) -> float:
    """From the last prompt's first token on, so that no prefill is counted."""
    params = SamplingParams(**settings, max_tokens=1 + steps, ignore_eos=True)
    metrics: list[Any] = [result.metrics for result in llm.generate(prompts, params, use_tqdm=False)]
    return float(min(one.last_token_time - one.first_token_time for one in metrics)) / steps


def shares(llm: LLM, prompts: list[Any], steps: int, rounds: int) -> list[str]:
    """Each round runs every setting, in a new order, and is compared with its own greedy run."""
    rng, seconds = random.Random(0), {name: list[float]() for name in SETTINGS}
    step_seconds(llm, prompts, SETTINGS["top_p"], steps)
    for _ in range(rounds):
        for name in rng.sample(list(SETTINGS), len(SETTINGS)):
            seconds[name].append(step_seconds(llm, prompts, SETTINGS[name], steps))
    greedy = seconds.pop("greedy")
    ratios = [statistics.median(a / b for a, b in zip(greedy, its, strict=True)) for its in seconds.values()]
    return [f"{1000 * statistics.median(greedy):.1f} ms a step", *(f"{ratio:.1%}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[SMOLLM2, "flat"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    for name, default in {"prompt": 65, "steps": 4, "rounds": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    text = (Path(__file__).parents[1] / "LICENSE").read_text()

    print("| model | batch |", " | ".join(SETTINGS), "|\n" + "|---" * (2 + len(SETTINGS)) + "|")
    for model in args.models:
        with TemporaryDirectory() as folder, LLM(write_flat(folder) if model == "flat" else model) as llm:
            tokens = llm.get_tokenizer().encode(text)
            tokens *= 1 + (args.prompt + max(args.batches)) // len(tokens)
            for batch in args.batches:
                prompts = [{"prompt_token_ids": tokens[first : first + args.prompt]} for first in range(batch)]
                print(f"| {model} | {batch} |", " | ".join(shares(llm, prompts, args.steps, args.rounds)), "|")


if __name__ == "__main__":
    main()
