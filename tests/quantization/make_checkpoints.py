"""Writes checkpoints/: tiny models that the real libraries pack, each with the log-probabilities it must give.

Those come from transformers, in float32, on the weights that the same library dequantizes. Run it from the
repository's root, where autoawq, gptqmodel, auto-gptq and bitsandbytes are installed:

    HF_HUB_OFFLINE=1 python -m tests.quantization.make_checkpoints [NAME...]
"""

import json
import runpy
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch
from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm
from bitsandbytes.functional import QuantState, dequantize_4bit, int8_vectorwise_dequant
from gptqmodel import BACKEND, GPTQConfig, GPTQModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.quantization.keeping import ROOT, keep
from tests.tiny import VOCAB_SIZE, tiny_checkpoint

PACKERS = {
    name: runpy.run_path(str(ROOT / "plugins" / f"engine-{name}" / "tests" / "make_samples.py"))
    for name in ("awq", "gptq", "bitsandbytes")
}


def layer_of(tensors, name):
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}


def take_layers(folder, marker):
    """A checkpoint's dense tensors, and its quantized layers: those that have a tensor named `marker`."""
    tensors = load_file(folder / "model.safetensors")
    layers = {key.removesuffix(marker): None for key in tensors if key.endswith(marker)}
    dense = {key: value for key, value in tensors.items() if key.endswith((".weight", ".bias"))}
    return dense, {name: layer_of(tensors, name) for name in layers}


def whole_by_autoawq(dense, out):
    model = AutoAWQForCausalLM.from_pretrained(str(dense))
    calibration = torch.randint(VOCAB_SIZE, (4, 64)).tolist()
    model.quantize(quant_config={"q_group_size": 32}, calib_data=calibration, max_calib_seq_len=64, duo_scaling=False)
    model.save_quantized(str(out))
    weights, layers = take_layers(out, ".qweight")
    for name, parts in layers.items():
        weights[f"{name}.weight"] = dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32).T
    for key, scales in load_file(out / "model.safetensors").items():
        if key.endswith(".act.scales"):  # autoawq divides the activation by these on its way into c_proj
            weights[key.replace("act.scales", "c_proj.weight")] /= scales
    return weights


def whole_by_gptqmodel(dense, out, **settings):
    model = GPTQModel.load(str(dense), GPTQConfig(group_size=32, offload_to_disk=False, **settings))
    model.quantize([{"input_ids": ids, "attention_mask": [1] * 64} for ids in torch.randint(320, (16, 64)).tolist()])
    model.save(str(out))
    weights, layers = take_layers(out, ".qweight")
    modules = dict(GPTQModel.load(str(out), backend=BACKEND.GPTQ_TORCH, device="cpu").model.named_modules())
    for name, parts in layers.items():
        (module,) = [
            each for each in modules.values() if hasattr(each, "qweight") and each.qweight.equal(parts["qweight"])
        ]
        module.scales = parts["scales"].float()
        weights[f"{name}.weight"] = module.dequantize_weight().T
    return weights


def whole_by_bitsandbytes(dense, out, **settings):
    settings = BitsAndBytesConfig(**settings)
    AutoModelForCausalLM.from_pretrained(dense, quantization_config=settings, device_map="cpu").save_pretrained(out)
    weights, layers = take_layers(out, ".SCB" if settings.load_in_8bit else ".weight.absmax")
    for name, parts in layers.items():
        if settings.load_in_8bit:
            weights[f"{name}.weight"] = int8_vectorwise_dequant(parts["weight"], parts["SCB"])
        else:
            state = QuantState.from_dict(layer_of(parts, "weight"), device="cpu")
            state.dtype = torch.float32
            weights[f"{name}.weight"] = dequantize_4bit(parts["weight"], state)
    return weights


