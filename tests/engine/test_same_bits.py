"""Logprobs are compared exactly: on the cpu backends nothing but the request may decide them."""

import random

import pytest
import torch
from core_engine import LLM, SamplingParams

from tests.tiny import SMOLLM2, tiny_checkpoint

CPU = {"attention_backend": "cpu", "kernel_backend": "cpu"}


def bits(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


def mixed_requests(count):
    rng = random.Random(0)
    stems = [rng.choices(range(2, 320), k=40) for _ in range(4)]
    kinds = [
        {"temperature": 0},
        {"top_p": 0.9, "top_k": 50},
        {"n": 3, "frequency_penalty": 0.5},
        {"n": 2, "best_of": 4},
        {"n": 3, "use_beam_search": True},
        {"prompt_logprobs": 1, "min_p": 0.05},
    ]
    prompts = [rng.choice(stems)[: rng.randint(0, 40)] + rng.choices(range(2, 320), k=3) for _ in range(count)]
    params = [
        SamplingParams(seed=seed, logprobs=2, max_tokens=rng.randint(1, 12), **rng.choice(kinds))
        for seed in range(count)
    ]
    return [{"prompt_token_ids": prompt} for prompt in prompts], params


@pytest.mark.parametrize(
    ("model_type", "config", "blocks"),
    [
        ("llama", {}, 24),
        ("mixtral", {"sliding_window": 8}, 10),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}, 33),
    ],
)
@pytest.mark.thinned(2)
def test_200_mixed_requests_in_a_tiny_pool_equal_each_alone_in_a_large_one(tmp_path, model_type, config, blocks):
    folder = tiny_checkpoint(tmp_path, model_type, torch.bfloat16, **config)
    prompts, params = mixed_requests(200)
    with LLM(folder, enable_prefix_caching=False, block_size=4, **CPU) as llm:
        expected = [llm.generate(prompt, own, False)[0] for prompt, own in zip(prompts, params, strict=True)]
    with LLM(folder, num_gpu_blocks_override=blocks, block_size=4, max_num_batched_tokens=19, **CPU) as llm:
        assert bits(llm.generate(prompts, params)) == bits(expected)
        stats = llm.engine.stats()
    assert stats.preemptions and stats.prefix_cache_hits and not stats.blocks_used


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_cache_of_bytes_changes_the_bits_but_keeps_them_the_same(tmp_path, kind):
    folder = tiny_checkpoint(tmp_path, "llama", torch.bfloat16)
    prompts, params = mixed_requests(24)
    with LLM(folder, **CPU) as llm:
        unrounded = bits(llm.generate(prompts, params))
    with LLM(folder, kv_cache_dtype=kind, enable_prefix_caching=False, **CPU) as llm:
        expected = bits(llm.generate(prompt, own, False)[0] for prompt, own in zip(prompts, params, strict=True))
    tight = {"num_gpu_blocks_override": 24, "block_size": 4, "max_num_batched_tokens": 19}
    with LLM(folder, kv_cache_dtype=kind, **tight, **CPU) as llm:
        assert bits(llm.generate(prompts, params)) == expected != unrounded
        assert llm.engine.stats().prefix_cache_hits


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_smollm2_gives_the_same_bits_batched_chunked_preempted_and_on_any_threads(threads):
    prompts = [f"Fact {i}: " + "The river runs past the old mill. " * (1 + i % 5) for i in range(32)]
    params = SamplingParams(seed=7, max_tokens=12, logprobs=3, ignore_eos=True)
    threads(1)
    with LLM(SMOLLM2, enable_prefix_caching=False, enforce_eager=True, **CPU) as llm:
        expected = bits(llm.generate(prompt, params)[0] for prompt in prompts[:5])
    threads(2)
    with LLM(SMOLLM2, **CPU) as llm:
        assert bits(llm.generate(prompts, params)[:5]) == expected
        again = llm.generate(prompts[:5], params)
        assert bits(again) == expected and again[4].num_cached_tokens
    with LLM(SMOLLM2, max_num_batched_tokens=7, num_gpu_blocks_override=5, block_size=16, **CPU) as llm:
        assert bits(llm.generate(prompts[:5], params)) == expected
        assert llm.engine.stats().preemptions
