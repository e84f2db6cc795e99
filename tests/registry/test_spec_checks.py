"""The mistakes that the author of a family makes, each named with its place."""

import re
from dataclasses import replace

import pytest
import torch
from core_engine import ConfigError
from core_engine.plugin import (
    ArchitectureSpec,
    CustomPart,
    Layer,
    LayerEmbedding,
    Linear,
    Norm,
    Rope,
    Routing,
    Sublayer,
    usual,
)
from core_engine.registry.spec_checks import BadDescription, check_spec
from transformers import LlamaConfig

CONFIG = LlamaConfig(hidden_size=64, num_attention_heads=4, intermediate_size=96)
ATTENTION, MLP = usual.attention(CONFIG, "attention"), usual.mlp(CONFIG, "mlp")
EXPERTS = usual.experts(CONFIG, "moe", count=4, width=32, routing=Routing(top_k=2, renormalize=True))
ROPE = ATTENTION.rope
SOUND = usual.layer(CONFIG, "layer", ATTENTION, MLP)


def model(*layers, **fields):
    return usual.model(ArchitectureSpec(config=CONFIG), layers, **fields)


def after_a_sound_layer(part):
    return model(SOUND, Layer((Sublayer(part),)))


@pytest.mark.parametrize(
    "part",
    [
        replace(ATTENTION, keys_from=0),
        replace(ATTENTION, scale=1, rope=None, query=Linear("q", bias=None) | Linear("qkv").split(64, 64, 64)[0]),
        replace(MLP, gate=None, activation="relu2"),
        (Sublayer(EXPERTS), Sublayer(MLP, Norm(None, 1e-6))),
        CustomPart(forward=torch.mul, tensors=(("gain", (64,)),)),
    ],
)
def test_a_sound_description_is_returned_as_it_is(part):
    spec = after_a_sound_layer(part)
    assert check_spec(spec) is spec


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        (replace(ATTENTION, head_dim=64 / 4), ".head_dim is 16.0, and must be int"),
        (replace(ATTENTION, output="o_proj"), ".output is 'o_proj', and must be Linear"),
        (replace(ATTENTION, query=Linear("qkv").split(1, 2)), ".query is a tuple, and must be Linear"),
        (replace(ATTENTION, query_norm=Norm("q", None)), ".query_norm.eps is None, and must be float"),
        (replace(ATTENTION, rope=Rope(frequencies=torch.ones(8))), ".rope.frequencies is a Tensor, and must be tuple"),
        (
            replace(ATTENTION, rope=replace(ROPE, query_growth=(0.1,))),
            ".rope.query_growth has 1 items, and must have 2",
        ),
        (replace(MLP, activation="relu"), ".activation is 'relu', and must be 'silu' or 'gelu' or 'gelu_tanh' or"),
        ([Sublayer(MLP)], " is a list, and must be Attention or"),
        ((MLP, EXPERTS), "[0] is a MLP, and must be Sublayer"),
        ((), " is empty"),
        (replace(ATTENTION, head_dim=8), " has 8 rope frequencies, and a head_dim of 8 takes at most 4"),
        (replace(ATTENTION, rope=Rope(frequencies=())), " has a rope without frequencies"),
        (replace(ATTENTION, rope=replace(ROPE, interleaved=True), norms_span_heads=True), " has interleaved rope"),
        (replace(ATTENTION, keys_from=1), " has keys_from=1, which is no earlier layer with a cache like its own"),
        (replace(ATTENTION, keys_from=0, window=8), " has keys_from=0, which is no earlier layer with a cache like"),
        (replace(MLP, activation="relu2"), " has the activation relu2, which takes gate=None"),
        ((Sublayer(MLP), Sublayer(replace(EXPERTS, gate=None))), "[1].part has no gate"),
        (LayerEmbedding(gate=Linear("a"), output=Linear("b"), activation="silu"), " is a LayerEmbedding, which needs"),
        (CustomPart(forward=lambda x: x, tensors=()), " has a `forward` that cannot be sent to workers"),
    ],
)
def test_a_mistake_in_a_part_is_named_with_its_place(part, fault):
    with pytest.raises(BadDescription, match=f"^{re.escape(f'layers[1].sublayers[0].part{fault}')}"):
        check_spec(after_a_sound_layer(part))


def with_rope(**fields):
    return usual.layer(CONFIG, "layer", replace(ATTENTION, rope=replace(ROPE, **fields)), MLP)


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        (model(Layer(Sublayer(ATTENTION))), "layers[0].sublayers is a Sublayer, and must be tuple"),
        (model(SOUND, unused="mtp"), "unused is 'mtp', and must be tuple"),
        (model(SOUND, roots=()), "roots is empty"),
        (model(Layer((Sublayer(MLP),))), "no layer has a mixer"),
        (model(with_rope(switch=8)), "needs as many long_frequencies as frequencies"),
        (model(with_rope(switch=8, long_frequencies=ROPE.frequencies), SOUND), "must have the same, 8"),
    ],
)
def test_a_mistake_in_the_whole_is_named(spec, fault):
    with pytest.raises(BadDescription, match=re.escape(fault)):
        check_spec(spec)


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        (model(), "needs a positive num_hidden_layers, and has 0"),
        (model(SOUND, vocab_size=None), "needs a positive vocab_size, and has None"),
        (after_a_sound_layer(replace(MLP, width=0)), "needs a positive width for MLP in layers[1].sublayers[0].part"),
        (after_a_sound_layer(replace(ATTENTION, window=-1)), "needs a positive window for Attention"),
        (after_a_sound_layer(replace(EXPERTS, count=1)), "sends a token to 2 experts"),
        (after_a_sound_layer(replace(EXPERTS, routing=replace(EXPERTS.routing, groups=3))), "takes 1 of 3 groups of 4"),
    ],
)
def test_a_size_that_cannot_be_is_blamed_on_the_configuration(spec, fault):
    with pytest.raises(ConfigError, match=re.escape(f"config.json {fault}")):
        check_spec(spec)
