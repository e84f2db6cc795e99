"""Writes the checkpoints/ of FP8, MXFP4 and ModelOpt, as make_checkpoints.py does for older libraries.

transformers reads the first two itself for the expected values, and ModelOpt dequantizes its own.

    HF_HUB_OFFLINE=1 python -m tests.quantization.make_float_checkpoints [NAME...]
"""

import copy
import json
import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path

import modelopt.torch.quantization as modelopt
import torch
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from tests.quantization.keeping import ROOT, keep
from tests.tiny import VOCAB_SIZE, tiny_checkpoint

SAMPLES = runpy.run_path(str(ROOT / "plugins" / "engine-fp8" / "tests" / "make_samples.py"))


def save(dense, out, tensors, settings):
    out.mkdir()
    save_file({name: one.contiguous() for name, one in tensors.items()}, out / "model.safetensors", {"format": "pt"})
    config = json.loads((dense / "config.json").read_text()) | {"quantization_config": settings}
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def fp8(dense, out, block=(16, 32)):
    tensors = load_file(dense / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj", "_mqa.weight"))]:
        tensors[name], tensors[f"{name}_scale_inv"], _ = SAMPLES["fp8_by_transformers"](tensors[name], block)
    save(dense, out, tensors, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})
    reading = FineGrainedFP8Config(weight_block_size=block, dequantize=True)
    return AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, quantization_config=reading)


def mxfp4(dense, out):
    tensors = load_file(dense / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = SAMPLES["mxfp4_of"](tensors.pop(name).mT.contiguous())
    save(dense, out, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return AutoModelForCausalLM.from_pretrained(out, quantization_config=Mxfp4Config(dequantize=True)).float()


def by_modelopt(dense, out, *, recipe, only_side_file=False):
    model, ids = AutoModelForCausalLM.from_pretrained(dense), torch.randint(VOCAB_SIZE, (4, 64))
    export_hf_checkpoint(modelopt.quantize(model, copy.deepcopy(recipe), lambda model: model(ids)), export_dir=out)
    if only_side_file:  # as its early releases wrote them
        (out / "config.json").write_text((dense / "config.json").read_text())
    stored = load_file(out / "model.safetensors")
    weights = {name: tensor for name, tensor in stored.items() if "_scale" not in name}
    for name, weight in weights.items():
        stem = name.removesuffix("weight") if weight.ndim == 2 else f"{name}_"
        parts = {part: stored[stem + part] for part in ("weight_scale", "weight_scale_2") if stem + part in stored}
        if parts:
            turn = (lambda tensor: tensor.mT.contiguous()) if weight.ndim == 3 else (lambda tensor: tensor)
            layer = {part: turn(one) if one.ndim == 3 else one for part, one in (parts | {"weight": weight}).items()}
            weights[name] = turn(SAMPLES["dequantized_by_modelopt"](layer))
    save_file(weights, dense / "model.safetensors", {"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)


ONE_LAYER = {"num_hidden_layers": 1}
GPT_OSS = ONE_LAYER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "intermediate_size": 64}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "first_k_dense_replace": 0,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
WITH_CACHE = modelopt.utils.update_quant_cfg_with_kv_cache_quant(
    copy.deepcopy(modelopt.FP8_DEFAULT_CFG), modelopt.FP8_KV_CFG["quant_cfg"]
)
CASES = {
    "deepseek-moe-fp8-blocks": ("deepseek_v3", ONE_LAYER | DEEPSEEK, fp8),
    "gpt-oss-moe-mxfp4": ("gpt_oss", GPT_OSS, mxfp4),
    "gpt-oss-moe-modelopt-nvfp4": ("gpt_oss", GPT_OSS, partial(by_modelopt, recipe=modelopt.NVFP4_DEFAULT_CFG)),
    "llama-modelopt-fp8-side-file": ("llama", ONE_LAYER, partial(by_modelopt, recipe=WITH_CACHE, only_side_file=True)),
}


def make(name):
    model_type, config, write = CASES[name]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        dense, out = tiny_checkpoint(Path(scratch, "dense"), model_type, torch.bfloat16, **config), Path(scratch, "out")
        keep(name, out, write(dense, out))


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        make(name)
