"""A batch in which each request has another LoRA adapter, against the same batch on an engine without adapters.

python -m benchmarks.adapters MODEL
"""

import argparse
import random
import statistics
import time
from tempfile import TemporaryDirectory

import torch
from core_engine import LLM, LoRARequest, SamplingParams
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def write_adapters(model: str, folder: str, count: int, rank: int) -> list[LoRARequest | None]:
    """Random ones, of every linear layer but the head."""
    config = LoraConfig(r=rank, target_modules="all-linear")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for number in range(count):
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        adapted.save_pretrained(f"{folder}/{number}")
    return [LoRARequest(str(number), number + 1, f"{folder}/{number}") for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in {"adapters": 8, "rank": 16, "prompt": 64, "new-tokens": 64, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, rng = parser.parse_args(), random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=args.new_tokens, ignore_eos=True)

    def rate(llm: LLM, adapters: list[LoRARequest | None]) -> float:
        prompts = [
            {"prompt_token_ids": rng.choices(range(llm.engine.model.vocab_size), k=args.prompt)} for _ in adapters
        ]
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
        return len(adapters) * int(args.new_tokens) / (time.perf_counter() - start)

    length = args.prompt + args.new_tokens
    with (
        TemporaryDirectory() as folder,
        LLM(args.model, max_model_len=length, prompt_lookup_tokens=0) as base,
        LLM(
            args.model,
            prompt_lookup_tokens=0,
            max_model_len=length,
            enable_lora=True,
            max_loras=args.adapters,
            max_lora_rank=args.rank,
        ) as llm,
    ):
        adapters = write_adapters(args.model, folder, args.adapters, args.rank)
        _warm_up, *rounds = [(rate(base, [None] * args.adapters), rate(llm, adapters)) for _ in range(1 + args.rounds)]
    plain, adapted = map(statistics.median, zip(*rounds, strict=True))
    print(f"tokens/s: {plain:.0f} without adapters, {adapted:.0f} with them ({adapted / plain:.0%})")


if __name__ == "__main__":
    main()
