"""A tiny checkpoint of each family, in Q8_0 from llama.cpp's converter, must still agree with transformers."""

import json

import pytest
import torch
from core_engine.testing.architecture.checkpoints import pattern, tiny_config, write_checkpoint
from engine_gguf.families import FAMILIES
from engine_gguf.header import read_header
from transformers import CONFIG_MAPPING

from tests.gguf_files.llama_cpp import convert
from tests.gguf_files.scoring import assert_close, engine_logprobs, file_logprobs, model_logprobs, started
from tests.model.harness import edit_json, edit_tensors
from tests.tiny import tiny_tokenizer
from tests.zoo.checkpoints import TUNED, TUNED_TOWERS, VOCAB, rope

TOKENS = torch.randint(32, 320, (60,), generator=torch.Generator().manual_seed(0)).tolist()
YARN = {"factor": 8.0, "original_max_position_embeddings": 64}
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
DELTA_NET = {"linear_value_head_dim": 32, "layer_types": pattern("linear_attention", "full_attention")}
FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}

# By the zoo's case: our plugin, and settings on top of the zoo's. Most are those that the converter takes for granted.
CASES = {
    "llama": ("llama", {}),
    "llama:tied_with_biases": ("llama", rope("yarn", **YARN)),
    "llama:fused": ("llama", rope("linear", factor=4.0) | {"attention_bias": True}),
    "smollm3": ("llama", {}),
    "mistral:no_window": ("llama", {}),
    "mixtral:no_window": ("mistral", {}),
    "ministral3": ("mistral", rope("yarn", **YARN, llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=0.7)),
    "qwen2:yarn": ("qwen2", {}),
    "qwen2_5_vl": ("qwen2", NO_WINDOW),
    "qwen3:tied": ("qwen3", {}),
    "qwen3_moe": ("qwen3", {"mlp_only_layers": []}),
    "qwen3_vl": ("qwen3", {}),
    "qwen3_vl_moe": ("qwen3", {}),
    "qwen3_5_text": ("qwen3_5", DELTA_NET),
    "qwen3_5_moe_text:fused": ("qwen3_5", DELTA_NET),
    "qwen3_next": ("qwen3_5", DELTA_NET),
    "gemma3_text:logit_cap": (
        "gemma3",
        {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32},
    ),
    "gemma4_text": ("gemma4", {}),
    "gemma4_text:moe": ("gemma4", {}),
    "gpt_oss": ("gpt_oss", rope("yarn", **YARN, truncate=False) | {"swiglu_limit": 7.0}),
    "granite": ("granite", {}),
    "granitemoe": ("granite", {}),
    "granitemoeshared": ("granite", {}),
    "granitemoehybrid": ("granite", {}),
    "granitemoehybrid:dense": ("granite", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granitemoehybrid:attention_only": ("granite", {"num_experts_per_tok": 0}),
    "bamba": ("mamba2", {}),
    "mamba2": ("mamba2", {"n_groups": 1}),
    "nemotron_h": ("nemotron_h", {"layers_block_type": ["mamba", "moe", "attention", "moe"], "moe_latent_size": 64}),
    "nemotron_h:dense": ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]}),
    "lfm2": ("lfm2", {}),
    "lfm2_moe": ("lfm2", {"routed_scaling_factor": 1.0}),
    "lfm3": ("lfm3", {}),
    "deepseek_v3": ("deepseek_v3", rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0)),
    "glm4_moe_lite": ("deepseek_v3", {"mlp_layer_types": ["dense", *["sparse"] * 3]}),
    "glm4_moe": ("glm4_moe", {}),
    "phi3:longrope": ("phi3", {"original_max_position_embeddings": 32}),
    "olmo2": ("olmo3", {}),
    "olmo3:yarn": ("olmo3", {}),
}


def write_case(case, folder):
    """Returns transformers' logprobs. Matrices have only three values, which Q8_0 holds exactly along either axis."""
    default = CONFIG_MAPPING[case.partition(":")[0]]()
    text_type = default.get_text_config(decoder=True).model_type
    settings = TUNED.get(text_type, {}) | TUNED.get(case, {}) | CASES[case][1]
    model = write_checkpoint(tiny_config(default, TUNED_TOWERS | {text_type: settings}), folder)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "conv1d" not in name:
                weight.copy_((weight * 8).round().clamp(-1, 1) * 127 / 1024)
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<unused {index}>" for index in range(len(tokenizer), VOCAB - 2)])
    tokenizer.save_pretrained(folder)
    as_published(folder / "config.json", case)
    return model_logprobs(model, TOKENS)


def as_published(path, case):
    """transformers saves some settings in another way than the checkpoints that the converter was written for."""
    stored = json.loads(path.read_text())
    if case.startswith("granitemoehybrid"):
        edit_json(path, layer_types=["mamba" if "linear" in kind else "attention" for kind in stored["layer_types"]])
    if case == "qwen3_vl_moe":
        edit_tensors(
            path.parent, lambda all: all.update({n: t.mT.contiguous() for n, t in all.items() if ".experts." in n})
        )
    if case == "bamba":
        edit_json(path, attn_rotary_emb=16)
    if case == "nemotron_h:dense":
        edit_json(
            path, drop=("num_experts_per_tok", "layers_block_type"), hybrid_override_pattern="M-*-", num_hidden_layers=4
        )


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    home, expected, jobs = tmp_path_factory.mktemp("families"), {}, []
    for number, case in enumerate(CASES):
        if case.partition(":")[0] in CONFIG_MAPPING:
            expected[case] = home / f"{number}.gguf", write_case(case, folder := home / str(number))
            jobs.append((folder, expected[case][0], "Q8_0", {"tiny": True} | (FUSED if "fused" in case else {})))
    return expected, convert(llama_cpp, jobs)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thinned(3)
def test_a_converted_family_agrees_with_transformers(converted, case):
    files, failures = converted
    if case not in files:
        pytest.skip("this release of transformers lacks the family")
    path, expected = files[case]
    assert str(path) not in failures, failures[str(path)]
    with started(path) as llm:
        assert llm.engine.model.architecture == CASES[case][0]
        assert_close(engine_logprobs(llm, TOKENS), expected)


def test_every_architecture_has_a_case(converted):
    assert {read_header(path)[0]["general.architecture"] for path, _ in converted[0].values()} == set(FAMILIES)


def test_workers_in_other_processes_share_a_file(converted):
    path, expected = converted[0]["qwen3_5_moe_text:fused"]
    assert_close(file_logprobs(path, TOKENS, tensor_parallel_size=2), expected)


def test_transformers_modules_run_a_file_too(converted):
    path, expected = converted[0]["llama"]
    assert_close(file_logprobs(path, TOKENS, model_impl="transformers"), expected)
