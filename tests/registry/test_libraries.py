import shlex
import sys

import pytest
from core_engine import LLM, PluginError
from core_engine.plugin import Broken, Library, LibraryCall
from core_engine.registry import discover
from core_engine.registry.remedies import install_library, pip, working_releases
from core_engine.registry.report import problems_in, status_of
from packaging.requirements import Requirement

from tests.registry.site import ACME, SOUND, messages, read

BROKEN = 'broken=[Broken(versions="==2.2.*", reason="it hangs")]'


def test_a_plan_without_kv_data_type_is_refused_before_weights_are_read(site, weightless):
    site.acme("def plan(indptr): pass", version="2.0")
    site.acme_user(devices=("cuda",))
    with pytest.raises(PluginError) as refusal:
        LLM(weightless, attention_backend="mine")
    _, problem, remedy, other_way = str(refusal.value).splitlines()
    assert problem == "  acme-kernels 2.0: plan() has no keyword 'kv_data_type'"
    *command, requirement = shlex.split(remedy)
    assert command == ["fix:", *shlex.split(pip("install"))]
    assert Requirement(requirement) == Requirement("acme-kernels>=1.0,<3,!=2.0")
    assert other_way == "  or:  --attention-backend auto"
    assert "acme" not in sys.modules


def test_a_renamed_argument_in_a_rarely_imported_module_is_found_at_start_up(site):
    site.acme("def prefill(head_dim_qk): pass")
    rare = "from core_engine.plugin import LibraryCall as Call\nf = Call('acme:prefill', keywords=('head_dim',))"
    site.plugin(files={"paths/rare.py": rare}, libraries=[ACME.format("")])
    assert "prefill() has no keyword 'head_dim' (it has 'head_dim_qk')" in messages(read(), "incompatible")


@pytest.mark.parametrize(
    ("version", "problem"),
    [
        ("1.0+cu124", ""),
        ("2.5rc1", ""),
        ("2.9.post1", ""),
        ("1.0rc1", "is outside the supported range >=1.0,<3"),
        ("3.0.dev1", "is outside the supported range >=1.0,<3"),
        ("2.2.1+cu124", "is known to be broken: it hangs"),
    ],
)
def test_a_version_is_held_to_the_supported_and_broken_ranges(site, version, problem):
    site.acme(version=version)
    site.acme_user(library=BROKEN)
    assert messages(read(), "incompatible") == (problem and f"acme-kernels {version} {problem}")


@pytest.mark.parametrize(("beside", "remedies"), [("packaging>=1", ["use another Python"]), ("packaging<1", [])])
def test_a_release_may_be_broken_only_beside_another(site, beside, remedies):
    site.acme()
    site.acme_user(library=f'broken=[Broken(versions="", reason="no", beside="{beside}", remedy="use another Python")]')
    assert [problem.remedy for problem in problems_in(read().findings)] == remedies


@pytest.mark.parametrize("broken", ["==2.0", "==2.*", ">=2,<2.5", ">=2", ">1.5,<=2.0", "<2.5", ">=2,<9", "~=2.0"])
def test_the_remedy_steers_pip_clear_of_broken_releases(broken):
    library = Library(distribution="a", module="a", versions=">=1,<3", broken=(Broken(versions=broken, reason=""),))
    remedy = install_library(library, working_releases(library))
    allowed = set(Requirement(shlex.split(remedy)[-1]).specifier.filter(["0.5", "1.0", "2.0", "2.7"]))
    assert allowed
    assert not allowed & {"0.5", *Requirement(f"a{broken}").specifier.filter(allowed)}


def test_a_library_under_its_former_name_is_uninstalled_by_the_remedy(site):
    site.acme(version="0.1.6+cu124", name="acme")
    site.acme_user(library='former_names=["acme"]')
    [problem] = problems_in(read().findings)
    assert problem.message.startswith("acme 0.1.6+cu124 is outside")
    assert problem.remedy.startswith(f"{pip()} uninstall -y acme && {pip()} install 'acme-kernels")


def loaded():
    registry = discover()
    return registry.checker.load(registry.find("attention", "mine"))[1]


@pytest.mark.parametrize("fault", ["raise ImportError('undefined symbol')", "globals()['plan'] = lambda: None"])
def test_the_former_name_is_uninstalled_too_for_what_only_the_import_shows(site, fault):
    site.acme(f"def plan(indptr, kv_data_type): pass\n{fault}", name="acme")
    site.acme_user(library='former_names=["acme"]')
    problem, *_ = problems_in(loaded())
    assert problem.message.startswith("acme 1.0")
    assert problem.remedy == f"{pip()} uninstall -y acme && {pip()} install 'acme-kernels<3,>=1.0'"


@pytest.mark.parametrize(("missing", "with_dependencies"), [("acme_cubin", True), ("acme._kernels", False)])
def test_a_missing_dependency_is_installed_and_a_missing_part_reinstalled(site, missing, with_dependencies):
    site.acme(f"def plan(indptr, kv_data_type): pass\nimport {missing}")
    site.acme_user()
    [problem] = problems_in(loaded())
    assert ("--no-deps" not in problem.remedy) == with_dependencies


def test_a_remedy_names_this_python_unless_its_pip_comes_first_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "pip").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shlex.split(pip("list")) == [sys.executable, "-m", "pip", "list"]
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    assert pip("list") == "pip list"


@pytest.mark.parametrize("body", ["pass", "def plan(self): pass"])
def test_a_method_that_is_set_after_its_class_is_judged_as_imported(site, body):
    site.acme(f"class Wrapper:\n    {body}\nWrapper.plan = lambda self, indptr: None")
    site.acme_user('"acme:Wrapper.plan", positional=1, keywords=("indptr",)')
    assert discover().load("attention", "mine")


