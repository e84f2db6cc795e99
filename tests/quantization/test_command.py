"""`core-engine quantize` around a stand-in method. test_libraries.py runs the real ones."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
import venv
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from core_engine.cli.main import main

from tests.quantization.fixtures import copy_of
from tests.tiny import tiny_checkpoint

STAND_IN = '''
import json, os, time
from core_engine.plugin import Descriptor, QuantizationMethod, features, hookimpl

@hookimpl
def core_engine_quantization():
    writes = frozenset({features.WRITE_CHECKPOINTS, features.CALIBRATION})
    return [Descriptor(name="stand_in", implementation="stand_in:StandIn", contract="1.0", features=writes)]

class StandIn(QuantizationMethod):
    """Records its job. With 2 bits it then fails, and with 3 it never ends."""

    def read(self, *, layer):
        return None

    @classmethod
    def write(cls, *, job):
        record = {"pid": os.getpid(), "group_size": job.fitting_group_size(), "calibration": job.calibration}
        (job.out / "begun").write_text(json.dumps(record))
        (job.out / "begun").rename(job.out / "job.json")
        print("chatter")
        if job.bits == 2:
            raise RuntimeError("out of luck")
        while job.bits == 3:
            time.sleep(1)
'''


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("dense"))


@pytest.fixture
def command(dense, tmp_path_factory, monkeypatch):
    site = tmp_path_factory.mktemp("site")
    (site / "stand_in.py").write_text(STAND_IN)
    (site / "stand_in-1.dist-info").mkdir()
    (site / "stand_in-1.dist-info/METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (site / "stand_in-1.dist-info/entry_points.txt").write_text("[core_engine.plugins]\nstand_in = stand_in\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its own handlers
    yield lambda out, *options: ["quantize", str(dense), "--method", "stand_in", "--out", str(out), *map(str, options)]
    sys.modules.pop("stand_in", None)


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """An environment that sees torch and transformers, and neither core-engine nor pluggy."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for package in Path(find_spec("transformers").origin).parents[1].iterdir():
        if not any(word in package.name for word in ("engine", "pluggy", ".pth")):
            (site / package.name).symlink_to(package)
    return folder / "bin" / "python"


@pytest.mark.slow
def test_another_environment_writes_the_checkpoint_without_having_the_engine(command, other_python, tmp_path, capfd):
    (tmp_path / "text.txt").write_text("The quick brown fox. " * 100)
    out = tmp_path / "new" / "model"
    options = ("--python", other_python, "--calibration", tmp_path / "text.txt", "--calibration-tokens", 32)
    assert main(command(out, *options)) == 0
    job = json.loads((out / "job.json").read_text())
    assert (job["group_size"], [len(window) for window in job["calibration"]]) == (64, [32])
    assert (out / "tokenizer.json").is_file()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "text.txt"]
    assert capfd.readouterr().out == f"{out}\n"


def test_a_library_that_fails_leaves_an_empty_folder_empty(command, tmp_path, capfd):
    assert main(command(tmp_path, "--bits", 2, "--calibration-tokens", 16)) == 1
    errors = capfd.readouterr().err
    assert "RuntimeError: out of luck" in errors and "Traceback" not in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_interruption_leaves_no_folder_and_no_writer(command, ending, tmp_path):
    words = command(tmp_path / "out", "--bits", 3, "--calibration-tokens", 16)
    # A job that a shell put in the background inherits an ignored SIGINT.
    program = "import signal; signal.signal(2, signal.default_int_handler); import core_engine.__main__"
    process = subprocess.Popen([sys.executable, "-c", program, *words])
    while not (records := list(tmp_path.glob("*/*/job.json"))):
        assert process.poll() is None
        time.sleep(0.1)
    writer = json.loads(records[0].read_text())["pid"]
    process.send_signal(ending)
    assert process.wait() == 130
    assert not list(tmp_path.iterdir()) and not psutil.pid_exists(writer)


@pytest.mark.parametrize("taken", ["file", "folder/file"])
def test_nothing_is_overwritten(command, taken, tmp_path, capsys):
    (tmp_path / taken).parent.mkdir(exist_ok=True)
    (tmp_path / taken).write_text("mine")
    assert main(command(tmp_path / taken.split("/")[0])) == 1
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / taken).read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--method", "standin"), "did you mean 'stand_in'"),
        (("--python", "no-such-python"), "is not a program"),
        (("--python", "true"), "wrote no checkpoint"),
        (("--calibration", "no-such-file.txt"), "cannot be read"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(command, options, message, tmp_path, capsys):
    assert main(command(tmp_path / "out", *options)) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_quantized_model_is_not_quantized_again(command, tmp_path, capsys):
    words = command(tmp_path / "out")
    words[1] = str(copy_of("llama-awq", tmp_path))
    assert main(words) == 1
    assert "already quantized with awq" in capsys.readouterr().err


def test_a_missing_library_is_met_with_a_line_that_leaves_torch_alone(command, tmp_path, capsys):
    pytest.importorskip("engine_gptq")
    if find_spec("gptqmodel") or find_spec("auto_gptq"):
        pytest.skip("a GPTQ library is installed")
    assert main(command(tmp_path / "out", "--method", "gptq")) == 1
    assert re.search("pip install.* --no-deps.* 'gptqmodel", capsys.readouterr().err)


def test_a_vision_language_model_that_no_writer_can_load_is_refused_with_the_remedy(command, dense, tmp_path, capfd):
    folder = shutil.copytree(dense, tmp_path / "model")
    text = json.loads((dense / "config.json").read_text()) | {"model_type": "mistral"}
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    assert main(["quantize", str(folder), *command(tmp_path / "out")[2:]]) == 1
    assert "quantize on load" in capfd.readouterr().err
