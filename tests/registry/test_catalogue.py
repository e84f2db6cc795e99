from core_engine.registry import discover
from core_engine.registry.report import DISABLE_VARIABLE
from core_engine_builtin.catalogue import PLUGINS


def test_the_catalogue_agrees_with_the_plugins_that_are_installed(monkeypatch, pytestconfig):
    monkeypatch.delenv(DISABLE_VARIABLE, raising=False)
    ours = {folder.name for folder in pytestconfig.rootpath.glob("plugins/engine-*")}
    listed = {(plugin.kind, plugin.name): plugin for plugin in PLUGINS}
    assert {plugin.distribution for plugin in PLUGINS} == ours
    for plugin in discover().plugins:
        if plugin.origin.distribution in ours:
            entry = listed[plugin.kind, plugin.name]
            assert entry.distribution == plugin.origin.distribution
            for field in ("side_files", "settings_keys", "aliases", *["weight_files"] * (plugin.kind == "loader")):
                assert getattr(entry, field) == getattr(plugin.descriptor, field)
