"""`core-engine drift`, and the record of tested signatures."""

import json
import os
import random
import subprocess
import sys
import tarfile

import pytest
from core_engine.cli.main import main

from tests.registry.site import write_wheel

USER = {"demo_user/__init__.py": "raise SystemExit('imported')\nimport acme\nacme.plan(1, 2, kv=3)\n"}
PLAN = "def plan(q, k, causal=True, kv=0): pass"


@pytest.fixture
def drift(site, capsys):
    site.distribution("demo-user", USER)

    def run(*words):
        capsys.readouterr()
        code = main(["drift", "--json", *map(str, words)])
        [report] = json.loads(capsys.readouterr().out)["distributions"]
        return code, [use["message"] for use in report["mismatched"]], [use["message"] for use in report["changed"]]

    return run


def test_it_prints_the_place_the_call_and_what_the_library_takes_and_imports_neither(site, drift):
    site.acme("raise SystemExit('imported')\ndef plan(q, k, kv_dtype=None): pass")
    script = "import sys; sys.modules.update(torch=None, numpy=None, transformers=None)\n"
    script += "from core_engine.cli.main import main; exit(main())"
    command, environment = [sys.executable, "-c", script, "drift", "demo-user"], {"PYTHONPATH": str(site.folder)}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines()[:4] == [
        f"{site.folder}/demo_user/__init__.py:3: mismatched: acme-kernels 1.0: plan() has no keyword 'kv'",
        "    code:  acme.plan(1, 2, kv=3)",
        "    takes: plan(q, k, kv_dtype=None)",
        "demo-user 1.0: 1 mismatched, 0 changed",
    ]


def test_an_archive_is_checked_against_an_archive(drift, tmp_path):
    user = write_wheel(tmp_path, "stranger", "1", {"stranger.py": "import acme\nacme.plan(1, 2, kv=3)"})
    old, new = (
        write_wheel(tmp_path, "acme-kernels", version, {"acme/__init__.py": source})
        for version, source in (("1", PLAN), ("2", "def plan(q, k): pass"))
    )
    assert drift(user, "--against", old) == (0, [], [])
    assert drift(user, "--against", new) == (1, ["plan() has no keyword 'kv'"], [])


SILENT = {
    "inserted": (
        "def plan(q, scale, k=None, causal=True, kv=0): pass",
        (1, ["plan() takes 'scale' as positional argument 2, where acme-kernels 1.0 took 'k'"], []),
    ),
    "a default that is relied on": (
        "def plan(q, k, causal=False, kv=0): pass",
        (0, [], ["plan() has the default causal=False, where acme-kernels 1.0 had True"]),
    ),
    "swallowed": (
        "def plan(q, k, causal=True, **kwargs): pass",
        (0, [], ["plan() does not name 'kv', which acme-kernels 1.0 did"]),
    ),
    "gone from a module that makes names": (
        "def __getattr__(name): pass",
        (0, [], ["plan was in acme-kernels 1.0, and is no longer in the source"]),
    ),
    "behind a decorator that cannot be read": (
        "from elsewhere import wrap\n@wrap\ndef plan(q, k, causal=True): pass",
        (0, [], ["plan() has no keyword 'kv', unlike in acme-kernels 1.0"]),
    ),
    "a default that is not": ("def plan(q, k, causal=True, kv=9): pass", (0, [], [])),
    "renamed in place": ("def plan(query, key, causal=True, kv=0): pass", (0, [], [])),
    "appended": ("def plan(q, k, causal=True, kv=0, more=1): pass", (0, [], [])),
}


@pytest.mark.parametrize(("source", "expected"), SILENT.values(), ids=SILENT)
def test_silent_drift_is_reported_against_the_recorded_release(site, drift, source, expected):
    site.acme(PLAN)
    assert main(["drift", "--record", "demo-user"]) == 0
    site.acme(source, version="2.0")
    assert drift("demo-user") == expected
    assert main(["drift", "--record", "demo-user"]) == 0
    assert drift("demo-user") == (0, [], [])


