"""Writes engine_bitsandbytes/samples.safetensors and tests/on_load.safetensors with bitsandbytes' own layers.

Run it where bitsandbytes is installed: HF_HUB_OFFLINE=1 python make_samples.py
"""

import json
from pathlib import Path

import bitsandbytes
import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant
from safetensors.torch import save_file

SHAPE = (32, 128)


def four_bits(kind, *, nested=False, storage="uint8"):
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": kind,
        "bnb_4bit_use_double_quant": nested,
        "bnb_4bit_quant_storage": storage,
    }


CASES = {
    "nf4": (four_bits("nf4"), SHAPE),
    "fp4": (four_bits("fp4"), SHAPE),
    "double_quantization": (four_bits("nf4", nested=True), (72, 256)),  # more scales than one nested block holds
    "bf16_storage": (four_bits("nf4", nested=True, storage="bfloat16"), SHAPE),
    "blocks_across_rows": (four_bits("nf4"), (25, 96)),
    "int8": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, SHAPE),
}


def by_bitsandbytes(weight, settings):
    outputs, inputs = weight.shape
    if settings.get("load_in_8bit"):
        layer = bitsandbytes.nn.Linear8bitLt(inputs, outputs, bias=False, has_fp16_weights=False)
    else:
        layer = bitsandbytes.nn.Linear4bit(
            inputs,
            outputs,
            bias=False,
            quant_type=settings["bnb_4bit_quant_type"],
            compress_statistics=settings["bnb_4bit_use_double_quant"],
            quant_storage=getattr(torch, settings["bnb_4bit_quant_storage"]),
        )
    layer.weight.data = weight.float()  # it dequantizes to the type that it was given
    stored = {part: tensor.clone() for part, tensor in layer.to("cpu").state_dict().items()}
    if settings.get("load_in_8bit"):
        return stored, int8_vectorwise_dequant(stored["weight"], stored["SCB"])
    return stored, dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def main():
    torch.manual_seed(0)
    tensors = {}
    for name, (settings, shape) in CASES.items():
        stored, expected = by_bitsandbytes(torch.randn(shape) / 8, settings)
        tensors |= {f"{name}.{part}": t.contiguous() for part, t in (stored | {"expected": expected}).items()}
    metadata = {name: json.dumps(settings) for name, (settings, _) in CASES.items()}
    save_file(tensors, Path(__file__).parents[1] / "engine_bitsandbytes" / "samples.safetensors", metadata)

    dense = (torch.randn(101, 96) / 8).bfloat16()
    dense[4:6] = 0  # whole blocks without a scale
    _, expected = by_bitsandbytes(dense, four_bits("nf4"))
    save_file({"dense": dense, "expected": expected}, Path(__file__).with_name("on_load.safetensors"))


if __name__ == "__main__":
    main()
