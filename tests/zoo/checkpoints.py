"""A tiny random checkpoint of every architecture that transformers has. The kit has the general recipe."""

from core_engine.testing.architecture.checkpoints import pattern, tiny_config, write_checkpoint
from core_engine.testing.architecture.comparison import CHUNK, NEW_TOKENS, PROMPT_LENGTHS
from core_engine.testing.architecture.sizes import LAYERS, POSITIONS, SPECIAL, VOCAB, WINDOW
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

__all__ = ["CHUNK", "LAYERS", "NEW_TOKENS", "POSITIONS", "PROMPT_LENGTHS", "SPECIAL", "VOCAB", "WINDOW"]


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **settings}}


SLIDING = {"layer_types": pattern("sliding_attention", "full_attention")}
LINEAR = {"layer_types": pattern("linear_attention", "full_attention")}
CONV = {"layer_types": pattern("conv", "full_attention")}
NO_WINDOW = {"sliding_window": None}
YARN = rope("yarn", factor=8.0, original_max_position_embeddings=64)
MROPE = rope(mrope_section=[4, 6, 6])
GEMMA4 = {**SLIDING, "global_head_dim": 64, "final_logit_softcapping": 5.0}
GEMMA4_EDGE = {**GEMMA4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_LARGE = {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
GEMMA4_DENSE = {**GEMMA4_LARGE, "hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}
GEMMA3N = {**SLIDING, "num_kv_shared_layers": 2, "intermediate_size": 192}
LLAMA4 = {"moe_layers": [1, 3], "no_rope_layers": [1, 0, 1, 0], "floor_scale": 16}
MINISTRAL3 = rope("yarn", factor=16.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.3)

# Settings for the text model, by model type. "type:name" is one more case, added to the type's own settings.
TUNED = {
    "llama": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    "llama:yarn": YARN,
    "llama:dynamic": rope("dynamic", factor=4.0),
    "llama:linear": rope("linear", factor=4.0),
    "llama:tied_with_biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama4_text": LLAMA4,
    "mistral:no_window": NO_WINDOW,
    "mistral:layer_types": SLIDING,
    "ministral": SLIDING,
    "ministral3": {**MINISTRAL3, **NO_WINDOW},
    "mixtral:no_window": NO_WINDOW,
    "qwen2:yarn": {**YARN, "use_sliding_window": False},
    "qwen2_moe": {"mlp_only_layers": [0]},
    "qwen3:tied": {"tie_word_embeddings": True, "use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": [0], "norm_topk_prob": True, "use_sliding_window": False},
    "qwen3_moe:window": {"use_sliding_window": True},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "qwen2_vl_text": MROPE,
    "qwen2_5_vl_text": MROPE,
    "qwen3_vl_text": MROPE,
    "qwen3_vl_moe_text": MROPE,
    "gemma3_text": {
        **SLIDING,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        },
    },
    "gemma3_text:logit_cap": {"final_logit_softcapping": 5.0},
    "gemma3n_text": GEMMA3N,
    "gemma4_text": GEMMA4_EDGE,
    "gemma4_text:dense": GEMMA4_DENSE,
    "gemma4_text:moe": {**GEMMA4_DENSE, "enable_moe_block": True},
    "gemma4:dense": GEMMA4_DENSE,
    "gemma4:dense_with_vision_mask": {**GEMMA4_DENSE, "use_bidirectional_attention": "vision"},
    "gemma4_unified_text": GEMMA4_LARGE,
    "phi3:longrope": {
        **rope("longrope", partial_rotary_factor=0.75, short_factor=[1.5] * 12, long_factor=[4.0] * 12),
        "original_max_position_embeddings": 256,
    },
    "phimoe:longrope": rope(
        "longrope", short_factor=[1.5] * 16, long_factor=[4.0] * 16, short_mscale=1.2, long_mscale=1.4,
        original_max_position_embeddings=256,
    ),
    "glm4v_text": MROPE,
    "glm4v_moe_text": rope(mrope_section=[2, 3, 3], partial_rotary_factor=0.5),
    "glm5_next_text": {"qk_rope_head_dim": 0, "index_kpool": 4},
    "gpt_oss": YARN,
    "deepseek_v3": YARN,
    "granitemoehybrid": LINEAR,
    "granitemoehybrid:attention_only": {
        "layer_types": pattern("full_attention"), "position_embedding_type": "rope", "num_local_experts": 0,
    },
    "lfm2": CONV,
    "lfm2_moe": CONV,
    "smollm3": {"no_rope_layers": [1, 1, 1, 0], "use_sliding_window": False},
    "smollm3:window": {"use_sliding_window": True},
    "olmo3:yarn": {
        "rope_parameters": {
            "sliding_attention": rope()["rope_parameters"], "full_attention": YARN["rope_parameters"],
        },
    },
    "falcon_h1": {"mamba_d_ssm": 256, "key_multiplier": 0.5, "lm_head_multiplier": 0.7},
    "minimax_m2": rope(partial_rotary_factor=0.5),
    "minimax_m3_vl_text": {"mlp_layer_types": pattern("dense", "sparse")},
    "mellum:window": SLIDING,
    "hunyuan_v1_dense:alpha": rope("dynamic", alpha=1000.0, factor=1.0),
    "falcon:grouped": {"new_decoder_architecture": True},
    "cohere2_moe:sigmoid": {"expert_selection_fn": "sigmoid", "mlp_layer_types": pattern("dense", "sparse")},
    "laguna": {**SLIDING, "num_attention_heads_per_layer": pattern(8, 4)},
    "laguna:equal_heads": {"num_attention_heads_per_layer": pattern(4)},
    "cohere_compass_text": {
        **SLIDING, "rope_parameters": {"sliding_attention": MROPE["rope_parameters"], "full_attention": None},
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 128, "ffn_hidden_size": 128, "moe_top_k": 2},
    },
    "dots3_note_text": {"per_layer_config": {layer: {"kv_lora_rank": 64, "head_dim": 48} for layer in (1, 3)}},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gpt2:scaled_by_layer": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode:multi_head": {"multi_query": False},
    "gpt_neox:sequential": {"use_parallel_residual": False},
    "opt:projected": {"word_embed_proj_dim": 64, "do_layer_norm_before": False},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2, "head_dim": 16},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_embds": False, "local_attn_chunk_length": 128},
}  # fmt: skip
TUNED_TOWERS = {
    "inkling_vision": {"num_hidden_layers": 2, "patch_size": 4},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [8] * 4},
}

# Image-text-to-text types whose checkpoints people also run on text alone.
MULTIMODAL = """
    aya_vision cohere2_vision exaone4_5 glm4v glm4v_moe glm5_next idefics3 inkling_mm_model internvl kimi_k25 lfm2_vl
    lfm3_vl llava minicpmv4_6 minimax_m3_vl mistral3 mistral4 mistral_large4 muse_glimmer muse_spark qwen2_vl qwen2_5_vl
    qwen3_vl qwen3_vl_moe smolvlm step3p7
""".split()  # noqa: SIM905


def all_cases():
    kinds = [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(kind for kind in MULTIMODAL if kind in CONFIG_MAPPING)]
    return sorted({*kinds, *(case for case in TUNED if case.partition(":")[0] in kinds)})


def configuration(case):
    default = CONFIG_MAPPING[case.partition(":")[0]]()
    text_type = default.get_text_config(decoder=True).model_type
    return tiny_config(default, TUNED_TOWERS | {text_type: TUNED.get(text_type, {}) | TUNED.get(case, {})})


def build(case, folder):
    """Write the case's checkpoint, and return it as transformers loads it."""
    return write_checkpoint(configuration(case), folder)
