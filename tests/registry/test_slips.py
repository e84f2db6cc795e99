"""Misspelt names, and names from a newer core."""

import pytest
from core_engine import PluginError
from core_engine.registry import discover

from tests.registry.site import choose, messages, read


def add_hook(site, name):
    hooks = site.folder / "demo_mine/__init__.py"
    hooks.write_text(f"{hooks.read_text()}\n@hookimpl\ndef {name}(config): return []\n")


def test_a_misspelt_feature_is_named_with_the_nearest(site, caplog):
    site.plugin(features={"sliding_windows", "a_feature_of_its_own"}, priority=100)
    slip = "its feature 'sliding_windows' is not known; did you mean 'sliding_window'?"
    assert messages(read(), "unverified") == slip
    assert choose().names["attention"] == "mine" and slip in caplog.text
    with pytest.raises(PluginError, match=r"does not support sliding_window.*did you mean"):
        choose(window=8, attention_backend="mine")


def test_a_misspelt_optional_method_is_named_with_the_nearest(site, caplog):
    source = """
        class Backend(Base):
            def bytes_per_blok(self): return 1
            def bytes_per_row(self): return 1
    """
    site.plugin(source=source, priority=100)
    slip = "Backend.bytes_per_blok() is never called; did you mean bytes_per_block()?"
    registry = discover()
    assert [finding.message for finding in registry.checker.load(registry.find("attention", "mine"))[1]] == [slip]
    assert choose().names["attention"] == "mine" and slip in caplog.text


def test_a_misspelt_required_method_is_named_beside_the_one_that_is_missing(site):
    site.plugin(source="class Backend(QuantizationMethod):\n    def raed(self, *, layer): pass", kind="quantization")
    assert "is raed() meant to be it?" in messages(read("quantization"), "incompatible")


@pytest.mark.parametrize(
    ("hook", "advice"),
    [
        ("core_engine_sampler", "it may be of a newer core-engine"),
        ("core_engine_kernel", "did you mean core_engine_kernels"),
    ],
)
def test_an_unknown_hook_is_named_and_the_known_ones_load(site, caplog, hook, advice):
    site.plugin(priority=100)
    add_hook(site, hook)
    assert choose().names["attention"] == "mine"
    assert all(hook in text and advice in text for text in (caplog.text, messages(read(), "unverified")))


def test_no_plugin_of_ours_has_a_slip():
    registry = discover()
    findings = [finding for plugin in registry.plugins for finding in registry.checker.load(plugin)[1]]
    assert [finding.message for finding in findings if "did you mean" in finding.message] == []
