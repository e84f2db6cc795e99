"""Writes random checkpoints with the layers of Mistral-7B: in bf16, in FP8 by blocks, and in ModelOpt's 4-bit floats.

python -m benchmarks.random_floats FOLDER [--layers 4]
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import MistralConfig, MistralForCausalLM

from tests.tiny import VOCAB_SIZE, tiny_tokenizer

Layer = dict[str, Tensor]


def random_bytes(outputs: int, width: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (outputs, width // 8)).view(torch.uint8)


def bf16(outputs: int, inputs: int) -> Layer:
    return {"weight": random_bytes(outputs, inputs).view(torch.int8).bfloat16().mul_(inputs**-0.5 / 128)}


def fp8(outputs: int, inputs: int) -> Layer:
    codes = (random_bytes(outputs, inputs) & 0xB7 | 0x40).view(torch.float8_e4m3fn)  # finite, from 2 to 240
    return {"weight": codes, "weight_scale_inv": (1 + torch.rand(outputs // 128, inputs // 128)) * inputs**-0.5 / 256}


def nvfp4(outputs: int, inputs: int) -> Layer:
    scales, overall = (1 + torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn), torch.tensor(inputs**-0.5 / 8)
    return {"weight": random_bytes(outputs, inputs // 2), "weight_scale": scales, "weight_scale_2": overall}


def mxfp4(outputs: int, inputs: int) -> Layer:
    exponents = torch.randint(117, 120, (outputs, inputs // 32), dtype=torch.uint8)
    return {"weight": random_bytes(outputs, inputs // 2), "weight_scale": exponents}


FORMATS: dict[Callable[[int, int], Layer], dict[str, Any] | None] = {
    bf16: None,
    fp8: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    mxfp4: {"quant_method": "modelopt", "quant_algo": "MXFP4"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    # With a tiny vocabulary, nearly every byte is in the format.
    config = MistralConfig(num_hidden_layers=args.layers, vocab_size=VOCAB_SIZE, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in MistralForCausalLM(config).state_dict().items()}
    for make, settings in FORMATS.items():
        folder = args.folder / make.__name__
        tensors: dict[str, Tensor] = {}
        for name, shape in shapes.items():
            parts = make(*shape) if "_proj" in name else {"weight": torch.randn(shape).bfloat16()}
            tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        if settings:
            config.quantization_config = settings
        config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    main()