def layer_by_layer(dense, out, *, pack, settings, settings_file=None, file="model.safetensors", zero_biases=False):
    """For what the libraries' whole-model tools wrote only beside transformers 4, such as an expert at a time."""
    weights, stored = load_file(dense / "model.safetensors"), {}
    for key, weight in weights.items():
        if not key.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
            stored[key] = weight
            continue
        parts, weights[key] = pack(weight.float())
        if zero_biases:
            parts["bias"] = torch.zeros(len(weight), dtype=torch.float16)
        stored |= {key.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
    out.mkdir()
    save_file(stored, out / file, metadata={"format": "pt"})
    config = json.loads((dense / "config.json").read_text())
    if settings_file:
        (out / settings_file).write_text(json.dumps(settings, indent=2) + "\n")
    else:
        config["quantization_config"] = settings
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return weights


OLD_AWQ = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
OLD_GPTQ = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, "damp_percent": 0.01}
FP4 = PACKERS["bitsandbytes"]["four_bits"]("fp4", storage="bfloat16")
MIXED = {r"-:.*layers\.0\.self_attn\.k_proj": {}, r"+:.*layers\.1\.mlp\.up_proj": {"bits": 8, "group_size": 64}}
ONE_LAYER = {"num_hidden_layers": 1}

CASES = {
    "llama-awq": ("llama", {"num_key_value_heads": 4, "tie_word_embeddings": True}, whole_by_autoawq),
    "mixtral-awq-side-file": (
        "mixtral",
        ONE_LAYER,
        partial(
            layer_by_layer,
            pack=partial(PACKERS["awq"]["by_autoawq"], group_size=32),
            settings=OLD_AWQ,
            settings_file="quant_config.json",
        ),
    ),
    "starcoder2-awq": ("starcoder2", ONE_LAYER | {"num_key_value_heads": 4}, whole_by_autoawq),
    "mixtral-gptq": ("mixtral", ONE_LAYER, partial(whole_by_gptqmodel, desc_act=True)),
    "qwen3-gptq-v2-dynamic-head": (
        "qwen3",
        {},
        partial(whole_by_gptqmodel, format="gptq_v2", sym=False, dynamic=MIXED, lm_head=True),
    ),
    "mistral-gptq-act-order-side-file": (
        "mistral",
        {"intermediate_size": 96},  # on two ranks, a group straddles both
        partial(
            layer_by_layer,
            pack=partial(PACKERS["gptq"]["by_auto_gptq"], settings=OLD_GPTQ),
            settings=OLD_GPTQ,
            settings_file="quantize_config.json",
            file="gptq_model-4bit-32g.safetensors",
            zero_biases=True,
        ),
    ),
    "phi3-gptq-3-bits": ("phi3", ONE_LAYER, partial(whole_by_gptqmodel, bits=3)),
    "qwen2-nf4-double-skip-list": (
        "qwen2",
        {},
        partial(
            whole_by_bitsandbytes,
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=["lm_head", "model.layers.1.mlp.gate_proj"],
        ),
    ),
    "mixtral-fp4-bf16-storage": (
        "mixtral",
        ONE_LAYER,
        partial(layer_by_layer, pack=partial(PACKERS["bitsandbytes"]["by_bitsandbytes"], settings=FP4), settings=FP4),
    ),
    "gpt2-int8": ("gpt2", {"max_position_embeddings": 64}, partial(whole_by_bitsandbytes, load_in_8bit=True)),
}


def dequantized_model(dense, weights, model_type):
    if model_type == "gpt2":  # its dense layers hold [inputs, outputs]
        weights = {key: value.T if ".c_" in key and value.ndim == 2 else value for key, value in weights.items()}
    if model_type == "phi3":  # gptqmodel stores the halves of its fused layer apart
        halves = [weights.pop(f"model.layers.0.mlp.{half}_proj.weight") for half in ("gate", "up")]
        weights["model.layers.0.mlp.gate_up_proj.weight"] = torch.cat(halves)
    save_file({key: value.float().contiguous() for key, value in weights.items()}, dense / "model.safetensors")
    model, report = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or report["unexpected_keys"]:
        raise ValueError(f"the dequantized weights do not fit the model: {report}")
    return model


def make(name):
    model_type, config, write = CASES[name]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        dense, out = tiny_checkpoint(Path(scratch, "dense"), model_type, torch.float16, **config), Path(scratch, "out")
        keep(name, out, dequantized_model(dense, write(dense, out), model_type))


if __name__ == "__main__":
    # Once gptqmodel has seen a Mixtral, transformers builds every later one its way.
    for name in sorted(sys.argv[1:] or CASES, key=lambda name: "gptq" in name):
        make(name)
