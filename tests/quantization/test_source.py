"""The quantizing libraries are given the model that the engine would run."""

import codecs
import json

import pytest
import torch
from core_engine import ConfigError
from core_engine.quantize.order import Order
from core_engine.quantize.source import copy_tokenizer, dense_folder
from transformers import AutoModelForCausalLM

from tests.model.harness import assert_close, edit_json, edit_tensors, expected_logprobs
from tests.tiny import tiny_checkpoint


def source(folder):
    return dense_folder(Order(model=str(folder), method="gptq"), None)


def test_rope_scaling_shards_and_marked_files_are_read_as_by_the_engine(tmp_path):
    linear = {"rope_type": "linear", "factor": 2.0}
    whole = tiny_checkpoint(tmp_path / "whole", rope_parameters=linear | {"rope_theta": 5e5})
    folder = tmp_path / "shards"
    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(folder, max_shard_size="150KB")
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5}, rope_scaling=linear)
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    with source(folder) as dense:
        assert_close(expected_logprobs(dense), expected_logprobs(whole))
        assert json.loads((dense / "config.json").read_text())["rope_theta"] == 5e5  # for transformers 4


@pytest.mark.parametrize("name", ["_orig_mod.model.norm.bias", "model.layers.0.mlp.up_proj.lora_A.weight"])
def test_tensors_that_the_libraries_would_pass_over_are_refused(tmp_path, name):
    edit_tensors(tiny_checkpoint(tmp_path), lambda tensors: tensors.update({name: torch.ones(64)}))
    with pytest.raises(ConfigError, match=name), source(tmp_path):
        pass


def test_the_checkpoint_gets_the_dense_models_tokenizer_and_no_other(tmp_path):
    dense, out = tiny_checkpoint(tmp_path / "dense"), tmp_path / "out"
    out.mkdir()
    for name in ("tokenizer.json", "added_tokens.json"):
        (out / name).write_text("{}")
    copy_tokenizer(dense, out)
    assert {file.name for file in out.iterdir()} == {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert (out / "tokenizer.json").read_bytes() == (dense / "tokenizer.json").read_bytes()
