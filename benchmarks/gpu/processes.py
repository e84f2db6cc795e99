"""Runs Python in the repository, offline and against the clock."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments: str, deadline: float, settings: Mapping[str, str]) -> subprocess.CompletedProcess[str] | None:
    """None if it had not finished by `deadline`, on the monotonic clock."""
    if (left := deadline - time.monotonic()) <= 0:
        return None
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **settings}
    try:
        return subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=left
        )
    except subprocess.TimeoutExpired:
        return None
