"""Writes a checkpoint with bitsandbytes, in the form that transformers loads."""

import logging

import torch
from core_engine.plugin import ConfigError, LibraryCall, WriteJob
from torch import Tensor
from tqdm import tqdm

logger = logging.getLogger(__name__)

quantize_4bit = LibraryCall(
    "bitsandbytes.functional:quantize_4bit", positional=1, keywords=("blocksize", "compress_statistics", "quant_type")
)
state_tensors = LibraryCall("bitsandbytes.functional:QuantState.as_dict", positional=1, keywords=("packed",))
quantize_8bit = LibraryCall("bitsandbytes.functional:int8_vectorwise_quant", positional=1)

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def write_checkpoint(job: WriteJob) -> None:
    from transformers import AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    refuse_impossible(job)
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype="auto", trust_remote_code=job.trust_remote_code)
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and module is not model.get_output_embeddings()
    }
    if not layers:
        raise ConfigError(f"{type(model).__name__} has no layer that transformers would load with bitsandbytes")
    if any(weight.ndim == 3 for name, weight in model.named_parameters() if "experts" in name):
        logger.warning("the experts stay dense, as transformers loads them; --method gptq quantizes them too")

    tensors = model.state_dict()
    for name, module in tqdm(layers.items(), desc="Quantizing", unit="layer"):
        weight = tensors[f"{name}.weight"]
        weight = (weight.T if isinstance(module, Conv1D) else weight).contiguous()
        parts = four_bits(weight, job.group_size or 64) if job.bits == 4 else eight_bits(weight)
        tensors.update({f"{name}.{part}": tensor for part, tensor in parts.items()})
    model.config.quantization_config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": job.bits == 4,
        "load_in_8bit": job.bits == 8,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": str(model.dtype).removeprefix("torch."),
    }
    model.save_pretrained(job.out, state_dict=tensors)


def refuse_impossible(job: WriteJob) -> None:
    if job.bits not in (4, 8):
        raise ConfigError(f"bitsandbytes has 4 or 8 bits, not {job.bits}")
    if job.bits == 8 and job.group_size not in (None, -1):
        raise ConfigError("with 8 bits, bitsandbytes has one scale for a whole row\n  fix: leave out --group-size")
    if job.bits == 4 and job.group_size not in (None, *BLOCK_SIZES):
        raise ConfigError(f"bitsandbytes' group size is one of {list(BLOCK_SIZES)}, not {job.group_size}")


def four_bits(weight: Tensor, block: int) -> dict[str, Tensor]:
    packed, state = quantize_4bit(weight, blocksize=block, compress_statistics=True, quant_type="nf4")
    # Layers share their tables, and safetensors stores no tensor twice.
    parts = {f"weight.{part}": tensor.clone() for part, tensor in state_tensors(state, packed=True).items()}
    return {"weight": packed, **parts}


def eight_bits(weight: Tensor) -> dict[str, Tensor]:
    codes, scales, _ = quantize_8bit(weight.half())  # as Linear8bitLt does
    return {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
