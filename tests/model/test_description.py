import json
import pickle

import pytest
from core_engine import ConfigError
from core_engine.config.args import EngineArgs
from core_engine.config.caches import group_caches
from core_engine.plugin import PagedCache
from core_engine.registry.description import describe_model
from transformers import AutoConfig

from tests.model.harness import edit_json
from tests.tiny import SMOLLM2


@pytest.fixture
def configured(tmp_path):
    """Writes config.json alone: describing a model needs no weights."""

    def write(model_type="llama", **settings):
        AutoConfig.for_model(model_type).save_pretrained(tmp_path)
        edit_json(tmp_path / "config.json", **settings)
        return tmp_path

    return write


def describe(model, **options):
    return describe_model(EngineArgs(model=str(model), **options))


def test_a_hub_model_is_pinned_to_one_commit_and_can_be_sent_to_a_worker():
    model = describe(SMOLLM2)
    assert (model.architecture, model.dtype) == ("llama", "bfloat16")
    assert model.spec.caches == (PagedCache(heads=9, kv_heads=3, head_dim=64, scale=0.125),) * 30
    assert len(model.revision) == 40
    assert pickle.loads(pickle.dumps(model)) == model


def test_what_is_not_a_model_is_refused_in_one_line(tmp_path):
    (tmp_path / "weights.onnx").touch()
    cases = {tmp_path: "no config.json", tmp_path / "weights.onnx": "is a file", tmp_path / "absent": "no file or"}
    for model, cause in cases.items():
        with pytest.raises(ConfigError, match=cause) as refusal:
            describe(model)
        assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model_type": "llama",', "as JSON"),
        ("[]", "JSON object"),
        ('{"model_type": "alpaca9"}', "unknown architecture 'alpaca9'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "num_hidden_layers": 0}', "num_hidden_layers"),
        ('{"model_type": "llama", "num_key_value_heads": 5}', "5 KV heads"),
        ('{"model_type": "llama", "rope_scaling": {"type": "spiral"}}', "spiral"),
        ('{"model_type": "alpaca9", "auto_map": {"AutoConfig": "code.Config"}}', "trust_remote_code"),
    ],
)
def test_a_bad_configuration_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        describe(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "need"),
    [
        ("t5", "not a decoder-only"),
        ("bloom", "ALiBi"),
        ("mllama", "cross-attention"),
        ("mamba", "state-space"),
        ("jamba", "state-space"),
        ("llama4_text", "chunked attention"),
        ("minimax", "linear_attention"),
        ("openai-gpt", "attention interface"),
    ],
)
def test_a_model_that_needs_what_we_lack_is_refused_by_name(configured, model_type, need):
    with pytest.raises(ConfigError, match=f"'{model_type}'.*{need}"):
        describe(configured(model_type))


@pytest.mark.parametrize(
    ("rope", "limit", "cause"),
    [
        ({"rope_type": "default"}, 2048, "2049.*2048"),
        ({"rope_type": "linear", "factor": 2.0}, 4096, "4097.*4096"),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}, 8192, "8193.*8192"),
        ({"rope_type": "dynamic", "factor": 2.0}, 2048, "2049.*2048"),
    ],
)
def test_the_limit_follows_the_rope_scaling(configured, rope, limit, cause):
    folder = configured(rope_parameters={"rope_theta": 1e4} | rope)
    assert describe(folder).max_positions == limit
    with pytest.raises(ConfigError, match=cause):
        describe(folder, max_model_len=limit + 1)


def test_eos_ids_come_from_both_files(configured):
    folder = configured(eos_token_id=2)
    (folder / "generation_config.json").write_text('\ufeff{"eos_token_id":\r\n[7, 9, 99999]}', encoding="utf-8")
    assert describe(folder).eos_token_ids == {2, 7, 9}


def test_auto_is_the_stored_type(configured):
    folder = configured(drop=["dtype"], torch_dtype="float16")
    assert describe(folder).dtype == "float16"
    assert describe(folder, dtype="float32").dtype == "float32"


def test_a_parallel_size_that_cannot_divide_the_heads_is_refused_with_those_that_can(configured):
    folder = configured(hidden_size=96, num_attention_heads=12, num_key_value_heads=4)
    with pytest.raises(ConfigError, match=r"can are 1, 2, 4, 12$"):
        describe(folder, tensor_parallel_size=3)


