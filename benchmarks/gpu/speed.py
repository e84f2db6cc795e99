"""One measurement, in a process of its own so that it has the whole card. Prints tokens a second.

python -m benchmarks.gpu.speed {decode,batch,transformers} CHECKPOINT {full,tiny}
"""

import random
import statistics
import sys
import time
from dataclasses import dataclass

import torch
from core_engine import LLM, SamplingParams


@dataclass(frozen=True, kw_only=True)
class Load:
    requests: int
    longest_prompt: int
    new_tokens: int
    decoded_alone: int

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Every seed gives the same lengths, so a warm-up meets the same shapes and leaves nothing in a cache."""
        sizes, tokens = random.Random(0), random.Random(seed)
        lengths = [sizes.randint(max(1, self.longest_prompt // 16), self.longest_prompt) for _ in range(self.requests)]
        return [tokens.choices(range(vocab_size), k=length) for length in lengths]


LOADS = {
    "full": Load(requests=256, longest_prompt=512, new_tokens=128, decoded_alone=256),
    "tiny": Load(requests=2, longest_prompt=4, new_tokens=2, decoded_alone=2),
}


def engine(checkpoint: str, load: Load) -> LLM:
    backends = {"attention_backend": "triton", "kernel_backend": "triton"}
    return LLM(checkpoint, device="cuda", max_model_len=2 * load.longest_prompt, max_num_seqs=load.requests, **backends)


def seconds(llm: LLM, prompts: list[list[int]], new_tokens: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return time.perf_counter() - start


def decode(checkpoint: str, load: Load) -> float:
    """One sequence. The prompt's time is measured apart and taken off."""
    prompt, tokens = [[3, 4, 5, 6]], load.decoded_alone
    with engine(checkpoint, load) as llm:
        _warm_up, *rounds = [seconds(llm, prompt, 1 + tokens) - seconds(llm, prompt, 1) for _ in range(4)]
    return tokens / statistics.median(rounds)


def batch(checkpoint: str, load: Load) -> float:
    with engine(checkpoint, load) as llm:
        vocab_size = llm.engine.model.vocab_size
        _warm_up, taken = [seconds(llm, load.prompts(vocab_size, seed), load.new_tokens) for seed in range(2)]
    return load.requests * load.new_tokens / taken


def transformers(checkpoint: str, load: Load) -> float:
    """`generate_batch` with its default settings. Its cache and graphs are kept from the warm-up, as ours are."""
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="bfloat16").to(device)
    config = GenerationConfig(max_new_tokens=load.new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    # By default it fills the device's memory, which a dry run must not do to the host.
    batching = None if device == "cuda" else ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
    for seed in range(2):
        prompts, start = load.prompts(model.config.vocab_size, seed), time.perf_counter()
        outputs = model.generate_batch(prompts, config, batching, persistent_manager=True)
        taken = time.perf_counter() - start
    tokens = sum(len(output.generated_tokens) for output in outputs.values())
    if tokens != load.requests * load.new_tokens:
        raise RuntimeError(f"generate_batch gave {tokens} tokens, not {load.requests * load.new_tokens}")
    return tokens / taken


if __name__ == "__main__":
    name, checkpoint, size = sys.argv[1:]
    print({"decode": decode, "batch": batch, "transformers": transformers}[name](checkpoint, LOADS[size]))
