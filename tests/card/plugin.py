"""What pytest does differently beside the stand-in."""

import pytest
import torch
from core_engine.runner.runner import ModelRunner

from tests.card.environment import NAME
from tests.card.state import CARD

NOT_ABOUT_NUMBERS = ("alone_on_the_card", "nothing_compiles")
"""These tests are of memory and of compilations, at shapes that would take the interpreter hours."""


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"These ran on a {NAME}.")


@pytest.fixture
def without_arithmetic(monkeypatch):
    monkeypatch.setattr(ModelRunner, "self_test", lambda self, reference: None)
    with CARD.only_counting():
        yield


@pytest.fixture(autouse=True)
def every_copy_is_checked(request):
    if any(part in request.node.name for part in NOT_ABOUT_NUMBERS):
        request.getfixturevalue("without_arithmetic")
    yield
    torch.cuda.synchronize()
