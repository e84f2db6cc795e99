"""A tiny random checkpoint of every architecture that transformers has."""

import copy
import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

MOST_PARAMETERS = 60_000_000
VOCAB, SPECIAL = 512, 32  # ids below SPECIAL are kept out of prompts and outputs
LAYERS, WINDOW, POSITIONS = 4, 24, 512
PROMPT_LENGTHS, NEW_TOKENS, CHUNK = (83, 29), 12, 37  # the prompts share steps, and both outgrow the window

# Sizes, given to every configuration that has a setting of that name.
SIZES = {
    name: size
    for size, names in [
        (VOCAB, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
        (POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len context_length"),
        (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"),
        (WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
        (128, "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width"),
        (192, "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff"),
        (192, "d_inner dim_ff dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size"),
        (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
        (4, "decoder_attention_heads encoder_attention_heads num_sliding_attention_heads"),
        (2, "num_key_value_heads num_kv_heads swa_num_key_value_heads"),
        (32, "head_dim d_head dim_head kv_channels swa_head_dim hidden_size_per_layer_input"),
        (16, "rotary_dim laurel_rank hc_lowrank"),
        # Experts
        (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts n_group num_expert_group"),
        (1, "topk_group first_k_dense_replace num_dense_layers num_shared_experts n_shared_experts"),
        (64, "moe_intermediate_size expert_ffn_hidden_size moe_hidden_size"),
        (96, "shared_expert_intermediate_size shared_intermediate_size shared_experts_intermediate_size"),
        (96, "moe_shared_expert_intermediate_size share_expert_dim"),
        # Latent and sparse attention
        (32, "kv_lora_rank q_lora_rank o_lora_rank v_head_dim qk_nope_head_dim index_head_dim indexer_head_dim"),
        (16, "qk_rope_head_dim index_topk indexer_budget"),
        (2, "index_n_heads index_num_heads indexer_n_heads o_groups"),
        # Recurrent layers
        (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size state_size"),
        (16, "mamba_chunk_size chunk_size"),
        (32, "mamba_d_head mamba_head_dim"),
        (8, "mamba_n_heads mamba_num_heads"),
        (4, "linear_num_value_heads linear_num_heads"),
        (2, "linear_num_key_heads n_groups"),
    ]
    for name in names.split()
}
# Towers for images and sound never run here, so they only have to be small.
TOWER_SIZES = {
    name: size
    for size, names in [
        (1, "num_hidden_layers depth num_layers encoder_layers conf_num_hidden_layers num_blocks"),
        (64, "hidden_size embed_dim d_model intermediate_size encoder_ffn_dim mlp_dim"),
        (128, "out_hidden_size text_hidden_size output_proj_dims"),
        (2, "num_attention_heads num_heads num_key_value_heads encoder_attention_heads"),
        (32, "head_dim"),
    ]
    for name in names.split()
}
# Features that defaults leave off, or too weak to show in a tiny model. Set wherever the setting exists.
FEATURES = {
    "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.11, "logits_scaling": 1.7,
    "logit_scale": 0.6, "routed_scaling_factor": 1.8, "moe_routed_scaling_factor": 1.8, "query_pre_attn_scalar": 48,
    "swiglu_limit": 1.5, "clip_qkv": 1.5, "use_qk_norm": True, "qk_layernorm": True, "use_sliding_window": True,
    "max_window_layers": 2, "is_decoder": True,
}  # fmt: skip
SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap")  # tightened where they are on


def pattern(*kinds):
    return [kinds[layer % len(kinds)] for layer in range(LAYERS)]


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


def declared(config):
    """The settings that a configuration's class declares, as opposed to those that it derives."""
    values = config.to_dict()
    return {field.name: values[field.name] for field in dataclasses.fields(config) if field.name in values}


def small_token_ids(settings):
    names = [name for name in settings if name.endswith(("_token_id", "_token_index"))]
    return {name: 3 + n for n, name in enumerate(names) if isinstance(settings[name], int | list)}


def text_settings(default):
    """Settings that make a text model tiny and keep what sets it apart."""
    old = declared(default)
    new = {name: value for name, value in (SIZES | FEATURES).items() if name in old} | small_token_ids(old)
    new |= {name: 2.0 if name.startswith("attn") else 5.0 for name in SOFT_CAPS if old.get(name)}
    if "kv_lora_rank" in old:  # latent attention has a key for every head, and derives head_dim
        new["num_key_value_heads"] = new["num_attention_heads"]
        new.pop("head_dim", None)
    depth = getattr(default, "num_hidden_layers", None)
    for name, value in old.items():
        if isinstance(value, list) and len(value) == depth:  # a value for each layer: keep one of each kind
            new[name] = pattern(*dict.fromkeys(value))
    return new


def tiny_config(default, tuned, text_type):
    """A tiny configuration of the same class as `default`, with its towers and other parts."""
    old = declared(default)
    if default.model_type == text_type:
        settings = text_settings(default) | TUNED.get(text_type, {}) | tuned
    else:
        settings = {name: size for name, size in TOWER_SIZES.items() if isinstance(old.get(name), int)}
        settings |= small_token_ids(old) | TUNED_TOWERS.get(default.model_type, {})
    for name in default.sub_configs.keys() - settings.keys():
        if isinstance(part := getattr(default, name, None), PreTrainedConfig):
            settings[name] = tiny_config(part, tuned, text_type)
    return type(default)(**copy.deepcopy(settings))


def build(case, folder):
    """Write the case's checkpoint, and return it as transformers loads it."""
    kind = case.partition(":")[0]
    default = CONFIG_MAPPING[kind]()
    config = tiny_config(default, TUNED.get(case, {}), default.get_text_config(decoder=True).model_type)
    auto = AutoModelForImageTextToText if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else AutoModelForCausalLM
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"still {count:,} parameters; add its sizes to SIZES or TUNED")
    torch.manual_seed(7)
    model = auto.from_config(config, dtype=torch.float32)
    # Norms start at one and biases at zero, where ignoring them would go unseen. Routers keep biases in buffers.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.randn_like(tensor) * 0.1
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
