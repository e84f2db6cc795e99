"""lm-eval, lighteval, FastChat and TRL, unchanged, on a host with no outside route.

They are installed into a temporary environment that also sees this one. VLLM_CALLERS names such an environment to
use instead.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import httpx
import pytest

from tests.distributed.hosts import kill_tree, wait_for
from tests.outside import environment_with

pytestmark = pytest.mark.slow

PROGRAMS = ["lm-eval==0.4.13", "lighteval==0.13.0", "fschat==0.2.36", "trl==1.21.0"]
# lighteval fails by itself beside xxhash 4 and huggingface-hub 2, which the newest transformers requires.
OLDER_LIBRARIES = ["huggingface-hub<2", "transformers==5.17.0", "xxhash<4"]
AS_VLLM = [sys.executable, "-m", "core_engine", "as-vllm", "--"]
PATIENCE = 1800
QUESTIONS = [
    ("The capital of France is", ["Rome", "Paris", "Berlin"], 1),
    ("One, two, three, four,", ["five", "nine", "blue"], 0),
    ("The opposite of hot is", ["green", "tall", "cold"], 2),
    ("The quick brown fox jumps over the lazy", ["dog", "table", "cloud"], 0),
    ("The capital of Australia is the city of", ["Sydney", "Canberra", "Perth"], 1),
    ("Seventeen times three is", ["twenty", "fifty-one", "three"], 1),
    ("The tallest mountain in Wales is", ["the Alps", "Snowdon", "Mount Everest"], 1),
]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if ready := os.environ.get("VLLM_CALLERS"):
        return Path(ready) / "bin/python"
    return environment_with(tmp_path_factory.mktemp("callers"), [*PROGRAMS, *OLDER_LIBRARIES]) / "bin/python"


@pytest.fixture(scope="module")
def model():
    from huggingface_hub import snapshot_download

    from tests.tiny import SMOLLM2

    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    lines = [json.dumps({"question": q, "choices": choices, "answer": answer}) for q, choices, answer in QUESTIONS]
    (folder / "test.jsonl").write_text("\n".join(lines))
    return folder


def scores_in(folder):
    [file] = folder.rglob("results*.json")
    return {
        (task, metric): value
        for task, metrics in json.loads(file.read_text())["results"].items()
        for metric, value in metrics.items()
        if isinstance(value, float)
    }


def test_lm_eval_gives_the_scores_of_its_transformers_backend(ray_host, python, model, questions, tmp_path):
    target = "{{choices[answer]}}"
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "predict": {"output_type": "loglikelihood", "doc_to_target": f" {target}"},
        "complete": {
            "output_type": "generate_until",
            "doc_to_target": f" {target}",
            "generation_kwargs": {"until": [",", "."], "max_gen_toks": 4, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        data = {"dataset_path": str(questions), "test_split": "test", "doc_to_text": "question"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **data, **task}))

    def scores(name, launcher, backend, arguments=""):
        ray_host.run(
            *(*launcher, python, "-m", "lm_eval", "--model", backend, "--device", "cpu"),
            *("--model_args", f"pretrained={model},dtype=float32,max_length=256{arguments}"),
            *("--tasks", ",".join(str(tmp_path / f"{task}.yaml") for task in tasks), "--output_path", tmp_path / name),
            timeout=PATIENCE,
        )
        return {key: value for key, value in scores_in(tmp_path / name).items() if "stderr" not in key[1]}

    expected = scores("transformers", [], "hf")
    print(expected)
    assert 0 < expected["choose", "acc,none"] < 1 and 0 < expected["complete", "exact_match,none"] < 1
    assert scores("one", AS_VLLM, "vllm") == pytest.approx(expected, rel=1e-3)
    assert scores("two", AS_VLLM, "vllm", ",data_parallel_size=2") == pytest.approx(expected, rel=1e-3)


@pytest.fixture
def lighteval_downloads_nothing(ray_host, python):
    """On import it fetches data for tasks that are not run here, unless files of these names exist."""
    for name in ("punkt/PY3", "punkt_tab"):
        (ray_host.home / "nltk_data/tokenizers" / name).mkdir(parents=True, exist_ok=True)
    [tasks] = python.parents[1].glob("lib/*/site-packages/lighteval/tasks/tasks")
    weights = tasks / "tinyBenchmarks.pkl"
    weights.touch()
    yield
    if not weights.stat().st_size:
        weights.unlink()


@pytest.mark.usefixtures("lighteval_downloads_nothing")
def test_lighteval_in_two_ray_tasks_gives_the_scores_of_its_transformers_backend(
    ray_host, python, model, questions, tmp_path
):
    def scores(launcher, backend, arguments):
        # It keeps its answers in the model's folder, and would reuse them.
        own_copy = shutil.copytree(model, tmp_path / f"model-{backend}", copy_function=os.symlink)
        common = f"model_name={own_copy},dtype=float32,override_chat_template=False"
        ray_host.run(
            *(*launcher, python, "-m", "lighteval", backend, f"{common},{arguments}", "choose|0,complete|0"),
            *("--custom-tasks", Path(__file__).with_name("lighteval_tasks.py"), "--output-dir", tmp_path / backend),
            environment={"QUESTIONS": str(questions)},
            timeout=PATIENCE,
        )
        return {key: value for key, value in scores_in(tmp_path / backend).items() if "stderr" not in key[1]}

    expected = scores([], "accelerate", "device=cpu,batch_size=1")
    print(expected)
    assert all(0 < score < 1 for score in expected.values())
    assert scores(AS_VLLM, "vllm", "data_parallel_size=2,max_model_length=256") == pytest.approx(expected)


def ask_fastchat(port, request):
    """Its stream's messages, or None while the worker is starting."""
    try:
        response = httpx.post(f"http://127.0.0.1:{port}/worker_generate_stream", json=request, timeout=120)
    except httpx.ConnectError:
        return None
    return [json.loads(message) for message in response.text.split("\0") if message]


