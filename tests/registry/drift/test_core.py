"""The core against its own libraries. Their other releases are the installed ones with a name changed."""

import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from core_engine.registry.core_checks import core_uses
from core_engine.registry.source.files import installed_path

from tests.registry.site import write_wheel

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

START = """
import sys
from core_engine.cli.main import main
print(main(["generate", sys.argv[1], "Hi"]), flush=True)
"""


def renamed(package, word):
    root = installed_path(package)
    sources = (file for file in root.rglob("*.py*") if file.suffix in (".py", ".pyi") and "models" not in file.parts)
    return {str(file.relative_to(root.parent)): re.sub(rf"\b{word}\b", "other", file.read_text()) for file in sources}


def run(site, *words, **variables):
    environment = os.environ | {"PYTHONPATH": str(site.folder)} | variables
    return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)


def test_the_core_fits_the_installed_libraries():
    uses = core_uses()
    assert [f"{use.place}: {use.message}" for use in uses if use.verdict == "mismatched"] == []
    verified = {use.library for use in uses if (use.kind, use.verdict) == ("call", "verified")}
    assert {"torch", "transformers", "llguidance", "huggingface_hub", "safetensors", "fastapi"} <= verified


@pytest.mark.parametrize(
    ("package", "word", "expected"),
    [
        ("llguidance", "nothing_of_ours", "ok"),
        ("llguidance", "regex_to_lark", "incompatible"),
        ("huggingface_hub", "try_to_load_from_cache", "incompatible"),
    ],
)
@pytest.mark.thinned(3)
def test_a_release_of_one_of_the_core_s_libraries_is_judged(doctor, tmp_path, package, word, expected):
    release = write_wheel(tmp_path, package, metadata.version(package), renamed(package, word))
    code, result, _ = doctor("--against", release)
    assert (code, result["core"]["status"]) == (int(expected != "ok"), expected)
    assert all(re.search(rf"{word}.*core_engine/.*, line \d", one["message"]) for one in result["core"]["problems"])


def test_a_release_is_held_to_the_requirements_of_the_core_s_libraries(doctor, tmp_path):
    release = write_wheel(tmp_path, "httpcore", "0.1", {"httpcore.py": ""}, requires=["torch>=99"])
    code, result, _ = doctor("--against", release)
    [problem], [warning] = result["core"]["problems"], result["core"]["warnings"]
    assert (code, bool(re.match(r"httpx requires httpcore.*, and this is httpcore 0\.1", problem["message"]))) == (
        1,
        True,
    )
    assert warning["message"].startswith("httpcore 0.1 requires torch>=99")


def test_doctor_finds_a_requirement_of_the_core_s_that_is_not_met(site, doctor):
    site.distribution("llguidance", {}, version="0.1")
    code, result, _ = doctor()
    [problem] = result["core"]["problems"]
    assert (code, result["ok"], "install 'llguidance>=" in problem["remedy"]) == (1, False, True)
    assert problem["message"].startswith("core-engine requires llguidance>=")


def test_start_up_refuses_a_library_that_the_core_would_miscall_once_weights_are_loaded(site, weightless, tmp_path):
    site.write(renamed("llguidance", "regex_to_lark"))
    done = run(site, "-c", START, weightless, CORE_ENGINE_CACHE=str(tmp_path))
    assert re.search(r"core-engine cannot use its libraries\n.*has no 'regex_to_lark'.*, line", done.stderr)


@pytest.mark.slow
def test_a_torchvision_for_another_torch_is_named_by_doctor_and_by_start_up(site, weightless):
    """A stand-in that fails as the real one does."""
    failing = "import torch\ntorch.library.register_fake('torchvision::nms')(print)"
    site.distribution("torchvision", {"torchvision/__init__.py": failing}, version="0.99", requires=["torch==9"])
    assert_torchvision_is_named(site, weightless)


@pytest.mark.slow
def test_the_real_torchvision_for_another_torch_is_named(site, weightless):
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", site.folder, "torchvision==0.29.1"]
    subprocess.check_call([sys.executable, *install])
    if run(site, "-c", "import torchvision").returncode == 0:
        pytest.skip("it was built for this torch")
    assert_torchvision_is_named(site, weightless)


def assert_torchvision_is_named(site, model):
    done = run(site, "-c", f"{START}print(main(['doctor']))", model)
    for text in (done.stdout, done.stderr):
        assert re.search(r"torchvision \S+ fails at import: .*nms does not exist.*\n.*uninstall -y torchvision", text)
    assert "config.json" not in done.stderr
