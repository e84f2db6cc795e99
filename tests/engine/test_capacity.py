import logging

import pytest
from core_engine import LLM, ConfigError, RequestError, SamplingParams

POOL = {"num_gpu_blocks_override": 62, "block_size": 16}


def test_a_length_that_cannot_fit_is_refused_with_both_numbers_before_weights_are_read(llama, monkeypatch):
    monkeypatch.setattr("core_engine.runner.runner.ModelRunner.load", None)
    with pytest.raises(ConfigError, match=r"(?s)992 tokens.*4096.*max_model_len.*kv_cache_memory_bytes"):
        LLM(llama, max_model_len=4096, **POOL)


def test_the_limit_is_lowered_and_shown_and_a_longer_prompt_gets_both_numbers(llama, caplog):
    with caplog.at_level(logging.INFO), LLM(llama, **POOL) as llm:
        assert "lowered from 4096 to 992" in caplog.text
        assert llm.max_model_len == 992
        with pytest.raises(RequestError, match=r"1217 tokens.*992"):
            llm.generate({"prompt_token_ids": [5] * 1217})


@pytest.mark.parametrize(("prompt", "new"), [(48, 16), (63, 1), (16, 16), (1, 63), (60, 100)])
def test_requests_that_exactly_fill_the_pool_or_a_block_finish(llama, prompt, new):
    with LLM(llama, num_gpu_blocks_override=4, block_size=16) as llm:
        prompts = [{"prompt_token_ids": [id] * prompt} for id in (5, 6, 5)]
        results = llm.generate(prompts, SamplingParams(n=2, max_tokens=new, ignore_eos=True))
    lengths = {(len(o.token_ids), o.finish_reason) for result in results for o in result.outputs}
    assert lengths == {(min(new, 64 - prompt), "length")}


def test_a_windowed_model_runs_far_past_what_its_pool_could_hold(mistral):
    prompt, params = {"prompt_token_ids": list(range(2, 300))}, SamplingParams(temperature=0, max_tokens=50, logprobs=0)
    with LLM(mistral, num_gpu_blocks_override=3, block_size=4, max_model_len=512) as small, LLM(mistral) as large:
        assert small.generate(prompt, params)[0].outputs == large.generate(prompt, params)[0].outputs


def test_the_cache_can_be_sized_in_bytes(llama):
    bytes_per_token = 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, head size, float32
    with LLM(llama, kv_cache_memory_bytes=320 * bytes_per_token, block_size=16) as llm:
        assert llm.max_model_len == 320
