"""A made-up quantization format that stores a PackedWeight's own fields, to test the loader apart from any plugin."""

import shutil

import torch
from core_engine.model.matrix import round_to_nearest
from core_engine.plugin import CustomLinear, PackedWeight, QuantizationMethod

from tests.model.harness import edit_json, edit_tensors

FIELDS = ("codes", "scales", "zeros", "groups")


class Fields(QuantizationMethod):
    def read(self, *, layer):
        if "codes" not in layer.tensors:
            return None
        return PackedWeight(bits=4, **{field: layer.tensors[field] for field in FIELDS})

    def quantize(self, *, weight):
        return round_to_nearest(weight, 4)


class OwnLayer(Fields):
    def read(self, *, layer):
        packed = super().read(layer=layer)
        return packed and CustomLinear(forward=lambda x: x @ packed.dequantize().T)


def projections(name):
    return any(part in name for part in ("_proj", ".experts.", "_linear.", "feed_forward.w", ".c_attn", ".c_fc"))


def quantized_pair(folder, chosen=projections, *, scattered=False):
    """A copy of the checkpoint with the `chosen` layers packed. `folder` keeps the same values, dense."""
    packed = {}

    def round_in_place(tensors):
        for name, weight in tensors.items():
            if weight.ndim == 2 and chosen(name) and name.endswith("weight"):
                matrix = weight.T if ".c_" in name else weight
                order = torch.arange(matrix.shape[1])
                if scattered:
                    order = torch.randperm(len(order), generator=torch.Generator().manual_seed(len(packed)))
                rounded, back = round_to_nearest(matrix[:, order], 4), order.argsort()
                matrix.copy_(rounded.dequantize()[:, back])
                packed[name] = rounded.codes[:, back], rounded.scales, rounded.zeros, rounded.groups[back]

    def pack(tensors):
        for name, fields in packed.items():
            del tensors[name]
            stem = name.removesuffix("weight")
            tensors.update({stem + field: value.contiguous() for field, value in zip(FIELDS, fields, strict=True)})

    edit_tensors(folder, round_in_place)
    copy = shutil.copytree(folder, folder.with_name("packed"))
    edit_tensors(copy, pack)
    edit_json(copy / "config.json", quantization_config={"quant_method": "fields"})
    return copy
