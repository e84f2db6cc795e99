"""Builds the native module with AddressSanitizer and UndefinedBehaviorSanitizer, and runs tests/cpu on that build.

Needs GCC on Linux, CMake and nanobind. Arguments go to pytest.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "sanitize"
MODULE = "core_engine_builtin.cpu._native"


def answer(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def build_and_restart() -> NoReturn:
    nanobind = answer(sys.executable, "-m", "nanobind", "--cmake_dir")
    options = ["-DSANITIZE=ON", f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind}"]
    subprocess.check_call(["cmake", "-S", ROOT / "csrc", "-B", BUILD, *options])
    subprocess.check_call(["cmake", "--build", BUILD, "--parallel", str(os.cpu_count())])
    # The sanitizer must be loaded before Python is, and libstdc++ with it so that it can intercept exceptions.
    libraries = [answer(os.environ.get("CXX", "c++"), f"-print-file-name={n}.so") for n in ("libasan", "libstdc++")]
    environment = {"LD_PRELOAD": ":".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | environment)


def test() -> int:
    import pytest
    import torch  # noqa: F401  (its OpenMP library comes first)

    spec = importlib.util.spec_from_file_location(MODULE, next(BUILD.glob("_native*.so")))
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load the build in {BUILD}")
    sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[MODULE])
    # A sanitizer's report ends the process, and would be lost with pytest's capture of the file descriptors.
    return pytest.main([str(ROOT / "tests" / "cpu"), "--capture=sys", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(test() if "libasan" in os.environ.get("LD_PRELOAD", "") else build_and_restart())
