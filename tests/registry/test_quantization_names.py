"""A quantization method's descriptor says how its checkpoints are recognised. The core knows none by name."""

import json

import pytest
from core_engine import ConfigError
from core_engine.config.args import EngineArgs
from core_engine.registry.description import describe_model
from transformers import LlamaConfig


@pytest.fixture
def describe(site, tmp_path):
    names = {"side_files": ("mine.json",), "settings_keys": ("load_as_mine",), "aliases": ("mine_fast",)}
    site.plugin(kind="quantization", **names)
    folder = tmp_path / "model"

    def run(stored=None, beside=None, **options):
        LlamaConfig(**({"quantization_config": stored} if stored else {})).save_pretrained(folder)
        if beside:
            (folder / "mine.json").write_text(json.dumps(beside))
        model = describe_model(EngineArgs(model=str(folder), **options))
        return model.quantization, dict(model.quantization_settings), model.quantize_on_load

    return run


def test_a_checkpoint_with_none_of_its_signs_is_dense(describe):
    assert describe() == (None, {}, False)


def test_a_side_file_gives_the_method_and_its_settings(describe):
    assert describe(beside={"bits": 3}) == ("mine", {"bits": 3}, False)


def test_config_json_comes_before_a_side_file(describe):
    stored = {"quant_method": "other"}
    assert describe(stored, beside={"bits": 3}) == ("other", stored, False)


def test_a_settings_key_that_is_set_overrules_quant_method(describe):
    assert describe({"quant_method": "other", "load_as_mine": True})[0] == "mine"
    assert describe({"quant_method": "other", "load_as_mine": False})[0] == "other"


def test_settings_that_no_method_knows_are_refused(describe):
    with pytest.raises(ConfigError, match="names no quant_method"):
        describe({"load_as_theirs": True})


def test_an_alias_stands_for_the_method(describe):
    assert describe(quantization="Mine_Fast") == ("mine", {}, True)
    assert describe({"quant_method": "mine"}, quantization="mine_fast") == ("mine", {"quant_method": "mine"}, False)
    with pytest.raises(ConfigError, match=r"quantization='mine' was asked for, but .* is quantized with other"):
        describe({"quant_method": "other"}, quantization="mine_fast")
