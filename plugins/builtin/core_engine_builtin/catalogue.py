"""The project's plugins that are installed apart, so that a model which needs one can say which."""

from core_engine.plugin import SeparatePlugin

PLUGINS = (
    SeparatePlugin("loader", "gguf", "engine-gguf", weight_files=("*.gguf", "*/*.gguf")),
    SeparatePlugin("attention", "flashinfer", "engine-flashinfer"),
    SeparatePlugin("attention", "flash_attn", "engine-flash-attn"),
    SeparatePlugin("quantization", "awq", "engine-awq", side_files=("quant_config.json",), aliases=("awq_marlin",)),
    SeparatePlugin(
        "quantization", "gptq", "engine-gptq", side_files=("quantize_config.json",), aliases=("gptq_marlin",)
    ),
    SeparatePlugin(
        "quantization", "bitsandbytes", "engine-bitsandbytes", settings_keys=("load_in_4bit", "load_in_8bit")
    ),
    SeparatePlugin("quantization", "compressed-tensors", "engine-compressed-tensors", aliases=("compressed_tensors",)),
    SeparatePlugin("quantization", "fp8", "engine-fp8", aliases=("mxfp8",)),
    SeparatePlugin("quantization", "gguf", "engine-gguf"),
    SeparatePlugin("quantization", "mxfp4", "engine-fp8"),
    SeparatePlugin(
        "quantization",
        "modelopt",
        "engine-fp8",
        side_files=("hf_quant_config.json",),
        settings_keys=("quant_algo",),
        aliases=("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
    ),
    SeparatePlugin("executor", "ray", "engine-ray"),
)
