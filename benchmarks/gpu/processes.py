"""Runs Python in the repository, offline and against the clock."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def on_stand_in() -> bool:
    """Whether the card is the one of tests/card, which is too slow for real shapes and proves nothing of a GPU."""
    return torch.cuda.is_available() and "stand-in" in torch.cuda.get_device_name()


def python(*arguments: str, deadline: float, settings: Mapping[str, str]) -> subprocess.CompletedProcess[str] | None:
    """None if it had not finished by `deadline`, on the monotonic clock."""
    if (left := deadline - time.monotonic()) <= 0:
        return None
    # One test is of the self-test. Elsewhere its compilations would only use up the time.
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CORE_ENGINE_SKIP_SELF_TEST": "1", **settings}
    try:
        return subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=left
        )
    except subprocess.TimeoutExpired:
        return None
