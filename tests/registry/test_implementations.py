import sys

import pytest
from core_engine import LLM, PluginError
from core_engine.contracts.hooks import CONTRACTS
from core_engine.registry import discover
from core_engine.registry.report import DISABLE_VARIABLE

from tests.registry.site import choose, messages, read

RUN = "self, *, query, key, value, cache"
DROPS_OUT = f"class Backend(Base):\n    def run({RUN}): pass"


def test_our_own_plugins_fit_their_contracts_with_nothing_unverified():
    registry = discover()
    assert registry.broken == []
    assert {str(plugin): found for plugin in registry.plugins if (found := registry.checker.read(plugin).own)} == {}


@pytest.mark.parametrize("kind", CONTRACTS)
def test_a_constructor_that_lacks_an_argument_is_refused_without_importing_it(site, kind):
    site.plugin(source="class Backend(Base):\n    def __init__(self): pass", kind=kind)
    with pytest.raises(PluginError, match=r"(?s)'mine' \(demo-mine 1.0\).*__init__\(\) has no keyword 'spec'"):
        discover().load(kind, "mine")
    assert "demo_mine.backend" not in sys.modules


@pytest.mark.parametrize("executor", ["uni", "mp", "ray"])
def test_a_worker_that_lacks_an_argument_is_refused_on_each_executor(site, weightless, monkeypatch, executor):
    monkeypatch.delenv(DISABLE_VARIABLE)
    site.plugin(source="class Backend(Base):\n    def __init__(self): pass", kind="worker")
    with pytest.raises(PluginError, match=r"(?s)worker backend 'mine'.*has no keyword 'spec'"):
        LLM(weightless, device="mine", distributed_executor_backend=executor)


@pytest.mark.parametrize(
    ("member", "problem"),
    [
        (f"def run({RUN}): pass", "run() has no keyword 'out'"),
        (f"def run({RUN}, out, scale): pass", "run() requires 'scale', which is not passed"),
        ("def plan(self, batch, /): pass", "plan() has no keyword 'batch'"),
        ("def plan(self, *, batches): pass", "plan() has no keyword 'batch' (it has 'batches')"),
        ("async def plan(self, *, batch): pass", "plan() must not be async"),
        ("def unsupported(self, *, spec): pass", "unsupported() must be a classmethod"),
        ("@property\n    def bytes_per_block(self): pass", "bytes_per_block() must be a method, not a property"),
    ],
)
def test_a_method_that_the_core_could_not_call_is_found_in_source(site, member, problem):
    site.plugin(source=f"class Backend(Base):\n    {member}")
    assert problem in messages(read(), "incompatible")


@pytest.mark.parametrize(
    "member",
    [
        "def plan(self, batch, verbose=False): pass",
        "def plan(self, **kwargs): super().plan(**kwargs)",
        "def __init__(self, *args, **kwargs): super().__init__(*args, **kwargs)",
        "@staticmethod\n    def unsupported(*, spec): return []",
        "@torch.no_grad()\n    def plan(self, *, batch): pass",
        "def prepare(self, *, batch): pass\n    plan = prepare",
    ],
)
def test_other_ways_to_write_a_method_are_verified(site, member):
    site.plugin(source=f"import torch\nclass Backend(Base):\n    {member}")
    assert read().findings == []
    assert discover().load("attention", "mine").__name__ == "Backend"


@pytest.mark.parametrize(
    ("member", "header"),
    [
        (f"def run({RUN}): pass", f"def run({RUN}, out)"),
        ("def unsupported(self, spec): pass", "@classmethod def unsupported(cls, *, spec)"),
    ],
)
def test_the_author_is_told_what_to_write_and_in_which_file(site, member, header):
    source = "from .mixin import Mixin\nclass Backend(Mixin, Base): pass"
    site.plugin(source=source, files={"mixin.py": f"class Mixin:\n    {member}"})
    with pytest.raises(PluginError) as refusal:
        discover().load("attention", "mine")
    *_, edit, remedy = str(refusal.value).splitlines()
    assert edit == f"  fix: in {site.folder / 'demo_mine/mixin.py'}, write `{header}`"
    assert remedy.startswith(f"  or:  export {DISABLE_VARIABLE}=")


@pytest.mark.parametrize(
    ("member", "problem"), [("pass", "is not implemented"), ("def launch(self): pass", "has no keyword 'cleanup'")]
)
def test_a_remote_executor_is_held_to_launch(site, member, problem):
    site.plugin(source=f"class Backend(RemoteExecutor):\n    {member}", kind="executor")
    with pytest.raises(PluginError, match=rf"launch\(\) {problem}"):
        discover().load("executor", "mine")


