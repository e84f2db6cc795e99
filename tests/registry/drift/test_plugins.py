"""A plugin's undeclared uses and its requirements, at start-up and in `doctor`."""

import re
import shlex
import sys

import pytest
import torch
from core_engine import LLM, PluginError
from core_engine.cli.main import main
from core_engine.registry import discover
from core_engine.registry.drift.survey import Survey
from core_engine.registry.report import problems_in, status_of
from core_engine.registry.usage import IGNORE_VARIABLE
from packaging.requirements import Requirement

from tests.registry.site import ACME, SOUND, choose, messages, read, write_wheel

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

DIRECT = f"{SOUND}\nimport acme\ndef plan(): acme.plan(0, kv_data_type=1)"
DECLARED = [ACME.format("")]


def remedies(name):
    return {problem.remedy for problem in problems_in(read(name=name).findings)}


@pytest.mark.parametrize("libraries", [DECLARED, []], ids=["with a Library", "with nothing declared"])
def test_a_direct_call_with_a_keyword_that_is_gone_is_refused_before_weights(site, weightless, libraries):
    site.acme("def plan(indptr): pass", name="acme-kernels" if libraries else "acme")
    site.plugin(source=DIRECT, libraries=libraries)
    with pytest.raises(PluginError) as refusal:
        LLM(weightless, attention_backend="mine")
    _, problem, remedy, _ = str(refusal.value).splitlines()
    assert problem.endswith(f"1.0: plan() has no keyword 'kv_data_type' ({site.folder}/demo_mine/backend.py, line 5)")
    assert "!=1.0" in remedy
    assert "acme" not in sys.modules


def test_calls_into_torch_and_the_core_are_checked_too(site):
    site.plugin(source=f"{SOUND}\nimport torch\ndef f(): torch.nn.Linear(1, 1, biased=1), Broken(version='1')")
    found = messages(read(), "incompatible")
    assert "Linear() has no keyword 'biased'" in found
    assert "Broken() has no keyword 'version'" in found


def test_a_user_who_knows_better_can_go_on_with_a_warning(site, monkeypatch, caplog):
    site.acme("def plan(indptr): pass")
    site.plugin(source=DIRECT, libraries=DECLARED)
    monkeypatch.setenv(IGNORE_VARIABLE, "1")
    assert choose(attention_backend="mine").names["attention"] == "mine"
    assert "has no keyword 'kv_data_type'" in caplog.text


def test_a_call_site_is_held_to_its_declaration(site):
    site.acme()
    source = f"{SOUND}\nplan = LibraryCall('acme:plan', keywords=('indptr',))\ndef f(): plan(indptr=0, kv_data_type=1)"
    site.plugin(source=source, libraries=DECLARED)
    assert re.search("is given 'kv_data_type', which its LibraryCall .* line 5", messages(read(), "incompatible"))


def test_a_declared_fault_is_told_once(site):
    site.acme("def plan(): pass")
    site.plugin(source=f"{SOUND}\nplan = LibraryCall('acme:plan', ('a',))\ndef f(): plan(a=0)", libraries=DECLARED)
    assert messages(read(), "incompatible") == "acme-kernels 1.0: plan() has no keyword 'a'"


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("from . import rare", "incompatible"),
        ("from importlib import import_module; import_module(f'{__package__}.{name}')", "incompatible"),
        ("pass", "ok"),
    ],
)
def test_a_plugin_answers_for_the_modules_that_it_may_import(site, route, status):
    site.acme("def plan(): pass")
    rare = {"rare.py": "import acme\nacme.plan(1)"}
    site.plugin(source=f"{SOUND}\ndef later(name):\n    {route}", files=rare, libraries=DECLARED)
    assert status_of(read().findings) == status


def test_a_direct_call_into_a_library_for_writing_never_stops_reading(site):
    site.acme("def plan(indptr): pass")
    site.plugin(source=DIRECT, libraries=[ACME.format('capability="export"')], features={"export"})
    assert discover().load("attention", "mine")
    with pytest.raises(PluginError, match="has no keyword 'kv_data_type'"):
        discover().load("attention", "mine", capability="export")


def test_silent_drift_is_refused_or_warned_of_with_the_tested_release(site, doctor, capfd, caplog):
    site.acme("def plan(indptr, kv_data_type, causal=True): pass")
    site.plugin(source=DIRECT, libraries=DECLARED)
    assert main(["drift", "--record", "demo-mine"]) == 0
    capfd.readouterr()
    site.acme("def plan(out, indptr=None, kv_data_type=None, causal=True): pass", version="2.0")
    assert "where acme-kernels 1.0 took 'indptr'" in messages(read(), "incompatible")
    site.acme("def plan(indptr, kv_data_type, causal=False): pass", version="2.1")
    change = "acme-kernels 2.1: plan() has the default causal=False, where acme-kernels 1.0 had True"
    code, _, plugins = doctor()
    assert (code, plugins["mine"]["warnings"][0]["message"].startswith(change)) == (0, True)
    assert discover().load("attention", "mine")
    assert change in caplog.text


def test_a_result_is_kept_until_a_file_that_it_rests_on_changes(site, monkeypatch):
    site.acme("from .inner import plan", files={"acme/inner.py": "def plan(indptr, kv_data_type): pass"})
    site.plugin(source=DIRECT, libraries=DECLARED)
    surveys, uses = [], Survey.uses
    monkeypatch.setattr(Survey, "uses", lambda self, modules: surveys.append(modules) or uses(self, modules))

    def status_and_surveys():
        return status_of(read().findings), len(surveys)

    assert [status_and_surveys(), status_and_surveys()] == [("ok", 1), ("ok", 1)]
    site.write({"acme/inner.py": "def plan(indptr, kv_data_kind): pass"})  # the same size, and the same version
    assert [status_and_surveys(), status_and_surveys()] == [("incompatible", 2), ("incompatible", 2)]
    site.plugin(source=DIRECT.replace("data_type", "data_kind"), libraries=DECLARED)
    assert status_and_surveys() == ("ok", 3)


