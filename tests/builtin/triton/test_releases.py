"""The kit under the interpreter of the oldest and the newest Triton, each in a process that runs this file."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest
from core_engine.testing import check
from core_engine_builtin.triton import core_engine_kernels
from packaging.specifiers import SpecifierSet

RELEASES = {"3.6.0": ["numpy<2.4"], "3.9.0": []}
"""With what each one's interpreter needs."""
EVERY_PROGRAM = [
    *("attention:sinks [", "attention:heads of 80", "kernels:add_rms_norm [", "kernels:rotary of more"),
    *("kernels:gate of one column", "kernels:scale_add [", "kernels:soft_cap [", "kernels:route in groups ["),
    *("kernels:mixture clamped [", "kernels:resumed from snapshots", "kernels:sample with NaN", "kernels:of tied"),
    *("kernels:linear packed, Q6_K [", "kernels:linear packed, Q5_K [", "kernels:embedding NVFP4"),
]


def test_the_oldest_release_that_is_tried_is_the_oldest_allowed():
    [library] = core_engine_kernels()[0].libraries
    assert SpecifierSet(library.versions) == SpecifierSet(f">={next(iter(RELEASES))}")


@pytest.mark.slow
@pytest.mark.parametrize("cases", [EVERY_PROGRAM, ["attention:", "kernels:"]], ids=["each_program", "whole"])
@pytest.mark.parametrize("release", RELEASES)
def test_the_kit_passes(release, cases):
    with TemporaryDirectory(prefix="triton") as folder:  # pytest would keep its gigabyte for three runs
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", *install, f"triton=={release}", *RELEASES[release]], check=True)
        environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": folder, "OMP_NUM_THREADS": "1"}
        done = subprocess.run([sys.executable, __file__, *cases], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, release), done.stderr


if __name__ == "__main__":
    import triton

    for kind, match in (argument.split(":") for argument in sys.argv[1:] or EVERY_PROGRAM):
        report = check(kind, "triton", device="cpu", dtype="float16", match=match)
        assert {result.status for result in report.results} == {"passed"}, f"{match}: {report}"
    print(triton.__version__)
