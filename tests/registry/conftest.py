import json
import sys

import pytest
from core_engine.cli.main import main
from core_engine.registry.discovery import installed_origins
from core_engine.registry.report import DISABLE_VARIABLE

from tests.registry.site import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An environment with the CPU's built-in plugins and whatever the test adds."""
    separate = [origin.distribution for origin in installed_origins() if not origin.built_in]
    monkeypatch.setenv(DISABLE_VARIABLE, ",".join([*separate, "cuda", "triton"]))
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    yield Site(folder)
    for name in [name for name in sys.modules if name.startswith(("demo_", "acme"))]:
        del sys.modules[name]


@pytest.fixture
def doctor(site, capfd):
    import transformers.modeling_utils  # noqa: F401  # once, and not in each process that doctor forks

    def run(*words):
        code = main(["doctor", "--json", *map(str, words)])
        result = json.loads(capfd.readouterr().out)
        return code, result, {plugin["name"]: plugin for plugin in result["plugins"]}

    return run


@pytest.fixture
def weightless(tmp_path):
    """A checkpoint whose weights are garbage, so that reading them is a different error."""
    from tests.tiny import tiny_checkpoint

    folder = tiny_checkpoint(tmp_path / "model")
    for file in folder.glob("*.safetensors"):
        file.write_bytes(b"not weights")
    return str(folder)
