"""States, shared caches and windows, through the whole engine. Our own logprobs are compared exactly."""

import random
import re
import shutil

import pytest
import torch
from core_engine import LLM, EngineError, SamplingParams
from core_engine.runner.runner import ModelRunner

from tests.engine.test_same_bits import bits, mixed_requests, threads  # noqa: F401
from tests.families.test_features import logprobs_of
from tests.model.harness import edit_json, edit_tensors
from tests.tiny import always_guessing, tiny_checkpoint

STATES = ["qwen3_5_moe_text", "granitemoehybrid", "lfm2", "mamba2"]
SHARED, WINDOWED, LATENT = "gemma4_text", "gpt_oss", "deepseek_v3"
GREEDY = SamplingParams(temperature=0, max_tokens=40, logprobs=0, ignore_eos=True)
SMALL = {"max_model_len": 400, "max_num_seqs": 16}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(32, 512), k=count)


def answer(llm, prompt, params=GREEDY):
    return llm.generate({"prompt_token_ids": prompt}, params, False)[0]


@pytest.fixture
def rows(monkeypatch):
    """The number of tokens in each step."""
    counts, launch = [], ModelRunner.launch
    monkeypatch.setattr(
        ModelRunner, "launch", lambda self, step: counts.append(len(step.token_ids)) or launch(self, step=step)
    )
    return counts


@pytest.mark.parametrize("case", [*STATES, SHARED, WINDOWED, LATENT])
@pytest.mark.thinned(2)
def test_batches_chunks_hits_preemption_guesses_and_threads_change_no_bit(checkpoint, case, threads):  # noqa: F811
    folder, options = checkpoint(case)[0], {"dtype": "bfloat16", "block_size": 4, "max_model_len": 56}
    prompts, params = mixed_requests(60)
    threads(1)
    with LLM(folder, enable_prefix_caching=False, enforce_eager=True, **options) as llm:
        expected = [llm.generate(prompt, own, False)[0] for prompt, own in zip(prompts, params, strict=True)]
    threads(2)
    tight = {"num_gpu_blocks_override": 5 if case == "mamba2" else 44 if case == WINDOWED else 24}
    with LLM(folder, max_num_batched_tokens=19, **tight, **always_guessing(8), **options) as llm:
        assert bits(llm.generate(prompts, params)) == bits(expected)
        crowded = llm.engine.stats()
    with LLM(folder, **options) as llm:
        assert bits(llm.generate(prompts, params)) == bits(llm.generate(prompts, params)) == bits(expected)
        assert llm.engine.stats().prefix_cache_hits > 500
    assert crowded.preemptions and not crowded.blocks_used


@pytest.mark.parametrize("case", [*STATES, SHARED, WINDOWED])
def test_a_second_turn_computes_little_more_than_its_new_tokens(checkpoint, case, rows):
    folder, first = checkpoint(case)[0], tokens(200)
    with LLM(folder, **SMALL) as llm:
        second = [*first, *answer(llm, first).outputs[0].token_ids, *tokens(10, seed=1)]
        rows.clear()
        result = answer(llm, second)
    assert result.num_cached_tokens == 224 and rows[0] == 26
    with LLM(folder, enable_prefix_caching=False, **SMALL) as llm:
        assert answer(llm, second).outputs == result.outputs


@pytest.mark.parametrize("case", STATES)
def test_guesses_that_are_partly_wrong_leave_the_state_right(checkpoint, case, rows):
    folder, prompt = checkpoint(case)[0], [40, 41, 42, 40, 41, 43] * 5
    params = SamplingParams(seed=1, max_tokens=60, logprobs=0, logit_bias=dict.fromkeys([40, 41, 42], 100))
    with LLM(folder, **always_guessing(4), **SMALL) as llm:
        guessed = answer(llm, prompt, params)
    assert len(rows) < 60 and sum(rows) > 30 + 60
    with LLM(folder, prompt_lookup_tokens=0, **SMALL) as llm:
        assert answer(llm, prompt, params).outputs == guessed.outputs


@pytest.mark.parametrize("case", [*STATES, SHARED, WINDOWED])
def test_all_the_caches_and_snapshots_stay_within_the_budget(checkpoint, case, monkeypatch):
    budget, held, allocate = 2**20, [], ModelRunner.allocate

    def measured(runner, *, num_blocks):
        allocate(runner, num_blocks=num_blocks)
        held.extend(
            cache[:, 1:] if cache.shape[0] == 2 else cache[1:]
            for pool in runner._caches._pools
            for cache in pool.caches
        )

    monkeypatch.setattr(ModelRunner, "allocate", measured)
    with LLM(checkpoint(case)[0], kv_cache_memory_bytes=budget, attention_backend="reference", max_model_len=80) as llm:
        results = llm.generate(
            [{"prompt_token_ids": tokens(60, seed)} for seed in range(40)], SamplingParams(max_tokens=2)
        )
        assert all(result.finished for result in results)
        assert [answer(llm, tokens(60, 99), SamplingParams(max_tokens=1)).num_cached_tokens for _ in "ab"] == [0, 48]
    assert 0.8 * budget < sum(cache.nbytes for cache in held) <= budget


