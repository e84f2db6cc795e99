import subprocess
import sys

import pytest

from benchmarks.gpu.checks import verdicts
from benchmarks.gpu.processes import ROOT


def test_a_plugin_is_recorded_as_passed_only_if_its_tests_ran_to_the_end():
    outcomes = {
        "a.py::conforms[attention:flashinfer]": "unfinished",
        "b.py::generates[attention:flashinfer]": "passed",
        "a.py::conforms[attention:flash_attn]": "skipped",
        "a.py::conforms[kernels:triton-float16]": "failed",
        "b.py::graphs[llama]": "passed",
        "b.py::two_cards": "skipped",
    }
    assert verdicts(outcomes) == {"kernels:triton": False, "attention:triton": True, "worker:cuda": True}


@pytest.mark.slow
def test_a_dry_run_goes_through_every_stage_and_records_nothing():
    pytest.importorskip("triton")
    runs = ROOT / "compat_matrix" / "runs.jsonl"
    before = runs.read_bytes()
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "stand-in" in done.stdout and runs.read_bytes() == before
