"""Writes samples.safetensors: layers that compressed-tensors packed, with the values that it dequantizes them to.

    python make_samples.py

Release 0.21 has dropped act-order, so those samples stay as they are unless this runs beside release 0.13.
"""

import json
from functools import partial
from pathlib import Path
from unittest.mock import patch

import compressed_tensors
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.functional import pad

FILE = Path(__file__).parents[1] / "engine_compressed_tensors" / "samples.safetensors"
OUTPUTS, INPUTS = 12, 96
GROUPS = {"strategy": "group", "group_size": 32}
FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
CASES = {
    "w4": ("pack-quantized", {"num_bits": 4, **GROUPS}),
    "w4_asymmetric": ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}),
    "w8_channel": ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
    **{f"w{bits}": ("pack-quantized", {"num_bits": bits, "symmetric": False, **GROUPS}) for bits in (2, 3, 5, 6, 7)},
    "int8_channel_asymmetric": ("int-quantized", {"strategy": "channel", "symmetric": False}),
    "int8_tensor": ("int-quantized", {"strategy": "tensor"}),
    "int4_in_bytes": ("int-quantized", {"num_bits": 4, **GROUPS}),
    "fp8_tensor": ("float-quantized", {**FP8, "strategy": "tensor"}),
    "fp8_channel": ("float-quantized", {**FP8, "strategy": "channel"}),
    "fp8_partial_blocks": ("float-quantized", {**FP8, "strategy": "block", "block_structure": [8, 64]}),
    "mxfp8": ("mxfp8-quantized", {**FP8, **GROUPS, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}),
    "mxfp4": ("mxfp4-pack-quantized", {**FP4, **GROUPS, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {**FP4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    ),
    "embedding_w4": ("pack-quantized", {"num_bits": 4, **GROUPS}),
}
ACT_ORDER = {
    "act_order": ("pack-quantized", {"num_bits": 4, "actorder": "group", **GROUPS}),
    "act_order_asymmetric": ("pack-quantized", {"num_bits": 4, "actorder": "group", "symmetric": False, **GROUPS}),
}


def calibrated(weight, args):
    """Scales from each block's extremes, as the library's callers find them."""
    rows, columns = args.block_structure or (OUTPUTS if args.strategy == "tensor" else 1, args.group_size or INPUTS)
    blocks = (
        pad(weight, (0, -INPUTS % columns, 0, -OUTPUTS % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    )
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    overall = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero_point = calculate_qparams(low, high, args, global_scale=overall)
    state = {"weight_scale": scale, "weight_zero_point": zero_point}
    return state if overall is None else state | {"weight_global_scale": overall}


def in_float32():
    """The library unpacks 4-bit floats to bfloat16, and then computes in that."""
    from compressed_tensors.compressors.nvfp4 import base

    return patch.object(base, "unpack_fp4_from_uint8", partial(base.unpack_fp4_from_uint8, dtype=torch.float32))


def packed(weight, stored_as, scheme):
    compressor = BaseCompressor.get_value_from_registry(stored_as)
    stored = compressor.compress({"weight": weight, **calibrated(weight, scheme.weights)}, scheme)
    with in_float32():
        return stored, compressor.decompress(stored, scheme)["weight"].float()


def packed_in_act_order(weight, stored_as, scheme):
    order = (torch.randperm(INPUTS) // scheme.weights.group_size).int()
    state = {"weight": weight, "weight_g_idx": order, **calibrated(weight[:, order.argsort()], scheme.weights)}
    compressor = BaseCompressor.load_from_registry(stored_as)
    stored = compressor.compress({f"layer.{part}": tensor for part, tensor in state.items()}, {"layer": scheme})
    stored = {name.removeprefix("layer."): tensor for name, tensor in stored.items()}
    return stored, compressor.decompress_weight(dict(stored), scheme.weights)


def main():
    torch.manual_seed(0)
    tensors, metadata = {}, {}
    if FILE.exists():
        with safe_open(FILE, "pt") as file:
            names, metadata = file.keys(), file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    is_old = compressed_tensors.__version__.startswith("0.13")
    for name, (stored_as, settings) in (ACT_ORDER if is_old else CASES).items():
        target = "Embedding" if name.startswith("embedding") else "Linear"
        scheme = QuantizationScheme(targets=[target], weights=QuantizationArgs(**settings))
        weight = torch.randn(OUTPUTS, INPUTS) * torch.rand(OUTPUTS, 1) * torch.rand(INPUTS) / 10
        stored, expected = (packed_in_act_order if is_old else packed)(weight, stored_as, scheme)
        print(f"{name}: off by {(expected - weight).norm() / weight.norm():.3f}")
        tensors |= {f"{name}.{part}": t.contiguous() for part, t in (stored | {"expected": expected}).items()}
        metadata[name] = json.dumps({"format": stored_as, "config_groups": {"group_0": scheme.model_dump()}})
    save_file(tensors, FILE, metadata)


if __name__ == "__main__":
    main()
