"""Writes the checkpoints/ that llm-compressor quantizes, as make_checkpoints.py does for older libraries.

The expected values come from the library's own decompression, in float32, with activations left as they are.

    HF_HUB_OFFLINE=1 python -m tests.quantization.make_compressed_checkpoints [NAME...]
"""

import runpy
import sys
import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import decompress_module
from compressed_tensors.quantization import disable_quantization, preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM

from tests.quantization.keeping import ROOT, keep
from tests.tiny import VOCAB_SIZE, tiny_checkpoint

SAMPLES = runpy.run_path(str(ROOT / "plugins" / "engine-compressed-tensors" / "tests" / "make_samples.py"))


def group(preset, *targets, **weights):
    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = scheme.weights.model_copy(update=weights)
    return scheme


def recipe(*groups, ignore=("lm_head",), **options):
    named = {f"group_{index}": one for index, one in enumerate(groups)}
    return QuantizationModifier(config_groups=named, ignore=list(ignore), **options)


ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = ONE_LAYER | {"num_experts_per_tok": 2, "intermediate_size": 32}
ROUTERS = ("lm_head", r"re:.*\.(gate|router)$")
CASES = {
    "llama-compressed-mixed": (
        "llama",
        {},
        recipe(
            group("W4A16_ASYM", "Linear", group_size=32),
            group("FP8", r"re:.*\.self_attn\.[qk]_proj$"),
            group("W8A8", r"re:.*\.down_proj$"),
            group("W8A16", "model.layers.1.mlp.down_proj", "Embedding", group_size=None, strategy="channel"),
            ignore=["model.layers.0.mlp.up_proj"],
            kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"},
        ),
    ),
    "qwen3-moe-compressed-nvfp4": ("qwen3_moe", ONE_LAYER, recipe(group("NVFP4", "Linear"), ignore=ROUTERS)),
    "olmoe-compressed-mxfp4": ("olmoe", EXPERTS | {"num_experts": 4}, recipe(group("MXFP4", "Linear"), ignore=ROUTERS)),
}


def quantized(dense, out, modifier):
    """Saves it, and returns the model with the library's dequantized weights."""
    model = AutoModelForCausalLM.from_pretrained(dense)
    windows = [{"input_ids": ids} for ids in torch.randint(VOCAB_SIZE, (4, 64))]
    oneshot(model=model, recipe=modifier, dataset=torch.utils.data.DataLoader(windows), pipeline="basic")
    model.save_pretrained(out, save_compressed=True)
    for module in model.modules():
        if getattr(getattr(module, "quantization_scheme", None), "weights", None):
            if module.weight_scale.dtype == torch.bfloat16:
                scale = module.weight_scale.float()
                del module.weight_scale  # assigning would keep its type
                module.weight_scale = torch.nn.Parameter(scale)
            with SAMPLES["in_float32"]():
                decompress_module(module)
    if hasattr(model, "ct_decompress_hook"):
        model.ct_decompress_hook.remove()
    return model.apply(disable_quantization).float()


def make(name):
    model_type, config, modifier = CASES[name]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        dense, out = tiny_checkpoint(Path(scratch, "dense"), model_type, torch.bfloat16, **config), Path(scratch, "out")
        keep(name, out, quantized(dense, out, modifier))


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        make(name)
