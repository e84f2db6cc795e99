"""The whole way of a new author: new-plugin, pip install, check, generate."""

import runpy
import shlex
import shutil
import subprocess
import sys
from unittest import SkipTest

import numpy as np
import pytest
from core_engine import LLM, PluginError, SamplingParams
from core_engine.cli.main import main
from core_engine.config.args import EngineArgs
from core_engine.registry import choose_backends, discover
from core_engine.registry.description import describe_model
from core_engine.testing import assert_conforms, check
from safetensors.numpy import load_file

from tests.testing.authoring import edited, on_path, pip_install
from tests.tiny import tiny_checkpoint

FLAGS = {
    "loader": "--load-format",
    "architecture": "--model-impl",
    "attention": "--attention-backend",
    "kernels": "--kernel-backend",
    "quantization": "--quantization",
    "worker": "--device",
    "executor": "--distributed-executor-backend",
}
NAME = "my-first_1"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for kind in FLAGS:
        assert main(["new-plugin", kind, NAME, "--dir", str(folder / kind)]) == 0
    return folder


@pytest.fixture(scope="module")
def installed(sources, tmp_path_factory):
    """One of each kind, under one name."""
    folder = tmp_path_factory.mktemp("site")
    copies = shutil.copytree(sources, tmp_path_factory.mktemp("build") / "sources")
    pip_install(folder, *(copies / kind for kind in FLAGS))
    return folder


@pytest.fixture
def site(installed, tmp_path):
    """An installation of the test's own, which it may spoil."""
    with on_path(folder := shutil.copytree(installed, tmp_path / "site")):
        yield folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("model"), "mistral", sliding_window=4))


def plant(site, kind, old, new, file=None):
    path = site / f"engine_my_first_1_{kind}" / (file or f"{kind}.py")
    path.write_text(edited(path.read_text(), (old, new)))


def generate(capsys, model, *flags):
    capsys.readouterr()
    words = ["generate", model, "The capital of France is", "--temperature", "0", "--max-tokens", "8"]
    assert main([*words, *flags]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("kind", FLAGS)
def test_a_new_plugin_passes_check(site, kind, capsys):
    assert main(["check", kind, NAME, "--dtype", "float16"]) == 0
    assert f"{kind} backend '{NAME}' conforms" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("kind", FLAGS)
@pytest.mark.thinned(7)
def test_its_own_test_passes(site, sources, kind):
    runpy.run_path(str(sources / kind / "tests" / f"test_engine_my_first_1_{kind}.py"))[
        "test_it_conforms_to_its_contract"
    ]()


@pytest.mark.parametrize("kind", ["attention", "kernels", "worker", "executor"])
@pytest.mark.thinned(2)
def test_it_generates_what_the_built_in_backends_do(site, model, kind, capsys):
    expected = generate(capsys, model)
    assert expected.strip()
    assert generate(capsys, model, FLAGS[kind], NAME) == expected


def test_a_new_loader_reads_its_own_files(site, model, tmp_path, capsys):
    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    np.savez(folder / "model.npz", **load_file(f"{model}/model.safetensors"))
    assert generate(capsys, str(folder), "--load-format", NAME) == generate(capsys, model)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("archive[name])", "archive[name] * 2)", "the tensors of llama"),
        ("EOFError, ", "", "it must raise a ConfigError"),
        ("file_names(), WEIGHTS]", "file_names()]", "a batch would resume on other weights"),
    ],
)
def test_a_mistake_in_a_new_loader_fails_check(site, old, new, complaint):
    plant(site, "loader", old, new)
    report = check("loader", NAME)
    assert not report.passed and complaint in str(report)


def test_a_new_architecture_runs_its_family_only_when_asked_and_as_the_fallback_does(site, tmp_path, capsys):
    model = str(tiny_checkpoint(tmp_path / "model", "ernie4_5", head_dim=16))
    chosen = [describe_model(EngineArgs(model=model, model_impl=name)).architecture for name in ("auto", NAME)]
    assert chosen == ["transformers", NAME]
    expected = generate(capsys, model)
    assert expected.strip()
    assert generate(capsys, model, "--model-impl", NAME) == expected


def test_a_mistake_in_a_new_architecture_makes_check_exit_1(site, capsys):
    plant(site, "architecture", "interleaved=True", "interleaved=False")
    assert main(["check", "architecture", NAME, "--match", "sample 2"]) == 1
    assert "it agrees with `Rope(interleaved=True)`" in capsys.readouterr().out


def test_a_new_quantization_method_changes_a_dense_model_only_slightly(site, model, capsys):
    def logprobs(**options):
        with LLM(model, **options) as llm:
            result = llm.generate("The capital of France is", SamplingParams(max_tokens=1, prompt_logprobs=0))[0]
        pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
        return [entry[token].logprob for token, entry in pairs]

    dense, quantized = logprobs(), logprobs(quantization=NAME)
    assert quantized == pytest.approx(dense, abs=0.2)
    assert quantized != pytest.approx(dense, abs=1e-4)
    assert generate(capsys, model, "--quantization", NAME).strip()


