"""The kit passes sound families, and says where a faulty one goes wrong."""

import pytest
import torch
from core_engine.registry import discover
from core_engine.testing import check
from core_engine.testing.architecture.variants import variants

from tests.registry.site import Site
from tests.testing.authoring import on_path

FAMILIES = [plugin.name for plugin in discover().of_kind("architecture") if plugin.origin.built_in]
SPOILT = """
    from dataclasses import replace
    from core_engine_builtin.architectures.{module} import {family}

    class Backend({family}):
        def describe(self):
            spec = super().describe()
            layers = list(spec.layers)
            first, second = layers[2].sublayers
            attention, feed_forward = first.part, second.part
            {mistake}
            layers[2] = Layer((replace(first, part=attention), replace(second, part=feed_forward)))
            return replace(spec, layers=tuple(layers))

        @classmethod
        def samples(cls):
            return {samples}
"""


@pytest.fixture
def run(tmp_path):
    def run(mistake="pass", model_types=("mixtral",), samples=(), match="", module="mistral"):
        source = SPOILT.format(mistake=mistake, samples=list(samples), module=module, family=module.title())
        Site(tmp_path).plugin(source=source, kind="architecture", model_types=model_types, priority=-1)
        return check("architecture", "mine", match=match)

    with on_path(tmp_path):
        yield run


def statuses(report):
    return {result.case: result.status for result in report.results}


QUICK = ("bert", "gemma4", "gpt_oss", "qwen3_5")
"""Four that are unlike each other. tests/zoo compares every family with transformers."""


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_every_built_in_architecture_conforms(name):
    report = check("architecture", name)
    if all("has no model type" in result.detail for result in report.results):
        pytest.skip(str(report))
    assert report.passed, str(report)
    assert [r for r in report.results if r.status == "skipped" and "has no model type" not in r.detail] == []


ATTENTION = "layers[2].sublayers[0] (Attention) is the first that differs"
EXPERTS = "layers[2].sublayers[1] (Experts) is the first that differs"


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("attention = replace(attention, window=None)", f"{ATTENTION}: it agrees with `Attention(window=24)`"),
        (
            "attention = replace(attention, rope=replace(attention.rope, interleaved=True))",
            f"{ATTENTION}: it agrees with `Rope(interleaved=False)`",
        ),
        ("attention = replace(attention, scale=0.2)", f"{ATTENTION}, from position 1: look at its rope, scale"),
        (
            "attention = replace(attention, key=attention.value, value=attention.key)",
            f"{ATTENTION}, from position 0: look at which tensor stands where",
        ),
        (
            "first = replace(first, norm=replace(first.norm, offset=1))",
            f"{ATTENTION}: it agrees with `Norm(offset=0.0)`",
        ),
        ("second = replace(second, multiplier=0.5)", f"{EXPERTS}: it agrees with `multiplier=1`"),
        (
            "feed_forward = replace(feed_forward, routing=Routing(top_k=2, renormalize=False))",
            f"{EXPERTS}: it agrees with `Routing(renormalize=True)`",
        ),
        (
            "feed_forward = replace(feed_forward, gate=feed_forward.up, up=feed_forward.gate)",
            f"{EXPERTS}: it agrees with `gate` and `up` swapped",
        ),
        ("spec = replace(spec, embedding_multiplier=2)", "the first layer's input differs"),
        ("spec = replace(spec, final_norm=replace(spec.final_norm, offset=1))", "every layer that is described agrees"),
        ("layers.pop()", "every layer that is described agrees: look at `final_norm`, and at the number of layers"),
        ("spec = replace(spec, logit_multiplier=1.1)", "every layer and the final norm agree"),
    ],
)
@pytest.mark.thinned(3)
def test_a_planted_mistake_fails_with_its_place_and_cause(run, mistake, cause):
    report = run(mistake, match="mixtral with")
    assert not report.passed
    assert "logprobs differ from transformers'" in str(report)
    assert f"likely cause: {cause}" in str(report)


