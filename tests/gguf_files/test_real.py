"""Real models, from llama.cpp's converter and quantizer, against transformers on the weights that `gguf` dequantizes.

llama-quantize and llama-tokenize must be on PATH. conda-forge's llama.cpp has them.
"""

import json
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import pytest
import torch
from core_engine import SamplingParams
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.gguf_files.llama_cpp import convert
from tests.gguf_files.scoring import assert_close, engine_logprobs, model_logprobs, started, tokenizer_of
from tests.tiny import SMOLLM2

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is absent")]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = "The capital of France is Paris, and in 1889 a tower of wrought iron was built there for the World's Fair."
TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 IQ3_S"


@pytest.fixture(scope="module")
def dense(llama_cpp, tmp_path_factory):
    """Gives a model's folder and its F16 file."""
    home = tmp_path_factory.mktemp("real")

    def converted(name):
        folder = snapshot_download(name, allow_patterns=["*.json", "model*.safetensors", "*.txt"])
        if not (path := home / f"{Path(name).name}.gguf").exists():
            assert not convert(llama_cpp, [(folder, path, "F16", {})])
        return folder, path

    return converted


def dequantized(folder, path):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config, stored = model.config, {one.name: one for one in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)

    def read(name):
        one = stored.pop(f"{name}.weight")
        return torch.tensor(gguf.dequantize(one.data, one.tensor_type))

    for name, parameter in model.named_parameters():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if "gate_up_proj" in name or "input_linear" in name:
            weight = torch.cat([read(f"{block}.ffn_gate_exps"), read(f"{block}.ffn_up_exps")], dim=1)
        elif "block_sparse_moe" in name:
            weight = read(f"{block}.ffn_gate_inp" if "router" in name else f"{block}.ffn_down_exps")
        else:
            weight = read(names.get_name(name.removesuffix(".weight")))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            half = config.hidden_size // config.num_attention_heads // 2
            weight = weight.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        parameter.data = weight
    assert not stored
    return model


@pytest.mark.parametrize(("name", "kind"), [*((SMOLLM2, kind) for kind in TYPES.split()), (GRANITE, "Q4_K_M")])
def test_a_quantized_file_agrees_with_its_dequantized_weights(dense, tmp_path, name, kind):
    (folder, whole), path = dense(name), tmp_path / "model.gguf"
    # Only SmolLM2's ffn_down is wide enough for blocks of 256, and llama.cpp's recipes would give it another type.
    exact = ["--tensor-type", f"ffn_down={kind}"] if name == SMOLLM2 and "F" not in kind.removeprefix("MXF") else []
    recipe = {"MXFP4": "Q8_0", "IQ3_S": "Q8_0"}.get(kind, kind)
    subprocess.run(["llama-quantize", *exact, whole, path, recipe], check=True, capture_output=True)
    assert kind.removesuffix("_M") in {one.tensor_type.name for one in gguf.GGUFReader(path).tensors}
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    with started(path) as llm:
        assert_close(engine_logprobs(llm, tokens), model_logprobs(dequantized(folder, path), tokens))
    path.unlink()


@pytest.mark.parametrize("name", [SMOLLM2, GRANITE])
def test_the_file_is_enough_to_chat(dense, name):
    folder, path = dense(name)
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    with started(path, max_model_len=256, kv_cache_memory_bytes=1 << 27, dtype="auto") as llm:
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=64))
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)
    assert result.prompt_token_ids == expected["input_ids"]
    assert "Paris" in result.outputs[0].text and result.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "baichuan", "aquila", "gpt-neox", "qwen35", "gemma-4"])
def test_a_long_text_gets_llama_tokenizes_ids(llama_cpp, tmp_path, name):
    path = llama_cpp / "models" / f"ggml-vocab-{name}.gguf"
    # llama.cpp takes Qwen's ordinary token "</s>" for an ending.
    text = "".join(topics.values())[:200_000] + " <s> a</s>\n b" * (name != "qwen35")
    (tmp_path / "text").write_text(text)
    command = ["llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape"]
    assert tokenizer_of(path).encode(text) == json.loads(subprocess.run(command, capture_output=True).stdout)
