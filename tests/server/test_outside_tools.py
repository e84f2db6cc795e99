"""Other people's programs against a real server. Each is looked for on PATH."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from core_engine.server.gate import POLLED_PATHS
from huggingface_hub import snapshot_download

from tests.pooling.checkpoints import tiny_model
from tests.server.serving import client_for, server_process, wait_until_idle
from tests.tiny import SMOLLM2, tiny_checkpoint

pytestmark = pytest.mark.slow

CHECKS = ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "100"]
PATIENCE = ["--request-timeout", "120", "--suppress-health-check", "all"]
PATHS_BY_MODEL = {
    "generator": """/v1/chat/completions /v1/completions /v1/responses /v1/responses/{id} /v1/messages
        /v1/messages/count_tokens /v1/models /v1/models/{name} /v1/load_lora_adapter /v1/unload_lora_adapter
        /tokenize /detokenize /tokenizer_info /health /ready /version /metrics""",
    "embedder": "/v1/embeddings /v1/score /v1/rerank",
    "classifier": "/classify /score /rerank /v2/rerank",
}
PATHS = [(kind, path) for kind, paths in PATHS_BY_MODEL.items() for path in paths.split()]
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


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """A client and the log. A pooling route gets past its first check only with a model of its kind."""
    program("schemathesis", "schemathesis")
    folder, kind = tmp_path_factory.mktemp(request.param), request.param
    flags = ["--enable-lora", "--lora-folder", folder, "--max-model-len", 128] if kind == "generator" else []
    tiny_checkpoint(folder) if kind == "generator" else tiny_model(folder, labels=int(kind == "classifier"))
    with server_process(folder / "log", folder, *flags) as (_, url), client_for(url) as client:
        assert client.get("/openapi.json").json()["paths"].keys() == {path for _, path in PATHS}
        yield client, folder / "log"


@pytest.mark.parametrize(("served", "path"), PATHS, indirect=["served"], scope="module")
def test_schemathesis_finds_no_server_error(served, path, tmp_path):
    client, log = served
    command = ["schemathesis", "run", str(client.base_url.join("/openapi.json")), "--include-path", path]
    before = len(log.read_text())
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py"))}
    subprocess.run([*command, *CHECKS, *PATIENCE], cwd=tmp_path, env=os.environ | hooks, check=True)
    wait_until_idle(client)
    lines = log.read_text()[before:]
    assert not re.search(r"Traceback| 5\d\d [\d.]+s", lines) and client.get("/ready").status_code == 200
    needs_a_name = "{" in path or "lora" in path
    assert path in POLLED_PATHS or (path.partition("{")[0] if needs_a_name else f" {path} 200 ") in lines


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
