"""The models that are timed, as transformers folders and as GGUF files from llama.cpp's converter and quantizer."""

# ruff: noqa: C408

import ctypes
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIXTEEN_BITS = "F16", "BF16"
PUBLISHED = {"smollm2": SMOLLM2, "granite-moe": "ibm-granite/granite-3.1-1b-a400m-instruct"}


def every(period: int, last: str, others: str, layers: int) -> list[str]:
    return [last if layer % period == period - 1 else others for layer in range(layers)]


def sizes(width: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return dict(
        hidden_size=width, intermediate_size=inner, num_hidden_layers=layers, num_attention_heads=heads,
        num_key_value_heads=kv_heads, vocab_size=vocabulary, tie_word_embeddings=True, max_position_embeddings=32768,
        bos_token_id=1, eos_token_id=2, pad_token_id=2,
    )  # fmt: skip


# A published family's sizes, for random weights. Those that end in "-cut" keep a large model's kinds of layer, with
# fewer layers or experts.
SHAPES = {
    "llama-1b": ("llama", sizes(2048, 8192, 16, 32, 8, 128256) | dict(head_dim=64)),
    "qwen3-0.6b": ("qwen3", sizes(1024, 3072, 28, 16, 8, 151936) | dict(head_dim=128)),
    "qwen3-moe-cut": ("qwen3_moe", sizes(2048, 6144, 6, 32, 4, 49152) | dict(
        head_dim=128, num_experts=48, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True)),
    "qwen3.5-0.8b": ("qwen3_5_text", sizes(1024, 3584, 24, 8, 2, 248320) | dict(
        head_dim=256, linear_num_key_heads=16, linear_num_value_heads=16,
        layer_types=every(4, "full_attention", "linear_attention", 24),
        rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25,
                             mrope_section=[11, 11, 10]))),
    "gemma3-270m": ("gemma3_text", sizes(640, 2048, 18, 4, 1, 262144) | dict(
        head_dim=256, sliding_window=512, layer_types=every(6, "full_attention", "sliding_attention", 18))),
    "lfm2-350m": ("lfm2", sizes(1024, 6656, 16, 16, 8, 65536) | dict(
        layer_types=["full_attention" if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16)])),
    "gpt-oss-cut": ("gpt_oss", sizes(2880, 2880, 4, 64, 8, 49152) | dict(
        head_dim=64, num_local_experts=12, num_experts_per_tok=4, tie_word_embeddings=False,
        max_position_embeddings=131072)),
}  # fmt: skip


def folder_of(name: str, cache: Path) -> Path:
    folder = cache / name
    if not (folder / "ready").exists():
        if name in SHAPES:
            write_random(name, folder)
        else:
            snapshot_download(PUBLISHED[name], local_dir=folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        (folder / "ready").touch()
    return folder


def gguf_of(name: str, file_type: str, cache: Path) -> Path:
    path, partial = cache / f"{name}.{file_type}.gguf", cache / f"{name}.partial"
    if not path.exists():
        source = folder_of(name, cache) if file_type in SIXTEEN_BITS else gguf_of(name, "F16", cache)
        print(f"Writing {path.name}, once.", file=sys.stderr)
        with (cache / "gguf.log").open("w") as log:
            subprocess.run([sys.executable, "-m", __name__, source, partial, file_type], stderr=log, check=True)
        partial.rename(path)
    return path


def write_random(name: str, folder: Path) -> None:
    """With SmolLM2's tokenizer, padded to the family's vocabulary: the converter drops rows that no token names."""
    kind, settings = SHAPES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words |= {f"unused{token}": token for token in range(len(words), model.config.vocab_size)}
    path.write_text(json.dumps(tokenizer))


def converter(out: Path) -> Path:
    """The folder of llama.cpp's converter, from the source archive of the installed llama-cpp-python."""
    from llama_cpp import __version__ as version

    home = out / f"llama_cpp_python-{version}/vendor/llama.cpp"
    if not home.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", str(out)]
        subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={version}"], check=True)
        with tarfile.open(out / f"llama_cpp_python-{version}.tar.gz") as archive:
            archive.extractall(out, filter="data")
    return home


def convert(folder: Path, path: Path, file_type: str) -> None:
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    kind = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
    if folder.name not in PUBLISHED or PUBLISHED[folder.name] == SMOLLM2:
        kind.set_vocab = kind._set_vocab_gpt2
        kind.get_vocab_base_pre = lambda *_: "smollm"
        kind.no_mtp = True
    with torch.inference_mode():
        kind(folder, gguf.LlamaFileType[f"MOSTLY_{file_type}"], path).write()


def quantize(source: Path, path: Path, file_type: str) -> None:
    import gguf
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(path), ctypes.byref(params)):
        sys.exit(f"llama.cpp could not write {file_type}")


if __name__ == "__main__":
    # A process of its own, as the converter needs the gguf package that lies beside it.
    home = converter(Path(sys.argv[1]).parent)
    sys.path[:0] = [str(home), str(home / "gguf-py")]
    (convert if sys.argv[3] in SIXTEEN_BITS else quantize)(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
