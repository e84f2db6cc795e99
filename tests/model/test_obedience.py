"""What a checkpoint says is obeyed, or the checkpoint is refused."""

import json

import pytest
import torch
from core_engine import ConfigError
from core_engine.config.args import EngineArgs
from core_engine.plugin import FolderLoader, LoaderSpec
from core_engine.registry.description import describe_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.model.harness import Driver, assert_close, edit_json, edit_tensors, expected_logprobs
from tests.tiny import tiny_checkpoint

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
OLD_LINEAR = {"type": "linear", "factor": 2.0}


def describe(folder, **options):
    return describe_model(EngineArgs(model=str(folder), **options))


def rope_of(folder, trust=False):
    spec = LoaderSpec(files=describe(folder).files, trust_remote_code=trust)
    return FolderLoader(spec=spec).config().get_text_config().rope_parameters


@pytest.mark.parametrize(
    ("model_type", "rope", "added", "meant"),
    [
        ("qwen3", {}, YARN, YARN),
        ("llama", {}, OLD_LINEAR, LINEAR),
        ("llama", YARN | {"attention_factor": 2.0}, LINEAR, LINEAR),
        ("llama", YARN, {"factor": 8.0}, YARN | {"factor": 8.0}),
        ("llama", LINEAR, None, LINEAR),
        ("gpt_neox", {"partial_rotary_factor": 0.5}, LINEAR, LINEAR | {"partial_rotary_factor": 0.5}),
    ],
)
def test_added_rope_scaling_keeps_theta(tmp_path, model_type, rope, added, meant):
    folder = tiny_checkpoint(tmp_path, model_type)
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 5e5} | meant)
    expected = expected_logprobs(folder)
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5} | rope)
    edit_json(folder / "config.json", rope_scaling=added)
    assert_close(Driver(folder).logprobs(), expected)
    assert rope_of(folder, trust=True)["rope_theta"] == 5e5


@pytest.mark.parametrize("added", [OLD_LINEAR, {"full_attention": LINEAR}])
@pytest.mark.parametrize("inside", [True, False])
def test_added_rope_scaling_reaches_the_full_layers_of_a_nested_text_model(tmp_path, added, inside):
    full, sliding = ({"rope_type": "default", "rope_theta": theta} for theta in (5e5, 300.0))
    text = {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}
    stored = {"model_type": "gemma3", "text_config": text}
    (text if inside else stored)["rope_scaling"] = added
    (tmp_path / "config.json").write_text(json.dumps(stored))
    rope = rope_of(tmp_path)
    assert rope["full_attention"].items() >= (full | LINEAR).items()
    assert rope["sliding_attention"] == sliding


def test_the_old_type_key_counts_where_rope_differs_by_layer(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text", "rope_scaling": OLD_LINEAR}))
    assert rope_of(tmp_path)["full_attention"]["rope_type"] == "linear"


def test_longrope_limits_the_length_where_rope_differs_by_layer(tmp_path):
    factors = {"short_factor": [1.0] * 128, "long_factor": [2.0] * 128, "original_max_position_embeddings": 64}
    stored = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "longrope", "factor": 2.0, **factors}}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert describe(tmp_path).max_positions == 64


def test_an_adapter_that_names_no_base_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(ConfigError, match=r"base_model_name_or_path in its adapter_config\.json"):
        describe(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("qwen3", "Qwen3ForTokenClassification"),
        ("qwen2", "Qwen2ForRewardModel"),
        ("gpt2", "GPT2ForQuestionAnswering"),
        ("gpt2", "GPT2Model"),
    ],
)
def test_a_checkpoint_for_another_task_is_refused(tmp_path, model_type, name):
    AutoConfig.for_model(model_type, architectures=[name], tie_word_embeddings=True).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=f"{name}.*does not generate"):
        describe(tmp_path)


@pytest.mark.parametrize(("name", "task"), [("LlamaForSequenceClassification", "classify"), ("LlamaModel", "embed")])
def test_a_classifier_or_a_bare_body_is_never_run_as_a_generator(tmp_path, name, task):
    AutoConfig.for_model("llama", architectures=[name], tie_word_embeddings=True).save_pretrained(tmp_path)
    assert describe(tmp_path).pooler.task == task


@pytest.mark.parametrize("setting", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_llama_that_attends_both_ways_is_refused(tmp_path, setting):
    AutoConfig.for_model("llama", **setting).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="bidirectional"):
        describe(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "model.layers.0.self_attn.q_proj.lora_A.weight"),
        ("llama", "base_model.model.model.layers.0.self_attn.q_proj.lora_B.default.weight"),
        ("mistral", "model.layers.1.self_attn.q_proj.bias"),
        ("llama", "model.layers.1.self_attn.q_norm.weight"),
        ("llama", "model.layers.1.mlp.up_proj.weight_scale"),
        ("llama", "lm_head.bias"),
        ("llama", "score.weight"),
        ("granite", "model.layers.0.mlp.down_proj.bias"),
    ],
)
def test_a_tensor_that_would_be_left_out_of_the_answer_is_refused(tmp_path, model_type, name):
    folder = tiny_checkpoint(tmp_path, model_type, tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(64)}))
    with pytest.raises(ConfigError, match=name):
        Driver(folder)


@pytest.mark.parametrize(
    ("model_type", "ones", "zeros"),
    [
        (
            "llama",
            ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.mtp.weight", "v_head.summary.weight"],
            ["model.layers.0.mlp.up_proj.bias"],
        ),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"], []),
    ],
)
def test_tensors_that_change_nothing_are_passed_over(tmp_path, model_type, ones, zeros):
    folder = tiny_checkpoint(tmp_path, model_type)
    expected = expected_logprobs(folder)
    extra = {name: torch.ones(8) for name in ones} | {name: torch.zeros(8) for name in zeros}
    edit_tensors(folder, lambda tensors: tensors.update(extra))
    assert_close(Driver(folder).logprobs(), expected)


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])
@pytest.mark.parametrize("indexed", [True, False])
def test_the_names_that_torch_compile_gives_are_read(tmp_path, model_type, indexed):
    folder = tiny_checkpoint(tmp_path, model_type)
    expected, file = expected_logprobs(folder), folder / "model.safetensors"
    tensors = {"_orig_mod." + n.replace(".0.", ".0._orig_mod."): t.clone() for n, t in load_file(file).items()}
    file.unlink()
    save_file(tensors, folder / "shard.safetensors" if indexed else file)
    if indexed:
        index = {"weight_map": dict.fromkeys(tensors, "shard.safetensors")}
        (folder / "model.safetensors.index.json").write_text("\ufeff" + json.dumps(index), encoding="utf-8")
    assert_close(Driver(folder).logprobs(), expected)


def test_a_tensor_stored_under_both_names_is_refused(tmp_path):
    edit_tensors(tiny_checkpoint(tmp_path), lambda t: t.update({"_orig_mod.model.norm.weight": torch.ones(64)}))
    with pytest.raises(ConfigError, match="with and without"):
        Driver(tmp_path)


def test_the_weight_file_that_config_json_names_is_the_one_read(tmp_path):
    folder, other = tiny_checkpoint(tmp_path / "model"), tiny_checkpoint(tmp_path / "other", seed=1)
    (other / "model.safetensors").rename(folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_close(Driver(folder).logprobs(), expected_logprobs(folder))


@pytest.mark.parametrize("others", [{}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}])
def test_a_rope_factor_without_a_type_is_refused(tmp_path, others):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "rope_scaling": {"factor": 4.0}} | others))
    with pytest.raises(ConfigError, match="a factor and no rope_type"):
        describe(tmp_path)
