"""Writes each method's samples: layers that transformers or ModelOpt quantized, and what it dequantizes them to.

python make_samples.py
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

OUTPUTS, INPUTS = 16, 96


def random_weight():
    return torch.randn(OUTPUTS, INPUTS) * torch.rand(OUTPUTS, 1) * torch.rand(INPUTS) / 10


def fp8_by_transformers(weight, block, scale_fmt="float"):
    """The codes, their scales, and the values of both."""
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": weight}).values()
    return codes, scales, Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)


def fp8_samples():
    def sample(block, part="weight_scale_inv", change=lambda scales: scales, **options):
        codes, scales, expected = fp8_by_transformers(random_weight(), block, **options)
        return {"weight": codes, part: change(scales), "expected": expected}

    by_block = {"weight_block_size": [8, 32], "activation_scheme": "dynamic", "fmt": "e4m3"}
    static = {"input_scale": torch.tensor(0.5)}
    yield "tensor", {"activation_scheme": "static"}, sample(None, "weight_scale", torch.squeeze) | static
    yield "channel", {}, sample((1, INPUTS), "weight_scale")
    yield "blocks", by_block, sample((8, 32))
    yield "powers_of_two", by_block | {"scale_fmt": "ue8m0"}, sample((8, 32), scale_fmt="ue8m0")
    as_bytes = sample((1, 32), change=lambda scales: scales.view(torch.uint8), scale_fmt="ue8m0")
    yield "mxfp8", {"quant_method": "mxfp8"}, as_bytes
    whole = sample((8, 32))  # transformers takes only whole blocks, so these are cut afterwards
    yield "partial_blocks", by_block, whole | {part: whole[part][:13, :80] for part in ("weight", "expected")}
    yield "embedding_tensor", by_block, sample(None, "weight_scale", torch.flatten)
    yield "expert_blocks", by_block, sample((8, 32), "scale_inv")
    turned = sample((16, 16), "scale_inv", torch.t)
    yield "expert_transposed", {"weight_block_size": [16, 16]}, turned | {"weight": turned["weight"].T}


def mxfp4_of(weight):
    """As gpt-oss stores [..., outputs, inputs]."""
    quantized, scales = MXFP4QTensor.quantize(weight, block_size=32)
    shape = *weight.shape[:-1], weight.shape[-1] // 32
    return quantized._quantized_data.view(*shape, 16), scales.view(shape)


def mxfp4_samples():
    blocks, scales = mxfp4_of(random_weight())
    expected = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
    yield "expert", {"quant_method": "mxfp4"}, {"blocks": blocks, "scales": scales, "expected": expected}


def dequantized_by_modelopt(tensors):
    """A layer that it exported, by the types of its tensors."""
    codes, scale = tensors["weight"], tensors["weight_scale"]
    shape = torch.Size([*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)])
    if "weight_scale_2" in tensors:
        options = {"scale": scale, "double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(**options)
    if codes.dtype == torch.uint8:
        return MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32})
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    blocks = {-2: shape[0] // scale.shape[0], -1: shape[1] // scale.shape[2]} if scale.ndim == 4 else None
    scale = scale[:, 0, :, 0] if blocks else scale[:, None] if scale.ndim == 1 else scale
    return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale, block_sizes=blocks)


def modelopt_samples():
    def sample(algorithm, group_size, quantized, *scales):
        tensors = dict(zip(("weight_scale", "weight_scale_2"), scales, strict=False), weight=quantized._quantized_data)
        settings = {"quantization": {"quant_algo": algorithm, "group_size": group_size}}
        return algorithm.lower(), settings, tensors | {"expected": dequantized_by_modelopt(tensors)}

    yield sample("NVFP4", 16, *NVFP4QTensor.quantize(random_weight(), 16))
    yield sample("FP8", None, *FP8QTensor.quantize(random_weight()))
    quantized, scales = FP8QTensor.quantize(random_weight(), axis=0)
    yield sample("FP8_PER_CHANNEL_PER_TOKEN", None, quantized, scales.flatten())
    quantized, scales = FP8QTensor.quantize(random_weight(), block_sizes={-1: 8, -2: 8})
    yield sample("FP8_PB_WO", 8, quantized, scales[:, None, :, None])
    yield sample("MXFP8", 32, *MXFP8QTensor.quantize(random_weight()))
    quantized, scales = MXFP4QTensor.quantize(random_weight(), block_size=32)
    yield sample("W4A16_MXFP4", 32, quantized, scales.view(OUTPUTS, -1))


def main():
    torch.manual_seed(0)
    for method, samples in {"fp8": fp8_samples, "mxfp4": mxfp4_samples, "modelopt": modelopt_samples}.items():
        tensors, metadata = {}, {}
        for name, settings, parts in samples():
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
            metadata[name] = json.dumps(settings)
        save_file(tensors, Path(__file__).parents[1] / "engine_fp8" / f"{method}.safetensors", metadata)


if __name__ == "__main__":
    main()
