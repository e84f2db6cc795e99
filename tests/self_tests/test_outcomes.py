"""What start-up does with a failure, and with a pass."""

import pytest
from core_engine import LLM, ConfigError, PluginError, SamplingParams
from core_engine.plugin import features
from core_engine.registry.cache import FOLDER_VARIABLE
from core_engine.runner.self_tests import SKIP_VARIABLE
from core_engine.runner.self_tests.bench import Bench
from core_engine_builtin.cpu.worker import CpuWorker

from tests.model.formats import quantized_pair
from tests.model.harness import edit_json
from tests.registry.site import ACME
from tests.self_tests import faults
from tests.tiny import tiny_checkpoint

pytestmark = pytest.mark.usefixtures("self_tested")

SMALL = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 8}
WRONG = {
    "kernels": faults.KERNELS["NaN"][1],
    "attention": faults.ATTENTION["NaN"][1],
    "worker": faults.WORKERS["a replay that does nothing"],
}
FLAGS = {"kernels": "kernel_backend", "attention": "attention_backend", "worker": "device"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def runs(monkeypatch):
    """Gets an entry whenever a start does not find its pass."""
    made, run = [], Bench.run
    monkeypatch.setattr(Bench, "run", lambda self: (made.append(self), run(self)))
    return made


def answer(model, **options):
    with LLM(model, **SMALL | options) as llm:
        return (
            llm.generate("Hello", SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)[0].outputs[0].token_ids
        )


@pytest.mark.parametrize("kind", WRONG)
def test_one_that_was_chosen_automatically_gives_way_loudly_at_every_start(site, model, caplog, kind):
    expected = answer(model)
    site.plugin(source=WRONG[kind], kind=kind, priority=100)
    for _ in range(2):
        caplog.clear()
        assert answer(model) == expected
        assert f"{kind} backend 'mine'" in caplog.text and "failed its self-test" in caplog.text
        assert "using 'cpu' instead" in caplog.text


@pytest.mark.parametrize("kind", WRONG)
def test_one_that_was_asked_for_is_refused(site, weightless, kind):
    site.plugin(source=WRONG[kind], kind=kind)
    with pytest.raises(PluginError, match=rf"(?s)failed its self-test.*core-engine check {kind} mine.*or:  --\S+ auto"):
        LLM(weightless, **SMALL, **{FLAGS[kind]: "mine"})


def test_an_exception_comes_with_the_plugins_line(site, weightless):
    source = "class Backend(Base):\n    def rms_norm(self, *, x, weight, eps, out): self.options['tile']"
    site.plugin(source=source, kind="kernels")
    with pytest.raises(PluginError, match=r"KeyError: 'tile' \(.*demo_mine/backend.py, line \d+\)"):
        LLM(weightless, **SMALL, kernel_backend="mine")


def test_several_give_way_in_one_start(site, model, caplog):
    expected = answer(model)
    for name, kind in ("a", "kernels"), ("b", "kernels"), ("c", "attention"):
        site.plugin(name, WRONG[kind], kind=kind, priority=100)
    assert answer(model) == expected
    assert all(f"backend '{name}' failed its self-test" in caplog.text for name in "abc")


def test_a_worker_on_another_device_never_gives_way_to_the_cpu(site, weightless):
    site.plugin(source=faults.WORKERS["a device that does not compute"], kind="worker", devices=("meta",), priority=9)
    with pytest.raises(PluginError, match=r"(?s)no worker backend.*failed its self-test.*--device cpu"):
        LLM(weightless, **SMALL)


def test_a_pass_holds_until_the_device_the_dtype_the_limits_or_the_model_change(
    site, model, runs, tmp_path, monkeypatch
):
    def is_tried(folder=model, **options):
        runs.clear()
        answer(folder, **options)
        return bool(runs)

    assert [is_tried(), is_tried(), is_tried(seed=1)] == [True, False, False]
    assert is_tried(dtype="bfloat16") and is_tried(max_num_batched_tokens=16) and is_tried(kv_cache_dtype="int8")
    assert is_tried(tiny_checkpoint(tmp_path / "wider", intermediate_size=160))
    assert not is_tried()
    monkeypatch.setattr(CpuWorker, "fingerprint", lambda self: "another processor")
    assert is_tried()


@pytest.mark.parametrize("change", ["its source", "its library's source", "another library's version"])
def test_a_pass_does_not_outlive_the_code(site, model, runs, change):
    site.acme()
    site.plugin(kind="kernels", libraries=[ACME.format("")], files={"helper.py": ""}, priority=100)
    answer(model), answer(model)
    assert len(runs) == 1
    if change == "another library's version":
        site.distribution("undeclared", {}, "2.0")
    else:
        site.write({"demo_mine/helper.py" if change == "its source" else "acme/helper.py": "edited = True"})
    answer(model)
    assert len(runs) == 2


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_only_costs_time(site, model, runs, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(model / "config.json"))
    assert answer(model) == answer(model) and len(runs) == 2


def test_it_can_be_skipped(site, model, runs, monkeypatch):
    monkeypatch.setenv(SKIP_VARIABLE, "1")
    assert answer(model) and not runs


@pytest.mark.parametrize(
    ("change", "fault"),
    [("codes=weight.codes + 16", "`codes` must lie in 0 to 15"), ("scales=weight.scales[:3]", "`scales` is")],
)
def test_a_packed_weight_that_is_not_valid_is_refused_with_the_plugin_and_the_layer(site, tmp_path, change, fault):
    source = f"""
        from dataclasses import replace
        from tests.model.formats import Fields
        class Backend(Fields):
            def read(self, *, layer):
                weight = super().read(layer=layer)
                return replace(weight, {change}) if layer.name.endswith("1.mlp.up_proj") else weight
    """
    site.plugin(source=source, kind="quantization", features={features.QUANTIZE_ON_LOAD})
    packed = quantized_pair(tiny_checkpoint(tmp_path / "dense"))
    edit_json(packed / "config.json", quantization_config={"quant_method": "mine"})
    with pytest.raises(ConfigError, match=rf"plugin 'mine' made of model\.layers\.1\.mlp\.up_proj .*{fault}"):
        LLM(packed, **SMALL)
