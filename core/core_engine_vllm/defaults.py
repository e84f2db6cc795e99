"""Arguments of vLLM 0.36 that this engine lacks. At vLLM's default each asks for nothing, and is accepted."""

from collections.abc import Mapping
from typing import Any

from core_engine import ConfigError

from core_engine_vllm.missing import lacks

_BY_DEFAULT: list[tuple[Any, str]] = [
    (
        False,
        """aggregate_engine_logging allow_deprecated_quantization calculate_kv_scales checkpoint_prepare_on_startup
        cudagraph_metrics data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
        disable_async_output_proc disable_chunked_mm_input disable_sliding_window enable_cumem_allocator enable_dbo
        enable_elastic_ep enable_ep_weight_filter enable_eplb enable_fault_tolerance enable_hc_sp
        enable_layerwise_nvtx_tracing enable_log_requests enable_logging_iteration_details
        enable_lora_embedding_modules enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint
        enable_mfu_metrics enable_mixed_moe_lora_format enable_mm_embeds enable_mm_processor_stats
        enable_moe_shared_loras enable_nccl_comm_suspend enable_prefill_hold enable_prompt_embeds
        enable_return_routed_experts enable_shm_tensor_arena enable_tower_connector_lora
        enable_trace_replay fail_on_environ_validation fully_sharded_loras interleave_mm_strings jit_monitor_verbose
        kv_cache_metrics kv_sharing_fast_prefill long_prefill_token_threshold_adaptive
        mm_encoder_fp8_scale_save_every_wrap mm_encoder_only monokernel ray_workers_use_nsight
        release_weight_page_cache return_sampling_mask shuffle_safetensors_files skip_mm_profiling skip_tokenizer_init
        sleep_mode_offload_cudagraph specialize_active_lora tokens_only use_fp64_gumbel use_replayssm""",
    ),
    (True, "mm_device_do_normalize scheduler_reserve_full_isl swa_bounded_replay use_tqdm_on_load"),
    (
        "auto",
        """all2all_backend linear_backend lora_dtype mamba_cache_dtype mamba_ssm_cache_dtype
        mm_processor_device moe_backend offload_backend sparse_indexer_topk_backend worker_cls""",
    ),
    ("", "allowed_local_media_path model_weights reasoning_parser worker_extension_cls"),
    (
        0,
        """cache_aware_admission_window cpu_offload_gb long_prefill_token_threshold mamba_cache_philox_rounds
        mm_ipc_gpu_memory_gb node_rank offload_group_size prefix_cache_retention_interval shutdown_timeout ubatch_size
        watermark""",
    ),
    (
        1,
        """dcp_kv_cache_interleave_size decode_context_parallel_size nnodes offload_num_in_group
        offload_prefetch_step prefill_context_parallel_size prefill_hold_max_wait prefill_hold_ttft_weight
        prefill_schedule_interval""",
    ),
    (
        {},
        """additional_config attention_config eplb_config kernel_config media_io_kwargs model_class_overrides
        model_loader_extra_config profiler_config structured_outputs_config""",
    ),
    ([], "cpu_offload_params kv_cache_dtype_skip_layers offload_params sleep_preserve_parameter_names"),
]

DEFAULTS: Mapping[str, Any] = {name: default for default, names in _BY_DEFAULT for name in names.split()} | {
    "async_scheduling_depth": 2,
    "cache_aware_admission_threshold": 0.5,
    "data_parallel_backend": "mp",
    "data_parallel_coordinator_startup_timeout_seconds": 120,
    "dbo_decode_token_threshold": 32,
    "dbo_prefill_token_threshold": 512,
    "dp_sync_interval": 16,
    "expert_placement_strategy": "linear",
    "ignore_patterns": ["original/**/*"],
    "jit_monitor_mode": "warn",
    "kv_cache_metrics_sample": 0.01,
    "kv_offloading_backend": "native",
    "lora_split_k_reduction": "atomic",
    "mamba_backend": "triton",
    "mamba_prefill_backend": "triton",
    "master_addr": "127.0.0.1",
    "master_port": 29501,
    "mm_encoder_fp8_scale_save_margin": 1.5,
    "mm_hasher_algorithm": "blake3",
    "mm_shm_cache_max_object_size_mb": 128,
    "mm_tensor_ipc": "direct_rpc",
    "optimization_level": 2,
    "per_request_spec_decode_metrics": "none",
    "performance_mode": "balanced",
    "pp_microbatch_min_tokens": 4096,
    "prefix_caching_hash_algo": "sha256",
    "pt_load_map_location": "cpu",
    "replayssm_buffer_len": 16,
    "scheduling_policy": "fcfs",
    "sleep_mode_backend": "cumem",
    "video_pruning_method": "evs",
}

_OFF_IN_THE_SERVER = """allow_credentials enable_force_include_usage enable_log_outputs enable_offline_docs
    enable_per_request_metrics enable_prompt_token_ids enable_request_id_headers enable_server_load_tracking
    enable_ssl_refresh exclude_tools_when_tool_choice_none log_error_stack return_tokens_as_token_ids
    trust_request_chat_template trust_request_mm_kwargs"""

SERVER_DEFAULTS: Mapping[str, Any] = dict.fromkeys(_OFF_IN_THE_SERVER.split(), False) | {
    "allowed_headers": ["*"],
    "allowed_methods": ["*"],
    "api_server_count": 1,
    "chat_template_content_format": "auto",
    "enable_log_deltas": True,
    "fingerprint_mode": "full",
    "middleware": [],
    "response_role": "assistant",
    "sse_keep_alive_interval": 0,
    "tool_parser_plugin": "",
}


def without_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any] = DEFAULTS) -> dict[str, Any]:
    """None is dropped under any name: it is the default of all of vLLM's other arguments."""
    for name, default in defaults.items():
        if (value := given.get(name)) is not None and (list(value) if isinstance(value, set) else value) != default:
            raise ConfigError(f"{lacks(f'{name}={value!r:.60}')}\n  fix: leave it out, or at its default, {default!r}")
    return {name: value for name, value in given.items() if name not in defaults and value is not None}
