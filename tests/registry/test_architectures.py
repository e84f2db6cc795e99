"""Which architecture plugin describes a model, and what becomes of one that fails."""

import sys

import pytest
from core_engine import LLM, ConfigError, PluginError, SamplingParams
from core_engine.config.args import EngineArgs
from core_engine.plugin import ModelSpec, TransformersSpec
from core_engine.registry.description import describe_model
from transformers import AutoConfig

from tests.tiny import tiny_checkpoint

TOP = 9000
UNSUPPORTED = "class Backend(Base):\n    def describe(self): raise Unsupported('wormholes')"
CUSTOM_MLP = """
    from dataclasses import replace
    from torch.nn.functional import silu

    def feed_forward(x, gate, up, down):
        return (silu(x @ gate.T) * (x @ up.T)) @ down.T

    class Backend(Base):
        def _layer(self, index):
            config, name = self.spec.text, f"layers.{index}"
            shape = config.intermediate_size, config.hidden_size
            shapes = {"gate": shape, "up": shape, "down": shape[::-1]}
            tensors = tuple((f"{name}.mlp.{part}_proj.weight", shape) for part, shape in shapes.items())
            part = CustomPart(forward=feed_forward, tensors=tensors)
            return usual.layer(config, name, usual.attention(config, f"{name}.self_attn"), part)
"""


@pytest.fixture
def describe(site, tmp_path):
    """From config.json alone. Granite has a plugin of ours, Helium runs on the fallback, and Bloom on neither."""

    def run(model_type="helium", model_impl="auto", **settings):
        AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path / "model")
        return describe_model(EngineArgs(model=str(tmp_path / "model"), model_impl=model_impl))

    return run


def family(site, name="mine", *source, model_types=("helium",), **described):
    site.plugin(name, *source, kind="architecture", model_types=model_types, **described)


def test_a_model_type_goes_to_the_family_that_names_it_and_any_other_to_the_fallback(describe):
    ours, other = describe("granite"), describe("helium")
    assert (ours.architecture, type(ours.spec), ours.passed_over) == ("granite", ModelSpec, ())
    assert (other.architecture, type(other.spec)) == ("transformers", TransformersSpec)


def test_an_outside_family_wins_over_the_fallback_and_only_for_its_own_types(site, describe):
    family(site)
    assert describe("gpt2").architecture == "transformers"
    assert "demo_mine.backend" not in sys.modules
    assert describe().architecture == "mine"


def test_a_family_that_names_the_type_comes_before_any_priority_that_does_not(site, describe):
    family(site, "anything", model_types=(), priority=TOP)
    assert describe("granite").architecture == "granite"
    assert describe().architecture == "anything"


def test_the_highest_priority_wins_and_the_others_have_a_reason_without_being_imported(site, describe, caplog):
    for name, priority in {"high": TOP, "level": 0, "unasked": -1}.items():
        family(site, name, model_types=("llama",), priority=priority)
    model = describe("llama")
    assert model.architecture == "high"
    assert dict(model.passed_over) == {
        "llama": f"high comes first: priority {TOP} to 0",
        "level": f"high comes first: priority {TOP} to 0",
        "unasked": "it is used only when asked for by name",
    }
    assert {"demo_level.backend", "demo_unasked.backend"}.isdisjoint(sys.modules)
    assert caplog.messages == []


def test_a_built_in_family_keeps_its_type_against_an_equal_priority(site, describe):
    family(site, model_types=("llama",))
    assert describe("llama").architecture == "llama"


def test_a_wrapper_goes_to_the_family_of_its_text_model(describe):
    assert describe("llava", text_config={"model_type": "qwen2"}).architecture == "qwen2"
    assert describe("llava", text_config={"model_type": "helium"}).architecture == "transformers"


def test_model_impl_selects_one_below_zero_or_the_fallback(site, describe):
    family(site, priority=-1)
    assert describe().architecture == "transformers"
    assert describe(model_impl="mine").architecture == "mine"
    assert describe("granite", model_impl="transformers").architecture == "transformers"


def test_model_impl_is_refused_for_another_family_or_a_misspelt_name(describe):
    with pytest.raises(ConfigError, match=r"'phi3' .* is for phi3, and not this 'helium'\n  fix: --model-impl auto"):
        describe(model_impl="phi3")
    with pytest.raises(PluginError, match="did you mean 'transformers'"):
        describe(model_impl="transformer")