def test_it_is_sound_and_never_chosen_unasked(site, model):
    registry, args = discover(), EngineArgs(model=model)
    assert [registry.checker.load(registry.find(kind, NAME))[1] for kind in FLAGS] == [[]] * len(FLAGS)
    assert NAME not in choose_backends(registry, args, describe_model(args)).names.values()
    assert (site / "engine_my_first_1_worker" / "py.typed").exists()


def test_a_wrong_answer_makes_check_exit_1_and_the_authors_test_fail(site, capsys):
    plant(site, "attention", "positions <= query_positions", "positions <= query_positions + 1")
    assert main(["check", "attention", NAME, "--match", "one prompt"]) == 1
    assert "likely cause: the mask is off by one" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="the mask is off by one"):
        assert_conforms("attention", NAME, match="one prompt")


@pytest.mark.parametrize(
    ("kind", "keyword", "old", "new"),
    [
        ("attention", "out", "cache: Tensor, out: Tensor", "cache: Tensor"),
        ("kernels", "eps", "eps: float, ", ""),
        ("quantization", "layer", "read(self, *, layer: StoredLinear)", "read(self)"),
        ("worker", "spec", "__init__(self, *, spec: DeviceSpec)", "__init__(self)"),
        ("executor", "build", ", build: Callable[[WorkerSpec], Runner]", ""),
    ],
)
def test_a_dropped_keyword_is_named_by_check_and_by_loading(site, model, capsys, kind, keyword, old, new):
    plant(site, kind, old, new)
    assert main(["check", kind, NAME]) == 1
    assert repr(keyword) in capsys.readouterr().err
    with pytest.raises(PluginError, match=repr(keyword)):
        LLM(model, **{FLAGS[kind][2:].replace("-", "_"): NAME})


def test_a_missing_device_fails_check_and_skips_the_authors_test(site, capsys):
    plant(site, "kernels", "priority=-1,", 'devices=("xla",),', file="__init__.py")
    assert main(["check", "kernels", NAME]) == 1
    assert "was not checked: it needs a xla device, and this machine has none" in capsys.readouterr().out
    with pytest.raises(SkipTest, match="xla"):
        assert_conforms("kernels", NAME)
    with pytest.raises(PluginError, match="runs on xla, not on 'cpu'"):
        check("kernels", NAME, device="cpu")


def test_a_filter_that_matches_nothing_does_not_pass(capsys):
    assert main(["check", "kernels", "reference", "--match", "no such case"]) == 1
    assert "no case was selected" in capsys.readouterr().out


def test_a_misspelt_name_gets_the_nearest(capsys):
    assert main(["check", "attention", "refrence"]) == 1
    assert "did you mean 'reference'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["", "My", "1st", "a b", "a__b", "../up", 'a"\nb', "a\n", "$name", "é", "a" * 33])
def test_a_name_that_is_not_plain_is_refused(tmp_path, capsys, name):
    assert main(["new-plugin", "attention", name, "--dir", str(tmp_path)]) == 1
    assert "cannot name a plugin" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["reference", "flashinfer", "auto", NAME, "my_first_1"])
def test_a_name_that_is_taken_is_refused(site, tmp_path, capsys, name):
    assert main(["new-plugin", "attention", name, "--dir", str(tmp_path / "new")]) == 1
    assert "is taken by" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_nothing_is_overwritten_or_half_written(tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert main(["new-plugin", "worker", "demo", "--dir", str(tmp_path)]) == 1
    assert "README.md" in capsys.readouterr().err
    assert main(["new-plugin", "worker", "demo", "--dir", str(tmp_path / "README.md")]) == 1
    assert "cannot write the plugin" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"README.md": "mine"}


def test_the_printed_install_command_can_be_pasted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["new-plugin", "worker", "demo", "--dir", "it's $HOME"]) == 0
    command = capsys.readouterr().out.splitlines()[1]
    assert shlex.split(command)[-4:] == ["pip", "install", "-e", str(tmp_path / "it's $HOME")]


@pytest.mark.parametrize("kind", FLAGS)
def test_the_files_pass_ruff(sources, kind):
    pytest.importorskip("ruff")
    for words in ["check", "--select", "B,E,F,I,UP"], ["format", "--diff"]:
        subprocess.run([sys.executable, "-m", "ruff", *words, "--no-cache"], cwd=sources / kind, check=True)


@pytest.mark.slow
def test_the_files_pass_strict_mypy(sources, tmp_path):
    pytest.importorskip("mypy")
    files = [str(path) for path in sources.glob("*/*/*.py")]
    subprocess.run([sys.executable, "-m", "mypy", "--strict", *files], cwd=tmp_path, check=True)
