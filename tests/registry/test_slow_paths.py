"""The built-in plugins beside a card, of which torch and the file system give just enough of a picture."""

import logging
import shutil
import sysconfig
from dataclasses import replace

import pytest
import torch
from core_engine import LLM, ConfigError, PluginError
from core_engine.cli.main import main
from core_engine.config.args import EngineArgs
from core_engine.registry import choose_backends, discover
from core_engine.registry.description import describe_model
from core_engine.registry.report import DISABLE_VARIABLE
from core_engine_builtin.cuda import presence

from tests.tiny import tiny_checkpoint

REFERENCE = {"attention_backend": "reference", "kernel_backend": "reference"}
DRIVER = {"dev/nvidia0": ""}
ON_THE_BUS = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16))


@pytest.fixture
def machine(folder, tmp_path, monkeypatch):
    """Sets the machine up, and returns a function that chooses on it."""
    model = describe_model(EngineArgs(model=folder))
    for variable in ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv(DISABLE_VARIABLE, "flashinfer,flash_attn")
    monkeypatch.setattr(presence, "ROOT", tmp_path)

    def choose(**options):
        args = EngineArgs(model=folder, **options)
        return choose_backends(discover(), args, replace(model, dtype=args.dtype.replace("auto", model.dtype)))

    def set_up(*, files=DRIVER, cuda="13.0", capability=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(capability is not None))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return choose

    return set_up


def test_a_missing_compiler_is_an_error_with_its_remedy_and_the_slow_ways_out(machine, monkeypatch):
    pytest.importorskip("triton")
    choose = machine(capability=(9, 0))
    monkeypatch.setattr(shutil, "which", lambda *args, **kwargs: None)
    remedies = r"(?s)triton runs cc.*fix: install cc.*--attention-backend reference.*--device cpu"
    with pytest.raises(PluginError, match=remedies):
        choose()


def test_missing_headers_are_named(machine, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    choose, get_path = machine(capability=(9, 0)), sysconfig.get_path
    assert choose().names["kernels"] == "triton"
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path) if name == "include" else get_path(name))
    with pytest.raises(PluginError, match=r"Python.h, which is missing; install Python's headers"):
        choose()


def test_reference_runs_on_a_card_only_as_far_as_it_is_asked_for(machine, monkeypatch):
    choose = machine(capability=(9, 0))
    monkeypatch.setenv(DISABLE_VARIABLE, "flashinfer,flash_attn,triton")
    with pytest.raises(PluginError, match=r"(?s)no kernels backend.*--kernel-backend reference.*switches off.*triton"):
        choose(attention_backend="reference")
    assert choose(**REFERENCE).names["worker"] == "cuda"
    assert choose(device="cpu").names["attention"] == "cpu"


def test_a_card_that_a_cuda_build_cannot_open_is_an_error(machine):
    with pytest.raises(PluginError, match=r"(?s)cannot open it.*fix: update the driver.*CUDA 13.0.*or:  --device cpu"):
        machine()()


@pytest.mark.parametrize(
    ("options", "visible"), [({"device": "cpu"}, "0"), ({"kernel_backend": "cpu"}, "0"), ({}, ""), ({}, "-1")]
)
def test_whoever_asks_for_the_cpu_gets_it_without_a_word(machine, monkeypatch, options, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    choices = machine()(**options)
    assert (choices.names["worker"], choices.advice) == ("cpu", ())


def test_a_machine_without_a_card_gets_no_advice(machine):
    assert machine(files=ON_THE_BUS | {"sys/bus/pci/devices/0/class": "0x020000\n"})().advice == ()


def test_a_card_without_a_driver_is_only_mentioned(machine):
    [advice] = machine(files=ON_THE_BUS)().advice
    assert "--gpus all" in advice


def test_beside_a_card_a_cpu_build_says_how_to_use_it(machine, folder, caplog, capsys):
    machine(cuda=None)
    with caplog.at_level(logging.WARNING), LLM(folder, max_model_len=16, num_gpu_blocks_override=2):
        [line] = caplog.messages
    assert "worker: cpu" in line and "built without CUDA" in line and "pip install --force-reinstall torch==" in line
    main(["doctor", folder])
    assert line.rpartition(" | ")[2] in capsys.readouterr().out


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_a_bfloat16_checkpoint_runs_in_float16_before_ampere(machine, capability, dtype):
    choices = machine(capability=capability)(**REFERENCE)
    assert (choices.device.dtype, choices.setup.model.dtype, choices.setup.activation_dtype) == (dtype,) * 3


def test_bfloat16_that_was_asked_for_is_refused_before_ampere(machine):
    with pytest.raises(ConfigError, match=r"(?s)dtype='bfloat16'.*fix: --dtype float16"):
        machine(capability=(7, 5))(dtype="bfloat16")
