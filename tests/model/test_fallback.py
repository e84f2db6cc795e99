"""What a transformers model does around attention is checked, so that nothing it asks for is dropped in silence."""

import pytest
import torch
from core_engine import ConfigError
from transformers.models.olmo import modeling_olmo

from tests.model.harness import Driver, assert_close, edit_json, expected_logprobs
from tests.tiny import tiny_checkpoint

CODE = """
from transformers import OlmoConfig, OlmoForCausalLM

class OwnConfig(OlmoConfig):
    model_type = "own_olmo"

class OwnModel(OlmoForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("olmo"), "olmo")


@pytest.mark.parametrize(
    ("asked", "need"),
    [
        ({"s_aux": torch.zeros(4)}, "attention sinks"),
        ({"position_bias": torch.zeros(4)}, "argument 'position_bias'"),
        ({"softcap": 5.0}, "soft cap"),
        ({"is_causal": False}, "bidirectional"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4)}, "mask of its own"),
        ({"attention_mask": None, "sliding_window": 3}, "another window in layer 0"),
    ],
)
def test_what_a_layer_asks_of_attention_and_we_lack_is_refused(olmo, monkeypatch, asked, need):
    forward = modeling_olmo.OlmoAttention.forward
    monkeypatch.setattr(modeling_olmo.OlmoAttention, "forward", lambda *args, **kw: forward(*args, **kw | asked))
    with pytest.raises(ConfigError, match=need):
        Driver(olmo)


def test_a_layer_that_mixes_tokens_by_itself_is_refused(olmo, monkeypatch):
    monkeypatch.setattr(modeling_olmo.OlmoMLP, "forward", lambda _, x: x.cumsum(1))
    with pytest.raises(ConfigError, match="mix tokens outside attention"):
        Driver(olmo)


def test_a_layer_with_attention_of_its_own_is_refused(olmo, monkeypatch):
    monkeypatch.setattr(modeling_olmo.OlmoAttention, "forward", lambda _, hidden_states, **__: (hidden_states, None))
    with pytest.raises(ConfigError, match="attention interface"):
        Driver(olmo)


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny_checkpoint(tmp_path / "model", "olmo")
    expected = expected_logprobs(folder)
    (folder / "own.py").write_text(CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own_olmo", auto_map=classes)
    with pytest.raises(ConfigError, match="trust_remote_code"):
        Driver(folder)
    assert not (tmp_path / "modules").exists()
    assert_close(Driver(folder, trust_remote_code=True).logprobs(), expected)
