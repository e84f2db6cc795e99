"""Run by suite.py, inside an environment of lowest versions."""

import importlib
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

FLOORS = json.loads(os.environ["FLOORS"])


@pytest.mark.parametrize("name", FLOORS)
def test_the_version_imported_is_the_floor(name):
    # There may be several: Ray puts a psutil of its own on the path.
    found = {Version(Version(each.version).public): each for each in metadata.distributions(name=name)}
    packages = [file for file in found[Version(FLOORS[name])].files if file.name == "__init__.py"]
    top = min(packages, key=lambda file: len(file.parts))
    assert Path(importlib.import_module(".".join(top.parent.parts)).__file__).samefile(top.locate())


def test_doctor_accepts_them():
    report = subprocess.check_output([sys.executable, "-m", "core_engine", "doctor"], text=True)
    rows = [line.split() for line in report.splitlines()]
    assert {"cpu", "awq", "gptq", "bitsandbytes", "mp", "ray"} <= {row[1] for row in rows if row[-1:] == ["ok"]}
