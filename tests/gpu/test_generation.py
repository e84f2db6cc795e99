import pytest
import torch
from core_engine import LLM, ConfigError, SamplingParams
from core_engine.config.args import EngineArgs
from core_engine.registry import choose_backends, discover
from core_engine.registry.description import describe_model
from core_engine.registry.report import status_of

from tests.quantization import fixtures
from tests.tiny import tiny_checkpoint

ATTENTION = ["attention:triton", "attention:flashinfer", "attention:flash_attn"]
TRITON = {"attention_backend": "triton", "kernel_backend": "triton"}
REFERENCE = {"device": "cpu", "attention_backend": "reference", "kernel_backend": "reference"}
SMALL = {"max_model_len": 400, "max_num_seqs": 8, "max_num_batched_tokens": 320, "num_gpu_blocks_override": 128}
HEADS_OF_64 = {"hidden_size": 256, "intermediate_size": 512, "dtype": torch.bfloat16}


def generate(llm, prompts, tokens, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0} | settings)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def prompts_of(*lengths):
    return [[2 + (length + 7 * position) % 300 for position in range(length)] for length in lengths]


def logprobs_of(tokens, entries):
    return [entry[token].logprob for token, entry in zip(tokens, entries, strict=True)]


def assert_the_reference_agrees(folder, results, **options):
    """On the logprobs of the generated tokens: in bfloat16 a near tie may go either way."""
    with LLM(folder, **REFERENCE, **SMALL, **options) as reference:
        for result in results:
            tokens = list(result.outputs[0].token_ids)
            (scored,) = generate(reference, [[*result.prompt_token_ids, *tokens]], 1, prompt_logprobs=0)
            expected = logprobs_of(tokens, scored.prompt_logprobs[-len(tokens) :])
            assert logprobs_of(tokens, result.outputs[0].logprobs) == pytest.approx(expected, abs=0.15)


def available(plugin):
    (kind, name), registry = plugin.split(":"), discover()
    if not registry.has(kind, name) or status_of(registry.checker.load(registry.find(kind, name))[1]) == "unavailable":
        pytest.skip(f"{plugin} or its library is not installed")
    return name


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("qwen3", {}), ("mixtral", {"sliding_window": 6}), ("gemma2", {"sliding_window": 6})],
    ids=["qwen3", "mixtral", "gemma2"],
)
def test_a_tiny_model_generates_as_on_reference(device, tmp_path, model_type, config):
    folder, found = tiny_checkpoint(tmp_path, model_type, **config), []
    for backends in (TRITON | {"device": device}, REFERENCE):
        with LLM(folder, **SMALL | {"max_num_batched_tokens": 8, "block_size": 4}, **backends) as llm:
            found.append([result.outputs[0] for result in generate(llm, prompts_of(2, 11), 5)])
    for ours, expected in zip(*found, strict=True):
        assert ours.token_ids == expected.token_ids
        assert ours.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize("name", ["mixtral-gptq", "mistral-gptq-act-order-side-file", "qwen2-nf4-double-skip-list"])
def test_a_quantized_checkpoint_gives_its_librarys_logprobs(device, tmp_path, name):
    available("quantization:gptq" if "gptq" in name else "quantization:bitsandbytes")
    with fixtures.small_llm(fixtures.copy_of(name, tmp_path), device=device, dtype="float32", **TRITON) as llm:
        fixtures.assert_gives(llm, **fixtures.expected_of(name))


def test_a_plain_install_picks_triton_on_the_card(card, tmp_path, monkeypatch):
    monkeypatch.setenv("CORE_ENGINE_DISABLE_PLUGINS", "flashinfer,flash_attn")
    args = EngineArgs(model=str(tiny_checkpoint(tmp_path)))
    names = choose_backends(discover(), args, describe_model(args)).names
    assert (names["worker"], names["attention"], names["kernels"]) == ("cuda", "triton", "triton")


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_graphs_give_the_same_bits_as_eager_steps_of_their_size(card, tmp_path, model_type):
    folder, found = tiny_checkpoint(tmp_path, model_type, **HEADS_OF_64), []
    for eager in (False, True):
        with LLM(folder, device="cuda", enforce_eager=eager, **TRITON, **SMALL) as llm:
            results = generate(llm, prompts_of(9), 40) + generate(llm, prompts_of(3, 17, 60, 130), 40)
            found.append([(result.outputs[0].token_ids, result.outputs[0].cumulative_logprob) for result in results])
    assert found[0] == found[1]


