"""The same weights in each engine's format: a transformers folder and a GGUF file, at 16 or 4 bits."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from benchmarks.compare import shapes
from benchmarks.compare.shapes import SMOLLM2

GROUP = 32
ZERO_POINT = 8


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    gguf: Path  # bf16 where not quantized
    gguf_f16: Path  # OpenVINO reads no bf16


def prepare(model: str, bits: int, cache: Path) -> Checkpoint:
    dense, folder = cache / f"{model}-16", cache / f"{model}-{bits}"
    checkpoint = Checkpoint(folder, cache / f"{model}-{bits}.bf16.gguf", cache / f"{model}-{bits}.f16.gguf")
    if not (dense / "ready").exists():
        (shapes.write_folder if model in shapes.SHAPES else write_dense)(model, dense)
        (dense / "ready").touch()
    done = cache / f"{model}-{bits}.ready"
    if not done.exists() and model in shapes.SHAPES:
        for path, file_type in ((checkpoint.gguf, "BF16"), (checkpoint.gguf_f16, "F16")):
            subprocess.run([sys.executable, "-m", shapes.__name__, dense, path, file_type], check=True)
        done.touch()
    if not done.exists():
        if bits == 4:
            write_gptq(dense, folder)
        write_gguf(dense, checkpoint.gguf, bits, gguf.GGMLQuantizationType.BF16)
        write_gguf(dense, checkpoint.gguf_f16, bits, gguf.GGMLQuantizationType.F16)
        done.touch()
    return checkpoint


def write_dense(model: str, folder: Path) -> None:
    if model == "smollm2":
        network = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    else:  # Llama-3.2-1B's layers with SmolLM2's vocabulary
        config = AutoConfig.from_pretrained(
            SMOLLM2,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=16,
            num_attention_heads=32,
            num_key_value_heads=8,
            head_dim=64,
            initializer_range=0.02,
        )
        torch.manual_seed(0)
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder, max_shard_size="100GB")
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


def round_to_4_bits(weight: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Codes [N, K/32, 32] and scales [N, K/32] that Q4_0 and symmetric GPTQ both hold exactly."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 7.5).clamp(min=1e-4).half()
    codes = (groups / scales.float()[..., None]).round().add(ZERO_POINT).clamp(0, 15)
    return codes.to(torch.uint8).numpy(), scales.numpy()


def write_gptq(dense: Path, folder: Path) -> None:
    shutil.copytree(dense, folder, ignore=shutil.ignore_patterns("*.safetensors", "ready"), dirs_exist_ok=True)
    tensors = {}
    for name, weight in load_file(dense / "model.safetensors").items():
        if not name.endswith("_proj.weight"):
            tensors[name] = weight
            continue
        codes, scales = round_to_4_bits(weight)
        outputs, inputs = weight.shape
        pairs = codes.reshape(outputs, -1, 2)
        parts = {
            "qweight": (pairs[..., 0] | pairs[..., 1] << 4).view(np.int32).T,
            "qzeros": np.full((inputs // GROUP, outputs // 8), 0x77777777, np.int32),  # version 1 stores z - 1
            "scales": scales.T,
            "g_idx": np.arange(inputs, dtype=np.int32) // GROUP,
        }
        for part, array in parts.items():
            tensors[name.removesuffix("weight") + part] = torch.from_numpy(np.ascontiguousarray(array))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((dense / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": GROUP,
        "sym": True,
        "desc_act": False,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_gguf(dense: Path, path: Path, bits: int, dense_type: gguf.GGMLQuantizationType) -> None:
    config = AutoConfig.from_pretrained(dense)
    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, config, dense)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{'Q4_0' if bits == 4 else dense_type.name}"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(dense / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF interleaves a head's two rotary halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            data, kind = weight.float().numpy(), gguf.GGMLQuantizationType.F32
        elif bits == 4 and name.endswith("_proj.weight"):
            codes, scales = round_to_4_bits(weight)
            blocks = np.concatenate([scales[..., None].view(np.uint8), codes[..., :16] | codes[..., 16:] << 4], -1)
            data, kind = blocks.reshape(len(weight), -1), gguf.GGMLQuantizationType.Q4_0
        else:
            data, kind = gguf.quantize(weight.float().numpy(), dense_type), dense_type
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight",))), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe(writer: gguf.GGUFWriter, config: PreTrainedConfig, dense: Path) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)

    tokenizer = json.loads((dense / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocabulary))]
    )
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_pad_token_id(config.pad_token_id)
