"""Whatever guesses, and however badly, the output has the bits of plain decoding."""

import shutil

import pytest
import torch
from core_engine import LLM, ConfigError, SamplingParams
from core_engine.engine.speculation.draft import DraftModel
from core_engine.runner.host import WorkerHost
from core_engine.runner.runner import ModelRunner

from tests.engine.test_same_bits import bits, mixed_requests
from tests.families.test_caches import SMALL, answer, tokens
from tests.model.harness import edit_json, edit_tensors
from tests.tiny import always_guessing, tiny_checkpoint

HYBRID, WINDOWED = "qwen3_5_text", "gpt_oss"
HOT = SamplingParams(seed=3, max_tokens=41, logprobs=1, ignore_eos=True, top_p=0.9, repetition_penalty=1.3)


def drafted_by(folder, tokens=3, **settings):
    return always_guessing(tokens, "draft_model", model=folder, **settings)


def blurred(source, folder):
    """A model that often agrees with `source`."""

    def blur(tensors):
        noise = torch.Generator().manual_seed(0)
        for tensor in tensors.values():
            tensor.mul_(1 + 0.03 * torch.randn(tensor.shape, generator=noise))

    edit_tensors(shutil.copytree(source, folder), blur)
    return folder


@pytest.fixture
def sources(monkeypatch):
    made, build = [], DraftModel.__init__
    monkeypatch.setattr(DraftModel, "__init__", lambda self, *a, **k: made.append(self) or build(self, *a, **k))
    return made


@pytest.mark.parametrize(
    ("case", "method"),
    [
        (HYBRID, "draft_model"),
        ("llama", "draft_model"),
        (WINDOWED, "draft_model"),
        (HYBRID, "mtp"),
        ("deepseek_v3", "mtp"),
    ],
)
@pytest.mark.thinned(3)
def test_mixed_requests_in_a_tiny_pool_keep_their_bits(checkpoint, predicting, tmp_path, sources, case, method):
    folder = (predicting if method == "mtp" else checkpoint)(case)[0]
    guessing = always_guessing(3, "mtp") if method == "mtp" else drafted_by(blurred(folder, tmp_path / "draft"))
    options = {"dtype": "bfloat16", "block_size": 4, "max_model_len": 56}
    prompts, params = mixed_requests(30)
    params[:4] = [SamplingParams(seed=seed, max_tokens=12, logprobs=1, allowed_token_ids=[40, 41]) for seed in range(4)]
    with LLM(folder, prompt_lookup_tokens=0, **options) as llm:
        expected = bits(llm.generate(prompts, params))
    tight = {"num_gpu_blocks_override": 44 if case == WINDOWED else 24, "max_num_batched_tokens": 19}
    with LLM(folder, **guessing, **tight, **options) as llm:
        assert bits(llm.generate(prompts, params)) == expected
        stats = llm.engine.stats()
    assert stats.preemptions and stats.prefix_cache_hits and stats.guessed_tokens > stats.accepted_tokens > 0
    assert all(pool.free == pool.size for pool in sources[0].cache.pools)


@pytest.mark.parametrize("case", [HYBRID, WINDOWED, "mamba2", "phi3:longrope"])
@pytest.mark.thinned(4)
def test_a_model_that_drafts_for_itself_is_always_right_at_any_temperature(checkpoint, case):
    """So the draft's caches hold the right tokens, and it draws with the same settings and random numbers."""
    folder = checkpoint(case)[0]
    with LLM(folder, block_size=4, max_num_batched_tokens=32, **drafted_by(folder), **SMALL) as llm:
        first = answer(llm, tokens(70), HOT)
        answer(llm, [*tokens(70), *first.outputs[0].token_ids, 40], HOT)
        stats = llm.engine.stats()
    assert stats.accepted_tokens == stats.guessed_tokens > 50


@pytest.fixture(scope="module")
def llama(checkpoint):
    folder = checkpoint("llama")[0]
    with LLM(folder, prompt_lookup_tokens=0, **SMALL) as llm:
        return folder, answer(llm, tokens(30), HOT).outputs


def test_guessing_goes_on_after_a_crash_in_the_draft_and_after_sleep(llama, monkeypatch):
    (folder, expected), launch, steps = llama, WorkerHost.launch, []

    def crash_once(host, step):
        steps.append(step.for_draft)
        return 1 / 0 if step.for_draft and sum(steps) == 5 else launch(host, step=step)

    monkeypatch.setattr(WorkerHost, "launch", crash_once)
    with LLM(folder, enable_sleep_mode=True, **drafted_by(folder), **SMALL) as llm:
        assert answer(llm, tokens(30), HOT).outputs == expected
        llm.sleep()
        llm.wake_up()
        assert answer(llm, tokens(30), HOT).outputs == expected
        stats = llm.engine.stats()
    assert stats.replicas[0].restarts == 1 and stats.accepted_tokens == stats.guessed_tokens > 50


@pytest.mark.slow
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_guesses_are_the_same_on_two_ranks(predicting, method):
    folder, params = predicting(HYBRID)[0], SamplingParams(seed=0, max_tokens=30, allowed_token_ids=[40, 41])
    guessing, found = always_guessing(3, method, model=folder), []
    for size in (1, 2):
        with LLM(folder, tensor_parallel_size=size, **guessing, **SMALL) as llm:
            found.append((answer(llm, tokens(30), params).outputs[0].token_ids, llm.engine.stats().accepted_tokens))
    assert found[0] == found[1] and found[0][1]


def test_a_draft_stops_guessing_at_its_own_length(llama):
    folder, expected = llama
    with LLM(folder, **drafted_by(folder, max_model_len=41), **SMALL) as llm:
        assert answer(llm, tokens(30), HOT).outputs == expected
        assert 0 < llm.engine.stats().guessed_tokens <= 10


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_both_models_caches_stay_within_the_budget(predicting, method, monkeypatch):
    folder, budget, held, allocate = predicting("deepseek_v3")[0], 2**20, [], ModelRunner.allocate

    def measured(runner, *, num_blocks):
        allocate(runner, num_blocks=num_blocks)
        [pool], [count] = runner._caches._pools, num_blocks
        held.append(sum(cache.nbytes for cache in pool.caches) * count / (count + 1))

    monkeypatch.setattr(ModelRunner, "allocate", measured)
    LLM(
        folder, kv_cache_memory_bytes=budget, attention_backend="reference", **always_guessing(3, method, model=folder)
    ).close()
    assert len(held) == 2 and all(held) and 0.9 * budget < sum(held) <= budget


def test_a_draft_with_another_vocabulary_is_refused_before_a_weight_is_read(checkpoint, tmp_path, no_weight_is_read):
    folder = checkpoint("llama")[0]
    with pytest.raises(ConfigError, match="as the draft: its vocabulary has 320 tokens, and the model's 512"):
        LLM(folder, **drafted_by(other := tiny_checkpoint(tmp_path)))
    edit_json(other / "config.json", vocab_size=512)
    with pytest.raises(ConfigError, match="512 of the model's 512 tokens have other ids"):
        LLM(folder, **drafted_by(other))
    with pytest.raises(ConfigError, match=r"cannot use '.*nowhere' as the draft"):
        LLM(folder, **drafted_by(tmp_path / "nowhere"))