@pytest.mark.parametrize("plugin", ATTENTION)
def test_padded_graphs_past_a_window_agree_with_reference(card, tmp_path, plugin):
    folder = tiny_checkpoint(tmp_path, "mistral", sliding_window=24, **HEADS_OF_64)
    with LLM(folder, device="cuda", attention_backend=available(plugin), **SMALL) as llm:
        results = generate(llm, prompts_of(3, 40, 270), 30)
    assert_the_reference_agrees(folder, results)


@pytest.mark.parametrize("plugin", ATTENTION)
def test_qwen2_in_bnb_4_bits_generates_with_graphs_and_prefix_caching(card, tmp_path, plugin):
    folder = tiny_checkpoint(tmp_path, "qwen2", **HEADS_OF_64)
    quantized, (prefix,) = {"quantization": available("quantization:bitsandbytes")}, prompts_of(260)
    with LLM(folder, device="cuda", attention_backend=available(plugin), **quantized, **SMALL) as llm:
        results = generate(llm, [prefix], 20) + generate(llm, [[*prefix, token] for token in (5, 6, 7)], 20)
    assert [result.num_cached_tokens for result in results] == [0, 256, 256, 256]
    assert_the_reference_agrees(folder, results, **quantized)


@pytest.mark.parametrize("model_type", ["qwen2", "mixtral"])
def test_nothing_compiles_after_start_up(card, tmp_path, monkeypatch, model_type):
    import triton

    folder, compiled = tiny_checkpoint(tmp_path, model_type, **HEADS_OF_64), []
    quantized = {"quantization": available("quantization:bitsandbytes")} if model_type == "qwen2" else {}
    limits = {"max_model_len": 400, "max_num_seqs": 300, "max_num_batched_tokens": 700}
    with LLM(folder, device="cuda", num_gpu_blocks_override=2000, **quantized, **limits, **TRITON) as llm:
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"]))
        for lengths in [1], [7], [33, 2], [100, 101], [390, 385], [3] * 300:
            for settings in {"logprobs": None}, {"temperature": 0.8, "top_p": 0.9, "prompt_logprobs": 3}:
                generate(llm, prompts_of(*lengths), 3, **settings)
        generate(llm, prompts_of(5, 6, 7), 3, temperature=1.0, repetition_penalty=1.2, logprobs=5)
    assert compiled == []


def test_two_cards_agree_with_reference(card, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    folder = tiny_checkpoint(tmp_path, **HEADS_OF_64)
    with LLM(folder, device="cuda", tensor_parallel_size=2, **TRITON, **SMALL) as llm:
        results = generate(llm, prompts_of(3, 40, 70), 30)
    assert_the_reference_agrees(folder, results)


def test_alone_on_the_card_a_full_budget_survives_the_heaviest_requests(card, tmp_path):
    # The cache never outgrows 256 sequences of the model's length, which at these shapes take 256 GiB.
    shape = {"num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    folder = tiny_checkpoint(tmp_path, vocab_size=128_000, max_position_embeddings=16384, **shape, **HEADS_OF_64)
    with pytest.raises(ConfigError, match=r"(?s)GiB.*raise gpu_memory_utilization"):
        LLM(folder, device="cuda", gpu_memory_utilization=0.0001, **TRITON)
    with LLM(folder, device="cuda", gpu_memory_utilization=0.99, **TRITON) as llm:
        heavy = {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 20}
        results = generate(llm, prompts_of(*range(2, 300)), 16, **heavy)
        generate(llm, prompts_of(500), 1, prompt_logprobs=20)
        free, total = torch.cuda.mem_get_info()
    assert {len(result.outputs[0].token_ids) for result in results} == {16}
    assert free < 0.1 * total
