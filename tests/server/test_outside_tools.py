"""Other people's programs against a real server. Each is looked for on PATH."""

import json
import os
import shutil
import subprocess

import pytest
from huggingface_hub import snapshot_download

from tests.server.serving import client_for, post, server_process, wait_until_idle
from tests.tiny import SMOLLM2

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a banana", "Berlin"], "label": 0},
    {"text": "Two plus two equals", "choices": ["five", "four", "twenty-two"], "label": 1},
    {"text": "Water freezes at zero degrees", "choices": ["of freedom", "north", "Celsius"], "label": 2},
    {"text": "Café owners sell", "choices": ["coffee", "crème brûlée", "tractors"], "label": 1},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False},
    },
}


def program(name, package):
    return shutil.which(name) or pytest.skip(f"needs `pip install {package}`")


def test_schemathesis_finds_no_server_error(tiny_folder, tmp_path):
    schemathesis = program("schemathesis", "schemathesis")
    with server_process(tmp_path / "log", tiny_folder, "--max-model-len", 128) as (_, url), client_for(url) as client:
        options = ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "100", "--request-timeout", "120"]
        options += ["--suppress-health-check", "all"]
        subprocess.run([schemathesis, "run", f"{url}/openapi.json", *options], cwd=tmp_path, check=True)
        assert post(client, "/v1/completions", prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
        wait_until_idle(client)
    log = (tmp_path / "log").read_text()
    assert "POST /v1/chat/completions 200" in log and "Traceback" not in log


def test_lm_eval_scores_as_its_own_transformers_backend_does(tmp_path):
    lm_eval = program("lm_eval", "'lm-eval[api,hf]'")
    model = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}, "test_split": "test"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "text", **data, **task}))

    def evaluate(backend, arguments, output):
        command = [
            lm_eval,
            "--model",
            backend,
            "--model_args",
            arguments,
            "--tasks",
            ",".join(TASKS),
            "--device",
            "cpu",
        ]
        command += ["--include_path", ".", "--batch_size", "4", "--log_samples", "--output_path", output]
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)
        files = [next((tmp_path / output).rglob(f"samples_{name}_*.jsonl")) for name in TASKS]
        chosen, written = ([json.loads(line)["filtered_resps"] for line in path.open()] for path in files)
        scores = [score for choices in chosen for score in choices]
        return [float(logprob) for logprob, _ in scores], [greedy for _, greedy in scores], written

    logprobs, greedy, written = evaluate("hf", f"pretrained={model},dtype=float32", "reference")
    with server_process(tmp_path / "log", model, "--dtype", "float32", "--max-model-len", 2048) as (_, url):
        for tokenizer in ("huggingface", "remote"):
            arguments = f"model={model},base_url={url}/v1/completions,tokenizer_backend={tokenizer}"
            assert evaluate("local-completions", arguments, tokenizer) == (
                pytest.approx(logprobs, abs=1e-3),
                greedy,
                written,
            )
