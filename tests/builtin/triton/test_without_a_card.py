"""Triton decides at import whether it interprets or compiles, so each of these runs in a process of its own."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from core_engine_builtin.triton import core_engine_attention, core_engine_kernels

ROOT = Path(__file__).parents[3]
MOST_SPILLED_BYTES = 128  # groups of 8 spill 120 on sm_80; a bad layout spills hundreds

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="triton is not installed")


def python(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_triton
@pytest.mark.parametrize("more", [(), pytest.param(("more",), marks=pytest.mark.slow)], ids=["usual", "more"])
@pytest.mark.parametrize("capability", ["75", "80", "90", "100"])
def test_every_program_compiles_once_and_fits_the_card(capability, more):
    output = python(Path(__file__).with_name("compile_ahead.py"), capability, *more)
    *compiled, never_launched = map(json.loads, output.splitlines())
    assert more or never_launched == []
    assert [kernel for kernel in compiled if kernel["workload"].endswith("again")] == []
    assert [kernel for kernel in compiled if not kernel["fits"]] == []
    assert [kernel for kernel in compiled if kernel["tf32"]] == []
    spilling = [kernel for kernel in compiled if kernel["spilled"] > MOST_SPILLED_BYTES]
    if not (more and capability == "75"):  # without tensor cores, wide tiles spill
        assert [kernel for kernel in spilling if "float32" not in kernel["workload"]] == []


@pytest.mark.parametrize("hook", [core_engine_attention, core_engine_kernels])
def test_the_host_is_offered_only_under_the_interpreter_and_only_by_name(monkeypatch, hook):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (compiled,) = hook()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (interpreted,) = hook()
    assert compiled.devices == ("cuda",) and compiled.priority > 0
    assert "cpu" in interpreted.devices and interpreted.priority < 0
