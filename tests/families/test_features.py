"""What works for Llama works for every family on our decoder."""

import shutil

import pytest
import torch
from core_engine import LLM, SamplingParams
from core_engine.plugin import DeviceSpec
from core_engine_builtin.cpu.attention import CpuAttention
from core_engine_builtin.cpu.kernels import CpuKernels
from safetensors.torch import load_file

from tests.model.formats import Fields, OwnLayer, quantized_pair
from tests.model.harness import TOKENS, Driver, assert_close, edit_json
from tests.model.ranks import parallel_logprobs
from tests.model.test_runner import PretendAccelerator

FAMILIES = """
    qwen3_5 qwen3_5_moe_text qwen3_next gemma3_text gemma4_text gemma4_text:moe gpt_oss qwen3_moe qwen3_vl granite
    granitemoe granitemoehybrid lfm2 lfm2_moe lfm3 mamba2 nemotron_h deepseek_v3 glm4_moe phi3:longrope mistral3
    ministral3 olmo3 smollm3
""".split()  # noqa: SIM905
PROMPT = [40 + token for token in TOKENS]
CPU = {"attention": CpuAttention, "kernels": CpuKernels}

every_family = pytest.mark.parametrize("case", FAMILIES)


def logprobs_of(model, tokens=PROMPT):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def packed_copy(checkpoint, case, tmp_path):
    """A quantized checkpoint, and the logprobs that transformers gives with the same values."""
    folder, model = checkpoint(case)
    dense = shutil.copytree(folder, tmp_path / "dense")
    packed = quantized_pair(dense, scattered=True)
    assert any(name.endswith(".codes") for name in load_file(packed / "model.safetensors"))
    return packed, logprobs_of(type(model).from_pretrained(dense, attn_implementation="eager"))


@every_family
@pytest.mark.thinned(3)
def test_the_pytorch_bodies_give_the_same_answer_on_another_device(checkpoint, case):
    folder, model = checkpoint(case)
    driver = Driver(folder, worker=PretendAccelerator(spec=DeviceSpec(dtype="float32")))
    assert driver.setup.model.architecture != "transformers"
    assert driver.runner.cache_budget()
    driver.runner.allocate(num_blocks=[512] * len(driver.runner.bytes_per_block()))
    assert_close(driver.logprobs(PROMPT), logprobs_of(model))


@every_family
@pytest.mark.thinned(3)
def test_quantized_weights_match_on_one_rank_and_on_two(checkpoint, case, tmp_path):
    packed, expected = packed_copy(checkpoint, case, tmp_path)
    assert_close(Driver(packed, method=Fields, **CPU).logprobs(PROMPT), expected)
    assert_close(parallel_logprobs(packed, 2, PROMPT, method=Fields, **CPU), expected)


@pytest.mark.parametrize("case", ["qwen3_next", "granitemoehybrid", "nemotron_h", "olmo3", "gemma4_text:dense"])
def test_four_ranks_repeat_the_heads_that_are_too_few(checkpoint, case):
    folder, model = checkpoint(case)
    assert_close(parallel_logprobs(folder, 4, PROMPT), logprobs_of(model))


@pytest.mark.parametrize("case", ["qwen3_next", "deepseek_v3", "phi3"])
def test_a_format_with_its_own_layer_can_be_cut_into_pieces(checkpoint, case, tmp_path):
    packed, expected = packed_copy(checkpoint, case, tmp_path)
    assert_close(Driver(packed, method=OwnLayer).logprobs(PROMPT), expected)


@pytest.mark.parametrize("case", ["gpt_oss", "granitemoe", "gemma4_text:moe"])
def test_stacked_experts_are_quantized_on_load(checkpoint, case):
    folder, model = checkpoint(case)
    options = {"method": Fields, "quantization": "fields"}
    found = Driver(folder, **options, **CPU).logprobs(PROMPT)
    assert_close(found, Driver(folder, **options).logprobs(PROMPT))
    assert 1e-2 < (found - logprobs_of(model)).abs().mean() < 1


@every_family
@pytest.mark.thinned(4)
def test_beams_are_those_of_a_search_over_transformers_logits(checkpoint, case):
    folder, model = checkpoint(case)
    width, beams = 3, [(0.0, [])]
    for _ in range(5):
        best = [(score, tokens, logprobs_of(model, PROMPT + tokens)[-1].topk(width)) for score, tokens in beams]
        options = [
            (s + p, [*tokens, t]) for s, tokens, top in best for p, t in zip(*(x.tolist() for x in top), strict=True)
        ]
        beams = sorted(options, reverse=True)[:width]
    params = SamplingParams(n=width, use_beam_search=True, max_tokens=5, ignore_eos=True)
    with LLM(folder, block_size=4, max_model_len=64, max_num_seqs=4, max_num_batched_tokens=32) as llm:
        [result] = llm.generate({"prompt_token_ids": PROMPT}, params)
    assert [list(output.token_ids) for output in result.outputs] == [tokens for _, tokens in beams]
    assert [output.cumulative_logprob for output in result.outputs] == pytest.approx([s for s, _ in beams], abs=2e-3)


def test_a_hybrid_runs_in_two_processes(checkpoint):
    folder, model = checkpoint("qwen3_5_moe_text")
    params = SamplingParams(temperature=0, max_tokens=20, logprobs=0, ignore_eos=True)
    with LLM(folder, tensor_parallel_size=2, max_model_len=64, block_size=4) as llm:
        first, again = (llm.generate({"prompt_token_ids": PROMPT}, params)[0] for _ in range(2))
    tokens = list(first.outputs[0].token_ids)
    assert tokens == logprobs_of(model, PROMPT + tokens)[len(PROMPT) - 1 : -1].argmax(1).tolist()
    assert again.outputs == first.outputs and again.num_cached_tokens == 20


@pytest.mark.parametrize("case", ["phi3", "qwen3_moe:window", "mixtral", "ministral3"])
def test_layer_types_are_ignored_where_transformers_ignores_them(checkpoint, case, tmp_path):
    folder, model = checkpoint(case)
    folder = shutil.copytree(folder, tmp_path / "model")
    edit_json(folder / "config.json", sliding_window=6, layer_types=["sliding_attention", "full_attention"] * 2)
    expected = logprobs_of(type(model).from_pretrained(folder, attn_implementation="eager"))
    assert_close(Driver(folder).logprobs(PROMPT), expected)
