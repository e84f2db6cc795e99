import os
import subprocess
import sys

import pytest
from core_engine import PluginError
from core_engine.registry import discover
from core_engine.registry.report import DISABLE_VARIABLE
from core_engine_builtin.catalogue import PLUGINS

from tests.registry.site import choose

HOOK = "from core_engine.plugin import *\n@hookimpl\ndef core_engine_{}: return [{}]"
DESCRIPTOR = 'Descriptor(name="x", implementation="m:C", contract="1.0", {})'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise RuntimeError('boom')", "RuntimeError: boom"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("def broken(:", "SyntaxError"),
        ("", "no function marked with @hookimpl"),
        (HOOK.format("atention()", ""), "core_engine_atention"),
        (HOOK.format("attention(config)", ""), "config"),
        (HOOK.format("attention()", "1 / 0"), "ZeroDivisionError"),
        (HOOK.format("attention()", "'x'"), "expected a Descriptor"),
        (HOOK.format("attention()", DESCRIPTOR.format("devices='cuda'")), "must be a collection"),
        (HOOK.format("attention()", DESCRIPTOR.format("devices=[0]")), "cannot hold 0"),
        (HOOK.format("attention()", DESCRIPTOR.format("priority='high'")), "priority cannot be 'high'"),
        (HOOK.format("worker()", DESCRIPTOR.format("")), "exactly one device"),
        (
            HOOK.format("worker()", DESCRIPTOR.format("devices=['cpu'], libraries=[Library(**LIBRARY)]"))
            + "\nLIBRARY = dict(distribution='a', module='a', versions='newest')",
            "InvalidSpecifier",
        ),
    ],
)
def test_a_broken_entry_point_stops_only_those_who_ask_for_it(site, caplog, source, cause):
    site.entry_point("bad", source)
    assert choose(attention_backend="reference").names["attention"] == "reference"
    [warning] = caplog.messages
    assert cause in warning
    with pytest.raises(PluginError, match=f"(?s)demo-bad 1.0.*{cause}"):
        choose(attention_backend="bad")


def test_what_a_plugin_prints_stays_out_of_the_results(site, capsys):
    site.entry_point("loud", "print('hello')\n" + HOOK.format("attention()", ""))
    site.plugin(source="print('again')\nclass Backend(Base): pass")
    choose(attention_backend="mine")
    assert capsys.readouterr() == ("", "hello\nagain\n")


def test_listing_and_checking_import_no_backend_and_no_library(site):
    site.acme()
    site.acme_user()
    script = """
import sys
from core_engine.registry import discover
registry = discover()
assert registry.has("attention", "mine")
for plugin in registry.plugins:
    registry.checker.read(plugin, "write_checkpoints")
print(*{"torch", "triton", "ray", "numpy", "transformers", "acme", "demo_mine.backend"} & sys.modules.keys())
"""
    environment = os.environ | {"PYTHONPATH": str(site.folder), DISABLE_VARIABLE: ""}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == ""


@pytest.mark.parametrize("name", ["mine", "demo-mine", "Demo_Mine", "attention:mine", "other , mine,"])
def test_a_plugin_can_be_switched_off(site, monkeypatch, name):
    site.plugin()
    monkeypatch.setenv(DISABLE_VARIABLE, name)
    with pytest.raises(PluginError, match=DISABLE_VARIABLE):
        discover().load("attention", "mine")


def test_an_entry_point_that_is_switched_off_is_not_imported(site, monkeypatch):
    site.entry_point("bad", "raise RuntimeError")
    monkeypatch.setenv(DISABLE_VARIABLE, "bad")
    assert discover().broken == []


def test_two_plugins_with_one_name_are_refused_until_the_remedy_is_pasted(site, monkeypatch):
    site.plugin("one", named="twin", priority=999)
    site.plugin("two", named="twin", priority=999)
    assert choose().names["attention"] != "twin"
    with pytest.raises(PluginError, match=r"demo-two 1\.0 has a backend of the same name") as refusal:
        discover().load("attention", "twin")
    remedy = str(refusal.value).partition("fix: ")[2]
    monkeypatch.setenv(
        DISABLE_VARIABLE, subprocess.check_output(["sh", "-c", f"{remedy}\nprintenv {DISABLE_VARIABLE}"], text=True)
    )
    assert discover().load("attention", "twin").__module__ == "demo_one.backend"


@pytest.mark.parametrize("broken_entry_point", [True, False])
def test_the_remedy_for_a_broken_plugin_is_one_command_that_switches_it_off(site, monkeypatch, broken_entry_point):
    site.plugin(source="class Backend: pass")
    if broken_entry_point:
        site.entry_point("mine", "raise RuntimeError")
    with pytest.raises(PluginError) as refusal:
        discover().load("attention", "mine")
    remedy = str(refusal.value).splitlines()[-1].split(maxsplit=1)[1]
    assert "#" not in remedy  # an interactive zsh has no comments
    pasted = subprocess.check_output(["sh", "-c", f"{remedy}; printenv {DISABLE_VARIABLE}"], text=True)
    monkeypatch.setenv(DISABLE_VARIABLE, pasted)
    assert (discover().has("attention", "mine"), discover().broken) == (False, [])


def test_a_built_in_backend_keeps_its_name(site):
    site.plugin(named="reference", priority=999)
    assert discover().load("attention", "reference").__name__ == "ReferenceAttention"
    assert choose(attention_backend="reference").names["attention"] == "reference"


@pytest.mark.parametrize(("kind", "name"), [(plugin.kind, plugin.name) for plugin in PLUGINS])
def test_a_missing_plugin_of_ours_gives_its_pip_line(site, monkeypatch, pytestconfig, kind, name):
    monkeypatch.setattr("core_engine.registry.registry.installed_origins", list)
    monkeypatch.delenv(DISABLE_VARIABLE)
    with pytest.raises(PluginError) as refusal:
        discover().load(kind, name)
    path = str(refusal.value).partition("pip install ")[2].splitlines()[0]
    [package] = (pytestconfig.rootpath / path).glob("engine_*/__init__.py")
    assert f'name="{name}"' in package.read_text()


def test_a_misspelt_name_suggests_the_nearest(site):
    with pytest.raises(PluginError, match="did you mean 'reference'"):
        choose(kernel_backend="referense")


def test_versions_are_those_of_the_core_the_plugins_and_the_libraries_they_run_on(site):
    site.acme(version="2.1+cu124")
    site.acme_user()
    versions = discover().versions({"attention": "mine", "worker": "cpu"})
    assert versions.pop("core-engine")
    assert versions == {"demo-mine": "1.0", "acme-kernels": "2.1+cu124"}
