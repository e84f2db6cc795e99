"""NaN and infinity end the request that met them, and nothing else."""

import asyncio
import shutil

import pytest
import torch
from core_engine import LLM, AsyncLLM, EngineError, RequestError, SamplingParams
from core_engine.engine.speculation.lookup import Repeats
from core_engine_builtin.cpu.isa import LIMIT_VARIABLE, NAMES, choose_isa

from tests.cpu.backends import INTEGER_SETS
from tests.model.harness import edit_tensors
from tests.quantization.fixtures import copy_of
from tests.tiny import always_guessing, tiny_checkpoint

BAD = 5
SOUND = list(range(10, 50))
SPOILT = [*SOUND[:20], BAD, *SOUND[20:]]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logit_bias": {BAD: -100}}
DRAWING_IT = GREEDY | {"logit_bias": {BAD: 100}}
SMALL = {"device": "cpu", "max_model_len": 64, "block_size": 16, "num_gpu_blocks_override": 32}
EMBEDDING = "model.embed_tokens.weight"
NOT_FINITE = r"not finite \(NaN or infinity\)"


def spoil(folder, name, index=(-1, -1), value=torch.nan):
    edit_tensors(folder, lambda tensors: tensors[name].__setitem__(index, value))
    return folder


def generate(llm, *prompts, **settings):
    batch = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(batch, SamplingParams(**GREEDY | settings), use_tqdm=False)


def bits(result):
    return [(output.token_ids, output.logprobs) for output in result.outputs]


