"""Every architecture gives transformers' logits, through the public interface and on each CPU backend."""

import pytest
import torch
from core_engine import LLM, SamplingParams
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Gemma3ForConditionalGeneration

from tests.model.harness import TOKENS, Driver, assert_close, edit_json, edit_tensors, expected_logprobs
from tests.tiny import SMOLLM2, tiny_checkpoint

BACKENDS = ["reference", "cpu"]
AWKWARD = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "vocab_size": 331}
SLIDING, FULL = "sliding_attention", "full_attention"
MODELS = {
    "llama": ("llama", {"head_dim": 20}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama with an activation that kernels lack": ("llama", {"hidden_act": "relu"}),
    "mistral": ("mistral", {"sliding_window": 5, "num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"}),
    "mixtral": ("mixtral", {"sliding_window": 7, "num_local_experts": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gemma2": ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {"sliding_window": 6, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}),
    "phi3": ("phi3", {"sliding_window": 8, "partial_rotary_factor": 0.5}),
    "olmo": ("olmo", {"clip_qkv": 1.0}),
    "olmo2": ("olmo2", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "gpt_neox": ("gpt_neox", {}),
    "phimoe, whose stored names differ": ("phimoe", {"num_local_experts": 4}),
    "granite": ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.2}),
}


def prompt_logprobs(model, backend, tokens, count):
    """The `count` most likely tokens after each prefix, as (ids, logprobs)."""
    options = {"attention_backend": backend, "kernel_backend": backend, "max_num_batched_tokens": 9}
    with LLM(str(model), dtype="float32", device="cpu", max_model_len=64, num_gpu_blocks_override=64, **options) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=count, detokenize=False)
        results = llm.generate([{"prompt_token_ids": ids} for ids in (tokens[3:8], tokens)], params, use_tqdm=False)
    return results[1].prompt_logprobs[1:]


def assert_matches_transformers(model, backend, tokens=TOKENS):
    expected = expected_logprobs(model, tokens)
    found = prompt_logprobs(model, backend, tokens, 20)
    assert len(found) == len(tokens) - 1
    for row, position in zip(expected, found, strict=False):
        assert_close(torch.tensor([entry.logprob for entry in position.values()]), row[list(position)])
        assert int(row.argmax()) in position


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.thinned(3)
def test_tiny_awkward_models_match_transformers(tmp_path, name):
    model_type, settings = MODELS[name]
    folder = tiny_checkpoint(tmp_path, model_type, **AWKWARD | settings)
    assert_close(Driver(folder).logprobs(), expected_logprobs(folder))
    for backend in BACKENDS:
        assert_matches_transformers(folder, backend)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", ["mixtral", "gpt2", "gemma2", "qwen3_moe"])
def test_16_bit_weights_stay_close_with_either_type_of_activations(tmp_path, model_type, dtype):
    folder = tiny_checkpoint(tmp_path, model_type, dtype=getattr(torch, dtype))
    expected = expected_logprobs(folder)
    for activation_dtype in ("float32", dtype):
        assert (Driver(folder, activation_dtype=activation_dtype).logprobs() - expected).abs().median() < 0.05


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", [SMOLLM2, "openai-community/gpt2"])
@pytest.mark.thinned(3)
def test_real_models_match_transformers(model, backend):
    text = "The capital of France is Paris, and the capital of Italy is Rome."
    assert_matches_transformers(model, backend, AutoTokenizer.from_pretrained(model).encode(text))


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4.0},
        {"type": "dynamic", "factor": 2.0},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
        {
            "type": "longrope",
            "short_factor": [1.5] * 8,
            "long_factor": [4.0] * 8,
            "original_max_position_embeddings": 64,
        },
    ],
    ids=lambda scaling: str(next(iter(scaling.values()))) if scaling else "default",
)
def test_rope_settings_are_read_in_the_old_spelling_and_the_new(tmp_path, scaling):
    folder = tiny_checkpoint(tmp_path)
    untouched = expected_logprobs(folder)
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_theta=500.0, rope_scaling=scaling)
    expected = expected_logprobs(folder)
    assert not torch.allclose(expected, untouched, atol=0.01)
    assert_close(Driver(folder).logprobs(), expected)
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert_close(Driver(folder).logprobs(), expected)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "llama"])
def test_a_window_size_that_the_model_does_not_use_is_ignored(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type)
    edit_json(folder / "config.json", ["layer_types"], use_sliding_window=False, sliding_window=4, max_window_layers=0)
    assert_close(Driver(folder).logprobs(), expected_logprobs(folder))


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_stacked(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path / "separate", model_type)
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert_close(Driver(tmp_path / "stacked").logprobs(), expected_logprobs(folder))


def test_a_head_that_differs_from_the_embedding_it_is_said_to_be_tied_to_is_used(tmp_path):
    folder = tiny_checkpoint(tmp_path)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_close(Driver(folder).logprobs(), expected_logprobs(folder))


def test_a_tied_matrix_may_be_stored_under_the_name_of_the_head(tmp_path):
    folder = tiny_checkpoint(tmp_path, tie_word_embeddings=True)
    expected = expected_logprobs(folder)
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}))
    assert_close(Driver(folder).logprobs(), expected)


def test_gemma3_with_a_vision_tower_runs_on_text(tmp_path):
    text = AutoConfig.from_pretrained(tiny_checkpoint(tmp_path, "gemma3_text", sliding_window=6))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=text.to_dict(), vision_config=vision, initializer_range=0.2)
    torch.manual_seed(0)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_close(Driver(tmp_path).logprobs(), expected_logprobs(tmp_path))


def test_ids_past_the_tokenizers_vocabulary_can_be_generated(tmp_path):
    with LLM(str(tiny_checkpoint(tmp_path, vocab_size=384)), num_gpu_blocks_override=64) as llm:
        params = SamplingParams(max_tokens=3, temperature=0, logit_bias={380: 100}, logprobs=2)
        assert llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].token_ids == [380] * 3
