"""The families that run on the core's own decoder, one file each, and the fallback through transformers."""

from core_engine.plugin import Descriptor, hookimpl

_PLAIN_WRAPPERS = "idefics3 internvl llava smolvlm"
"""Vision-language models that add nothing to their text model while there is no image."""

_FAMILIES = {
    "bert:Bert": "bert roberta xlm-roberta camembert",
    "deepseek_v3:DeepseekV3": "deepseek_v3 glm4_moe_lite",
    "gemma3:Gemma3": "gemma3_text gemma3",
    "gemma4:Gemma4": "gemma4_text gemma4 gemma4_unified_text gemma4_unified",
    "glm4_moe:Glm4Moe": "glm4_moe glm4v_moe_text glm4v_moe",
    "gpt_oss:GptOss": "gpt_oss",
    "granite:Granite": "granite granitemoe granitemoeshared granitemoehybrid",
    "lfm2:Lfm2": "lfm2 lfm2_moe lfm2_vl",
    "lfm3:Lfm3": "lfm3 lfm3_vl",
    "llama:Llama": f"llama smollm3 {_PLAIN_WRAPPERS}",
    "mamba2:Mamba": "mamba2 bamba",
    "mistral:Mistral": f"mistral ministral ministral3 mixtral mistral3 {_PLAIN_WRAPPERS}",
    "nemotron_h:NemotronH": "nemotron_h",
    "olmo3:Olmo3": "olmo3 olmo2",
    "phi3:Phi3": "phi3",
    "qwen2:Qwen2": f"qwen2 qwen2_vl_text qwen2_vl qwen2_5_vl_text qwen2_5_vl {_PLAIN_WRAPPERS}",
    "qwen3:Qwen3": f"qwen3 qwen3_moe qwen3_vl_text qwen3_vl qwen3_vl_moe_text qwen3_vl_moe {_PLAIN_WRAPPERS}",
    "qwen3_5:Qwen3_5": "qwen3_5_text qwen3_5 qwen3_5_moe_text qwen3_5_moe qwen3_next minicpmv4_6",
    "transformers:Transformers": "",
}


@hookimpl
def core_engine_architecture() -> list[Descriptor]:
    return [
        Descriptor(
            name=target.partition(":")[0],
            implementation=f"{__name__}.{target}",
            contract="1.1",
            model_types=tuple(model_types.split()),
        )
        for target, model_types in _FAMILIES.items()
    ]
