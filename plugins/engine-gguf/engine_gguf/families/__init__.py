"""For each of llama.cpp's architectures, the function that undoes what its converter did."""

from collections.abc import Callable, Mapping

from core_engine.plugin import ConfigError

from engine_gguf.families import deepseek, gemma, granite, lfm, llama, mamba, qwen
from engine_gguf.files import Contents
from engine_gguf.translation import Translation

FAMILIES: Mapping[str, Callable[[Translation], str]] = {
    "deepseek2": deepseek.deepseek2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4moe": deepseek.glm4_moe,
    "gpt-oss": llama.gpt_oss,
    **dict.fromkeys(("granite", "granitehybrid", "granitemoe"), granite.granite),
    **dict.fromkeys(("lfm2", "lfm2moe"), lfm.lfm2),
    "lfm3": lfm.lfm3,
    "llama": llama.llama,
    "mamba2": mamba.mamba2,
    "mistral3": llama.mistral3,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), mamba.nemotron_h),
    "olmo2": llama.olmo2,
    "phi3": llama.phi3,
    **dict.fromkeys(("qwen2", "qwen2vl"), qwen.qwen2),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), qwen.qwen3),
    **dict.fromkeys(("qwen35", "qwen35moe"), qwen.qwen3_5),
    "qwen3next": qwen.qwen3_next,
    "smollm3": llama.smollm3,
}
_NO_MODELS = {
    "mmproj": "a vision projector (mmproj) alone",
    "clip-vision": "a vision projector (mmproj) alone",
    "adapter": "an adapter, and adapters are not applied",
    "imatrix": "an importance matrix",
}


def translate(contents: Contents) -> Translation:
    metadata = contents.metadata
    kind = "mmproj" if metadata.text("general.architecture", "") == "clip" else metadata.text("general.type", "model")
    if kind in _NO_MODELS:
        raise ConfigError(f"'{metadata.source}' is {_NO_MODELS[kind]}\n  fix: give the language model's own GGUF file")
    if (architecture := metadata.text("general.architecture")) not in FAMILIES:
        raise ConfigError(
            f"'{metadata.source}' has the architecture {architecture!r:.80}, and engine-gguf reads "
            f"{', '.join(FAMILIES)}\n  fix: give the model in transformers' format"
        )
    if not contents.tensors:
        raise ConfigError(f"'{metadata.source}' holds no tensors\n  fix: give it as `tokenizer`, beside a model")
    metadata.under("prism.").finish()  # weights in a rotated basis
    translation = Translation(contents, architecture)
    translation.set(model_type=FAMILIES[architecture](translation))
    translation.finish()
    return translation