def test_all_problems_are_reported_together(site):
    site.plugin(source=f"class Backend(AttentionBackend):\n    def run({RUN}): pass", contract="1.7")
    with pytest.raises(PluginError) as refusal:
        discover().load("attention", "mine")
    for problem in (
        "contract 1.7",
        "no keyword 'out'",
        "plan() is not implemented",
        "copy_blocks() is not implemented",
    ):
        assert problem in str(refusal.value)


@pytest.mark.parametrize(
    ("contract", "problem"),
    [
        ("1.99", "core-engine is too old"),
        ("2.0", "core-engine is too old"),
        ("0.9", "plugin is too old"),
        ("x", "not a"),
    ],
)
def test_another_contract_version_is_refused(site, contract, problem):
    site.plugin(contract=contract)
    assert problem in messages(read(), "incompatible")


def test_an_inherited_and_re_exported_method_is_followed(site):
    files = {
        "mixins.py": f"class Mixin:\n    def run({RUN}): pass",
        "api/__init__.py": "from ..backend import Real as Backend",
    }
    source = "from . import mixins\nclass Real(mixins.Mixin, Base): pass"
    site.plugin(source=source, files=files, implementation="demo_mine.api:Backend")
    assert "run() has no keyword 'out'" in messages(read(), "incompatible")


def test_a_diamond_finds_the_method_that_python_would(site):
    site.plugin(
        source=f"{DROPS_OUT}\nclass Left(Base): pass\nclass Both(Left, Backend): pass",
        implementation="demo_mine.backend:Both",
    )
    assert "run() has no keyword 'out'" in messages(read(), "incompatible")


def test_swallowed_keywords_are_unverified_and_still_load(site):
    site.plugin(source="class Backend(Base):\n    def run(self, *, query, **kwargs): pass")
    assert "'key', 'value', 'cache', 'out' only through **kwargs" in messages(read(), "unverified")
    assert discover().load("attention", "mine")


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (f"Backend = type('Backend', (Base,), {{'run': lambda {RUN}: None}})", "has no keyword 'out'"),
        (f"class Backend(Base): pass\nBackend.run = lambda {RUN}: None", "has no keyword 'out'"),
        ("class Backend(Base):\n    plan = None", "must be a method"),
        ("class Backend(Base):\n    def bytes_per_block(): pass", "takes 0 positional arguments"),
        ("import abc\nclass Backend(Base):\n    @abc.abstractmethod\n    def mine(self): pass", "is abstract"),
        ("class Backend: pass", "not a subclass of AttentionBackend"),
        ("def Backend(*, spec): pass", "not a subclass of AttentionBackend"),
        ("class Other(Base): pass", "does not exist"),
        ("class Backend(Base): pass\nraise OSError('no licence')", "OSError: no licence"),
        ("class Backend(Base): pass\nraise SystemExit(2)", "SystemExit: 2"),
    ],
)
def test_what_only_the_import_shows_is_refused_too(site, source, problem):
    site.plugin(source=source)
    with pytest.raises(PluginError, match=problem):
        discover().load("attention", "mine")


def test_claiming_a_feature_requires_its_methods(site):
    site.plugin(kind="quantization", features={"quantize_on_load"})
    assert "quantize() is not implemented" in messages(read("quantization"), "incompatible")


class TestAnArgumentThatCameWithAFeature:
    """Contract 1.1 gave attention's `run` the argument `sinks`."""

    OLD = f"class Backend(Base):\n    def run({RUN}, out): pass"

    def test_an_older_plugin_keeps_working_until_a_model_needs_it(self, site):
        site.plugin(source=self.OLD, contract="1.0")
        assert choose(attention_backend="mine").names["attention"] == "mine"
        with pytest.raises(PluginError, match=r"(?s)'mine'.*does not support sinks"):
            choose(attention_backend="mine", sinks=True)

    def test_a_current_plugin_need_not_take_it_without_the_feature(self, site):
        site.plugin(source=self.OLD, contract="1.1")
        assert read().findings == []

    def test_a_plugin_that_claims_the_feature_must_take_it(self, site):
        site.plugin("boastful", self.OLD, contract="1.1", features={"sinks"}, priority=9001)
        source = f"class Backend(Base):\n    def run({RUN}, out, sinks=None): pass"
        site.plugin("modern", source, contract="1.1", features={"sinks"}, priority=9000)
        assert "run() has no keyword 'sinks'" in messages(read(name="boastful"), "incompatible")
        assert choose(sinks=True).names["attention"] == "modern"
