"""Random Llama checkpoints of real shapes, written a layer at a time."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import LlamaConfig, PreTrainedTokenizerFast

FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "1b": dict(zip(FIELDS, (128256, 2048, 8192, 16, 32), strict=True), num_key_value_heads=8, tie_word_embeddings=True),
    "7b": dict(zip(FIELDS, (32000, 4096, 11008, 32, 32), strict=True), num_key_value_heads=32),
    "tiny": dict(zip(FIELDS, (256, 128, 128, 1, 4), strict=True), num_key_value_heads=2),
}
"""Those of Llama-3.2-1B and Llama-2-7B, and one for a dry run."""
GROUP = 128


def write(folder: Path, shape: str, device: str, *, four_bits: bool = False) -> Path:
    config = LlamaConfig.from_dict(SHAPES[shape] | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"})
    if four_bits:
        config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
    config.save_pretrained(folder)
    words = models.WordLevel({f"w{number}": number for number in range(config.vocab_size)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)

    width, inner = config.hidden_size, config.intermediate_size
    keys = SHAPES[shape]["num_key_value_heads"] * width // config.num_attention_heads
    projections = {"self_attn.q": (width, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    projections |= {"self_attn.o": (width, width), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    projections |= {"mlp.down": (width, inner)}
    files: dict[str, str] = {}

    def save(name: str, tensors: dict[str, Tensor]) -> None:
        save_file({key: tensor.cpu() for key, tensor in tensors.items()}, folder / name, {"format": "pt"})
        files.update(dict.fromkeys(tensors, name))

    def norms(*names: str) -> dict[str, Tensor]:
        return {f"{name}.weight": torch.ones(width, dtype=torch.bfloat16) for name in names}

    ends = norms("model.norm") | _dense("model.embed_tokens", config.vocab_size, width, device)
    if not config.tie_word_embeddings:
        ends |= _dense("lm_head", config.vocab_size, width, device)
    save("ends.safetensors", ends)
    for number in range(config.num_hidden_layers):
        layer = f"model.layers.{number}"
        tensors = norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
        for name, size in projections.items():
            tensors |= (_gptq if four_bits else _dense)(f"{layer}.{name}_proj", *size, device)
        save(f"layer-{number}.safetensors", tensors)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _dense(name: str, outputs: int, inputs: int, device: str) -> dict[str, Tensor]:
    return {f"{name}.weight": torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device) * inputs**-0.5}


def _gptq(name: str, outputs: int, inputs: int, device: str) -> dict[str, Tensor]:
    def words(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=device)

    return {
        f"{name}.qweight": words(inputs // 8, outputs),
        f"{name}.qzeros": words(inputs // GROUP, outputs // 8),
        f"{name}.scales": torch.full((inputs // GROUP, outputs), inputs**-0.5 / 8, dtype=torch.float16),
        f"{name}.g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }
