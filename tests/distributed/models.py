"""Tiny real models, and the workers that run them."""

import json
import os

import psutil
import pytest
from core_engine import LLM, SamplingParams
from core_engine.executors.process import PROGRAM

from tests.quantization.fixtures import copy_of
from tests.tiny import tiny_checkpoint

PROMPTS = ["The capital of France is", "Once upon a time there was a system, a user and an assistant who", "one"]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0, prompt_logprobs=0)
SMALL = {"device": "cpu", "dtype": "float32", "max_model_len": 128, "num_gpu_blocks_override": 64}


def awq_mistral(parent):
    """autoawq's tensors for a Llama, which are named as a Mistral's are, behind a sliding window."""
    folder = copy_of("llama-awq", parent)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 8}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


CHECKPOINTS = {
    "dense": tiny_checkpoint,
    "mixtral": lambda parent: tiny_checkpoint(parent, "mixtral", num_key_value_heads=1),
    "awq": awq_mistral,
    "gptq-act-order": lambda parent: copy_of("mistral-gptq-act-order-side-file", parent),
    "bitsandbytes": lambda parent: copy_of("qwen2-nf4-double-skip-list", parent),
}


def answers(folder, **options):
    with LLM(folder, **SMALL | options) as llm:
        return llm.generate(PROMPTS, GREEDY, use_tqdm=False)


def logprobs_of(result):
    positions = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return [entry.logprob for position in positions for entry in position.values()]


def assert_alike(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.prompt, result.outputs[0].token_ids) == (wanted.prompt, wanted.outputs[0].token_ids)
        assert logprobs_of(result) == pytest.approx(logprobs_of(wanted), abs=1e-3)


def workers(backend):
    """This test's own, oldest first. Ray's are not its descendants, but only they share its host's scratch home."""
    if backend == "mp":
        candidates = psutil.Process().children(recursive=True)
    else:
        everyone = psutil.process_iter(["environ"], ad_value={})
        candidates = [p for p in everyone if (p.info["environ"] or {}).get("HOME") == os.environ["HOME"]]
    found = [p for p in candidates if PROGRAM in (p.as_dict(["cmdline"])["cmdline"] or ())]
    return sorted(found, key=lambda process: (process.create_time(), process.pid))