@pytest.mark.parametrize(("source", "expected"), SILENT.values(), ids=SILENT)
def test_without_a_record_the_installed_release_counts_as_tested(site, drift, tmp_path, source, expected):
    site.acme(PLAN)
    release = write_wheel(tmp_path, "acme-kernels", "2.0", {"acme/__init__.py": source})
    assert drift("demo-user", "--against", release) == expected


def test_a_release_that_is_not_installed_can_be_recorded(site, drift, tmp_path):
    release = write_wheel(tmp_path, "acme-kernels", "1.0", {"acme/__init__.py": PLAN})
    assert main(["drift", "--record", "demo-user", "--against", str(release)]) == 0
    source, expected = SILENT["inserted"]
    site.acme(source, version="2.0")
    assert drift("demo-user") == expected


@pytest.mark.parametrize(
    ("program", "is_reported"),
    [
        ("if acme.__version__ < '2': acme.plan(1, 2, kv=3)", False),
        ("if hasattr(acme, 'old'): acme.plan(1, 2, kv=3)", False),
        ("try: acme.plan(1, 2, kv=3)\nexcept TypeError: acme.plan(1, 2)", False),
        ("try: acme.plan(1, 2, kv=3)\nexcept Exception: raise SystemExit('no plan')", True),
        ("def f(config):\n    if hasattr(config, 'window'): acme.plan(1, 2, kv=3)", True),
    ],
)
def test_a_call_that_fitted_is_reported_unless_it_plainly_provides_for_the_change(site, drift, program, is_reported):
    site.acme(f"__version__ = '1'\n{PLAN}")
    site.write({"demo_user/__init__.py": f"import acme\n{program}"})
    main(["drift", "--record", "demo-user"])
    site.acme("__version__ = '2'\ndef plan(q, k, causal=True): pass", version="2.0")
    assert drift("demo-user") == (0, [], ["plan() has no keyword 'kv', unlike in acme-kernels 1.0"] * is_reported)


def test_a_record_does_not_judge_a_line_that_now_calls_something_else(site, drift):
    site.acme(f"{PLAN}\ndef other(k, q): pass")
    site.write({"demo_user/__init__.py": "from acme import plan as f\nf(1, 2)"})
    main(["drift", "--record", "demo-user"])
    site.write({"demo_user/__init__.py": "from acme import other as f\nf(1, 2)"})
    assert drift("demo-user") == (0, [], [])


def test_a_damaged_record_is_told_of_and_stops_nothing(site, drift):
    site.acme(PLAN)
    site.write({"demo_user/_tested_against.py": "SIGNATURES = {\n<<<<<<< HEAD"})
    code, _, [message] = drift("demo-user")
    assert (code, "--record" in message) == (0, True)


def test_bad_input_names_its_cause(site, drift, capsys, tmp_path):
    site.acme("def plan(): pass")
    (tmp_path / "text.whl").write_text("hello")
    for words, cause in [
        (["no-such-package"], "no distribution named 'no-such-package'"),
        ([tmp_path / "text.whl"], "damaged"),
        (["demo-user", "--against", tmp_path / "absent.whl"], "No such file"),
        (["demo-user", "--record"], "nothing is recorded, as a call does not fit"),
        (["--record", write_wheel(tmp_path, "a", "1", {"a/__init__.py": ""})], "as an editable package"),
    ]:
        assert main(["drift", *map(str, words)]) == 1
        assert cause in capsys.readouterr().err


def test_an_archive_that_is_damaged_in_the_middle_is_called_so(tmp_path, capsys):
    (tmp_path / "a.py").write_text(random.Random(0).randbytes(100_000).hex())
    with tarfile.open(path := tmp_path / "a-1.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "a.py", "a-1/a.py")
    path.write_bytes(path.read_bytes()[:60_000] + bytes(60_000))
    assert main(["drift", str(path)]) == 1
    assert "damaged" in capsys.readouterr().err


def test_a_requirement_whose_marker_cannot_be_evaluated_is_left_aside(site, drift):
    site.acme(PLAN)
    site.distribution("demo-user", USER, requires=['acme-kernels>=9; os_name ~= "posix"'])
    assert drift("demo-user") == (0, [], [])
