"""What makes any of transformers' configurations tiny, and keeps its features in sight."""

import re

VOCAB, SPECIAL = 512, 32  # ids below SPECIAL are kept out of prompts and outputs
LAYERS, WINDOW, POSITIONS = 4, 24, 512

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
# Checkpoints of one family differ in these, so a case of its own turns each the other way.
SWITCHES = (
    "tie_word_embeddings", "attention_bias", "attention_out_bias", "qkv_bias", "mlp_bias", "use_bias", "conv_bias",
    "use_conv_bias", "mamba_conv_bias", "mamba_proj_bias", "norm_topk_prob", "rope_interleave",
)  # fmt: skip
# Another case moves these away from one, where they change nothing.
FACTOR = re.compile(r"(multipliers?|_scale|scaling_factor)$")
SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts")