@pytest.mark.parametrize(("file", "method"), [("quantize_config.json", "gptq"), ("quant_config.json", "awq")])
def test_settings_are_found_in_a_side_file(configured, file, method):
    folder = configured()
    (folder / file).write_text(json.dumps({"bits": 4}))
    model = describe(folder)
    assert (model.quantization, model.quantization_settings, model.quantize_on_load) == (method, {"bits": 4}, False)


@pytest.mark.parametrize("option", [{"quantization": "awq"}, {"load_format": "bitsandbytes"}])
def test_the_method_asked_for_must_be_the_checkpoints(configured, option):
    folder = configured(quantization_config={"quant_method": "gptq", "bits": 4})
    assert not describe(folder, quantization="gptq").quantize_on_load
    with pytest.raises(ConfigError, match="quantized with gptq"):
        describe(folder, **option)


@pytest.mark.parametrize("spelling", ["AWQ", "awq_marlin"])
def test_a_method_may_be_spelt_as_for_vllm(configured, spelling):
    model = describe(configured(quantization_config={"quant_method": "awq"}), quantization=spelling)
    assert (model.quantization, model.quantize_on_load) == ("awq", False)


def test_settings_that_name_no_method_give_way_to_a_side_file(configured):
    folder = configured(quantization_config={"bits": 4})
    with pytest.raises(ConfigError, match="names no quant_method"):
        describe(folder)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "quant_method": None}))
    assert describe(folder).quantization == "gptq"


@pytest.mark.parametrize("settings", ["awq", ["awq"], True])
def test_settings_that_are_no_object_are_refused(configured, settings):
    folder = configured()
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"quantization_config": settings}))
    with pytest.raises(ConfigError, match=r"config\.json"):
        describe(folder)


@pytest.mark.parametrize("option", ["quantization", "load_format"])
def test_a_method_asked_for_a_dense_checkpoint_quantizes_on_load(configured, option):
    model = describe(configured(), **{option: "bitsandbytes"})
    assert (model.quantization, model.quantize_on_load) == ("bitsandbytes", True)


@pytest.mark.parametrize(("window", "kept"), [(511, 511), (512, None)])
def test_a_window_no_shorter_than_the_limit_is_none(configured, window, kept):
    (group,) = describe(configured("mistral", sliding_window=window, max_position_embeddings=512)).cache_groups
    assert group.cache.window == kept


@pytest.mark.parametrize(
    ("sliding", "full", "expected_groups"), [(0, 30, 1), (13, 13, 2), (12, 13, 2), (22, 4, 7), (52, 10, 5), (2, 1, 3)]
)
def test_groups_hold_every_layer_once_and_waste_little(sliding, full, expected_groups):
    windows = [8] * sliding + [None] * full
    groups = group_caches([PagedCache(heads=1, kv_heads=1, head_dim=8, scale=1, window=w) for w in windows], 100)
    assert len(groups) == expected_groups
    assert sorted((place, group.cache.window) for group in groups for place in group.members) == list(
        enumerate(windows)
    )
    assert max(len(group.members) for group in groups) * len(groups) <= 1.1 * len(windows)


@pytest.mark.parametrize("settings", [{"hidden_act": "relu"}, {"partial_rotary_factor": 0.5}])
def test_a_setting_that_a_family_cannot_express_sends_the_model_to_transformers(configured, settings):
    model = describe(configured(**settings))
    assert model.architecture == "transformers" and [name for name, _ in model.passed_over] == ["llama"]


def test_a_family_that_an_option_keeps_from_running_is_named_with_the_remedy(configured, caplog):
    own_code = {"auto_map": {"AutoModelForCausalLM": "code.Model"}}
    with pytest.raises(ConfigError, match=r"(?s)state-space.*fix: leave out trust_remote_code.*'nemotron_h'"):
        describe(configured("nemotron_h", **own_code), trust_remote_code=True)
    with pytest.raises(ConfigError, match=r"fix: --model-impl auto.*'qwen3_5'"):
        describe(configured("qwen3_next"), model_impl="transformers")
    assert describe(configured("phi3", **own_code), trust_remote_code=True).architecture == "transformers"
    assert "leave out trust_remote_code" in caplog.text
