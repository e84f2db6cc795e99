"""From descriptions of machines to plans for threads and for workers."""

import os
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
from core_engine_builtin.cpu import threads, topology
from core_engine_builtin.cpu.threads import LARGEST_CREW, Crew, default_threads, helping_order, plan_crews
from core_engine_builtin.cpu.topology import Core, allowed_cpus, read_cores
from core_engine_builtin.executors.cores import Share, share_of

from tests.cpu.machines import cores_of

SLICE = [*range(60, 72), *range(188, 194)]
"""Of the EPYC: four cores of one socket and eight of the other, some with one hyperthread."""


@pytest.fixture(scope="module")
def cores(tmp_path_factory):
    return partial(cores_of, tmp_path_factory.mktemp("sysfs"))


def test_hyperthreads_are_one_core_and_cores_come_node_by_node(cores):
    assert cores("epyc")[75] == Core(socket=1, node=1, cache=72, cpus=(75, 203))
    assert [core.node for core in cores("xeon")] == [0] * 8 + [2] * 8 + [1] * 8 + [3] * 8
    assert [core.cpus for core in cores("epyc", SLICE)][5:7] == [(65, 193), (66,)]


def test_efficiency_cores_are_known_by_capacity_or_by_intels_list(cores):
    assert [core.capacity for core in cores("big.LITTLE")] == [414 / 1024] * 4 + [1] * 4
    assert [core.capacity < 1 for core in cores("alder lake")] == [False] * 8 + [True] * 8


def test_without_sysfs_each_processor_is_a_core(tmp_path):
    assert read_cores(frozenset({2, 5}), tmp_path) == (Core(cpus=(2,)), Core(cpus=(5,)))
    assert topology.read_nodes(tmp_path) == ()


@pytest.mark.parametrize(
    ("name", "cpus", "torch_threads", "expected"),
    [
        ("epyc", None, 128, 128),
        ("epyc", SLICE, 128, 12),
        ("epyc", SLICE, 12, 12),
        ("epyc", None, 256, 256),
        ("xeon", None, 5, 5),
        ("alder lake", None, 16, 16),
        ("graviton", range(8), 64, 8),
        ("big.LITTLE", None, 8, 4),
        ("big.LITTLE", None, 6, 6),
        ("big.LITTLE", range(4), 8, 4),
    ],
)
def test_the_default_is_a_thread_for_each_good_core_and_a_users_number_stands(
    cores, monkeypatch, name, cpus, torch_threads, expected
):
    count = sum(len(core.cpus) for core in cores(name))
    monkeypatch.setattr(os, "cpu_count", lambda: count)
    monkeypatch.setattr(topology, "allowed_cpus", lambda: frozenset(cpus or range(count)))
    monkeypatch.setattr(topology, "read_cores", partial(cores, name))
    assert default_threads(torch_threads) == expected


def test_a_full_team_has_a_crew_on_each_cache_and_helps_its_own_node_first(cores):
    crews = plan_crews(128, cores("epyc"))
    assert crews == [Crew(8, (*range(c, c + 8), *range(c + 128, c + 136)), c // 64, c) for c in range(0, 128, 8)]
    assert helping_order(crews, 5) == [5, 6, 7, 0, 1, 2, 3, 4, *range(8, 16)]


def test_crews_that_share_a_cache_help_one_another_before_the_rest_of_their_node():
    two_caches = [Core(cache=cpu // 16 * 16, cpus=(cpu,)) for cpu in range(32)]
    assert helping_order(plan_crews(32, two_caches), 1) == [1, 0, 2, 3]


@pytest.mark.parametrize(("name", "cpus"), [("epyc", None), ("epyc", SLICE), ("xeon", None)])
def test_no_node_or_cache_is_given_more_than_its_share_of_any_team(cores, name, cpus):
    machine = cores(name, cpus)
    allowed = {cpu for core in machine for cpu in core.cpus}
    parts = Counter((core.node, core.cache) for core in machine) + Counter((core.node,) for core in machine)
    for count in range(1, 140):
        crews = plan_crews(count, machine)
        assert sum(crew.threads for crew in crews) == count
        assert all(1 <= crew.threads <= LARGEST_CREW and set(crew.cpus) <= allowed for crew in crews)
        for part, size in parts.items():
            bound = sum(crew.threads for crew in crews if (crew.node, crew.cache)[: len(part)] == part)
            assert bound == count * size // len(machine)


@pytest.mark.parametrize(
    ("name", "variable", "bound"),
    [("xeon", {}, True), ("xeon", {"OMP_PROC_BIND": "false"}, False), ("graviton", {}, False)],
)
def test_threads_are_bound_only_on_several_nodes_and_if_the_user_leaves_it_open(
    cores, monkeypatch, name, variable, bound
):
    machine = cores(name)
    monkeypatch.setattr(os, "environ", variable)
    monkeypatch.setattr(topology, "read_nodes", lambda: {core.node for core in machine})
    monkeypatch.setattr(topology, "read_cores", lambda _: machine)
    monkeypatch.setattr(threads, "native_plan", list)
    for cached in "_binds", "_plan":
        monkeypatch.setattr(threads, cached, getattr(threads, cached).__wrapped__)
    assert {bool(crew.cpus) for crew in threads.current_plan()} == {bound}


@pytest.mark.slow
def test_processors_that_openmp_has_taken_from_the_first_thread_still_count():
    code = "import os, torch, core_engine_builtin.cpu.topology as t; print(sorted(t.allowed_cpus()))"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"OMP_PROC_BIND": "true"}, text=True)
    assert found == f"{sorted(allowed_cpus())}\n"


def shares(machine, workers):
    """The cores of each worker."""
    found = [share_of(machine, index=index, workers=workers) for index in range(workers)]
    owned = [[core for core in machine if core.cpus[0] in share.cpus] for share in found]
    for share, own in zip(found, owned, strict=True):
        assert share.threads <= len(own) and set(share.cpus) == {cpu for core in own for cpu in core.cpus}
    return owned


@pytest.mark.parametrize(("name", "cpus"), [("xeon", None), ("epyc", SLICE), ("alder lake", None), ("graviton", None)])
def test_workers_get_equal_numbers_of_threads_and_each_core_goes_to_one(cores, name, cpus):
    machine = cores(name, cpus)
    for workers in range(1, 10):
        owned = shares(machine, workers)
        threads = {share_of(machine, index=index, workers=workers).threads for index in range(workers)}
        assert threads == {len(machine) // workers}
        assert tuple(sorted(core for own in owned for core in own)) == machine


@pytest.mark.parametrize(
    ("name", "workers", "part"),
    [("xeon", 2, "socket"), ("xeon", 4, "node"), ("epyc", 2, "node"), ("epyc", 16, "cache")],
)
def test_a_worker_keeps_to_one_part_of_the_machine(cores, name, workers, part):
    assert all(len({getattr(core, part) for core in own}) == 1 for own in shares(cores(name), workers))


def test_workers_get_equally_fast_cores_and_no_threads_for_little_ones(cores):
    assert [sum(core.capacity == 1 for core in own) for own in shares(cores("alder lake"), 4)] == [2] * 4
    assert share_of(cores("big.LITTLE"), index=1, workers=2) == Share(threads=2, cpus=(5, 7, 1, 3))
    assert len(set().union(*shares(cores("big.LITTLE"), 8))) == 8


def test_more_workers_than_cores_are_left_to_the_system(cores):
    assert share_of(cores("big.LITTLE"), index=8, workers=9) == Share(threads=1)
