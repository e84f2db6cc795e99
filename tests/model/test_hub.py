"""The hub's faults, played by a stand-in on the loopback address."""

import json
import pickle
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
from core_engine import ConfigError
from core_engine.cli.batch.identity import identify
from core_engine.config.args import EngineArgs
from core_engine.model.checkpoint import Checkpoint
from core_engine.plugin import FolderLoader
from core_engine.registry.description import describe_model
from core_engine.registry.loaders import load_tokenizer
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.model.harness import Driver, assert_close, edit_json, expected_logprobs
from tests.model.hub import EVERYTHING, REPOSITORY, serving
from tests.tiny import CHAT_TEMPLATE, EOS, tiny_checkpoint

SHARD = "model-00002-of-00002.safetensors"
WHOLE = ({EOS, 7}, CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("llama"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.generation_config.eos_token_id = [EOS, 7]
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def hub(original, tmp_path, monkeypatch):
    with serving(shutil.copytree(original, tmp_path / "repository"), tmp_path / "cache", monkeypatch) as hub:
        yield hub


def start(**options):
    """Reads all that an engine reads, and returns the end-of-text ids and the template."""
    model = describe_model(EngineArgs(model=REPOSITORY, **options))
    tokenizer = load_tokenizer(model, options.get("tokenizer"))
    with Checkpoint(FolderLoader(spec=model.loader_spec).tensors(), model.source, show_progress=False):
        return model.eos_token_ids, tokenizer.chat_template


def test_download_dir_takes_every_file_and_serves_them_again_without_the_hub(hub, tmp_path, capfd):
    options = {"download_dir": str(tmp_path / "models"), "tokenizer": REPOSITORY}
    assert start(**options) == WHOLE
    assert list((tmp_path / "models").rglob(SHARD)) and not list((tmp_path / "cache").rglob("*.json"))
    assert "%|" not in capfd.readouterr().err
    hub.close()
    assert start(**options) == WHOLE


def with_transformers():
    AutoModelForCausalLM.from_pretrained(REPOSITORY)
    AutoTokenizer.from_pretrained(REPOSITORY)


def with_a_download():
    huggingface_hub.snapshot_download(REPOSITORY)


def cached(name):
    return Path(huggingface_hub.try_to_load_from_cache(REPOSITORY, name))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("generation_config.json", 429),
        ("generation_config.json", 503),
        ("generation_config.json", "reset"),
        ("generation_config.json", 403),
        ("chat_template.jinja", 429),
        ("chat_template.json", 502),
        ("config.json", 503),
        ("tokenizer.json", 500),
        ("tokenizer_config.json", 503),
        ("quantize_config.json", 429),
        ("model.safetensors.index.json", 503),
        (SHARD, "reset"),
    ],
)
def test_a_failed_download_is_an_error_and_never_a_missing_file(hub, name, fault):
    (hub.folder / "quantize_config.json").write_text("{}")
    (hub.folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    hub.faults[name] = fault
    with pytest.raises(ConfigError, match=rf"cannot fetch {name}.*{fault if fault != 'reset' else ''}.*\n  fix: "):
        start()
    assert sum(request.endswith(f"/{name}") for request in hub.requests) == 1
    hub.faults = {EVERYTHING: "reset"}
    with pytest.raises(ConfigError, match="try again"):
        start()
    hub.faults = {}
    assert start() == WHOLE


def test_a_file_that_never_comes_is_an_error(hub, monkeypatch):
    describe_model(EngineArgs(model=REPOSITORY))
    monkeypatch.setattr("core_engine.loaders.hub.PATIENCE", 0.2)
    hub.faults["chat_template.jinja"] = "silence"
    with pytest.raises(ConfigError, match=r"cannot fetch chat_template\.jinja"):
        start()


def test_a_404_is_a_missing_file(hub):
    hub.faults["generation_config.json"] = 404
    assert start() == ({EOS}, CHAT_TEMPLATE)


@pytest.mark.parametrize("fault", [429, "reset"])
def test_a_model_that_is_not_cached_needs_the_hub(hub, fault):
    hub.faults[EVERYTHING] = fault
    with pytest.raises(ConfigError, match="try again"):
        start()


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("fill", [start, with_transformers, with_a_download])
def test_a_cached_model_asks_a_failing_hub_once(hub, fill, recorded):
    hub.names_the_commit_in_a_404 = recorded
    fill()
    hub.faults[EVERYTHING], hub.requests = 503, []
    assert start() == WHOLE
    assert len(hub.requests) == 1


@pytest.mark.parametrize("outage", ["silence", "refusal", "offline mode"])
def test_a_cached_model_starts_without_the_network(hub, outage, monkeypatch, caplog):
    start()
    hub.faults[EVERYTHING] = "silence"
    if outage == "refusal":
        hub.close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline mode")
    began = time.monotonic()
    assert start() == WHOLE
    assert time.monotonic() - began < 15
    assert ("the hub failed" in caplog.text) == (outage != "offline mode")


def test_a_worker_asks_the_hub_nothing_about_a_cached_model(hub):
    start()
    model = pickle.loads(pickle.dumps(describe_model(EngineArgs(model=REPOSITORY))))
    hub.requests = []
    FolderLoader(spec=replace(model.loader_spec, trust_remote_code=True)).config()
    with Checkpoint(FolderLoader(spec=model.loader_spec).tensors(), model.source, show_progress=False):
        assert not hub.requests


@pytest.mark.parametrize("fill", [start, with_transformers])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "tokenizer.json", SHARD])
def test_a_half_cached_model_names_the_file_that_it_lacks(hub, fill, name):
    fill()
    cached(name).unlink()
    hub.faults[EVERYTHING] = "reset"
    with pytest.raises(ConfigError, match=f"cannot fetch {name}"):
        start()


