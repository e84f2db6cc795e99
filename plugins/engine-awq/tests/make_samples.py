"""Writes engine_awq/samples.safetensors: layers that autoawq rounds, packs and dequantizes itself.

Run it where autoawq is installed: HF_HUB_OFFLINE=1 python make_samples.py
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from awq.modules.linear import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from safetensors.torch import save_file

CASES = {
    "groups_of_32": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, 32, (32, 96)),
    "old_settings": ({"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True}, 64, (32, 128)),
    "one_group": ({"quant_method": "awq", "bits": 4, "group_size": -1}, 96, (32, 96)),
}


def by_autoawq(weight, group_size):
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    grid = SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4)
    layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(grid, weight.half())
    module = WQLinear_GEMM.from_linear(layer, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    return module.state_dict(), dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, group_size).T


def main():
    torch.manual_seed(0)
    tensors = {}
    for name, (_, group_size, shape) in CASES.items():
        weight = torch.randn(shape) / 8
        weight[3] = weight[3].abs()  # its zero points are 0
        stored, expected = by_autoawq(weight, group_size)
        tensors |= {f"{name}.{part}": t.contiguous() for part, t in (stored | {"expected": expected}).items()}
    metadata = {name: json.dumps(settings) for name, (settings, _, _) in CASES.items()}
    save_file(tensors, Path(__file__).parents[1] / "engine_awq" / "samples.safetensors", metadata)


if __name__ == "__main__":
    main()
