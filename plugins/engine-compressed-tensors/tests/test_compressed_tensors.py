from dataclasses import replace

import pytest
import torch
from core_engine import ConfigError
from core_engine.plugin import QuantizationSpec, StoredExpert
from core_engine.testing import assert_conforms
from engine_compressed_tensors.method import CompressedTensors

SAMPLES = {sample.layer.name: sample for sample in CompressedTensors.samples()}
LAYER = "model.layers.0.mlp.up_proj"


def group(name, *targets, **weights):
    """A sample's, for other targets."""
    settings = SAMPLES[name].settings
    stated = settings["config_groups"]["group_0"]
    return {
        "targets": list(targets or ["Linear"]),
        "format": settings["format"],
        "weights": stated["weights"] | weights,
    }


def spec_of(*groups, **settings):
    return QuantizationSpec(settings={"config_groups": {f"group_{i}": one for i, one in enumerate(groups)}, **settings})


def read(name, *groups, **tensors):
    """A sample as LAYER, with some tensors replaced. None takes one away."""
    layer = SAMPLES[name].layer
    stored = {part: tensor for part, tensor in {**layer.tensors, **tensors}.items() if tensor is not None}
    method = CompressedTensors(spec=spec_of(*groups or [group(name)]))
    return method.read(layer=replace(layer, name=LAYER, tensors=stored))


def assert_is(weight, name):
    torch.testing.assert_close(weight.dequantize(), SAMPLES[name].expected, rtol=1e-6, atol=0)


def test_it_passes_the_conformance_kit():
    assert_conforms("quantization", "compressed-tensors")


@pytest.mark.parametrize("name", SAMPLES)
def test_it_reads_the_librarys_own_values(name):
    assert_is(read(name), name)


def test_a_name_comes_before_a_pattern_and_that_before_a_class():
    by_class, by_pattern = group("w8_channel"), group("nvfp4", r"re:.*\.up_proj$")
    assert_is(read("w4", by_class, by_pattern, group("w4", LAYER)), "w4")
    assert_is(read("nvfp4", by_class, by_pattern), "nvfp4")
    with pytest.raises(ConfigError, match=LAYER):
        read("w8_channel", by_class, by_pattern)


def test_a_layer_that_the_targets_name_otherwise_is_known_by_its_tensors():
    assert_is(read("w4", group("w8_channel"), group("w4", f"language_model.{LAYER}")), "w4")


@pytest.mark.parametrize(("name", "part"), [("w4_asymmetric", "weight_zero_point"), ("act_order", "weight_g_idx")])
def test_a_layer_that_has_lost_a_tensor_does_not_pass_for_one_of_another_group(name, part):
    with pytest.raises(ConfigError, match=f"lacks the tensor {LAYER}.{part}"):
        read(name, group(name), group("w4", "lm_head"), **{part: None})


def test_an_expert_of_a_stack_is_not_held_to_the_stacks_shape():
    layer = SAMPLES["w4"].layer
    expert = StoredExpert(**vars(layer) | {"tensors": {**layer.tensors, "weight_shape": torch.tensor(4)}})
    assert_is(CompressedTensors(spec=spec_of(group("w4"))).read_expert(layer=expert), "w4")


def test_what_early_releases_stored_needlessly_changes_nothing():
    unordered, zeros = torch.full((96,), -1, dtype=torch.int32), torch.zeros(12, 3, dtype=torch.int8)
    assert_is(read("w4", weight_g_idx=unordered, weight_zero_point=zeros, input_scale=torch.ones(1)), "w4")


@pytest.mark.parametrize(
    ("name", "part", "tensor"),
    [
        ("w4", "weight_zero_point", torch.ones(12, 3, dtype=torch.int8)),
        ("w4", "weight_global_scale", torch.ones(1)),
        ("w4", "weight_shape", torch.tensor([12, 95])),
        ("w4", "bitmask", torch.ones(12, 12, dtype=torch.uint8)),
        ("act_order", "weight_g_idx", torch.zeros(96, dtype=torch.int32)),
        ("nvfp4", "weight_global_scale", torch.zeros(1)),
        ("fp8_channel", "weight", torch.ones(12, 96)),
    ],
)
def test_a_tensor_at_odds_with_the_settings_is_refused_by_name(name, part, tensor):
    with pytest.raises(ConfigError, match=part):
        read(name, **{part: tensor})


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        (spec_of(group("w4"), transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config"),
        (spec_of(group("w4"), sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (spec_of(group("w4"), moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
        (spec_of(group("w4") | {"format": "marlin-24"}), "marlin-24"),
        (spec_of(group("w4") | {"format": "dense"}), "dense"),
        (spec_of(group("w4", type="codebook")), "codebook"),
        (spec_of(group("mxfp4", num_bits=6)), "6 bits"),
        (spec_of(group("mxfp4", group_size=64)), "group_size"),
        (spec_of(group("w4", group_size="32")), "group_size"),
        (spec_of(group("w4", strategy="attn_head")), "attn_head"),
        (spec_of(group("w4", dynamic=True)), "dynamic"),
        (spec_of(group("w4", rotation=8)), "rotation"),
        (spec_of(group("fp8_tensor", symmetric=False)), "symmetric"),
        (spec_of(group("w4", "re:(")), "re:("),
        (spec_of(["Linear"]), "group_0"),
    ],
)
def test_settings_that_are_not_applied_are_refused_by_name(spec, named):
    [reason] = CompressedTensors.unsupported(spec=spec)
    assert named in reason


def test_settings_that_leave_the_weights_as_stored_are_accepted():
    only_activations = {"targets": ["LlamaAttention"], "input_activations": {"num_bits": 8}, "weights": None}
    settings = {"sparsity_config": {"format": "dense"}, "transform_config": {}, "kv_cache_scheme": {"num_bits": 8}}
    assert CompressedTensors.unsupported(spec=spec_of(group("w4"), only_activations, **settings)) == []


def test_a_pattern_that_would_never_finish_is_refused(monkeypatch):
    monkeypatch.setattr("engine_compressed_tensors.settings._SECONDS_TO_MATCH", 0.01)
    with pytest.raises(ConfigError, match="takes too long"):
        read("w4", group("w4", r"re:(.|\w|.?.)*\1\d{9}"))
