import struct
import tracemalloc

import numpy as np
import pytest
from core_engine import ConfigError, PluginError
from core_engine.config.args import EngineArgs
from core_engine.registry import Registry, discover
from core_engine.registry.description import describe_model
from core_engine.registry.loaders import load_tokenizer
from gguf import GGMLQuantizationType

from tests.gguf_files.writing import write_llama

HUGE = struct.pack("<Q", 2**60)
EMBEDDING = b"token_embd.weight"


@pytest.fixture(scope="module")
def registry():
    return discover()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("whole") / "model.gguf").read_bytes()


def read(path, registry):
    return load_tokenizer(describe_model(EngineArgs(model=str(path)), registry), None, registry)


def patched(data, after, distance, new):
    start = data.index(after) + len(after) + distance
    return data[:start] + new + data[start + len(new) :]


DAMAGE = {
    "magic": (b"", 0, b"GGML", "begins with b'GGML'"),
    "version": (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
    "big-endian": (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
    "tensors": (b"GGUF", 4, HUGE, "count in it is wrong.* tensors"),
    "keys": (b"GGUF", 12, HUGE, "count in it is wrong.* keys"),
    "length of a key": (b"GGUF", 20, HUGE, "a size in it is wrong"),
    "a key that the file could hold": (b"GGUF", 20, struct.pack("<Q", 2**29), "header would take"),
    "type of a value": (b"general.architecture", 0, struct.pack("<I", 77), "77"),
    "tokens": (b"tokenizer.ggml.tokens", 8, HUGE, "elements in one array"),
    "length of a token": (b"tokenizer.ggml.tokens", 16, HUGE, "a size in it is wrong"),
    "dimensions": (EMBEDDING, 0, struct.pack("<I", 2**26), "header would take"),
    "rows": (EMBEDDING, 12, HUGE, "token_embd.weight ends at byte"),
    "part of a block": (EMBEDDING, 4, struct.pack("<Q", 63), "token_embd.weight has a shape"),
    "type of a tensor": (EMBEDDING, 20, struct.pack("<I", 999), "token_embd.weight has the unknown type 999"),
    "offset": (EMBEDDING, 24, HUGE, "token_embd.weight ends at byte"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_header_is_refused_in_little_memory(whole, registry, tmp_path, damage):
    *where, message = DAMAGE[damage]
    (good := tmp_path / "good.gguf").write_bytes(whole)
    read(good, registry)  # for the imports
    with (path := tmp_path / "model.gguf").open("wb") as file:
        file.write(patched(whole, *where))
        file.truncate(2**30)  # a hole, which takes no room
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=rf"model.gguf\b.*{message}"):
            read(path, registry)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_file_that_is_cut_off_anywhere_is_refused(whole, registry, tmp_path):
    for size in [*range(0, 8000, 97), len(whole) // 2, len(whole) - 1]:
        (path := tmp_path / "model.gguf").write_bytes(whole[:size])
        with pytest.raises(ConfigError, match="cut off" if size else "magic number"):
            read(path, registry)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7', and engine-gguf reads deepseek2, "),
        ({"general.architecture": "clip"}, "a vision projector"),
        ({"general.type": "adapter"}, "an adapter"),
        ({"general.architecture": None}, "lacks the key general.architecture"),
        ({"llama.block_count": 2**30}, "llama.block_count to 1073741824"),
        ({"llama.context_length": 2**30}, "llama.context_length"),
        ({"llama.embedding_length": 128}, "the 64 that token_embd.weight has"),
        ({"llama.attention.head_count": "two"}, "must be a whole number"),
        ({"llama.attention.head_count": 2**20}, "at most the model's width"),
        ({"llama.attention.key_length": 2**20}, "blk.0.attn_q.weight .* has shape"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, "must be finite"),
        ({"llama.attention.causal": False}, "llama.attention.causal to False, which engine-gguf does not implement"),
        ({"llama.pooling_type": 1}, "llama.pooling_type"),
        ({"llama.attention.clamp_kqv": 8.0}, "llama.attention.clamp_kqv"),
        ({"llama.rope.scaling.type": "novel"}, "llama.rope.scaling.type"),
        ({"llama.rope.dimension_count": 16}, "llama.rope.dimension_count"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
        ({"split.count": 2}, "part 1 of 2, and its name does not say so"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}, "tokenizer.ggml.pre to 'novel'"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["x y"]}, "cannot use the vocabulary"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase"),
        ({"tokenizer.ggml.scores": [0.0]}, "scores .* must be an array of 265"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_key_that_cannot_be_honoured_is_named(registry, tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        read(write_llama(tmp_path / "model.gguf", keys=keys), registry)


def test_a_packed_vector_is_refused(registry, tmp_path):
    def add(writer):
        writer.add_tensor("output.bias", np.zeros(68, np.uint8), raw_dtype=GGMLQuantizationType.Q8_0)

    with pytest.raises(ConfigError, match=r"output.bias .* has shape \[64\]"):
        read(write_llama(tmp_path / "model.gguf", edit=add), registry)


def test_more_experts_than_any_model_has_are_refused(registry, tmp_path):
    def add(writer):
        writer.add_tensor("blk.0.ffn_gate_inp.weight", np.zeros((1, 64), np.float32))

    with pytest.raises(ConfigError, match="expert_count"):
        read(write_llama(tmp_path / "model.gguf", keys={"llama.expert_count": 2**16 + 1}, edit=add), registry)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("blk.0.attn_q.scale", "F32", "tensor blk.0.attn_q.scale, which engine-gguf does not know"),
        ("blk.1.attn_q.weight", "F32", "tensor blk.1.attn_q.weight"),
        ("output.weight", "I32", "output.weight .* type I32"),
    ],
)
def test_a_tensor_that_cannot_be_honoured_is_named(registry, tmp_path, name, kind, message):
    def add(writer):
        writer.add_tensor(name, np.ones((2, 64), np.float32), raw_dtype=GGMLQuantizationType[kind])

    with pytest.raises(ConfigError, match=message):
        read(write_llama(tmp_path / "model.gguf", edit=add), registry)


def test_a_missing_part_is_named(registry, tmp_path):
    write_llama(tmp_path / "model.gguf", parts=4)
    (tmp_path / "model-00002-of-00003.gguf").unlink()
    with pytest.raises(ConfigError, match=r"model-00002-of-00003\.gguf is missing"):
        read(tmp_path / "model-00001-of-00003.gguf", registry)


@pytest.mark.parametrize("name", ["/model.gguf", "", ":Q8_0"])
def test_without_the_plugin_the_error_says_what_to_install(registry, tmp_path, name):
    write_llama(tmp_path / "model.gguf")
    without = Registry([[plugin for plugin in registry.plugins if plugin.name != "gguf"]])
    with pytest.raises(PluginError, match=r"install \./plugins/engine-gguf"):
        read(f"{tmp_path}{name}", without)
