"""The stand-in changes torch for good, so what runs on it runs in a process of its own."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.card.environment import ROOT

pytest.importorskip("triton")

MAY_SKIP = "flashinfer|flash_attn|two_cards"
QUICK = """
    worker_conforms or plain_install or bfloat16 or flash or two_cards
    or (mixtral and (tiny_model or quantized or compiles))
""".replace("\n", "")


@pytest.mark.parametrize(
    ("path", "selection"),
    [
        pytest.param("tests/card/inside", "", id="faults, counts and a case of each program"),
        pytest.param("tests/gpu", QUICK, id="small models"),
        *(
            pytest.param(f"tests/gpu/{file.name}", f"not ({QUICK})", id=file.stem, marks=pytest.mark.slow)
            for file in sorted(ROOT.glob("tests/gpu/test_*.py"))
        ),
    ],
)
def test_it_passes_and_skips_only_for_a_library_or_a_second_card(tmp_path, path, selection):
    options = ["-q", path, "-k", selection, f"--junit-xml={tmp_path / 'report'}", f"--basetemp={tmp_path / 'tests'}"]
    command = [sys.executable, "-m", "tests.card", "-m", "pytest", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "stand-in" in done.stdout, done.stdout + done.stderr
    skipped = [case.get("name") for case in ElementTree.parse(tmp_path / "report").iterfind(".//testcase[skipped]")]
    assert [name for name in skipped if not re.search(MAY_SKIP, name)] == []
