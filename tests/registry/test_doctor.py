import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile

import psutil
import pytest
from core_engine.cli.main import main
from core_engine.registry import discover

from tests.registry.site import ACME, SOUND

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

MISDEEDS = {
    "raises": ("raise RuntimeError('boom')", "RuntimeError: boom"),
    "exits": ("import sys; sys.exit(0)", "SystemExit: 0"),
    "vanishes": (
        "import os; os.write(2, b'bye'); os._exit(0)",
        "ended its process with status 0, after printing 'bye'",
    ),
    "segfaults": ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
}
NOISE = "import atexit, os; print('{'); os.write(1, b'[' * 99999); os.system('echo }'); atexit.register(print, 'x')\n"


def test_no_plugin_spoils_the_others_or_the_json(site):
    for name, (source, _) in MISDEEDS.items():
        site.entry_point(f"{name}_early", source)
        site.plugin(f"{name}_late", f"{SOUND}\n{source}")
    site.plugin("noisy", NOISE + SOUND)
    hooks = site.folder / "demo_noisy/__init__.py"
    hooks.write_text(NOISE + hooks.read_text())
    command = [sys.executable, "-c", "from core_engine.cli.main import main; exit(main())", "doctor", "--json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site.folder)}, capture_output=True, text=True)

    plugins = {plugin["name"]: plugin for plugin in json.loads(done.stdout)["plugins"]}
    assert (done.returncode, done.stderr) == (1, "")
    assert {plugins[name]["status"] for name in ("noisy", "reference", "cpu", "uni")} == {"ok"}
    for name, (_, cause) in MISDEEDS.items():
        for plugin, kind in ((plugins[f"{name}_early"], None), (plugins[f"{name}_late"], "attention")):
            [problem] = plugin["problems"]
            assert (plugin["kind"], plugin["status"]) == (kind, "incompatible")
            assert cause in problem["message"]
            assert problem["remedy"]


@pytest.mark.slow
def test_a_plugin_that_hangs_is_ended_and_reported(site, doctor):
    site.entry_point("early", "import time; time.sleep(999)")
    site.plugin("late", f"{SOUND}\nimport time; time.sleep(999)")
    children = set(psutil.Process().children())
    code, _, plugins = doctor("--timeout", 6)
    assert (code, plugins["reference"]["status"]) == (1, "ok")
    assert "did not finish in 2 s" in plugins["early"]["problems"][0]["message"]
    assert "did not finish in 6 s" in plugins["late"]["problems"][0]["message"]
    assert set(psutil.Process().children()) <= children


def test_a_sound_plugin_without_its_device_is_unavailable_with_its_calls_verified(site, doctor):
    site.acme()
    site.acme_user(devices=("tpu",), note="Never run on a TPU.")
    code, result, plugins = doctor()
    mine = plugins["mine"]
    assert (code, mine["status"], mine["note"]) == (0, "unavailable", "Never run on a TPU.")
    assert (mine["distribution"], mine["version"], result["core"]["status"]) == ("demo-mine", "1.0", "ok")
    assert mine["libraries"][0]["calls"] == {"acme:plan": "verified"}
    assert "acme" not in sys.modules


@pytest.mark.parametrize(
    ("library", "problem"),
    [
        ("def plan(indptr): pass", "no keyword 'kv_data_type'"),
        ("def plan(indptr, kv_data_type): pass\nraise ImportError('undefined symbol')", "undefined symbol"),
        ("def plan(indptr): pass\nimport acme_kernels", "No module named 'acme_kernels'"),
    ],
)
@pytest.mark.thinned(3)
def test_drift_is_reported_where_the_device_is_missing(site, doctor, library, problem):
    site.acme(library)
    site.acme_user(devices=("tpu",))
    code, _, plugins = doctor()
    assert (code, plugins["mine"]["status"]) == (1, "incompatible")
    assert any(problem in found["message"] for found in plugins["mine"]["problems"])


def test_a_library_for_writing_is_reported_apart_even_if_it_crashes(site, doctor):
    site.acme("def plan(indptr, kv_data_type): pass\nimport os; os._exit(9)")
    site.acme_user(library='capability="export"', features={"export"})
    code, _, plugins = doctor()
    assert (code, plugins["mine"]["status"], plugins["mine"]["problems"]) == (0, "ok", [])
    assert plugins["mine"]["capabilities"]["export"]["status"] == "incompatible"


def test_a_broken_library_is_shown_even_where_another_stands_in_for_it(site, capfd):
    site.acme(version="0.5")
    site.distribution("acme2", {"acme2.py": ""})
    libraries = ['Library(distribution="acme2", module="acme2", {})', ACME]
    site.plugin(libraries=[library.format('one_of="w", capability="export"') for library in libraries])
    assert main(["doctor"]) == 0
    assert "not needed: acme-kernels 0.5 is outside" in capfd.readouterr().out.partition("export: ok")[2]


def test_the_table_shows_swallowed_keywords_as_unverified(site, capfd):
    site.acme("def plan(indptr, **kwargs): pass")
    site.acme_user()
    assert main(["doctor"]) == 0
    text = capfd.readouterr().out
    assert ["attention", "mine", "demo-mine", "1.0", "ok"] in [line.split() for line in text.splitlines()]
    assert "0 of 1 calls verified" in text
    assert "unverified: acme-kernels 1.0: plan() takes 'kv_data_type' only through **kwargs" in text


def test_with_a_model_it_says_what_would_be_chosen_and_why_from_the_config_alone(site, doctor, weightless):
    site.plugin("crashes", f"{SOUND}\nimport os; os._exit(9)", priority=9001)
    site.plugin("mine", priority=9000)
    _, result, _ = doctor(weightless, "--kernel-backend", "reference", "--block-size", 32)
    model = result["model"]
    backends = {"worker": "cpu", "attention": "mine", "kernels": "reference", "executor": "uni"}
    assert model["chosen"] == {"loader": "hf", "architecture": "llama", **backends}
    assert model["block_size"] == 32
    lost = {r["name"]: r["reasons"][0] for r in model["rejected"] if r["kind"] == "attention"}
    assert "status 9" in lost["crashes"]
    assert "mine comes first" in lost["reference"]


def test_it_names_the_architecture_that_runs_a_model_and_why_another_does_not(site, doctor, weightless):
    picky = "class Backend(Base):\n    def describe(self): raise Unsupported('wormholes')"
    site.plugin("picky", picky, kind="architecture", model_types=("llama",), priority=2)
    site.plugin("crashes", f"{SOUND}\nimport os; os._exit(9)", kind="architecture", model_types=("llama",), priority=1)
    _, result, plugins = doctor(weightless)
    lost = {r["name"]: r["reasons"][0] for r in result["model"]["rejected"] if r["kind"] == "architecture"}
    assert (result["model"]["chosen"]["architecture"], plugins["picky"]["model_types"]) == ("llama", ["llama"])
    assert lost["picky"] == "it does not implement wormholes"
    assert "status 9" in lost["crashes"]


def test_the_fallback_is_named_transformers(doctor, weightless):
    model = doctor(weightless, "--model-impl", "transformers")[1]["model"]
    assert (model["architecture"], model["chosen"]["architecture"]) == ("llama", "transformers")


def test_a_distributions_sound_architectures_share_a_row(site, capfd):
    site.plugin("sound", kind="architecture", model_types=("helium",))
    site.plugin("drifted", "class Backend(Architecture): pass", kind="architecture", model_types=("helium",))
    ours = [plugin.name for plugin in discover().of_kind("architecture") if plugin.origin.built_in]
    assert main(["doctor"]) == 1
    text = capfd.readouterr().out
    rows = [line.split() for line in text.splitlines() if line.startswith("architecture")]
    expected = [(f"({len(ours)})", "ok"), ("drifted", "incompatible"), ("sound", "ok")]
    assert [(row[1], row[-1]) for row in rows] == expected
    assert ", ".join(ours) in " ".join(text.split())
    assert "Backend.describe() is not implemented" in text


def test_a_model_that_would_not_start_is_a_failure_with_the_reason(site, capfd, weightless):
    assert main(["doctor", weightless, "--attention-backend", "nothing"]) == 1
    assert "would not start: no attention backend named 'nothing'" in capfd.readouterr().out


def wheel(folder, source, name="acme_kernels"):
    with zipfile.ZipFile(folder / "release.whl", "w") as archive:
        archive.writestr("acme/__init__.py", "from .core import plan")
        archive.writestr("acme/core.py", source)
        archive.writestr(f"{name}-2.0.dist-info/METADATA", f"Name: {name}\nVersion: 2.0\n")
    return folder / "release.whl"


def sdist(folder, source):
    files = {
        "a-2.0/PKG-INFO": "Name: acme-kernels\nVersion: 2.0\n",
        "a-2.0/src/acme/__init__.py": source,
        "a-2.0/tests/data/acme/__init__.py": "",
        "a-2.0/setup.py": source,
        "../outside.py": source,
    }
    with tarfile.open(folder / "release.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return folder / "release.tar.gz"


@pytest.mark.parametrize("pack", [wheel, sdist])
@pytest.mark.parametrize(
    ("arguments", "expected"), [("indptr, kv_data_type", (0, "ok")), ("indptr", (1, "incompatible"))]
)
def test_a_release_is_judged_without_being_run_or_unpacked(
    site, doctor, tmp_path, monkeypatch, pack, arguments, expected
):
    site.acme_user(devices=("tpu",))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    archive = pack(tmp_path, f"open('ran', 'w')\ndef plan({arguments}): pass")
    code, result, plugins = doctor("--against", archive)
    assert (code, plugins["mine"]["status"]) == expected
    assert result["against"]["version"] == "2.0"
    assert sorted(os.listdir(tmp_path)) == ["here", archive.name, "site"]
    assert os.listdir() == []


def test_an_archive_that_cannot_be_judged_gets_a_clear_error(site, capfd, tmp_path):
    (tmp_path / "text.whl").write_text("hello")
    (tmp_path / "cut.tar.gz").write_bytes(sdist(tmp_path, "").read_bytes()[:100])
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    wheel(tmp_path, "", name="stranger")
    expected = {
        "absent.whl": "No such file",
        "text.whl": "damaged",
        "cut.tar.gz": "damaged",
        "empty.zip": "no METADATA",
        "release.whl": "no installed plugin uses stranger",
    }
    for name, message in expected.items():
        assert main(["doctor", "--against", str(tmp_path / name)]) == 1
        assert message in capfd.readouterr().err


def test_the_verdict_comes_last_with_only_what_needs_doing(site, capfd):
    site.plugin("far", devices=("tpu",))
    assert main(["doctor"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert lines[-2:] == ["VERDICT: OK: nothing has drifted", "    unavailable on this machine: far"]
    site.acme(version="0.5")
    site.acme_user()
    assert main(["doctor"]) == 1
    verdict, remedy, _ = capfd.readouterr().out.splitlines()[-3:]
    assert verdict == "VERDICT: FAILED: attention 'mine' of demo-mine is incompatible"
    assert remedy.endswith("install 'acme-kernels<3,>=1.0'")
