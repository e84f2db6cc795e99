"""What pytest does differently beside the stand-in."""

import pytest
import torch
from core_engine.runner.runner import ModelRunner

from tests.card.environment import NAME
from tests.card.state import CARD


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"These ran on a {NAME}.")


@pytest.fixture
def without_arithmetic(monkeypatch):
    monkeypatch.setattr(ModelRunner, "self_test", lambda self, reference: None)
    with CARD.only_counting():
        yield


@pytest.fixture(autouse=True)
def every_copy_is_checked(request):
    if "alone_on_the_card" in request.node.name:  # it is about memory, at shapes that would take the interpreter days
        request.getfixturevalue("without_arithmetic")
    yield
    torch.cuda.synchronize()
