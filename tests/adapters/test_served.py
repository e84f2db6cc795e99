import shutil
from argparse import Namespace

import pytest
from core_engine import AsyncLLM, ConfigError
from core_engine.cli.lora_flags import lora_modules

from tests.adapters.made import PROMPT, SMALL, adapter
from tests.server.serving import server_thread
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters").resolve()


@pytest.fixture(scope="module")
def expected(root):
    base = tiny_checkpoint(root / "base")
    return {name: adapter(base, root / "open" / name, seed)[1] for seed, name in enumerate("ab")}


@pytest.fixture(scope="module")
def llm(root, expected):
    with AsyncLLM(root / "base", enable_lora=True, max_cpu_loras=2, **SMALL) as llm:
        yield llm


def logprobs(client, model):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    answer = client.post("/v1/completions", json=body).json()
    assert answer["model"] == model
    return pytest.approx(answer["choices"][0]["logprobs"]["token_logprobs"][1:], abs=1e-3)


def load(client, name, path, **more):
    return client.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more})


def test_every_api_answers_with_the_adapter_that_is_named(llm, root, expected):
    with server_thread(llm, lora_modules={name: str(root / "open" / name) for name in "ab"}) as client:
        base, *_, a, b = client.get("/v1/models").json()["data"]
        assert [(card["id"], card["parent"]) for card in (a, b)] == [("a", base["id"]), ("b", base["id"])]
        assert logprobs(client, "a") == expected["a"] != logprobs(client, base["id"])
        assert logprobs(client, "b") == expected["b"]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
        for route, body, text_of in (
            ("chat/completions", chat, lambda answer: answer["choices"][0]["message"]["content"]),
            ("messages", chat, lambda answer: answer["content"][0]["text"]),
            ("responses", {"input": "Hi", "max_output_tokens": 16}, lambda answer: str(answer["output"][0]["content"])),
        ):
            names = base["id"], "a", "b"
            answers = [
                client.post(f"/v1/{route}", json=body | {"model": name, "temperature": 0}).json() for name in names
            ]
            assert tuple(answer["model"] for answer in answers) == names
            assert len(set(map(text_of, answers))) == 3
        assert load(client, "c", root / "open/a").status_code == 403
        assert client.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).status_code == 403


def test_a_name_can_be_loaded_replaced_and_unloaded(llm, root, expected):
    with server_thread(llm, lora_folder=root / "open") as client:
        assert load(client, "x", "a").is_success and logprobs(client, "x") == expected["a"]
        assert "load_inplace" in load(client, "x", "b").text
        assert load(client, "x", root / "open/b", load_inplace=True).is_success
        assert logprobs(client, "x") == expected["b"]
        assert load(client, "y", "a").is_success and "--max-cpu-loras" in load(client, "z", "a").text
        assert client.post("/v1/unload_lora_adapter", json={"lora_name": "x"}).is_success
        assert client.post("/v1/completions", json={"model": "x", "prompt": "a"}).status_code == 404


def test_nothing_is_loaded_from_outside_the_folder(llm, root):
    shutil.copytree(root / "open/a", root / "private")
    (root / "open/link").symlink_to(root / "private")
    shutil.copytree(root / "open/a", root / "open/half", ignore=shutil.ignore_patterns("*.safetensors"))
    (root / "open/half/adapter_model.safetensors").symlink_to(root / "private/adapter_model.safetensors")
    with server_thread(llm, lora_folder=root / "open") as client:
        for path in root / "private", "../private", "link", "half", "owner/repository", "x" * 1000:
            refusal = load(client, "x", path)
            assert refusal.status_code == 400 and "--lora-folder" in refusal.text


@pytest.mark.parametrize(("name", "path", "said"), [("model", "open/a", "taken"), ("a", "base", "adapter_config")])
def test_a_wrong_flag_is_refused_before_the_model_loads(root, expected, name, path, said):
    with pytest.raises(ConfigError, match=said):
        lora_modules(Namespace(lora_modules=[(name, str(root / path))], download_dir=None), ["model"])
