"""The root's conftest.py, around tests that hang or send signals."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TESTS = """
import subprocess, sys, time, pytest

@pytest.fixture
def stuck():
    yield
    time.sleep(600)

@pytest.mark.timeout(0.2)
def test_hangs_then_hangs_on_its_way_out_and_in_its_fixture(stuck):
    try:
        time.sleep(600)
    finally:
        time.sleep(600)

def test_has_a_limit(limit):
    assert 0 < limit <= 600

@pytest.mark.slow
def test_has_a_longer_limit(limit):
    assert limit > 600

@pytest.fixture
def limit():
    import signal
    return signal.getitimer(signal.ITIMER_REAL)[0]

def test_ctrl_c_reaches_a_child():
    assert subprocess.run([sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGINT)"]).returncode
"""


@pytest.mark.parametrize("workers", ["0", "1"])
def test_in_the_background_hangs_fail_and_ctrl_c_arrives(tmp_path, workers):
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "test_it.py").write_text(TESTS)
    ignoring_sigint = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    command = [*ignoring_sigint, sys.executable, "-m", "pytest", "test_it.py", "-m", "", "-n", workers]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "1 failed, 3 passed, 1 error" in done.stdout, done.stdout + done.stderr
