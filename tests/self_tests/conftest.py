from uuid import uuid4

import pytest
from core_engine.runner.self_tests import SKIP_VARIABLE, passes

from tests.registry.conftest import site, weightless  # noqa: F401


@pytest.fixture
def self_tested(monkeypatch):
    """As on a machine where no trial has passed before. An empty cache would cost each test a survey of the core."""
    installed, this_test = passes._installed, uuid4().hex
    monkeypatch.setattr(passes, "_installed", lambda: [*installed(), this_test])
    monkeypatch.delenv(SKIP_VARIABLE, raising=False)