def test_a_mistake_in_a_state_layer_is_found_too(run):
    mistake = "attention = replace(attention, dt_bias=attention.a_log, a_log=attention.dt_bias)"
    samples = [{"model_type": "granitemoehybrid", "layer_types": ["linear_attention", "full_attention"] * 2}]
    report = run(mistake, ("granitemoehybrid",), samples, match="with", module="granite")
    assert "likely cause: layers[2].sublayers[0] (Mamba2) is the first that differs" in str(report)


def test_a_wrong_name_gets_the_tensors_that_the_checkpoint_has(run):
    report = str(run("attention = replace(attention, output=Linear('layers.2.self_attn.out_proj'))", match="with"))
    assert "the tensor model.layers.2.self_attn.out_proj.weight is missing from the checkpoint" in report
    assert "model.layers.N.self_attn.o_proj.weight [128, 128]" in report


def test_a_bias_that_the_default_lacks_must_be_read_too(run):
    mistake = "attention = replace(attention, query=replace(attention.query, bias=False))"
    report = run(mistake, ("llama",), module="llama")
    assert list(statuses(report).values()) == ["passed", "failed"]
    assert "holds the tensor model.layers.2.self_attn.q_proj.bias" in str(report)


def test_a_sample_finds_what_the_default_hides(run):
    scaled = {"model_type": "mixtral", "rope_parameters": {"rope_type": "linear", "factor": 4.0}}
    mistake = "attention = replace(attention, rope=Rope(frequencies=tuple(1e6 ** (-n / 16) for n in range(16))))"
    report = run(mistake, samples=[{"model_type": "mixtral"}, scaled])
    assert [case for case, status in statuses(report).items() if status != "passed"] == ["mixtral, sample 2"]
    assert "settings: {'rope_parameters': {'rope_type': 'linear', 'factor': 4.0}}" in str(report)


def test_a_wrapper_is_tried_around_the_familys_own_text_model(run):
    report = run("assert self.spec.text.model_type == 'mistral'", ("mistral", "llava"), match="llava")
    assert statuses(report) == {"llava": "passed"}


def test_what_is_unsupported_is_skipped(run):
    report = run("if spec.tied: raise Unsupported('a tied head')")
    assert report.passed
    assert str(report.results[1]) == "skipped mixtral with tie_word_embeddings=True: it does not implement a tied head"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mistake": "raise Unsupported('anything')"}, "it does not implement anything"),
        ({"model_types": ("no_such_type",)}, "has no model type 'no_such_type'"),
        ({"model_types": ("mamba2",)}, "cannot run it at a tiny size"),
    ],
)
def test_a_run_in_which_no_case_ran_does_not_pass(run, options, reason):
    report = run(**options)
    assert not report.passed
    assert "no case ran" in str(report) and reason in str(report)


@pytest.mark.parametrize(
    ("sample", "fault"),
    [
        ({"head_dim": 16}, 'has no "model_type"'),
        ({"model_type": "llama"}, "a sample is a 'llama', which `model_types` lacks"),
        ({"model_type": "mixtral", "hidden_act": "nothing"}, "cannot run it at a tiny size"),
    ],
)
def test_a_faulty_sample_fails(run, sample, fault):
    report = run(samples=[sample])
    assert report.results[0].status == "failed"
    assert fault in report.results[0].detail


def test_a_crash_fails_with_its_traceback(run):
    assert "ZeroDivisionError" in str(run("1 / 0", match="with"))


def test_it_prints_nothing_and_leaves_the_random_state_alone(capfd):
    state = torch.random.get_rng_state()
    assert check("architecture", "phi3", match="with").passed
    assert capfd.readouterr() == ("", "")
    assert torch.random.get_rng_state().equal(state)


def test_a_window_that_the_default_gives_to_no_layer_must_be_read_too(run):
    report = run("attention = replace(attention, window=None)", ("qwen2",), module="qwen2")
    assert [case for case, status in statuses(report).items() if status == "failed"] == ["qwen2, changing layer_types"]


def test_factors_of_one_and_single_shared_experts_are_changed():
    [*_, falcon], [*_, deepseek] = (variants((name,), ()) for name in ("falcon_h1", "deepseek_v3"))
    assert falcon.settings["key_multiplier"] != 1 and len(set(falcon.settings["ssm_multipliers"]) - {1}) >= 4
    assert deepseek.settings == {"n_shared_experts": 2}
