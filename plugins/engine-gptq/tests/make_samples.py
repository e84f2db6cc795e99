"""Writes engine_gptq/samples.safetensors: layers that gptqmodel and auto-gptq round, pack and dequantize themselves.

Run it where both are installed: HF_HUB_OFFLINE=1 python make_samples.py
"""

import json
import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import gptqmodel
import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

# auto-gptq's __init__ fails beside transformers 5, and its packer does not need it.
sys.modules["auto_gptq"] = module_from_spec(find_spec("auto_gptq"))
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear  # noqa: E402
from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear as OldQuantLinear  # noqa: E402
from auto_gptq.quantization.quantizer import Quantizer  # noqa: E402

OUTPUTS, INPUTS = 32, 96
PARTS = ("qweight", "qzeros", "scales", "g_idx")


def rounded(weight, settings):
    """The arguments of a packer: a layer on the grid, its scales, its zero points and each input's group."""
    inputs = weight.shape[1]
    order = torch.randperm(inputs) if settings["desc_act"] else torch.arange(inputs)
    groups = (order // (inputs if settings["group_size"] == -1 else settings["group_size"])).int()
    layer, scales, zeros = torch.nn.Linear(inputs, len(weight), bias=False), [], []
    for group in groups.unique():
        grid = Quantizer()
        grid.configure(settings["bits"], perchannel=True, sym=settings["sym"])
        grid.find_params(weight[:, groups == group], weight=True)
        grid.scale = grid.scale.half().float()
        layer.weight.data[:, groups == group] = grid.quantize(weight[:, groups == group])
        scales.append(grid.scale)
        zeros.append(grid.zero)
    return layer, torch.cat(scales, dim=1), torch.cat(zeros, dim=1), groups


def by_auto_gptq(weight, settings, packer=QuantLinear):
    module = packer(settings["bits"], settings["group_size"], weight.shape[1], len(weight), bias=False)
    module.pack(*rounded(weight, settings))
    stored = {part: getattr(module, part) for part in PARTS} | {"scales": module.scales.half()}
    return stored, module(torch.eye(weight.shape[1])).T


def by_gptqmodel(weight, settings):
    shape = {key: settings[key] for key in ("bits", "group_size", "sym", "desc_act")}
    module = TorchLinear(in_features=weight.shape[1], out_features=len(weight), **shape)
    module.pack_original(*rounded(weight, settings))
    version_1 = settings["checkpoint_format"] == "gptq"
    if version_1:
        convert_gptq_v2_to_v1_format_module(module, gptqmodel.GPTQConfig(**shape))
    stored = {part: getattr(module, part).clone() for part in PARTS}
    if version_1:
        convert_gptq_v1_to_v2_format_module(module, settings["bits"], torch.int32)
    module.scales = module.scales.float()
    return stored, module.dequantize_weight().T


def settings_with(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False} | changes


def gptqmodel_settings(layout, **changes):
    return settings_with(
        checkpoint_format=layout, meta={"quantizer": [f"gptqmodel:{gptqmodel.__version__}"]}, **changes
    )


def weight_with_zero_point_0(rows=()):
    weight = torch.randn(OUTPUTS, INPUTS) / 8
    weight[list(rows)] = weight[list(rows)].abs()
    return weight


def cases():
    def by_old_auto_gptq(weight, settings):
        return by_auto_gptq(weight, settings, OldQuantLinear)

    for bits in (2, 3, 4, 8):
        yield f"v1_{bits}_bits", by_auto_gptq, settings_with(bits=bits), ()
        yield f"v1_{bits}_bits_zero_point_0", by_gptqmodel, gptqmodel_settings("gptq", bits=bits), (0, 3, 10, 15)
    # auto-gptq's packer overwrites the rest of a word after a zero point of 0, so only a word's last one is sound.
    yield "v1_zero_point_0_by_auto_gptq", by_old_auto_gptq, settings_with(), (7, 23)
    yield "v1_symmetric", by_auto_gptq, settings_with(sym=True), ()
    yield "v1_act_order", by_auto_gptq, settings_with(desc_act=True), ()
    yield "v1_one_group", by_auto_gptq, settings_with(group_size=-1), ()
    yield "v1_short_last_group", by_auto_gptq, settings_with(group_size=64), ()
    yield "v2_zero_point_0", by_gptqmodel, gptqmodel_settings("gptq_v2"), (0, 3, 10, 15)
    yield "v2_3_bits_act_order", by_gptqmodel, gptqmodel_settings("gptq_v2", bits=3, desc_act=True), ()


@torch.inference_mode()
def main():
    torch.manual_seed(0)
    tensors, metadata = {}, {}
    for name, pack, settings, positive_rows in cases():
        weight = weight_with_zero_point_0(positive_rows)
        stored, expected = pack(weight, settings)
        print(f"{name}: off by {(expected - weight).norm() / weight.norm():.3f}")
        tensors |= {f"{name}.{part}": t.contiguous() for part, t in (stored | {"expected": expected}).items()}
        metadata[name] = json.dumps(settings)
    save_file(tensors, Path(__file__).parents[1] / "engine_gptq" / "samples.safetensors", metadata)


if __name__ == "__main__":
    main()