def test_fastchat_streams_a_beam_search_past_a_sliding_window(ray_host, python, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.tiny import tiny_checkpoint

    folder = tiny_checkpoint(tmp_path / "mistral", "mistral", sliding_window=8)
    prompt = "Once upon a time there was a system, a user and an assistant who counted"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    beams = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, num_beams=3, max_new_tokens=16)
    expected = tokenizer.decode(beams[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    worker = ray_host.popen(
        *(*AS_VLLM, python, "-m", "fastchat.serve.vllm_worker", "--model-path", folder, "--no-register"),
        *("--host", "127.0.0.1", "--port", 21002, "--block-size", 4, "--dtype", "float32"),
        cwd=tmp_path,
    )
    request = {"prompt": prompt, "use_beam_search": True, "best_of": 3, "temperature": 0, "max_new_tokens": 16}
    messages = wait_for(
        lambda: worker.poll() is not None or ray_host.call(ask_fastchat, 21002, request | {"echo": False}), PATIENCE
    )
    assert worker.poll() is None
    kill_tree(worker.pid)
    assert (messages[-1]["text"], messages[-1]["finish_reason"]) == (expected, "length")
    assert messages[-1]["usage"]["completion_tokens"] == 16


def test_trl_trains_with_grpo_and_each_update_reaches_the_engine(ray_host, python, model, tmp_path):
    script, model = Path(__file__).with_name("grpo.py"), shutil.copytree(model, tmp_path / "model")
    # The engine takes the checkpoint's type, and bfloat16 would round most of the trainer's small steps away.
    config = json.loads((model / "config.json").read_text()) | {"torch_dtype": "float32"}
    (model / "config.json").write_text(json.dumps(config))
    steps = json.loads(ray_host.run(*AS_VLLM, python, script, model, tmp_path, timeout=PATIENCE).splitlines()[-1])
    print(steps)
    assert len(steps) == 3 and all(step["grad"] > 0 and step["gap"] < 1e-3 for step in steps)