def test_unsupported_passes_the_model_on_to_the_next_with_a_warning(site, describe, caplog):
    family(site, "first", UNSUPPORTED, priority=1)
    family(site, "second")
    model = describe()
    assert (model.architecture, model.passed_over) == ("second", (("first", "it does not implement wormholes"),))
    assert caplog.messages == ["architecture 'first': it does not implement wormholes\n  using 'second' instead"]


def test_when_none_can_describe_it_the_family_gives_the_cause_and_not_the_fallback(site, describe):
    family(site, "mine", UNSUPPORTED, model_types=("bloom",))
    with pytest.raises(ConfigError, match="'bloom' needs wormholes"):
        describe("bloom")


def test_a_family_that_was_asked_for_is_never_swapped(site, describe):
    family(site, "mine", UNSUPPORTED)
    with pytest.raises(ConfigError, match="'helium' needs wormholes"):
        describe(model_impl="mine")


def test_a_config_error_ends_the_search(site, describe):
    family(site, "mine", "class Backend(Base):\n    def describe(self): raise ConfigError('odd heads')")
    with pytest.raises(ConfigError, match=r"^odd heads$"):
        describe()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("class Backend(Base): pass\nimport acme_missing", "No module named 'acme_missing'"),
        ("class Backend(Architecture): pass", "Backend.describe() is not implemented"),
        ("class Backend(Base):\n    def __init__(self, config): pass", "no keyword 'spec'"),
        ("class Backend(Base):\n    def samples(self): pass", "must be a classmethod"),
        ("class Backend(Base):\n    def describe(self): self.spec.text.depth", "has no attribute 'depth'"),
        ("class Backend(Base):\n    def describe(self): raise SystemExit(3)", "SystemExit: 3"),
        ("class Backend(Base):\n    def describe(self): pass", "describe() returned None, and not a ModelSpec"),
    ],
)
def test_a_faulty_family_is_passed_over_with_its_cause_and_refused_by_name(site, describe, caplog, source, cause):
    family(site, "mine", source)
    assert describe().architecture == "transformers"
    [warning] = caplog.messages
    assert cause in warning and warning.endswith("using 'transformers' instead")
    with pytest.raises(PluginError, match=r"'mine' \(demo-mine 1.0\)") as refusal:
        describe(model_impl="mine")
    assert cause in str(refusal.value)


def test_a_family_for_a_newer_contract_is_refused(site, describe):
    family(site, contract="1.99")
    with pytest.raises(PluginError, match="core-engine is too old"):
        describe(model_impl="mine")


def test_a_built_in_family_does_not_answer_for_a_strangers_of_its_name(site, describe):
    family(site, named="llama")
    model = describe()
    assert model.architecture == "transformers"
    assert "has a backend of the same name" in dict(model.passed_over)["llama"]


def test_a_broken_entry_point_is_mentioned_when_the_model_is_refused(site, describe, caplog):
    site.entry_point("blooms", "raise RuntimeError('boom')")
    with pytest.raises(ConfigError, match="ALiBi"):
        describe("bloom")
    assert "demo_blooms failed: RuntimeError: boom" in caplog.text


def test_a_bad_description_is_refused_before_any_weight_is_read(site, weightless):
    source = "class Backend(Base):\n    def describe(self): return usual.model(self.spec, [], final_norm='norm')"
    family(site, "mine", source, model_types=("llama",))
    with pytest.raises(PluginError, match="gave a description that cannot be run: final_norm is 'norm', and must be"):
        LLM(weightless, model_impl="mine")


def test_a_checkpoints_own_code_is_not_taken_for_the_family_of_its_type(describe, tmp_path):
    describe("granite", auto_map={"AutoModelForCausalLM": "modeling.Own"})
    assert describe_model(EngineArgs(model=str(tmp_path / "model"))).architecture == "granite"
    trusted = EngineArgs(model=str(tmp_path / "model"), trust_remote_code=True)
    assert describe_model(trusted).architecture == "transformers"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_custom_part_computes_what_the_built_in_one_does(site, tmp_path, monkeypatch, ranks):
    family(site, "mine", CUSTOM_MLP, model_types=("llama",), priority=1)
    monkeypatch.setenv("PYTHONPATH", str(site.folder), prepend=":")
    folder = tiny_checkpoint(tmp_path / "model")

    def generate(**options):
        with LLM(folder, num_gpu_blocks_override=64, **options) as llm:
            params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
            return llm.engine.model.architecture, llm.generate("Once upon a time", params)[0].outputs[0]

    (name, found), (_, expected) = generate(tensor_parallel_size=ranks), generate(model_impl="llama")
    assert (name, found.token_ids) == ("mine", expected.token_ids)
    assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