def test_a_library_under_both_names_is_refused(site):
    site.acme(name="acme")
    site.acme()
    site.acme_user(library='former_names=["acme"]')
    assert "both installed" in messages(read(), "incompatible")


def test_a_missing_library_is_unavailable_with_its_pip_line(site):
    site.write({"acme/notes.txt": "a folder that only shares the library's name"})
    site.acme_user(library='pip_options="--no-deps", companions=["datasets"]')
    [problem] = read().findings
    assert problem.level == "unavailable"
    assert problem.remedy == f"{pip()} install --no-deps 'acme-kernels<3,>=1.0' && {pip()} install datasets"


def test_a_checkout_without_metadata_has_its_calls_checked_and_its_version_unverified(site):
    site.write({"acme/__init__.py": "def plan(indptr): pass"})
    site.acme_user()
    assert "no version number" in messages(read(), "unverified")
    assert "kv_data_type" in messages(read(), "incompatible")


def test_a_program_is_looked_for_on_the_path_and_in_the_library_s_folders(site, monkeypatch):
    site.acme(files={"toolkit/bin/acmecc": ""})
    (site.folder / "toolkit/bin/acmecc").chmod(0o755)
    site.acme_user(library='programs=["acmecc"], program_folders=["$ACME_HOME/bin"]')
    assert "runs acmecc, which is not on PATH" in messages(read(), "unavailable")
    monkeypatch.setenv("ACME_HOME", str(site.folder / "toolkit"))
    assert read().findings == []


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ("_C.so: undefined symbol: _ZN3c104cuda", "incompatible"),
        ("libcudart.so.11.0: cannot open shared object file", "incompatible"),
        ("libcuda.so.1: cannot open shared object file", "unavailable"),
        ("Found no NVIDIA driver on your system", "unavailable"),
    ],
)
@pytest.mark.parametrize("before", ["def plan(indptr, kv_data_type): pass", ""])
def test_a_library_that_fails_at_import_shows_its_real_error(site, before, error, status):
    site.acme(f"{before}\nraise ImportError({error!r})")
    site.acme_user()
    registry = discover()
    assert status_of(registry.checker.load(registry.find("attention", "mine"))[1]) == status
    with pytest.raises(PluginError, match=error):
        registry.load("attention", "mine")
    assert registry.load("attention", "reference")


def test_a_function_that_the_library_generates_is_checked_once_imported(site):
    site.acme("plan = eval('lambda indptr: None')")
    site.acme_user()
    assert read().libraries[0].calls == {"acme:plan": "unverified"}
    with pytest.raises(PluginError, match="has no keyword 'kv_data_type'"):
        discover().load("attention", "mine")


def test_a_library_for_writing_never_stops_reading(site):
    site.acme("def plan(): pass\nraise ImportError")
    site.acme_user(library='capability="export"', features={"export"})
    assert discover().load("attention", "mine")
    assert "acme" not in sys.modules
    with pytest.raises(PluginError, match="has no keyword 'indptr'"):
        discover().load("attention", "mine", capability="export")


@pytest.mark.parametrize("preferred", [None, "raise ImportError", ""])
def test_one_of_two_libraries_that_stand_in_for_each_other_is_enough(site, preferred):
    if preferred is not None:
        site.distribution("acme2", {"acme2.py": preferred})
    site.acme()
    site.plugin(libraries=['Library(distribution="acme2", module="acme2", one_of="w")', ACME.format('one_of="w"')])
    assert discover().load("attention", "mine")
    assert ("acme" in sys.modules) == (preferred != "")


def test_a_declaration_may_use_the_module_s_constants(site):
    site.acme("def plan(indptr): pass")
    source = "M = 'acme'\nUSUAL = ('indptr',)\ncall = LibraryCall(f'{M}:plan', (*USUAL, 'a') + ('b',))\n" + SOUND
    site.plugin(source=source, libraries=[ACME.format("")])
    assert messages(read(), "incompatible").count("has no keyword") == 2


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        ("'acme:plan', keywords=tuple('ab')", "backend.py, line 3 cannot be read"),
        ("'acme:plan', keywords=('indptr')", "cannot be read"),
        ("'other:plan'", "no Library for that module"),
    ],
)
def test_a_call_that_would_escape_the_checks_is_refused(site, call, problem):
    site.acme()
    site.acme_user(call)
    assert problem in messages(read(), "incompatible")


def test_a_call_cannot_pass_what_it_has_not_declared():
    dumps = LibraryCall("json:dumps", positional=1, keywords=("indent",))
    assert dumps([], indent=1) == "[]"
    with pytest.raises(PluginError, match="sort_keys"):
        dumps([], sort_keys=True)
    with pytest.raises(PluginError, match="positional"):
        dumps()


@pytest.mark.parametrize(("neighbour", "builds"), [("2.13.0+cu130", True), ("2.14.0", False)])
def test_a_library_that_cannot_be_built_here_says_so_and_its_remedy_first_makes_room(site, neighbour, builds):
    site.distribution("acme-torch", {}, neighbour)
    site.acme_user(library='builds_beside=("acme-torch<2.14",)')
    [problem] = problems_in(read().findings)
    assert ("no release of it builds here: that takes acme-torch<2.14" in problem.message) != builds
    assert problem.remedy.startswith(f"{pip('install', 'acme-torch<2.14')} && ") != builds
    site.acme()
    assert problems_in(read().findings) == []
