import pytest
from core_engine.registry.cache import FOLDER_VARIABLE
from core_engine.runner.self_tests import SKIP_VARIABLE

from tests.registry.conftest import site, weightless  # noqa: F401


@pytest.fixture
def self_tested(tmp_path, monkeypatch):
    """As on a machine where no engine has started before."""
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.delenv(SKIP_VARIABLE, raising=False)
