"""The plugins' declarations against the committed table. No network is used."""

import json

import pytest
from core_engine.registry import discover
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from compat_matrix.ends import declared_ranges
from compat_matrix.survey import declaration, user_of
from compat_matrix.table import ENDS, PAGE, RESULTS, read_runs, render, within

TABLE = json.loads(RESULTS.read_text())
RANGES = json.loads(ENDS.read_text())
LIBRARIES = TABLE["libraries"]


@pytest.mark.parametrize("distribution", LIBRARIES)
def test_the_table_was_made_from_what_the_plugin_declares_now(distribution):
    registry, recorded = discover(), dict(LIBRARIES[distribution])
    if not registry.has(*recorded["plugin"].split(":")):
        pytest.skip(f"{recorded['plugin']} is not installed")
    del recorded["releases"]
    assert declaration(registry, *user_of(registry, distribution)) == recorded, "run: python -m compat_matrix"


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_every_supported_release_fits_or_is_declared_broken(library):
    everywhere = [broken["versions"] for broken in library["broken"] if not broken["beside"]]
    accepted = {
        version: release["mismatches"]
        for version, release in library["releases"].items()
        if within(version, library["supported"]) and not any(within(version, versions) for versions in everywhere)
    }
    assert accepted
    assert {version: mismatches for version, mismatches in accepted.items() if mismatches} == {}


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_the_oldest_supported_release_was_checked(library):
    [oldest] = [bound.version for bound in SpecifierSet(library["supported"]) if bound.operator in (">=", "==")]
    assert Version(oldest) in map(Version, library["releases"])


def test_the_page_shows_the_results_and_the_recorded_runs():
    assert PAGE.read_text("utf-8") == render(TABLE, read_runs(), RANGES), "run: python -m compat_matrix --offline"


def test_every_declared_range_has_its_ends_in_the_table():
    declared = declared_ranges(discover())
    assert {"torch", "transformers", "triton"} <= declared.keys()
    for name, entry in declared.items():
        assert entry["supported"] == RANGES[name]["supported"], "run: python -m compat_matrix"
        assert within(RANGES[name]["lowest"], entry["supported"]) and within(RANGES[name]["newest"], entry["supported"])


def test_no_end_of_a_range_has_failed():
    rows = [line for line in render(TABLE, read_runs(), RANGES).splitlines() if "| `>=" in line]
    assert len(rows) == len(RANGES) and [row for row in rows if "**failed**" in row] == []


def test_an_end_says_whether_its_own_user_passed_failed_or_never_ran():
    def row(*runs):
        common = {"hardware": "X", "date": "", "command": ""}
        lines = [{"plugin": user, "versions": {"a": at}, "passed": passed, **common} for user, at, passed in runs]
        ranges = {"a": {"supported": ">=1", "users": ["core"], "lowest": "1", "newest": "2"}}
        page = render({"gpu_plugins": [], "libraries": {}}, lines, ranges)
        return next(line for line in page.splitlines() if line.startswith("| a |")).split(" | ", 3)[3]

    assert row(("loader:other", "1", True), ("core", "1.5", True)) == "1: **never run** | 2: **never run** |"
    assert row(("core", "1+cpu", True), ("core", "2", True), ("core", "2", False)) == (
        "1: passed on X | 2: **failed** on X |"
    )


def test_a_gpu_backend_says_that_it_has_not_run_on_one_until_a_run_is_recorded():
    passed = {run["plugin"] for run in read_runs() if run["passed"]}
    for plugin in discover().plugins:
        if (name := f"{plugin.kind}:{plugin.name}") in TABLE["gpu_plugins"]:
            assert ("not yet run on a GPU" in plugin.descriptor.note) == (name not in passed), name


def test_the_page_tells_matching_from_passing_from_broken():
    fits, drifted = {"mismatches": [], "unverified": []}, {"mismatches": ["f() is gone"], "unverified": []}
    library = {
        "plugin": "attention:a",
        "supported": ">=2",
        "broken": [{"versions": "==4", "beside": None, "reason": "it hangs"}],
        "releases": {"1": drifted, "2": fits, "3": fits, "4": fits},
    }
    run = {
        "plugin": "attention:a",
        "versions": {"a": "3+cu1"},
        "hardware": "X",
        "passed": True,
        "date": "",
        "command": "",
    }
    page = render({"gpu_plugins": ["attention:a", "attention:b"], "libraries": {"a": library}}, [run], {})
    assert "**Never run on a GPU:** `attention:b`." in page
    assert page.splitlines()[-4:] == [
        "| 1 | no | **known broken**, because `f() is gone` |",
        "| 2 | yes | signatures match |",
        "| 3 | yes | **ran and passed** on X |",
        "| 4 | yes | signatures match; **known broken**, because it hangs |",
    ]
