"""What pytest does differently beside the stand-in."""

import pytest
import torch
from core_engine.runner.forward import Forward

from tests.card.environment import NAME
from tests.card.state import CARD

NOT_ABOUT_NUMBERS = ("alone_on_the_card", "nothing_compiles")
"""These tests are of memory and of compilations, at shapes that would take the interpreter hours."""


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"These ran on a {NAME}.")


@pytest.fixture
def without_arithmetic():
    with CARD.only_counting():
        yield


@pytest.fixture(autouse=True)
def on_the_stand_in(request, monkeypatch):
    # Recording runs each size twice on padding alone, which is more arithmetic than most tests have of their own.
    monkeypatch.setattr(Forward, "record_start_up_sizes", CARD.only_counting()(Forward.record_start_up_sizes))
    if any(part in request.node.name for part in NOT_ABOUT_NUMBERS):
        request.getfixturevalue("without_arithmetic")
    yield
    torch.cuda.synchronize()  # checks the copies that are still in flight
