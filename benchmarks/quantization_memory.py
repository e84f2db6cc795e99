"""Peak memory while a random 4-bit GPTQ checkpoint with Mistral-7B's shapes loads and generates.

python -m benchmarks.quantization_memory [--act-order] [--folder DIR]

It needs 4.2 GB of disk for the length of the run. The engine's arguments are the defaults, and the peak is the
resident size of its whole process, with torch and the cache. Exits 1 above 1.25 times the files plus 1 GB.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import MistralConfig

from tests.tiny import tiny_tokenizer

GROUP = 128


def random_linear(name: str, outputs: int, inputs: int, act_order: bool) -> dict[str, Tensor]:
    order = torch.randperm(inputs) if act_order else torch.arange(inputs)
    return {
        f"{name}.qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32),
        f"{name}.qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        f"{name}.scales": (torch.rand(inputs // GROUP, outputs) / 4 / inputs**0.5).half(),
        f"{name}.g_idx": (order // GROUP).int(),
    }


def write_checkpoint(folder: Path, layers: int, act_order: bool) -> None:
    config = MistralConfig(num_hidden_layers=layers, max_position_embeddings=32768, dtype="float16")
    config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": act_order}
    config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    width, inner = config.hidden_size, config.intermediate_size
    keys = config.num_key_value_heads * width // config.num_attention_heads
    shapes = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    tensors = {
        "model.embed_tokens.weight": torch.randn(config.vocab_size, width).half(),
        "lm_head.weight": (torch.randn(config.vocab_size, width) / width**0.5).half(),
        "model.norm.weight": torch.ones(width).half(),
    }
    for layer in range(layers):
        for name, shape in shapes.items():
            tensors |= random_linear(f"model.layers.{layer}.{name}", *shape, act_order)
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = torch.ones(width).half()
    save_file(tensors, folder / "model.safetensors")  # one file, as such checkpoints are published


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--act-order", action="store_true")
    parser.add_argument("--folder", help="where the checkpoint is written, if not the system's temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        # A child starts with its parent's peak, so this process must never hold the tensors.
        writer = multiprocessing.get_context("spawn").Process(
            target=write_checkpoint, args=(Path(folder), args.layers, args.act_order)
        )
        writer.start()
        writer.join()
        size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e9
        words = ["generate", folder, "The capital of France is", "--max-tokens", "8", "--temperature", "0"]
        engine = subprocess.Popen([sys.executable, "-m", "core_engine", *words], stdout=sys.stderr)
        _, status, usage = os.wait4(engine.pid, 0)
    if status:
        sys.exit("the engine failed")
    peak, limit = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 1.25 * size + 1
    print(f"files {size:.2f} GB, peak {peak:.2f} GB, limit {limit:.2f} GB")
    return int(peak > limit)


if __name__ == "__main__":
    sys.exit(main())