def test_a_cached_model_need_not_have_the_usual_files(hub):
    hub.names_the_commit_in_a_404 = False
    (hub.folder / "generation_config.json").unlink()
    start()
    hub.faults[EVERYTHING] = "reset"
    assert start() == ({EOS}, CHAT_TEMPLATE)


def test_a_new_commit_is_taken_up(hub):
    start()
    hub.commit = "b" * 40
    edit_json(hub.folder / "generation_config.json", eos_token_id=9)
    assert start()[0] == {EOS, 9}
    hub.faults[EVERYTHING] = "reset"
    assert start()[0] == {EOS, 9}
    assert start(revision="a" * 40) == WHOLE


def test_a_checkpoints_own_code_runs_from_the_cache(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    expected = expected_logprobs(hub.folder)
    (hub.folder / "settings.py").write_text(
        "from transformers import LlamaConfig\nclass Settings(LlamaConfig):\n    model_type = 'from_the_hub'"
    )
    (hub.folder / "network.py").write_text(
        "from transformers import LlamaForCausalLM\nfrom .settings import Settings\n"
        "class Network(LlamaForCausalLM):\n    config_class = Settings"
    )
    classes = {"AutoConfig": "settings.Settings", "AutoModelForCausalLM": "network.Network"}
    edit_json(hub.folder / "config.json", model_type="from_the_hub", auto_map=classes, architectures=["Network"])
    start(trust_remote_code=True)
    hub.faults[EVERYTHING], hub.requests = 503, []
    assert_close(Driver(REPOSITORY, trust_remote_code=True).logprobs(), expected)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("alone", [True, False])
def test_a_repository_with_an_adapter_is_refused(hub, alone):
    (hub.folder / "adapter_config.json").write_text("{}")
    if alone:
        (hub.folder / "config.json").unlink()
    with pytest.raises(ConfigError, match=r"adapter_config\.json"):
        start()


LIST_OF_FILES = ""


def test_a_cached_configuration_is_no_cached_model_when_only_the_list_of_files_fails(hub):
    AutoConfig.from_pretrained(REPOSITORY)
    hub.faults[LIST_OF_FILES] = 429
    with pytest.raises(ConfigError, match=r"429.*try again"):
        start()


def test_a_template_that_nobody_has_looked_for_is_not_taken_for_absent(hub):
    for name in hub.files():
        if name.startswith(("config", "model")):
            huggingface_hub.hf_hub_download(REPOSITORY, name)
    hub.faults[LIST_OF_FILES] = 429
    assert start() == WHOLE


def test_a_cached_tokenizer_needs_no_weights(hub, original):
    AutoTokenizer.from_pretrained(REPOSITORY)
    hub.faults[EVERYTHING] = 503
    assert load_tokenizer(describe_model(EngineArgs(model=str(original))), REPOSITORY).chat_template == CHAT_TEMPLATE


def test_updates_that_fail_leave_the_model_that_was_whole(hub):
    start()
    edit_json(hub.folder / "generation_config.json", eos_token_id=9)
    for letter in "bc":
        hub.commit, hub.faults = letter * 40, {SHARD: 503}
        with pytest.raises(ConfigError, match=f"cannot fetch {SHARD}"):
            start()
    hub.faults = {EVERYTHING: "reset"}
    assert start() == WHOLE


def test_a_run_knows_a_tokenizer_on_the_hub_by_its_commit(hub, original):
    args = EngineArgs(model=str(original), tokenizer=REPOSITORY)
    before, hub.commit = identify([], args, {}), "b" * 40
    assert identify([], args, {}).model != before.model
