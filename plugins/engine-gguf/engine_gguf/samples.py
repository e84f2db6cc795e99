"""Tiny Llamas for the conformance kit, written and dequantized by the `gguf` package."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from core_engine.plugin import LoaderSample

_WIDTH, _INNER, _HEADS = 64, 96, 2
_PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "▁ab"]
_SHAPES = {
    "model.embed_tokens": (len(_PIECES), _WIDTH),
    **{f"model.layers.0.self_attn.{letter}_proj": (_WIDTH, _WIDTH) for letter in "qkvo"},
    **{f"model.layers.0.mlp.{part}_proj": (_INNER, _WIDTH) for part in ("gate", "up")},
    "model.layers.0.mlp.down_proj": (_WIDTH, _INNER),
    **{f"model.layers.0.{part}_layernorm": (_WIDTH,) for part in ("input", "post_attention")},
    "model.norm": (_WIDTH,),
}


def write_samples(folder: Path) -> Iterator[LoaderSample]:
    for name, kind, in_each_part in ("F16", "F16", 0), ("Q4_0 in three parts", "Q4_0", 4):
        (home := folder / kind).mkdir()
        writer = gguf.GGUFWriter(home / "llama.gguf", "llama", split_max_tensors=in_each_part)
        add_keys(writer)
        tensors = add_tensors(writer, gguf.GGMLQuantizationType[kind])
        write(writer)
        yield LoaderSample(
            name=name,
            path=min(home.iterdir()),
            settings={"model_type": "llama", "hidden_size": _WIDTH, "eos_token_id": [2]},
            tensors=tensors,
            token_ids={"ab b!": [1, *map(_PIECES.index, ["▁ab", "▁", "b", "<0x21>"])]},
        )


def add_keys(writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_INNER)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_PIECES)
    writer.add_token_scores([-float(index) for index in range(len(_PIECES))])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 6])


def add_tensors(writer: gguf.GGUFWriter, kind: gguf.GGMLQuantizationType) -> dict[str, torch.Tensor]:
    """Returns what they stand for."""
    names, random, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), np.random.default_rng(0), {}
    for module, shape in _SHAPES.items():
        its_kind = kind if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(random.normal(size=shape).astype(np.float32) / 8, its_kind)
        tensors[f"{module}.weight"] = torch.from_numpy(gguf.dequantize(stored, its_kind))
        if module.endswith(("q_proj", "k_proj")):  # the halves of each head take turns
            stored = stored[np.arange(_WIDTH).reshape(_HEADS, 2, -1).transpose(0, 2, 1).flatten()]
        writer.add_tensor(f"{names.get_name(module)}.weight", stored, raw_dtype=its_kind)
    return tensors


def write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