def assert_fails(llm, prompt, **settings):
    with pytest.raises(RequestError, match=NOT_FINITE):
        generate(llm, prompt, **settings)
    assert llm.engine.stats().blocks_used == 0


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A fresh copy of a sound checkpoint, for each call."""
    made = {}

    def copy(model_type="llama"):
        if model_type not in made:
            folder = tmp_path_factory.mktemp(model_type)
            made[model_type] = tiny_checkpoint(folder, model_type, torch.bfloat16, tie_word_embeddings=False)
        return shutil.copytree(made[model_type], tmp_path_factory.mktemp("copy") / model_type)

    return copy


@pytest.fixture(scope="module")
def one_bad_token(checkpoint):
    return spoil(checkpoint(), EMBEDDING, (BAD, 3))


@pytest.fixture(scope="module")
def damaged(one_bad_token):
    with LLM(one_bad_token, **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def healthy(checkpoint):
    with LLM(checkpoint(), **SMALL) as llm:
        yield llm


@pytest.fixture(params=NAMES)
def isa(request, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, request.param)
    if choose_isa().name != request.param:
        pytest.skip(f"this processor has no {request.param}")
    return request.param


PLACES = [
    ("llama", "model.layers.0.self_attn.q_proj.weight"),
    ("llama", "model.layers.0.self_attn.k_proj.weight"),
    ("llama", "model.layers.1.self_attn.v_proj.weight"),
    ("llama", "model.layers.0.mlp.gate_proj.weight"),
    ("llama", "model.layers.1.mlp.down_proj.weight"),
    ("llama", "lm_head.weight"),
    ("mixtral", "model.layers.0.block_sparse_moe.gate.weight"),
    ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w1.weight"),
]


@pytest.mark.parametrize(("model_type", "name"), PLACES)
@pytest.mark.thinned(5)
def test_one_nan_in_any_weight_is_an_error_on_every_instruction_set(checkpoint, isa, model_type, name):
    with LLM(spoil(checkpoint(model_type), name), **SMALL) as llm:
        assert_fails(llm, SOUND, max_tokens=1, logit_bias=None)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("gemma2", "model.layers.1.self_attn.k_proj.weight"),
        ("gemma2", "lm_head.weight"),
        ("qwen3_moe", "model.layers.0.mlp.gate.weight"),
        ("qwen3_moe", "model.layers.0.mlp.experts.1.up_proj.weight"),
    ],
)
def test_soft_caps_and_routers_in_transformers_modules_hide_no_nan(checkpoint, model_type, name):
    with LLM(spoil(checkpoint(model_type), name), model_impl="transformers", **SMALL) as llm:
        assert_fails(llm, SOUND, max_tokens=1, logit_bias=None)


@pytest.mark.parametrize("name", ["llama-awq", "qwen2-nf4-double-skip-list", "gpt2-int8"])
@pytest.mark.thinned(5)
def test_rounding_inputs_for_packed_weights_hides_no_nan(isa, name, tmp_path):
    def spoil_first_norm(tensors):
        tensors[min(key for key in tensors if key.endswith(("input_layernorm.weight", "ln_1.weight")))][3] = torch.nan

    with LLM(copy_of(name, tmp_path, change=spoil_first_norm), dtype="bfloat16", **SMALL) as llm:
        assert_fails(llm, SOUND[:5], max_tokens=1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lm_head.weight", {"quantize_head": 4}),
        ("model.layers.0.mlp.up_proj.weight", {"quantization": "bitsandbytes"}),
    ],
)
def test_quantizing_while_loading_hides_no_nan(checkpoint, name, options):
    with (
        pytest.raises(EngineError, match="not finite"),
        LLM(spoil(checkpoint(), name), **SMALL | options) as llm,
    ):
        generate(llm, SOUND, max_tokens=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1, "top_k": 5, "top_p": 0.9, "seed": 1},
        {"temperature": 1, "n": 3, "seed": 1},
        {"use_beam_search": True, "n": 3},
        {"prompt_logprobs": 2, "max_tokens": 0},
        {"structured_outputs": {"choice": ["one", "two"]}, "ignore_eos": False},
    ],
    ids=["greedy", "sampled", "n", "beams", "prompt_logprobs", "choice"],
)
def test_only_the_request_that_meets_a_nan_fails(damaged, healthy, settings):
    settings = settings | {"logprobs": 1}
    with pytest.raises(RequestError, match=rf"prompts\[1\].*{NOT_FINITE}.*weights are probably damaged") as failure:
        generate(damaged, SOUND[:9], SPOILT, SOUND, **settings)
    first, failed, last = failure.value.results
    assert failed is None and damaged.engine.stats().blocks_used == 0
    for found, expected in zip((first, last), generate(healthy, SOUND[:9], SOUND, **settings), strict=True):
        assert (bits(found), found.prompt_logprobs) == (bits(expected), expected.prompt_logprobs)


@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {BAD: -100}},
        {"repetition_penalty": 2, "temperature": 1, "seed": 1},
        {"use_beam_search": True, "n": 2},
        {"prompt_logprobs": 1, "max_tokens": 0},
        {"structured_outputs": {"choice": ["one", "two"]}, "ignore_eos": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.thinned(2)
def test_no_setting_hides_one_nan_logit(checkpoint, settings):
    with LLM(spoil(checkpoint(), "lm_head.weight", (BAD, 3)), **SMALL) as llm:
        assert_fails(llm, SOUND, **settings)


@pytest.mark.parametrize("settings", [{}, {"n": 2}, {"n": 2, "use_beam_search": True}])
def test_a_request_that_meets_a_nan_in_its_own_output_fails(damaged, settings):
    assert_fails(damaged, SOUND, **DRAWING_IT, **settings)


def test_a_stream_raises_before_any_token_that_was_drawn_from_nan(one_bad_token):
    async def read(llm, seen):
        async for result in llm.generate({"prompt_token_ids": SOUND}, SamplingParams(**DRAWING_IT)):
            seen.append(result.outputs[0].token_ids)

    seen = []
    with AsyncLLM(one_bad_token, **SMALL) as llm, pytest.raises(RequestError, match=NOT_FINITE):
        asyncio.run(read(llm, seen))
    assert seen in ([], [[BAD]])  # a reader that falls behind gets only the error


@pytest.mark.parametrize(("step", "cached"), [(64, 0), (24, 0), (8, 16), (1, 16)])
@pytest.mark.thinned(2)
def test_only_chunks_before_the_nan_enter_the_prefix_cache(one_bad_token, healthy, step, cached):
    with LLM(one_bad_token, max_num_batched_tokens=step, **SMALL) as llm:
        assert_fails(llm, SPOILT)
        [after] = generate(llm, SOUND, logprobs=2)
        assert after.num_cached_tokens == cached
        assert bits(after) == bits(*generate(healthy, SOUND, logprobs=2))
        assert_fails(llm, SPOILT)


def test_a_nan_that_leaves_the_window_before_the_prompt_ends_is_still_an_error(tmp_path):
    folder = spoil(tiny_checkpoint(tmp_path, "mistral", sliding_window=4), EMBEDDING, (BAD, 3))
    with LLM(folder, **SMALL) as llm:
        assert_fails(llm, SPOILT)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_blocks_that_held_nan_give_later_requests_the_right_bits(checkpoint, one_bad_token, backend):
    options = SMALL | {"num_gpu_blocks_override": 4, "attention_backend": backend, "kernel_backend": backend}
    with LLM(one_bad_token, **options) as llm, LLM(checkpoint(), **options) as untouched:
        for length in (1, 17, 40):
            assert_fails(llm, [BAD] * 60)
            found, expected = (generate(one, SOUND[-length:], logprobs=2)[0] for one in (llm, untouched))
            assert bits(found) == bits(expected)


def test_a_step_that_runs_ahead_of_a_nan_harms_no_other_request(one_bad_token, healthy):
    prompts = [{"prompt_token_ids": SOUND[:9]}, {"prompt_token_ids": SOUND}]
    params = [SamplingParams(**DRAWING_IT), SamplingParams(**GREEDY, logprobs=1)]
    with LLM(one_bad_token, distributed_executor_backend="mp", **SMALL) as llm:
        with pytest.raises(RequestError, match=NOT_FINITE) as failure:
            llm.generate(prompts, params, use_tqdm=False)
        assert bits(failure.value.results[1]) == bits(*generate(healthy, SOUND, logprobs=1))
        assert bits(*generate(llm, SOUND[:9], logprobs=1)) == bits(*generate(healthy, SOUND[:9], logprobs=1))


def test_a_guessed_token_that_gives_nan_does_not_fail_a_sound_request(one_bad_token, healthy, monkeypatch):
    guesses = []
    monkeypatch.setattr(Repeats, "chances", lambda _, limit: [1.0] * limit)
    monkeypatch.setattr(Repeats, "following", lambda _, count: guesses.append(count) or [BAD] * count)
    with LLM(one_bad_token, **always_guessing(3), **SMALL) as llm:
        [found] = generate(llm, SOUND, logprobs=1)
    assert guesses and bits(found) == bits(*generate(healthy, SOUND, logprobs=1))


@pytest.mark.parametrize("part", ["k_proj", "v_proj"])
@pytest.mark.thinned(5)
def test_overflowing_float16_names_bfloat16_which_then_works(checkpoint, isa, part):
    folder = checkpoint()
    edit_tensors(folder, lambda tensors: tensors[f"model.layers.0.self_attn.{part}.weight"].mul_(50_000))
    with LLM(folder, dtype="float16", **SMALL) as llm:
        if isa in INTEGER_SETS:  # its cache holds integers and a scale, which do not overflow
            assert -100 < generate(llm, SOUND, logprobs=0)[0].outputs[0].cumulative_logprob < 0
            return
        for _ in range(2):
            with pytest.raises(RequestError, match=f"{NOT_FINITE}.*overflow float16.*--dtype bfloat16"):
                generate(llm, SOUND)
    with LLM(folder, dtype="bfloat16", **SMALL) as llm:
        [result] = generate(llm, SOUND, logprobs=0)
    assert -100 < result.outputs[0].cumulative_logprob < 0