def test_a_library_that_is_installed_later_is_checked(site):
    site.plugin(source=DIRECT)
    assert read().findings == []
    site.acme("def plan(): pass", name="acme")
    assert status_of(read().findings) == "incompatible"


@pytest.mark.parametrize(
    ("requirement", "status", "problem"),
    [
        ("acme-kernels>=2", "incompatible", "demo-mine requires acme-kernels>=2, and this is acme-kernels 1.0"),
        ("absent", "unavailable", "demo-mine requires absent, and it is not installed"),
        ("core-engine>=99", "incompatible", "demo-mine requires core-engine>=99"),
        ("acme-kernels>=1", "ok", ""),
        ("absent; extra == 'more'", "ok", ""),
        ("absent; python_version < '3'", "ok", ""),
    ],
)
def test_a_plugin_is_held_to_its_own_requirements(site, requirement, status, problem):
    site.acme()
    site.plugin(requires=[requirement])
    assert status_of(read().findings) == status
    assert messages(read(), status).startswith(problem)
    assert not any("install 'core-engine" in remedy for remedy in remedies("mine"))


def ranged(site, name, versions):
    site.plugin(name, libraries=[f'Library(distribution="acme-kernels", module="acme", versions="{versions}")'])


def test_one_remedy_satisfies_every_plugin(site):
    site.acme(version="0.5")
    ranged(site, "a", ">=1,<4")
    ranged(site, "b", ">=2")
    site.plugin("c", requires=["acme-kernels>=1,!=3.0"])
    [remedy] = remedies("a") | remedies("b") | remedies("c")
    wanted = Requirement(shlex.split(remedy)[-1]).specifier
    assert list(wanted.filter(["0.5", "1.0", "2.0", "3.0", "3.5", "4.0"])) == ["2.0", "3.5"]


@pytest.mark.parametrize(
    ("first", "second", "exists"),
    [
        (">=2", "<2", False),
        ("==2.*", "~=3.1", False),
        (">=2,<3", "!=2.*", False),
        (">=2", "<=2", True),
        (">2", "<2.0.1", True),
        (">=2,<4", "!=2.*", True),
    ],
)
def test_ranges_that_exclude_each_other_get_word_that_no_release_fits(site, first, second, exists):
    site.acme(version="1.0")
    ranged(site, "a", first)
    ranged(site, "b", second)
    [remedy] = remedies("a")
    assert bool(re.match(r"no release of acme-kernels satisfies demo-a \(.*\) and demo-b \(", remedy)) != exists


def test_a_remedy_keeps_to_the_core_s_ranges_too(site):
    site.plugin(requires=["transformers<5"])
    [remedy] = remedies("mine")
    assert remedy.startswith("no release of transformers satisfies core-engine (>=")
    assert remedy.endswith(",demo-mine")


def test_a_release_is_judged_by_undeclared_uses_and_requirements(site, doctor, tmp_path):
    site.plugin("caller", DIRECT)
    site.plugin("asker", requires=["acme<2"])
    site.plugin("bystander")
    code, _, plugins = doctor("--against", write_wheel(tmp_path, "acme", "2", {"acme.py": "def plan(indptr): pass"}))
    assert (code, {name: plugin["status"] for name, plugin in plugins.items()}) == (
        1,
        {"caller": "incompatible", "asker": "incompatible"},
    )


@pytest.mark.skipif(torch.version.cuda is not None, reason="it takes a CPU build of torch")
@pytest.mark.parametrize(
    "at_import",
    [
        "torch.cuda.get_device_capability()",
        "torch._C._cuda_getCurrentRawStream",
        "torch.cuda.Stream()",
        "import ctypes; ctypes.CDLL('libc10_cuda.so')",
    ],
)
def test_a_library_that_needs_a_cuda_build_of_torch_is_unavailable(site, at_import):
    site.acme(f"def plan(indptr, kv_data_type): pass\nimport torch\n{at_import}")
    site.acme_user(devices=("cuda",))
    registry = discover()
    [problem] = problems_in(registry.checker.load(registry.find("attention", "mine"))[1])
    assert (problem.level, problem.remedy) == ("unavailable", "use a torch that is built with CUDA")


def test_a_library_is_not_blamed_for_one_that_it_imports(site):
    site.distribution("acme2", {"acme2.py": "raise OSError('undefined symbol')"})
    site.acme("def plan(indptr, kv_data_type): pass\nimport acme2")
    site.acme_user()
    with pytest.raises(PluginError, match=r"cannot be imported, as acme2 1\.0 fails at import: OSError: undefined"):
        discover().load("attention", "mine")


def test_a_fault_against_the_tested_release_is_not_blamed_on_the_library(site):
    site.acme()
    site.plugin(source=DIRECT, libraries=DECLARED)
    assert main(["drift", "--record", "demo-mine"]) == 0
    backend = site.folder / "demo_mine/backend.py"
    backend.write_text(backend.read_text().replace("kv_data_type", "kv"))
    [remedy] = remedies("mine")
    assert "correct that line" in remedy
    site.acme(version="2.0")
    [remedy] = remedies("mine")
    assert "!=2.0" in remedy
