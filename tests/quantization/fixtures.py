"""The committed checkpoints that make_checkpoints.py wrote, and the values that they must give."""

import json
import shutil
from pathlib import Path

import pytest
from core_engine import LLM, SamplingParams
from safetensors.torch import load_file, save_file

from tests.tiny import tiny_tokenizer

CHECKPOINTS = Path(__file__).with_name("checkpoints")
NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir() if folder.is_dir())


def copy_of(name, parent, *, settings=None, change=None):
    """A whole checkpoint, with other `settings`, or after `change` has had its way with the tensors."""
    folder = shutil.copytree(CHECKPOINTS / name, parent / name)
    tiny_tokenizer().save_pretrained(folder)
    if settings:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config))
    if change:
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def small_llm(folder, **options):
    return LLM(str(folder), **{"device": "cpu", "max_model_len": 64, "num_gpu_blocks_override": 16} | options)


def prompt_logprobs(llm, prompt):
    """For each position but the last, the 20 likeliest next tokens and the one that follows."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=20)
    (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return [{token: entry.logprob for token, entry in entries.items()} for entries in result.prompt_logprobs[1:]]


def assert_gives(llm, *, prompt, logprobs, tolerance=1e-3):
    for found, expected in zip(prompt_logprobs(llm, prompt.tolist()), logprobs[:-1].tolist(), strict=True):
        assert found == pytest.approx({token: expected[token] for token in found}, abs=tolerance)


def expected_of(name):
    return load_file(CHECKPOINTS / f"{name}.safetensors")