def test_layers_that_share_a_cache_or_compress_it_take_no_more(checkpoint):
    def cached_values(case):
        with LLM(checkpoint(case)[0], **SMALL) as llm:
            return [
                group.cache.kv_heads * group.cache.head_dim
                for group in llm.engine.model.cache_groups
                for _ in group.members
            ]

    assert cached_values(SHARED) == [2 * 32, 2 * 64]
    assert cached_values(LATENT) == [32 + 16] * 4


@pytest.mark.parametrize("case", STATES)
def test_a_state_that_is_not_finite_fails_its_request_and_is_never_found_again(checkpoint, case, tmp_path):
    folder, prompt = shutil.copytree(checkpoint(case)[0], tmp_path / "model"), tokens(100)

    def spoil(tensors):
        [name] = [name for name in tensors if "embed" in name and tensors[name].ndim == 2]
        tensors.setdefault("lm_head.weight", tensors[name].clone())
        tensors[name][7] = torch.nan

    edit_tensors(folder, spoil)
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0, logit_bias={7: -100})
    with LLM(folder, max_num_batched_tokens=30, **SMALL) as llm:
        for _ in range(2):
            with pytest.raises(EngineError, match="not finite"):
                answer(llm, [*prompt[:40], 7, *prompt[40:]], params)
        after = answer(llm, prompt, params)
    with LLM(folder, **SMALL) as llm:
        assert answer(llm, prompt, params).outputs == after.outputs


@pytest.mark.parametrize("options", [{}, {**always_guessing(4), "max_num_batched_tokens": 50}])
def test_a_sequence_that_crosses_the_rope_switch_is_computed_again(checkpoint, options):
    (folder, model), prompt = checkpoint("phi3:longrope"), tokens(250)
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
    with LLM(folder, **options) as llm:
        assert llm.max_model_len == 512
        [output] = answer(llm, prompt, params).outputs
        whole = [*prompt, *output.token_ids]
        longer, shorter = answer(llm, [*whole, 50], params), answer(llm, prompt[:200], params)
        both = llm.generate([{"prompt_token_ids": ids} for ids in (prompt[:200], [*whole, 50])], params)
    for result, given in ((output, prompt), (longer.outputs[0], [*whole, 50]), (shorter.outputs[0], prompt[:200])):
        for index, token in enumerate(result.token_ids):
            expected = logprobs_of(model, [*given, *result.token_ids[:index]])[-1, token]
            assert result.logprobs[index][token].logprob == pytest.approx(expected.item(), abs=1e-3)
    assert (longer.num_cached_tokens, shorter.num_cached_tokens) == (256, 192)
    assert [result.outputs for result in both] == [shorter.outputs, longer.outputs]


@pytest.mark.parametrize("case", ["qwen3_5_text", SHARED])
def test_a_length_that_is_lowered_to_fit_leaves_room_for_a_batch_and_for_snapshots(checkpoint, case, tmp_path, rows):
    folder = shutil.copytree(checkpoint(case)[0], tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=262144)
    with LLM(folder, kv_cache_memory_bytes=2**24, prompt_lookup_tokens=0) as llm:
        assert llm.max_model_len < 262144
        llm.generate([{"prompt_token_ids": tokens(20, seed)} for seed in range(8)], GREEDY)
        assert len(rows) == GREEDY.max_tokens
        assert [answer(llm, tokens(1000, 99)).num_cached_tokens for _ in "ab"] == [0, 992]


def test_a_grammar_gives_a_hybrid_the_same_bits_beside_other_requests(tmp_path):
    sizes = {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    folder = tiny_checkpoint(tmp_path, "qwen3_5_text", num_hidden_layers=4, linear_num_value_heads=4, **sizes)
    params = SamplingParams(seed=0, n=2, max_tokens=40, logprobs=0, structured_outputs={"regex": "[a-c]{20}[0-9]"})
    with LLM(folder, block_size=4, **always_guessing(4)) as llm:
        [alone], [beside, _] = (
            llm.generate("Hello world", params),
            llm.generate(["Hello world", "Hi"], [params, GREEDY]),
        )
    assert alone.outputs == beside.outputs
    assert all(re.fullmatch("[a-c]{20}[0-9]", output.text) for output in alone.outputs)


def test_too_few_states_are_named_at_start_up_and_when_beams_need_more(checkpoint, caplog):
    with (
        LLM(checkpoint("mamba2")[0], num_gpu_blocks_override=2) as llm,
        pytest.raises(EngineError, match="a state each"),
    ):
        answer(llm, tokens(5), SamplingParams(n=3, use_beam_search=True))
    assert "only 2 of this model's states" in caplog.text
