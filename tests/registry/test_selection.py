import sys

import pytest
from core_engine import PluginError

from tests.registry.site import choose

TOP = 9000
DRIFTED = "class Backend(Base):\n    def plan(self): pass"


def refusing(*reasons):
    return f"class Backend(Base):\n    @classmethod\n    def unsupported(cls, *, spec): return {list(reasons)}"


def reasons(choices, kind="attention"):
    return {rejection.name: "; ".join(rejection.reasons) for rejection in choices.rejected if rejection.kind == kind}


def test_the_highest_priority_that_fits_wins_and_every_loser_has_a_reason(site, caplog):
    windows = {"features": {"sliding_window"}}
    site.plugin("elsewhere", priority=TOP + 4, devices=("tpu",), **windows)
    site.plugin("windowless", priority=TOP + 3)
    site.plugin("picky", refusing("heads must be odd"), priority=TOP + 2, **windows)
    site.plugin("winner", priority=TOP + 1, **windows)
    site.plugin("lower", priority=TOP, **windows)
    choices = choose(window=8)
    assert choices.names["attention"] == "winner"
    assert (
        reasons(choices).items()
        >= {
            "elsewhere": "it runs on tpu, and the device is cpu",
            "windowless": "it does not support sliding_window, which is needed here",
            "picky": "heads must be odd",
            "lower": f"winner comes first: priority {TOP + 1} to {TOP}",
        }.items()
    )
    imported = {name for name in sys.modules if name.startswith("demo_") and name.endswith(".backend")}
    assert imported == {"demo_picky.backend", "demo_winner.backend"}
    assert caplog.messages == []


def test_only_a_higher_priority_that_lost_through_drift_gets_a_warning(site, caplog):
    site.plugin("higher", DRIFTED, priority=TOP + 1)
    site.plugin("winner", priority=TOP)
    site.plugin("lower", DRIFTED)
    assert choose().names["attention"] == "winner"
    [warning] = caplog.messages
    assert "'higher'" in warning and "no keyword 'batch'" in warning and "using 'winner' instead" in warning


@pytest.mark.parametrize("answer", ["1 / 0", "None", "'no'"])
def test_a_backend_that_cannot_say_what_it_supports_is_passed_over(site, caplog, answer):
    site.plugin(source=refusing().replace("[]", answer), priority=TOP)
    assert choose().names["attention"] != "mine"
    assert "unsupported() failed" in caplog.text


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        ({"source": refusing("heads must be odd")}, "heads must be odd"),
        ({"devices": ("cuda",)}, "it runs on cuda"),
        ({"source": DRIFTED}, "no keyword 'batch'"),
    ],
)
def test_a_backend_asked_for_by_name_is_refused_and_never_swapped(site, plugin, reason):
    site.plugin(**plugin)
    with pytest.raises(PluginError, match=f"(?s)'mine'.*{reason}.*--attention-backend auto"):
        choose(attention_backend="mine")


@pytest.mark.parametrize(("asked", "stored"), [("int8", "int8"), ("fp8", "fp8_e4m3"), ("fp8_e4m3", "fp8_e4m3")])
def test_a_backend_without_a_cache_of_bytes_is_refused_for_one(site, asked, stored):
    site.plugin(priority=TOP)
    with pytest.raises(PluginError, match=f"(?s)'mine'.*does not support {asked.split('_')[0]}_kv_cache"):
        choose(attention_backend="mine", kv_cache_dtype=asked)
    choices = choose(kv_cache_dtype=asked, device="cpu")
    assert choices.names["attention"] == "cpu"
    assert choices.setup.attention_specs("cpu")[0].byte_cache == stored


def test_drift_in_every_named_backend_is_reported_ahead_of_a_missing_device(site):
    site.plugin("card", refusing("no card found"), kind="worker", devices=("tpu",))
    site.plugin("one", DRIFTED, devices=("tpu",))
    site.plugin("two", "class Backend(Base):\n    def linear(self, *, x, weight): pass", kind="kernels")
    with pytest.raises(PluginError, match=r"(?s)no keyword 'batch'.*no keyword 'out'"):
        choose(device="card", attention_backend="one", kernel_backend="two")


def test_a_backend_below_zero_is_used_only_by_name(site):
    site.plugin(kind="executor", priority=-1)
    assert reasons(choose(), "executor")["mine"] == "it is used only when asked for by name"
    assert choose(distributed_executor_backend="mine").names["executor"] == "mine"


def test_the_device_is_the_highest_worker_that_this_machine_has(site):
    site.plugin("absent", refusing("no card found"), kind="worker", devices=("tpu",), priority=TOP + 1)
    site.plugin("present", kind="worker", devices=("meta",), priority=TOP)
    choices = choose()
    assert (choices.names["worker"], choices.executor.device_type) == ("present", "meta")
    assert reasons(choices, "worker")["absent"] == "no card found"
    assert (choices.setup.max_tokens, choose(device="cpu").setup.max_tokens) == (4096, 512)


def test_a_named_backend_brings_its_device_or_says_why_it_is_missing(site):
    site.plugin("absent", refusing("no card found"), kind="worker", devices=("tpu",))
    site.plugin("present", kind="worker", devices=("meta",), priority=TOP)
    site.plugin("for_cpu", devices=("cpu",))
    site.plugin("for_tpu", devices=("tpu",))
    assert choose(attention_backend="for_cpu").names["worker"] == "cpu"
    with pytest.raises(PluginError, match="no card found"):
        choose(attention_backend="for_tpu")


def test_the_block_size_is_the_backend_s_unless_the_user_names_one(site):
    site.plugin(
        source="""
        class Backend(Base):
            @classmethod
            def default_block_size(cls): return 256
            @classmethod
            def unsupported(cls, *, spec): return ["pages of 256 only"] if spec.block_size != 256 else []
        """,
        priority=TOP,
    )
    assert choose().setup.block_size == 256
    choices = choose(block_size=32)
    assert (choices.setup.block_size, reasons(choices)["mine"]) == (32, "pages of 256 only")


@pytest.mark.parametrize(("kernel_features", "eager"), [({"tape"}, False), (set(), True)])
def test_steps_run_eagerly_unless_attention_and_kernels_can_both_be_recorded(site, kernel_features, eager):
    recorder = """
        class Backend(Base):
            @classmethod
            def capture_plan(cls): return Capture(feature="tape", sizes=(1,), decode_only=True, at_start_up=False)
    """
    site.plugin("recorder", recorder, kind="worker", priority=TOP)
    site.plugin("one", priority=TOP, features={"tape"})
    site.plugin("two", kind="kernels", priority=TOP, features=kernel_features)
    assert choose().setup.enforce_eager == eager


def test_the_checkpoint_names_the_quantization_method(site):
    site.plugin(kind="quantization")
    assert "quantization" not in choose().names
    assert choose(quantization="mine").names["quantization"] == "mine"
    with pytest.raises(PluginError, match="does not support quantize_on_load"):
        choose(quantization="mine", on_load=True)


def test_when_nothing_fits_every_candidate_is_explained(site, monkeypatch):
    site.plugin(source=refusing("heads must be odd"))
    monkeypatch.setenv("CORE_ENGINE_DISABLE_PLUGINS", "attention:cpu,attention:reference,cuda")
    with pytest.raises(PluginError, match=r"(?s)no attention backend can serve.*heads must be odd"):
        choose()
